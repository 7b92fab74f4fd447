//! Reads the messages that were sent while no receiver was connected, on platforms that do not queue them.
//!
//! Each chat has its own task, so a slow or failing history affects no other chat. A live message waits briefly for
//! its own chat's history, which preserves order. It moves the chat's cursor only if that history is complete.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::chat::http::retry::retry_idempotent;
use crate::chat::inbound::history::{DispatchedKeys, HistoryReader, make_cursor};
use crate::chat::model::address::ChatAddress;
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::{MessageKind, Update};
use crate::model::health::{Health, HealthComponent};
use crate::sys::backoff::Backoff;

/// How long live messages wait for their chat's history. Slack expects an acknowledgement within three seconds.
const LIVE_WAIT_TIMEOUT: Duration = Duration::from_secs(2);
/// Chats are read one after another, to stay within rate limits, unless one takes longer than this.
const STAGGER_DELAY: Duration = Duration::from_millis(250);
const MIN_REREAD_DELAY: Duration = Duration::from_secs(1);
const MAX_REREAD_DELAY: Duration = Duration::from_secs(60);
/// There may be many threads, and each costs a request.
const MAX_THREAD_REREAD_DELAY: Duration = Duration::from_secs(600);

/// The backfill of one connection.
pub struct Backfill<'a> {
    reader: HistoryReader<'a>,
    health: &'a Health,
    /// Whether another program receives some of the live updates, so that a live message says nothing about gaps.
    pub is_connection_shared: AtomicBool,
    /// `None` until the adapter requests a backfill.
    chats: Mutex<Option<HashMap<ChatAddress, Arc<ChatState>>>>,
    jobs: Mutex<Vec<Job>>,
    has_jobs: Notify,
    /// The current error of each chat, by its description.
    problems: Mutex<BTreeMap<String, String>>,
}

enum Job {
    CancelAll,
    /// Signals when every chat has been attempted once.
    ReadAllChats(oneshot::Sender<()>),
    ReadChat(ChatAddress, Arc<ChatState>),
}

#[derive(Default)]
struct ChatState {
    status: watch::Sender<Status>,
    dispatched_keys: DispatchedKeys,
    reread_requested: Notify,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Status {
    #[default]
    Reading,
    /// Still reading, and live messages wait until this deadline.
    Awaited(Instant),
    Complete,
    /// Live messages are accepted without waiting, and the cursor is kept for a later attempt.
    Failed,
}

impl ChatState {
    async fn wait_for_attempt(&self) {
        let _ = self.status.subscribe().wait_for(|status| matches!(status, Status::Complete | Status::Failed)).await;
    }
}

impl<'a> Backfill<'a> {
    pub fn new(reader: HistoryReader<'a>, health: &'a Health) -> Self {
        Self {
            reader,
            health,
            is_connection_shared: false.into(),
            chats: Mutex::default(),
            jobs: Mutex::default(),
            has_jobs: Notify::new(),
            problems: Mutex::default(),
        }
    }

    /// Polls the tasks of all chats.
    pub async fn run_jobs(&self) -> Infallible {
        let mut tasks: FuturesUnordered<BoxFuture<'_, ()>> = FuturesUnordered::new();
        loop {
            let jobs = take(&mut *self.jobs.lock());
            for job in jobs {
                match job {
                    Job::CancelAll => tasks.clear(),
                    Job::ReadAllChats(done) => tasks.push(Box::pin(self.read_all_chats(done))),
                    Job::ReadChat(address, state) => tasks.push(Box::pin(self.maintain_chat(address, state))),
                }
            }
            tokio::select! {
                biased;
                () = self.has_jobs.notified() => {}
                Some(()) = tasks.next() => {}
            }
        }
    }

    /// Marks every chat as unread.
    pub fn reset_state(&self) {
        *self.chats.lock() = Some(HashMap::new());
        self.problems.lock().clear();
        self.health.clear(HealthComponent::Backfill);
        self.push_job(Job::CancelAll);
    }

    /// Resolves when every chat has been attempted once. Failed chats are retried afterwards.
    pub async fn backfill_all_chats(&self) {
        let (sender, receiver) = oneshot::channel();
        self.push_job(Job::ReadAllChats(sender));
        let _ = receiver.await;
    }

    /// Dispatches `updates` in order.
    pub async fn dispatch_live_updates(&self, updates: Vec<Update>) -> Result<Vec<String>, AdapterError> {
        let HistoryReader { dispatcher, connection, .. } = self.reader;
        let dispatch = |updates, cursors| dispatcher.dispatch_updates(connection, updates, cursors);
        if self.chats.lock().is_none() {
            return dispatch(updates, Vec::new()).await;
        }
        let (mut pending_updates, mut cursors, mut responses) = (Vec::new(), Vec::new(), Vec::new());
        let (is_shared, mut uncovered_messages) = (self.is_connection_shared.load(Ordering::Relaxed), Vec::new());
        for update in updates {
            if let Update::Message(message) = &update
                && !message.is_ephemeral
            {
                let address = message.get_source_address();
                if dispatcher.access.get_rules()?.authorize_user(&message.from, &message.scope).is_ok() {
                    if self.get_chat(&address).is_none() {
                        // The new chat's history contains this message, which must not overtake the earlier updates.
                        responses.extend(dispatch(take(&mut pending_updates), take(&mut cursors)).await?);
                    }
                    let state = self.start_chat(&address);
                    if let Some(deadline) = get_wait_deadline(&state, is_shared) {
                        responses.extend(dispatch(take(&mut pending_updates), take(&mut cursors)).await?);
                        let _ = timeout_at(deadline, state.wait_for_attempt()).await;
                    }
                    if *state.status.borrow() != Status::Complete {
                        tracing::warn!(
                            "The history of chat {address} is incomplete, so a missed message may arrive late"
                        );
                    }
                }
                match self.get_chat(&address).filter(|_| message.kind == MessageKind::New) {
                    Some(state) if state.dispatched_keys.contains(&message.key) => continue,
                    // The cursor also passes a rejected message, so that a later rule change does not replay it.
                    Some(state) if !is_shared && *state.status.borrow() == Status::Complete => {
                        cursors.push(make_cursor(&address, message));
                    }
                    Some(state) => uncovered_messages.push((state, message.key.clone())),
                    None => {}
                }
            }
            pending_updates.push(update);
        }
        responses.extend(dispatch(pending_updates, cursors).await?);
        // Only after the commit, because the history's cursor then passes these messages.
        for (state, key) in uncovered_messages {
            state.dispatched_keys.insert_all([key]);
        }
        Ok(responses)
    }

