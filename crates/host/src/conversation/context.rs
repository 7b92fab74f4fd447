//! What all conversations share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::agent::interface::{Agent, SessionInfo};
use crate::servers::Servers;

pub struct HostContext {
    pub servers: Arc<Servers>,
    pub agent: Box<dyn Agent>,
    /// What the agent offered when the host checked it, for conversations that have no live agent.
    pub agent_defaults: SessionInfo,
    pub initial_mode: Option<String>,
    pub working_directory: PathBuf,
    pub projects: BTreeMap<String, PathBuf>,
    /// `None` if the agent has no history.
    pub records_directory: Option<PathBuf>,
    pub slots: AgentSlots,
    pub idle_timeout: Duration,
    /// How long an agent with history may be silent during a turn.
    pub silence_timeout: Duration,
    pub approval_timeout: Duration,
    /// Differs for each run of the host, so that no permission grant outlives the run.
    pub run_id: Uuid,
    pub shutdown: CancellationToken,
}

impl HostContext {
    pub fn get_project_directory(&self, project: Option<&str>) -> Result<PathBuf> {
        let Some(name) = project else { return Ok(self.working_directory.clone()) };
        let directory = self.projects.get(name).cloned();
        directory
            .with_context(|| format!("the project {name} is no longer in the settings. Select another with /project"))
    }
}

/// Limits the number of live agents. When none is free, the agent that has been idle longest is asked to end.
pub struct AgentSlots {
    free_slots: Arc<Semaphore>,
    eviction_requests: Semaphore,
}

impl AgentSlots {
    pub fn new(max_agents: usize) -> Self {
        Self { free_slots: Arc::new(Semaphore::new(max_agents)), eviction_requests: Semaphore::new(0) }
    }

    /// If a slot becomes free for another reason, one idle agent is ended needlessly, and is resumed on demand.
    pub async fn acquire_slot(&self) -> OwnedSemaphorePermit {
        if self.free_slots.available_permits() == 0 {
            self.eviction_requests.add_permits(1);
        }
        self.free_slots.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Returns when the caller must end its agent.
    pub async fn wait_for_eviction(&self) {
        self.eviction_requests.acquire().await.expect("the semaphore is never closed").forget();
    }
}
