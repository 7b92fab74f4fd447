//! The receive loop: keeps a socket open, commits its envelopes, and acknowledges them only after the commit.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde::de::IgnoredAny;
use serde_json::json;
use sluice_core::chat::{AdapterError, ButtonClick, Update, UpdateSink};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use crate::api::Api;
use crate::event::Event;
use crate::id::is_direct_chat_id;
use crate::lookup_cache::LookupCache;
use crate::socket::{Envelope, Socket};
use crate::{manifest, markup};

const QUEUE_CAPACITY: usize = 1024;
const MAX_BATCH_SIZE: usize = 100;
const MAX_RECENT_KEYS: usize = 256;
/// How long one chat's batch may delay other chats. Slack expects their acknowledgements within three seconds.
const BATCH_COMMIT_TIMEOUT: Duration = Duration::from_secs(2);
/// Prevents a busy loop if the server requests a refresh as soon as a socket opens.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(250);
const SOCKET_CONFLICT_MESSAGE: &str = "When Sluice connected, another program had a socket of this app open. Slack \
    sends each event to only one socket, so stop that program, or use a separate app for each";

/// Consecutive envelopes from one chat, which share a commit.
#[derive(Default)]
struct EnvelopeBatch {
    /// `None` for updates that do not wait for a backfill, such as button clicks.
    chat_id: Option<String>,
    updates: Vec<Update>,
    envelopes: Vec<Envelope>,
}

pub struct Receiver<'a> {
    api: &'a Arc<Api>,
    lookups: &'a LookupCache,
    sink: &'a dyn UpdateSink,
    has_socket_conflict: AtomicBool,
}

impl<'a> Receiver<'a> {
    pub fn new(api: &'a Arc<Api>, lookups: &'a LookupCache, sink: &'a dyn UpdateSink) -> Self {
        Self { api, lookups, sink, has_socket_conflict: AtomicBool::new(false) }
    }

    pub async fn run(&self) -> Result<Infallible, AdapterError> {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        tokio::select! {
            result = self.maintain_socket(&sender) => result,
            result = self.submit_envelopes(receiver) => result,
        }
    }

    /// A refresh opens the next socket before the previous one closes, because the history has no button clicks, edits
    /// or reactions.
    async fn maintain_socket(&self, queue: &mpsc::Sender<Envelope>) -> Result<Infallible, AdapterError> {
        let mut draining_sockets = FuturesUnordered::new();
        loop {
            let (own_socket_count, next_open_at) =
                (draining_sockets.len() as u64 + 1, Instant::now() + MIN_REFRESH_INTERVAL);
            let run_until_refresh = async {
                let (mut socket, socket_count) = Socket::open(self.api).await?;
                // The other socket may be a stale one of a previous process, and still receives a share of the events.
                self.sink.set_connection_shared(socket_count > own_socket_count);
                let backfill = self.sink.backfill_history();
                self.has_socket_conflict.store(socket_count > own_socket_count, Ordering::Relaxed);
                self.update_warning();
                self.sink.mark_connected().await;
                tokio::select! {
                    Err(error) = backfill => return Err(error),
                    result = socket.forward_envelopes(queue) => result?,
                }
                sleep_until(next_open_at).await;
                Ok::<_, AdapterError>(socket)
            };
            let socket = poll_alongside(&mut draining_sockets, run_until_refresh).await??;
            draining_sockets.push(socket.drain_envelopes(queue).map(Ok));
        }
    }

    fn update_warning(&self) {
        let conflict = self.has_socket_conflict.load(Ordering::Relaxed).then(|| SOCKET_CONFLICT_MESSAGE.to_owned());
        let scopes = manifest::check_scopes(self.api).map(|error| format!("{}. {}", error.message, error.suggestion));
        let warning = conflict.into_iter().chain(scopes).collect::<Vec<_>>().join(". ");
        self.sink.set_warning(Some(&*warning).filter(|warning| !warning.is_empty()));
    }

