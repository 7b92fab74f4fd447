//! Reads a chat's message history. `conversations.history` omits thread replies, so each thread is read separately.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use slack_morphism::prelude::*;
use sluice_core::chat::http::{CLOCK_TOLERANCE, retry_idempotent};
use sluice_core::chat::{
    Action, AdapterError, AuthorizedChat, ChatAddress, HistoryPage, HistoryPosition, HistoryQuery, Message,
    MessageKind, Update, UserKind,
};
use sluice_core::model::time::Timestamp;
use sluice_types::json::format_redacted_error;

use crate::api::Api;
use crate::emoji::format_emoji;
use crate::id::{Ts, parse_message_id};
use crate::lookup_cache::LookupCache;
use crate::message::{SlackMessage, get_chat_scope, make_user, mark_as_edit};

/// The maximum that Slack recommends.
const PAGE_SIZE: u16 = 200;

/// Both bounds are inclusive.
#[derive(Clone, Copy)]
struct MessageRange {
    oldest: Option<Ts>,
    latest: Option<Ts>,
    /// Pagination stops at this many messages. `conversations.history` returns the newest first.
    limit: usize,
}

const UNBOUNDED: MessageRange = MessageRange { oldest: None, latest: None, limit: usize::MAX };

#[derive(Default, Deserialize)]
struct PageResponse {
    messages: Vec<Value>,
    response_metadata: Option<SlackResponseMetadata>,
}

