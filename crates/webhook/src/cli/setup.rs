//! The webhook's [`ChannelSetup`]. Its checks are local, since there is no platform API to query.

use std::sync::Arc;

use anyhow::Result;
use sluice_core::model::origin::RejectionCode;
use sluice_core::model::text::format_count;
use sluice_core::state::StateDir;
use sluice_core::state::access_file::JsonFile;
use sluice_core::state::env::Env;
use sluice_core::store::events::history::RejectionRecord;
use sluice_core::{
    Channel, ChannelSetup, Diagnostic, DiagnosticReport, HealthComponent, Problem, Prompter, print_line,
};

use super::{access, send};
use crate::auth::credentials::{AccessFile, Policy};
use crate::auth::senders::{self, TOKEN_VARIABLE};
use crate::channel::Webhook;
use crate::flags::{Flags, PLATFORM_NAME, Settings};

const ENABLE_COMMAND: &str = "sluice-webhook access policy allowlist";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show or change who may post
    Access {
        #[command(subcommand)]
        command: Option<access::AccessCommand>,
    },
    /// Post text or standard input to the running receiver
    Send(send::SendArgs),
}

#[derive(clap::Args)]
pub struct SetupFlags {}

impl ChannelSetup for Webhook {
    const NAME: &'static str = PLATFORM_NAME;
    const ABOUT: &'static str = "Delivers HTTP requests to a Claude Code session, and publishes its replies";
    const EXAMPLES: &'static str = "\
Examples:
  sluice-webhook setup
  claude --dangerously-load-development-channels plugin:webhook@sluice
  curl -H \"Authorization: Bearer $(sluice-webhook access token)\" \\
    -d 'The build failed' localhost:8788
  make 2>&1 | sluice-webhook send
  sluice-webhook access add gh --scheme github --events workflow_run:failure";
    const SECRET_CHANGES: &'static [&'static str] = &["add", "rotate", "token"];

    type Flags = Flags;
    type Command = Command;
    type SetupFlags = SetupFlags;

    fn validate_flags(flags: &Flags) -> Result<(), String> {
        flags.validate()
    }

    fn create_channel(flags: Flags) -> Arc<dyn Channel> {
        Arc::new(Self { flags })
    }

    fn list_config_errors(state: &StateDir) -> Vec<Problem> {
        let mut problems = match JsonFile::<AccessFile>::new(state).read() {
            Ok(file) => file.list_secret_errors().map(|error| Problem::new(HealthComponent::Access, error)).collect(),
            Err(error) => vec![Problem::new(HealthComponent::Access, error)],
        };
        problems.extend(load_saved_settings(state).err().map(|error| Problem::new(HealthComponent::Settings, error)));
        problems
    }

    async fn run_command(command: Command, state: StateDir) -> Result<()> {
        match command {
            Command::Access { command } => access::run_command(command, &state).await,
            Command::Send(args) => send::run_command(args, &state).await,
        }
    }

    fn format_setup_examples() -> String {
        "Examples:\n  sluice-webhook setup\n  sluice-webhook setup --yes --no-permissions".into()
    }

    async fn obtain_credentials(_: &SetupFlags, state: &StateDir, _: &Prompter) -> Result<()> {
        let path = state.env_file().display().to_string();
        let saved_token = Env::load(state)?.get_saved(TOKEN_VARIABLE);
        match Env::get_exported(TOKEN_VARIABLE) {
            Some(token) if saved_token.as_ref() != Some(&token) => {
                Env::save(state, TOKEN_VARIABLE, &token)?;
                print_line!("Saved {TOKEN_VARIABLE} from the environment in {path}, readable only by you.");
            }
            _ if saved_token.is_some() => print_line!("Keeping {TOKEN_VARIABLE} in {path}."),
            _ => {
                senders::load_settings(state)?;
                print_line!("Generated {TOKEN_VARIABLE} and saved it in {path}, readable only by you.");
            }
        }
        Ok(())
    }

    async fn allow_first_senders(_: &SetupFlags, state: &StateDir, _: &Prompter) -> Result<()> {
        // An edit that changes nothing still makes the files private.
        if JsonFile::<AccessFile>::new(state).edit(|file| Ok(file.policy))? == Policy::Disabled {
            print_line!("The policy remains disabled, so all requests are rejected. `{ENABLE_COMMAND}` changes it.");
        }
        let port = load_saved_settings(state)?.listen_port;
        print_line!(
            "\nOnce Claude Code runs, post to it with either of:\n  sluice-webhook send 'The build failed'\n  \
             curl -H \"Authorization: Bearer $(sluice-webhook access token)\" -d 'The build failed' localhost:{port}\n\
             For GitHub, Sentry and others: sluice-webhook access add NAME --scheme SCHEME"
        );
        Ok(())
    }

    async fn run_diagnostics(state: &StateDir, report: &mut DiagnosticReport) {
        let token_diagnostic =
            match load_saved_settings(state).and_then(|_| Env::load(state)).map(|env| env.get(TOKEN_VARIABLE)) {
                Ok(Some(_)) => None,
                Ok(None) => Some(Diagnostic::warning(
                    format!("{TOKEN_VARIABLE} is not set. It is generated at the first start"),
                    "sluice-webhook setup",
                )),
                Err(error) => Some(
                    Diagnostic::error(format!("{error:#}"), "Fix or delete that line")
                        .with_code(HealthComponent::Settings),
                ),
            };
        report.add_check(format!("{TOKEN_VARIABLE} is set"), token_diagnostic);
        match JsonFile::<AccessFile>::new(state).read() {
            Ok(file) => {
                let policy_error = (file.policy == Policy::Disabled)
                    .then(|| Diagnostic::error("The policy is disabled, so all requests are rejected", ENABLE_COMMAND));
                let secret_errors = file
                    .list_secret_errors()
                    .map(|error| Diagnostic::error(error, "").with_code(HealthComponent::Access));
                let sender_count = format_count(file.senders.len() as u64, "named sender");
                report.add_check(
                    format!("access.json has {sender_count}"),
                    policy_error.into_iter().chain(secret_errors).chain(check_sender_rules(&file)),
                );
            }
            Err(error) => report.add_diagnostic(
                Diagnostic::error(format!("{error:#}"), format!("Edit {}", state.access_file().display()))
                    .with_code(HealthComponent::Access),
            ),
        }
    }

    fn suggest_fix(rejection: &RejectionRecord, state: &StateDir) -> Option<String> {
        use RejectionCode::*;
        let file = JsonFile::<AccessFile>::new(state).read().ok()?;
        // The `room` of an unauthenticated request is its path.
        let path_name = rejection.origin.room.as_ref().and_then(|room| room.strip_prefix("/hook/"));
        let sender_name = file.find_sender(path_name.unwrap_or(&rejection.origin.sender)).map(|(name, _)| name);
        Some(match (rejection.reason.code, sender_name) {
            (PolicyDisabled, _) => (file.policy == Policy::Disabled).then_some(ENABLE_COMMAND)?.into(),
            (StaleTimestamp, _) => {
                "Synchronize the clocks of this machine and the sender, as with `timedatectl set-ntp true`".into()
            }
            (InvalidCredential, Some(name)) if path_name.is_some() => {
                format!("Give the sender the secret that `sluice-webhook access token {name}` prints")
            }
            (EventFiltered, Some(name)) => format!("sluice-webhook access set {name} --events LIST"),
            (AuthorNotAllowed, Some(name)) => format!("sluice-webhook access set {name} --authors ID,ID"),
            (UnknownPath | SenderRemoved, None) => "sluice-webhook access add NAME --scheme SCHEME".into(),
            (InvalidCredential | TokenRequired, None) => {
                "Send `Authorization: Bearer TOKEN`, with the token that `sluice-webhook access token` prints".into()
            }
            _ => return None,
        })
    }
}

/// The settings of a server that has no flags.
fn load_saved_settings(state: &StateDir) -> Result<Settings> {
    Flags::default().resolve_settings(&Env::load(state)?)
}

/// An editor can save what `access set` would refuse, and a chat can lose its access later.
fn check_sender_rules(file: &AccessFile) -> Vec<Diagnostic> {
    let mut diagnostics = Vec::new();
    for (name, credential) in &file.senders {
        if let Some(error) = credential.events.as_ref().and_then(|events| events.find_invalid_term(credential.scheme)) {
            let fix = format!("sluice-webhook access set {name} --events LIST");
            diagnostics.push(Diagnostic::warning(format!("In the --events of {name}, {error}"), fix));
        }
        if let Some(Err(error)) = credential.reply_to.as_ref().map(|target| target.verify()) {
            let fix = format!("sluice-webhook access set {name} --reply-to PLATFORM:CHAT_ID");
            diagnostics.push(Diagnostic::error(format!("The --reply-to of {name} is invalid: {error:#}"), fix));
        }
    }
    diagnostics
}
