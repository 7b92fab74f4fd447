//! `sluice-webhook access`. A secret is the only output on stdout, so that a script can capture it.

use std::io::{self, IsTerminal, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::UTF_8;
use serde_json::{Value, json};
use sluice_core::model::time::{self, Timestamp};
use sluice_core::print_line;
use sluice_core::relay::ReplyTarget;
use sluice_core::state::StateDir;
use sluice_core::state::access_file::JsonFile;
use sluice_core::state::env::Env;
use sluice_core::store::Store;
use sluice_core::store::audit::{AuditKind, record_terminal_action};
use sluice_types::text::sanitize_line;

use super::instructions::format_instructions;
use crate::auth::credentials::{AccessFile, Credential, DEFAULT_SENDER, Policy, PreviousSecret, is_reserved_name};
use crate::auth::senders::{self, TOKEN_VARIABLE};
use crate::authors::Authors;
use crate::filter::Filter;
use crate::flags::Toggle;
use crate::scheme::Scheme;

const MAX_SECRET_BYTES: usize = 4_096;

#[derive(clap::Subcommand)]
pub enum AccessCommand {
    /// List the senders and their rules (the default)
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Add a named sender, and print its secret and configuration instructions
    Add {
        #[arg(value_parser = parse_sender_name)]
        name: String,
        /// The sender's authentication scheme and payload format
        #[arg(long, default_value = "bearer", ignore_case = true)]
        scheme: Scheme,
        /// Read the secret from standard input instead of generating one
        #[arg(long)]
        secret_stdin: bool,
        #[command(flatten)]
        rules: SenderRules,
    },
    /// Change a sender's rules
    #[command(arg_required_else_help = true, mut_group("SenderRules", |group| group.required(true)))]
    Set {
        name: String,
        #[command(flatten)]
        rules: SenderRules,
    },
    /// Replace a sender's secret. The old one remains valid during the overlap
    Rotate {
        name: String,
        /// Read the secret from standard input instead of generating one
        #[arg(long)]
        secret_stdin: bool,
        /// How long the old secret remains valid. 0s revokes it immediately
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
        overlap: Duration,
    },
    /// Remove a named sender, release its chats and replies, and withhold its queued events
    Remove { name: String },
    /// Print WEBHOOK_TOKEN, or a named sender's secret
    Token { name: Option<String> },
    /// Enable or disable all requests
    Policy {
        #[arg(ignore_case = true)]
        policy: Policy,
    },
}

#[derive(clap::Args)]
pub struct SenderRules {
    /// The events to deliver, as in workflow_run:failure,pull_request. `default` excludes pings and unfinished work
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    events: Option<Filter>,
    /// The authors whose text is delivered: names, IDs or GitHub roles [GitHub default: OWNER,MEMBER,COLLABORATOR]
    #[arg(long, value_name = "LIST")]
    authors: Option<Authors>,
    /// Allow this bearer sender to read and answer permission prompts
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    approver: Option<bool>,
    /// Send the agent's answers, progress and prompts for this sender's events to a chat, as in telegram:12345. `none` removes it
    #[arg(long, value_name = "PLATFORM:CHAT_ID", value_parser = parse_reply_to)]
    reply_to: Option<ReplyTo>,
    /// Merge this sender's waiting events of one alert group or CI task [default: the server's --coalesce]
    #[arg(long, value_name = "on|off", value_parser = Toggle::parse)]
    coalesce: Option<Toggle>,
}

/// `None` removes the target.
#[derive(Clone)]
struct ReplyTo(Option<ReplyTarget>);

fn parse_reply_to(text: &str) -> Result<ReplyTo, String> {
    Ok(ReplyTo(if matches!(&*text.to_ascii_lowercase(), "none" | "off" | "") { None } else { Some(text.parse()?) }))
}

impl SenderRules {
    fn apply_to(self, credential: &mut Credential) -> Result<()> {
        let scheme = credential.scheme;
        ensure!(
            self.events.is_none() || scheme != Scheme::Bearer,
            "--events requires a --scheme: a bearer sender's requests have no event type"
        );
        ensure!(
            self.authors.is_none() || scheme.has_authors(),
            "--authors is for github, gitlab, gitea and slack, not {scheme}"
        );
        if let Some(error) = self.authors.as_ref().and_then(|authors| authors.find_invalid_entry(scheme)) {
            bail!("--authors: {error}");
        }
        if let Some(error) = self.events.as_ref().and_then(|events| events.find_invalid_term(scheme)) {
            bail!("--events: {error}");
        }
        ensure!(
            self.coalesce.is_none() || scheme != Scheme::Bearer,
            "--coalesce requires a --scheme: a bearer sender's messages are never merged"
        );
        ensure!(self.approver != Some(true) || scheme == Scheme::Bearer, "only a bearer sender can be an approver");
        credential.events = self.events.or(credential.events.take());
        credential.authors = self.authors.or(credential.authors.take());
        credential.approver = self.approver.unwrap_or(credential.approver);
        credential.coalesce = self.coalesce.or(credential.coalesce);
        if let Some(ReplyTo(target)) = &self.reply_to {
            credential.reply_to = target.as_ref().map(ReplyTarget::verify).transpose().context("--reply-to")?;
        }
        if self.approver == Some(true) || matches!(self.reply_to, Some(ReplyTo(Some(_)))) {
            eprintln!("Sessions that start from now on relay their permission prompts.");
        }
        Ok(())
    }
}

fn parse_sender_name(name: &str) -> Result<String, &'static str> {
    let is_valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
    match () {
        () if !is_valid || name.len() > 64 => Err("expected up to 64 ASCII letters, digits, `_`, `-` and `.`"),
        () if is_reserved_name(&name.to_ascii_lowercase()) => Err("the name is reserved"),
        () => Ok(name.to_owned()),
    }
}

