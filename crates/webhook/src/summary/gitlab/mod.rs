//! GitLab's project, group and system hooks.

mod trust;

use std::borrow::Cow;

use serde_json::Value;
use sluice_core::model::text::format_count;

use self::trust::Trust;
use super::event_type::{EventType, parse_keyword};
use super::{Summary, format_ref, generic, is_zero_sha, prepend};
use crate::authors::Authors;
use crate::payload::Payload;
use crate::payload::fields::Fields;
use crate::payload::redact::redact;

const UNFINISHED_STATUSES: [&str; 8] = [
    "created",
    "waiting_for_resource",
    "waiting_for_callback",
    "preparing",
    "pending",
    "running",
    "scheduled",
    "canceling",
];
const PROJECT_PATHS: &str = "project.path_with_namespace|path_with_namespace|project_name|group_path";

pub fn summarize(authors: &Authors, payload: &mut Payload) -> Summary {
    payload.replace_value(redact(&payload.value, &Trust { payload: &payload.value, authors }));
    let body = &payload.value;
    let event_type =
        EventType::new(body.text("object_kind|event_name")).with_action(body.text("object_attributes.action|action"));
    let mut summary = match &*event_type.kind {
        "pipeline" => summarize_pipeline(body, event_type),
        // GitLab's settings and its header call this a job.
        "build" => summarize_job(body, EventType::new(Some("job"))),
        "deployment" => summarize_deployment(body, event_type),
        "push" | "tag_push" => summarize_push(body, event_type),
        "merge_request" => summarize_thread(body, event_type, "merge request ", "!"),
        "issue" | "work_item" => summarize_thread(body, event_type, "issue ", "#"),
        "note" => summarize_note(body, event_type),
        "release" => summarize_release(body, event_type),
        _ => {
            let description = join_words![&*event_type.kind, event_type.action.as_ref(), format_actor(body)];
            let mut summary = start_summary(body, event_type, description);
            generic::add_subject_details(&mut summary, body.get("object_attributes").unwrap_or(body));
            summary
        }
    };
    let names = ["object_kind", "event_name", "event_type"].map(|key| parse_keyword(body.text(key)));
    summary.event_type.aliases.extend(names.into_iter().flatten());
    summary.scope_to_repository(body.text(PROJECT_PATHS))
}

fn start_summary(body: &Value, event_type: EventType, description: String) -> Summary {
    let project = body.text(PROJECT_PATHS).map(|name| format!("{name}:"));
    Summary::new(event_type, join_words!["GitLab", project, description])
}

fn format_actor(body: &Value) -> Option<String> {
    prepend("by ", body.text("user.username"))
}

/// Starts a summary with the name and status of a CI task.
fn start_task_summary(body: &Value, event_type: EventType, name: String, status: Option<Cow<str>>) -> Summary {
    let is_unfinished = status.as_deref().is_some_and(|status| UNFINISHED_STATUSES.contains(&status));
    let event_type = event_type.with_outcome(status.as_ref()).with_noise(is_unfinished);
    start_summary(body, event_type, join_words![name, status.map(|status| status.replace("success", "succeeded"))])
}

/// Builds a project URL, for payloads that contain no link.
fn build_project_url(body: &Value, path: &str, id: Option<Cow<str>>) -> Option<String> {
    Some(format!("{}/-/{path}/{}", body.text("project.web_url|repository.homepage")?, id?))
}

fn summarize_pipeline(body: &Value, event_type: EventType) -> Summary {
    let run = body.at("object_attributes");
    let name = join_words!["pipeline", prepend("#", run.text("id"))];
    let mut summary = start_task_summary(body, event_type, name, run.text("status"));
    let failed = body.items("builds").iter().filter(|job| job.at("status") == "failed");
    summary.add_bullets(failed.map(|job| {
        let allowed = job.is_set("allow_failure").then_some("(allowed to fail)");
        let reason = prepend("with ", job.text("failure_reason"));
        let (stage, url) = (prepend("in stage ", job.text("stage")), build_project_url(body, "jobs", job.text("id")));
        join_words!["Job", job.text("name"), "failed", stage, reason, allowed, url]
    }));
    summary.add_branch(run.text("ref"));
    summary.add_commit(run.text("sha"), body.text("commit.title|commit.message"));
    summary.add_detail("Trigger", Some(join_words![run.text("source"), format_actor(body)]));
    summary.add_detail("Merge request", prepend("!", body.text("merge_request.iid")));
    summary.add_link(run.text("url").map(Into::into).or_else(|| build_project_url(body, "pipelines", run.text("id"))));
    summary.thread = prepend("/pipelines/", run.text("id"));
    summary.coalesce_task_states(run.text("id"));
    summary
}

