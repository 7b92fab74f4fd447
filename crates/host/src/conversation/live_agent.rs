//! A conversation's running agent.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use sluice_types::extension::RequestBody;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::context::HostContext;
use super::record::Record;
use super::report::TurnReporter;
use crate::agent::interface::{Agent, AgentEvent, ResumeError, Session, SessionInfo, SessionOptions, Setting};
use crate::servers::Server;
use crate::tools::ChannelTools;
use crate::transcript::print_status;

/// Gemini CLI and OpenCode can need over a minute on a loaded machine.
const START_TIMEOUT: Duration = Duration::from_mins(3);
const SETTING_TIMEOUT: Duration = Duration::from_secs(10);

pub struct LiveAgent {
    pub session: Session,
    pub channel: Arc<ChannelTools>,
    pub start_time: Instant,
    /// The model that the host last selected. The agent may report it under another name.
    pub selected_model: Option<String>,
    /// The tasks that wait for the chat's decisions.
    requests: JoinSet<()>,
    _slot: OwnedSemaphorePermit,
}

pub async fn start_session(agent: &dyn Agent, options: SessionOptions) -> Result<Session> {
    let result = timeout(START_TIMEOUT, Session::start(agent, options)).await;
    result.map_err(|_| anyhow!("{} did not start within {} s", agent.get_name(), START_TIMEOUT.as_secs()))?
}

impl LiveAgent {
    /// Waits for a free slot. Resumes the session of `record` if the agent can, and otherwise starts a new one.
    pub async fn start(
        context: Arc<HostContext>,
        server: Arc<Server>,
        chat_id: Option<String>,
        chat_uuid: Uuid,
        record: Record,
    ) -> Result<Self> {
        let project_directory = context.get_project_directory(record.project.as_deref())?;
        let slot = context.slots.acquire_slot().await;
        let channel = Arc::new(ChannelTools::new(context.servers.clone(), server, chat_id, project_directory.clone()));
        let start = |session_id| {
            let (project_directory, channel) = (project_directory.clone(), Some(channel.clone()));
            start_session(&*context.agent, SessionOptions { project_directory, session_id, chat_uuid, channel })
        };
        let session = match start(record.session.map(|session| session.id)).await {
            Err(error) if error.is::<ResumeError>() => {
                print_status!("Failed to resume a session: {error}");
                start(None).await?
            }
            result => result?,
        };
        Ok(Self {
            session,
            channel,
            start_time: Instant::now(),
            selected_model: None,
            requests: JoinSet::new(),
            _slot: slot,
        })
    }

    pub fn get_info(&self) -> SessionInfo {
        self.session.info.borrow().clone()
    }

    /// Returns the agent's next event, or `None` after any other sign of activity. Cancel safe.
    pub async fn wait_for_activity(&mut self) -> Option<AgentEvent> {
        tokio::select! {
            biased;
            event = self.session.events.recv() => Some(event.map_or_else(|| AgentEvent::Exited("no exit status".into()), |it| *it)),
            Some(_) = self.requests.join_next() => None,
            Ok(()) = self.session.info.changed() => None,
        }
    }

    pub fn start_request(&mut self, reporter: TurnReporter, body: RequestBody, mut responder: oneshot::Sender<Value>) {
        self.requests.spawn(async move {
            tokio::select! {
                response = reporter.request_decision(body) => drop(responder.send(response)),
                () = responder.closed() => {}
            }
        });
    }

    pub fn is_awaiting_decision(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn has_background_work(&self) -> bool {
        self.is_awaiting_decision() || self.session.info.borrow().has_background_tasks
    }

    pub fn cancel_turn(&mut self) {
        self.session.control.cancel_turn();
        self.requests.abort_all();
    }

    pub async fn apply_setting(&mut self, setting: Setting, value: &str) -> Result<()> {
        let result = timeout(SETTING_TIMEOUT, self.session.control.apply_setting(setting, value)).await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("the agent did not respond")));
        result.with_context(|| format!("failed to select the {} {value}", setting.get_name()))?;
        if setting == Setting::Model {
            self.selected_model = Some(value.into());
        }
        Ok(())
    }

    /// The slot is released after the processes have ended.
    pub async fn close(mut self) {
        self.requests.abort_all();
        self.session.control.close().await;
    }
}
