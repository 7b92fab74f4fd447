//! The host's side of one turn in the `sluice/host` extension.

use serde_json::{Value, json};
use sluice_host::event::Event;
use sluice_host::mcp::McpClient;

use super::session::Session;
use super::wait::run_with_timeout;

pub const HOST_REQUEST_METHOD: &str = "sluice/turn";

pub struct HostTurn {
    pub client: McpClient,
    /// The parameters that all requests of the turn share.
    identity: Value,
}

impl HostTurn {
    /// A turn for `event` that has not started.
    pub fn new(session: &Session, event: &Event) -> Self {
        let (chat_id, event_id, turn_id) = (event.get("chat_id"), event.get("event_id"), fastrand::u64(..).to_string());
        let identity = json!({ "turn_id": turn_id, "session_id": "s1", "chat_id": chat_id, "event_id": event_id });
        Self { client: McpClient::clone(&session.server), identity }
    }

    /// Starts a turn for the next event.
    pub async fn start(session: &mut Session) -> Self {
        let event = session.receive_event().await;
        let turn = Self::new(session, &event);
        turn.report_start().await;
        turn
    }

    pub async fn report_start(&self) {
        self.send_request("event", json!({ "type": "started" })).await;
    }

    pub fn make_params(&self, kind: &str, body: Value) -> Value {
        let mut params = self.identity.clone();
        params[kind] = body;
        params
    }

    pub fn send_event(&self, event: Value) {
        self.client.notify(HOST_REQUEST_METHOD, self.make_params("event", event));
    }

    pub async fn send_request(&self, kind: &str, body: Value) -> Value {
        run_with_timeout(kind, self.client.request(HOST_REQUEST_METHOD, self.make_params(kind, body))).await.unwrap()
    }

    pub async fn end(&self, reason: Value, text: &str) {
        self.send_request("event", json!({ "type": "ended", "reason": reason, "text": text })).await;
    }
}
