//! The checks of the platform and of `access.json` for `doctor` and `status`.

use crate::chat::access::rules::{Access, Policy};
use crate::chat::adapter::Adapter;
use crate::chat::channel::ChatChannel;
use crate::chat::model::error::AdapterError;
use crate::chat::model::profile::{BotIdentity, Profile};
use crate::model::health::{Diagnostic, HealthComponent, Problem};
use crate::model::origin::{Origin, RejectionCode};
use crate::model::text::format_count;
use crate::state::StateDir;
use crate::state::access_file::JsonFile;
use crate::state::env::Env;
use crate::store::events::history::RejectionRecord;
use crate::terminal::prompt::start_spinner;
use crate::terminal::report::DiagnosticReport;

pub async fn query_platform(
    adapter: &dyn Adapter,
    title: &str,
) -> Result<(BotIdentity, Vec<Diagnostic>), AdapterError> {
    let _spinner = start_spinner(format!("Connecting to {title}"));
    Ok((adapter.get_identity().await?, adapter.run_diagnostics().await?))
}

/// Whether the platform received the request and rejected it.
pub fn is_rejection(error: &AdapterError) -> bool {
    matches!(error, AdapterError::Fatal(_) | AdapterError::Rejected(_))
}

pub fn list_config_errors(channel: &ChatChannel, state: &StateDir) -> Vec<Problem> {
    let access_errors = match JsonFile::<Access>::new(state).read() {
        Ok(access) => access.list_validation_errors(channel.profile.is_id),
        Err(error) => vec![format!("{error:#}")],
    };
    let settings_error = Env::load(state).and_then(|env| channel.create_adapter(state, &env)).err();
    (access_errors.iter().map(|error| Problem::new(HealthComponent::Access, error)))
        .chain(settings_error.map(|error| Problem::new(HealthComponent::Settings, error)))
        .collect()
}

pub async fn check_platform(channel: &ChatChannel, state: &StateDir, report: &mut DiagnosticReport) {
    let Profile { name, title, credentials, .. } = channel.profile;
    let setup_command = format!("sluice-{name} setup");
    let make_settings_error = |error: anyhow::Error, suggestion: &str| {
        Diagnostic::error(format!("{error:#}"), suggestion).with_code(HealthComponent::Settings)
    };
    let env = match Env::load(state) {
        Ok(env) => env,
        Err(error) => return report.add_diagnostic(make_settings_error(error, "Correct or delete that line")),
    };
    for variable in credentials.iter().map(|credential| credential.variable) {
        if Env::get_exported(variable).zip(env.get_saved(variable)).is_some_and(|(exported, saved)| exported != saved) {
            let message = format!("{variable} in the environment differs from the one in .env, and overrides it");
            report.add_diagnostic(Diagnostic::warning(message, "Unset it, unless that is intended"));
        }
    }
    let adapter = match channel.create_adapter(state, &env) {
        Ok(adapter) => adapter,
        Err(error) => return report.add_diagnostic(make_settings_error(error, &setup_command)),
    };
    match query_platform(&*adapter, title).await {
        Ok((bot, diagnostics)) => {
            report.add_pass(format!("Authenticated as @{} on {title}", bot.handle));
            report.add_check(format!("No problems found in the bot's settings on {title}"), diagnostics);
        }
        Err(error) => {
            let suggestion = match is_rejection(&error) {
                true => setup_command,
                false => {
                    format!("Check the network, HTTPS_PROXY and {}_API_URL, then try again", name.to_ascii_uppercase())
                }
            };
            report
                .add_diagnostic(Diagnostic::error(error.to_string(), suggestion).with_code(HealthComponent::Receiving));
        }
    }
}

pub fn check_access(state: &StateDir, &Profile { name, is_id, .. }: &Profile, report: &mut DiagnosticReport) {
    let make_file_error = |message: String| {
        Diagnostic::error(message, format!("Edit {}", state.access_file().display())).with_code(HealthComponent::Access)
    };
    let access = match JsonFile::<Access>::new(state).read() {
        Ok(access) => access,
        Err(error) => return report.add_diagnostic(make_file_error(format!("{error:#}"))),
    };
    let has_no_senders = access.allow_from.is_empty() && access.groups.values().all(|room| room.allow_from.is_empty());
    let policy_command = format!("sluice-{name} access policy allowlist");
    let policy_diagnostic = match access.dm_policy {
        Policy::Disabled => {
            Some(Diagnostic::error("The policy is disabled, so all messages are rejected", policy_command))
        }
        _ if has_no_senders => Some(Diagnostic::error("No sender is paired", format!("sluice-{name} setup"))),
        Policy::Pairing => Some(Diagnostic::warning("Unpaired senders still receive pairing codes", policy_command)),
        Policy::Allowlist => None,
    };
    let senders = format_count(access.allow_from.len() as u64, "sender");
    let rooms = format_count(access.groups.len() as u64, "room");
    report.add_check(
        format!("access.json has {senders} paired and {rooms} enabled"),
        policy_diagnostic.into_iter().chain(access.list_validation_errors(is_id).into_iter().map(make_file_error)),
    );
}

/// Derives the fix from the current rules, so that a change that was already made is not suggested again.
pub fn suggest_fix(
    rejection: &RejectionRecord,
    state: &StateDir,
    &Profile { name, is_id, .. }: &Profile,
) -> Option<String> {
    let access = JsonFile::<Access>::new(state).read().ok()?;
    let (Origin { sender, room }, code) = (&rejection.origin, rejection.reason.code);
    // Only valid IDs are put into a shell command. A shared identity cannot be allowed.
    if !is_id(sender) || room.as_deref().is_some_and(|room| !is_id(room)) || code == RejectionCode::SharedIdentity {
        return None;
    }
    let policy_change = (access.dm_policy == Policy::Disabled).then(|| "policy allowlist".to_owned());
    let list_change = match room {
        None => (!access.allow_from.contains(&**sender)).then(|| format!("allow {sender}")),
        Some(room_id) => suggest_room_change(&access, room_id, sender, code == RejectionCode::MentionRequired, is_id),
    };
    let commands: Vec<_> =
        policy_change.iter().chain(&list_change).map(|change| format!("sluice-{name} access {change}")).collect();
    (!commands.is_empty()).then(|| commands.join(" && "))
}

/// `group add` replaces a room's rules, so the command repeats the unchanged ones. It does not pair the sender, which
/// would also grant direct messages and approvals.
fn suggest_room_change(
    access: &Access,
    room_id: &str,
    sender_id: &str,
    lacked_mention: bool,
    is_id: fn(&str) -> bool,
) -> Option<String> {
    let room = access.find_room(room_id);
    let room_list = room.map(|(_, rules)| &rules.allow_from).filter(|list| !list.is_empty());
    let allowlist = room_list.unwrap_or(&access.allow_from);
    let requires_mention = room.is_none_or(|(_, rules)| rules.require_mention != Some(false));
    let is_listed = allowlist.contains(sender_id);
    if room.is_some() && is_listed && !(lacked_mention && requires_mention) {
        return None;
    }
    let mut change =
        format!("group add {}", room.map(|(current_id, _)| current_id).filter(|id| is_id(id)).unwrap_or(room_id));
    if lacked_mention || !requires_mention {
        change += " --no-mention";
    }
    if room_list.is_some() || !is_listed {
        let ids = allowlist.iter().map(|id| &*id.0).filter(|id| is_id(id)).chain((!is_listed).then_some(sender_id));
        change += &format!(" --allow {}", ids.collect::<Vec<_>>().join(","));
    }
    Some(change)
}
