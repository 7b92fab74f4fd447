//! The model's tools.

pub mod handler;
pub mod history;
pub mod instructions;
pub mod reply;
pub mod schema;
