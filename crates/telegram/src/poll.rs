//! Long polling. A request with a higher offset acknowledges an update, so the offset advances only after the commit.
//!
//! The offset is never stored: Telegram retains unacknowledged updates, and the store discards duplicates. After a week
//! without updates Telegram restarts their IDs, so a stored offset could acknowledge updates that were never received.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use sluice_core::chat::{AdapterError, Message, UpdateSink};
use sluice_core::model::time::Timestamp;
use teloxide::payloads::{AnswerCallbackQuery, AnswerCallbackQuerySetters, GetUpdates};
use teloxide::types::AllowedUpdate;
use tokio::time::{Instant, sleep, sleep_until};

use crate::api::{Api, ApiError, ErrorCode, POLLING_CONFLICT_MESSAGE};
use crate::merge::{PartMerger, may_be_comment};
use crate::update::{RawUpdate, translate_updates};

/// Below the 30 s after which many proxies close an idle connection.
const POLL_TIMEOUT: Duration = Duration::from_secs(25);
/// Added to the poll timeout to give the HTTP request's timeout.
const REQUEST_TIMEOUT_MARGIN: Duration = Duration::from_secs(10);
/// Prevents a busy loop if the server returns an empty result immediately.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(3);
const PAGE_SIZE: u8 = 100;
/// An album, a long text or a forward is complete when no further part arrives for this long.
const PART_TIMEOUT: Duration = Duration::from_millis(500);
/// A client sends a comment just before its forward, and Telegram answers a pending poll within 2 ms of the comment.
const FORWARD_TIMEOUT: Duration = Duration::from_millis(50);
/// Selecting a message, forwarding it and typing a comment takes longer. Within this time of the previous update,
/// nothing waits for a forward, which also keeps a busy bot from delaying every page.
const MIN_FORWARD_IDLE_TIME: Duration = Duration::from_secs(3);
const MAX_EXTRA_POLLS: usize = 10;
const OFFSET_TTL: Duration = Duration::from_hours(1);

/// The time of the last polling conflict. Two programs that poll one bot each receive some of the messages, so a
/// successful poll does not show that the conflict is over.
#[derive(Default)]
pub struct ConflictTracker(Mutex<Option<Instant>>);

impl ConflictTracker {
    /// Records the result of a poll. Returns whether there was a recent conflict.
    fn record_poll(&self, is_conflict: bool) -> bool {
        let mut last_conflict = self.0.lock();
        *last_conflict = is_conflict.then(Instant::now).or(*last_conflict);
        last_conflict.is_some_and(|time| time.elapsed() < 2 * POLL_TIMEOUT)
    }
}

pub async fn poll_updates(
    api: &Api,
    conflicts: &ConflictTracker,
    sink: &dyn UpdateSink,
) -> Result<Infallible, AdapterError> {
    // The first poll returns immediately, so that `status` soon shows whether polling works.
    let (mut timeout, mut last_commit) = (Duration::ZERO, None::<(i32, Timestamp)>);
    let mut merger = PartMerger::default();
    loop {
        let offset = last_commit
            .filter(|&(_, committed_at)| Timestamp::now().duration_since(committed_at) < OFFSET_TTL)
            .map(|(update_id, _)| update_id.saturating_add(1));
        let started_at = Instant::now();
        let result = fetch_updates(api, offset, timeout).await;
        let is_conflict = matches!(result, Err(ApiError { code: Some(ErrorCode::PollingConflict), .. }));
        // A conflict in this poll is reported as its error instead.
        let should_warn = conflicts.record_poll(is_conflict) && !is_conflict;
        sink.set_warning(should_warn.then_some(POLLING_CONFLICT_MESSAGE));
        let mut raw_updates = result?;
        let is_idle = last_commit.is_none_or(|(_, time)| Timestamp::now().duration_since(time) > MIN_FORWARD_IDLE_TIME);
        if is_idle && !timeout.is_zero() {
            wait_for_forward(api, &mut raw_updates, offset, sink).await?;
        }
        let raw_updates = wait_for_parts(api, raw_updates, offset, sink).await?;
        sink.mark_connected().await;
        match raw_updates.iter().map(|update| update.id).max() {
            Some(last_id) => {
                let (updates, query_ids) = translate_updates(&raw_updates, sink.identity(), api.http.clock().now());
                let requires_mention = |message: &Message| sink.requires_mention(&message.scope, &message.text);
                let responses = sink.submit(merger.merge_parts(updates, sink.identity(), requires_mention)).await?;
                last_commit = Some((last_id, Timestamp::now()));
                for (query_id, response) in query_ids.into_iter().zip(responses) {
                    // Errors are ignored: this only stops the button's spinner, and an expired query always fails.
                    let request = AnswerCallbackQuery::new(query_id.into()).text(response);
                    let _ = api.call_with_timeout::<IgnoredAny, _>(&request, CALLBACK_TIMEOUT).await;
                }
            }
            None if !timeout.is_zero() => sleep_until(started_at + MIN_POLL_INTERVAL).await,
            None => {}
        }
        timeout = POLL_TIMEOUT;
    }
}

