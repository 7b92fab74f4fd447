//! An alert from Alertmanager through `sluice-host` and Claude Code to the Telegram fake, and a follow-up from the chat.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{Platform, UserMessage};

use super::codebuddy_alertmanager::{fire_alert, run_access_command, start_alertmanager};
use crate::e2e::agents::claude_code;
use crate::e2e::assertions::{ensure_contains, wait_for_text};
use crate::e2e::chat_bot::{ChatBot, OWNER};
use crate::e2e::programs::{ALERTMANAGER, CLAUDE_CODE};
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

pub fn list_scenarios() -> Vec<Scenario> {
    let programs = &[CLAUDE_CODE, ALERTMANAGER];
    vec![Scenario::new("alert_to_chat::chat_approves_command_and_follows_up", programs, check_round_trip)]
}

/// The first three commands are the recipe in `docs/alerts.md`.
async fn check_round_trip(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    let (bot, _) = ChatBot::<Telegram>::run_setup(sandbox, &[OWNER]).await?;
    let target = format!("telegram:{}", Telegram::get_user_id(OWNER));
    let token =
        run_access_command(sandbox, &["add", "alerts", "--scheme", "alertmanager", "--reply-to", &target]).await?;
    sandbox.spawn("sluice-host", &["--channels", "telegram,webhook", "--agent", "claude"])?;
    sandbox.wait_for_status("telegram", "Receiving").await?;
    sandbox.wait_for_status("webhook", "Receiving").await?;
    start_alertmanager(sandbox, &token).await?;
    fire_alert(sandbox).await?;

    let request = sandbox.model.receive_request().await?;
    ensure_contains(&request.get_new_messages(), "Volume-at-97-percent")?;
    let (chat_id, file) = (request.get_channel_attribute("chat_id")?, sandbox.get_path("project/approved"));
    request.respond_with_tool_call("Bash", json!({ "command": "touch approved", "description": "Create a file" }));
    let prompt = bot.wait_for_message(OWNER, "touch approved").await?;
    ensure_contains(&prompt.text, "DiskFull")?;
    ensure!(!file.exists(), "the command ran before it was approved");
    bot.click_button(OWNER, &prompt, "Allow")?;
    let request = sandbox.model.receive_request().await?;
    ensure!(file.exists(), "the approved command did not run: {}", request.get_new_messages());
    request.respond_with_text("Disk space was freed");
    let answer = bot.wait_for_message(OWNER, "Disk space was freed").await?;
    ensure_contains(&answer.text, "Alertmanager firing (1 alert): DiskFull")?;

    // The fake shows the answer before the server has stored its ID, which routes the follow-up.
    let has_queued_message = async || {
        let log: Vec<Value> = serde_json::from_str(&sandbox.run("sluice-telegram", &["log", "--json"]).await?)?;
        Ok(log.iter().any(|entry| entry["kind"] == "outbound" && entry["state"] == "queued").to_string())
    };
    wait_for_text("false", has_queued_message).await?;
    let follow_up = UserMessage::direct::<Telegram>(OWNER, "what about db2?");
    bot.fake.send_message(UserMessage { reply_to: Some(answer.id), ..follow_up });
    let request = sandbox.model.receive_request().await?;
    ensure_contains(&request.get_new_messages(), "what about db2?")?;
    ensure_contains(&request.get_conversation(), "Volume-at-97-percent")?;
    ensure!(request.get_channel_attribute("chat_id")? == chat_id, "the follow-up's chat_id is not {chat_id}");
    request.respond_with_text("db2 has enough space");
    ensure_contains(&bot.wait_for_message(OWNER, "db2 has enough space").await?.text, "DiskFull")
}
