//! `/PLATFORM:access` and `/PLATFORM:configure` in Claude Code. A hook passes the arguments, and the response replaces
//! the prompt, so neither a shell nor the model is involved. As a `SessionStart` hook, the same command records the
//! session's ID.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use crate::claude_code::session_file::SessionFile;
use crate::cli::channel_setup::format_binary_name;
use crate::print_line;
use crate::state::StateDir;

#[derive(Default, Deserialize)]
#[serde(default)]
struct HookInput {
    hook_event_name: String,
    session_id: String,
    command_name: String,
    command_args: String,
}

/// Prints a slash command's error as a normal response, because the prompt reaches the model if the hook fails.
pub(super) fn handle_hook(platform: &str, secret_changes: &[&str]) -> Result<()> {
    let result = match read_hook_input() {
        Ok(input) if input.hook_event_name == "SessionStart" => {
            return SessionFile::new(&StateDir::locate(platform)?).write_session_id(&input.session_id);
        }
        input => input.and_then(|input| run_slash_command(input, platform, secret_changes)),
    };
    let reason = result.unwrap_or_else(|error| format!("error: {error:#}"));
    print_line!("{}", json!({ "decision": "block", "reason": reason }));
    Ok(())
}

fn read_hook_input() -> Result<HookInput> {
    let input = std::io::read_to_string(std::io::stdin())?;
    serde_json::from_str(&input).context("this command is for Claude Code's hook, whose JSON it reads")
}

fn run_slash_command(input: HookInput, platform: &str, secret_changes: &[&str]) -> Result<String> {
    let HookInput { command_name, command_args, .. } = input;
    let binary = format_binary_name(platform);
    // `sluice-host` sets the variable for its agents, whose slash commands come from a chat.
    ensure!(
        std::env::var_os("SLUICE_HOSTED").is_none(),
        "a chat cannot run this command. Run `{binary} access` or `{binary} status` in a terminal"
    );
    if command_name.ends_with("configure") {
        // The official plugins accept a token as the argument.
        let warning = (!command_args.trim().is_empty()).then(|| {
            "Nothing was saved: this command takes no arguments. If that was a token, Claude Code's history now has it, \
             so create a new one."
                .to_owned()
        });
        let hint = format!(
            "To set the channel up, run `{binary} setup` in a terminal. If nothing arrives, run `{binary} doctor`."
        );
        let parts =
            warning.into_iter().chain([capture_output(&["status".into()])?, capture_output(&["access".into()])?, hint]);
        return Ok(parts.collect::<Vec<_>>().join("\n\n"));
    }
    let arguments = shlex::split(&command_args).context("a quote is not closed")?;
    if let Some(change) = arguments.first() {
        ensure!(
            !secret_changes.contains(&&**change),
            "a secret must not get into this transcript. Run `{binary} access {change}` in a terminal"
        );
    }
    capture_output(&[vec!["access".into()], arguments].concat())
}

/// Runs this binary with `arguments`, so that a slash command has the same output as the terminal command.
fn capture_output(arguments: &[String]) -> Result<String> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.args(arguments).env("NO_COLOR", "1").stdin(Stdio::null()).output()?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned())
}
