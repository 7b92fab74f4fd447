//! The gateway: sessions, which retain their events, and the connections that identify or resume.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::ws::{CloseFrame, Message, WebSocket};
use serde_json::{Value, json};

use super::{Backend, GUILD, as_text, get_token, make_bot_user, strip_content};

const DAILY_SESSION_LIMIT: u64 = 1000;
const IDENTIFY_WINDOW: Duration = Duration::from_secs(5);
const MESSAGE_CONTENT: u64 = 1 << 15;
/// The Server Members and Presence intents, which the application lacks.
const OTHER_PRIVILEGED_INTENTS: u64 = 1 << 1 | 1 << 8;

/// An action that a test injects into a connection.
#[derive(Clone, Debug)]
pub enum GatewayCommand {
    Close(Option<u16>),
    /// Drops the socket with no close frame.
    Abort,
    /// Keeps the socket open but sends nothing more.
    Stall,
    Send(Value),
}

#[derive(Default)]
pub struct Gateway {
    /// `None` is Discord's usual interval.
    pub heartbeat_interval: Option<Duration>,
    /// The number of sessions started in the current daily window.
    pub identify_count: u64,
    /// The time until the session limit resets. `None` is 24 hours.
    pub reset_after: Option<Duration>,
    pub resume_count: usize,
    /// The sequence number of each heartbeat.
    pub heartbeats: Vec<Value>,
    /// The close code with which every Identify is rejected.
    pub identify_close_code: Option<u16>,
    /// Whether `resume_gateway_url` responds with HTTP 503.
    pub cannot_resume: bool,
    /// Whether the gateway rejects the Message Content intent although the application flags include it.
    pub rejects_content_intent: bool,
    pub(super) commands: VecDeque<GatewayCommand>,
    sessions: HashMap<String, Session>,
    last_identify: Option<Instant>,
    last_connection_id: u64,
}

struct Session {
    intents: u64,
    /// An event's sequence number is its index plus 1.
    events: Vec<(String, Value)>,
    connection: u64,
}

impl Gateway {
    /// Simulates several minutes without a connection.
    pub fn expire_sessions(&mut self) {
        self.sessions.clear();
        self.reset_identify_limit();
    }

    /// Simulates the end of `IDENTIFY_WINDOW`.
    pub fn reset_identify_limit(&mut self) {
        self.last_identify = None;
    }

    pub(super) fn get_session_start_limit(&self) -> Value {
        let reset_after = self.reset_after.unwrap_or(Duration::from_hours(24)).as_millis() as u64;
        let remaining = DAILY_SESSION_LIMIT.saturating_sub(self.identify_count);
        json!({ "total": DAILY_SESSION_LIMIT, "remaining": remaining, "reset_after": reset_after, "max_concurrency": 1 })
    }

    pub(super) fn dispatch(&mut self, event: &str, data: &Value) {
        let (in_guild, is_message) =
            (data.get("guild_id").is_some(), matches!(event, "MESSAGE_CREATE" | "MESSAGE_UPDATE"));
        let required_intent = match (event, in_guild) {
            ("INTERACTION_CREATE", _) => 0,
            ("MESSAGE_REACTION_ADD", true) => 1 << 10,
            ("MESSAGE_REACTION_ADD", false) => 1 << 13,
            (_, true) if is_message => 1 << 9,
            (_, false) if is_message => 1 << 12,
            _ => 1,
        };
        for session in self.sessions.values_mut().filter(|session| session.intents & required_intent == required_intent)
        {
            let is_content_stripped = is_message && in_guild && session.intents & MESSAGE_CONTENT == 0;
            session
                .events
                .push((event.into(), if is_content_stripped { strip_content(data.clone()) } else { data.clone() }));
        }
    }
}

pub(super) struct Connection {
    backend: Arc<Backend>,
    id: u64,
    host: String,
    /// Whether the client connected to `resume_gateway_url`.
    is_at_resume_url: bool,
    session: Option<String>,
    sequence_number: usize,
    /// The arrival time of each recent client frame.
    frame_times: Vec<Instant>,
}

