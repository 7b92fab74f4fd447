//! Detects whether the host processes events. Claude Code starts a channel server in every session, but listens only if
//! it was launched with the channel flag, and only its arguments show that. Some variables disable channels despite the flag.

use std::path::Path;

use anyhow::Result;

use crate::claude_code::mcp_config::find_server_names;
use crate::claude_code::settings::Settings;
use crate::model::process::{Role, RoleReason, RoleReasonCode};
use crate::state::env::Env;
use crate::state::{get_path_variable, read_text};
use crate::sys::os;

pub(crate) const CLAUDE_CODE: &str = "claude-code";
const APPROVED_FLAG: &str = "--channels";
pub(crate) const DEVELOPMENT_FLAG: &str = "--dangerously-load-development-channels";
/// Appears in the command line of a background session, in place of its launch flags.
const BACKGROUND_MARKER: &str = "bg-spare";

/// The values that enable a variable.
#[derive(Clone, Copy)]
enum EnabledBy {
    /// Including `0` and `false`.
    AnyValue,
    True,
}

const DISABLES_FEATURE_FLAGS: &str = "prevents Claude Code from fetching the feature flag that enables channels";
const SELECTS_PROVIDER: &str = "selects a provider that has no channels";
const DISABLING_VARIABLES: [(&str, EnabledBy, &str); 7] = [
    ("DISABLE_TELEMETRY", EnabledBy::AnyValue, DISABLES_FEATURE_FLAGS),
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", EnabledBy::AnyValue, DISABLES_FEATURE_FLAGS),
    ("DO_NOT_TRACK", EnabledBy::True, DISABLES_FEATURE_FLAGS),
    ("DISABLE_GROWTHBOOK", EnabledBy::True, DISABLES_FEATURE_FLAGS),
    ("CLAUDE_CODE_USE_BEDROCK", EnabledBy::True, SELECTS_PROVIDER),
    ("CLAUDE_CODE_USE_VERTEX", EnabledBy::True, SELECTS_PROVIDER),
    ("CLAUDE_CODE_USE_FOUNDRY", EnabledBy::True, SELECTS_PROVIDER),
];

/// A variable that is set, and with which Claude Code discards the events of every channel.
pub(crate) struct DisablingVariable {
    pub name: &'static str,
    /// Completes the sentence "NAME is set, which …".
    pub effect: &'static str,
    /// Where the variable is set.
    pub source: String,
}

/// The `env` of `settings` overrides the environment.
pub(crate) fn find_disabling_variables(settings: &[Settings]) -> Vec<DisablingVariable> {
    let check_variable = |(name, enabled_by, effect): (&'static str, EnabledBy, &'static str)| {
        let find_in_file =
            |file: &Settings| Some((file.get_variable(name)?, format!("`env` in {}", file.path.display())));
        let in_file = settings.iter().rev().find_map(find_in_file);
        let (value, source) = in_file.or_else(|| Some((std::env::var(name).ok()?, "the environment".into())))?;
        let is_set = match enabled_by {
            EnabledBy::AnyValue => !value.is_empty(),
            EnabledBy::True => matches!(&*value.trim().to_lowercase(), "1" | "true" | "yes" | "on"),
        };
        is_set.then_some(DisablingVariable { name, effect, source })
    };
    DISABLING_VARIABLES.into_iter().filter_map(check_variable).collect()
}

/// The host's name for display. `client` is its `clientInfo.name`, where CodeBuddy Code puts the name under which this
/// server is configured.
pub(crate) fn identify_host(client: &str, server_names: &[&str]) -> String {
    // The host is the parent, or is behind a shell or a launcher.
    let is_under_codebuddy = || iterate_ancestors().take(3).any(|process| is_codebuddy(&process.command));
    match client {
        CLAUDE_CODE | "sluice-host" => client.into(),
        _ if is_under_codebuddy() => "CodeBuddy Code".into(),
        _ if server_names.contains(&client) => "an unidentified MCP client".into(),
        _ => client.into(),
    }
}

/// Whether the program, or the script that it interprets, is CodeBuddy Code.
fn is_codebuddy(command: &[String]) -> bool {
    let mut words = command.iter().filter(|word| !word.starts_with('-')).take(2);
    words.any(|word| matches!(&*get_lowercase_stem(Path::new(word)), "codebuddy" | "codebuddy-code" | "cbc"))
}

/// The parent process first.
fn iterate_ancestors() -> impl Iterator<Item = os::ProcessInfo> {
    std::iter::successors(os::get_process_info(std::process::id()), |process| os::get_process_info(process.parent?))
        .skip(1)
}

/// The PID of the host whose `clientInfo.name` is `client`.
pub(crate) fn find_host_pid(client: &str) -> Option<u32> {
    let claude = (client == CLAUDE_CODE).then(find_claude_process).flatten();
    claude.or_else(|| iterate_ancestors().next()).map(|process| process.pid)
}

/// Whether the host processes this channel's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activation {
    Enabled,
    /// The user did not ask for this channel in this session.
    Disabled,
    /// The user asked for a channel, but the host would discard this one's events.
    Discarding,
}

