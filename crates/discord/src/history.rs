//! Reads a channel's message history.

use std::time::Duration;

use serde::Deserialize;
use serenity::model::prelude::{ChannelId, MessageId, ReactionType};
use sluice_core::chat::http::{CLOCK_TOLERANCE, retry_idempotent};
use sluice_core::chat::{
    Action, AdapterError, ChatAddress, HistoryPage, HistoryPosition, HistoryQuery, Message, MessageKind, Update,
};
use sluice_core::model::time::Timestamp;

use crate::api::{Api, Route, ignore_rejection};
use crate::content::get_file_name;
use crate::lookup_cache::{ChannelKind, LookupCache};
use crate::markup::render_markup;
use crate::model::{self, parse_id};
use crate::send::format_emoji_segment;
use crate::threads::{resolve_channel, resolve_message_channel};
use crate::translate::{mark_as_edit, translate_message};

const PAGE_SIZE: usize = 100;
/// Discord recognizes a repeated nonce for "a few minutes".
const NONCE_TTL: Duration = Duration::from_secs(60);

/// One malformed message must not fail its whole page.
#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Valid(Box<model::Message>),
    Malformed { id: MessageId },
}

pub async fn fetch_history(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
    query: HistoryQuery<'_>,
) -> Result<HistoryPage, AdapterError> {
    let channel_id = match query {
        HistoryQuery::One(id) => resolve_message_channel(lookups, address, id).await?,
        HistoryQuery::Latest(_) | HistoryQuery::After(_) => resolve_channel(lookups, address).await?,
    };
    let (kind, mut page) = (lookups.get_channel_kind(channel_id).await?, HistoryPage::default());
    let entries = match query {
        HistoryQuery::One(id) => vec![Entry::Valid(Box::new(api.fetch_message(channel_id, id).await?))],
        HistoryQuery::Latest(limit) => list_messages(api, channel_id, kind, limit, None).await?,
        // The thread does not exist, so it has no missed messages.
        HistoryQuery::After(_) if address.thread.is_some() && !matches!(kind, ChannelKind::Thread { .. }) => Vec::new(),
        HistoryQuery::After(position) => {
            let after_id = match position {
                HistoryPosition::Time(time) => model::get_last_id_before(*time),
                HistoryPosition::Message(id) => parse_id(id, "message")?,
            };
            if lookups.is_thread_up_to_date(channel_id, after_id) {
                return Ok(page);
            }
            let entries = list_messages(api, channel_id, kind, PAGE_SIZE, Some(after_id)).await?;
            // Without Read Message History every page is empty. If only the last message was deleted, older ones remain.
            if entries.is_empty()
                && matches!(kind, ChannelKind::Room { .. } | ChannelKind::Thread { .. })
                && lookups.has_seen_message_after(channel_id, after_id)
                && list_messages(api, channel_id, kind, 1, None).await?.is_empty()
            {
                let message = "Discord returned an empty history. Give the bot Read Message History in that channel";
                return Err(AdapterError::Rejected(message.into()));
            }
            page.next = entries.get(PAGE_SIZE - 1).map(|entry| HistoryPosition::Message(get_id(entry).to_string()));
            if let ChannelKind::Room { guild_id, .. } | ChannelKind::Forum { guild_id, .. } = kind {
                page.threads = lookups.list_updated_threads(guild_id, channel_id, after_id).await?;
            }
            entries
        }
    };
    for entry in entries {
        match entry {
            Entry::Valid(message) if message.is_system_message() => {}
            Entry::Valid(message) => page.messages.push(translate_message(&message, kind, lookups).await?),
            Entry::Malformed { .. } => {
                page.ignored.push(Update::ignored(None, kind.to_scope().room(), "a malformed message in the history"))
            }
        }
    }
    Ok(page)
}

pub async fn fetch_revisions(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
    oldest: Timestamp,
) -> Result<Vec<Message>, AdapterError> {
    let channel_id = resolve_channel(lookups, address).await?;
    let (kind, mut revisions) = (lookups.get_channel_kind(channel_id).await?, Vec::new());
    if address.thread.is_some() && !matches!(kind, ChannelKind::Thread { .. }) {
        return Ok(revisions);
    }
    for entry in list_messages(api, channel_id, kind, PAGE_SIZE, None).await? {
        let Entry::Valid(message) = entry else { continue };
        if message.is_system_message() || model::to_timestamp(message.timestamp) < oldest {
            continue;
        }
        if message.author.id == api.bot_id {
            revisions.extend(fetch_reactions(api, &message, kind).await?);
        } else if let Some(edited_at) = message.edited_timestamp {
            revisions.push(mark_as_edit(translate_message(&message, kind, lookups).await?, edited_at));
        }
    }
    Ok(revisions)
}

