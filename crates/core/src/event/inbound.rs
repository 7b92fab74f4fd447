//! An inbound event, its storage options and the outcome of submitting it.

use std::time::Duration;

use strum::FromRepr;

use crate::model::ids::EventId;
use crate::model::meta::Meta;
use crate::model::origin::{Origin, RejectionReason};
use crate::model::routing::RouteTarget;
use crate::model::time::Timestamp;
use crate::state::inbox::InboxFile;

/// An event as a platform submits it, before authorization.
#[derive(Debug)]
pub struct InboundEvent {
    pub origin: Origin,
    pub content: String,
    pub meta: Meta,
    pub options: EventOptions,
}

/// How an event is stored, routed and delivered.
#[derive(Debug)]
pub struct EventOptions {
    pub at: Timestamp,
    pub target: RouteTarget,
    /// The chat that the event belongs to.
    pub chat: Option<String>,
    /// The parent chat, if `chat` is a thread. An unbound thread uses its parent's binding.
    pub parent: Option<String>,
    /// Assigns `chat` to an owner. The event is rejected if `chat` has a different owner.
    pub claim: Option<ChatClaim>,
    /// An event that shares any of these keys with an earlier event is a duplicate.
    pub dedup_keys: Vec<String>,
    /// Delivery adds no field, not even `event_id`.
    pub is_passthrough: bool,
    /// The sender is notified if the session shows no activity after delivery.
    pub expects_activity: bool,
    /// Files that the event refers to. They are retained as long as the event.
    pub files: Vec<InboxFile>,
    /// The event is not delivered after this time.
    pub expires: Option<Timestamp>,
    /// The platform's message ID.
    pub message: Option<String>,
    /// Opaque data that the channel reads during delivery.
    pub extra: Option<String>,
    pub priority: Priority,
    pub coalesce: Option<Coalescing>,
}

/// Among waiting events, a greater priority is delivered first. The discriminants are part of the database format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromRepr)]
#[repr(i64)]
pub enum Priority {
    #[default]
    Normal = 0,
    /// A critical alert.
    Critical = 1,
    /// A message that a person wrote.
    Person = 2,
}

/// An event supersedes the waiting event that has the same sender, chat and `key`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coalescing {
    pub key: String,
    /// The minimum time between two deliveries for `key`.
    pub min_interval: Duration,
    /// An event with a lower rank than the waiting one is not coalesced, because it may have arrived out of order.
    pub rank: u64,
}

impl EventOptions {
    pub fn new(target: RouteTarget) -> Self {
        Self {
            at: Timestamp::now(),
            target,
            chat: None,
            parent: None,
            claim: None,
            dedup_keys: Vec::new(),
            is_passthrough: false,
            expects_activity: false,
            files: Vec::new(),
            expires: None,
            message: None,
            extra: None,
            priority: Priority::Normal,
            coalesce: None,
        }
    }

    /// How many fields may be added: `event_id` and `age`, `meant_for` for a chat, and `changes` by coalescing.
    pub(crate) fn count_reserved_fields(&self) -> usize {
        let delivery_field_count = match self.target {
            _ if self.is_passthrough => 0,
            RouteTarget::Any | RouteTarget::Named(_) | RouteTarget::Pinned(_) => 2,
            RouteTarget::Chat | RouteTarget::Project { .. } => 3,
        };
        delivery_field_count + usize::from(self.coalesce.is_some())
    }
}

#[derive(Debug)]
pub struct ChatClaim {
    pub owner: String,
    /// The chat ID in the owner's original form.
    pub label: String,
}

/// A position in a platform's stream, committed together with the events before it.
#[derive(Clone, Debug)]
pub struct Cursor {
    pub name: String,
    pub position: String,
}

/// The final result for one event. A retry would not change it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubmitOutcome {
    Queued(EventId),
    Duplicate(EventId),
    /// The chat has a different owner.
    ChatOwnerMismatch,
    Rejected(RejectionReason),
}

/// The events are not durably stored, so the caller must not acknowledge them.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SubmitError {
    #[error("the queue is full: start a session to empty it, or raise SLUICE_QUEUE_EVENTS and SLUICE_QUEUE_SIZE")]
    Full,
    #[error("{0}")]
    Storage(String),
}
