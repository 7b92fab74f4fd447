//! Shared types and pure rules. No files, sockets or SQL.

pub mod health;
pub mod ids;
pub mod meta;
pub mod origin;
pub mod permission;
pub mod process;
pub mod relay;
pub mod routing;
pub mod text;
pub mod time;
pub mod tool;
pub mod typed_verdict;