pub async fn run_command(command: Option<AccessCommand>, state: &StateDir) -> Result<()> {
    let file = JsonFile::<AccessFile>::new(state);
    let record_change = async |detail| record_terminal_action(state, AuditKind::Access, detail).await;
    match command {
        None | Some(AccessCommand::List { json: false }) => print_access_rules(&file.read()?),
        Some(AccessCommand::List { json: true }) => print_line!("{:#}", describe_access_rules(&file.read()?)),
        Some(AccessCommand::Add { name, scheme, secret_stdin, rules }) => {
            let secret = if secret_stdin { read_secret()? } else { scheme.generate_secret() };
            let mut credential = Credential::new(scheme, secret);
            reconcile_store(&file, state).await?;
            file.edit(|file| {
                ensure!(
                    file.find_sender(&name).is_none(),
                    "Sender {name} already exists. `access token {name}` prints its secret"
                );
                check_secret(file, &name, &credential, state)?;
                rules.apply_to(&mut credential)?;
                Ok(file.senders.insert(name.clone(), Arc::new(credential.clone())))
            })?;
            eprintln!("Added {name} at /hook/{name}.\n{}", format_instructions(&name, &credential, !secret_stdin));
            if !secret_stdin {
                eprintln!("The secret:");
                print_line!("{}", credential.secret);
            }
            record_change(format!("Added sender {}", format_sender(&name, &credential))).await?;
        }
        Some(AccessCommand::Set { name, rules }) => {
            let (name, credential) = update_sender(&file, &name, state, |credential| rules.apply_to(credential))?;
            print_line!("{}", format_sender(&name, &credential));
            record_change(format!("Changed sender {}", format_sender(&name, &credential))).await?;
        }
        Some(AccessCommand::Rotate { name, secret_stdin, overlap }) => {
            let provided_secret = secret_stdin.then(read_secret).transpose()?;
            let (_, credential) = update_sender(&file, &name, state, |credential| {
                let old =
                    credential.replace_secret(provided_secret.unwrap_or_else(|| credential.scheme.generate_secret()));
                credential.previous =
                    (!overlap.is_zero()).then(|| PreviousSecret { secret: old, until: Timestamp::now().plus(overlap) });
                Ok(())
            })?;
            match credential.previous {
                Some(_) => eprintln!(
                    "{name} has a new secret. The old one remains valid for {}.",
                    time::format_duration(overlap)
                ),
                None => eprintln!("{name} has a new secret. The old one is revoked."),
            }
            if !secret_stdin {
                print_line!("{}", credential.secret);
            }
            record_change(format!("Rotated the secret of sender {name}")).await?;
        }
        Some(AccessCommand::Remove { name }) => {
            file.edit(|file| Ok(file.senders.remove(&get_sender(file, &name, state)?.0)))?;
            print_line!("Removed {name}.");
            reconcile_store(&file, state).await?;
            record_change(format!("Removed sender {name}")).await?;
        }
        Some(AccessCommand::Token { name }) => match name.filter(|name| name != DEFAULT_SENDER) {
            None => print_line!("{}", senders::load_settings(state)?.get(TOKEN_VARIABLE).unwrap_or_default()),
            Some(name) => print_line!("{}", get_sender(&file.read()?, &name, state)?.1.secret),
        },
        Some(AccessCommand::Policy { policy }) => {
            file.edit(|file| Ok(std::mem::replace(&mut file.policy, policy)))?;
            print_policy(policy);
            record_change(format!("Set the policy to {}", json!(policy))).await?;
        }
    }
    Ok(())
}

async fn reconcile_store(file: &JsonFile<AccessFile>, state: &StateDir) -> Result<()> {
    if let Some(store) = Store::open_existing(state).await? {
        let released = senders::release_removed_senders(&store, state, &file.read()?).await;
        released.context("failed to release the chats and replies of removed senders")?;
    }
    Ok(())
}

