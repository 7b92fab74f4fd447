//! The sender of an event, and the reason for a rejection.

use std::borrow::Cow;
use std::fmt;

use strum::{EnumString, IntoStaticStr};

/// The sender of an event, as verified by the platform.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub sender: String,
    /// The group chat that the event was posted in, if any. A room can only restrict which senders are authorized.
    pub room: Option<String>,
}

/// The rejection reasons that code distinguishes. The variant names are stored in snake case, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RejectionCode {
    /// Several users share the sender ID, as anonymous administrators do.
    SharedIdentity,
    MentionRequired,
    PolicyDisabled,
    /// The sender's `--events` filter excludes the event type.
    EventFiltered,
    /// The sender's `--authors` list excludes the author.
    AuthorNotAllowed,
    /// No webhook sender has the request's path.
    UnknownPath,
    SenderRemoved,
    /// The credential is missing or unknown.
    InvalidCredential,
    /// The request needs a token despite `--no-auth`.
    TokenRequired,
    /// The signature is valid, but its timestamp is too far from the local clock.
    StaleTimestamp,
    Other,
}

/// Why an event was rejected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RejectionReason {
    pub code: RejectionCode,
    /// Displayed by `log`. Never contains the sender's text.
    pub message: Cow<'static, str>,
}

impl RejectionReason {
    pub const SENDER_REMOVED: Self = Self::from_static(RejectionCode::SenderRemoved, "the sender was removed");
    pub const EXPIRED: Self = Self::from_static(RejectionCode::Other, "timed out waiting for a session");

    pub fn new(code: RejectionCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self { code, message: message.into() }
    }

    pub const fn from_static(code: RejectionCode, message: &'static str) -> Self {
        Self { code, message: Cow::Borrowed(message) }
    }
}

impl From<&'static str> for RejectionReason {
    fn from(message: &'static str) -> Self {
        Self::new(RejectionCode::Other, message)
    }
}

impl From<String> for RejectionReason {
    fn from(message: String) -> Self {
        Self::new(RejectionCode::Other, message)
    }
}

impl fmt::Display for RejectionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

/// A rejected event. Its content is not retained, because the model may read the log.
#[derive(Clone, Debug)]
pub struct RejectedEvent {
    pub origin: Origin,
    /// The sender's handle on the platform.
    pub name: Option<String>,
    pub reason: RejectionReason,
}
