//! A session's turns. They have two sources: `hooks` feeds `tracker` from Claude Code's hooks, and `host` handles the
//! requests of `sluice-host`. Both pass `TurnEvent`s to `progress`. `commands` carries chat commands the other way.

pub mod activity;
pub mod commands;
pub mod hooks;
pub mod host;
pub mod orphans;
pub mod progress;
mod state;
pub mod tracker;
mod trigger;
