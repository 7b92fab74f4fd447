//! The webhook's `setup` and slash commands, and through them the steps that every channel shares.

use std::fs;

use serde_json::json;

use super::{TOKEN, WebhookFixture};
use crate::support::{assert_contains, assert_not_contains};

fn create_installed_fixture() -> WebhookFixture {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.install_on_path();
    webhook
}

#[tokio::test]
async fn setup_generates_one_token_and_never_prints_it() {
    let mut webhook = create_installed_fixture();
    webhook.env.remove("WEBHOOK_TOKEN");
    let first = webhook.run(&["setup", "--yes"]).await;
    let token = webhook.run(&["access", "token"]).await;
    assert_not_contains(&(first + &webhook.run(&["setup", "--yes"]).await), &token);
    assert_eq!(webhook.read_state_file(".env"), format!("WEBHOOK_TOKEN={token}\n"));
}

#[tokio::test]
async fn setup_saves_an_exported_token_unchanged_or_rejects_it() {
    let mut webhook = create_installed_fixture();
    for token in ["abc #rest", "'quoted'", "\"open", "a' #b\" #c", "$HOME\\n"] {
        webhook.set_env("WEBHOOK_TOKEN", token);
        webhook.run(&["setup", "--yes"]).await;
        webhook.env.remove("WEBHOOK_TOKEN");
        assert_eq!(webhook.run(&["access", "token"]).await, token);
    }
    let saved = webhook.read_state_file(".env");
    webhook.set_env("WEBHOOK_TOKEN", "abc\nOTHER=1");
    assert_contains(&webhook.try_run(&["setup", "--yes"]).await.stderr, "contains a line break");
    assert_eq!(webhook.read_state_file(".env"), saved);
}

#[tokio::test]
async fn declined_prompts_change_no_files() {
    let webhook = create_installed_fixture();
    let mut terminal = webhook.spawn_in_terminal(&["setup"]);
    terminal.answer_prompt("Use the host", "").await;
    terminal.answer_prompt("Install the plugin", "perhaps").await;
    terminal.answer_prompt("Install the plugin", "n").await;
    terminal.answer_prompt("without asking?", "No").await;
    terminal.answer_prompt("reading secrets?", "n").await;
    terminal.wait_for_exit_code(0).await;
    assert_eq!(webhook.read_claude_calls(), [""; 0]);
    assert!(!webhook.root().join("home/.claude").exists());
}

#[cfg(feature = "host")]
#[tokio::test]
async fn setup_for_host_saves_agent_that_doctor_checks() {
    let mut webhook = WebhookFixture::new(&[]);
    let bin_directory = webhook.ensure_directory("host-bin");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_sluice-host"), bin_directory.join("sluice-host")).unwrap();
    webhook.set_env("PATH", bin_directory.display());
    let mut terminal = webhook.spawn_in_terminal(&["setup"]);
    terminal.wait_for_text("runs an agent for each chat").await;
    terminal.answer_prompt("Use the host", "y").await;
    terminal.answer_prompt("Which agent", "vim").await;
    terminal.answer_prompt("Which agent", "Gemini").await;
    let screen = terminal.wait_for_exit_code(0).await;
    assert_contains(&screen, "sluice-host --channels webhook --agent gemini");
    assert!(!webhook.root().join("home/.claude").exists());
    assert_contains(&webhook.run_doctor(1).await, "The agent gemini is not ready");

    crate::host::install_scripted_agents(&mut webhook);
    let search_path = format!("{}:{}", webhook.env["PATH"], bin_directory.display());
    webhook.set_env("PATH", search_path);
    webhook.run(&["setup", "--yes", "--agent", "claude"]).await;
    let permissions = &webhook.read_claude_settings()["permissions"];
    assert!(permissions["allow"].is_null());
    assert_contains(&permissions["deny"].to_string(), "sluice-webhook send");
    assert_not_contains(&webhook.run_doctor(0).await, "plugin");

    webhook.set_env("PATH", bin_directory.display());
    let output = webhook.run(&["setup", "--yes", "--plugin", "--no-permissions"]).await;
    assert_contains(&output, "--dangerously-load-development-channels");
}

