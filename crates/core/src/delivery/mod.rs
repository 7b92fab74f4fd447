//! Sends a session's pending events to its host: by priority, authorized again, and with flow control.

mod digest;
pub mod receipts;
pub mod turn_slots;
mod window;

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::channel::ChannelRuntime;
use crate::channel::context::Context;
use crate::claude_code::launch::CLAUDE_CODE;
use crate::delivery::digest::Digest;
use crate::delivery::receipts::Receipts;
use crate::delivery::turn_slots::TurnSlots;
use crate::delivery::window::{Step, Window};
use crate::event::authorize::Authorizer;
use crate::mcp::Host;
use crate::mcp::message::{ClientInfo, EventMeta, Notification};
use crate::model::health::HealthComponent;
use crate::model::ids::SequenceNumber;
use crate::model::origin::RejectionReason;
use crate::model::time::{Timestamp, format_duration};
use crate::state::access_file::{is_saving, wait_for_save};
use crate::store::events::pending::{EventFilter, MAX_PAGE_LENGTH, Selection};
use crate::store::records::{EventStatus, StoredEvent};
use crate::sys::backoff::Backoff;

const DEFAULT_WINDOW_SIZE: usize = 32;
/// Claude Code registers a channel up to 54 ms after `initialized`, and discards earlier events.
const INITIAL_DELAY: Duration = Duration::from_millis(250);
/// From this age, a live event gets the `age` field that backlog events always have.
const MIN_REPORTED_AGE: Duration = Duration::from_secs(60);

enum FlowControl {
    /// Backlog events beyond the window go into a digest. Live events are sent individually.
    BacklogOnly(Window),
    /// All events beyond the window go into a digest.
    AllEvents(Window),
    /// No digests. Events stay pending while the host has this many unacknowledged.
    ByReceipt(usize),
    /// No digests. The host has at most this many events whose turns have not ended, and at most one for each chat.
    ByTurn(usize),
}

/// A session's position in its queue. It survives a reload of the settings, so that no event is sent twice.
pub(crate) struct Delivery<'a> {
    host: &'a Host,
    receipts: &'a Receipts,
    turn_slots: &'a TurnSlots,
    flow_control: FlowControl,
    start_at: Instant,
    /// Every queued event up to this one was written to the host, or waits for the end of a turn in its chat.
    cursor: SequenceNumber,
    /// The events after `cursor` that were written to the host and stay queued until their receipt.
    written: Arc<HashSet<SequenceNumber>>,
    /// The last event that was pending when the session started.
    backlog_end: Option<SequenceNumber>,
    /// The number of the model's tool calls. Each one shows that it consumed a notification.
    tool_call_count: watch::Receiver<usize>,
    previous_call_count: usize,
}

impl<'a> Delivery<'a> {
    pub fn new(
        host: &'a Host,
        receipts: &'a Receipts,
        turn_slots: &'a TurnSlots,
        client: &ClientInfo,
        max_waiting: Option<usize>,
        tool_call_count: watch::Receiver<usize>,
    ) -> Self {
        let now = Instant::now();
        let limit = max_waiting.or(client.name.to_lowercase().contains("syntic").then_some(DEFAULT_WINDOW_SIZE));
        let apply_limit = |size: usize| limit.map_or(size, |limit| limit.min(size));
        let flow_control = match (client.turn_window, client.receipt_window, limit) {
            (Some(size), ..) => FlowControl::ByTurn(apply_limit(size)),
            (None, Some(size), _) => FlowControl::ByReceipt(apply_limit(size)),
            (None, None, Some(limit)) => FlowControl::AllEvents(Window::for_live_events(limit, now)),
            (None, None, None) => FlowControl::BacklogOnly(Window::for_backlog(DEFAULT_WINDOW_SIZE, now)),
        };
        let previous_call_count = *tool_call_count.borrow();
        Self {
            host,
            receipts,
            turn_slots,
            flow_control,
            start_at: if client.name == CLAUDE_CODE { now + INITIAL_DELAY } else { now },
            cursor: SequenceNumber::default(),
            written: Arc::default(),
            backlog_end: None,
            tool_call_count,
            previous_call_count,
        }
    }

