//! Marks events as sent. The receipt for a batch is the response to the ping that follows it, not the write to stdout.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::mcp::Host;
use crate::mcp::message::{Notification, Ping};
use crate::model::health::{Health, HealthComponent};
use crate::model::ids::SequenceNumber;
use crate::store::Store;
use crate::store::error::Result;
use crate::sys::backoff::Backoff;

/// A receipt that takes longer than this is reported as a problem.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(5);

struct Batch {
    ping: Ping,
    sequence_numbers: Vec<SequenceNumber>,
    notification_count: usize,
    sent_at: Instant,
    /// The number of the model's tool calls before the batch was completely written. `None` until then.
    previous_call_count: Option<usize>,
}

/// The batches that are not yet marked as sent in the store.
pub(crate) struct Receipts {
    host: Host,
    store: Store,
    batches: watch::Sender<VecDeque<Batch>>,
    tool_call_count: watch::Receiver<usize>,
    /// The host responds to a ping only after it has processed the batch, which can take any time.
    are_receipts_deferred: bool,
}

impl Receipts {
    pub fn new(host: Host, store: Store, tool_call_count: watch::Receiver<usize>, are_receipts_deferred: bool) -> Self {
        Self { host, store, batches: watch::Sender::default(), tool_call_count, are_receipts_deferred }
    }

    /// Tests whether the host responds to pings, before an event depends on it.
    pub async fn probe_host(&self) {
        self.host.send_events(&[], Some(self.host.allocate_ping())).await;
    }

    /// `sequence_numbers` identifies the events in `notifications`.
    pub async fn send_batch(&self, notifications: &[Notification], sequence_numbers: Vec<SequenceNumber>) {
        let (ping, notification_count) = (self.host.allocate_ping(), notifications.len());
        let batch =
            Batch { ping, sequence_numbers, notification_count, sent_at: Instant::now(), previous_call_count: None };
        self.batches.send_if_modified(|batches| {
            batches.push_back(batch);
            batches.len() == 1
        });
        self.host.send_events(notifications, Some(ping)).await;
        let call_count = *self.tool_call_count.borrow();
        self.batches.send_if_modified(|batches| {
            let unwritten = batches.iter_mut().rev().take_while(|batch| batch.previous_call_count.is_none());
            unwritten.for_each(|batch| batch.previous_call_count = Some(call_count));
            false
        });
    }

    /// The number of notifications without a receipt.
    pub fn count_unacknowledged(&self) -> usize {
        let acknowledged = *self.host.subscribe_to_ping_responses().borrow();
        self.batches
            .borrow()
            .iter()
            .filter(|batch| Some(batch.ping) > acknowledged)
            .map(|batch| batch.notification_count)
            .sum()
    }

    pub async fn run_recorder(&self, health: &Health) -> Infallible {
        let (mut acknowledged, mut batches) = (self.host.subscribe_to_ping_responses(), self.batches.subscribe());
        let (mut tool_call_count, mut backoff) = (self.tool_call_count.clone(), Backoff::for_local_errors());
        loop {
            let result = self.record_receipts().await;
            health.track(HealthComponent::Store, &result);
            if result.is_err() {
                backoff.sleep().await;
                continue;
            }
            let deadline = self.check_oldest_batch(health);
            tokio::select! {
                Ok(()) = acknowledged.changed() => {}
                Ok(()) = tool_call_count.changed() => {}
                _ = batches.changed() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
            }
        }
    }

    /// Reports a problem if a receipt is overdue. Otherwise returns the time at which one can be.
    fn check_oldest_batch(&self, health: &Health) -> Option<Instant> {
        let sent_at = self.batches.borrow().front().map(|batch| batch.sent_at);
        let deadline = sent_at.filter(|_| !self.are_receipts_deferred).map(|sent_at| sent_at + RECEIPT_TIMEOUT);
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            health.report(
                HealthComponent::Receipts,
                "the host does not respond to MCP pings, so the events that it was sent stay queued for the next session",
            );
            return None;
        }
        health.clear(HealthComponent::Receipts);
        deadline
    }

    /// Before the store is closed: waits briefly for the response to the last ping, then records the receipts.
    pub async fn flush_receipts(&self) {
        let last_ping = self.batches.borrow().back().map(|batch| batch.ping);
        let _ = timeout(
            Duration::from_millis(10),
            self.host.subscribe_to_ping_responses().wait_for(|&acknowledged| acknowledged >= last_ping),
        )
        .await;
        let _ = self.record_receipts().await;
    }

    async fn record_receipts(&self) -> Result<()> {
        let acknowledged = *self.host.subscribe_to_ping_responses().borrow();
        let call_count = *self.tool_call_count.borrow();
        let is_read = |batch: &&Batch| match acknowledged {
            Some(ping) => batch.ping <= ping,
            // For a host that does not implement pings, a later tool call is the only evidence.
            None => !self.are_receipts_deferred && batch.previous_call_count.is_some_and(|count| count < call_count),
        };
        let (mut sequence_numbers, mut last_ping) = (Vec::new(), None);
        for batch in self.batches.borrow().iter().take_while(is_read) {
            sequence_numbers.extend(&batch.sequence_numbers);
            last_ping = Some(batch.ping);
        }
        let Some(last_ping) = last_ping else { return Ok(()) };
        self.store.pending().mark_sent(sequence_numbers).await?;
        self.batches.send_if_modified(|batches| {
            while batches.pop_front_if(|batch| batch.ping <= last_ping).is_some() {}
            false
        });
        Ok(())
    }
}
