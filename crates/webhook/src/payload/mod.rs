//! Parses a verified body, sent as JSON or in a form field.

pub mod bounded;
pub mod fields;
pub mod redact;

use std::io::{self, Write};

use encoding_rs::UTF_8;
use serde_json::Value;
use sluice_types::json::replace_lone_surrogates;

use crate::rejection::Rejection;
use crate::scheme::Scheme;

const MAX_FORM_FIELDS: usize = 100;

pub struct Payload {
    /// A string, if the body is plain text.
    pub value: Value,
    /// The original JSON, kept only if `value` is truncated.
    original_json: Option<String>,
    pub is_truncated: bool,
}

impl Payload {
    /// Detects the format from `body`: `Content-Type` is not signed, and all providers send UTF-8.
    pub fn parse(scheme: Scheme, body: &[u8]) -> Result<Self, Rejection> {
        let text = UTF_8.decode(body).0;
        let start = text.trim_start();
        if start.is_empty() {
            return Err(Rejection::bad_request("the body is empty"));
        }
        if start.starts_with(['{', '[']) {
            return Self::from_json(&text);
        }
        let form = || form_urlencoded::parse(start.trim_end().as_bytes());
        if let Some((_, json)) = form().next().filter(|(name, _)| name == "payload") {
            return Self::from_json(&json);
        }
        let value = if scheme == Scheme::Slack { form().take(MAX_FORM_FIELDS).collect() } else { text.into() };
        Ok(Self { value, original_json: None, is_truncated: false })
    }

    fn from_json(json: &str) -> Result<Self, Rejection> {
        let (value, is_truncated) =
            bounded::parse_json(&replace_lone_surrogates(json)).map_err(Rejection::malformed_json)?;
        Ok(Self { value, original_json: is_truncated.then(|| json.to_owned()), is_truncated })
    }

    /// Replaces the content, so that the event and its payload file can contain only `redacted`.
    pub fn replace_value(&mut self, redacted: Value) {
        (self.value, self.original_json) = (redacted, None);
    }

    pub fn file_name(&self) -> &'static str {
        if self.value.is_string() { "payload.txt" } else { "payload.json" }
    }

    /// Writes indented JSON, since a model's tools read and search by line.
    pub fn write_to(&self, file: &mut impl Write) -> io::Result<()> {
        match self.original_json.as_deref().or(self.value.as_str()) {
            Some(text) => file.write_all(text.as_bytes()),
            None => Ok(serde_json::to_writer_pretty(file, &self.value)?),
        }
    }
}