async fn fetch_updates(api: &Api, offset: Option<i32>, timeout: Duration) -> Result<Vec<RawUpdate>, ApiError> {
    use AllowedUpdate::{CallbackQuery, ChannelPost, EditedMessage, Message, MessageReaction, MyChatMember};
    // Telegram keeps the last list that any client sent, and its default list omits reactions.
    let allowed_updates = Some(vec![Message, EditedMessage, MessageReaction, CallbackQuery, ChannelPost, MyChatMember]);
    let request =
        GetUpdates { offset, limit: Some(PAGE_SIZE), timeout: timeout.as_secs().try_into().ok(), allowed_updates };
    let updates: Vec<Box<RawValue>> = api.call_with_timeout(&request, timeout + REQUEST_TIMEOUT_MARGIN).await?;
    Ok(updates.iter().filter_map(|json| RawUpdate::parse(json.get())).collect())
}

/// Appends the updates that have arrived after the last of `updates`.
async fn fetch_later_updates(api: &Api, updates: &mut Vec<RawUpdate>, offset: Option<i32>) -> Result<(), ApiError> {
    let last_id = updates.last().map(|update| update.id);
    let page = fetch_updates(api, offset, Duration::ZERO).await?;
    updates.extend(page.into_iter().filter(|update| Some(update.id) > last_id));
    Ok(())
}

/// Polls once more if `updates`, which were fetched at `offset`, end with what may be an authorized sender's comment.
async fn wait_for_forward(
    api: &Api,
    updates: &mut Vec<RawUpdate>,
    offset: Option<i32>,
    sink: &dyn UpdateSink,
) -> Result<(), ApiError> {
    let Some(last) = updates.last() else { return Ok(()) };
    let (translated, _) = translate_updates(std::slice::from_ref(last), sink.identity(), api.http.clock().now());
    if !translated
        .iter()
        .any(|(update, info)| may_be_comment(update, info, sink.identity()) && sink.is_authorized(update))
    {
        return Ok(());
    }
    sleep(FORWARD_TIMEOUT).await;
    // A poll that repeats an offset within 500 ms gets only one update. Either alternative selects the same updates.
    let equivalent_offset = offset.is_none().then_some(updates[0].id);
    fetch_later_updates(api, updates, equivalent_offset).await
}

/// Polls again at the same `offset` while further parts of a message arrive. An unauthorized sender causes no delay.
async fn wait_for_parts(
    api: &Api,
    mut updates: Vec<RawUpdate>,
    offset: Option<i32>,
    sink: &dyn UpdateSink,
) -> Result<Vec<RawUpdate>, AdapterError> {
    let is_authorized = |item: &&RawUpdate| {
        let (updates, _) = translate_updates(std::slice::from_ref(item), sink.identity(), api.http.clock().now());
        updates.iter().any(|(update, _)| sink.is_authorized(update))
    };
    let mut previous_item_count = 0;
    for _ in 0..MAX_EXTRA_POLLS {
        if updates.len() == usize::from(PAGE_SIZE) {
            // An album at the end of a full page may continue on the next page, so it is deferred to that page.
            let last_album_id = updates.last().and_then(|update| update.get_part_info().album_id);
            let album_index = updates
                .iter()
                .position(|update| last_album_id.is_some() && update.get_part_info().album_id == last_album_id)
                .filter(|&index| index > 0);
            updates.truncate(album_index.unwrap_or(updates.len()));
            break;
        }
        let item_count =
            updates.iter().filter(|update| update.get_part_info().may_continue()).filter(is_authorized).count();
        if item_count == std::mem::replace(&mut previous_item_count, item_count) {
            break;
        }
        sleep(PART_TIMEOUT).await;
        fetch_later_updates(api, &mut updates, offset).await?;
    }
    Ok(updates)
}
