//! Summarizes a payload in a few lines that a session can act on.
//!
//! A payload with third-party text is redacted first, so a summary can't contain text that the payload file omits.

/// Joins the present, non-empty parts with spaces.
macro_rules! join_words {
    ($($part:expr),* $(,)?) => {
        [$($crate::summary::IntoWord::into_word($part)),*].into_iter().flatten().collect::<Vec<String>>().join(" ")
    };
}

mod alerts;
pub mod event_type;
mod generic;
pub mod gitea;
pub mod github;
mod gitlab;
mod pagerduty;
mod safe_names;
mod sentry;
mod slack;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::time::Duration;

use serde_json::Value;
use sha2::{Digest, Sha256};
use sluice_core::event::inbound::{Coalescing, Priority};
use sluice_core::event::truncate::MAX_VALUE;
use sluice_core::model::origin::RejectionReason;
use sluice_types::escape::escape_attribute;
use sluice_types::text::sanitize_line;

use self::event_type::EventType;
use self::github::trust::RunTrust;
use crate::authors::Authors;
use crate::payload::Payload;
use crate::payload::fields::Fields;
use crate::payload::redact::REDACTED;
use crate::scheme::Scheme;

const MAX_LINE_LEN: usize = 400;
const MAX_LINK_LEN: usize = 1_000;
const MAX_QUOTE_LEN: usize = 2_000;
const MAX_LISTED: usize = 10;
/// The shortest time between two events of one alert.
const ALERT_INTERVAL: Duration = Duration::from_mins(1);

/// The context of a delivery, apart from its body.
pub struct DeliveryContext<'a> {
    pub scheme: Scheme,
    /// The event type, if a header contains it.
    pub kind: Option<&'a str>,
    pub authors: &'a Authors,
    /// The trust in the workflow run that the payload belongs to, if it is known.
    pub run: Option<RunTrust>,
}

pub enum SummaryOutcome {
    Event(Box<Summary>),
    /// Slack verifies a URL by requiring this value in the response.
    Challenge(String),
    /// The author is not on the sender's author list.
    UnlistedAuthor {
        reason: RejectionReason,
        user: Option<String>,
    },
}

/// Summarizes `payload`, and redacts it in place.
pub fn summarize(context: &DeliveryContext, payload: &mut Payload) -> SummaryOutcome {
    let mut summary = match context.scheme {
        Scheme::Slack => return slack::summarize(context.authors, payload),
        Scheme::Github => github::summarize(context, payload),
        Scheme::Gitea => gitea::summarize(context, payload),
        Scheme::Gitlab => gitlab::summarize(context.authors, payload),
        Scheme::Alertmanager => alerts::summarize("Alertmanager", &payload.value).prioritize_if_critical(),
        Scheme::Grafana => alerts::summarize("Grafana", &payload.value).prioritize_if_critical(),
        Scheme::Sentry => sentry::summarize(context.kind, payload).prioritize_if_critical(),
        Scheme::Pagerduty => pagerduty::summarize(&payload.value).prioritize_if_critical(),
        Scheme::Standard | Scheme::Bearer => generic::summarize("Webhook", &payload.value).prioritize_if_critical(),
    };
    if payload.is_truncated {
        summary.add_line("The payload is very large. Its long lists were truncated, so counts may be too low.");
    }
    SummaryOutcome::Event(Box::new(summary))
}

#[derive(Default)]
pub struct Summary {
    pub event_type: EventType,
    /// The identifier shared by the events of one run, pull request or alert group.
    pub thread: Option<String>,
    /// IDs from the body that identify a duplicate.
    pub dedup_keys: Vec<String>,
    pub attributes: Vec<(&'static str, String)>,
    pub priority: Priority,
    /// Set if the event only reports a state, which a later event replaces.
    pub coalesce: Option<Coalescing>,
    lines: Vec<String>,
    has_redactions: bool,
}

impl Summary {
    fn new(event_type: EventType, headline: impl AsRef<str>) -> Self {
        let mut summary = Self { event_type, ..Self::default() };
        summary.add_line(headline);
        summary
    }

