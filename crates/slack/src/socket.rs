//! One Socket Mode connection. It keeps reading and responding to pings while envelopes wait for their commit.

use std::time::Duration;

use serde_json::{Value, json};
use sluice_core::chat::AdapterError;
use sluice_core::chat::http::{Frame, REQUEST_TIMEOUT, WebSocket, make_socket_error};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use crate::api::Api;

/// A ping is sent after this long without a frame.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const PONG_TIMEOUT: Duration = Duration::from_secs(5);
/// Slack closes a socket about ten seconds after its `disconnect` warning.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Socket {
    stream: WebSocket,
    /// Carries the IDs of committed envelopes.
    ack_sender: mpsc::UnboundedSender<String>,
    ack_receiver: mpsc::UnboundedReceiver<String>,
}

pub struct Envelope {
    pub frame: Value,
    ack_sender: mpsc::UnboundedSender<String>,
}

impl Envelope {
    /// Uses the socket that received the envelope. If that socket is closed, Slack redelivers the envelope.
    pub fn acknowledge(&self) {
        if let Some(id) = self.frame["envelope_id"].as_str() {
            let _ = self.ack_sender.send(id.to_owned());
        }
    }
}

impl Socket {
    /// Also returns the number of the app's open sockets, including this one.
    pub async fn open(api: &Api) -> Result<(Self, u64), AdapterError> {
        let stream = WebSocket::connect(&api.http, &api.fetch_socket_url().await?).await?;
        let (ack_sender, ack_receiver) = mpsc::unbounded_channel();
        let mut socket = Self { stream, ack_sender, ack_receiver };
        let frame = timeout(REQUEST_TIMEOUT, socket.receive_frame()).await.unwrap_or(Ok(Value::Null))?;
        if frame["type"] != "hello" {
            check_disconnect_reason(&frame)?;
            return Err(make_socket_error("expected a hello frame from Slack"));
        }
        Ok((socket, frame["num_connections"].as_u64().unwrap_or(1)))
    }

    /// Returns `Ok` when Slack requests a new socket.
    pub async fn forward_envelopes(&mut self, queue: &mpsc::Sender<Envelope>) -> Result<(), AdapterError> {
        loop {
            let frame = self.receive_frame().await?;
            if frame["type"] == "disconnect" {
                return check_disconnect_reason(&frame);
            }
            queue.send(Envelope { frame, ack_sender: self.ack_sender.clone() }).await.map_err(make_socket_error)?;
        }
    }

    /// Forwards the envelopes that Slack still sends to this socket while the next one opens.
    pub async fn drain_envelopes(mut self, queue: &mpsc::Sender<Envelope>) {
        let _ = timeout(DRAIN_TIMEOUT, async { while self.forward_envelopes(queue).await.is_ok() {} }).await;
    }

    /// Returns the next text frame, or `Null` if that is not JSON. Sends acknowledgements and pings while waiting.
    async fn receive_frame(&mut self) -> Result<Value, AdapterError> {
        let (mut deadline, mut is_ping_pending) = (Instant::now() + IDLE_TIMEOUT, false);
        loop {
            tokio::select! {
                biased;
                Some(id) = self.ack_receiver.recv() => self.stream.send(&json!({ "envelope_id": id })).await?,
                frame = self.stream.receive() => match frame? {
                    Frame::Json(json) => return Ok(serde_json::from_str(&json).unwrap_or_default()),
                    Frame::Close(_) => return Err(make_socket_error("closed by Slack")),
                    Frame::Other => (deadline, is_ping_pending) = (Instant::now() + IDLE_TIMEOUT, false),
                },
                () = sleep_until(deadline) => {
                    if is_ping_pending {
                        return Err(make_socket_error("ping timed out"));
                    }
                    (deadline, is_ping_pending) = (Instant::now() + PONG_TIMEOUT, true);
                    self.stream.ping().await?;
                }
            }
        }
    }
}

/// Returns `Ok` if opening a new socket resolves the `disconnect` in `frame`.
fn check_disconnect_reason(frame: &Value) -> Result<(), AdapterError> {
    let message = match frame["reason"].as_str() {
        Some("link_disabled") => "Socket Mode is off. Switch it on in the app's settings",
        Some("too_many_websockets") => {
            "other programs use all of this app's sockets. Stop them, or use a separate app for each"
        }
        _ => return Ok(()),
    };
    Err(AdapterError::Rejected(message.into()))
}
