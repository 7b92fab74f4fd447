//! Authentication and authorization of requests.

pub mod credentials;
pub mod headers;
pub mod senders;
pub mod verify;