/// Returns the sender `name`, and its name in the file's spelling.
fn get_sender(file: &AccessFile, name: &str, state: &StateDir) -> Result<(String, Credential)> {
    ensure!(
        name != DEFAULT_SENDER,
        "{DEFAULT_SENDER} is {TOKEN_VARIABLE}, and has no rules. To replace it, delete its line from {}",
        state.env_file().display()
    );
    let (name, credential) =
        file.find_sender(name).with_context(|| format!("Sender {name:?} not found. `access` lists the senders"))?;
    Ok((name.clone(), Credential::clone(credential)))
}

fn update_sender(
    file: &JsonFile<AccessFile>,
    name: &str,
    state: &StateDir,
    change: impl FnOnce(&mut Credential) -> Result<()>,
) -> Result<(String, Credential)> {
    file.edit(|file| {
        let (name, mut credential) = get_sender(file, name, state)?;
        change(&mut credential)?;
        check_secret(file, &name, &credential, state)?;
        file.senders.insert(name.clone(), Arc::new(credential.clone()));
        Ok((name, credential))
    })
}

fn read_secret() -> Result<String> {
    let mut bytes = Vec::new();
    if io::stdin().is_terminal() {
        eprintln!("Paste the secret, then press Enter:");
        bytes = io::stdin().lines().next().transpose()?.unwrap_or_default().into();
    } else {
        io::stdin()
            .take(MAX_SECRET_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .context("failed to read standard input")?;
    }
    ensure!(bytes.len() <= MAX_SECRET_BYTES, "the secret exceeds {MAX_SECRET_BYTES} bytes");
    Ok(UTF_8.decode(&bytes).0.trim().to_owned())
}

/// A bearer token alone identifies its sender, so no other sender may have the same secret.
fn check_secret(file: &AccessFile, name: &str, credential: &Credential, state: &StateDir) -> Result<()> {
    if let Some(error) = credential.scheme.get_secret_error(&credential.secret) {
        bail!(error);
    }
    ensure!(
        Env::load(state)?.get(TOKEN_VARIABLE).is_none_or(|token| token != credential.secret),
        "that secret is {TOKEN_VARIABLE}, which reads every reply. Use a different secret for {name}"
    );
    let has_same_secret = |other: &Credential| {
        [credential.scheme, other.scheme].contains(&Scheme::Bearer)
            && other.list_valid_secrets(Timestamp::now()).any(|secret| secret == credential.secret)
    };
    match file.senders.iter().find(|(known, other)| *known != name && has_same_secret(other)) {
        Some((other, _)) => bail!("{other} already has that secret. A bearer sender needs a unique secret"),
        None => Ok(()),
    }
}

fn print_access_rules(file: &AccessFile) {
    print_policy(file.policy);
    print_line!("Senders:\n  {DEFAULT_SENDER} ({TOKEN_VARIABLE})");
    file.senders.iter().for_each(|(name, credential)| print_line!("  {}", format_sender(name, credential)));
}

/// Contains no secret.
fn describe_access_rules(file: &AccessFile) -> Value {
    let describe_sender = |name: &str, path: String, credential: &Credential| {
        let previous = credential.previous.as_ref().filter(|old| Timestamp::now() < old.until);
        json!({
            "name": name,
            "scheme": credential.scheme,
            "path": path,
            "events": credential.events,
            "authors": credential.scheme.has_authors().then(|| credential.authors()),
            "approver": credential.is_approver(),
            "reply_to": credential.reply_to,
            "coalesce": credential.coalesce,
            "previous_secret_valid_until": previous.map(|old| old.until.to_string()),
        })
    };
    let default = describe_sender(DEFAULT_SENDER, "/".into(), &Credential::new(Scheme::Bearer, String::new()));
    let named =
        file.senders.iter().map(|(name, credential)| describe_sender(name, format!("/hook/{name}"), credential));
    json!({ "policy": file.policy, "senders": Vec::from_iter([default].into_iter().chain(named)) })
}

fn format_sender(name: &str, credential: &Credential) -> String {
    let previous = credential.previous.as_ref().filter(|old| Timestamp::now() < old.until);
    let parts = [
        Some(format!("{name}: {} at /hook/{name}", credential.scheme)),
        credential.events.as_ref().map(|events| format!("events {events}")),
        credential.scheme.has_authors().then(|| format!("authors {}", credential.authors())),
        credential.is_approver().then(|| "approver".into()),
        credential.reply_to.as_ref().map(|target| format!("replies to {target}")),
        credential.coalesce.map(|toggle| format!("coalesce {}", if toggle == Toggle::On { "on" } else { "off" })),
        previous.map(|old| format!("previous secret valid until {}", old.until)),
    ];
    sanitize_line(&parts.into_iter().flatten().collect::<Vec<_>>().join("; "), 2_000)
}

fn print_policy(policy: Policy) {
    match policy {
        Policy::Allowlist => print_line!("Policy: allowlist. Requests with a valid credential are accepted."),
        Policy::Disabled => print_line!("Policy: disabled. All requests are rejected."),
    }
}
