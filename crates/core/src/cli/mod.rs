//! The command line that every binary shares.

pub mod channel_setup;
mod doctor;
mod events;
mod log;
mod setup;
mod slash_command;
mod status;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::cli::channel_setup::{ChannelSetup, format_binary_name};
use crate::server::options::ServeOptions;
use crate::server::run_server;
use crate::state::StateDir;
use crate::sys::os;
use crate::terminal::prompt::Interrupted;
use crate::terminal::style::ERROR;

#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, max_term_width = 110)]
struct Cli<F: Args, S: Args, P: Subcommand> {
    #[command(subcommand)]
    command: Option<Command<F, S, P>>,
    #[command(flatten)]
    serve: ServeArgs<F>,
}

#[derive(Args)]
struct ServeArgs<F: Args> {
    #[command(flatten)]
    platform: F,
    #[command(flatten)]
    options: ServeOptions,
}

// Deferred, so that starting a server does not build the arguments of the other commands.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command<F: Args, S: Args, P: Subcommand> {
    /// Configure the channel for the plugin or for sluice-host. Safe to run again
    Setup(setup::SetupOptions<S>),
    /// Diagnose why events do not arrive, and suggest fixes
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run as an MCP server on stdio (the default)
    Serve(ServeArgs<F>),
    /// Receive and queue events with no session, as under systemd or launchd
    Listen(ServeArgs<F>),
    #[command(flatten)]
    Platform(P),
    /// Show the receiver, the attached sessions, and the events and messages that are waiting
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show recent events, rejections, outbound messages and audit records
    Log(log::LogOptions),
    /// Show one event in full, with its history and replies
    Show {
        /// The event ID that `log` shows
        id: i64,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Queue an event from the log again
    Replay {
        /// The event ID that `log` shows
        id: i64,
    },
    /// Remove waiting events from the queue. They stay in the log
    Discard(events::DiscardOptions),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// Handle the plugin's slash commands
    #[command(hide = true)]
    Hook,
}

type CliOf<C> = Cli<<C as ChannelSetup>::Flags, <C as ChannelSetup>::SetupFlags, <C as ChannelSetup>::Command>;

const EXIT_CODES: &str =
    "Exit codes: 0 success; 1 failure, or `doctor` found an error; 2 invalid arguments; 130 interrupted";

fn build_command<C: ChannelSetup>() -> clap::Command {
    CliOf::<C>::command()
        .name(format_binary_name(C::NAME))
        .bin_name(format_binary_name(C::NAME))
        .about(C::ABOUT)
        .long_about(None)
        .after_help(format!("{}\n\n{EXIT_CODES}", C::EXAMPLES))
        .mut_subcommand("setup", |setup| setup.after_help(C::format_setup_examples()))
}

/// A binary's `main`.
pub fn run<C: ChannelSetup>() -> ! {
    let cli = CliOf::<C>::from_arg_matches(&build_command::<C>().get_matches()).unwrap_or_else(|error| error.exit());
    let validation = match &cli.command {
        Some(Command::Serve(args) | Command::Listen(args)) => C::validate_flags(&args.platform),
        Some(Command::Setup(options)) => options.require_terminal(),
        _ => C::validate_flags(&cli.serve.platform),
    };
    if let Err(message) = validation {
        build_command::<C>().error(clap::error::ErrorKind::ArgumentConflict, message).exit();
    }
    // `setup` runs a receiver temporarily, and prints its problems itself.
    start_logging(if matches!(cli.command, Some(Command::Setup(_))) { LevelFilter::OFF } else { LevelFilter::INFO });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    // The process exits without dropping the runtime, which would wait for its blocking tasks.
    match runtime
        .as_ref()
        .map_err(|error| anyhow::anyhow!("failed to start the async runtime: {error}"))
        .and_then(|runtime| runtime.block_on(execute_command::<C>(cli)))
    {
        Ok(()) => std::process::exit(0),
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            std::process::exit(0)
        }
        Err(error) => {
            let _ = writeln!(anstream::stderr(), "{ERROR}error:{ERROR:#} {error:#}");
            std::process::exit(if error.is::<Interrupted>() { 130 } else { 1 })
        }
    }
}

async fn execute_command<C: ChannelSetup>(cli: CliOf<C>) -> Result<()> {
    let state = StateDir::locate(C::NAME);
    match cli.command.unwrap_or(Command::Serve(cli.serve)) {
        Command::Setup(options) => setup::run_setup::<C>(options, &state?).await,
        Command::Doctor { json } => doctor::run_doctor::<C>(&state?, json).await,
        Command::Serve(args) => {
            let with_host = os::can_stdin_be_host();
            if !with_host {
                tracing::info!(
                    "No host is attached to stdin, so this acts as `listen`: events are queued for the next session"
                );
            }
            run_server(C::create_channel(args.platform), args.options, state?, with_host).await
        }
        Command::Listen(args) => run_server(C::create_channel(args.platform), args.options, state?, false).await,
        Command::Platform(command) => C::run_command(command, state?).await,
        Command::Status { json } => {
            let state = state?;
            status::print_status(&status::Status::load(&state, C::list_config_errors(&state)).await, C::NAME, json)
        }
        Command::Log(options) => log::print_log(&state?, options).await,
        Command::Show { id, json } => events::show_event(&state?, id, json).await,
        Command::Replay { id } => events::replay_event(&state?, id).await,
        Command::Discard(options) => events::discard_events(&state?, options).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut build_command::<C>(), format_binary_name(C::NAME), &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Manual { directory } => Ok(clap_mangen::generate_to(build_command::<C>(), directory)?),
        Command::Hook => slash_command::handle_hook(C::NAME, C::SECRET_CHANGES),
    }
}

/// Logs only Sluice's own messages, because a library's messages could contain a token.
fn start_logging(default: LevelFilter) {
    let level = std::env::var("SLUICE_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(default);
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(layer).with(Targets::new().with_target("sluice", level)).try_init();
}
