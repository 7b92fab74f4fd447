//! Gitea and Forgejo. Most of their payloads follow GitHub's format, so only the others are summarized here.

pub mod trust;

use serde_json::Value;

use self::trust::Trust;
use super::event_type::EventType;
use super::github::{self, Event, ci};
use super::{DeliveryContext, Summary, prepend};
use crate::payload::Payload;
use crate::payload::fields::Fields;
use crate::payload::redact::redact;

pub fn summarize(context: &DeliveryContext, payload: &mut Payload) -> Summary {
    normalize_fork(&mut payload.value);
    payload.replace_value(redact(&payload.value, &Trust::new(&payload.value, context.authors, context.run)));
    let body = &payload.value;
    let mut event_type = EventType::new(context.kind).with_action(body.text("action"));
    event_type.aliases.extend(get_subscription_name(&event_type, body));
    let event = Event { platform: "Gitea", event_type, body };
    let summary = match &*event.event_type.kind {
        _ if body.has("review") => summarize_review(&event),
        _ if body.has("job") => summarize_forgejo_job(&event),
        _ if body.has("run") => summarize_forgejo_run(&event),
        "wiki" => summarize_wiki_page(&event),
        _ => github::summarize_event(&event),
    };
    summary.scope_to_repository(body.text(github::REPOSITORY_PATHS))
}

/// Returns the name under which a webhook subscribes to the event, if it differs from the event's type.
fn get_subscription_name(event_type: &EventType, body: &Value) -> Option<String> {
    let subject = if event_type.kind == "pull_request" { "pull_request" } else { "issue" };
    let change = match event_type.action.as_deref()? {
        _ if event_type.kind == "issue_comment" && body.is_set("is_pull") => {
            return Some("pull_request_comment".into());
        }
        "assigned" | "unassigned" => "assign",
        "label_updated" | "label_cleared" => "label",
        "milestoned" | "demilestoned" => "milestone",
        "review_requested" | "review_request_removed" => "review_request",
        "synchronized" => "sync",
        _ => return None,
    };
    Some(format!("{subject}_{change}"))
}

/// Gitea's `repository` is the new fork, which any user may own, and `forkee` the original. GitHub's are the reverse.
fn normalize_fork(body: &mut Value) {
    if body.has("forkee.id") && body.at("forkee.id") == body.at("repository.parent.id") {
        let fork = body["repository"].take();
        body["repository"] = std::mem::replace(&mut body["forkee"], fork);
    }
}

/// Each verdict has its own event type. The summary uses GitHub's type and statuses, and filters accept both.
fn summarize_review(event: &Event) -> Summary {
    let (body, pull) = (event.body, event.body.at("pull_request"));
    let review_type = body.text("review.type");
    let (status, verb) = match review_type.as_deref() {
        Some("pull_request_review_approved") => ("approved", "approved"),
        Some("pull_request_review_rejected") => ("changes_requested", "requested changes to"),
        _ => ("commented", "reviewed"),
    };
    let mut event_type =
        EventType::new(Some("pull_request_review")).with_action(body.text("action")).with_status(Some(status));
    event_type.aliases = [event.event_type.kind.clone()].into_iter().chain(review_type.map(Into::into)).collect();
    let description = join_words![body.text("sender.login"), verb, prepend("pull request #", pull.text("number"))];
    let mut summary = event.start_summary(event_type, description);
    summary.add_detail("Title", pull.text("title"));
    summary.add_branch(pull.text("head.ref"));
    summary.add_link(pull.text("html_url"));
    summary.add_quote(body.text("review.content"));
    summary.thread = prepend("#", pull.text("number"));
    summary
}

/// Forgejo has an event type for each status, such as `workflow_run_failure`. The summary uses Gitea's type `kind`,
/// so that the states of one task are coalesced, and filters accept both.
fn start_forgejo_summary(event: &Event, kind: &str, name: String, task: &Value) -> Summary {
    let mut summary = ci::start_task_summary(event, name, task.text("status"));
    let original_kind = std::mem::replace(&mut summary.event_type.kind, kind.into());
    summary.event_type.aliases.push(original_kind);
    let run = event.body.at("run");
    summary.add_branch(run.text("prettyref"));
    summary.add_commit(run.text("commit_sha"), run.text("title"));
    let actor = prepend("by ", run.text("trigger_user.login"));
    summary.add_detail("Trigger", Some(join_words![run.text("trigger_event|event"), actor]));
    summary.add_link(task.text("html_url"));
    summary.thread = prepend("/runs/", run.text("id"));
    summary.coalesce_task_states(task.text("id"));
    summary
}

fn summarize_forgejo_run(event: &Event) -> Summary {
    let run = event.body.at("run");
    let name = join_words!["workflow", run.text("workflow_id"), prepend("#", run.text("index_in_repo"))];
    start_forgejo_summary(event, "workflow_run", name, run)
}

fn summarize_forgejo_job(event: &Event) -> Summary {
    let job = event.body.at("job");
    let name = join_words!["job", job.text("name"), prepend("of workflow ", event.body.text("run.workflow_id"))];
    start_forgejo_summary(event, "workflow_job", name, job)
}

fn summarize_wiki_page(event: &Event) -> Summary {
    let mut summary = event.summarize_action(join_words!["wiki page", event.body.text("page")]);
    summary.add_link(event.body.text("repository.html_url").map(|url| format!("{url}/wiki")));
    summary.add_quote(event.body.text("comment"));
    summary
}
