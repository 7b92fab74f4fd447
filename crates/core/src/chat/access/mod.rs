//! The allowlist, pairing and authorization.

pub mod audit;
pub mod authorize;
pub mod command;
mod listing;
pub mod pairing;
pub mod rules;
pub mod source;
