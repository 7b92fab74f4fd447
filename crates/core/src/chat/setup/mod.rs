//! The command line of a chat platform: its flags, its commands, and its part of `setup`, `doctor` and `status`.

mod credentials;
mod diagnostics;
mod pairing;

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::channel::Channel;
use crate::chat::access::command::{AccessCommand, run_access_command};
use crate::chat::adapter::Platform;
use crate::chat::channel::ChatChannel;
use crate::chat::send::{SendArguments, run_send_command};
use crate::cli::channel_setup::ChannelSetup;
use crate::model::health::Problem;
use crate::print_line;
use crate::state::StateDir;
use crate::store::events::history::RejectionRecord;
use crate::terminal::prompt::Prompter;
use crate::terminal::report::DiagnosticReport;

/// The type that a chat binary passes to `sluice_core::run`. It is the only part of the chat layer that is generic.
pub struct Chat<P>(PhantomData<P>);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command<PlatformCommand: clap::Subcommand> {
    /// Show or change who may talk to this channel
    Access {
        #[command(subcommand)]
        command: Option<AccessCommand>,
    },
    /// Send a message to a chat, from a script or a pipe
    Send(SendArguments),
    #[command(flatten)]
    Platform(PlatformCommand),
}

#[derive(clap::Args)]
pub struct SetupFlags {
    /// Read the token from standard input. If there are two tokens, one per line
    #[arg(long, requires = "yes")]
    token_stdin: bool,
    /// Allow these senders by ID, without pairing
    #[arg(long, value_name = "ID,ID", value_delimiter = ',')]
    allow: Vec<String>,
}

fn build_channel<P: Platform>(flags: P::Flags) -> ChatChannel {
    ChatChannel::new(&P::PROFILE, Box::new(move |state, env| P::create_adapter(&flags, state, env)))
}

impl<P: Platform> ChannelSetup for Chat<P> {
    const NAME: &'static str = P::PROFILE.name;
    const ABOUT: &'static str = P::PROFILE.about;
    const EXAMPLES: &'static str = P::PROFILE.examples;

    type Flags = P::Flags;
    type Command = Command<P::Command>;
    type SetupFlags = SetupFlags;

    fn create_channel(flags: P::Flags) -> Arc<dyn Channel> {
        Arc::new(build_channel::<P>(flags))
    }

    fn list_config_errors(state: &StateDir) -> Vec<Problem> {
        diagnostics::list_config_errors(&build_channel::<P>(Default::default()), state)
    }

    async fn run_command(command: Self::Command, state: StateDir) -> Result<()> {
        match command {
            Command::Access { command: command @ Some(AccessCommand::Change(_)) } => {
                // An error must not prevent the change, which may be a revocation.
                let first_sync = P::sync_login_sessions(&state).await;
                print_line!("{}", run_access_command(command, &state, &P::PROFILE).await?);
                first_sync.and(P::sync_login_sessions(&state).await).context("failed to update the login sessions")
            }
            Command::Access { command } => {
                run_access_command(command, &state, &P::PROFILE).await.map(|output| print_line!("{output}"))
            }
            Command::Send(arguments) => {
                run_send_command(arguments, &build_channel::<P>(Default::default()), state).await
            }
            Command::Platform(command) => P::run_command(command, state).await,
        }
    }

    fn format_setup_examples() -> String {
        if P::PROFILE.credentials.is_empty() {
            return format!("Examples:\n  sluice-{name} setup\n  sluice-{name} setup --yes", name = P::PROFILE.name);
        }
        let variables: Vec<_> = P::PROFILE.credentials.iter().map(|credential| credential.variable).collect();
        format!(
            "Examples:\n  sluice-{name} setup\n  sluice-{name} setup --yes --allow ID --token-stdin < FILE\n\n\
             It saves {} from the environment too. No argument takes a token, since other users can see arguments.",
            variables.join(" and "),
            name = P::PROFILE.name,
        )
    }

    async fn obtain_credentials(flags: &SetupFlags, state: &StateDir, prompter: &Prompter) -> Result<()> {
        pairing::explain_adoption(state, P::PROFILE.name)?;
        credentials::obtain_credentials(&build_channel::<P>(Default::default()), flags.token_stdin, state, prompter)
            .await
    }

    async fn allow_first_senders(flags: &SetupFlags, state: &StateDir, prompter: &Prompter) -> Result<()> {
        pairing::allow_first_senders(build_channel::<P>(Default::default()), &flags.allow, state, prompter).await
    }

    async fn run_diagnostics(state: &StateDir, report: &mut DiagnosticReport) {
        diagnostics::check_platform(&build_channel::<P>(Default::default()), state, report).await;
        diagnostics::check_access(state, &P::PROFILE, report);
    }

    fn suggest_fix(rejection: &RejectionRecord, state: &StateDir) -> Option<String> {
        diagnostics::suggest_fix(rejection, state, &P::PROFILE)
    }
}
