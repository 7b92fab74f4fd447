//! One gateway connection: handshake, heartbeats and disconnection.
//!
//! serenity's gateway client is not used: it busy-loops after a close frame without a code, ignores proxies and
//! `resume_gateway_url`, and cannot wait for a commit.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use serenity::constants::Opcode;
use sluice_core::chat::AdapterError;
use sluice_core::chat::http::{Frame, WebSocket};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::api::{API_VERSION, Api};
use crate::event::Event;
use crate::session::{Disconnect, IDENTIFY_INTERVAL, ReconnectState, Session, SessionParameters};

/// Overrides a shorter requested interval, because Discord accepts only 120 frames per minute.
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(300);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Payload<'a> {
    op: Opcode,
    #[serde(borrow, rename = "d")]
    data: Option<&'a RawValue>,
    #[serde(rename = "s")]
    sequence: Option<u64>,
    #[serde(rename = "t")]
    event_name: Option<&'a str>,
}

impl<'a> Payload<'a> {
    fn parse_data<T: Deserialize<'a>>(&self) -> Result<T, AdapterError> {
        parse_json(self.data.map_or("null", RawValue::get))
    }
}

fn parse_json<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, AdapterError> {
    serde_json::from_str(json).map_err(|_| AdapterError::Transient("the gateway sent a malformed frame".into()))
}

struct HeartbeatState {
    interval: Duration,
    next_at: Instant,
    is_acknowledged: bool,
}

pub struct Connection<'a> {
    api: &'a Arc<Api>,
    reconnect_state: &'a ReconnectState,
    socket: WebSocket,
    parameters: SessionParameters,
    /// Its sequence number is that of the last received event.
    session: Option<Session>,
    /// `None` before the Hello payload.
    heartbeat: Option<HeartbeatState>,
    /// `None` after the session's first dispatch event.
    handshake_deadline: Option<Instant>,
}

impl<'a> Connection<'a> {
    pub async fn open(
        api: &'a Arc<Api>,
        reconnect_state: &'a ReconnectState,
        url: &str,
        parameters: SessionParameters,
        session: Option<Session>,
    ) -> Result<Self, AdapterError> {
        let url = format!("{}/?v={API_VERSION}&encoding=json", url.trim_end_matches('/'));
        let socket = WebSocket::connect(&api.http, &url).await?;
        let handshake_deadline = Some(Instant::now() + HANDSHAKE_TIMEOUT);
        Ok(Self { api, reconnect_state, socket, parameters, session, heartbeat: None, handshake_deadline })
    }

    /// Forwards events until the connection ends. Returns the error, and the session if it is resumable. The socket is
    /// dropped without a close frame, which keeps the session valid.
    pub async fn run(mut self, events: mpsc::Sender<(Event, Session)>) -> (AdapterError, Option<Session>) {
        let Err(Disconnect { error, is_resumable }) = self.run_event_loop(&events).await;
        (error, self.session.filter(|_| is_resumable))
    }

    async fn run_event_loop(&mut self, events: &mpsc::Sender<(Event, Session)>) -> Result<Infallible, Disconnect> {
        loop {
            let heartbeat_deadline = self.heartbeat.as_ref().map(|heartbeat| heartbeat.next_at);
            // While `events` is full the socket is not read, so a missing acknowledgement is not an error.
            if let Some(heartbeat) = &mut self.heartbeat {
                heartbeat.is_acknowledged |= events.capacity() == 0;
            }
            tokio::select! {
                biased;
                () = wait_for_deadline(self.handshake_deadline) => {
                    return Err(AdapterError::Transient("the gateway handshake timed out".into()).into());
                }
                () = wait_for_deadline(heartbeat_deadline) => self.handle_heartbeat_tick().await?,
                (permit, frame) = async { (events.reserve().await, self.socket.receive().await) } => match frame? {
                    Frame::Json(json) => {
                        let event = self.handle_payload(&json).await?;
                        if let (Ok(permit), Some(event), Some(session)) = (permit, event, &self.session) {
                            permit.send((event, session.clone()));
                        }
                    }
                    Frame::Close(code) => return Err(self.reconnect_state.handle_close(code, self.parameters.intents)),
                    Frame::Other => {}
                },
            }
        }
    }

