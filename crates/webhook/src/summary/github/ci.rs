//! Runs, jobs, checks, statuses and deployments.

use std::borrow::Cow;

use serde_json::Value;

use super::Event;
use crate::payload::fields::Fields;
use crate::summary::event_type::is_failure;
use crate::summary::{Summary, format_list, prepend};

const UNFINISHED_STATUSES: [&str; 8] =
    ["requested", "queued", "waiting", "pending", "in_progress", "created", "blocked", "running"];

/// Starts a summary with the name and state of a CI task.
pub fn start_task_summary(event: &Event, name: String, state: Option<Cow<str>>) -> Summary {
    let event_type = event.event_type.clone().with_outcome(state.as_ref());
    let is_unfinished = state.as_deref().is_none_or(|state| UNFINISHED_STATUSES.contains(&state));
    let state = state.map(|state| match &*state {
        "failure" => "failed".into(),
        "success" => "succeeded".into(),
        other => other.replace('_', " "),
    });
    event.start_summary(event_type.with_noise(is_unfinished), join_words![name, state])
}

/// A re-requested run still has its previous conclusion.
fn get_state<'a>(event: &'a Event, task: &'a Value) -> Option<Cow<'a, str>> {
    let action = event.body.text("action");
    if action.as_deref().is_none_or(|action| action == "completed") {
        task.text("conclusion|status").or(action)
    } else if event.body.is_one_of("action", &["rerequested", "requested_action"]) {
        action
    } else {
        task.text("status").filter(|status| status != "completed").or(action)
    }
}

fn add_pull_requests(summary: &mut Summary, task: &Value) {
    let numbers = task.items("pull_requests").iter().filter_map(|pull| prepend("#", pull.text("number")));
    summary.add_list("Pull request", numbers);
}

fn format_attempt(task: &Value) -> Option<String> {
    task.id("run_attempt").filter(|&attempt| attempt > 1).map(|attempt| format!("(attempt {attempt})"))
}

pub fn summarize_run(event: &Event) -> Summary {
    let run = event.body.at("workflow_run");
    let name = event.body.text("workflow.name|workflow_run.name");
    let name = join_words!["workflow", name, prepend("#", run.text("run_number")), format_attempt(run)];
    let mut summary = start_task_summary(event, name, get_state(event, run));
    summary.add_branch(run.text("head_branch"));
    summary.add_commit(run.text("head_sha"), run.text("head_commit.message"));
    let actor = prepend("by ", run.text("triggering_actor.login|trigger_actor.login|actor.login"));
    summary.add_detail("Trigger", Some(join_words![run.text("event"), actor]));
    add_pull_requests(&mut summary, run);
    summary.add_link(run.text("html_url"));
    summary.thread = prepend("/runs/", run.text("id"));
    summary.coalesce_task_states(run.text("id"));
    summary
}

pub fn summarize_job(event: &Event) -> Summary {
    let job = event.body.at("workflow_job");
    let name =
        join_words!["job", job.text("name"), prepend("of workflow ", job.text("workflow_name")), format_attempt(job)];
    let mut summary = start_task_summary(event, name, get_state(event, job));
    let has_failed = |step: &&Value| step.text("conclusion").is_some_and(|status| is_failure(&status));
    let failed = job.items("steps").iter().filter(has_failed);
    let step =
        |step: &Value| join_words![step.text("name"), step.text("number").map(|number| format!("(step {number})"))];
    summary.add_list("Failed step", failed.map(step));
    summary.add_branch(job.text("head_branch"));
    summary.add_commit(job.text("head_sha"), None);
    summary.add_link(job.text("html_url"));
    summary.thread = prepend("/runs/", job.text("run_id"));
    summary.coalesce_task_states(job.text("id"));
    summary
}

pub fn summarize_check_run(event: &Event) -> Summary {
    let check = event.body.at("check_run");
    let mut summary = start_task_summary(event, join_words!["check", check.text("name")], get_state(event, check));
    summary.add_detail("Result", check.text("output.title"));
    summary.add_branch(check.text("check_suite.head_branch"));
    summary.add_commit(check.text("head_sha"), None);
    add_pull_requests(&mut summary, check);
    summary.add_link(check.text("html_url"));
    summary.add_quote(check.text("output.summary").filter(|_| summary.event_type.has_failed()));
    summary.thread = prepend("/suites/", check.text("check_suite.id"));
    summary.coalesce_task_states(check.text("id"));
    summary
}

pub fn summarize_check_suite(event: &Event) -> Summary {
    let suite = event.body.at("check_suite");
    let name = join_words!["checks", prepend("of ", suite.text("app.name"))];
    let mut summary = start_task_summary(event, name, get_state(event, suite));
    summary.add_branch(suite.text("head_branch"));
    summary.add_commit(suite.text("head_sha"), suite.text("head_commit.message"));
    add_pull_requests(&mut summary, suite);
    let page = event.body.text("repository.html_url").zip(suite.text("head_sha"));
    summary.add_link(page.map(|(repository, sha)| format!("{repository}/commit/{sha}/checks")));
    summary.thread = prepend("/suites/", suite.text("id"));
    summary.coalesce_task_states(suite.text("id"));
    summary
}

pub fn summarize_status(event: &Event) -> Summary {
    let status = event.body;
    let mut summary = start_task_summary(event, join_words!["status", status.text("context")], status.text("state"));
    summary.add_detail("Result", status.text("description"));
    summary.add_branch(format_list(status.items("branches").iter().filter_map(|branch| branch.text("name"))));
    summary.add_commit(status.text("sha"), status.text("commit.commit.message|commit.message"));
    summary.add_link(status.text("target_url"));
    summary.add_link(status.text("commit.html_url"));
    summary.thread = prepend("@", status.text("sha"));
    summary.coalesce_task_states(status.text("context"));
    summary
}

pub fn summarize_deployment(event: &Event) -> Summary {
    let (deployment, status) = (event.body.at("deployment"), event.body.at("deployment_status"));
    let name = join_words!["deployment", prepend("to ", deployment.text("environment"))];
    let mut summary = start_task_summary(event, name, event.body.text("deployment_status.state|action"));
    summary.add_detail("Result", status.text("description"));
    summary.add_branch(deployment.text("ref"));
    summary.add_commit(deployment.text("sha"), None);
    let url = status.text("log_url|target_url|environment_url");
    summary.add_link(url.or_else(|| event.body.text("workflow_run.html_url")));
    summary.thread = prepend("/deployments/", deployment.text("id"));
    summary.coalesce_task_states(deployment.text("id"));
    summary
}