    fn push_job(&self, job: Job) {
        self.jobs.lock().push(job);
        self.has_jobs.notify_one();
    }

    fn get_chat(&self, address: &ChatAddress) -> Option<Arc<ChatState>> {
        self.chats.lock().as_ref()?.get(address).cloned()
    }

    /// Starts the task for `address` unless it has one.
    fn start_chat(&self, address: &ChatAddress) -> Arc<ChatState> {
        let start_task = || {
            let state = Arc::new(ChatState::default());
            self.push_job(Job::ReadChat(address.clone(), state.clone()));
            state
        };
        self.chats.lock().get_or_insert_default().entry(address.clone()).or_insert_with(start_task).clone()
    }

    async fn start_chats(&self, addresses: Vec<ChatAddress>) -> Vec<Arc<ChatState>> {
        let mut states = Vec::new();
        for address in addresses {
            let state = self.start_chat(&address);
            let _ = timeout(STAGGER_DELAY, state.wait_for_attempt()).await;
            states.push(state);
        }
        states
    }

    async fn read_all_chats(&self, done: oneshot::Sender<()>) {
        let (mut done, mut backoff) = (Some(done), Backoff::new(MIN_REREAD_DELAY, MAX_REREAD_DELAY));
        loop {
            let result = self.start_all_chats().await;
            self.track_problem("some chats".into(), result.as_ref().err());
            done.take();
            if result.is_ok() {
                break;
            }
            backoff.sleep().await;
        }
    }

    async fn start_all_chats(&self) -> Result<(), AdapterError> {
        let access = self.reader.dispatcher.access.get_rules()?;
        let addresses = self.reader.list_rooms_and_threads(&access).await?;
        let start_direct_chats = async {
            let (mut states, mut result) = (Vec::new(), Ok(()));
            for user_id in access.allow_from.iter().rev() {
                match retry_idempotent(|| self.reader.adapter.open_direct_chat(&user_id.0)).await {
                    Ok(address) => states.extend(self.start_chats(vec![address]).await),
                    // An allowed bot has no direct chat.
                    Err(AdapterError::Rejected(reason)) => {
                        tracing::debug!("No direct chat with {}: {reason}", user_id.0)
                    }
                    Err(error) => result = Err(error),
                }
            }
            (states, result)
        };
        let ((mut states, result), room_states) = tokio::join!(start_direct_chats, self.start_chats(addresses));
        states.extend(room_states);
        let attempts: Vec<_> = states.iter().map(|state| state.wait_for_attempt()).collect();
        let _ = timeout(LIVE_WAIT_TIMEOUT, join_all(attempts)).await;
        result
    }

    /// Reads the chat's history until it succeeds, and repeatedly while the connection is shared.
    async fn maintain_chat(&self, address: ChatAddress, state: Arc<ChatState>) {
        let max_delay = if address.thread.is_some() { MAX_THREAD_REREAD_DELAY } else { MAX_REREAD_DELAY };
        let mut backoff = Backoff::new(MIN_REREAD_DELAY, max_delay);
        loop {
            let mut threads = Vec::new();
            let result = self.reader.read_history(&address, &state.dispatched_keys, &mut threads).await;
            self.track_problem(format!("chat {address}"), result.as_ref().err());
            state.status.send_replace(if result.is_ok() { Status::Complete } else { Status::Failed });
            self.start_chats(threads).await;
            match result {
                Ok(()) if !self.is_connection_shared.load(Ordering::Relaxed) => break,
                // Only a change on the platform helps, so the next connection tries again.
                Err(AdapterError::Rejected(_)) => break,
                _ => drop(timeout(backoff.next_delay(), state.reread_requested.notified()).await),
            }
        }
    }

    fn track_problem(&self, subject: String, error: Option<&AdapterError>) {
        let mut problems = self.problems.lock();
        match error {
            Some(error) => problems.insert(subject, error.to_string()),
            None => problems.remove(&subject),
        };
        let problem = problems.first_key_value().map(|(subject, error)| {
            let others = if problems.len() > 1 { format!(" (and {} more)", problems.len() - 1) } else { String::new() };
            format!("Failed to read the missed messages of {subject}{others}: {error}")
        });
        self.health.track(HealthComponent::Backfill, &problem.map_or(Ok(()), Err));
    }
}

/// Returns until when a live message waits for the chat's history. All messages during one read share the deadline.
fn get_wait_deadline(state: &ChatState, is_shared: bool) -> Option<Instant> {
    let status = *state.status.borrow();
    match status {
        Status::Awaited(deadline) => return Some(deadline),
        Status::Reading => {}
        Status::Complete if is_shared => state.reread_requested.notify_one(),
        Status::Complete | Status::Failed => return None,
    }
    let deadline = Instant::now() + LIVE_WAIT_TIMEOUT;
    state.status.send_replace(Status::Awaited(deadline));
    Some(deadline)
}