impl Connection {
    pub fn new(backend: Arc<Backend>, host: String, is_at_resume_url: bool) -> Self {
        let mut server = backend.lock_server();
        server.gateway.last_connection_id += 1;
        let id = server.gateway.last_connection_id;
        drop(server);
        Self { backend, id, host, is_at_resume_url, session: None, sequence_number: 0, frame_times: Vec::new() }
    }

    pub async fn serve(mut self, mut socket: WebSocket) {
        let mut changes = self.backend.changes.subscribe();
        let interval = self.backend.lock_server().gateway.heartbeat_interval.unwrap_or(Duration::from_millis(41_250));
        let mut pending = vec![make_frame(10, json!({ "heartbeat_interval": interval.as_millis() as u64 }))];
        loop {
            changes.mark_unchanged();
            pending.extend(self.take_commands());
            for command in pending.drain(..) {
                match command {
                    GatewayCommand::Send(frame)
                        if socket.send(Message::text(crate::json::serialize(&frame))).await.is_ok() => {}
                    GatewayCommand::Send(_) | GatewayCommand::Abort => return,
                    GatewayCommand::Close(code) => {
                        let frame = code.map(|code| CloseFrame { code, reason: "".into() });
                        let _ = socket.send(Message::Close(frame)).await;
                        return discard_frames(socket).await;
                    }
                    GatewayCommand::Stall => return discard_frames(socket).await,
                }
            }
            tokio::select! {
                _ = changes.changed() => {}
                received = socket.recv() => match received {
                    Some(Ok(Message::Text(text))) => pending.extend(self.handle_frame(&text)),
                    Some(Ok(Message::Close(Some(CloseFrame { code: 1000 | 1001, .. })))) => return self.end_session(),
                    Some(Ok(_)) => {}
                    Some(Err(_)) | None => return,
                },
            }
        }
    }

    fn end_session(&self) {
        self.backend.lock_server().gateway.sessions.retain(|id, _| Some(id) != self.session.as_ref());
    }

    fn take_commands(&mut self) -> Vec<GatewayCommand> {
        let Some(id) = &self.session else { return Vec::new() };
        let gateway = &mut self.backend.lock_server().gateway;
        let events = match gateway.sessions.get(id) {
            Some(session) if session.connection == self.id => &session.events[self.sequence_number..],
            Some(_) => return vec![GatewayCommand::Abort],
            None => return vec![make_frame(9, false.into())],
        };
        let mut pending = Vec::new();
        for (name, data) in events {
            self.sequence_number += 1;
            pending.push(GatewayCommand::Send(json!({ "op": 0, "t": name, "s": self.sequence_number, "d": data })));
        }
        if !pending.is_empty() && self.backend.state.should_fail_randomly() {
            pending.truncate(self.sequence_number % pending.len());
            let disconnects = [
                GatewayCommand::Abort,
                GatewayCommand::Close(None),
                GatewayCommand::Close(Some(4000)),
                make_frame(7, Value::Null),
                make_frame(9, false.into()),
            ];
            pending.push(disconnects[self.sequence_number % disconnects.len()].clone());
            pending.push(GatewayCommand::Stall);
            if self.sequence_number % disconnects.len() == disconnects.len() - 1 {
                gateway.expire_sessions();
            }
        }
        pending.extend(gateway.commands.drain(..));
        pending
    }

    fn handle_frame(&mut self, text: &str) -> Option<GatewayCommand> {
        self.frame_times.retain(|time| time.elapsed() < Duration::from_secs(60));
        self.frame_times.push(Instant::now());
        let reject = |backend: &Backend, code, rule: &str| {
            backend.record_violation(rule);
            Some(GatewayCommand::Close(Some(code)))
        };
        let payload: Value = serde_json::from_str(text).unwrap_or_default();
        match (payload["op"].as_u64(), &payload["d"]) {
            _ if text.len() > 4096 || payload.get("d").is_none() => {
                reject(&self.backend, 4002, "a frame can't be decoded")
            }
            _ if self.frame_times.len() > 120 => reject(&self.backend, 4008, "over 120 frames in a minute"),
            (Some(1), sequence) => {
                self.backend.lock_server().gateway.heartbeats.push(sequence.clone());
                Some(make_frame(11, Value::Null))
            }
            (Some(2 | 6), _) if self.session.is_some() => {
                reject(&self.backend, 4005, "a second Identify or Resume on one connection")
            }
            (Some(2 | 6), data) if data["token"] != get_token() => Some(GatewayCommand::Close(Some(4004))),
            (Some(2), data) => self.identify(data),
            (Some(6), data) => self.resume(data),
            _ => reject(&self.backend, 4001, "an unknown opcode"),
        }
    }

