//! The receiving end of the channel protocol. It works with any channel server, and knows only the names of Sluice's.
//!
//! A message passes through `mcp`, `supervisor`, `limits`, `policy`, `queue` and `dispatcher` to its `conversation`,
//! which runs an `agent` and reports the turn to the server.

mod agent;
mod bypass;
mod cli;
mod conversation;
mod dispatcher;
pub mod event;
mod limits;
mod lines;
pub mod mcp;
mod modes;
mod os;
mod policy;
mod process;
mod queue;
mod redact;
mod registry;
mod servers;
mod settings;
mod startup;
mod supervisor;
mod tools;
mod transcript;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use tokio::task::JoinSet;

use agent::console::ConsoleAgent;
use cli::Cli;
use conversation::context::{AgentSlots, HostContext};
use dispatcher::Dispatcher;
use policy::{Policy, PolicyError};
use servers::Servers;
use settings::Settings;
use supervisor::Supervisor;
use transcript::print_status;

const DEFAULT_MAX_AGENTS: u16 = 8;
const DEFAULT_SILENCE_TIMEOUT: Duration = Duration::from_mins(30);
/// How long conversations have to end their agents and report their turns, before the servers are stopped.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(8);

/// The command-line definition, for shell completions and the manual page.
pub fn build_cli() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.context("failed to start the async runtime").and_then(|runtime| {
        let result = runtime.block_on(async {
            match cli {
                Cli { tool_bridge: true, .. } => agent::acp::tool_bridge::run_bridge().await,
                Cli { check: true, .. } => run_check(&cli).await,
                _ => run_host(&cli).await,
            }
        });
        // A blocking read of stdin cannot be cancelled, so the runtime must not wait for it.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            transcript::print_to_stderr(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

async fn run_check(cli: &Cli) -> Result<()> {
    if let Some(option) = bypass::find_bypass_option(cli.permission_mode, Some(&cli.format_agent_options())) {
        bail!(PolicyError::PromptsBypassed(option));
    }
    let agent = startup::create_agent(cli).context("--check needs an agent")?;
    let (_, mode) = startup::check_agent(&*agent, cli, &get_working_directory()?).await?;
    print_status!("Started {}{}", agent.get_name(), mode.map(|mode| format!(" (mode: {mode})")).unwrap_or_default());
    Ok(())
}

fn get_working_directory() -> Result<std::path::PathBuf> {
    std::env::current_dir().context("failed to get the working directory")
}

async fn run_host(cli: &Cli) -> Result<()> {
    let mut signal = std::pin::pin!(os::listen_for_shutdown_signal().context("failed to install signal handlers")?);
    let working_directory = get_working_directory()?;
    let settings = Settings::load(&working_directory, cli.mcp_config.as_deref(), cli.managed_settings.as_deref())?;
    let bypass_option = bypass::find_bypass_option(cli.permission_mode, Some(&cli.format_agent_options()));
    let (policy, projects) = (Policy::new(&cli.channels, &settings, bypass_option), settings.user.projects.clone());
    let commands = registry::resolve_servers(policy.channels(), settings.into_servers())?;

    let agent = startup::create_agent(cli);
    let console = agent.is_none().then(ConsoleAgent::default);
    let agent = agent.unwrap_or_else(|| Box::new(console.clone().unwrap_or_default()));
    let (agent_defaults, initial_mode) = match agent.has_history() && bypass_option.is_none() {
        true => tokio::select! {
            result = startup::check_agent(&*agent, cli, &working_directory) => result?,
            () = &mut signal => return Ok(()),
        },
        false => Default::default(),
    };
    let max_agents = cli.max_agents.unwrap_or(if agent.has_history() { DEFAULT_MAX_AGENTS } else { 1 }).into();
    let context = HostContext {
        servers: Arc::new(Servers::new(policy, commands.keys().cloned())),
        records_directory: agent.has_history().then(|| startup::prepare_records_directory(&*agent, cli)).transpose()?,
        agent,
        agent_defaults,
        initial_mode,
        working_directory,
        projects,
        slots: AgentSlots::new(max_agents),
        idle_timeout: cli.idle_timeout,
        silence_timeout: cli.timeout.unwrap_or(DEFAULT_SILENCE_TIMEOUT),
        approval_timeout: cli.approval_timeout,
        run_id: uuid::Uuid::new_v4(),
        shutdown: Default::default(),
    };
    let dispatcher = Arc::new(Dispatcher::new(context, max_agents));

    let mut supervisors = Vec::new();
    for (name, command) in commands {
        let supervisor = Supervisor::new(name.clone(), command, dispatcher.clone());
        match supervisor.start_server() {
            Ok(server) => supervisors.push(supervisor.supervise_server(server)),
            Err(error) if dispatcher.servers.policy.channels().contains(&name) => {
                return Err(error.context(format!("'{name}'")));
            }
            Err(error) => print_status!("Skipped '{name}': {error:#}"),
        }
    }
    let supervisors = JoinSet::from_iter(supervisors);

    match console {
        Some(console) => tokio::select! {
            () = console.read_input(&dispatcher.servers) => {}
            () = signal => {}
        },
        None => signal.await,
    }
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, dispatcher.stop_conversations()).await;
    dispatcher.stop_servers();
    supervisors.join_all().await;
    Ok(())
}

/// A fixed seed makes property tests run the same cases every time.
#[cfg(test)]
fn create_proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[cfg(test)]
#[path = "../../../tests/support/arbitrary_json.rs"]
mod arbitrary_json;
