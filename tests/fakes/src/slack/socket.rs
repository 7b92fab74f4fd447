//! Socket Mode. An event is lost if no socket is open, and is redelivered if it is not acknowledged in time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::{Message, WebSocket};
use axum::extract::{Query, State, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{APP_ID, Backend, Slack};
use crate::{InjectedFailure, RequestKind};

const ACK_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RETRIES: u32 = 3;
/// The delay between a `disconnect` frame and closing the socket.
const CLOSE_DELAY: Duration = Duration::from_secs(2);

pub(super) struct SocketHandle {
    commands: mpsc::UnboundedSender<SocketCommand>,
    is_closing: bool,
}

enum SocketCommand {
    Send(String),
    Close,
    /// Simulates a network outage: the socket stays open but transfers nothing.
    Stall,
}

impl Backend {
    pub(super) fn open_connection(&self) -> Value {
        let (mut server, ticket) = (self.lock_server(), format!("{}{}", crate::SECRET_MARKER, fastrand::u64(..)));
        server.tickets.insert(ticket.clone());
        json!({ "url": format!("ws://{}/link?ticket={ticket}", server.origin) })
    }

    /// Sends `frame` to a random socket, preferring one that is not closing. Returns false if none is open.
    fn send(&self, frame: &Value) -> bool {
        let mut server = self.lock_server();
        server.sockets.retain(|handle| !handle.commands.is_closed());
        let handle = server.sockets.iter().max_by_key(|handle| (!handle.is_closing, fastrand::u32(..)));
        handle.is_some_and(|handle| handle.commands.send(SocketCommand::Send(crate::json::serialize(frame))).is_ok())
    }

    pub(super) fn deliver(self: &Arc<Self>, mut envelope: Value) {
        if self.lock_server().diverts_events {
            return;
        }
        let id = format!("envelope-{}", fastrand::u64(..));
        (envelope["envelope_id"], envelope["accepts_response_payload"]) = (id.clone().into(), false.into());
        let random_failure = self.state.should_fail_randomly().then(|| fastrand::u8(..10));
        match random_failure {
            Some(0) => self.close_sockets(|| SocketCommand::Close),
            Some(1) => self.disconnect("refresh_requested"),
            Some(2..5) => _ = self.send(&envelope),
            _ => {}
        }
        self.lock_server().unacknowledged.insert(id.clone());
        if !self.send(&envelope) {
            self.lock_server().unacknowledged.remove(&id);
            return;
        }
        let (backend, retries) = (self.clone(), if envelope["type"] == "events_api" { MAX_RETRIES } else { 0 });
        tokio::spawn(async move {
            for attempt in 1..=retries {
                tokio::time::sleep(ACK_TIMEOUT).await;
                if backend.lock_server().unacknowledged.contains(&id) {
                    (envelope["retry_attempt"], envelope["retry_reason"]) = (attempt.into(), "timeout".into());
                    backend.send(&envelope);
                }
            }
        });
    }

    fn close_sockets(&self, make_command: fn() -> SocketCommand) {
        self.lock_server().sockets.drain(..).for_each(|handle| drop(handle.commands.send(make_command())));
    }

    fn disconnect(&self, reason: &str) {
        for handle in self.lock_server().sockets.iter_mut().filter(|handle| !handle.is_closing) {
            let frame = json!({ "type": "disconnect", "reason": reason, "debug_info": { "host": "fake" } });
            let (commands, _) = (handle.commands.clone(), handle.commands.send(SocketCommand::Send(frame.to_string())));
            handle.is_closing = true;
            tokio::spawn(async move {
                tokio::time::sleep(CLOSE_DELAY).await;
                commands.send(SocketCommand::Close).is_ok()
            });
        }
    }
}

impl Slack {
    /// Sends a `disconnect` frame to each open socket, and closes it after `CLOSE_DELAY`.
    pub fn disconnect(&self, reason: &str) {
        self.backend.disconnect(reason);
    }

    pub fn drop_sockets(&self) {
        self.backend.close_sockets(|| SocketCommand::Close);
    }

    pub fn stall_sockets(&self) {
        self.backend.close_sockets(|| SocketCommand::Stall);
    }

    /// Sends `text` as one frame, without validation.
    pub fn send_frame(&self, text: &str) {
        self.lock_server()
            .sockets
            .iter()
            .for_each(|handle| drop(handle.commands.send(SocketCommand::Send(text.into()))));
    }

    /// Excludes the sockets that have received a `disconnect` frame.
    pub fn count_open_sockets(&self) -> usize {
        self.lock_server().sockets.iter().filter(|handle| !handle.is_closing && !handle.commands.is_closed()).count()
    }
}

pub(super) async fn handle_connect(
    State(backend): State<Arc<Backend>>,
    Query(query): Query<HashMap<String, String>>,
    upgrade: WebSocketUpgrade,
) -> Response {
    if !query.get("ticket").is_some_and(|ticket| backend.lock_server().tickets.remove(ticket)) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    match backend.state.take_failure(RequestKind::Receive) {
        InjectedFailure::None | InjectedFailure::Conflict => upgrade.on_upgrade(|socket| serve_socket(backend, socket)),
        InjectedFailure::LostResponse => upgrade.on_upgrade(async |_| {}),
        InjectedFailure::Hang(delay) => upgrade.on_upgrade(async move |_socket| tokio::time::sleep(delay).await),
        InjectedFailure::RateLimit(_) | InjectedFailure::ServerError | InjectedFailure::Forbidden => {
            StatusCode::BAD_GATEWAY.into_response()
        }
    }
}

async fn serve_socket(backend: Arc<Backend>, mut socket: WebSocket) {
    let (commands, mut receiver) = mpsc::unbounded_channel();
    {
        let mut server = backend.lock_server();
        server.sockets.retain(|handle| !handle.commands.is_closed());
        let count = server.sockets.len() + server.other_connection_count + 1;
        let hello = json!({ "type": "hello", "num_connections": count, "connection_info": { "app_id": APP_ID }, "debug_info": { "host": "fake" } });
        let _ = commands.send(SocketCommand::Send(hello.to_string()));
        server.sockets.push(SocketHandle { commands, is_closing: false });
    }
    loop {
        tokio::select! {
            command = receiver.recv() => match command {
                Some(SocketCommand::Send(text)) => drop(socket.send(Message::text(text)).await),
                Some(SocketCommand::Stall) => std::future::pending().await,
                Some(SocketCommand::Close) | None => return,
            },
            frame = socket.recv() => match frame {
                Some(Ok(Message::Text(text))) => match serde_json::from_str::<Value>(&text).unwrap_or_default()["envelope_id"].as_str() {
                    Some(id) => _ = backend.lock_server().unacknowledged.remove(id),
                    None => backend.state.update(|state| state.violations.push(format!("{text} is not an acknowledgement"))),
                },
                Some(Ok(_)) => {}
                Some(Err(_)) | None => return,
            },
        }
    }
}
