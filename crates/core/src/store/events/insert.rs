//! Inserts authorized events in batches, with their deduplication keys, rejections and cursors.

use std::collections::HashMap;

use rusqlite::params;

use crate::event::inbound::{ChatClaim, Cursor, EventOptions, SubmitError, SubmitOutcome};
use crate::model::ids::{EventId, ProcessId, QueueId, SequenceNumber};
use crate::model::meta::Meta;
use crate::model::origin::{Origin, RejectedEvent};
use crate::model::routing::RouteTarget;
use crate::model::time::Timestamp;
use crate::state::inbox::InboxFile;
use crate::state::limits::Limits;
use crate::state::metadata;
use crate::store::define_handle;
use crate::store::engine::job::JobKind;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult, convert_io_error};
use crate::store::events::coalescing::{GroupKey, HELD_SESSION, QueuePosition};
use crate::store::events::routing::Router;
use crate::store::sql::sql;
use crate::store::sql_types::Json;

/// An authorized event, truncated to the host's limits.
pub(crate) struct NewEvent {
    pub origin: Origin,
    pub content: String,
    pub meta: Meta,
    pub options: EventOptions,
}

/// The input of one call to the event sink.
pub(crate) struct Submission {
    pub events: Vec<Result<NewEvent, RejectedEvent>>,
    pub rejections: Vec<RejectedEvent>,
    pub cursors: Vec<Cursor>,
}

define_handle!(QueueStore::inbound -> Inbound);

impl Inbound<'_> {
    /// If a submission fills the queue, its earlier events are stored and its cursors are not. The deduplication keys
    /// make a retry safe.
    pub(crate) async fn insert_submissions(
        self,
        limits: Limits,
        submissions: Vec<Submission>,
    ) -> Result<Vec<Result<Vec<SubmitOutcome>, SubmitError>>> {
        let outcomes = self.store.submit_job(JobKind::Write, move |tx| {
            let mut batch = InsertBatch::begin(tx, self.queue, limits)?;
            let outcomes = submissions.into_iter().map(|submission| batch.insert_submission(tx, submission));
            let outcomes = outcomes.collect::<SqlResult<_>>()?;
            batch.finish(tx)?;
            Ok(outcomes)
        });
        // Signaled before the commit, so that delivery's read is enqueued directly after this write.
        self.store.signals.arrivals.send_replace(());
        outcomes.await
    }

    pub(crate) async fn record_rejections(self, rejections: Vec<RejectedEvent>) -> Result<()> {
        self.store.write(move |tx| tx.record_rejections(self.queue, &rejections)).await
    }

    /// Records a key that has no event. Returns false if `key` exists.
    pub(crate) async fn insert_dedup_key(self, key: String) -> Result<bool> {
        self.store.write(move |tx| tx.insert_dedup_key(self.queue, &key, EventId::default())).await
    }
}

/// Caches the counters, so that a transaction reads and writes them once for any number of events.
struct InsertBatch {
    queue: QueueId,
    limits: Limits,
    router: Router,
    last_event: EventId,
    last_sequence_number: SequenceNumber,
    pruned_event: EventId,
    pruned_at: Timestamp,
    pending_count: u64,
    pending_bytes: u64,
    clock_skew: i64,
    chat_owners: HashMap<String, String>,
    has_new_files: bool,
}

impl InsertBatch {
    fn begin(tx: &mut Tx, queue: QueueId, limits: Limits) -> SqlResult<Self> {
        let router = Router::new(tx, queue)?;
        let query =
            "SELECT pending_count, pending_bytes, clock_skew, last_event, last_sequence_number, pruned_event, pruned_at
             FROM queues, counters WHERE id = ?";
        let (pending_count, pending_bytes, clock_skew, last_event, last_sequence_number, pruned_event, pruned_at) =
            tx.prepare(query)?.query_row([queue], |row| row.try_into())?;
        Ok(Self {
            queue,
            limits,
            router,
            last_event: metadata::read_last_event_id(tx.state).max(last_event),
            last_sequence_number,
            pruned_event,
            pruned_at,
            pending_count,
            pending_bytes,
            clock_skew,
            chat_owners: HashMap::new(),
            has_new_files: false,
        })
    }