#[tokio::test]
async fn setup_without_terminal_requires_yes() {
    let webhook = create_installed_fixture();
    let output = webhook.run_with_input(&["setup"], "y\ny\ny\n").await;
    assert_eq!(output.code, Some(2));
    assert_contains(&output.stderr, "--yes");
    assert!(!webhook.state_directory.exists());
}

#[tokio::test]
async fn setup_preserves_user_settings_and_leaves_invalid_ones_unmodified() {
    let webhook = create_installed_fixture();
    webhook.write_claude_settings("\u{feff}{\"theme\":\"dark\",\r\n\"permissions\":{\"allow\":[\"Bash(ls)\"]}}");
    webhook.run(&["setup", "--yes"]).await;
    let settings = webhook.read_claude_settings();
    assert_eq!((&settings["theme"], &settings["permissions"]["allow"][0]), (&json!("dark"), &json!("Bash(ls)")));
    for invalid_settings in ["{\"theme\":", "[]", r#"{"permissions":{"allow":"Bash"}}"#] {
        webhook.write_claude_settings(invalid_settings);
        let stderr = webhook.try_run(&["setup", "--yes"]).await.stderr;
        assert_contains(&stderr, "error: failed to ");
        assert_contains(&stderr, "settings.json: ");
        assert_eq!(fs::read_to_string(webhook.get_claude_settings_path()).unwrap(), invalid_settings);
    }
}

#[tokio::test]
async fn setup_reports_missing_or_failing_claude() {
    let mut webhook = create_installed_fixture();
    webhook.set_env("CLAUDE_REFUSAL", "blocked by policy");
    let output = webhook.try_run(&["setup", "--yes"]).await;
    assert_eq!(output.code, Some(1));
    assert_contains(&output.stderr, "`claude plugin marketplace add` failed: blocked by policy");
    fs::remove_file(webhook.ensure_directory("bin").join("claude")).unwrap();
    assert_contains(&webhook.run(&["setup", "--yes"]).await, "claude plugin install webhook@sluice");
}

#[tokio::test]
async fn slash_commands_change_access_and_show_no_secret() {
    let webhook = create_installed_fixture();
    let secret = webhook.run(&["access", "add", "ci"]).await;
    for arguments in ["token", "token ci", "'token'", "add other", "rotate ci"] {
        assert_contains(&webhook.run_slash_command("webhook:access", arguments).await, "in a terminal");
    }
    for (command, arguments) in [("webhook:access", ""), ("webhook:access", "-- token"), ("webhook:configure", "")] {
        let response = webhook.run_slash_command(command, arguments).await;
        assert!(!response.contains(TOKEN) && !response.contains(&secret), "{response}");
    }
    assert_contains(&webhook.run_slash_command("webhook:configure", "").await, "ci: bearer");
    assert_contains(&webhook.run_slash_command("webhook:access", "remove ci").await, "Removed ci");
    assert_contains(&webhook.run_with_input(&["hook"], "no JSON").await.stdout, r#""decision":"block""#);
}

#[tokio::test]
async fn slash_commands_are_refused_in_agent_of_host() {
    let mut webhook = create_installed_fixture();
    webhook.run(&["access", "add", "ci"]).await;
    webhook.set_env("SLUICE_HOSTED", "1");
    for (command, arguments) in [("webhook:access", "remove ci"), ("webhook:configure", "")] {
        assert_contains(&webhook.run_slash_command(command, arguments).await, "a chat cannot run this command");
    }
    assert_contains(&webhook.run(&["access"]).await, "ci: bearer");
}

#[tokio::test]
async fn misspelled_command_gets_suggestion() {
    let output = create_installed_fixture().try_run(&["docter"]).await;
    assert_eq!(output.code, Some(2));
    assert_contains(&output.stderr, "'doctor'");
}
