//! Tracks session activity after delivery: which events the model has seen, and which are unconfirmed.

use std::ops::RangeInclusive;
use std::time::Duration;

use rusqlite::params;

use crate::model::ids::{EventId, QueueId, SequenceNumber};
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::records::EventStatus;
use crate::store::sql::sql;

const UNCONFIRMED_REASON: &str = "unconfirmed: no session activity after delivery";

/// The events of one chat that were sent to a session, with no session activity afterward.
pub(crate) struct UnconfirmedEvents {
    pub chat: String,
    pub count: u64,
    pub first: EventId,
    pub last: EventId,
}

define_handle!(Store::activity -> Activity);

impl Activity<'_> {
    /// Records that this session was active after it was sent the events up to and including `last_sent`.
    pub(crate) async fn record_activity(self, last_sent: SequenceNumber) -> Result<()> {
        let update = "UPDATE events INDEXED BY events_expecting_activity SET expects_activity = FALSE
                      WHERE expects_activity AND session = ? AND sequence_number <= ?";
        self.store.write(move |tx| tx.execute(update, params![tx.process_id, last_sent])).await
    }

    /// Records that `event` was passed to the model. An earlier reply therefore did not answer it.
    pub(crate) async fn mark_seen(self, chat: String, event: EventId, last_sent: SequenceNumber) -> Result<()> {
        let mark_seen = move |tx: &mut Tx| {
            let query =
                "SELECT sequence_number FROM events WHERE id = ? AND chat = ? AND session = ? AND sequence_number <= ?";
            let found = tx.query_optional(query, params![event, chat, tx.process_id, last_sent])?;
            let Some(sequence_number) = found else { return Ok(()) };
            // A hook call can arrive before the response to the event's ping.
            tx.mark_sent(sequence_number..=sequence_number)?;
            let update = sql!("UPDATE events SET status =" SEEN ", status_reason = NULL, changed_at = ?
                               WHERE id = ? AND status IN (" SENT "," ANSWERED ")");
            tx.execute(update, params![tx.now, event])
        };
        self.store.write(mark_seen).await
    }

    /// Marks the sent events of `chat` as seen. Called when the model refers to `chat`.
    pub(crate) async fn mark_chat_seen(self, chat: String) -> Result<()> {
        self.store.write(move |tx| tx.advance_chat_status(&chat, EventStatus::Seen)).await
    }

    /// Requeues the unconfirmed events of `sender` in `ids` whose chat address satisfies `is_in_chat`. Returns their
    /// count.
    pub(crate) async fn resend_unconfirmed(
        self,
        sender: String,
        ids: RangeInclusive<EventId>,
        is_in_chat: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<u64> {
        let resend = move |tx: &mut Tx| {
            let mut events: Vec<(EventId, String)> = tx.query_rows(
                sql!("SELECT id, chat FROM events
                      WHERE id BETWEEN ? AND ? AND status =" SENT "AND is_unconfirmed AND sender = ? ORDER BY id"),
                params![ids.start(), ids.end(), sender],
                |row| row.try_into(),
            )?;
            events.retain(|(_, chat_address)| is_in_chat(chat_address));
            events.iter().try_for_each(|&(id, _)| tx.replay_event(id).map(drop))?;
            Ok(events.len() as u64)
        };
        self.store.write(resend).await
    }
}

impl Tx<'_> {
    /// Advances the recent events of `chat` that were sent to this session to `status`.
    pub(in crate::store) fn advance_chat_status(&self, chat: &str, status: EventStatus) -> SqlResult<()> {
        self.execute(
            sql!("UPDATE events SET status = ?1, status_reason = NULL, changed_at = ?2
                  WHERE session = ?3 AND status >" QUEUED "AND status < ?1
                    AND id IN (SELECT id FROM events WHERE chat = ?4 AND message IS NOT NULL
                               ORDER BY id DESC LIMIT 200)"),
            params![status, self.now, self.process_id, chat],
        )
    }

    /// Marks the events with no session activity within `timeout` as unconfirmed, together with the later events of
    /// the same chats, so that each chat gets one notification.
    pub(in crate::store) fn take_unconfirmed_events(
        &self,
        queue: QueueId,
        timeout: Duration,
    ) -> SqlResult<Vec<UnconfirmedEvents>> {
        let overdue = self.query_rows(
            sql!("SELECT chat, count(*), min(id), max(id) FROM events INDEXED BY events_expecting_activity
                  WHERE expects_activity AND status =" SENT "AND queue = ? GROUP BY chat HAVING min(changed_at) <= ?"),
            params![queue, self.now.minus(timeout)],
            |row| row.try_into().map(|(chat, count, first, last)| UnconfirmedEvents { chat, count, first, last }),
        )?;
        for UnconfirmedEvents { chat, first, last, .. } in &overdue {
            self.execute(
                sql!("UPDATE events SET expects_activity = FALSE, is_unconfirmed = TRUE, status_reason = ?
                      WHERE id BETWEEN ? AND ? AND expects_activity AND status =" SENT "AND queue = ? AND chat = ?"),
                params![UNCONFIRMED_REASON, first, last, queue, chat],
            )?;
        }
        Ok(overdue)
    }
}
