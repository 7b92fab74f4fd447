//! Reads one chat's history from its cursor, which starts at the time when the chat was allowed.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::chat::access::authorize::AuthorizedChat;
use crate::chat::access::rules::Access;
use crate::chat::adapter::Adapter;
use crate::chat::http::retry::retry_idempotent;
use crate::chat::inbound::dispatch::{Connection, UpdateDispatcher};
use crate::chat::inbound::revisions::select_missed_revision;
use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::model::error::AdapterError;
use crate::chat::model::history::{HistoryPosition, HistoryQuery};
use crate::chat::model::message::{Message, Update};
use crate::event::inbound::Cursor;
use crate::model::time::Timestamp;

const CURSOR_KEY_PREFIX: &str = "cursor:";
/// Each thread costs a request on every connection, so a thread is no longer read after this time without messages.
const THREAD_TTL: Duration = Duration::from_hours(14 * 24);
/// A message that is younger than this may arrive both from the history and as a live update.
const OVERLAP_WINDOW: Duration = Duration::from_secs(600);

/// The keys of a chat's recently committed messages. Dispatching a rejected one again would log and count it twice.
#[derive(Default)]
pub struct DispatchedKeys(Mutex<HashMap<String, Instant>>);

impl DispatchedKeys {
    pub fn contains(&self, key: &str) -> bool {
        self.0.lock().contains_key(key)
    }

    pub fn insert_all(&self, new_keys: impl IntoIterator<Item = String>) {
        let (mut keys, now) = (self.0.lock(), Instant::now());
        for key in new_keys {
            // Only before a reallocation, which keeps the cost amortized.
            if keys.len() == keys.capacity() {
                keys.retain(|_, inserted_at| now - *inserted_at < OVERLAP_WINDOW);
            }
            keys.insert(key, now);
        }
    }
}

#[derive(Serialize, Deserialize)]
struct HistoryCursor {
    position: HistoryPosition,
    at: Timestamp,
}

impl HistoryCursor {
    fn parse(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    /// Whether every connection reads this cursor's chat.
    fn is_active(&self, now: Timestamp) -> bool {
        now.duration_since(self.at) < THREAD_TTL
    }

    fn to_stored(&self, address: &ChatAddress) -> Cursor {
        Cursor {
            name: format!("{CURSOR_KEY_PREFIX}{address}"),
            position: serde_json::to_string(self).unwrap_or_default(),
        }
    }
}

/// Returns the cursor that resumes the history of `address` after `message`.
pub fn make_cursor(address: &ChatAddress, message: &Message) -> Cursor {
    HistoryCursor { position: HistoryPosition::Message(message.id.clone()), at: message.at }.to_stored(address)
}

#[derive(Clone, Copy)]
pub struct HistoryReader<'a> {
    pub adapter: &'a dyn Adapter,
    pub dispatcher: &'a UpdateDispatcher,
    pub connection: &'a Connection,
}

