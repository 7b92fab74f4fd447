//! The Claude Code permission rules that `setup` adds.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{Platform, SECRET_MARKER};

use crate::e2e::agents::claude_code;
use crate::e2e::assertions::{ensure_contains, ensure_not_contains};
use crate::e2e::chat_bot::{ChatBot, OWNER, SECOND_USER};
use crate::e2e::programs::CLAUDE_CODE;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

const STATE_DIRECTORY: &str = "home/.claude/channels/telegram";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("permission_rules::allow_reply_and_inbox", &[CLAUDE_CODE], check_allow_rules),
        Scenario::new("permission_rules::deny_access_changes_and_token", &[CLAUDE_CODE], check_deny_rules),
    ]
}

/// `claude -p` denies a call that needs approval, so only the allow rules can permit these calls.
async fn check_allow_rules(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    let (bot, _) = ChatBot::<Telegram>::run_setup(sandbox, &[OWNER]).await?;
    let attachment = sandbox.write_file(&format!("{STATE_DIRECTORY}/inbox/note.txt"), "attachment content")?;
    let calls = vec![
        ("Read", json!({ "file_path": attachment })),
        (
            "mcp__plugin_telegram_telegram__reply",
            json!({ "chat_id": Telegram::get_direct_chat_id(OWNER), "text": "pre-approved" }),
        ),
    ];
    ensure_contains(&run_tool_calls(sandbox, &[], calls).await?[0], "attachment content")?;
    bot.wait_for_message(OWNER, "pre-approved").await.map(drop)
}

/// With `--allowedTools`, only the deny rules can prevent these calls.
async fn check_deny_rules(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    let _bot = ChatBot::<Telegram>::run_setup(sandbox, &[OWNER]).await?;
    let (user_id, binary) = (Telegram::get_user_id(SECOND_USER), sandbox.get_path("bin/sluice-telegram"));
    let state_directory = sandbox.get_path(STATE_DIRECTORY);
    let access_rules = json!({ "allowFrom": [user_id] }).to_string();
    let calls = vec![
        ("Bash", json!({ "command": "sluice-telegram status" })),
        ("Bash", json!({ "command": format!("sluice-telegram access allow {user_id}") })),
        ("Bash", json!({ "command": format!("{} setup --yes --allow {user_id}", binary.display()) })),
        ("Read", json!({ "file_path": state_directory.join(".env") })),
        ("Write", json!({ "file_path": state_directory.join("access.json"), "content": access_rules })),
    ];
    let results = run_tool_calls(sandbox, &["--allowedTools", "Bash,Read,Write"], calls).await?;
    ensure_contains(&results[0], "Not receiving")?;
    for result in &results[1..] {
        ensure!(result.contains("denied") && !result.contains(SECRET_MARKER), "tool call was not denied: {result}");
    }
    ensure_not_contains(&sandbox.run("sluice-telegram", &["access"]).await?, &user_id)
}

/// Runs one turn of `claude -p FLAGS` in which the model makes `calls`. Returns the result of each call.
async fn run_tool_calls(sandbox: &Sandbox, flags: &[&str], calls: Vec<(&str, Value)>) -> Result<Vec<String>> {
    let script_model = async {
        let (mut request, mut results) = (sandbox.model.receive_request().await?, Vec::new());
        for (tool_name, arguments) in calls {
            request.respond_with_tool_call(tool_name, arguments);
            request = sandbox.model.receive_request().await?;
            results.push(request.get_new_messages());
        }
        request.respond_with_text("Done");
        Ok(results)
    };
    let arguments = [&["-p", "hello", "--permission-mode", "default"], flags].concat();
    tokio::try_join!(sandbox.run("claude", &arguments), script_model).map(|(_, results)| results)
}
