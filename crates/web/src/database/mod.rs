//! Browser sessions and chat history. The only SQL in this crate.

pub mod browsers;
pub mod connection;
pub mod messages;