    fn add_line(&mut self, line: impl AsRef<str>) {
        self.has_redactions |= line.as_ref().contains(REDACTED);
        self.lines.push(sanitize_line(line.as_ref(), MAX_LINE_LEN));
    }

    fn add_detail(&mut self, label: &str, value: Option<impl AsRef<str>>) {
        if let Some(value) = value.filter(|value| !value.as_ref().is_empty()) {
            self.add_line(format!("{label}: {}", sanitize_line(value.as_ref(), MAX_LINE_LEN)));
        }
    }

    /// Adds a line for each of the first `MAX_LISTED` items.
    fn add_bullets(&mut self, items: impl IntoIterator<Item = String>) {
        let mut items = items.into_iter();
        items.by_ref().take(MAX_LISTED).for_each(|item| self.add_line(format!("- {item}")));
        match items.count() {
            0 => {}
            omitted_count => self.add_line(format!("- and {omitted_count} more")),
        }
    }

    /// Adds authored text as a block quote, so that it can't imitate a summary line.
    fn add_quote(&mut self, text: Option<impl AsRef<str>>) {
        let Some(text) = text.as_ref().map(AsRef::as_ref) else { return };
        let start = &text[..text.floor_char_boundary(MAX_QUOTE_LEN)];
        self.has_redactions |= text == REDACTED;
        self.lines.extend(start.lines().map(|line| format!("> {}", sanitize_line(line, MAX_QUOTE_LEN))));
        if start.len() < text.len() {
            self.add_line("(The rest is in the payload.)");
        }
    }

    /// Adds an event attribute, unless `value` is redacted or too long.
    fn add_attribute(&mut self, key: &'static str, value: Option<impl AsRef<str>>) {
        let is_valid = |value: &&str| *value != REDACTED && escape_attribute(value).len() <= MAX_VALUE;
        self.attributes.extend(value.as_ref().map(AsRef::as_ref).filter(is_valid).map(|value| (key, value.to_owned())));
    }

    /// Only the first link is added.
    fn add_link(&mut self, url: Option<impl AsRef<str>>) {
        if self.attributes.iter().any(|(key, _)| *key == "url") {
            return;
        }
        let is_link = |url: &&str| url.starts_with("http") && url.len() <= MAX_LINK_LEN;
        if let Some(url) = url.as_ref().map(AsRef::as_ref).filter(is_link) {
            self.lines.push(sanitize_line(url, MAX_LINK_LEN));
            self.add_attribute("url", Some(url));
        }
    }

    /// Adds a detail that lists the first `MAX_LISTED` items.
    fn add_list(&mut self, label: &str, items: impl IntoIterator<Item = impl AsRef<str>>) {
        self.add_detail(label, format_list(items));
    }

    fn add_source_location(&mut self, path: Option<Cow<str>>, line: Option<Cow<str>>) {
        self.add_detail("At", Some(join_words![path, prepend("line ", line)]));
    }

    fn add_branch(&mut self, name: Option<impl AsRef<str>>) {
        self.add_detail("Branch", name.as_ref());
        self.add_attribute("branch", name);
    }

    fn add_commit(&mut self, sha: Option<Cow<str>>, message: Option<Cow<str>>) {
        self.add_detail("Commit", Some(format_commit(sha.as_deref(), message.as_deref())));
        self.add_attribute("commit", sha);
    }

    /// Lists a push's commits, the newest first, and makes its branch the thread.
    fn add_pushed_commits(&mut self, name: Option<Cow<str>>, commits: &[Value]) {
        let format_line =
            |commit: &Value| format_commit(commit.text("id").as_deref(), commit.text("message").as_deref());
        self.add_bullets(commits.iter().rev().map(format_line));
        self.add_attribute("branch", name.as_deref().and_then(|name| name.strip_prefix("refs/heads/")));
        self.thread = prepend("@", name);
    }