    /// Commits envelopes in arrival order, except that a chat with a slow backfill does not delay other chats.
    async fn submit_envelopes(&self, mut queue: mpsc::Receiver<Envelope>) -> Result<Infallible, AdapterError> {
        let (bot, mut recent_keys, mut slow_batches) = (self.sink.identity(), VecDeque::new(), FuturesUnordered::new());
        // For each chat in `slow_batches`, the commit signal of its last batch.
        let mut pending_commits: HashMap<Option<String>, oneshot::Receiver<()>> = HashMap::new();
        loop {
            let mut envelopes = Vec::new();
            poll_alongside(&mut slow_batches, queue.recv_many(&mut envelopes, MAX_BATCH_SIZE)).await?;
            let mut events: Vec<_> = envelopes.iter().map(|envelope| Event::parse(&envelope.frame, &bot.id)).collect();
            poll_alongside(&mut slow_batches, self.redirect_commands(&mut events)).await?;
            let ids = events.iter().flat_map(Event::list_named_ids).collect();
            let names = poll_alongside(&mut slow_batches, self.lookups.get_names(bot, ids)).await?;
            let updates =
                events.into_iter().map(|event| event.into_update(&bot.id, &names, self.api.http.clock().now()));
            for batch in group_by_chat(envelopes, updates, &mut recent_keys) {
                pending_commits.retain(|_, commit| commit.try_recv().is_err());
                let (chat_id, previous_commit) = (batch.chat_id.clone(), pending_commits.remove(&batch.chat_id));
                let (commit_sender, commit_receiver) = oneshot::channel();
                let commit_timeout = if previous_commit.is_some() { Duration::ZERO } else { BATCH_COMMIT_TIMEOUT };
                let mut submission = Box::pin(self.submit_batch(batch, previous_commit, commit_sender));
                match poll_alongside(&mut slow_batches, timeout(commit_timeout, &mut submission)).await? {
                    Ok(result) => result?,
                    Err(_) => {
                        slow_batches.push(submission);
                        pending_commits.insert(chat_id, commit_receiver);
                    }
                }
                if slow_batches.len() == QUEUE_CAPACITY {
                    slow_batches.next().await.transpose()?;
                }
            }
            self.update_warning();
        }
    }

    /// A slash command also works in a direct chat with another user. It applies to its sender's chat with the bot.
    async fn redirect_commands(&self, events: &mut [Event]) {
        for event in events {
            if let Event::Command(command) = event
                && is_direct_chat_id(&command.channel_id)
                && matches!(self.sink.get_role(&command.user_id), Ok(Some(_)))
                && let Ok(Ok(chat_id)) =
                    timeout(BATCH_COMMIT_TIMEOUT, self.lookups.open_direct_chat(&command.user_id)).await
            {
                command.channel_id = chat_id;
            }
        }
    }

    async fn submit_batch(
        &self,
        EnvelopeBatch { updates, envelopes, .. }: EnvelopeBatch,
        previous_commit: Option<oneshot::Receiver<()>>,
        commit_sender: oneshot::Sender<()>,
    ) -> Result<(), AdapterError> {
        if let Some(commit) = previous_commit {
            commit.await.map_err(|_| AdapterError::Transient("an earlier message was not stored".into()))?;
        }
        let clicks: Vec<_> = updates
            .iter()
            .filter_map(|update| if let Update::ButtonClick(click) = update { Some(click.clone()) } else { None })
            .collect();
        let results = self.sink.submit(updates).await?;
        envelopes.iter().for_each(Envelope::acknowledge);
        clicks.into_iter().zip(results).for_each(|(click, text)| self.send_click_result(click, &text));
        let _ = commit_sender.send(());
        Ok(())
    }

    /// Shows `text` only to the user who clicked. A failure is ignored.
    fn send_click_result(&self, ButtonClick { from, address, .. }: ButtonClick, text: &str) {
        let (api, text, channel) = (self.api.clone(), markup::escape_text(text), address.chat);
        let request =
            json!({ "channel": channel, "thread_ts": address.thread, "user": from.id, "text": text, "parse": "none" });
        tokio::spawn(async move { api.call::<IgnoredAny>("chat.postEphemeral", &request).await.is_ok() });
    }
}

fn group_by_chat(
    envelopes: Vec<Envelope>,
    updates: impl Iterator<Item = Option<Update>>,
    recent_keys: &mut VecDeque<String>,
) -> Vec<EnvelopeBatch> {
    let mut batches: Vec<EnvelopeBatch> = Vec::new();
    for (envelope, update) in envelopes.into_iter().zip(updates) {
        let chat_id =
            if let Some(Update::Message(message)) = &update { Some(message.address.chat.clone()) } else { None };
        let mut batch = batches.pop_if(|batch| batch.chat_id == chat_id).unwrap_or_default();
        batch.updates.extend(update.filter(|update| insert_recent_key(update, recent_keys)));
        batch.envelopes.push(envelope);
        batches.push(EnvelopeBatch { chat_id, ..batch });
    }
    batches
}

/// Returns `false` for a duplicate. A mention can arrive as two events, and any event can be redelivered. The store
/// deduplicates accepted messages, but would count a rejection twice.
fn insert_recent_key(update: &Update, recent_keys: &mut VecDeque<String>) -> bool {
    let Update::Message(message) = update else { return true };
    let is_new = !recent_keys.contains(&message.key);
    if is_new {
        recent_keys.truncate(MAX_RECENT_KEYS - 1);
        recent_keys.push_front(message.key.clone());
    }
    is_new
}

/// Awaits `future` while polling `background_tasks`. Fails as soon as one of those fails.
async fn poll_alongside<T>(
    background_tasks: &mut FuturesUnordered<impl Future<Output = Result<(), AdapterError>>>,
    future: impl Future<Output = T>,
) -> Result<T, AdapterError> {
    let mut future = std::pin::pin!(future);
    loop {
        tokio::select! {
            Some(result) = background_tasks.next() => result?,
            output = &mut future => return Ok(output),
        }
    }
}
