//! Selects the role of this process and registers it in its queue.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use sluice_types::text::sanitize_line;
use tokio::sync::watch;

use crate::channel::Channel;
use crate::channel::context::Context;
use crate::channel::host::HostHandle;
use crate::claude_code::launch;
use crate::mcp::Host;
use crate::mcp::message::ClientInfo;
use crate::model::health::{Health, HealthComponent};
use crate::model::ids::{ProcessId, SequenceNumber};
use crate::model::process::{QueueConfig, Role, RoleReason, RoleReasonCode};
use crate::server::options::ServeOptions;
use crate::state::env::Env;
use crate::state::limits::Limits;
use crate::state::{StateDir, get_project_dir};
use crate::store::processes::ProcessRegistration;
use crate::store::{QueueStore, Store};

pub(super) struct Registrar {
    pub channel: Arc<dyn Channel>,
    pub options: ServeOptions,
    pub state: StateDir,
    pub health: Health,
    /// Never cleared: a process whose configuration once conflicted must not become the receiver later.
    conflict: OnceLock<String>,
}

impl Registrar {
    pub fn new(channel: Arc<dyn Channel>, options: ServeOptions, state: StateDir) -> Self {
        Self { channel, options, state, health: Health::default(), conflict: OnceLock::new() }
    }

    pub fn get_channel_name(&self) -> String {
        self.options.channel_name.clone().unwrap_or_else(|| self.channel.get_platform_name().into())
    }

    pub fn load_settings(&self) -> Result<(Env, QueueConfig)> {
        let env = self.channel.load_settings(&self.state)?;
        ServeOptions::from_settings(&env, self.channel.get_platform_name())?;
        let config = self.channel.get_queue_config(&self.get_channel_name(), &self.state, &env)?;
        Ok((env, config))
    }

    /// Returns the context for the channel runtime, and the sequence number of the last event in the backlog.
    pub async fn join_queue(
        &self,
        (env, config): (Env, QueueConfig),
        store: &Store,
        process: ProcessId,
        host: Option<(&Host, &ClientInfo)>,
    ) -> Result<(Context, SequenceNumber)> {
        let client = host.map(|(_, client)| client);
        let limits = Limits::from_env(&env)?;
        let (platform, name) = (self.channel.get_platform_name(), self.get_channel_name());
        let host_name = client.map(|client| launch::identify_host(&client.name, &[platform, &name]));
        let (role, reason) = match &host_name {
            _ if self.conflict.get().is_some() => (Role::Standby, RoleReason::for_config_conflict()),
            None => (Role::Listener, RoleReason::new(RoleReasonCode::Other, "no host is attached")),
            Some(host_name) => launch::detect_role(&env, host_name, platform)?,
        };
        if role == Role::Standby {
            tracing::info!("Standing by: {reason}");
        }
        if reason.code == RoleReasonCode::HostDiscardsEvents {
            let advice =
                "Correct that and restart Claude Code, or use sluice-host. SLUICE_CHANNEL=on overrides this check";
            let problem = format!("events stay queued, because Claude Code would discard them: {reason}. {advice}");
            self.health.report(HealthComponent::Host, problem);
        } else {
            self.health.clear(HealthComponent::Host);
        }
        let (queue, fingerprint) = (config.queue.clone(), config.config_fingerprint.clone());
        let is_unattended = client.is_some_and(|client| client.receipt_window.or(client.turn_window).is_some());
        let host_pid = client.and_then(|client| launch::find_host_pid(&client.name));
        let registration =
            ProcessRegistration { host_name, host_pid, is_unattended, ..self.build_registration(role, reason) };
        let membership = store.processes().join_queue(config, registration).await?;
        if let Some((pid, other_fingerprint)) = &membership.conflicting_process {
            let _ = self.conflict.set(format!(
                "Conflict: process {pid} serves {queue} with `{other_fingerprint}`, and this one has `{fingerprint}`. It \
                 receives no events and will not take over. Give both the same flags, or this one another port"
            ));
        }
        self.health.track(HealthComponent::Options, &self.conflict.get().map_or(Ok(()), Err));
        self.health.republish_problems();
        let extended_host = host.filter(|(_, client)| client.turn_window.is_some());
        let context = Context {
            name,
            state: self.state.clone(),
            env,
            limits,
            health: self.health.clone(),
            store: QueueStore::new(store.clone(), membership.queue_id),
            process,
            role: if membership.conflicting_process.is_some() { Role::Standby } else { role },
            host: extended_host.map(|(host, _)| HostHandle::new(host.clone())).unwrap_or_default(),
            last_sent_sequence: watch::Sender::default(),
            session_idle: watch::Sender::default(),
        };
        Ok((context, membership.backlog_end))
    }

    /// Registers this process without a queue, so that `status` shows its configuration error.
    pub async fn register_standby(&self, store: &Store) {
        let reason = RoleReason::new(RoleReasonCode::InvalidSettings, "the settings are invalid");
        let _ = store.processes().register_standby(self.build_registration(Role::Standby, reason)).await;
        self.health.republish_problems();
    }

    fn build_registration(&self, role: Role, reason: RoleReason) -> ProcessRegistration {
        let project = get_project_dir();
        let directory_name = project.file_name().map_or("root".into(), |name| name.to_string_lossy());
        let name = sanitize_line(self.options.session_name.as_deref().unwrap_or(&directory_name).trim(), 60);
        let project = project.to_string_lossy().into_owned();
        ProcessRegistration { role, name, project, reason, host_name: None, host_pid: None, is_unattended: false }
    }
}