    pub async fn deliver_events(
        &mut self,
        runtime: &dyn ChannelRuntime,
        context: &Context,
        backlog_end: SequenceNumber,
    ) -> Infallible {
        if matches!(self.flow_control, FlowControl::ByTurn(_)) {
            // A turn may have ended during a reload.
            self.cursor = SequenceNumber::default();
        } else if self.backlog_end.is_none() {
            self.receipts.probe_host().await;
        }
        self.backlog_end.get_or_insert(backlog_end);
        let (mut arrivals, mut session_idle) =
            (context.store.subscribe_to_arrivals(), context.session_idle.subscribe());
        let mut ping_responses = self.host.subscribe_to_ping_responses();
        let mut slot_releases = self.turn_slots.subscribe_to_releases();
        let mut backoff = Backoff::for_local_errors();
        sleep_until(self.start_at).await;
        loop {
            let result = self.send_pending_events(runtime, context).await;
            context.health.track(HealthComponent::Delivery, &result);
            let retry_at = result.unwrap_or_else(|_| Some(Instant::now() + backoff.next_delay()));
            let uses_receipts = matches!(self.flow_control, FlowControl::ByReceipt(_));
            let consumed_count = tokio::select! {
                () = arrivals.changed() => 0,
                () = sleep_until(retry_at.unwrap_or(self.start_at)), if retry_at.is_some() => 0,
                Ok(()) = ping_responses.changed(), if uses_receipts => 0,
                Ok(()) = slot_releases.changed() => {
                    self.cursor = SequenceNumber::default();
                    0
                }
                Ok(()) = self.tool_call_count.changed() => {
                    let call_count = *self.tool_call_count.borrow();
                    call_count - std::mem::replace(&mut self.previous_call_count, call_count)
                }
                Ok(()) = session_idle.changed() => usize::MAX,
            };
            if let FlowControl::AllEvents(window) = &mut self.flow_control {
                window.release_slots(consumed_count);
            }
        }
    }

    /// Sends as many events as flow control allows. Returns the time at which it allows more, if that is known.
    async fn send_pending_events(
        &mut self,
        runtime: &dyn ChannelRuntime,
        context: &Context,
    ) -> Result<Option<Instant>> {
        let pending = context.store.pending();
        loop {
            let filter = self.build_filter();
            if filter.max_count == 0 {
                return Ok(None);
            }
            let backlog_end = filter.until;
            let (selection, mut page) = pending.select_events(filter).await?;
            let selected_count = selection.sequence_numbers.len();
            if selected_count > 0 {
                if is_saving(&context.state) {
                    wait_for_save(&context.state).await;
                    // An event of the page may have been discarded meanwhile.
                    continue;
                }
                // The error is already reported, and a change to the file wakes this task.
                let Ok(authorizer) = runtime.get_authorizer() else { return Ok(None) };
                match self.plan_step(selected_count, backlog_end.is_some()) {
                    Step::Wait(deadline) => return Ok(Some(deadline)),
                    Step::Digest if selected_count > 1 => {
                        self.send_digest(&*authorizer, context).await?;
                        continue;
                    }
                    Step::Digest => {}
                    Step::Individual(limit) => page.events.truncate(limit),
                }
                let mut events = retain_deliverable_events(&*authorizer, context, page.events).await?;
                runtime.prepare_events(&mut events).await;
                // If an event was left out, it may still be queued, or may have hidden a later one of its chat.
                let is_last_page = selection.is_complete && events.len() == selected_count;
                self.send_individually(context, events).await?;
                if !is_last_page {
                    continue;
                }
            }
            (self.cursor, self.written) = (backlog_end.unwrap_or(selection.last_allocated), Arc::default());
            if backlog_end.is_none() {
                return Ok(None);
            }
        }
    }

    fn plan_step(&mut self, pending_count: usize, is_backlog: bool) -> Step {
        match &mut self.flow_control {
            FlowControl::BacklogOnly(window) if is_backlog => window.plan_step(pending_count, Instant::now()),
            FlowControl::AllEvents(window) => window.plan_step(pending_count, Instant::now()),
            _ => Step::Individual(pending_count),
        }
    }

    /// Selects the events that may be sent next. With a window, one more than fits, which shows if a digest is needed.
    fn build_filter(&self) -> EventFilter {
        let (mut until, mut busy_chats) = (None, None);
        let max_count = match &self.flow_control {
            FlowControl::BacklogOnly(window) => {
                until = self.backlog_end.filter(|&backlog_end| self.cursor < backlog_end);
                if until.is_some() { window.size() + 1 } else { MAX_PAGE_LENGTH }
            }
            FlowControl::AllEvents(window) => window.size() + 1,
            // One event per ping, so that a host that crashes in a turn does not get its earlier turns again.
            FlowControl::ByReceipt(size) => usize::from(self.receipts.count_unacknowledged() < *size),
            FlowControl::ByTurn(size) => {
                size.saturating_sub(busy_chats.insert(self.turn_slots.list_busy_chats()).len()).min(MAX_PAGE_LENGTH)
            }
        };
        EventFilter { after: self.cursor, until, excluded: self.written.clone(), busy_chats, max_count }
    }

