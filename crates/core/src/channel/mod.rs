//! The interface between the server and a platform: [`Channel`], [`ChannelRuntime`] and [`Context`].

pub mod context;
pub mod host;
pub mod sink;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::Value;
use sluice_types::extension::HostRequest;

pub use crate::channel::context::Context;
use crate::channel::sink::EventSink;
use crate::event::authorize::Authorizer;
use crate::model::ids::PromptId;
use crate::model::permission::PermissionRequest;
use crate::model::process::QueueConfig;
use crate::model::tool::{ServerInfo, ToolCall};
use crate::state::StateDir;
use crate::state::env::Env;
use crate::store::records::StoredEvent;

/// A platform with its command-line flags. A server process has one, for its whole lifetime.
///
/// The webhook implements this trait. A chat platform implements the smaller `chat::Adapter` instead.
pub trait Channel: Send + Sync {
    /// The same value as `ChannelSetup::NAME`.
    fn get_platform_name(&self) -> &'static str;

    /// The response to `initialize`. Must not block.
    fn get_server_info(&self, state: &StateDir) -> ServerInfo;

    fn load_settings(&self, state: &StateDir) -> Result<Env> {
        Env::load(state)
    }

    /// Selects the queue for the channel `name`. After an error, the server waits for the settings to change.
    fn get_queue_config(&self, name: &str, state: &StateDir, env: &Env) -> Result<QueueConfig>;

    /// Creates the runtime for `context`, again after each change of the settings. Must not use the network.
    fn open(&self, context: Context) -> Result<Arc<dyn ChannelRuntime>>;
}

/// A channel with one loaded configuration.
#[async_trait]
pub trait ChannelRuntime: Send + Sync {
    /// The current access rules. While this fails, no event is received or delivered.
    fn get_authorizer(&self) -> Result<Arc<dyn Authorizer>>;

    /// Runs in the process that holds the receiver lock. The server reports the error and calls this again.
    async fn receive(&self, sink: EventSink) -> ReceiveError;

    /// Runs in the receiver, whether or not it is connected.
    async fn run_receiver_tasks(&self) -> Infallible {
        std::future::pending().await
    }

    /// Runs concurrently with delivery in every session.
    async fn run_session_tasks(&self) -> Infallible {
        std::future::pending().await
    }

    /// Runs in every role, and continues during [`Self::shut_down`].
    async fn run_background_tasks(&self) -> Infallible {
        std::future::pending().await
    }

    /// Called before the process exits, which waits at most 400 ms for it.
    async fn shut_down(&self) {}

    /// Modifies `events` immediately before delivery. Events that it removes from the end are passed to the next call.
    async fn prepare_events(&self, _events: &mut Vec<StoredEvent>) {}

    /// The model receives the result or the error.
    async fn call_tool(&self, call: ToolCall) -> Result<String>;

    /// Sends `request` to the approvers. It is already stored as the prompt `prompt_id`.
    async fn request_permission(&self, prompt_id: PromptId, request: PermissionRequest) -> Result<()>;

    /// Handles a request of the `sluice/host` extension. The server sets the status of the turn's event.
    ///
    /// The turn events of one chat arrive in order, and their result value is ignored. An `ended` event must store the
    /// answer before it returns, and is retried after a `StoreError`. The receiver also gets one for each turn whose
    /// session has exited. Any other request returns its response, and is dropped if the host cancels it.
    async fn handle_host_request(&self, request: HostRequest) -> Result<Value>;
}

/// The error that ended [`ChannelRuntime::receive`].
pub struct ReceiveError {
    pub error: anyhow::Error,
    /// `None` to retry only after the settings change.
    pub retry_delay: Option<Duration>,
}
