//! PagerDuty: version 3's single event, and version 2's list of messages.

use serde_json::Value;

use super::event_type::EventType;
use super::{Summary, generic, prepend};
use crate::payload::fields::Fields;

/// The events that report only a new status of their incident.
const STATE_EVENTS: [&str; 5] = [
    "incident.triggered",
    "incident.acknowledged",
    "incident.unacknowledged",
    "incident.resolved",
    "incident.reopened",
];

pub fn summarize(payload: &Value) -> Summary {
    if let [first, others @ ..] = payload.items("messages") {
        let mut summary = summarize_event(first, first.at("incident"));
        summary.add_bullets(
            others.iter().map(|other| join_words!["Also", other.text("event"), other.text("incident.summary")]),
        );
        summary
    } else if payload.at("event").is_object() {
        let mut summary = summarize_event(payload.at("event"), payload.at("event.data"));
        summary.dedup_keys.extend(prepend("event:", payload.text("event.id")));
        if payload.is_one_of("event.event_type", &STATE_EVENTS) {
            summary.coalesce_alert_states();
        }
        summary
    } else {
        generic::summarize("PagerDuty", payload)
    }
}

fn summarize_event(event: &Value, data: &Value) -> Summary {
    let kind = event.text("event_type|event");
    let event_type = EventType::new(kind.as_ref());
    let headline = join_words!["PagerDuty", kind, prepend("by ", event.text("agent.summary"))];
    if !event_type.matches_keyword("incident") {
        let is_ping = event_type.matches_keyword("ping");
        let mut summary = Summary::new(event_type.with_noise(is_ping), headline);
        generic::add_subject_details(&mut summary, data);
        summary.thread = data.text("id").map(Into::into);
        return summary;
    }
    // A note, a responder or a status update refers to its incident.
    let incident = data.get("incident").filter(|incident| incident.is_object()).unwrap_or(data);
    let event_type = event_type.with_status(incident.text("status")).with_severity(incident.text("urgency"));
    let number = prepend("#", incident.text("number|incident_number"));
    let mut summary =
        Summary::new(event_type, join_words![format!("{headline}:"), number, incident.text("title|summary")]);
    summary.add_detail("Service", incident.text("service.summary|service.name"));
    summary.add_attribute("service", incident.text("service.summary|service.name"));
    summary.add_detail("Status", incident.text("status"));
    summary.add_detail("Urgency", incident.text("urgency"));
    summary.add_detail("Priority", incident.text("priority.summary|priority.name"));
    summary.add_attribute("priority", incident.text("priority.summary|priority.name"));
    let assignees = incident.items("assignees").iter().chain(incident.items("assignments"));
    summary.add_list("Assigned to", assignees.filter_map(|assignee| assignee.text("summary|assignee.summary")));
    summary.add_detail("Responder", Some(join_words![data.text("user.summary"), data.text("state")]));
    summary.add_link(incident.text("html_url"));
    summary.add_quote(data.text("content|message"));
    summary.thread = prepend("incident-", incident.text("id"));
    summary
}
