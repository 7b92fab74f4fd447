//! The notifications that the receiver sends on its own initiative.

pub mod access_changes;
mod format;
pub mod notifier;