    async fn handle_heartbeat_tick(&mut self) -> Result<(), AdapterError> {
        if let Some(heartbeat) = &mut self.heartbeat {
            if !heartbeat.is_acknowledged {
                return Err(AdapterError::Transient("the gateway did not acknowledge a heartbeat".into()));
            }
            (heartbeat.next_at, heartbeat.is_acknowledged) = (Instant::now() + heartbeat.interval, false);
        }
        self.send_heartbeat().await
    }

    async fn send_heartbeat(&mut self) -> Result<(), AdapterError> {
        self.send_payload(Opcode::Heartbeat, json!(self.session.as_ref().map(|session| session.sequence))).await
    }

    async fn handle_payload(&mut self, json: &str) -> Result<Option<Event>, Disconnect> {
        #[derive(Deserialize)]
        struct Hello {
            heartbeat_interval: u64,
        }
        let payload: Payload = parse_json(json)?;
        match payload.op {
            Opcode::Dispatch => return Ok(self.handle_dispatch(&payload)?),
            Opcode::Hello if self.heartbeat.is_none() => {
                let interval = Duration::from_millis(payload.parse_data::<Hello>()?.heartbeat_interval);
                let interval = interval.clamp(MIN_HEARTBEAT_INTERVAL, MAX_HEARTBEAT_INTERVAL);
                let next_at = Instant::now() + interval.mul_f64(fastrand::f64());
                self.heartbeat = Some(HeartbeatState { interval, next_at, is_acknowledged: true });
                self.identify_or_resume().await?;
            }
            Opcode::Heartbeat => self.send_heartbeat().await?,
            Opcode::HeartbeatAck => self.heartbeat.iter_mut().for_each(|heartbeat| heartbeat.is_acknowledged = true),
            Opcode::Reconnect => return Err(AdapterError::Transient("Discord requested a reconnect".into()).into()),
            // The response to an Identify that came too soon after the previous one.
            Opcode::InvalidSession if self.session.is_none() => {
                return Err(AdapterError::RateLimited(IDENTIFY_INTERVAL).into());
            }
            Opcode::InvalidSession => {
                let error = AdapterError::Transient("Discord invalidated the session".into());
                return Err(Disconnect { error, is_resumable: payload.parse_data().unwrap_or(false) });
            }
            _ => {}
        }
        Ok(None)
    }

    async fn identify_or_resume(&mut self) -> Result<(), AdapterError> {
        let token = self.api.token();
        match &self.session {
            Some(Session { id, sequence, .. }) => {
                self.send_payload(Opcode::Resume, json!({ "token": token, "session_id": id, "seq": sequence })).await
            }
            None => {
                let properties = json!({ "os": std::env::consts::OS, "browser": "sluice", "device": "sluice" });
                let data = json!({ "token": token, "intents": self.parameters.intents, "properties": properties });
                self.send_payload(Opcode::Identify, data).await
            }
        }
    }

    fn handle_dispatch(&mut self, payload: &Payload) -> Result<Option<Event>, AdapterError> {
        #[derive(Deserialize)]
        struct Ready {
            session_id: String,
            resume_gateway_url: String,
        }
        let name = payload.event_name.unwrap_or_default();
        if name == "READY" {
            let Ready { session_id: id, resume_gateway_url: resume_url } = payload.parse_data()?;
            self.session = Some(Session { id, resume_url, sequence: 0, parameters: self.parameters.clone() });
        }
        let Some(session) = &mut self.session else { return Ok(None) };
        session.sequence = payload.sequence.unwrap_or(session.sequence);
        self.handshake_deadline = None;
        if name == "READY" || name == "RESUMED" {
            self.reconnect_state.reset_resume_attempts();
            return Ok(Some(Event::Connected));
        }
        Ok(Event::parse(name, payload.data.map_or("null", RawValue::get), self.api))
    }

    async fn send_payload(&mut self, op: Opcode, data: Value) -> Result<(), AdapterError> {
        self.socket.send(&json!({ "op": op, "d": data })).await
    }
}

async fn wait_for_deadline(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