/// A process whose host would discard events is a listener, so that it queues them and notifies their senders.
pub(crate) fn detect_role(env: &Env, client: &str, platform: &str) -> Result<(Role, RoleReason)> {
    let parse_switch = |value: &str| match &*value.to_ascii_lowercase() {
        "on" | "1" | "true" => Ok(true),
        "off" | "0" | "false" => Ok(false),
        _ => Err("expected on or off"),
    };
    if let Some(is_on) = env.get_parsed("SLUICE_CHANNEL", parse_switch)? {
        let (role, value) = if is_on { (Role::Session, "on") } else { (Role::Standby, "off") };
        return Ok((role, RoleReason::new(RoleReasonCode::EnvOverride, format!("SLUICE_CHANNEL is {value}"))));
    }
    let (activation, message) = match client {
        CLAUDE_CODE => inspect_claude_code(platform),
        _ => (Activation::Enabled, format!("the host is {client}, not Claude Code")),
    };
    let (role, code) = match activation {
        Activation::Enabled => (Role::Session, RoleReasonCode::Other),
        Activation::Disabled => (Role::Standby, RoleReasonCode::Other),
        Activation::Discarding => (Role::Listener, RoleReasonCode::HostDiscardsEvents),
    };
    Ok((role, RoleReason::new(code, message)))
}

fn inspect_claude_code(platform: &str) -> (Activation, String) {
    let (activation, message) = match find_claude_arguments() {
        Some(arguments) => {
            let plugin = read_plugin_name();
            let server_names = match plugin {
                Some(_) => Vec::new(),
                None => find_server_names(&list_flag_values(&arguments, "--mcp-config")),
            };
            detect_activation(&arguments, platform, plugin.as_deref(), &server_names)
        }
        None => (Activation::Enabled, "Claude Code's arguments can't be read, so it may be listening".into()),
    };
    let settings: Vec<_> = Settings::load_all().into_iter().flatten().collect();
    match find_disabling_variables(&settings).first() {
        Some(DisablingVariable { name, effect, .. }) if activation == Activation::Enabled => {
            (Activation::Discarding, format!("{name} is set, which {effect}"))
        }
        _ => (activation, message),
    }
}

/// Whether `arguments` may enable this channel, and the reason. `plugin` is the plugin that started this process.
/// `server_names` are this server's names in the host's configuration, and empty if they are unknown.
fn detect_activation(
    arguments: &[String],
    platform: &str,
    plugin: Option<&str>,
    server_names: &[String],
) -> (Activation, String) {
    let name = plugin.unwrap_or(platform);
    let is_match = |entry: &&str| match entry.split_once(':') {
        Some(("plugin", id)) => id.split('@').next() == Some(name),
        Some(("server", server)) => server_names.iter().any(|own_name| own_name == server),
        _ => false,
    };
    let is_possible_match = |entry: &&str| {
        let server = entry.strip_prefix("server:").filter(|_| server_names.is_empty());
        server.is_some_and(|server| plugin.is_none() || server.contains(name))
    };

    let arguments = arguments.split(|argument| argument == "--").next().unwrap_or_default();
    let is_print_mode = arguments.iter().any(|argument| argument == "-p" || argument == "--print");
    let (mut enabled, development) =
        (list_channels(arguments, APPROVED_FLAG), list_channels(arguments, DEVELOPMENT_FLAG));
    if !is_print_mode {
        enabled.extend(&development);
    }
    let own_entry = match plugin {
        Some(plugin) => format!("plugin:{plugin}@sluice"),
        None => format!("server:{}", server_names.first().map_or(platform, String::as_str)),
    };
    if let Some(entry) = enabled.iter().copied().find(is_match) {
        (Activation::Enabled, format!("Claude Code was launched with {entry}"))
    } else if let Some(entry) = enabled.iter().copied().find(is_possible_match) {
        (Activation::Enabled, format!("Claude Code was launched with {entry}, which may be this server"))
    } else if development.iter().any(|entry| is_match(entry) || is_possible_match(entry)) {
        (Activation::Disabled, format!("Claude Code ignores {DEVELOPMENT_FLAG} under -p"))
    } else if let Some(entry) = enabled.iter().find(|entry| plugin.is_none() && entry.starts_with("server:")) {
        (Activation::Discarding, format!("it was launched with {entry}, and this channel needs {own_entry}"))
    } else {
        let message = format!("Claude Code was launched without this channel: add {DEVELOPMENT_FLAG} {own_entry}");
        (Activation::Disabled, message)
    }
}

/// The values after each occurrence of `flag`, up to the next option.
fn list_flag_values<'a>(arguments: &'a [String], flag: &str) -> Vec<&'a str> {
    let mut is_in_flag = false;
    let values = arguments.iter().filter_map(|argument| {
        if !argument.starts_with('-') {
            return is_in_flag.then_some(&**argument);
        }
        let (option, value) = argument.split_once('=').unwrap_or((argument, ""));
        is_in_flag = option == flag;
        is_in_flag.then_some(value)
    });
    values.collect()
}

