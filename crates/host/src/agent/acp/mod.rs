//! Any agent that speaks version 1 of the Agent Client Protocol (ACP).

mod connection;
mod elicitation;
mod opencode;
mod permission;
mod session;
mod state;
pub mod tool_bridge;

use std::sync::Arc;

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    ClientCapabilities, ClientSessionCapabilities, ElicitationCapabilities, ElicitationFormCapabilities, ErrorCode,
    Implementation, InitializeRequest, InitializeResponse, LoadSessionRequest, McpServer, NewSessionRequest,
    NoticeCapabilities, ResumeSessionRequest, SessionId, SystemPrompt,
};
use agent_client_protocol::{Agent as AgentRole, Error};
use anyhow::{Result, anyhow, ensure};
use async_trait::async_trait;
use tokio::sync::oneshot;

use crate::agent::interface::{Agent, AgentSession, ResumeError, SessionOptions, SessionReporter};
use crate::agent::launch::{AgentProcess, AgentProgram};
use crate::agent::prompt::build_instructions;
use connection::{format_error, is_disconnection};
use session::AcpSession;
use state::SessionState;
use tool_bridge::ToolBridge;

pub struct AcpAgent(pub AgentProgram);

#[async_trait]
impl Agent for AcpAgent {
    fn get_name(&self) -> &str {
        &self.0.name
    }

    async fn start_session(&self, options: SessionOptions, reporter: SessionReporter) -> Result<Box<dyn AgentSession>> {
        let mut command = self.0.build_command(&options.project_directory);
        let user_rules = std::env::var(opencode::PERMISSION_VARIABLE).unwrap_or_default();
        command.env(opencode::PERMISSION_VARIABLE, opencode::add_ask_rules(&user_rules));
        let (state, (sender, receiver)) = (Arc::new(SessionState::new(options, reporter.clone())), oneshot::channel());
        let process = self.0.spawn(command, reporter, |stdin, stdout| {
            connection::serve_connection(state.clone(), sender, stdin, stdout)
        })?;
        let Ok(connection) = receiver.await else { return Err(self.0.explain_early_exit(process).await) };
        let agent = match connection.send_request(build_initialize_request()).block_task().await {
            Ok(agent) => agent,
            Err(error) => return Err(self.explain_error(error, process, false).await),
        };
        let (name, version, capabilities) = (&self.0.name, &agent.protocol_version, &agent.agent_capabilities);
        ensure!(*version == ProtocolVersion::V1, "{name} speaks ACP version {version}, but the host needs version 1");
        let is_resuming = state.options.session_id.is_some();
        let can_resume = capabilities.load_session || capabilities.session_capabilities.resume.is_some();
        ensure!(can_resume || !is_resuming, ResumeError("the agent cannot resume sessions".into()));

        let (bridge, mcp_server) = state.options.channel.clone().map(ToolBridge::start).transpose()?.unzip();
        let mut instructions = state.options.channel.as_ref().map(|channel| build_instructions(&channel.server));
        let system_prompt = instructions.take_if(|_| capabilities.session_capabilities.system_prompt.is_some());
        let session_id = match open_session(&connection, &state, &agent, mcp_server, system_prompt).await {
            Ok(session_id) => session_id,
            Err(error) => return Err(self.explain_error(error, process, is_resuming).await),
        };
        state.reporter.info.send_modify(|info| info.session_id = Some(session_id.to_string()));
        let accepts_images = capabilities.prompt_capabilities.image;
        Ok(Box::new(AcpSession {
            connection,
            state,
            session_id,
            instructions,
            accepts_images,
            process,
            _bridge: bridge,
        }))
    }

    fn format_resume_command(&self, session_id: &str) -> Option<String> {
        self.0.format_resume_command(session_id)
    }
}

impl AcpAgent {
    async fn explain_error(&self, error: Error, process: AgentProcess, is_resuming: bool) -> anyhow::Error {
        let (name, message) = (&self.0.name, format_error(&error));
        if is_disconnection(&error) {
            self.0.explain_early_exit(process).await
        } else if error.code == ErrorCode::AuthRequired {
            anyhow!("{name} is not logged in ({message}). {}", self.0.login_advice)
        } else if is_resuming {
            // Agents use no common code for an unknown session.
            ResumeError(message).into()
        } else {
            anyhow!("{name} failed to start: {message}")
        }
    }
}

fn build_initialize_request() -> InitializeRequest {
    // Without `notices`, Codex adds its warnings to the answer.
    let capabilities = ClientCapabilities::new()
        .session(ClientSessionCapabilities::new().notices(NoticeCapabilities::new()))
        .elicitation(ElicitationCapabilities::new().form(ElicitationFormCapabilities::new()));
    let client_info = Implementation::new("sluice-host", env!("CARGO_PKG_VERSION"));
    InitializeRequest::new(ProtocolVersion::V1).client_capabilities(capabilities).client_info(client_info)
}

async fn open_session(
    connection: &ConnectionTo<AgentRole>,
    state: &SessionState,
    agent: &InitializeResponse,
    mcp_server: Option<McpServer>,
    system_prompt: Option<String>,
) -> Result<SessionId, Error> {
    let (directory, servers) = (state.options.project_directory.clone(), Vec::from_iter(mcp_server));
    let system_prompt = system_prompt.map(|text| SystemPrompt::new(vec![text.into()]));
    // OpenCode runs `/compact` without listing it.
    if agent.agent_info.as_ref().is_some_and(|info| info.name == "OpenCode") {
        state.add_commands(vec!["compact".into()]);
    }
    let (session_id, modes, config_options) = match state.options.session_id.clone().map(SessionId::from) {
        None => {
            let request = NewSessionRequest::new(directory).mcp_servers(servers).system_prompt(system_prompt);
            let response = connection.send_request(request).block_task().await?;
            (response.session_id, response.modes, response.config_options)
        }
        Some(id) if agent.agent_capabilities.session_capabilities.resume.is_some() => {
            let request = ResumeSessionRequest::new(id.clone(), directory).mcp_servers(servers);
            let response = connection.send_request(request.system_prompt(system_prompt)).block_task().await?;
            (id, response.modes, response.config_options)
        }
        Some(id) => {
            let request = LoadSessionRequest::new(id.clone(), directory).mcp_servers(servers);
            let response = connection.send_request(request.system_prompt(system_prompt)).block_task().await?;
            state.wait_for_replay().await;
            (id, response.modes, response.config_options)
        }
    };
    modes.into_iter().for_each(|modes| state.set_modes(modes));
    state.set_config_options(config_options.unwrap_or_default());
    Ok(session_id)
}