    async fn send_individually(&mut self, context: &Context, mut events: Vec<StoredEvent>) -> Result<()> {
        let Some(first) = events.first() else { return Ok(()) };
        match self.flow_control {
            // This host gets the event of an interrupted turn again, and that must not happen in another project.
            FlowControl::ByReceipt(_) => context.store.pending().pin_to_project(first.sequence_number).await?,
            FlowControl::ByTurn(_) => {
                self.turn_slots.acquire_slots(&events);
                // The host reports each turn by `event_id`, so a passthrough event needs one too.
                events.iter_mut().for_each(|event| event.meta.set("event_id", event.id.to_string()));
            }
            FlowControl::BacklogOnly(_) | FlowControl::AllEvents(_) => {}
        }
        let sequence_numbers = events.iter().map(|event| event.sequence_number).collect();
        let backlog_end = self.backlog_end.unwrap_or_default();
        let notifications: Vec<_> = events.into_iter().map(|event| build_notification(event, backlog_end)).collect();
        self.write_notifications(context, &notifications, sequence_numbers).await;
        Ok(())
    }

    /// Sends all events that the window applies to as one notification.
    async fn send_digest(&mut self, authorizer: &dyn Authorizer, context: &Context) -> Result<()> {
        let format_error = || format!("failed to write a digest to {}", context.state.inbox().display());
        let pending = context.store.pending();
        let (Selection { sequence_numbers: mut selected, last_allocated, .. }, _) =
            pending.select_events(EventFilter { max_count: usize::MAX, ..self.build_filter() }).await?;
        selected.sort();
        let (mut digest, mut included, mut newest_id, mut offset) = (Digest::default(), Vec::new(), None, 0);
        while offset < selected.len() {
            let page = pending.get_page(&selected[offset..]).await?;
            offset += page.read_count;
            for event in retain_deliverable_events(authorizer, context, page.events).await? {
                newest_id = newest_id.max(Some(event.id));
                included.push(event.sequence_number);
                let notification = build_notification(event, last_allocated);
                digest.add_event(&notification, &context.state).with_context(format_error)?;
            }
        }
        let Some(newest_id) = newest_id else { return Ok(()) };
        let (notification, file) = tokio::task::spawn_blocking(|| digest.finish()).await?.with_context(format_error)?;
        if let Some(file) = file {
            pending.attach_file(newest_id, file, context.limits).await?;
        }
        self.write_notifications(context, &[notification], included).await;
        Ok(())
    }

    async fn write_notifications(
        &mut self,
        context: &Context,
        notifications: &[Notification],
        sequence_numbers: Vec<SequenceNumber>,
    ) {
        let highest = sequence_numbers.iter().copied().max().unwrap_or_default();
        context.last_sent_sequence.send_modify(|last_sent| *last_sent = highest.max(*last_sent));
        match &mut self.flow_control {
            FlowControl::ByTurn(_) => return self.host.send_events(notifications, None).await,
            FlowControl::BacklogOnly(window) | FlowControl::AllEvents(window) => {
                window.record_sent(notifications.len(), Instant::now());
            }
            FlowControl::ByReceipt(_) => {}
        }
        Arc::make_mut(&mut self.written).extend(&sequence_numbers);
        self.receipts.send_batch(notifications, sequence_numbers).await;
    }
}

/// Returns the events that may be delivered. Expired events, and events whose sender is no longer authorized, are
/// removed from the queue.
async fn retain_deliverable_events(
    authorizer: &dyn Authorizer,
    context: &Context,
    mut events: Vec<StoredEvent>,
) -> Result<Vec<StoredEvent>> {
    if events.iter().any(|event| event.is_coalescible) {
        events = context.store.claims().claim_events(events).await?;
    }
    let (mut undeliverable, now) = (Vec::new(), Timestamp::now());
    events.retain(|event| {
        undeliverable.push(match authorizer.authorize(&event.origin) {
            Err(reason) => (event.id, EventStatus::Withheld, reason),
            Ok(()) if event.expires.is_some_and(|expires| expires < now) => {
                (event.id, EventStatus::Expired, RejectionReason::EXPIRED)
            }
            Ok(()) => return true,
        });
        false
    });
    if !undeliverable.is_empty() {
        context.store.pending().mark_undeliverable(undeliverable).await?;
    }
    Ok(events)
}

/// Adds the delivery fields. An event up to `backlog_end` always gets `age`.
fn build_notification(event: StoredEvent, backlog_end: SequenceNumber) -> Notification {
    let mut meta = event.meta;
    if !event.is_passthrough {
        meta.try_insert("event_id", &event.id.to_string());
        if let Some(project) = &event.meant_for {
            meta.try_insert("meant_for", &project[project.ceil_char_boundary(project.len().saturating_sub(200))..]);
        }
        let age = Timestamp::now().duration_since(event.at);
        if event.sequence_number <= backlog_end || age >= MIN_REPORTED_AGE {
            meta.try_insert("age", &format_duration(age));
        }
    }
    Notification { content: event.content, meta: EventMeta(meta) }
}
