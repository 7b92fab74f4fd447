//! A row of the `events` table, and its status.

use rusqlite::Row;
use serde::Serialize;
use strum::{FromRepr, IntoStaticStr, VariantNames};

use crate::event::inbound::Priority;
use crate::model::ids::{EventId, SequenceNumber};
use crate::model::meta::Meta;
use crate::model::origin::Origin;
use crate::model::time::Timestamp;
use crate::store::error::SqlResult;
use crate::store::sql_types::{Json, impl_discriminant_columns};

/// The discriminants are part of the database format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, FromRepr, IntoStaticStr, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[repr(i64)]
pub enum EventStatus {
    Queued = 0,
    /// The host has read the event.
    Sent = 1,
    /// The event was passed to the model.
    Seen = 2,
    Answered = 3,
    /// The sender lost access while the event was queued.
    Withheld = 4,
    Expired = 5,
    /// The agent's turn ended with an error, or was interrupted.
    Failed = 6,
    /// A later event with the same coalescing key took its position in the queue.
    Coalesced = 7,
    /// A user removed the event from the queue.
    Discarded = 8,
}

impl_discriminant_columns!(EventStatus);

impl EventStatus {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A stored event. Its timestamps are by the local clock.
#[derive(Clone, Debug)]
pub struct StoredEvent {
    pub id: EventId,
    pub sequence_number: SequenceNumber,
    pub at: Timestamp,
    pub origin: Origin,
    pub chat: Option<String>,
    pub message: Option<String>,
    pub is_passthrough: bool,
    /// The project that the event was addressed to, if it differs from this session's.
    pub meant_for: Option<String>,
    pub expires: Option<Timestamp>,
    pub extra: Option<String>,
    pub meta: Meta,
    pub content: String,
    pub priority: Priority,
    /// Delivery must claim the event before it writes it.
    pub is_coalescible: bool,
}

impl StoredEvent {
    /// Selects the columns for [`Self::from_row`].
    pub(super) const SELECT: &str =
        "SELECT events.id, sequence_number, at, sender, room, chat, message, is_passthrough, meant_for,
                expires, extra, meta, content, priority, coalescing_group IS NOT NULL FROM events";

    pub(super) fn from_row(row: &Row) -> SqlResult<Self> {
        Ok(Self {
            id: row.get(0)?,
            sequence_number: row.get(1)?,
            at: row.get(2)?,
            origin: Origin { sender: row.get(3)?, room: row.get(4)? },
            chat: row.get(5)?,
            message: row.get(6)?,
            is_passthrough: row.get(7)?,
            meant_for: row.get(8)?,
            expires: row.get(9)?,
            extra: row.get(10)?,
            meta: row.get::<_, Json<_>>(11)?.0,
            content: row.get(12)?,
            priority: row.get(13)?,
            is_coalescible: row.get(14)?,
        })
    }
}
