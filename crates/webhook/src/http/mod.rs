//! The HTTP server: its shared state, one module for each endpoint, the router and the listener.

pub mod approval;
mod bearer;
mod connections;
pub mod event_stream;
pub mod listener;
pub mod router;
mod signed_delivery;
pub mod state;