fn list_channels<'a>(arguments: &'a [String], flag: &str) -> Vec<&'a str> {
    list_flag_values(arguments, flag).into_iter().flat_map(|value| value.split([',', ' '])).collect()
}

fn read_plugin_name() -> Option<String> {
    let manifest = read_text(&get_path_variable("CLAUDE_PLUGIN_ROOT")?.join(".claude-plugin/plugin.json")).ok()??;
    Some(serde_json::from_str::<serde_json::Value>(&manifest).ok()?["name"].as_str()?.to_owned())
}

fn find_claude_process() -> Option<os::ProcessInfo> {
    iterate_ancestors().take(32).find(|process| is_claude(&process.command))
}

/// The arguments with which the nearest ancestor that is Claude Code was launched.
fn find_claude_arguments() -> Option<Vec<String>> {
    let claude = find_claude_process()?;
    if claude.command.iter().any(|argument| argument.rsplit(' ').next().is_some_and(is_background_marker)) {
        return Some(read_background_flags().unwrap_or_default());
    }
    // Under Node, setting the process title overwrites the arguments.
    let is_title_set =
        claude.command.len() == 1 && claude.program.is_some_and(|program| get_lowercase_stem(&program) == "node");
    (!is_title_set).then_some(claude.command)
}

fn is_background_marker(word: &str) -> bool {
    word.trim_start_matches('-') == BACKGROUND_MARKER
}

/// The launch flags of a background session, from an undocumented file of its job.
fn read_background_flags() -> Option<Vec<String>> {
    let state = read_text(&get_path_variable("CLAUDE_JOB_DIR")?.join("state.json")).ok()??;
    serde_json::from_value(serde_json::from_str::<serde_json::Value>(&state).ok()?.get("respawnFlags")?.clone()).ok()
}

/// Matches the native executable by its name or versioned path, and the script that an interpreter runs.
fn is_claude(command: &[String]) -> bool {
    let is_claude_path = |word: &String| {
        let word = word.replace('\\', "/");
        get_lowercase_stem(Path::new(&word)) == "claude"
            || word.strip_prefix("claude ").is_some_and(is_background_marker)
            || word.contains("/claude/versions/")
            || word.contains("@anthropic-ai/claude-code")
    };
    let mut words = command.iter().filter(|word| !word.starts_with('-'));
    let is_path = |word: &&String| word.contains(['/', '\\']) && !word.contains(" -");
    words.next().is_some_and(is_claude_path) || words.next().filter(is_path).is_some_and(is_claude_path)
}

fn get_lowercase_stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split_arguments(line: &str) -> Vec<String> {
        line.replace("--dev", DEVELOPMENT_FLAG).split(' ').map(String::from).collect()
    }

    #[test]
    fn detect_activation_requires_flag_that_may_name_channel() {
        for (line, plugin, expected) in [
            ("claude", None, false),
            ("claude mcp list", Some("chat"), false),
            ("claude --channels plugin:chat@sluice", Some("chat"), true),
            ("claude --channels=plugin:other@x,plugin:chat@y", Some("chat"), true),
            ("claude --dev plugin:other@x plugin:chat@y --resume", None, true),
            ("claude --channels plugin:chatter@x", Some("chat"), false),
            ("claude --channels plugin:other@x --model plugin:chat@y", Some("chat"), false),
            ("claude --dev server:anything", None, true),
            ("claude --dev server:anything", Some("chat"), false),
            ("claude -p --dev plugin:chat@sluice", Some("chat"), false),
            ("claude -p --channels plugin:chat@sluice", Some("chat"), true),
            ("claude -- --channels plugin:chat@sluice", Some("chat"), false),
        ] {
            let (activation, _) = detect_activation(&split_arguments(line), "chat", plugin, &[]);
            assert_eq!(activation == Activation::Enabled, expected, "{line} as {plugin:?}");
        }
    }

    #[test]
    fn detect_activation_compares_known_server_names() {
        for (line, expected) in [
            ("claude --dev server:other server:hooks", Activation::Enabled),
            ("claude --dev server:other", Activation::Discarding),
            ("claude -p --dev server:hooks", Activation::Disabled),
            ("claude --dev plugin:other@x", Activation::Disabled),
        ] {
            assert_eq!(
                detect_activation(&split_arguments(line), "chat", None, &["hooks".into()]).0,
                expected,
                "{line}"
            );
        }
    }

    #[test]
    fn is_claude_recognizes_every_installation_method() {
        for line in [
            "claude -c",
            r"C:\bin\claude.exe",
            "/u/claude/versions/2.1.9",
            "node --x /n/@anthropic-ai/claude-code/cli.js",
        ] {
            assert!(is_claude(&split_arguments(line)), "{line}");
        }
        for line in ["sh -c sluice-chat", "sudo -u claude sluice-chat", "/home/claude/bin/wrapper"] {
            assert!(!is_claude(&split_arguments(line)), "{line}");
        }
    }
}
