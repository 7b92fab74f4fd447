//! The state of one conversation's task.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;
use sluice_types::event::Event;
use sluice_types::extension::CommandRequest;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::Instant;
use uuid::Uuid;

use super::context::HostContext;
use super::live_agent::LiveAgent;
use super::record::{Record, derive_chat_uuid, load_record, save_record};
use super::report::TurnReporter;
use crate::servers::Server;

pub struct Work {
    /// The process that sent the work.
    pub server: Arc<Server>,
    pub kind: WorkKind,
}

pub enum WorkKind {
    /// The sender is used once the event needs no further turn.
    Event(Event, oneshot::Sender<()>),
    /// With the ID of the server's request.
    Command(CommandRequest, Value),
}

pub enum TurnInput {
    Event(Event),
    /// With the user's instructions for the summary.
    Compact(String),
    Continue,
}

pub struct TurnStatus {
    pub start_time: Instant,
    pub is_stop_requested: bool,
}

pub struct Conversation {
    pub(super) context: Arc<HostContext>,
    pub(super) server: Arc<Server>,
    pub(super) chat_id: Option<String>,
    /// The work is boxed, because a channel allocates space for 32 items at a time.
    pub(super) mailbox: UnboundedReceiver<Box<Work>>,
    /// Events that arrived during a turn that a command started.
    pub(super) deferred_work: VecDeque<Work>,
    /// A turn that a command has requested.
    pub(super) requested_turn: Option<TurnInput>,
    pub(super) turn: Option<TurnStatus>,
    pub(super) agent: Option<LiveAgent>,
    /// `None` until it is loaded.
    record: Option<Record>,
}

impl Conversation {
    pub fn new(
        context: Arc<HostContext>,
        server: Arc<Server>,
        chat_id: Option<String>,
        mailbox: UnboundedReceiver<Box<Work>>,
    ) -> Self {
        let (deferred_work, requested_turn, turn, agent, record) = Default::default();
        Self { context, server, chat_id, mailbox, deferred_work, requested_turn, turn, agent, record }
    }

    /// Messages without a chat may come from different senders, so each gets a new UUID and a new session.
    pub(super) fn get_chat_uuid(&self) -> Uuid {
        let derive_uuid = |chat_id| derive_chat_uuid(&self.context.working_directory, &self.server.name, chat_id);
        self.chat_id.as_deref().map_or_else(Uuid::new_v4, derive_uuid)
    }

    /// Returns `None` if the conversation has no history.
    pub(super) fn get_record_path(&self) -> Option<PathBuf> {
        let directory = self.context.records_directory.as_ref().filter(|_| self.chat_id.is_some())?;
        Some(directory.join(format!("{}.json", self.get_chat_uuid())))
    }

    pub(super) async fn get_record(&mut self) -> Result<Record> {
        if self.record.is_none()
            && let Some(path) = self.get_record_path()
        {
            self.record = Some(load_record(path).await?);
        }
        Ok(self.record.clone().unwrap_or_default())
    }

    pub(super) async fn set_record(&mut self, record: Record) -> Result<()> {
        if self.record.as_ref() != Some(&record)
            && let Some(path) = self.get_record_path()
        {
            save_record(path, &record).await?;
            self.record = Some(record);
        }
        Ok(())
    }

    pub(super) fn create_reporter(&self, event_id: Option<&str>) -> TurnReporter {
        let session_id = self.agent.as_ref().and_then(|agent| agent.session.info.borrow().session_id.clone());
        TurnReporter {
            context: self.context.clone(),
            server: self.server.clone(),
            turn_id: Uuid::new_v4().to_string(),
            session_id: format!("{}:{}", self.context.run_id, session_id.unwrap_or_default()),
            chat_id: self.chat_id.clone(),
            event_id: event_id.map(String::from),
        }
    }

    pub(super) async fn close_agent(&mut self) {
        if let Some(agent) = self.agent.take() {
            agent.close().await;
        }
    }
}