    fn finish(self, tx: &mut Tx) -> SqlResult<()> {
        metadata::write_last_event_id(tx.state, self.last_event).map_err(convert_io_error)?;
        let update = "UPDATE counters SET last_event = ?, last_sequence_number = ?";
        tx.execute(update, params![self.last_event, self.last_sequence_number])?;
        let update = "UPDATE queues SET pending_count = ?, pending_bytes = ? WHERE id = ?";
        tx.execute(update, params![self.pending_count, self.pending_bytes, self.queue])?;
        let unpruned_count = self.last_event.0.abs_diff(self.pruned_event.0);
        tx.prune_if_due(&self.limits, unpruned_count, self.pruned_at, self.has_new_files)
    }

    fn insert_submission(
        &mut self,
        tx: &mut Tx,
        Submission { events, mut rejections, cursors }: Submission,
    ) -> SqlResult<Result<Vec<SubmitOutcome>, SubmitError>> {
        let mut outcomes = Vec::with_capacity(events.len());
        for event in events {
            outcomes.push(match event {
                Ok(event) => match self.insert_event(tx, event)? {
                    Some(outcome) => outcome,
                    None => return Ok(Err(SubmitError::Full)),
                },
                Err(rejection) => SubmitOutcome::Rejected(rejections.push_mut(rejection).reason.clone()),
            });
        }
        tx.record_rejections(self.queue, &rejections)?;
        cursors.iter().try_for_each(|cursor| tx.set_value(self.queue, &cursor.name, &cursor.position))?;
        Ok(Ok(outcomes))
    }

