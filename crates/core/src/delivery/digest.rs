//! Combines events into one notification. Each is one line of JSON, so its text cannot forge another event.

use std::io::{self, Write};

use sluice_types::escape::escape_attribute;

use crate::event::truncate::MAX_CONTENT;
use crate::mcp::message::{EventMeta, Notification};
use crate::model::meta::{FULL_PATH, Meta};
use crate::state::StateDir;
use crate::state::inbox::InboxFile;

/// The lines are inline until they exceed the content limit, and in a file after that.
#[derive(Default)]
pub(super) struct Digest {
    lines: Vec<u8>,
    file: Option<InboxFile>,
    event_count: usize,
    /// The `chat_id` that all added events share.
    chat: Option<String>,
}

impl Digest {
    pub fn add_event(&mut self, event: &Notification, state: &StateDir) -> io::Result<()> {
        let chat = event.meta.0.get("chat_id");
        self.chat = chat.filter(|&chat| self.event_count == 0 || self.chat.as_deref() == Some(chat)).map(str::to_owned);
        self.event_count += 1;
        serde_json::to_writer(&mut self.lines, event)?;
        self.lines.push(b'\n');
        if self.file.is_none() && self.lines.len() > MAX_CONTENT - 200 {
            self.file = Some(InboxFile::create(state, "digest.jsonl")?);
        }
        if let Some(file) = &mut self.file {
            file.write_all(&self.lines)?;
            self.lines.clear();
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<(Notification, Option<InboxFile>)> {
        let mut meta = Meta::default();
        meta.set("digest", self.event_count.to_string());
        if let Some(chat) = self.chat {
            meta.set("chat_id", chat);
        }
        let header = format!(
            "{} events, too many to send individually. Oldest first, one JSON object per line",
            self.event_count
        );
        let content = match &mut self.file {
            Some(file) => {
                file.finish()?;
                meta.set(FULL_PATH, escape_attribute(&file.path().to_string_lossy()));
                format!("{header}, they are in the file that {FULL_PATH} names.")
            }
            None => format!("{header}:\n{}", String::from_utf8_lossy(&self.lines).trim_end()),
        };
        Ok((Notification { content, meta: EventMeta(meta) }, self.file))
    }
}
