//! The SQLite connection and the thread that owns it.

mod clock;
mod connection;
pub mod job;
mod migration;
mod recovery;
mod salvage;
pub mod transaction;
pub mod worker;