    /// Returns `None` if the queue is full.
    fn insert_event(&mut self, tx: &mut Tx, event: NewEvent) -> SqlResult<Option<SubmitOutcome>> {
        let NewEvent { origin, content, mut meta, mut options } = event;
        for key in &options.dedup_keys {
            if let Some(original) = tx.find_event_by_dedup_key(self.queue, key)? {
                return Ok(Some(SubmitOutcome::Duplicate(original)));
            }
        }
        let bytes = content.len() as u64
            + meta.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum::<u64>()
            + options.files.iter().map(InboxFile::size).sum::<u64>();
        let mut group_key = options
            .coalesce
            .as_ref()
            .map(|coalescing| GroupKey::new(self.queue, &origin.sender, options.chat.as_deref(), coalescing));
        let mut superseded = group_key.as_ref().map(|key| key.find_carrier(tx)).transpose()?.flatten();
        if group_key.as_ref().zip(superseded.as_ref()).is_some_and(|(key, carrier)| !key.can_supersede(carrier)) {
            (group_key, superseded) = (None, None);
        }
        let other_count = self.pending_count.saturating_sub(superseded.is_some().into());
        let other_bytes = self.pending_bytes.saturating_sub(superseded.as_ref().map_or(0, |carrier| carrier.bytes));
        // An empty queue accepts an event larger than `queue_bytes`, which would otherwise block its platform forever.
        if other_count >= self.limits.queue_events || (other_count > 0 && other_bytes + bytes > self.limits.queue_bytes)
        {
            return Ok(None);
        }
        if let (Some(chat), Some(claim)) = (&options.chat, &options.claim)
            && !self.claim_chat(tx, chat, claim)?
        {
            return Ok(Some(SubmitOutcome::ChatOwnerMismatch));
        }

        self.last_event.0 += 1;
        (self.pending_count, self.pending_bytes) = (other_count + 1, other_bytes + bytes);
        let id = self.last_event;
        let QueuePosition { session, sequence_number, coalescing_group } = match (group_key, superseded) {
            (Some(key), Some(carrier)) => {
                key.supersede_carrier(tx, &carrier, id)?;
                meta.try_insert("changes", &(carrier.event_count + 1).to_string());
                options.target = carrier.target;
                carrier.position
            }
            (group_key, _) => self.allocate_position(tx, &mut options, group_key)?,
        };
        let to_local_time = |Timestamp(millis)| Timestamp(millis.saturating_sub(self.clock_skew));
        // The sender of an unrouted chat message is notified.
        tx.should_notify |= session == ProcessId::default() && options.message.is_some();
        // With `OR FAIL`, SQLite does not copy each page to a statement journal.
        tx.execute(
            sql!("INSERT OR FAIL INTO events (status, id, queue, session, sequence_number, at, changed_at, bytes,
                      is_passthrough, expects_activity, sender, room, chat, message, target, expires, extra, meta,
                      content, priority, coalescing_group)
                  VALUES (" QUEUED ", ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"),
            params![
                id,
                self.queue,
                session,
                sequence_number,
                to_local_time(options.at),
                tx.now,
                bytes,
                options.is_passthrough,
                options.expects_activity,
                origin.sender,
                origin.room,
                options.chat,
                options.message,
                (options.target != RouteTarget::Any).then_some(Json(&options.target)),
                options.expires.map(to_local_time),
                options.extra,
                Json(&meta),
                content,
                options.priority,
                coalescing_group,
            ],
        )?;
        for key in &options.dedup_keys {
            tx.insert_dedup_key(self.queue, key, id)?;
        }
        self.has_new_files |= !options.files.is_empty();
        options.files.into_iter().try_for_each(|file| tx.attach_file(id, file))?;
        tx.has_new_events = true;
        Ok(Some(SubmitOutcome::Queued(id)))
    }

    /// Appends the event `self.last_event` to the queue.
    fn allocate_position(
        &mut self,
        tx: &mut Tx,
        options: &mut EventOptions,
        group_key: Option<GroupKey>,
    ) -> SqlResult<QueuePosition> {
        self.last_sequence_number.0 += 1;
        let session = self.router.route_new_event(tx, options)?;
        let (coalescing_group, is_held) =
            group_key.map(|key| key.insert_group(tx, self.last_event)).transpose()?.unzip();
        let is_held = is_held == Some(true);
        tx.should_notify |= is_held;
        let session = if is_held { HELD_SESSION } else { session };
        Ok(QueuePosition { session, sequence_number: self.last_sequence_number, coalescing_group })
    }

    /// Assigns `chat` to `claim.owner` if it has no owner. Returns false if it has a different one.
    fn claim_chat(&mut self, tx: &Tx, chat: &str, claim: &ChatClaim) -> SqlResult<bool> {
        if let Some(owner) = self.chat_owners.get(chat) {
            return Ok(*owner == claim.owner);
        }
        let (query, today) = ("SELECT owner, at FROM chats WHERE queue = ? AND chat = ?", tx.now.truncate_to_day());
        let stored = tx.query_row(query, params![self.queue, chat], |row| <(String, Timestamp)>::try_from(row))?;
        if stored.as_ref().is_none_or(|(owner, at)| *owner == claim.owner && *at != today) {
            tx.execute(
                "INSERT INTO chats (queue, chat, owner, label, at) VALUES (?, ?, ?, ?, ?5)
                 ON CONFLICT DO UPDATE SET at = ?5",
                params![self.queue, chat, claim.owner, claim.label, today],
            )?;
        }
        let owner = stored.map_or_else(|| claim.owner.clone(), |(owner, _)| owner);
        let is_granted = owner == claim.owner;
        self.chat_owners.insert(chat.to_owned(), owner);
        Ok(is_granted)
    }
}

impl Tx<'_> {
    pub(in crate::store) fn find_event_by_dedup_key(&self, queue: QueueId, key: &str) -> SqlResult<Option<EventId>> {
        self.query_optional("SELECT event FROM dedup_keys WHERE queue = ? AND key = ?", params![queue, key])
    }

    /// Returns false if `key` exists.
    pub(in crate::store) fn insert_dedup_key(&self, queue: QueueId, key: &str, event: EventId) -> SqlResult<bool> {
        let insert = "INSERT OR IGNORE INTO dedup_keys (queue, key, event, at) VALUES (?, ?, ?, ?)";
        self.execute_and_check(insert, params![queue, key, event, self.now])
    }

    /// Repeated rejections are counted in one row, so that one sender cannot evict the others from the log.
    fn record_rejections(&self, queue: QueueId, rejections: &[RejectedEvent]) -> SqlResult<()> {
        for RejectedEvent { origin, name, reason } in rejections {
            self.execute(
                "INSERT INTO rejections (queue, sender, room, reason, name, count, at, code)
                 VALUES (?1, ?2, coalesce(?3, ''), ?4, ?5, 1, ?6, ?7)
                 ON CONFLICT DO UPDATE SET count = count + 1, name = ?5, at = ?6, code = ?7",
                params![queue, origin.sender, origin.room, reason.message, name, self.now, reason.code],
            )?;
        }
        if rejections.is_empty() { Ok(()) } else { self.trim_rejections() }
    }
}
