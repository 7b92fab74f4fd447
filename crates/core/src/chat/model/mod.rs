//! Platform-independent chat types. No I/O.

pub mod address;
pub mod button;
pub mod error;
pub mod history;
pub mod message;
pub mod profile;
