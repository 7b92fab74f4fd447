//! The queue of messages that wait for a turn, and of the pings that were received after them. It performs no I/O.
//!
//! For a server that stores its events, a ping response is a receipt: every earlier message has completed its turn.

use std::collections::{HashMap, VecDeque};

use sluice_types::event::Event;

/// For each server, excluding the messages of running turns.
pub const MAX_QUEUED_MESSAGES: usize = 32;
/// For each message. Beyond it the oldest ping is discarded, because receipts are cumulative.
const MAX_DEFERRED_PINGS: usize = 2 * MAX_QUEUED_MESSAGES;

/// The turns of one conversation run in order, and those of different conversations concurrently.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConversationKey {
    pub server: String,
    pub chat_id: Option<String>,
}

#[derive(Clone)]
pub struct Message {
    pub key: ConversationKey,
    pub event: Event,
    /// Whether the server keeps the message until its turn has started, and limits how many it sends.
    pub is_stored: bool,
}

impl Message {
    pub fn new(server: &str, event: Event, is_stored: bool) -> Self {
        let chat_id = event.get("chat_id").filter(|chat_id| !chat_id.is_empty()).map(String::from);
        Self { key: ConversationKey { server: server.into(), chat_id }, event, is_stored }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum EnqueueOutcome {
    Queued,
    /// The server has restarted and resent the event.
    Duplicate,
    /// `total_count` is the number of this server's dropped messages, including this one.
    Dropped {
        total_count: usize,
    },
}

pub struct Queue<Ping> {
    entries: VecDeque<Entry<Ping>>,
    servers: HashMap<String, ServerState>,
    max_turns: usize,
}

struct Entry<Ping> {
    message: Message,
    pings: VecDeque<Ping>,
    is_running: bool,
    /// The process that sent it has exited. It does not count against the window of the next process.
    is_orphaned: bool,
}

#[derive(Default)]
struct ServerState {
    dropped_count: usize,
    /// Events that had no receipt when the server exited, which it may resend.
    unconfirmed_events: VecDeque<Event>,
}

impl<Ping> Queue<Ping> {
    pub fn new(max_turns: usize) -> Self {
        Self { entries: VecDeque::new(), servers: HashMap::new(), max_turns }
    }

    pub fn enqueue_message(&mut self, message: Message) -> EnqueueOutcome {
        let state = self.servers.entry(message.key.server.clone()).or_default();
        if let Some(index) = state.unconfirmed_events.iter().position(|event| is_duplicate(event, &message.event)) {
            state.unconfirmed_events.remove(index);
            return EnqueueOutcome::Duplicate;
        }
        let waiting = self.entries.iter().filter(|entry| !entry.is_running && !entry.is_orphaned);
        let limit = if message.is_stored { self.max_turns.max(MAX_QUEUED_MESSAGES) } else { MAX_QUEUED_MESSAGES };
        if waiting.filter(|entry| entry.message.key.server == message.key.server).count() >= limit {
            state.dropped_count += 1;
            return EnqueueOutcome::Dropped { total_count: state.dropped_count };
        }
        self.entries.push_back(Entry { message, pings: VecDeque::new(), is_running: false, is_orphaned: false });
        EnqueueOutcome::Queued
    }

    pub fn count_waiting_messages(&self) -> usize {
        self.entries.iter().filter(|entry| !entry.is_running).count()
    }

    /// Attaches `ping` to the last message of `server`. Returns `ping` if there is none, so that its response is due.
    pub fn defer_ping(&mut self, server: &str, ping: Ping) -> Option<Ping> {
        let Some(entry) = self.entries.iter_mut().rfind(|entry| entry.message.key.server == server) else {
            return Some(ping);
        };
        if entry.pings.len() == MAX_DEFERRED_PINGS {
            entry.pings.pop_front();
        }
        entry.pings.push_back(ping);
        None
    }

    /// Returns the oldest message whose conversation has no running turn, unless `max_turns` are running.
    pub fn start_turn(&mut self) -> Option<Message> {
        let running: Vec<_> = self.entries.iter().filter(|it| it.is_running).map(|it| &it.message.key).collect();
        let index = self.entries.iter().position(|entry| !running.contains(&&entry.message.key));
        let index = index.filter(|_| running.len() < self.max_turns)?;
        let entry = &mut self.entries[index];
        entry.is_running = true;
        Some(entry.message.clone())
    }

    /// Removes the running message of the conversation `key`, and returns the pings whose responses are now due.
    pub fn end_turn(&mut self, key: &ConversationKey) -> VecDeque<Ping> {
        let index = self.entries.iter().position(|entry| entry.is_running && entry.message.key == *key);
        let Some((index, entry)) = index.and_then(|index| Some((index, self.entries.remove(index)?))) else {
            return VecDeque::new();
        };
        let Some(earlier) = self.entries.range_mut(..index).rfind(|it| it.message.key.server == key.server) else {
            return entry.pings;
        };
        earlier.pings.extend(entry.pings);
        earlier.pings.drain(..earlier.pings.len().saturating_sub(MAX_DEFERRED_PINGS));
        VecDeque::new()
    }

    /// Records that `server` has exited. Keeps one window of its messages in order, and returns the number dropped.
    pub fn mark_orphaned(&mut self, server: &str) -> usize {
        // The next process sends the stored messages again.
        self.entries.retain(|entry| entry.message.key.server != server || entry.is_running || !entry.message.is_stored);
        let (previous_length, mut capacity) = (self.entries.len(), 0..=MAX_QUEUED_MESSAGES);
        self.entries
            .retain(|entry| entry.message.key.server != server || capacity.next().is_some() || entry.is_running);
        let dropped_count = previous_length - self.entries.len();

        let state = self.servers.entry(server.into()).or_default();
        state.dropped_count += dropped_count;
        let mut has_later_ping = false;
        for entry in self.entries.iter_mut().rev().filter(|entry| entry.message.key.server == server) {
            entry.is_orphaned = true;
            has_later_ping |= !entry.pings.is_empty();
            let event = &entry.message.event;
            if has_later_ping && !state.unconfirmed_events.iter().any(|other| is_duplicate(other, event)) {
                state.unconfirmed_events.push_front(event.clone());
            }
        }
        state.unconfirmed_events.truncate(2 * MAX_QUEUED_MESSAGES);
        dropped_count
    }
}

fn is_duplicate(earlier: &Event, later: &Event) -> bool {
    earlier.get("event_id").is_some_and(|id| later.get("event_id") == Some(id)) && earlier.content == later.content
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::EnqueueOutcome::{Dropped, Queued};
    use super::*;

    fn create_message(server: &str, id: usize) -> Message {
        let event = Event { content: id.to_string(), meta: [("event_id".into(), id.to_string())].into() };
        Message::new(server, event, false)
    }

    #[test]
    fn ping_response_waits_for_earlier_turn_of_another_chat() {
        let mut queue = Queue::new(2);
        for chat_id in ["a", "a", "b", "c"] {
            let event = Event { content: String::new(), meta: [("chat_id".into(), chat_id.into())].into() };
            queue.enqueue_message(Message::new("ci", event, false));
            queue.defer_ping("ci", chat_id);
        }
        let keys: Vec<_> = std::iter::from_fn(|| queue.start_turn()).map(|message| message.key).collect();
        assert_eq!(keys.iter().flat_map(|key| key.chat_id.as_deref()).collect::<Vec<_>>(), ["a", "b"]);
        assert!(queue.end_turn(&keys[1]).is_empty());
        assert_eq!(queue.end_turn(&keys[0]), ["a"]);
        assert!(queue.start_turn().is_some_and(|message| message.key == keys[0]));
        assert_eq!(queue.end_turn(&keys[0]), ["a", "b"]);
    }

    #[test]
    fn repeated_crashes_keep_queue_bounded_and_other_servers_unaffected() {
        let mut queue = Queue::<()>::new(1);
        for id in 0..500 {
            assert_eq!(queue.enqueue_message(create_message("crashing", id)), Queued);
            assert_eq!(queue.mark_orphaned("crashing"), usize::from(id > MAX_QUEUED_MESSAGES));
        }
        assert_eq!(queue.enqueue_message(create_message("other", 0)), Queued);
    }

    #[test]
    fn enqueue_accepts_reused_event_id_from_server_without_receipts() {
        let mut queue = Queue::<()>::new(1);
        queue.enqueue_message(create_message("ci", 1));
        queue.mark_orphaned("ci");
        assert_eq!(queue.enqueue_message(create_message("ci", 1)), Queued);
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        /// The server sends a ping after each event. After a crash it resends from the first event without a receipt.
        #[test]
        fn server_within_window_loses_no_event(steps in prop::collection::vec((0..5u8, 1..40usize), 1..40)) {
            let mut queue = Queue::new(1);
            let (mut crash_count, mut sent_count, mut confirmed_count, mut turns) = (0, 0, 0, Vec::new());
            for (operation, repeat_count) in steps {
                let mut receipts = Vec::new();
                match operation {
                    0 => {
                        queue.mark_orphaned("ci");
                        (crash_count, sent_count) = (crash_count + 1, confirmed_count);
                    }
                    1 | 2 => for _ in 0..repeat_count.min(confirmed_count + MAX_QUEUED_MESSAGES - sent_count) {
                        let outcome = queue.enqueue_message(create_message("ci", sent_count));
                        prop_assert!(!matches!(outcome, Dropped { .. }), "event {} was dropped", sent_count);
                        sent_count += 1;
                        receipts.extend(queue.defer_ping("ci", (crash_count, sent_count)));
                    },
                    _ => for _ in 0..repeat_count {
                        if let Some(message) = queue.start_turn() {
                            turns.push(message.event.content.parse::<usize>().unwrap());
                            receipts.extend(queue.end_turn(&message.key));
                        }
                    },
                }
                let current_receipts = receipts.iter().filter(|ping| ping.0 == crash_count);
                confirmed_count = current_receipts.fold(confirmed_count, |maximum, ping| maximum.max(ping.1));
                prop_assert!((0..confirmed_count).all(|id| turns.contains(&id)));
            }
            // A single crash repeats no turn.
            prop_assert!(crash_count > 1 || turns.iter().copied().eq(0..turns.len()));
        }
    }
}
