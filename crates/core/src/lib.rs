//! The code that all Sluice channels share: MCP, authorization, the store, routing and the command line.
//!
//! An inbound event enters through [`channel::sink`], is authorized and truncated by [`event`], is committed and routed
//! by [`store`], and reaches the host through `delivery` and `mcp`. A platform implements [`Channel`],
//! [`ChannelRuntime`] and [`ChannelSetup`], and calls [`run`].
// Some items are used only by the chat layer.
#![cfg_attr(not(feature = "chat"), allow(dead_code, unused_imports))]

pub mod channel;
#[cfg(feature = "chat")]
pub mod chat;
pub mod claude_code;
pub mod cli;
mod delivery;
pub mod event;
mod mcp;
pub mod model;
pub mod relay;
mod server;
pub mod state;
pub mod store;
pub mod sys;
pub mod terminal;

pub use async_trait::async_trait;

pub use crate::channel::{Channel, ChannelRuntime, Context, ReceiveError};
pub use crate::cli::channel_setup::ChannelSetup;
pub use crate::cli::run;
pub use crate::model::health::{Diagnostic, Health, HealthComponent, Problem};
pub use crate::model::process::QueueConfig;
pub use crate::model::tool::{ServerInfo, Tool, ToolCall};
pub use crate::terminal::prompt::Prompter;
pub use crate::terminal::report::DiagnosticReport;

/// A fixed seed makes property tests run the same cases every time.
#[cfg(test)]
fn create_proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
