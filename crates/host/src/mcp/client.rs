//! The connection to one server: initialization, requests, and the messages that the server sends.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sluice_types::event::{EVENT_METHOD, Event, VERDICT_METHOD, Verdict};
use sluice_types::extension::{COMMAND_METHOD, CommandRequest};
use sluice_types::json::replace_lone_surrogates;
use sluice_types::jsonrpc::{METHOD_NOT_FOUND, encode_error, encode_request, encode_result};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use crate::lines::LineReader;
use crate::mcp::jsonrpc::{self, Frame, MAX_FRAME_BYTES};

/// Further responses are discarded. This bounds memory if a server sends requests and never reads.
const MAX_UNWRITTEN_RESPONSES: usize = 16_384;

/// What the client sends in `initialize`.
pub struct ClientInfo {
    pub name: String,
    pub capabilities: Value,
}

impl ClientInfo {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), capabilities: json!({}) }
    }
}

/// A notification or request from the server.
#[derive(Debug, PartialEq, Eq)]
pub enum ServerMessage {
    Event(Event),
    Verdict(Verdict),
    /// A request of the host extension. The caller passes `id` to [`McpClient::respond`].
    Command {
        id: Value,
        request: CommandRequest,
    },
    /// The ID of a ping request. See [`McpClient::set_manual_ping_response`].
    Ping(Value),
    /// The parse error of a line that violates the protocol.
    Malformed(String),
}

#[derive(Debug, PartialEq, Eq)]
pub struct ToolResult {
    pub text: String,
    pub is_error: bool,
}

/// A handle to the connection. Clones share it.
#[derive(Clone)]
pub struct McpClient(Arc<Connection>);

struct Connection {
    /// `None` closes the server's stdin.
    outgoing: UnboundedSender<Option<OutgoingFrame>>,
    response_permits: Arc<Semaphore>,
    next_request_id: AtomicU64,
    /// `None` after the server's stdout has closed.
    pending_requests: Mutex<Option<HashMap<u64, oneshot::Sender<Value>>>>,
    is_ping_response_manual: AtomicBool,
    is_read_enabled: watch::Sender<bool>,
}

