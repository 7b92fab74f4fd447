//! Truncates an event to the limits of the strictest host, and escapes the sender's text.
//!
//! An oversized event is written in full to a file in `inbox/`, whose path becomes the field `full_path`.

use std::borrow::Cow;
use std::fmt::Write as _;
use std::io::{self, Write};

use sluice_types::escape::{escape_attribute, escape_channel_tags};

use crate::model::meta::{FULL_PATH, MAX_FIELDS, Meta, is_path_key};
use crate::state::StateDir;
use crate::state::inbox::InboxFile;

pub const MAX_CONTENT: usize = 16_000;
pub const MAX_VALUE: usize = 256;
const MAX_KEY_BYTES: usize = 64;

/// An escaped event that is within every limit.
#[derive(Debug)]
pub(crate) struct TruncatedEvent {
    pub content: String,
    pub meta: Meta,
    /// The complete event, if it was truncated.
    pub file: Option<InboxFile>,
}

/// An event before truncation. `reserved_field_count` is the number of fields that delivery may add.
pub(crate) struct EventDraft {
    pub content: String,
    pub meta: Meta,
    pub reserved_field_count: usize,
}

impl EventDraft {
    /// Writes a file, on a blocking thread, only if the event exceeds a limit.
    pub async fn truncate_to_limits(mut self, state: &StateDir) -> io::Result<TruncatedEvent> {
        if self.content.trim_start().is_empty() {
            self.content = "(empty message)".into();
        }
        if self.is_within_limits() {
            if let Cow::Owned(escaped) = escape_channel_tags(&self.content) {
                self.content = escaped;
            }
            return Ok(TruncatedEvent { content: self.content, meta: self.meta.into_escaped(), file: None });
        }
        let state = state.clone();
        tokio::task::spawn_blocking(move || {
            let mut file = InboxFile::create(&state, "event.txt")?;
            self.write_complete(&mut file)?;
            file.finish()?;
            let (content, meta) = self.truncate(&file.path().to_string_lossy());
            Ok(TruncatedEvent { content, meta, file: Some(file) })
        })
        .await?
    }

    fn is_within_limits(&self) -> bool {
        self.is_content_within_limit() && self.is_meta_within_limits(MAX_FIELDS - self.reserved_field_count)
    }

    fn is_content_within_limit(&self) -> bool {
        self.content.len() <= MAX_CONTENT && escape_channel_tags(&self.content).len() <= MAX_CONTENT
    }

    fn is_meta_within_limits(&self, max_field_count: usize) -> bool {
        self.meta.iter().len() <= max_field_count
            && self.meta.iter().all(|(key, value)| is_field_within_limits(key, value))
    }

    /// Writes the unmodified content, followed by the fields if truncation removes any.
    fn write_complete(&self, file: &mut impl Write) -> io::Result<()> {
        file.write_all(self.content.as_bytes())?;
        if !self.is_meta_within_limits(MAX_FIELDS - self.reserved_field_count - 1) {
            file.write_all(b"\n\nFields: ")?;
            self.meta.serialize_as_object(&mut serde_json::Serializer::pretty(file))?;
        }
        Ok(())
    }

    /// Keeps the start and the end of a long text, because a build log reports its failure at the end.
    fn truncate(self, path: &str) -> (String, Meta) {
        let fields = self.meta.iter().filter(|&(key, value)| key != FULL_PATH && is_field_within_limits(key, value));
        let mut meta = fields.take(MAX_FIELDS - self.reserved_field_count - 1).collect::<Meta>().into_escaped();
        meta.set(FULL_PATH, escape_attribute(path));

        let text = &self.content;
        if self.is_content_within_limit() {
            return (escape_channel_tags(text).into_owned(), meta);
        }
        const HEAD_BYTES: usize = 11_000;
        const TAIL_BYTES: usize = 4_800;
        let head = escape_channel_tags(&text[..text.floor_char_boundary(HEAD_BYTES)]);
        let tail = escape_channel_tags(&text[text.ceil_char_boundary(text.len().saturating_sub(TAIL_BYTES))..]);
        let mut content = head[..head.floor_char_boundary(HEAD_BYTES)].to_owned();
        let _ = write!(content, "\n[Truncated. All {} bytes are in the file that {FULL_PATH} names.]\n", text.len());
        content.push_str(&tail[tail.ceil_char_boundary(tail.len().saturating_sub(TAIL_BYTES))..]);
        (content, meta)
    }
}

/// A path has no length limit, because it contains the path of the state directory.
fn is_field_within_limits(key: &str, value: &str) -> bool {
    key.len() <= MAX_KEY_BYTES
        && (is_path_key(key) || (value.len() <= MAX_VALUE && escape_attribute(value).len() <= MAX_VALUE))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn truncated_event_is_within_limits_and_file_is_complete(
            unit in "(<channel|</channel>|<|é|🙂|\"|a| |\n){1,12}",
            repeats in 1..4000usize,
            fields in prop::collection::vec((".{0,70}", "(\"|<|\n|é|a){0,140}"), 0..24),
        ) {
            let mut meta = Meta::default();
            meta.extend_untrusted(fields);
            let draft = EventDraft { content: unit.repeat(repeats), meta: meta.clone(), reserved_field_count: 2 };
            let mut complete = Vec::new();
            draft.write_complete(&mut complete).unwrap();
            let complete = String::from_utf8(complete).unwrap();
            prop_assert!(complete.starts_with(&draft.content));

            let (content, retained) = draft.truncate("/inbox/file");
            prop_assert!(content.len() <= MAX_CONTENT);
            prop_assert!(!content.contains("<channel") && !content.contains("</channel"));
            prop_assert!(retained.iter().count() <= MAX_FIELDS - 2);
            for (key, value) in retained.iter() {
                prop_assert!(key.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_'));
                prop_assert!(value.len() <= MAX_VALUE && !value.contains(['"', '<', '\n']));
            }
            for (key, value) in meta.iter().filter(|(key, _)| retained.get(key).is_none()) {
                let field = format!("{key:?}: {}", serde_json::to_string(value).unwrap());
                prop_assert!(complete.contains(&field));
            }
        }
    }
}
