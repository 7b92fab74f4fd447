//! The webhook channel: a POST becomes an event, and replies are published on `GET /events`.
//!
//! A bearer sender's request passes `http::bearer`, `auth::senders`, `body` and `message`. A provider's request passes
//! `http::signed_delivery`, `auth::verify` and `translate`, which applies `payload`, `summary` and `filter`. Both end
//! in core's `EventSink`. The agent's output returns through `turns`.

mod auth;
mod authors;
mod body;
mod channel;
mod cli;
mod filter;
mod flags;
mod http;
mod message;
mod payload;
#[cfg(test)]
mod proptest_config;
mod rejection;
mod scheme;
mod summary;
mod translate;
mod turns;

pub use crate::channel::Webhook;

#[cfg(test)]
#[path = "../../../tests/support/arbitrary_json.rs"]
mod arbitrary_json;
