//! Newline-delimited JSON-RPC on stdin and stdout.
//!
//! A thread blocks on stdin, which is equally fast on pipes and sockets.

use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::thread;

use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sluice_types::extension::HOST_REQUEST_METHOD;
use sluice_types::json::{format_redacted_error, replace_lone_surrogates};
use sluice_types::jsonrpc::{self, INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR};
use tokio::sync::{Mutex, mpsc, watch};

use crate::mcp::extension::Extension;
use crate::mcp::frame;
use crate::mcp::message::{Ping, Request};
use crate::mcp::output::{Output, log_frames};
use crate::sys::os;

/// Far above the longest reply that a model writes.
const MAX_FRAME_BYTES: u64 = 32 << 20;
/// A parsed element takes about 200 bytes of memory, although its text can be as short as two.
const MAX_FRAME_ELEMENTS: usize = 65_536;
const MAX_ID_BYTES: usize = 1024;
const CANCELLED_METHOD: &str = "notifications/cancelled";
const PING_PREFIX: &str = "batch-";

#[derive(Clone)]
pub(super) struct Stdio {
    pub output: Output,
    pub extension: Extension,
    input: Arc<Mutex<mpsc::Receiver<ClientJsonRpcMessage>>>,
    /// The highest ping that has a response.
    pub ping_responses: watch::Receiver<Option<Ping>>,
    closed: watch::Receiver<bool>,
}

impl Stdio {
    /// `requests` gets the requests of the `sluice/host` extension.
    pub fn start(is_tracing: bool, requests: mpsc::UnboundedSender<Request>) -> io::Result<Self> {
        os::make_stdio_blocking();
        let (output, run_writer) = Output::new(is_tracing);
        let (messages, input) = mpsc::channel(16);
        let (ping_response_sender, ping_responses) = watch::channel(None);
        let (closed_sender, closed) = watch::channel(false);
        let extension = Extension::new(output.clone());
        let reader = Reader {
            output: output.clone(),
            extension: extension.clone(),
            requests,
            messages,
            ping_responses: ping_response_sender,
            is_tracing,
        };
        // `task` returns whether the connection is closed.
        let spawn_thread = |name: &str, task: Box<dyn FnOnce() -> bool + Send>| {
            let closed_sender = closed_sender.clone();
            thread::Builder::new().name(name.into()).spawn(move || task() && closed_sender.send_replace(true))
        };
        spawn_thread("stdin", Box::new(move || reader.read_frames()))?;
        spawn_thread("stdout", Box::new(run_writer))?;
        spawn_thread("hangup", Box::new(os::wait_for_stdout_hangup))?;
        Ok(Self { output, extension, input: Arc::new(Mutex::new(input)), ping_responses, closed })
    }

    /// Resolves at the end of stdin, or when stdout is broken.
    pub async fn wait_until_closed(&self) {
        let _ = self.closed.clone().wait_for(|&closed| closed).await;
    }
}

impl Transport<RoleServer> for Stdio {
    type Error = io::Error;

    fn send(&mut self, message: ServerJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let written = serde_json::to_string(&message).map(|frame| self.output.write_frames((frame + "\n").into()));
        async { written?.await }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.input.lock().await.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.output.write_frames(Vec::new()).await
    }
}

pub(super) fn format_ping_frame(Ping(number): Ping) -> String {
    format!("{{\"jsonrpc\":\"2.0\",\"id\":\"{PING_PREFIX}{number}\",\"method\":\"ping\"}}\n")
}

struct Reader {
    output: Output,
    extension: Extension,
    requests: mpsc::UnboundedSender<Request>,
    messages: mpsc::Sender<ClientJsonRpcMessage>,
    ping_responses: watch::Sender<Option<Ping>>,
    is_tracing: bool,
}

/// The top level of a frame. Reading it allocates nothing, whatever the frame contains.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<&'a RawValue>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

