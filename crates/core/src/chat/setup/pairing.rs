//! Allows the first senders, then switches the policy to `allowlist`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use sluice_types::text::sanitize_line;

use crate::chat::access::command::{Change, change_access};
use crate::chat::access::rules::{Access, Policy};
use crate::chat::access::source::is_static_mode;
use crate::chat::channel::ChatChannel;
use crate::model::health::Diagnostic;
use crate::model::text::format_count;
use crate::model::time::Timestamp;
use crate::print_line;
use crate::server::options::ServeOptions;
use crate::server::run_server;
use crate::state::StateDir;
use crate::state::access_file::JsonFile;
use crate::state::env::Env;
use crate::store::Store;
use crate::terminal::prompt::{Prompter, start_spinner};
use crate::terminal::report::DiagnosticReport;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Lists the differences in behaviour if the state directory has been used only by the official plugin.
pub fn explain_adoption(state: &StateDir, name: &str) -> Result<()> {
    let access = JsonFile::<Access>::new(state).read()?;
    if state.run_dir().exists() || !state.access_file().exists() {
        return Ok(());
    }
    let senders = format_count(access.allow_from.len() as u64, "paired sender");
    let rooms = format_count(access.groups.len() as u64, "room");
    print_line!(
        "Adopting {}, with {senders} and {rooms}. What differs from the official plugin:",
        state.path().display()
    );
    for (id, _) in access.groups.iter().filter(|(_, room)| room.allow_from.is_empty()) {
        let id = sanitize_line(&id.0, 64);
        print_line!(
            "  - Room {id} allows the paired senders, no longer every member. For others: `access group add {id} --allow ID,ID`."
        );
    }
    print_line!("  - Only paired people answer permission prompts.");
    print_line!("  - Replies carry files only from the project, the temporary directory, the inbox and `fileRoots`.");
    print_line!(
        "  - A second session doesn't take the bot from the first, and a message waits until a session has read it."
    );
    print_line!("  - /{name}:access doesn't pass through the model, and /{name}:configure takes no token.");
    print_line!("  - Claude Code is launched with another flag, shown at the end.\n");
    Ok(())
}

pub async fn allow_first_senders(
    channel: ChatChannel,
    sender_ids: &[String],
    state: &StateDir,
    prompter: &Prompter,
) -> Result<()> {
    let (name, file) = (channel.profile.name, JsonFile::<Access>::new(state));
    for id in sender_ids {
        print_line!("{}", change_access(Change::Allow { id: id.clone() }, state, channel.profile).await?);
    }
    let access = file.read()?;
    // With an invalid mode no receiver can start, so pairing is impossible too.
    let is_static = is_static_mode(name, &Env::load(state)?).unwrap_or(true);
    // A platform without credentials has no bot to message, and allows its users itself.
    let has_bot = !channel.profile.credentials.is_empty();
    let can_pair = has_bot
        && prompter.is_interactive()
        && sender_ids.is_empty()
        && !is_static
        && access.dm_policy != Policy::Disabled;
    let question = format!("{} paired. Pair another?", format_count(access.allow_from.len() as u64, "sender"));
    if can_pair && (access.allow_from.is_empty() || prompter.confirm(&question, false).await?) {
        pair_sender(channel, state, &file, prompter).await?;
    }
    let warning = file.edit(|access| {
        Ok(if access.dm_policy == Policy::Disabled {
            let suggestion = format!("sluice-{name} access policy allowlist");
            Some(Diagnostic::warning("The policy stays disabled, so all messages are rejected", suggestion))
        } else if access.allow_from.is_empty() && has_bot {
            let suggestion = format!(
                "Run this again in a terminal, or with --allow ID. Or launch Claude Code, message the bot, and type \
                 /{name}:access pair CODE"
            );
            Some(Diagnostic::warning("No sender is paired yet", suggestion))
        } else {
            access.dm_policy = Policy::Allowlist;
            None
        })
    })?;
    match warning {
        Some(warning) => DiagnosticReport::without_passes().add_diagnostic(warning),
        None => print_line!("The policy is allowlist: unpaired senders are ignored."),
    }
    Ok(())
}