struct OutgoingFrame {
    line: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl McpClient {
    /// Spawns the tasks that read the server's stdout from `reader` and write its stdin to `writer`.
    pub fn connect(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> (Self, UnboundedReceiver<ServerMessage>) {
        let (outgoing, frame_receiver) = mpsc::unbounded_channel();
        let (message_sender, incoming) = mpsc::unbounded_channel();
        let client = Self(Arc::new(Connection {
            outgoing,
            response_permits: Arc::new(Semaphore::new(MAX_UNWRITTEN_RESPONSES)),
            next_request_id: AtomicU64::new(1),
            pending_requests: Mutex::new(Some(HashMap::new())),
            is_ping_response_manual: AtomicBool::new(false),
            is_read_enabled: watch::Sender::new(true),
        }));
        tokio::spawn(write_frames(writer, frame_receiver));
        tokio::spawn(client.clone().read_frames(reader, message_sender));
        (client, incoming)
    }

    /// Performs the handshake, and returns the result of `initialize`.
    pub async fn initialize_connection(&self, client_info: &ClientInfo) -> Result<Value> {
        let params = json!({
            "protocolVersion": "2025-11-25",
            "capabilities": client_info.capabilities,
            "clientInfo": { "name": client_info.name, "version": env!("CARGO_PKG_VERSION") },
        });
        let result = self.request("initialize", params).await?;
        self.notify("notifications/initialized", json!({}));
        Ok(result)
    }

    /// Sends the request before the future is polled, so requests are written in call order.
    pub fn request(&self, method: &str, params: Value) -> impl Future<Output = Result<Value>> + use<> {
        self.start_request(method, params).1
    }

    /// Like [`Self::request`], and also returns the request's ID.
    pub fn start_request(&self, method: &str, params: Value) -> (u64, impl Future<Output = Result<Value>> + use<>) {
        let id = self.0.next_request_id.fetch_add(1, Ordering::Relaxed);
        let (sender, receiver) = oneshot::channel();
        self.0.pending_requests.lock().as_mut().map(|requests| requests.insert(id, sender));
        self.send_frame(encode_request(Some(id.into()), method, &params), None);
        let method = method.to_owned();
        let result = async move {
            let response =
                receiver.await.map_err(|_| anyhow!("the connection closed before the response to {method}"))?;
            jsonrpc::extract_result(&method, response)
        };
        (id, result)
    }

    /// Sends `notifications/cancelled`, unless the request `id` already has its response.
    pub fn cancel_request(&self, id: u64) {
        if self.0.pending_requests.lock().as_mut().and_then(|requests| requests.remove(&id)).is_some() {
            self.notify("notifications/cancelled", json!({ "requestId": id }));
        }
    }

    /// Whether the server's stdout has closed.
    pub fn is_closed(&self) -> bool {
        self.0.pending_requests.lock().is_none()
    }

    pub fn call_tool(&self, name: &str, arguments: Value) -> impl Future<Output = Result<ToolResult>> + use<> {
        self.call_tool_with_meta(name, arguments, None)
    }

    /// `meta` becomes the request's `_meta`.
    pub fn call_tool_with_meta(
        &self,
        name: &str,
        arguments: Value,
        meta: Option<Value>,
    ) -> impl Future<Output = Result<ToolResult>> + use<> {
        let mut params = json!({ "name": name, "arguments": arguments });
        if let Some(meta) = meta {
            params["_meta"] = meta;
        }
        let result = self.request("tools/call", params);
        async {
            let result = result.await?;
            let texts: Vec<_> =
                result["content"].as_array().into_iter().flatten().filter_map(|block| block["text"].as_str()).collect();
            Ok(ToolResult { text: texts.join("\n"), is_error: result["isError"] == true })
        }
    }

    pub fn notify(&self, method: &str, params: Value) {
        self.send_frame(encode_request(None, method, &params), None);
    }

    pub fn respond_to_ping(&self, id: &Value) {
        self.respond(id, json!({}));
    }

    pub fn respond(&self, id: &Value, result: Value) {
        self.send_response(encode_result(id, &result));
    }

    /// If `is_manual`, pings are received as [`ServerMessage::Ping`], and the caller calls [`Self::respond_to_ping`].
    pub fn set_manual_ping_response(&self, is_manual: bool) {
        self.0.is_ping_response_manual.store(is_manual, Ordering::Relaxed);
    }

    /// While reading is disabled, the server's output stays in its pipe, which applies backpressure.
    pub fn set_read_enabled(&self, is_enabled: bool) {
        self.0.is_read_enabled.send_replace(is_enabled);
    }

    /// Closes the server's stdin after the queued frames are written. This tells a server to exit.
    pub fn close_stdin(&self) {
        let _ = self.0.outgoing.send(None);
    }

    fn send_frame(&self, line: Vec<u8>, permit: Option<OwnedSemaphorePermit>) {
        let _ = self.0.outgoing.send(Some(OutgoingFrame { line, _permit: permit }));
    }

    fn send_response(&self, line: Vec<u8>) {
        if let Ok(permit) = self.0.response_permits.clone().try_acquire_owned() {
            self.send_frame(line, Some(permit));
        }
    }

    async fn read_frames(self, reader: impl AsyncRead + Unpin, sender: UnboundedSender<ServerMessage>) {
        let mut lines = LineReader::new(reader, MAX_FRAME_BYTES);
        let mut is_read_enabled = self.0.is_read_enabled.subscribe();
        // An unterminated last line means that the server was killed during a write.
        while let Some(line) = lines.read_line().await.filter(|line| line.is_terminated) {
            if !*is_read_enabled.borrow() {
                tokio::select! {
                    biased;
                    _ = is_read_enabled.wait_for(|&is_enabled| is_enabled) => {}
                    () = sender.closed() => break,
                }
            }
            let result = line.to_str().and_then(|line| self.handle_frame(&replace_lone_surrogates(line)));
            if let Some(message) = result.unwrap_or_else(|error| Some(ServerMessage::Malformed(error.to_string()))) {
                let _ = sender.send(message);
            }
        }
        self.0.pending_requests.lock().take();
    }

    /// Returns the message in `line`, unless the client handles it internally.
    fn handle_frame(&self, line: &str) -> Result<Option<ServerMessage>> {
        let frame = Frame::parse(line)?;
        match (frame.method.as_deref(), &frame.id) {
            (Some(EVENT_METHOD), None) => return Ok(Some(ServerMessage::Event(frame.parse_params()?))),
            (Some(VERDICT_METHOD), None) => return Ok(Some(ServerMessage::Verdict(frame.parse_params()?))),
            (Some(COMMAND_METHOD), Some(id)) => {
                return Ok(Some(ServerMessage::Command { id: id.clone(), request: frame.parse_params()? }));
            }
            (Some("ping"), Some(id)) if self.0.is_ping_response_manual.load(Ordering::Relaxed) => {
                return Ok(Some(ServerMessage::Ping(id.clone())));
            }
            (Some("ping"), Some(id)) => self.respond_to_ping(id),
            (Some(_), Some(id)) => self.send_response(encode_error(id, METHOD_NOT_FOUND, "Method not found")),
            (None, Some(id)) => {
                if let Some(sender) = id.as_u64().and_then(|id| self.0.pending_requests.lock().as_mut()?.remove(&id)) {
                    let _ = sender.send(serde_json::from_str(line)?);
                }
            }
            (_, None) => {}
        }
        Ok(None)
    }
}

async fn write_frames(mut writer: impl AsyncWrite + Unpin, mut frames: UnboundedReceiver<Option<OutgoingFrame>>) {
    while let Some(Some(frame)) = frames.recv().await
        && writer.write_all(&frame.line).await.is_ok()
    {}
    let _ = writer.shutdown().await;
}
