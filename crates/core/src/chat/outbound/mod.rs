//! Everything that is sent to the platform.
//!
//! `sender` stores a message in the outbox as a `payload`, and `worker` sends it through `executor`. Progress and typing
//! bypass the outbox, because only their newest state matters.

pub mod background;
mod executor;
mod files;
pub mod message;
pub mod origin;
pub mod payload;
mod rate_limit;
pub mod sender;
pub mod typing;
mod worker;
