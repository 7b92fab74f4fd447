//! Sentry's integration platform: issues, errors, alerts and comments.

use std::borrow::Cow;

use serde_json::Value;

use super::event_type::EventType;
use super::{Summary, generic, prepend};
use crate::payload::Payload;
use crate::payload::fields::Fields;
use crate::payload::redact::REDACTED;

pub fn summarize(resource: Option<&str>, payload: &mut Payload) -> Summary {
    // This code can be exchanged for an API token.
    if let Some(code) = payload.value.pointer_mut("/data/installation/code") {
        *code = REDACTED.into();
    }
    let (payload, data) = (&payload.value, payload.value.at("data"));
    let event_type = EventType::new(resource).with_action(payload.text("action"));
    let actor = prepend("by ", payload.text("actor.name").filter(|_| payload.at("actor.type") == "user"));
    let prefix = join_words!["Sentry", event_type.kind.replace('_', " "), payload.text("action"), actor];
    match &*event_type.kind {
        "issue" => summarize_issue(event_type, &prefix, data.at("issue")),
        "error" => summarize_error(event_type, &prefix, data, data.at("error")),
        "event_alert" => summarize_error(event_type, &prefix, data, data.at("event")),
        "metric_alert" => summarize_metric_alert(event_type, &prefix, data),
        "comment" => {
            let location =
                join_words![prepend("on issue ", data.text("issue_id")), prepend("in ", data.text("project_slug"))];
            let mut summary = Summary::new(event_type, join_words![prefix, location]);
            summary.add_quote(data.text("comment"));
            summary.thread = prepend("issue-", data.text("issue_id"));
            summary
        }
        kind => {
            let mut summary = Summary::new(event_type.clone().with_noise(kind == "installation"), prefix);
            generic::add_subject_details(&mut summary, data.get(kind).unwrap_or(data));
            // Sentry has no author list, so the redacted code needs no notice.
            summary.has_redactions = false;
            summary
        }
    }
}

fn summarize_issue(event_type: EventType, prefix: &str, issue: &Value) -> Summary {
    let event_type = event_type.with_status(issue.text("status")).with_severity(issue.text("level"));
    let mut summary =
        Summary::new(event_type, join_words![format!("{prefix}:"), issue.text("shortId"), issue.text("title")]);
    summary.add_detail("Project", issue.text("project.slug|project.name"));
    summary.add_attribute("project", issue.text("project.slug"));
    summary.add_detail("Culprit", issue.text("culprit"));
    summary.add_list("Status", ["level", "status", "substatus"].into_iter().filter_map(|key| issue.text(key)));
    let counts = [prepend("events ", issue.text("count")), prepend("users ", issue.text("userCount"))];
    summary.add_list("Seen", counts.into_iter().flatten());
    summary.add_detail("Assigned to", issue.text("assignedTo.name"));
    summary.add_link(issue.text("web_url|permalink"));
    summary.thread = prepend("issue-", issue.text("id"));
    summary
}

fn summarize_error(event_type: EventType, prefix: &str, data: &Value, event: &Value) -> Summary {
    let headline = join_words![format!("{prefix}:"), event.text("title|message")];
    let mut summary = Summary::new(event_type.with_severity(event.text("level")), headline);
    summary.add_detail("Rule", data.text("triggered_rule|issue_alert.title"));
    summary.add_detail("Culprit", event.text("culprit"));
    summary.add_detail("Environment", event.text("environment").or_else(|| get_tag(event, "environment")));
    summary.add_detail("Release", event.text("release").or_else(|| get_tag(event, "release")));
    // The last exception is the one that was raised, and its last frame the innermost.
    let frames = event.items("exception.values").last().unwrap_or(event).items("stacktrace.frames");
    let has_app_frame = frames.iter().any(|frame| frame.is_set("in_app"));
    for frame in frames.iter().rev().filter(|frame| frame.is_set("in_app") || !has_app_frame).take(3) {
        let location =
            join_words![frame.text("filename|abs_path|module")] + &join_words![prepend(":", frame.text("lineno"))];
        summary.add_detail("At", Some(join_words![location, prepend("in ", frame.text("function"))]));
    }
    summary.add_link(event.text("web_url"));
    summary.thread = prepend("issue-", event.text("issue_id"));
    summary
}

/// Tags are pairs of a name and a value.
fn get_tag<'a>(event: &'a Value, name: &str) -> Option<Cow<'a, str>> {
    event.items("tags").iter().find(|pair| pair[0] == name)?[1].text("")
}

/// The action of a metric alert is its level: `critical`, `warning` or `resolved`.
fn summarize_metric_alert(event_type: EventType, prefix: &str, data: &Value) -> Summary {
    let alert = data.at("metric_alert");
    let level = event_type.action.clone().filter(|action| action != "resolved");
    let event_type =
        event_type.with_status(Some(if level.is_some() { "firing" } else { "resolved" })).with_severity(level);
    let name = alert.text("alert_rule.name").or_else(|| data.text("description_title"));
    let mut summary = Summary::new(event_type, join_words![format!("{prefix}:"), name]);
    summary.add_list("Projects", alert.items("projects").iter().filter_map(|project| project.text("")));
    summary.add_detail("Environment", alert.text("alert_rule.environment"));
    summary.add_quote(data.text("description_text"));
    summary.add_link(data.text("web_url"));
    summary.thread = prepend("alert-", alert.text("id|alert_rule.id"));
    summary.coalesce_alert_states();
    summary
}