    fn identify(&mut self, data: &Value) -> Option<GatewayCommand> {
        let (id, intents) = (self.backend.generate_id(), data["intents"].as_u64());
        if self.is_at_resume_url || ["os", "browser", "device"].iter().any(|key| !data["properties"][key].is_string()) {
            self.backend.record_violation("an identify at resume_gateway_url, or without its properties");
        }
        let mut server = self.backend.lock_server();
        let is_content_denied = server.is_content_intent_disabled || server.gateway.rejects_content_intent;
        let gateway = &mut server.gateway;
        gateway.identify_count += 1;
        if gateway.identify_count >= DAILY_SESSION_LIMIT {
            self.backend.record_violation("the daily session limit was reached, which resets the token");
        }
        let intents = match (gateway.identify_close_code, intents) {
            (Some(code), _) => return Some(GatewayCommand::Close(Some(code))),
            (_, None) => return Some(GatewayCommand::Close(Some(4013))),
            (_, Some(intents))
                if intents & OTHER_PRIVILEGED_INTENTS != 0 || (is_content_denied && intents & MESSAGE_CONTENT != 0) =>
            {
                return Some(GatewayCommand::Close(Some(4014)));
            }
            (_, Some(intents)) => intents,
        };
        if gateway.last_identify.is_some_and(|last| last.elapsed() < IDENTIFY_WINDOW) {
            return Some(make_frame(9, false.into()));
        }
        gateway.last_identify = Some(Instant::now());
        let ready = json!({
            "v": 10, "user": make_bot_user(), "guilds": [{ "id": GUILD, "unavailable": true }], "session_id": id,
            "resume_gateway_url": format!("ws://{}/resume", self.host), "application": { "id": make_bot_user()["id"], "flags": 0 },
        });
        let events = vec![("READY".into(), ready), ("GUILD_CREATE".into(), json!({ "id": GUILD, "name": "Server" }))];
        gateway.sessions.insert(id.clone(), Session { intents, events, connection: self.id });
        self.session = Some(id);
        None
    }

    fn resume(&mut self, data: &Value) -> Option<GatewayCommand> {
        if !self.is_at_resume_url {
            self.backend.record_violation("a resume that is not at resume_gateway_url");
        }
        let (gateway, id) = (&mut self.backend.lock_server().gateway, as_text(&data["session_id"]));
        let Some(session) = gateway.sessions.get_mut(id) else { return Some(make_frame(9, false.into())) };
        let Some(sequence) = data["seq"].as_u64().filter(|&seq| (1..=session.events.len() as u64).contains(&seq))
        else {
            self.backend.record_violation("a resume from a sequence number that was never sent");
            return Some(GatewayCommand::Close(Some(4007)));
        };
        // An earlier `RESUMED` keeps its sequence number but must not be replayed.
        session
            .events
            .iter_mut()
            .filter(|(name, _)| name == "RESUMED")
            .for_each(|(name, _)| *name = "TYPING_START".into());
        session.events.push(("RESUMED".into(), json!({})));
        (session.connection, self.session, self.sequence_number) = (self.id, Some(id.into()), sequence as usize);
        gateway.resume_count += 1;
        None
    }
}

fn make_frame(op: u8, data: Value) -> GatewayCommand {
    GatewayCommand::Send(json!({ "op": op, "d": data, "s": null, "t": null }))
}

async fn discard_frames(mut socket: WebSocket) {
    while let Some(Ok(_)) = socket.recv().await {}
}
