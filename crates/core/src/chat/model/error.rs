//! The error type of adapters.

use std::time::Duration;

use crate::event::inbound::SubmitError;
use crate::store::error::StoreError;

/// An error, classified by retry policy. The text is shown to users and must not contain a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AdapterError {
    #[error("rate-limited for {:.1} s", .0.as_secs_f64())]
    RateLimited(Duration),
    /// The request had no effect, or is safe to repeat.
    #[error("{0}")]
    Transient(String),
    /// The request may have taken effect, so only an idempotent request or a stored message is sent again.
    #[error("{0}")]
    Indeterminate(String),
    /// The platform rejected the formatting. Core sends the text again without it.
    #[error("{0}")]
    InvalidFormatting(String),
    /// Holds the room's new ID.
    #[error("the room has moved to {0}")]
    ChatMigrated(String),
    /// The request fails until something changes on the platform.
    #[error("{0}")]
    Rejected(String),
    /// The request fails until the local settings change.
    #[error("{0}")]
    Fatal(String),
}

impl From<StoreError> for AdapterError {
    fn from(error: StoreError) -> Self {
        Self::Transient(error.to_string())
    }
}

impl From<SubmitError> for AdapterError {
    fn from(error: SubmitError) -> Self {
        Self::Transient(error.to_string())
    }
}
