//! Selects the edits and reactions that were missed while no receiver was connected.
//!
//! A history shows only the current state of each message, so that state is compared with the stored events.

use std::time::Duration;

use crate::chat::access::rules::Access;
use crate::chat::content::format::{EventExtra, compute_fingerprint, format_content};
use crate::chat::model::address::ChatAddress;
use crate::chat::model::message::{Message, MessageKind};
use crate::chat::model::profile::BotIdentity;
use crate::store::QueueStore;
use crate::store::error::Result;

/// How long the platform may still deliver a live copy of a reaction that was read from the history.
pub const LIVE_COPY_WINDOW: Duration = Duration::from_mins(10);
/// Slack's history has the time of an edit in whole seconds.
const EDIT_TIME_RESOLUTION: Duration = Duration::from_secs(1);

/// The deduplication key of a reaction from the history, which has neither an ID nor a time.
pub fn format_recovered_reaction_key(reaction: &Message) -> String {
    format!("reaction/{}/{}/{}", reaction.id, reaction.from.id, reaction.text)
}

/// Returns `revision`, an edit or a reaction, if it is from an authorized sender and no stored event reports it.
pub async fn select_missed_revision(
    store: &QueueStore,
    mut revision: Message,
    access: &Access,
    bot: &BotIdentity,
) -> Result<Option<Message>> {
    if access.authorize_user(&revision.from, &revision.scope).is_err() {
        return Ok(None);
    }
    let (received, chat) = (store.received_messages(), revision.address.chat.clone());
    let is_missed = if revision.kind == MessageKind::Reaction {
        let Some(sent) = store.sent_messages().find_message(chat, revision.id.clone()).await? else { return Ok(None) };
        (revision.address, revision.key) =
            (ChatAddress::parse(&sent.chat_address), format_recovered_reaction_key(&revision));
        let (content, _) = format_content(&revision, access, bot);
        let events = received.list_versions(sent.chat_address, revision.id.clone()).await?;
        !events.iter().any(|event| event.origin.sender == revision.from.id && event.content.starts_with(&content))
    } else {
        let events = received.list_versions(revision.address.to_string(), revision.id.clone()).await?;
        // A later edit can arrive live while the history is read. RFC 3339 times in UTC sort as text.
        let latest_time = revision.at.plus(EDIT_TIME_RESOLUTION).to_string();
        let mut versions = events.iter().filter_map(|event| Some((EventExtra::from_event(event).fingerprint?, event)));
        match versions.next() {
            Some((_, event)) if event.meta.get("ts").is_some_and(|time| time > &*latest_time) => false,
            Some((fingerprint, _)) => fingerprint != compute_fingerprint(&revision),
            // The edit has added the mention, unless the message was processed as a command or a verdict.
            None => revision.mentions_bot && !received.is_processed(format!("{chat}/{}", revision.id)).await?,
        }
    };
    Ok(is_missed.then_some(revision))
}