    /// Prefixes the thread with `repository`. An event without a thread uses the repository as its thread.
    fn scope_to_repository(mut self, repository: Option<Cow<str>>) -> Self {
        self.add_attribute("repository", repository.as_ref());
        let thread = repository.unwrap_or_default().into_owned() + &self.thread.unwrap_or_default();
        Self { thread: Some(thread).filter(|thread| !thread.is_empty()), ..self }
    }

    /// Lets a later state of the CI task `task_id` replace this one. The jobs of one run have different IDs.
    fn coalesce_task_states(&mut self, task_id: Option<Cow<str>>) {
        self.coalesce = task_id.filter(|id| id != REDACTED).map(|id| Coalescing {
            key: hash_to_hex(format!("{} {id}", self.event_type.kind)),
            min_interval: Duration::ZERO,
            // Deliveries may be reordered, so an unfinished state must not replace a result.
            rank: (!self.event_type.is_noise).into(),
        });
    }

    /// Lets a later notification in the same thread replace this one.
    fn coalesce_alert_states(&mut self) {
        let coalescing = Coalescing { key: "alert".into(), min_interval: ALERT_INTERVAL, rank: 0 };
        self.coalesce = self.thread.is_some().then_some(coalescing);
    }

    /// Gives an unresolved alert of a critical severity precedence over other events.
    fn prioritize_if_critical(mut self) -> Self {
        let EventType { status, severity, .. } = &self.event_type;
        if severity.as_deref().is_some_and(alerts::is_critical_severity) && status.as_deref() != Some("resolved") {
            self.priority = Priority::Critical;
        }
        self
    }

    pub fn has_redactions(&self) -> bool {
        self.has_redactions
    }

    pub fn render_content(&self) -> String {
        let notice = "Some text was left out, here and in the payload: its author is not known to be on this \
                      sender's list of authors.";
        let lines = self.lines.iter().map(String::as_str).chain(self.has_redactions.then_some(notice));
        lines.collect::<Vec<_>>().join("\n")
    }
}

trait IntoWord {
    fn into_word(self) -> Option<String>;
}

impl IntoWord for &str {
    fn into_word(self) -> Option<String> {
        (!self.is_empty()).then(|| sanitize_line(self, MAX_LINE_LEN))
    }
}

impl IntoWord for String {
    fn into_word(self) -> Option<String> {
        self.as_str().into_word()
    }
}

impl<T: AsRef<str>> IntoWord for Option<T> {
    fn into_word(self) -> Option<String> {
        self?.as_ref().into_word()
    }
}

/// Returns `value`, if present, with `prefix` prepended.
fn prepend(prefix: &str, value: Option<impl AsRef<str>>) -> Option<String> {
    Some(format!("{prefix}{}", value.into_word()?))
}

/// Joins the first `MAX_LISTED` items with commas.
fn format_list(items: impl IntoIterator<Item = impl AsRef<str>>) -> Option<String> {
    let mut items = items.into_iter();
    let mut formatted: Vec<_> = items.by_ref().take(MAX_LISTED).map(|item| sanitize_line(item.as_ref(), 120)).collect();
    formatted.extend(Some(items.count()).filter(|&count| count > 0).map(|count| format!("and {count} more")));
    formatted.join(", ").into_word()
}

fn format_commit(sha: Option<&str>, message: Option<&str>) -> String {
    join_words![sha.map(|sha| sha.get(..12).unwrap_or(sha)), message.and_then(|message| message.lines().next())]
}

/// A push has such a `before` if it creates a ref, and such an `after` if it deletes one.
fn is_zero_sha(push: &Value, key: &str) -> bool {
    push.text(key).is_some_and(|sha| sha.bytes().all(|digit| digit == b'0'))
}

/// Formats a full Git ref as `branch main` or `tag v1`.
fn format_ref(name: &str) -> String {
    prepend("branch ", name.strip_prefix("refs/heads/"))
        .or_else(|| prepend("tag ", name.strip_prefix("refs/tags/")))
        .unwrap_or_else(|| name.to_owned())
}

/// Returns a short, stable identifier for `text`.
pub fn hash_to_hex(text: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}
