//! The `events` table: the queue and its history.

pub mod activity;
pub mod claims;
pub mod coalescing;
mod dead_processes;
pub mod history;
pub mod host_turns;
pub mod insert;
pub mod pending;
mod retention;
mod routing;
