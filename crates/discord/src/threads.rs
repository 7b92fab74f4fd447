//! The threads in which the bot answers a mention.
//!
//! A thread that starts at a message has that message's ID. The mention and the thread's messages therefore share the
//! address `CHANNEL:MESSAGE`. The thread is created by the first message that is sent to that address.

use serde_json::json;
use serenity::model::prelude::{ChannelId, MessageId};
use sluice_core::chat::{AdapterError, ChatAddress};
use sluice_types::text::sanitize_line;

use crate::api::{Api, Route, ignore_rejection};
use crate::lookup_cache::{ChannelKind, LookupCache};
use crate::model::{self, parse_id};
use crate::translate::extract_text;

/// Discord allows 100 UTF-16 code units, and a character has at most two.
const MAX_NAME_LENGTH: usize = 48;

/// Returns the thread of `address` if it exists, and otherwise its channel.
pub async fn resolve_channel(lookups: &LookupCache, address: &ChatAddress) -> Result<ChannelId, AdapterError> {
    let channel_id = parse_id(&address.chat, "channel")?;
    let Some(thread) = &address.thread else { return Ok(channel_id) };
    let thread_id = parse_id(thread, "thread")?;
    match ignore_rejection(lookups.get_channel_kind(thread_id).await)? {
        Some(ChannelKind::Thread { room_id, .. }) if room_id == channel_id => Ok(thread_id),
        // Only the channel was authorized.
        Some(_) => Err(AdapterError::Rejected(format!("{thread_id} is not a thread of channel {channel_id}"))),
        None => Ok(channel_id),
    }
}

/// Returns the channel that contains `message_id`. The message that starts a thread is outside it.
pub async fn resolve_message_channel(
    lookups: &LookupCache,
    address: &ChatAddress,
    message_id: &str,
) -> Result<ChannelId, AdapterError> {
    if address.thread.as_deref() == Some(message_id) {
        parse_id(&address.chat, "channel")
    } else {
        resolve_channel(lookups, address).await
    }
}

/// Returns the channel and the quoted message for a new message. If Discord refuses to create the thread, the message
/// goes to the channel and quotes the mention.
pub async fn resolve_destination<'a>(
    api: &Api,
    lookups: &LookupCache,
    address: &'a ChatAddress,
    reply_to: Option<&'a str>,
) -> Result<(ChannelId, Option<&'a str>), AdapterError> {
    let mut channel_id = resolve_channel(lookups, address).await?;
    let Some(thread) = address.thread.as_deref() else { return Ok((channel_id, reply_to)) };
    if channel_id.to_string() != thread {
        // Another process may have created the thread first, so the lookup is repeated after a rejection.
        ignore_rejection(create_thread(api, lookups, channel_id, thread).await)?;
        channel_id = resolve_channel(lookups, address).await?;
    }
    let is_in_thread = channel_id.to_string() == thread;
    Ok((channel_id, if is_in_thread { reply_to.filter(|&id| id != thread) } else { reply_to.or(Some(thread)) }))
}

/// The thread is named after the text of the message `message_id`.
async fn create_thread(
    api: &Api,
    lookups: &LookupCache,
    channel_id: ChannelId,
    message_id: &str,
) -> Result<(), AdapterError> {
    let (kind, handle) = (lookups.get_channel_kind(channel_id).await?, &lookups.get_identity().await?.handle);
    let message = ignore_rejection(api.fetch_message(channel_id, message_id).await)?;
    let text =
        message.map(|message| extract_text(&message, kind).replace(&format!("@{handle}"), "")).unwrap_or_default();
    let body =
        json!({ "name": sanitize_line(if text.trim().is_empty() { handle } else { text.trim() }, MAX_NAME_LENGTH) });
    let route = Route::post("channels/{}/messages/{}/threads")
        .with(channel_id)
        .with(parse_id::<MessageId>(message_id, "message")?);
    let thread: model::Channel = api.call(route, |post| post.json(&body)).await?;
    lookups.cache_channel(&thread).map(drop)
}
