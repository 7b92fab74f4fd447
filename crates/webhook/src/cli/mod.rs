//! The webhook's commands, and its part of `setup` and `doctor`.

mod access;
mod instructions;
mod send;
mod setup;
