//! The frames of the `sluice/host` extension. They bypass rmcp, which does not keep the order of requests.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use sluice_types::extension::{COMMAND_METHOD, CommandRequest, CommandResponse};
use sluice_types::jsonrpc;
use tokio::sync::oneshot;

use crate::mcp::output::Output;
use crate::sys::random;

/// The open requests in both directions.
#[derive(Clone)]
pub(super) struct Extension {
    output: Output,
    /// Each sender receives the response frame of the command with that ID.
    commands: Arc<Mutex<HashMap<String, oneshot::Sender<String>>>>,
    /// Dropping a sender cancels the host's request with that ID.
    cancellations: Arc<Mutex<HashMap<Value, oneshot::Sender<()>>>>,
}

#[derive(Deserialize)]
struct CommandResult {
    result: Option<CommandResponse>,
    error: Option<CommandError>,
}

#[derive(Deserialize)]
struct CommandError {
    message: String,
}

impl Extension {
    pub fn new(output: Output) -> Self {
        Self { output, commands: Arc::default(), cancellations: Arc::default() }
    }

    pub async fn send_command(&self, request: &CommandRequest) -> Result<CommandResponse> {
        let (id, (sender, response)) = (format!("command-{}", random::generate_hex::<8>()), oneshot::channel());
        let frames = jsonrpc::encode_request(Some(id.as_str().into()), COMMAND_METHOD, request);
        self.commands.lock().retain(|_, sender| !sender.is_closed());
        self.commands.lock().insert(id, sender);
        self.output.write_frames(frames).await.context("failed to send the command to the host")?;
        match serde_json::from_str(&response.await?).context("the host's response is invalid")? {
            CommandResult { result: Some(response), .. } => Ok(response),
            CommandResult { error: Some(error), .. } => Err(anyhow!(error.message)),
            CommandResult { .. } => Err(anyhow!("the host's response has no result")),
        }
    }

    /// Does nothing unless `id` belongs to an open command.
    pub fn complete_command(&self, id: &str, response_frame: &str) {
        if let Some(sender) = self.commands.lock().remove(id) {
            let _ = sender.send(response_frame.to_owned());
        }
    }

    /// `id` is null for a notification.
    pub fn open_request(&self, id: Value) -> HostResponder {
        let (sender, cancellation) = oneshot::channel();
        if !id.is_null() {
            self.cancellations.lock().insert(id.clone(), sender);
        }
        HostResponder { extension: self.clone(), id, cancellation }
    }

    pub fn cancel_request(&self, id: &Value) {
        self.cancellations.lock().remove(id);
    }
}

/// Responds to one request of the host.
pub(crate) struct HostResponder {
    extension: Extension,
    id: Value,
    cancellation: oneshot::Receiver<()>,
}

impl HostResponder {
    /// Resolves immediately for a notification, because the host does not wait for its result. Call this only once.
    pub async fn wait_until_cancelled(&mut self) {
        let _ = (&mut self.cancellation).await;
    }

    pub fn send_response(self, result: Result<Value>) {
        if self.extension.cancellations.lock().remove(&self.id).is_none() {
            return;
        }
        drop(self.extension.output.write_frames(match result {
            Ok(value) => jsonrpc::encode_result(&self.id, &value),
            Err(error) => jsonrpc::encode_error(&self.id, jsonrpc::INTERNAL_ERROR, &format!("{error:#}")),
        }));
    }
}
