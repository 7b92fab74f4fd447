//! Summarizes an arbitrary payload, such as a Standard Webhook: its type, first scalar fields and link.

use serde_json::Value;
use sluice_types::text::sanitize_line;

use super::Summary;
use super::event_type::EventType;
use crate::payload::fields::Fields;
use crate::payload::redact::{self, REDACTED};

const MAX_FIELDS: usize = 8;
/// Listed before other keys.
const PRIORITY_KEYS: [&str; 9] = ["title", "name", "subject", "summary", "message", "text", "status", "state", "id"];
/// A key that contains one of these is a credential or uninformative, and appears only in the payload file.
const OMITTED_KEY_PARTS: [&str; 8] = ["token", "secret", "password", "key", "code", "url", "node_id", "ed_at"];

pub fn summarize(platform: &str, payload: &Value) -> Summary {
    let kind = payload.text("type|event_type|eventType|event|name");
    let event_type = EventType::new(kind.as_ref())
        .with_action(payload.text("action"))
        .with_status(payload.text("data.status|status"))
        .with_severity(payload.text("data.severity|severity"));
    let is_ping = event_type.matches_keyword("ping");
    let mut summary = Summary::new(event_type.with_noise(is_ping), join_words![platform, "event", kind]);
    let subject = ["data.object", "data", ""].into_iter().map(|path| payload.at(path)).find(|part| part.is_object());
    add_subject_details(&mut summary, subject.unwrap_or(payload));
    summary.thread = payload.text("data.object.id|data.id").map(Into::into);
    summary
}

/// Adds the main fields of `subject`, the part of the payload that the event is about.
pub fn add_subject_details(summary: &mut Summary, subject: &Value) {
    summary.has_redactions |= redact::has_redactions(subject);
    summary.add_quote(subject.as_str().map(|text| sanitize_line(text, 400)));
    summary.add_detail("Items", subject.as_array().map(|items| items.len().to_string()));
    let subject = subject.get(0).unwrap_or(subject);
    let is_included = |key: &str| !OMITTED_KEY_PARTS.iter().any(|part| key.to_ascii_lowercase().contains(part));
    let mut fields: Vec<_> = subject.scalars("").filter(|(key, value)| is_included(key) && value != REDACTED).collect();
    fields.sort_by_key(|(key, _)| PRIORITY_KEYS.iter().position(|known| known == key).unwrap_or(PRIORITY_KEYS.len()));
    for (key, value) in fields.into_iter().take(MAX_FIELDS) {
        summary.add_detail(&sanitize_line(key, 40), Some(sanitize_line(&value, 160)));
    }
    summary.add_link(subject.text("html_url|web_url|permalink|url").filter(|url| !url.starts_with("https://api.")));
}
