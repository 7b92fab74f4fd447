//! What the host needs from an agent, and what an agent reports.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sluice_types::extension::{EndReason, RequestBody, TurnEvent};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use crate::agent::prompt::Prompt;
use crate::tools::ChannelTools;

#[async_trait]
pub trait Agent: Send + Sync {
    fn get_name(&self) -> &str;

    /// Whether a session keeps its history between turns and can be resumed. Any other session serves one turn.
    fn has_history(&self) -> bool {
        true
    }

    /// Returns once the session can take a prompt. Dropping the future ends any process that it started.
    async fn start_session(&self, options: SessionOptions, reporter: SessionReporter) -> Result<Box<dyn AgentSession>>;

    /// Returns the shell command that continues the session in a terminal.
    fn format_resume_command(&self, _session_id: &str) -> Option<String> {
        None
    }
}

#[async_trait]
pub trait AgentSession: Send + Sync {
    /// Starts a turn, which ends with [`TurnEvent::Ended`] or [`AgentEvent::Exited`]. No other turn may be running.
    fn send_prompt(&mut self, prompt: Prompt);

    fn cancel_turn(&mut self);

    async fn apply_setting(&self, setting: Setting, _value: &str) -> Result<()> {
        bail!("the agent has no {}", setting.get_name())
    }

    /// Updates [`SessionInfo::context_usage`], if the agent reports it only on request.
    async fn refresh_context_usage(&self) {}

    /// Ends the agent's processes.
    async fn close(self: Box<Self>) {}
}

pub struct SessionOptions {
    pub project_directory: PathBuf,
    /// The session to resume.
    pub session_id: Option<String>,
    /// Constant for one chat of one server.
    pub chat_uuid: Uuid,
    /// `None` for the session that only checks the agent.
    pub channel: Option<Arc<ChannelTools>>,
}

/// The agent runs, but cannot resume [`SessionOptions::session_id`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ResumeError(pub String);

pub enum AgentEvent {
    Turn(TurnEvent),
    /// An approval, questions or a plan. The agent withdraws it by dropping the receiver.
    Request(RequestBody, oneshot::Sender<Value>),
    /// Text that answers no prompt, as when a background task ends.
    Message(String),
    /// The agent's process has ended, with this exit status.
    Exited(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Model,
    Mode,
}

impl Setting {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Mode => "mode",
        }
    }
}

#[derive(Clone, Default)]
pub struct SettingState {
    pub current: Option<String>,
    pub values: Vec<String>,
}

#[derive(Clone, Default)]
pub struct SessionInfo {
    pub session_id: Option<String>,
    pub model: SettingState,
    pub mode: SettingState,
    /// The agent's slash commands and skills. `None` until it has listed them.
    pub commands: Option<Vec<String>>,
    /// The used and the available number of tokens.
    pub context_usage: Option<(u64, u64)>,
    pub has_background_tasks: bool,
}

impl SessionInfo {
    pub fn get_setting(&self, setting: Setting) -> &SettingState {
        match setting {
            Setting::Model => &self.model,
            Setting::Mode => &self.mode,
        }
    }

    pub fn get_setting_mut(&mut self, setting: Setting) -> &mut SettingState {
        match setting {
            Setting::Model => &mut self.model,
            Setting::Mode => &mut self.mode,
        }
    }
}

/// A driver's end of a session's channels.
#[derive(Clone)]
pub struct SessionReporter {
    /// The events are boxed, because a channel allocates space for 32 at a time.
    pub(super) events: UnboundedSender<Box<AgentEvent>>,
    pub info: watch::Sender<SessionInfo>,
}

impl SessionReporter {
    pub fn send_event(&self, event: AgentEvent) {
        let _ = self.events.send(Box::new(event));
    }

    pub fn send_turn_event(&self, event: TurnEvent) {
        self.send_event(AgentEvent::Turn(event));
    }

    pub fn end_turn(&self, reason: EndReason, text: String) {
        self.send_turn_event(TurnEvent::Ended { reason, text });
    }

    /// Asks the chat. The future returns `None` if the turn ends first or the response is invalid.
    pub fn send_request<T: DeserializeOwned>(&self, body: RequestBody) -> impl Future<Output = Option<T>> + use<T> {
        let (sender, receiver) = oneshot::channel();
        self.send_event(AgentEvent::Request(body, sender));
        async { serde_json::from_value(receiver.await.ok()?).ok() }
    }
}

/// A started session, with the host's end of its channels.
pub struct Session {
    pub control: Box<dyn AgentSession>,
    pub events: UnboundedReceiver<Box<AgentEvent>>,
    pub info: watch::Receiver<SessionInfo>,
}

impl Session {
    pub async fn start(agent: &dyn Agent, options: SessionOptions) -> Result<Self> {
        let ((event_sender, events), (info_sender, info)) =
            (mpsc::unbounded_channel(), watch::channel(SessionInfo::default()));
        let control = agent.start_session(options, SessionReporter { events: event_sender, info: info_sender }).await?;
        Ok(Self { control, events, info })
    }
}