fn summarize_job(body: &Value, event_type: EventType) -> Summary {
    let name = join_words!["job", body.text("build_name"), prepend("in stage ", body.text("build_stage"))];
    let mut summary = start_task_summary(body, event_type, name, body.text("build_status"));
    if summary.event_type.has_failed() {
        let allowed = body.is_set("build_allow_failure").then_some("(allowed to fail)");
        summary.add_detail("Reason", Some(join_words![body.text("build_failure_reason"), allowed]));
    }
    summary.add_branch(body.text("ref"));
    summary.add_commit(body.text("sha"), body.text("commit.message"));
    summary.add_link(build_project_url(body, "jobs", body.text("build_id")));
    // A job's `commit.id` is its pipeline's id.
    summary.thread = prepend("/pipelines/", body.text("pipeline_id|commit.id"));
    summary.coalesce_task_states(body.text("build_id"));
    summary
}

fn summarize_deployment(body: &Value, event_type: EventType) -> Summary {
    let name = join_words!["deployment", prepend("to ", body.text("environment"))];
    let mut summary = start_task_summary(body, event_type, name, body.text("status"));
    summary.add_branch(body.text("ref"));
    summary.add_commit(body.text("short_sha"), body.text("commit_title"));
    summary.add_link(body.text("deployable_url"));
    summary.thread = prepend("/deployments/", body.text("deployment_id"));
    summary.coalesce_task_states(body.text("deployment_id"));
    summary
}

fn summarize_push(body: &Value, event_type: EventType) -> Summary {
    let commits = body.items("commits");
    let verb = match body.id("total_commits_count").unwrap_or(commits.len() as u64) {
        _ if is_zero_sha(body, "after") => "deleted".into(),
        0 => "pushed".into(),
        total => format!("pushed {} to", format_count(total, "commit")),
    };
    let (name, new) = (body.text("ref"), is_zero_sha(body, "before").then_some("new"));
    let description = join_words![body.text("user_username|user_name"), verb, new, name.as_deref().map(format_ref)];
    let mut summary = start_summary(body, event_type, description);
    summary.add_pushed_commits(name, commits);
    summary.add_attribute("commit", body.text("checkout_sha"));
    summary.add_link(build_project_url(body, "commit", body.text("checkout_sha")));
    summary
}

/// An issue or a merge request.
fn summarize_thread(body: &Value, event_type: EventType, noun: &str, sigil: &str) -> Summary {
    let thread = body.at("object_attributes");
    let number = prepend(sigil, thread.text("iid"));
    let verb = thread.text("action").map(|action| match &*action {
        "open" | "reopen" => format!("{action}ed"),
        "close" | "update" | "merge" => format!("{action}d"),
        other => other.to_owned(),
    });
    let mut summary =
        start_summary(body, event_type, join_words![prepend(noun, number.as_ref()), verb, format_actor(body)]);
    summary.add_detail("Title", thread.text("title"));
    summary.add_detail("Author's id", thread.text("author_id"));
    summary.add_branch(thread.text("source_branch"));
    summary.add_detail("Into", thread.text("target_branch"));
    summary.add_commit(thread.text("last_commit.id"), thread.text("last_commit.title|last_commit.message"));
    summary.add_list("Labels", body.items("labels").iter().filter_map(|label| label.text("title")));
    let changes = body.at("changes").as_object().filter(|_| thread.at("action") == "update").into_iter().flatten();
    summary.add_list("Changed", changes.map(|(key, _)| key).filter(|key| !key.starts_with("updated_")));
    summary.add_link(thread.text("url"));
    if thread.is_one_of("action", &["open", "reopen"]) || body.has("changes.description") || !thread.has("action") {
        summary.add_quote(thread.text("description"));
    }
    summary.thread = number;
    summary
}

fn summarize_note(body: &Value, event_type: EventType) -> Summary {
    let note = body.at("object_attributes");
    let targets = [
        ("merge request", "!", "merge_request.iid"),
        ("issue", "#", "issue.iid"),
        ("snippet", "$", "snippet.id"),
        ("commit", "@", "commit.id"),
    ];
    let (noun, number) =
        targets.into_iter().find_map(|(noun, sigil, id)| Some((noun, prepend(sigil, body.text(id))?))).unzip();
    let edited = (note.at("action") == "update").then_some("edited");
    let description = join_words!["comment", prepend("on ", noun), number.as_ref(), edited, format_actor(body)];
    let mut summary = start_summary(body, event_type.with_noise(note.is_set("system")), description);
    summary.add_detail("Title", body.text("merge_request.title|issue.title|snippet.title"));
    summary.add_source_location(note.text("position.new_path"), note.text("position.new_line"));
    summary.add_link(note.text("url"));
    summary.add_quote(note.text("note"));
    summary.thread = number;
    summary
}

fn summarize_release(body: &Value, event_type: EventType) -> Summary {
    let verb = body.text("action").map(|action| format!("{action}d"));
    let mut summary = start_summary(body, event_type, join_words!["release", body.text("tag"), verb]);
    summary.add_detail("Name", body.text("name"));
    summary.add_link(body.text("url"));
    summary.add_quote(body.text("description"));
    summary.thread = prepend("/releases/", body.text("id"));
    summary
}
