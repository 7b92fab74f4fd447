//! A conversation is one chat or thread of one server. It has one agent session and at most one running turn.
//!
//! A task serves it while it has work or a live agent. Its record on disk lets a later task resume the session.

mod commands;
pub mod context;
pub mod live_agent;
pub mod record;
mod report;
pub mod state;
pub mod task;
mod turn;
