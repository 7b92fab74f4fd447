//! The interface between the shared command line and a platform.

use std::sync::Arc;

use anyhow::Result;

use crate::channel::Channel;
use crate::model::health::Problem;
use crate::state::StateDir;
use crate::store::events::history::RejectionRecord;
use crate::terminal::prompt::Prompter;
use crate::terminal::report::DiagnosticReport;

/// The flags and commands of one binary, and its part of `setup`, `doctor` and `status`.
pub trait ChannelSetup {
    /// The platform name in lower case. The names of the binary, the state directory and the variables derive from it.
    const NAME: &'static str;
    const ABOUT: &'static str;
    /// Appended to `--help`.
    const EXAMPLES: &'static str;
    /// The `access` subcommands that read or print a secret. They work only in a terminal, because Claude Code's
    /// transcript stores the output of a slash command.
    const SECRET_CHANGES: &'static [&'static str] = &[];

    /// Additional flags of `serve` and `listen`.
    type Flags: clap::Args;
    /// Additional commands.
    type Command: clap::Subcommand;
    /// Additional flags of `setup`.
    type SetupFlags: clap::Args;

    /// Rejects invalid combinations of `flags`.
    fn validate_flags(_flags: &Self::Flags) -> Result<(), String> {
        Ok(())
    }

    fn create_channel(flags: Self::Flags) -> Arc<dyn Channel>;

    /// For `status`: the errors in `.env` (`HealthComponent::Settings`) and `access.json` (`HealthComponent::Access`).
    fn list_config_errors(state: &StateDir) -> Vec<Problem>;

    fn run_command(command: Self::Command, state: StateDir) -> impl Future<Output = Result<()>>;

    /// Appended to `setup --help`.
    fn format_setup_examples() -> String;

    /// The first step of `setup`: saves valid credentials in the state directory.
    fn obtain_credentials(
        flags: &Self::SetupFlags,
        state: &StateDir,
        prompter: &Prompter,
    ) -> impl Future<Output = Result<()>>;

    /// The second step of `setup`: adds the first senders to the allowlist. Ctrl-C drops the future.
    fn allow_first_senders(
        flags: &Self::SetupFlags,
        state: &StateDir,
        prompter: &Prompter,
    ) -> impl Future<Output = Result<()>>;

    /// For `doctor`: checks the credentials, the platform and the access rules. Must not interrupt a running receiver.
    fn run_diagnostics(state: &StateDir, report: &mut DiagnosticReport) -> impl Future<Output = ()>;

    /// The change to the current rules that would prevent `rejection`. `None` if no change is needed or would help.
    fn suggest_fix(rejection: &RejectionRecord, state: &StateDir) -> Option<String>;
}

pub(super) fn format_binary_name(platform: &str) -> String {
    format!("sluice-{platform}")
}