impl Reader {
    /// Returns `true` at the end of stdin.
    fn read_frames(self) -> bool {
        let mut stdin = io::stdin().lock();
        loop {
            let mut line = Vec::new();
            match stdin.by_ref().take(MAX_FRAME_BYTES).read_until(b'\n', &mut line) {
                Ok(0) | Err(_) => return true,
                Ok(length) if length as u64 == MAX_FRAME_BYTES && !line.ends_with(b"\n") => {
                    let _ = stdin.skip_until(b'\n');
                    self.send_error(
                        &Value::Null,
                        INVALID_REQUEST,
                        &format!("the frame is longer than {MAX_FRAME_BYTES} bytes"),
                    );
                }
                Ok(_) => self
                    .handle_frame(&replace_lone_surrogates(encoding_rs::UTF_8.decode_with_bom_removal(&line).0.trim())),
            }
        }
    }

    fn handle_frame(&self, frame: &str) {
        if frame.is_empty() {
            return;
        }
        if self.is_tracing {
            log_frames("<--", frame.as_bytes());
        }
        let envelope = match serde_json::from_str::<Envelope>(frame) {
            Ok(envelope) if frame.starts_with('{') => envelope,
            Err(error) if !error.is_data() => {
                return self.send_error(&Value::Null, PARSE_ERROR, &format!("not JSON: {error}"));
            }
            _ => return self.send_error(&Value::Null, INVALID_REQUEST, "a frame must be one JSON-RPC object"),
        };
        let id = envelope.id.filter(|id| id.get().len() <= MAX_ID_BYTES);
        let id: Value = id.and_then(|id| serde_json::from_str(id.get()).ok()).unwrap_or_default();
        let Some(method) = envelope.method else { return self.handle_response(&id, frame) };
        if frame::count_elements(frame) > MAX_FRAME_ELEMENTS {
            let message = format!("the frame has more than {MAX_FRAME_ELEMENTS} array elements and object members");
            return self.reject_request(&id, INVALID_REQUEST, &message);
        }
        let params = envelope.params.map_or("null", RawValue::get);
        match &*serde_json::from_str::<String>(method.get()).unwrap_or_default() {
            HOST_REQUEST_METHOD => return self.handle_host_request(id, params),
            // rmcp also gets this notification, because the request may be a tool call.
            CANCELLED_METHOD => {
                self.extension.cancel_request(&serde_json::from_str::<Value>(params).unwrap_or_default()["requestId"]);
            }
            _ => {}
        }
        match serde_json::from_str(frame) {
            Ok(message) => drop(self.messages.blocking_send(message)),
            Err(error) => self.reject_request(&id, INVALID_REQUEST, &format!("not a valid request: {error}")),
        }
    }

    fn handle_host_request(&self, id: Value, params: &str) {
        match serde_json::from_str(params) {
            Ok(request) => drop(self.requests.send(Request::Host(request, self.extension.open_request(id)))),
            Err(error) => {
                let message = format!("invalid params for {HOST_REQUEST_METHOD}: {}", format_redacted_error(&error));
                self.reject_request(&id, INVALID_PARAMS, &message);
            }
        }
    }

    /// An error response also proves that the host read a ping.
    fn handle_response(&self, id: &Value, frame: &str) {
        let Some(id) = id.as_str() else { return };
        match id.strip_prefix(PING_PREFIX).and_then(|number| number.parse().ok()) {
            Some(ping) => self.ping_responses.send_modify(|highest| *highest = (*highest).max(Some(Ping(ping)))),
            None => self.extension.complete_command(id, frame),
        }
    }

    /// `id` is null for a notification, which gets no response.
    fn reject_request(&self, id: &Value, code: i32, message: &str) {
        if id.is_null() {
            tracing::warn!("Ignored a notification: {message}");
        } else {
            self.send_error(id, code, message);
        }
    }

    fn send_error(&self, id: &Value, code: i32, message: &str) {
        drop(self.output.write_frames(jsonrpc::encode_error(id, code, message)));
    }
}