pub async fn fetch_history(
    api: &Api,
    lookups: &LookupCache,
    chat: &AuthorizedChat,
    query: HistoryQuery<'_>,
) -> Result<HistoryPage, AdapterError> {
    let (address, bot, mut page) = (chat.address(), lookups.get_identity().await?, HistoryPage::default());
    let (is_thread, room_id) = (address.thread.is_some(), chat.scope().room());
    let messages = match query {
        HistoryQuery::One(id) => {
            let ts = Some(parse_message_id(id)?);
            list_messages(api, address, MessageRange { oldest: ts, latest: ts, ..UNBOUNDED }).await?.0
        }
        HistoryQuery::Latest(limit) => {
            let range = if is_thread { UNBOUNDED } else { MessageRange { limit, ..UNBOUNDED } };
            let (mut messages, _) = list_messages(api, address, range).await?;
            messages.split_off(messages.len().saturating_sub(limit))
        }
        HistoryQuery::After(position) => {
            let after = match position {
                HistoryPosition::Time(time) => Ts::from(*time),
                HistoryPosition::Message(id) => parse_message_id(id)?,
            };
            let (mut messages, parse_errors) =
                list_messages(api, address, MessageRange { oldest: Some(after), ..UNBOUNDED }).await?;
            for error in parse_errors {
                page.ignored.push(Update::ignored(
                    None,
                    room_id,
                    format!("a malformed message in the history: {error}"),
                ));
            }
            if !is_thread {
                // Slack cannot list the threads that have new replies, so one page of possible roots is checked.
                let range = MessageRange { oldest: None, latest: Some(after), limit: PAGE_SIZE.into() };
                // A retry by core would repeat the first request, and then hit the rate limit here again.
                let (older_messages, _) = retry_idempotent(|| list_messages(api, address, range)).await?;
                page.threads = find_updated_threads(address, older_messages.iter().chain(&messages), after);
            }
            // A thread's messages include its root for any range, and a room's include broadcast thread replies.
            messages.retain(|message| message.ts > after && message.get_thread_root().is_some() == is_thread);
            messages
        }
    };
    let names = lookups.get_names(bot, messages.iter().flat_map(SlackMessage::list_named_ids).collect()).await;
    for message in messages.iter().filter(|message| !message.is_system_message()) {
        match message.translate(&address.chat, &bot.id, &names) {
            Ok(message) => page.messages.push(message),
            Err(reason) => page.ignored.push(Update::ignored(Some(message.sender_id()), room_id, reason)),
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
    let (bot, oldest, is_thread) = (lookups.get_identity().await?, Ts::from(oldest), address.thread.is_some());
    // With `oldest`, a page could start at either end of the range.
    let range = if is_thread {
        MessageRange { oldest: Some(oldest), ..UNBOUNDED }
    } else {
        MessageRange { limit: PAGE_SIZE.into(), ..UNBOUNDED }
    };
    let (mut messages, _) = list_messages(api, address, range).await?;
    messages.retain(|message| message.ts >= oldest && message.get_thread_root().is_some() == is_thread);
    let (own, others): (Vec<_>, Vec<_>) = messages.iter().partition(|message| message.sender_id() == bot.id);
    let edits: Vec<_> = others.into_iter().filter_map(|message| Some((message, message.get_edit_time()?))).collect();
    let reactions: Vec<_> =
        own.into_iter().flat_map(|message| message.iter_reactions().map(|reaction| (message.ts, reaction))).collect();
    let ids = edits.iter().flat_map(|(message, _)| message.list_named_ids());
    let ids = ids.chain(reactions.iter().map(|(_, (_, user_id))| (*user_id).to_owned())).collect();
    let names = lookups.get_names(bot, ids).await;
    let edits = edits.into_iter().filter_map(|(message, edited_at)| {
        Some(mark_as_edit(message.translate(&address.chat, &bot.id, &names).ok()?, edited_at))
    });
    let reactions = reactions.into_iter().map(|(ts, (name, user_id))| {
        let (from, scope) = (make_user(user_id, UserKind::Human, &names), get_chat_scope(&address.chat, user_id));
        let reaction =
            Message::new(ts.to_string(), address.clone(), scope, from, ts.to_timestamp(), format_emoji(name));
        Message { kind: MessageKind::Reaction, mentions_bot: true, ..reaction }
    });
    Ok(edits.chain(reactions).collect())
}

/// A text is identified by its nonce, and a file by its name and size.
pub async fn find_sent_messages(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
    action: &Action<'_>,
    age: Duration,
) -> Result<Vec<String>, AdapterError> {
    let (Action::Send { reply_to, nonce, .. } | Action::Upload { reply_to, nonce, .. }) = *action else {
        return Ok(Vec::new());
    };
    // The first request of a process also sets the clock, and can take long.
    let (start_time, bot) = (Instant::now(), lookups.get_identity().await?);
    let oldest = api.http.clock().now().minus(age + start_time.elapsed() + CLOCK_TOLERANCE);
    let thread = address.thread.clone().or(reply_to.map(str::to_owned));
    let range = MessageRange { oldest: Some(oldest.into()), ..UNBOUNDED };
    let (messages, _) = list_messages(api, &ChatAddress { chat: address.chat.clone(), thread }, range).await?;
    let get_id = |message: &SlackMessage| match action {
        Action::Upload { file, .. } => message.find_file_id(&file.name, file.size),
        _ => message.has_nonce(nonce).then(|| message.ts.to_string()),
    };
    Ok(messages.iter().filter(|message| message.sender_id() == bot.id).filter_map(get_id).collect())
}

/// Returns the messages in `range`, oldest first, and the errors of those that failed to parse. Slack does not
/// guarantee at which end of `range` pagination starts, so all pages are read.
async fn list_messages(
    api: &Api,
    address: &ChatAddress,
    range: MessageRange,
) -> Result<(Vec<SlackMessage>, Vec<String>), AdapterError> {
    let (mut messages, mut parse_errors, mut cursor) = (Vec::new(), Vec::new(), None);
    loop {
        let page = match fetch_page(api, address, range, cursor.clone()).await {
            // Restarting from the first page would hit the same rate limit at the same page.
            Err(AdapterError::RateLimited(delay)) if cursor.is_some() => {
                tokio::time::sleep(delay).await;
                continue;
            }
            result => result?,
        };
        for json in page.messages {
            match serde_json::from_value::<SlackMessage>(json) {
                Ok(message) => messages.push(message),
                Err(error) => parse_errors.push(format_redacted_error(&error)),
            }
        }
        let next_cursor = page.response_metadata.and_then(|metadata| metadata.next_cursor);
        cursor = next_cursor.filter(|next| !next.0.is_empty() && Some(next) != cursor.as_ref());
        if cursor.is_none() || messages.len() >= range.limit {
            messages.sort_by_key(|message| message.ts);
            messages.dedup_by_key(|message| message.ts);
            return Ok((messages, parse_errors));
        }
    }
}

async fn fetch_page(
    api: &Api,
    address: &ChatAddress,
    range: MessageRange,
    cursor: Option<SlackCursorId>,
) -> Result<PageResponse, AdapterError> {
    let (channel, oldest, latest) =
        (SlackChannelId(address.chat.clone()), range.oldest.map(Into::into), range.latest.map(Into::into));
    let (limit, inclusive) = (Some(range.limit.try_into().unwrap_or(PAGE_SIZE).min(PAGE_SIZE)), Some(true));
    let Some(root_id) = &address.thread else {
        let request = SlackApiConversationsHistoryRequest {
            channel: Some(channel),
            cursor,
            latest,
            limit,
            oldest,
            inclusive,
            include_all_metadata: None,
        };
        return Ok(api.call("conversations.history", &request).await?);
    };
    let ts = parse_message_id(root_id)?.into();
    let request = SlackApiConversationsRepliesRequest { channel, ts, cursor, latest, limit, oldest, inclusive };
    match api.call("conversations.replies", &request).await {
        // The thread was deleted, so it has no missed messages.
        Err(error) if error.code == "thread_not_found" => Ok(PageResponse::default()),
        result => Ok(result?),
    }
}

/// Returns the threads in `messages` that have a reply newer than `after`.
fn find_updated_threads<'a>(
    address: &ChatAddress,
    messages: impl Iterator<Item = &'a SlackMessage>,
    after: Ts,
) -> Vec<ChatAddress> {
    let get_updated_root = |message: &SlackMessage| match message.latest_reply {
        Some(latest_reply) => (latest_reply > after).then_some(message.ts),
        None => message.get_thread_root().filter(|_| message.ts > after),
    };
    let roots: BTreeSet<Ts> = messages.filter_map(get_updated_root).collect();
    roots.into_iter().map(|root| ChatAddress { chat: address.chat.clone(), thread: Some(root.to_string()) }).collect()
}
