//! Finds the chat that gets the output for an event, and the heading that it is shown under.

use std::sync::Arc;

use anyhow::Result;
use sluice_core::Context;
use sluice_core::model::ids::EventId;
use sluice_core::model::permission::PROMPT_TTL;
use sluice_core::model::time::Timestamp;
use sluice_core::relay::{RelayOrigin, ReplyTarget};
use sluice_core::store::records::StoredEvent;
use sluice_types::escape::escape_attribute;
use sluice_types::text::sanitize_line;

use crate::auth::senders::{SenderCache, Senders};

const MAX_HEADING_CHARS: usize = 200;

#[derive(Clone)]
pub struct Destination {
    pub target: ReplyTarget,
    pub origin: RelayOrigin,
}

/// Each method returns `None` unless the event's sender has `--reply-to` now.
#[derive(Clone)]
pub struct DestinationResolver {
    pub context: Context,
    pub senders: Arc<SenderCache>,
}

impl DestinationResolver {
    /// Without `event_id`, uses the chat's newest event.
    pub async fn resolve_chat(&self, chat_id: &str, event_id: Option<&str>) -> Result<Option<Destination>> {
        let Some(senders) = self.load_relaying_senders().await? else { return Ok(None) };
        let event_id = event_id.and_then(|id| id.parse().ok()).map(EventId);
        let event = self.context.store.turn_events().find_in_chat(escape_attribute(chat_id).into(), event_id).await?;
        Ok(event.and_then(|event| make_destination(&senders, &event)))
    }

    /// Uses the event that this session received last, for a host that doesn't say which event started its turn.
    pub async fn resolve_last_event(&self) -> Result<Option<Destination>> {
        let Some(senders) = self.load_relaying_senders().await? else { return Ok(None) };
        let (last_sent, since) = (*self.context.last_sent_sequence.borrow(), Timestamp::now().minus(PROMPT_TTL));
        let event = self.context.store.turn_events().find_last_sent(last_sent, since).await?;
        Ok(event.and_then(|event| make_destination(&senders, &event)))
    }

    /// `None` if no sender has `--reply-to`, so that no query is needed.
    async fn load_relaying_senders(&self) -> Result<Option<Arc<Senders>>> {
        Ok(Some(self.senders.load_senders_after_save().await?).filter(|senders| senders.has_reply_targets()))
    }
}

fn make_destination(senders: &Senders, event: &StoredEvent) -> Option<Destination> {
    let target = senders.get_reply_target(&event.origin)?;
    let (sender, chat_id) = (event.origin.sender.clone(), event.chat.clone()?);
    let link = event.meta.get("url").filter(|url| url.starts_with("https://") || url.starts_with("http://"));
    let origin = RelayOrigin { sender, chat_id, heading: format_heading(event), link: link.map(Into::into) };
    Some(Destination { target, origin })
}

/// The first line of a summary is its headline. A reply from the chat has its conversation's heading in `extra`.
pub fn format_heading(event: &StoredEvent) -> String {
    let first_line = || event.content.trim_start().lines().next().unwrap_or_default();
    sanitize_line(event.extra.as_deref().unwrap_or_else(first_line), MAX_HEADING_CHARS)
}