impl HistoryReader<'_> {
    /// Returns the enabled rooms, followed by every chat that has an active cursor or a recent message of the bot.
    pub async fn list_rooms_and_threads(&self, access: &Access) -> Result<Vec<ChatAddress>, AdapterError> {
        let UpdateDispatcher { monitor, store, clock, .. } = self.dispatcher;
        monitor.refresh_snapshot().await?;
        let mut addresses: Vec<_> = access.groups.keys().map(|room_id| ChatAddress::new(&*room_id.0)).collect();
        for (chat_id, json) in store.values().list_by_prefix(CURSOR_KEY_PREFIX).await? {
            if HistoryCursor::parse(&json).is_some_and(|cursor| cursor.is_active(clock.now())) {
                addresses.push(ChatAddress::parse(&chat_id));
            }
        }
        let answered = store.sent_messages().list_addresses(clock.now().minus(THREAD_TTL)).await?;
        addresses.extend(
            answered.iter().map(|chat_id| ChatAddress::parse(chat_id)).filter(|address| address.thread.is_some()),
        );
        Ok(addresses)
    }

    /// Dispatches the unread messages of `address`, and appends the threads that start among them to `threads`.
    pub async fn read_history(
        &self,
        address: &ChatAddress,
        dispatched_keys: &DispatchedKeys,
        threads: &mut Vec<ChatAddress>,
    ) -> Result<(), AdapterError> {
        let UpdateDispatcher { access, monitor, clock, .. } = self.dispatcher;
        let scope = match retry_idempotent(|| self.adapter.get_chat_scope(address)).await {
            // A deleted thread is not an error.
            Err(AdapterError::Rejected(_)) if access.get_rules()?.find_room(&address.chat).is_none() => return Ok(()),
            result => result?,
        };
        let Ok(chat) = access.get_rules()?.authorize_chat(address.clone(), scope) else { return Ok(()) };
        let (mut position, _) = self.get_start_position(address, chat.scope()).await?;
        while let Some(mut page) =
            retry_idempotent(|| self.adapter.fetch_history(&chat, HistoryQuery::After(&position))).await?
        {
            let mut cursors = Vec::from_iter(page.messages.last().map(|last| make_cursor(address, last)));
            // Later pages do not mention this page's threads, so their cursors are created in the same commit.
            for thread in &page.threads {
                if let (position, false) = self.get_start_position(thread, chat.scope()).await? {
                    cursors.push(HistoryCursor { position, at: clock.now() }.to_stored(thread));
                }
            }
            threads.extend(page.threads);
            // Pairing does not replay earlier messages, even if it happened while this page was fetched.
            let snapshot = monitor.refresh_snapshot().await?;
            page.messages.retain(|message| {
                snapshot.get_backfill_start(&message.from.id, clock).is_none_or(|start| message.at >= start)
                    && !dispatched_keys.contains(&message.key)
            });
            let recent = page.messages.iter().filter(|message| clock.now().duration_since(message.at) < OVERLAP_WINDOW);
            let recent_keys: Vec<_> = recent.map(|message| message.key.clone()).collect();
            let updates = page.messages.into_iter().map(Update::from).chain(page.ignored).collect();
            self.dispatcher.dispatch_updates(self.connection, updates, cursors).await?;
            dispatched_keys.insert_all(recent_keys);
            match page.next.filter(|next| *next != position) {
                Some(next) => position = next,
                None => break,
            }
        }
        self.read_revisions(&chat).await
    }

    /// Dispatches the missed edits of, and reactions to, the messages of `chat` that are younger than `max_age`.
    async fn read_revisions(&self, chat: &AuthorizedChat) -> Result<(), AdapterError> {
        let UpdateDispatcher { access, monitor, store, clock, max_age, .. } = self.dispatcher;
        let oldest = clock.now().minus(*max_age);
        if self.load_cursor(chat.address()).await?.is_none_or(|cursor| cursor.at < oldest) {
            return Ok(());
        }
        let revisions = retry_idempotent(|| self.adapter.fetch_revisions(chat, oldest)).await?;
        let (snapshot, access, mut updates) = (monitor.refresh_snapshot().await?, access.get_rules()?, Vec::new());
        for revision in revisions {
            if snapshot.get_backfill_start(&revision.from.id, clock).is_none_or(|start| revision.at >= start) {
                let missed = select_missed_revision(store, revision, &access, &self.connection.bot).await?;
                updates.extend(missed.map(Update::from));
            }
        }
        self.dispatcher.dispatch_updates(self.connection, updates, Vec::new()).await.map(drop)
    }

    async fn load_cursor(&self, address: &ChatAddress) -> Result<Option<HistoryCursor>, AdapterError> {
        let json = self.dispatcher.store.values().get_value(format!("{CURSOR_KEY_PREFIX}{address}")).await?;
        Ok(json.as_deref().and_then(HistoryCursor::parse))
    }

    /// Returns the position of the chat's cursor, and whether the cursor is active. A chat that has no cursor, or was
    /// allowed after it, starts at the admission time of `scope`.
    async fn get_start_position(
        &self,
        address: &ChatAddress,
        scope: &ChatScope,
    ) -> Result<(HistoryPosition, bool), AdapterError> {
        let UpdateDispatcher { monitor, clock, .. } = self.dispatcher;
        let (ChatScope::Direct(id) | ChatScope::Room(id)) = scope;
        let start_time = monitor.refresh_snapshot().await?.get_backfill_start(id, clock).unwrap_or_else(|| clock.now());
        let cursor = self.load_cursor(address).await?.filter(|cursor| cursor.at >= start_time);
        let is_active = cursor.as_ref().is_some_and(|cursor| cursor.is_active(clock.now()));
        // An older message would not be delivered, and would only cause an expiry notice.
        let earliest = HistoryPosition::Time(start_time.max(clock.now().minus(THREAD_TTL)));
        Ok((cursor.map_or(earliest, |cursor| cursor.position), is_active))
    }
}
