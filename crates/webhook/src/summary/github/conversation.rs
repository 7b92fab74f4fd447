//! Issues, pull requests and discussions, and their comments and reviews.

use serde_json::Value;

use super::Event;
use crate::payload::fields::Fields;
use crate::summary::{Summary, format_commit, prepend};

/// The actions for which the summary quotes the body text.
const QUOTED_ACTIONS: [&str; 6] = ["opened", "created", "submitted", "edited", "reopened", "ready_for_review"];

/// Returns the issue, pull request or discussion, and its display name.
fn find_thread(body: &Value) -> (&Value, Option<String>) {
    let (noun, thread) = match () {
        () if body.has("pull_request") => ("pull request #", body.at("pull_request")),
        () if body.has("issue.pull_request") => ("pull request #", body.at("issue")),
        () if body.has("discussion") => ("discussion #", body.at("discussion")),
        () => ("issue #", body.at("issue")),
    };
    (thread, prepend(noun, thread.text("number")))
}

fn format_author(text: &Value) -> Option<String> {
    let role = text.text("author_association").map(|role| format!("({})", role.to_lowercase()));
    Some(join_words![text.text("user.login"), role])
}

pub fn summarize_thread(event: &Event) -> Summary {
    let body = event.body;
    let (thread, name) = find_thread(body);
    let merged = (body.at("action") == "closed" && thread.is_set("merged")).then_some("merged");
    let verb = merged.map(Into::into).or_else(|| body.text("action"));
    let object = body.text("label.name|assignee.login|requested_reviewer.login|requested_team.name");
    let draft = thread.is_set("draft").then_some("draft");
    let description = join_words![draft, name, verb, object, event.format_actor()];
    let mut summary = event.start_summary(event.event_type.clone().with_status(merged), description);
    summary.add_detail("Title", thread.text("title"));
    summary.add_detail("Author", format_author(thread));
    summary.add_branch(thread.text("head.ref"));
    summary.add_detail("Into", thread.text("base.ref"));
    summary.add_commit(thread.text("head.sha"), None);
    summary.add_list("Labels", thread.items("labels").iter().filter_map(|label| label.text("name")));
    summary.add_link(thread.text("html_url"));
    summary.add_quote(thread.text("body").filter(|_| body.is_one_of("action", &QUOTED_ACTIONS)));
    summary.thread = prepend("#", thread.text("number"));
    summary
}

/// A comment or a review.
pub fn summarize_comment(event: &Event, noun: &str, comment: &Value) -> Summary {
    let (thread, name) = find_thread(event.body);
    let commit = comment.text("commit_id");
    let location = name.or_else(|| commit.as_deref().map(|sha| join_words!["commit", format_commit(Some(sha), None)]));
    let mut summary = event.summarize_action(join_words![noun, prepend("on ", location)]);
    summary.event_type = summary.event_type.with_status(comment.text("state"));
    summary.add_detail("Title", thread.text("title"));
    summary.add_detail("Author", format_author(comment));
    summary.add_detail("Verdict", comment.text("state"));
    summary.add_source_location(comment.text("path"), comment.text("line|original_line"));
    summary.add_link(comment.text("html_url").or_else(|| thread.text("html_url")));
    summary.add_quote(comment.text("body").filter(|_| event.body.is_one_of("action", &QUOTED_ACTIONS)));
    summary.thread = prepend("#", thread.text("number")).or_else(|| prepend("@", commit));
    summary
}