/// Sets the policy to `pairing` until it is dropped.
struct PairingPolicyGuard<'a> {
    file: &'a JsonFile<Access>,
    previous_policy: Policy,
}

impl<'a> PairingPolicyGuard<'a> {
    fn new(file: &'a JsonFile<Access>) -> Result<Self> {
        let previous_policy = file.edit(|access| Ok(std::mem::replace(&mut access.dm_policy, Policy::Pairing)))?;
        Ok(Self { file, previous_policy })
    }
}

impl Drop for PairingPolicyGuard<'_> {
    fn drop(&mut self) {
        let _ = self.file.edit(|access| {
            if access.dm_policy == Policy::Pairing {
                access.dm_policy = self.previous_policy;
            }
            Ok(())
        });
    }
}

/// Runs a server as `listen` does. If a session is already the receiver, it stays the receiver and sends the code.
async fn pair_sender(
    channel: ChatChannel,
    state: &StateDir,
    file: &JsonFile<Access>,
    prompter: &Prompter,
) -> Result<()> {
    let (profile, _guard) = (channel.profile, PairingPolicyGuard::new(file)?);
    print_line!("\nOpen the link above and send the bot a direct message. It answers with a code.");
    let pairing = tokio::select! {
        biased;
        pairing = read_pairing_code(state, file, prompter) => pairing?,
        result = run_server(Arc::new(channel), ServeOptions::default(), state.clone(), false) => {
            result?;
            // The server returns only after a signal, which also ends `setup`.
            std::future::pending().await
        }
    };
    // The server has stopped, so the first session sends the confirmation, when messages can reach Claude Code.
    if let Some((code, sender)) = pairing {
        change_access(Change::Pair { code }, state, profile).await?;
        print_line!("Paired {sender}.");
    }
    Ok(())
}

/// Returns the code and its sender. The code is never printed: typing it proves that the user can read that chat.
async fn read_pairing_code(
    state: &StateDir,
    file: &JsonFile<Access>,
    prompter: &Prompter,
) -> Result<Option<(String, String)>> {
    let paired_count = file.read()?.allow_from.len();
    wait_for_pairing_request(state, file).await?;
    loop {
        let input = prompter.read_line("Type the code that the bot sent you, or press Enter to skip:").await?;
        // The code ends a slash command, which the user may have pasted whole or already run.
        let Some(code) = input.split_whitespace().next_back() else { return Ok(None) };
        let mut access = file.read()?;
        match access.take_code(code, Timestamp::now()) {
            Ok(pending) => return Ok(Some((code.into(), pending.format_sender()))),
            Err(_) if access.allow_from.len() > paired_count => return Ok(None),
            Err(error) => print_line!("{error:#}."),
        }
    }
}

async fn wait_for_pairing_request(state: &StateDir, file: &JsonFile<Access>) -> Result<()> {
    let spinner = start_spinner("Waiting for your message. If it gets no code, write again");
    let (mut store, mut printed_problems) = (None, Vec::new());
    loop {
        let access = file.read()?;
        if let Some(pending) = access.pending.values().rfind(|pending| pending.expires_at > Timestamp::now()) {
            drop(spinner);
            print_line!("{} has written to the bot.", pending.format_sender());
            return Ok(());
        }
        ensure!(access.dm_policy == Policy::Pairing, "the policy was changed during setup, so the bot sends no code");
        match &store {
            None => store = Store::open_existing(state).await?,
            Some(store) => {
                for problem in store.processes().list_running().await?.into_iter().flat_map(|process| process.problems)
                {
                    if !printed_problems.contains(&problem) {
                        let diagnostic = Diagnostic::error(&problem.message, "");
                        spinner.suspend(|| DiagnosticReport::without_passes().add_diagnostic(diagnostic));
                        printed_problems.push(problem);
                    }
                }
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
