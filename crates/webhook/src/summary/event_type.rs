//! The classification of an event, shared by filters, `log` and the event's attributes.

use std::fmt;

/// The statuses that `failure` or `failed` matches in a filter.
const FAILURE_STATUSES: [&str; 5] = ["failure", "failed", "error", "timed_out", "startup_failure"];

#[derive(Clone, Debug, Default)]
pub struct EventType {
    pub kind: String,
    pub action: Option<String>,
    pub status: Option<String>,
    pub severity: Option<String>,
    /// Other names of `kind` that a filter may use.
    pub aliases: Vec<String>,
    /// A ping or unfinished work, which is excluded unless a filter includes it.
    pub is_noise: bool,
}

impl EventType {
    pub fn new(kind: Option<impl AsRef<str>>) -> Self {
        Self { kind: parse_keyword(kind).unwrap_or_else(|| "unknown".into()), ..Self::default() }
    }

    pub fn with_action(self, action: Option<impl AsRef<str>>) -> Self {
        Self { action: parse_keyword(action), ..self }
    }

    pub fn with_status(self, status: Option<impl AsRef<str>>) -> Self {
        Self { status: parse_keyword(status), ..self }
    }

    /// Sets the status of a CI task, with the severity `error` if it failed.
    pub fn with_outcome(self, status: Option<impl AsRef<str>>) -> Self {
        let event_type = self.with_status(status);
        let severity = if event_type.has_failed() { "error" } else { "info" };
        event_type.with_severity(Some(severity))
    }

    pub fn with_severity(self, severity: Option<impl AsRef<str>>) -> Self {
        Self { severity: parse_keyword(severity), ..self }
    }

    pub fn with_noise(self, is_noise: bool) -> Self {
        Self { is_noise, ..self }
    }

    pub fn has_failed(&self) -> bool {
        self.status.as_deref().is_some_and(is_failure)
    }

    /// A dotted kind also matches each of its parts. GitHub's and Sentry's docs use the form `kind.action`.
    pub fn matches_keyword(&self, keyword: &str) -> bool {
        let is_compound = keyword.contains('.') && !self.kind.contains('.');
        self.attributes().any(|(_, known)| known == keyword)
            || self.aliases.iter().any(|alias| alias == keyword)
            || self.kind.split('.').any(|part| part == keyword)
            || self.kind.strip_prefix(keyword).is_some_and(|rest| rest.starts_with('.'))
            || keyword.rsplit_once('.').is_some_and(|(kind, last)| kind == self.kind && self.matches_keyword(last))
            || (is_compound && keyword.split('.').all(|part| self.matches_keyword(part)))
            || (matches!(keyword, "failure" | "failed") && self.has_failed())
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let optional = [("action", &self.action), ("status", &self.status), ("severity", &self.severity)];
        let optional = optional.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?)));
        std::iter::once(("event", &*self.kind)).chain(optional)
    }
}

pub fn is_failure(status: &str) -> bool {
    FAILURE_STATUSES.contains(&status)
}

/// Accepts only a short identifier, since the value is logged.
pub fn parse_keyword(text: Option<impl AsRef<str>>) -> Option<String> {
    let is_identifier =
        |text: &&str| text.len() <= 64 && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-./".contains(&b));
    text.as_ref().map(AsRef::as_ref).filter(is_identifier).map(str::to_ascii_lowercase)
}

/// Uses the filter syntax.
impl fmt::Display for EventType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind)?;
        self.status.as_ref().or(self.action.as_ref()).map_or(Ok(()), |detail| write!(f, ":{detail}"))
    }
}
