//! The state that a Claude Code session shares with the task that reads its frames.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use uuid::Uuid;

use crate::agent::interface::{SessionOptions, SessionReporter};

pub struct Connection {
    pub options: SessionOptions,
    pub reporter: SessionReporter,
    /// The UUID of the prompt that has no result yet.
    pub prompt_uuid: Mutex<Option<String>>,
    /// The result that Claude Code writes instead of starting.
    pub startup_failure: Mutex<Option<Value>>,
    outgoing: UnboundedSender<String>,
    /// `None` after the connection has closed.
    pending_requests: Mutex<Option<HashMap<String, oneshot::Sender<Value>>>>,
}

impl Connection {
    /// Also returns the lines for Claude Code's stdin.
    pub fn new(options: SessionOptions, reporter: SessionReporter) -> (Arc<Self>, UnboundedReceiver<String>) {
        let (outgoing, lines) = mpsc::unbounded_channel();
        let pending_requests = Mutex::new(Some(HashMap::new()));
        let (prompt_uuid, startup_failure) = Default::default();
        (Arc::new(Self { options, reporter, prompt_uuid, startup_failure, outgoing, pending_requests }), lines)
    }

    pub fn send_frame(&self, frame: &Value) {
        let _ = self.outgoing.send(format!("{frame}\n"));
    }

    /// Sends `request` before the future is polled. The future returns `None` if the connection closes first.
    pub fn send_control_request(&self, request: Value) -> impl Future<Output = Option<Result<Value>>> + use<> {
        let (id, (sender, receiver)) = (Uuid::new_v4().to_string(), oneshot::channel());
        self.send_frame(&json!({ "type": "control_request", "request_id": id, "request": request }));
        self.pending_requests.lock().as_mut().map(|requests| requests.insert(id, sender));
        async {
            let mut response: Value = receiver.await.ok()?;
            Some(match response["error"].as_str() {
                Some(error) => Err(anyhow!("{error}")),
                None => Ok(response["response"].take()),
            })
        }
    }

    pub fn resolve_request(&self, response: &Value) {
        let id = response["request_id"].as_str().unwrap_or_default();
        if let Some(sender) = self.pending_requests.lock().as_mut().and_then(|requests| requests.remove(id)) {
            let _ = sender.send(response.clone());
        }
    }

    pub fn fail_pending_requests(&self) {
        self.pending_requests.lock().take();
    }
}
