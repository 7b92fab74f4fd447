//! Inbound updates. They pass `receiver` (the connection), `backfill` (ordering with missed messages) and `dispatch`,
//! which authorizes each one and hands it to `commands`, `clicks`, the prompts or the event sink.

mod backfill;
mod bot_loop;
mod clicks;
pub mod command_list;
mod commands;
mod dispatch;
mod history;
mod pairing;
pub mod receiver;
mod revisions;
mod routing;