/// A message lists only the emoji of its reactions, so their users need one request for each emoji.
async fn fetch_reactions(api: &Api, message: &model::Message, kind: ChannelKind) -> Result<Vec<Message>, AdapterError> {
    let (mut reactions, at) = (Vec::new(), model::to_timestamp(message.timestamp));
    for emoji in message.reactions.iter().filter_map(|reaction| ReactionType::deserialize(&reaction["emoji"]).ok()) {
        let Ok(segment) = format_emoji_segment(&emoji.to_string()) else { continue };
        let request = || {
            let route = Route::get("channels/{}/messages/{}/reactions/{}").with(message.channel_id).with(message.id);
            api.call(route.with(&segment), |get| get.query(&[("limit", PAGE_SIZE)]))
        };
        // A retry by core would repeat the earlier requests, and then hit the rate limit here again.
        let users: Option<Vec<model::User>> = ignore_rejection(retry_idempotent(request).await)?;
        reactions.extend(users.iter().flatten().map(|user| {
            let (id, address) = (message.id.to_string(), kind.to_address(message.channel_id));
            let reaction = Message::new(id, address, kind.to_scope(), user.into(), at, emoji.to_string());
            Message { kind: MessageKind::Reaction, mentions_bot: true, ..reaction }
        }));
    }
    Ok(reactions)
}

/// The history omits the nonce, so a text is identified by its content, and a file by its name and size.
pub async fn find_sent_messages(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
    action: &Action<'_>,
    age: Duration,
) -> Result<Vec<String>, AdapterError> {
    let mut ids = Vec::new();
    if age < NONCE_TTL {
        return Ok(ids);
    }
    let oldest = api.http.clock().now().minus(age + CLOCK_TOLERANCE);
    let is_match = |body: &model::Body| match action {
        Action::Send { text, .. } => render_markup(text).is_ok_and(|markup| markup.trim() == body.content.trim()),
        Action::Upload { file, .. } => {
            // If Discord changes a file's name, it keeps the original as the title.
            let has_name = |sent: &model::Attachment| sent.filename == file.name || get_file_name(sent) == file.name;
            body.attachments.iter().any(|sent| has_name(sent) && sent.size == file.size)
        }
        _ => false,
    };
    let channel_id = resolve_channel(lookups, address).await?;
    let (kind, mut after_id) = (lookups.get_channel_kind(channel_id).await?, Some(model::get_last_id_before(oldest)));
    while after_id.is_some() {
        let entries = list_messages(api, channel_id, kind, PAGE_SIZE, after_id).await?;
        after_id = entries.get(PAGE_SIZE - 1).map(|entry| get_id(entry).get());
        let is_sent = |entry: &&Entry| matches!(entry, Entry::Valid(message) if message.author.id == api.bot_id && is_match(&message.body));
        ids.extend(entries.iter().filter(is_sent).map(|entry| get_id(entry).to_string()));
    }
    Ok(ids)
}

/// Returns the message at which the thread starts, or else its first message, as in a forum.
pub async fn fetch_thread_root(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
) -> Result<Option<Message>, AdapterError> {
    let thread_id = resolve_channel(lookups, address).await?;
    let thread_kind = lookups.get_channel_kind(thread_id).await?;
    let ChannelKind::Thread { guild_id, room_id, .. } = thread_kind else { return Ok(None) };
    let starter = ignore_rejection(api.fetch_message(room_id, &thread_id.to_string()).await)?;
    let (message, kind) = match starter.filter(|message| !message.is_system_message()) {
        Some(message) => (Some(message), ChannelKind::Room { guild_id, room_id }),
        None => (fetch_first_message(api, thread_id, thread_kind).await?, thread_kind),
    };
    let Some(message) = message else { return Ok(None) };
    translate_message(&message, kind, lookups).await.map(Some)
}

/// Returns the oldest message that is not a system message, if it is among the first few.
async fn fetch_first_message(
    api: &Api,
    channel_id: ChannelId,
    kind: ChannelKind,
) -> Result<Option<model::Message>, AdapterError> {
    let entries = list_messages(api, channel_id, kind, 10, Some(0)).await?;
    Ok(entries.into_iter().find_map(|entry| match entry {
        Entry::Valid(message) if !message.is_system_message() => Some(*message),
        _ => None,
    }))
}

fn get_id(entry: &Entry) -> MessageId {
    match entry {
        Entry::Valid(message) => message.id,
        Entry::Malformed { id } => *id,
    }
}

/// Returns one page, oldest first.
async fn list_messages(
    api: &Api,
    channel_id: ChannelId,
    kind: ChannelKind,
    limit: usize,
    after_id: Option<u64>,
) -> Result<Vec<Entry>, AdapterError> {
    if matches!(kind, ChannelKind::Forum { .. }) {
        return Ok(Vec::new());
    }
    let route = Route::get("channels/{}/messages").with(channel_id);
    let mut entries: Vec<Entry> =
        api.call(route, |get| get.query(&[("limit", limit.min(PAGE_SIZE))]).query(&[("after", after_id)])).await?;
    entries.sort_by_key(get_id);
    Ok(entries)
}
