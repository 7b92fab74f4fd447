//! Selects the agent that the command line names, and checks that it can run.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use uuid::Uuid;

use crate::agent::acp::AcpAgent;
use crate::agent::claude::ClaudeAgent;
use crate::agent::exec::ExecAgent;
use crate::agent::interface::{Agent, SessionInfo, SessionOptions};
use crate::agent::launch::AgentProgram;
use crate::cli::{AgentName, Cli};
use crate::conversation::live_agent::start_session;
use crate::conversation::record::{delete_unused_records, derive_chat_uuid};
use crate::modes::select_initial_mode;

const DEFAULT_COMMAND_TIMEOUT: Duration = Duration::from_mins(10);

/// Returns `None` if the console is the agent.
pub fn create_agent(cli: &Cli) -> Option<Box<dyn Agent>> {
    if let Some(command) = cli.exec.clone() {
        return Some(Box::new(ExecAgent { command, timeout: cli.timeout.unwrap_or(DEFAULT_COMMAND_TIMEOUT) }));
    }
    if let Some(command) = &cli.agent_command {
        return Some(Box::new(AcpAgent(AgentProgram {
            name: "the ACP agent".into(),
            executable: "sh".into(),
            arguments: vec!["-c".into(), command.clone()],
            install_advice: "Check that --agent-command starts a program that speaks ACP on stdio".into(),
            login_advice: "Log in with the agent's own command",
            resume_command: None,
        })));
    }
    let name = cli.agent?;
    let (title, command, package, login_advice, resume_command) = match name {
        AgentName::Claude => (
            "Claude Code",
            "claude",
            "@anthropic-ai/claude-code",
            "Run `claude auth login`, or set ANTHROPIC_API_KEY",
            "claude --resume",
        ),
        AgentName::Codex => {
            ("Codex", "codex-acp", "@agentclientprotocol/codex-acp", "Run `codex login`", "codex resume")
        }
        AgentName::Gemini => (
            "Gemini CLI",
            "gemini --acp",
            "@google/gemini-cli",
            "Run `gemini` and sign in, or set GEMINI_API_KEY",
            "gemini --resume",
        ),
        AgentName::Opencode => {
            ("OpenCode", "opencode acp", "opencode-ai", "Run `opencode auth login`", "opencode --session")
        }
    };
    let mut words = command.split(' ').map(String::from);
    let program = AgentProgram {
        name: title.into(),
        executable: words.next()?,
        arguments: words.chain(cli.agent_arguments.iter().cloned()).collect(),
        install_advice: format!("Install or update it with `npm install --global {package}`"),
        login_advice,
        resume_command: Some(resume_command),
    };
    Some(if name == AgentName::Claude { Box::new(ClaudeAgent(program)) } else { Box::new(AcpAgent(program)) })
}

/// Opens a session without calling the model. Returns what the agent offers, and the mode in which sessions start.
pub async fn check_agent(
    agent: &dyn Agent,
    cli: &Cli,
    working_directory: &Path,
) -> Result<(SessionInfo, Option<String>)> {
    let project_directory = working_directory.into();
    let options = SessionOptions { project_directory, session_id: None, chat_uuid: Uuid::nil(), channel: None };
    let session = start_session(agent, options).await?;
    let SessionInfo { model, mode, .. } = session.info.borrow().clone();
    session.control.close().await;
    let offered_modes: Vec<_> = mode.values.iter().map(String::as_str).collect();
    let initial_mode = select_initial_mode(&offered_modes, cli.permission_mode, cli.agent_mode.as_deref())?;
    Ok((SessionInfo { model, mode, ..SessionInfo::default() }, initial_mode))
}

/// Each agent has its own directory, because one cannot resume another's sessions.
pub fn prepare_records_directory(agent: &dyn Agent, cli: &Cli) -> Result<PathBuf> {
    let home = std::env::home_dir().filter(|home| home.is_absolute()).context("HOME must be an absolute path")?;
    let name = match &cli.agent_command {
        Some(command) => format!("acp-{}", derive_chat_uuid("".as_ref(), "", command).simple()),
        None => agent.get_name().to_lowercase().replace(' ', "-"),
    };
    let directory = home.join(".sluice/host").join(name);
    crate::os::create_private_directory(&directory)
        .with_context(|| format!("failed to create {}", directory.display()))?;
    delete_unused_records(&directory);
    Ok(directory)
}
