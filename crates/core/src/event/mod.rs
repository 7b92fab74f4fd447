//! An inbound event: its type, authorization and truncation.

pub mod authorize;
pub mod inbound;
pub mod truncate;
