//! This session's queued events, and their removal from the queue.

use std::collections::HashSet;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rusqlite::{OptionalExtension, Row, params};

use crate::model::ids::{EventId, QueueId, SequenceNumber};
use crate::model::origin::RejectionReason;
use crate::model::routing::RouteTarget;
use crate::model::time::Timestamp;
use crate::state::inbox::{InboxFile, write_deferred_file};
use crate::state::limits::Limits;
use crate::store::define_handle;
use crate::store::engine::job::JobKind;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult, convert_io_error};
use crate::store::records::{EventStatus, StoredEvent};
use crate::store::sql::sql;
use crate::store::sql_types::Json;

/// The approximate number of bytes that are sent to a host before each ping.
const PAGE_BYTES: usize = 256 * 1024;
pub(crate) const MAX_PAGE_LENGTH: usize = 512;

fn estimate_size(event: &StoredEvent) -> usize {
    event.content.len() + 512
}

/// Restricts a selection of this session's queued events.
pub(crate) struct EventFilter {
    pub after: SequenceNumber,
    pub until: Option<SequenceNumber>,
    pub excluded: Arc<HashSet<SequenceNumber>>,
    /// If set, no event of these chats is selected, and at most one of any other. Events without a chat count as one.
    pub busy_chats: Option<HashSet<Option<String>>>,
    pub max_count: usize,
}

pub(crate) struct Selection {
    /// By priority, and then in sequence.
    pub sequence_numbers: Vec<SequenceNumber>,
    /// Whether no further event matches the filter.
    pub is_complete: bool,
    pub last_allocated: SequenceNumber,
}

/// The events that are read together. Their files exist.
#[derive(Default)]
pub(crate) struct Page {
    /// Only those that are still queued for this session.
    pub events: Vec<StoredEvent>,
    /// The number of requested sequence numbers that the page covers.
    pub read_count: usize,
}

define_handle!(Store::pending -> PendingEvents);

impl PendingEvents<'_> {
    /// Selects the events that match `filter`, and reads their first page.
    pub(crate) async fn select_events(self, filter: EventFilter) -> Result<(Selection, Page)> {
        let select = move |tx: &mut Tx| {
            let selection = tx.select_events(filter)?;
            let page = tx.read_page(&selection.sequence_numbers)?;
            Ok((selection, page))
        };
        self.store.read(select).await
    }

    pub(crate) async fn get_page(self, sequence_numbers: &[SequenceNumber]) -> Result<Page> {
        let sequence_numbers = sequence_numbers[..sequence_numbers.len().min(MAX_PAGE_LENGTH)].to_vec();
        self.store.read(move |tx| tx.read_page(&sequence_numbers)).await
    }

    pub(crate) async fn get_last_sequence_number(self) -> Result<SequenceNumber> {
        self.store.read(|tx| tx.get_last_sequence_number()).await
    }

    /// Records that the host has read these events of this session.
    pub(crate) async fn mark_sent(self, sequence_numbers: Vec<SequenceNumber>) -> Result<()> {
        let mark_sent = move |tx: &mut Tx| {
            let mut runs = sequence_numbers.chunk_by(|previous, next| previous.0 + 1 == next.0);
            runs.try_for_each(|run| tx.mark_sent(run[0]..=run[run.len() - 1]))
        };
        self.store.submit_job(JobKind::DeferredWrite, mark_sent).await
    }

    /// Removes `events` from the queue without delivery. They remain in the history, with the reason.
    pub(crate) async fn mark_undeliverable(self, events: Vec<(EventId, EventStatus, RejectionReason)>) -> Result<()> {
        self.store
            .write(move |tx| {
                events.iter().try_for_each(|(id, status, reason)| tx.mark_undeliverable(*id, *status, reason))
            })
            .await
    }

    /// Retains `file` for as long as `event`.
    pub(crate) async fn attach_file(self, event: EventId, file: InboxFile, limits: Limits) -> Result<()> {
        let attach = move |tx: &mut Tx| {
            // The model is about to read `file`, so the event's age is reset and space is freed first.
            tx.execute("UPDATE events SET changed_at = ? WHERE id = ?", params![tx.now, event])?;
            tx.trim_inbox(limits.inbox_bytes.saturating_sub(file.size()), event)?;
            tx.attach_file(event, file)
        };
        self.store.write(attach).await
    }

    /// Restricts this session's event at `sequence_number` to the session's project, unless the event has a target.
    pub(crate) async fn pin_to_project(self, sequence_number: SequenceNumber) -> Result<()> {
        let pin = move |tx: &mut Tx| {
            let project = tx.query_value("SELECT project FROM processes WHERE id = ?", [tx.process_id])?;
            tx.execute(
                sql!("UPDATE events SET target = ?
                      WHERE status =" QUEUED "AND session = ? AND sequence_number = ? AND target IS NULL"),
                params![Json(RouteTarget::Pinned(project)), tx.process_id, sequence_number],
            )
        };
        self.store.write(pin).await
    }
}

