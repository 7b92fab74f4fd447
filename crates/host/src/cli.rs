//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Parser, ValueEnum};

const EXAMPLES: &str = "\
Examples:
  sluice-host --channels telegram,webhook --agent claude
  sluice-host --channels slack --agent-command 'opencode acp'
  sluice-host --channels webhook --exec 'claude -p'
  sluice-host --channels deploys --mcp-config servers.json";

/// Runs channel servers, and delivers their messages to an agent, to a command or to the console
#[derive(Parser)]
#[command(name = "sluice-host", version, after_help = EXAMPLES, max_term_width = 110)]
#[command(group = ArgGroup::new("any_agent").args(["agent", "agent_command", "exec"]))]
#[command(group = ArgGroup::new("session_agent").args(["agent", "agent_command"]))]
pub struct Cli {
    /// Servers that may deliver messages, comma-separated or repeated: webhook, telegram, discord, slack, web, or a name in `mcpServers`
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = parse_non_blank)]
    pub channels: Vec<String>,
    /// A JSON file whose `mcpServers` defines servers, or sets the flags of the built-in servers
    #[arg(long, value_name = "FILE")]
    pub mcp_config: Option<PathBuf>,
    /// The agent, which gets a session for each chat [default: the console]
    #[arg(long, value_name = "NAME")]
    pub agent: Option<AgentName>,
    /// A shell command that starts any agent that speaks the Agent Client Protocol
    #[arg(long, value_name = "COMMAND", value_parser = parse_non_blank)]
    pub agent_command: Option<String>,
    /// A shell command that runs for each message: it reads the message on stdin and prints the reply
    #[arg(long, value_name = "COMMAND", value_parser = parse_non_blank)]
    pub exec: Option<String>,
    /// Check that the agent is installed and logged in, and exit
    #[arg(long, requires = "session_agent")]
    pub check: bool,
    /// The maximum number of live agents, and so of concurrent turns [default: 8, or 1 with --exec]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=256), requires = "any_agent")]
    pub max_agents: Option<u16>,
    /// An agent that is idle for this long is ended. The next message resumes its session
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = parse_positive_duration)]
    pub idle_timeout: Duration,
    /// How long an agent may be silent during a turn [default: 30m], or how long --exec may run [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_positive_duration, requires = "any_agent")]
    pub timeout: Option<Duration>,
    /// How long a permission request waits for the verdict of a server that is not one of Sluice's
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_positive_duration)]
    pub approval_timeout: Duration,
    /// The agent's own ID of a mode that asks for permission, if the host knows none of its modes
    #[arg(long, value_name = "ID", requires = "session_agent", conflicts_with = "permission_mode")]
    pub agent_mode: Option<String>,
    /// The mode that the agent runs in. Under bypassPermissions, no message starts a turn
    #[arg(long, value_name = "MODE", default_value = "default")]
    pub permission_mode: PermissionMode,
    /// Additional managed settings, which can only restrict the system's managed settings further
    #[arg(long, value_name = "FILE")]
    pub managed_settings: Option<PathBuf>,
    /// Run as the MCP server through which an ACP agent reaches the host
    #[arg(long, hide = true, exclusive = true)]
    pub tool_bridge: bool,
    /// Arguments for the program of --agent
    #[arg(last = true, value_name = "ARGUMENTS", requires = "agent")]
    pub agent_arguments: Vec<String>,
}

impl Cli {
    /// Everything on the command line that the agent's program gets.
    pub fn format_agent_options(&self) -> String {
        let mode = self.agent_mode.as_ref().map(|mode| format!("--agent-mode {mode}"));
        let options = [&self.exec, &self.agent_command, &mode].into_iter().flatten().chain(&self.agent_arguments);
        options.map(String::as_str).collect::<Vec<_>>().join(" ")
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum AgentName {
    Claude,
    Codex,
    Gemini,
    Opencode,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "camelCase")]
pub enum PermissionMode {
    #[value(alias = "manual")]
    Default,
    AcceptEdits,
    Plan,
    Auto,
    DontAsk,
    BypassPermissions,
}

fn parse_non_blank(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty()).ok_or("the value must not be blank")
}

fn parse_positive_duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text)
        .ok()
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a positive duration such as 90s or 10m")
}