impl Tx<'_> {
    fn select_events(&self, mut filter: EventFilter) -> SqlResult<Selection> {
        const QUERIES: [&str; 2] = [
            sql!("SELECT sequence_number, chat FROM events INDEXED BY prioritized_events
                  WHERE status =" QUEUED "AND priority > 0 AND session = ? AND sequence_number > ?
                    AND sequence_number <= ? ORDER BY priority DESC, sequence_number"),
            sql!("SELECT sequence_number, chat FROM events INDEXED BY pending_events
                  WHERE status =" QUEUED "AND priority = 0 AND session = ? AND sequence_number > ?
                    AND sequence_number <= ? ORDER BY sequence_number"),
        ];
        let (mut selected, last_allocated) = (Vec::new(), self.get_last_sequence_number()?);
        let until = filter.until.unwrap_or(last_allocated);
        for query in QUERIES.into_iter().filter(|_| filter.after < until) {
            let mut statement = self.prepare(query)?;
            let mut rows = statement.query(params![self.process_id, filter.after, until])?;
            while selected.len() < filter.max_count
                && let Some(row) = rows.next()?
            {
                let (sequence_number, chat): (SequenceNumber, Option<String>) = row.try_into()?;
                if !filter.excluded.contains(&sequence_number)
                    && filter.busy_chats.as_mut().is_none_or(|busy_chats| busy_chats.insert(chat))
                {
                    selected.push(sequence_number);
                }
            }
        }
        Ok(Selection { is_complete: selected.len() < filter.max_count, sequence_numbers: selected, last_allocated })
    }

    /// Reads events from the start of `sequence_numbers` until the page is full.
    fn read_page(&self, sequence_numbers: &[SequenceNumber]) -> SqlResult<Page> {
        let condition = sql!("WHERE status =" QUEUED "AND session = ? AND sequence_number = ?");
        let mut statement = self.prepare(&format!("{} {condition}", StoredEvent::SELECT))?;
        let (mut page, mut byte_count) = (Page::default(), 0);
        for sequence_number in sequence_numbers.iter().take(MAX_PAGE_LENGTH) {
            if byte_count > PAGE_BYTES {
                break;
            }
            page.read_count += 1;
            let event = statement.query_row(params![self.process_id, sequence_number], StoredEvent::from_row);
            if let Some(event) = event.optional()? {
                self.write_deferred_files(event.id)?;
                byte_count += estimate_size(page.events.push_mut(event));
            }
        }
        Ok(page)
    }

    pub(in crate::store) fn get_last_sequence_number(&self) -> SqlResult<SequenceNumber> {
        self.query_value("SELECT last_sequence_number FROM counters", [])
    }

    pub(super) fn mark_sent(&mut self, range: RangeInclusive<SequenceNumber>) -> SqlResult<()> {
        // All events of a session belong to one queue.
        let totals = self.query_row(
            sql!("SELECT queue, count(*), sum(bytes), max(expects_activity) FROM events
                  WHERE status =" QUEUED "AND session = ? AND sequence_number BETWEEN ? AND ? HAVING count(*)"),
            params![self.process_id, range.start(), range.end()],
            |row| <(QueueId, i64, i64, bool)>::try_from(row),
        )?;
        let Some((queue, count, bytes, expects_activity)) = totals else { return Ok(()) };
        self.adjust_pending_totals(queue, -count, -bytes)?;
        // The receiver tracks only the oldest event's activity deadline, so later events need no notification.
        self.should_notify |= expects_activity && self.get_oldest_unconfirmed_time(queue)?.is_none();
        // With `OR FAIL`, SQLite does not copy each page to a statement journal.
        self.execute(
            sql!("UPDATE OR FAIL events SET status =" SENT ", status_reason = NULL, changed_at = ?
                  WHERE status =" QUEUED "AND session = ? AND sequence_number BETWEEN ? AND ?"),
            params![self.now, self.process_id, range.start(), range.end()],
        )
    }

    /// Returns the send time of the oldest event that no session activity has followed.
    pub(in crate::store) fn get_oldest_unconfirmed_time(&self, queue: QueueId) -> SqlResult<Option<Timestamp>> {
        let query = sql!("SELECT changed_at FROM events WHERE expects_activity AND status =" SENT "AND queue = ?
                          ORDER BY changed_at LIMIT 1");
        self.query_optional(query, [queue])
    }

    pub(super) fn adjust_pending_totals(&self, queue: QueueId, count_delta: i64, bytes_delta: i64) -> SqlResult<()> {
        let update =
            "UPDATE queues SET pending_count = pending_count + ?, pending_bytes = pending_bytes + ? WHERE id = ?";
        self.execute(update, params![count_delta, bytes_delta, queue])
    }

    pub(in crate::store) fn mark_undeliverable(
        &mut self,
        id: EventId,
        status: EventStatus,
        reason: &RejectionReason,
    ) -> SqlResult<()> {
        let dequeued = self.query_row(
            sql!("UPDATE events SET status = ?, status_reason = ?, changed_at = ?
                  WHERE id = ? AND status =" QUEUED "RETURNING queue, bytes"),
            params![status, reason.message, self.now, id],
            |row| <(QueueId, i64)>::try_from(row),
        )?;
        let Some((queue, bytes)) = dequeued else { return Ok(()) };
        if status == EventStatus::Expired {
            let update = "UPDATE chats SET expired = expired + 1
                          WHERE (queue, chat) = (SELECT queue, chat FROM events WHERE id = ?)";
            self.execute(update, [id])?;
            self.should_notify = true;
        }
        self.adjust_pending_totals(queue, -1, -bytes)
    }

    pub(super) fn attach_file(&mut self, event: EventId, file: InboxFile) -> SqlResult<()> {
        let content = file.get_deferred_content();
        self.execute(
            "INSERT OR FAIL INTO files VALUES (?, ?, ?, ?)",
            params![file.name(), event, file.size(), content],
        )?;
        if content.is_none() {
            self.files_to_keep.push(file);
        }
        Ok(())
    }

    pub(in crate::store) fn write_deferred_files(&self, event: EventId) -> SqlResult<()> {
        let write_file = |row: &Row| {
            let path = self.state.inbox().join(row.get::<_, String>(0)?);
            write_deferred_file(&path, row.get_ref(1)?.as_blob()?).map_err(|error| {
                convert_io_error(io::Error::new(error.kind(), format!("failed to write {}: {error}", path.display())))
            })
        };
        self.query_rows("SELECT name, content FROM files WHERE event = ? AND content NOT NULL", [event], write_file)
            .map(drop)
    }
}
