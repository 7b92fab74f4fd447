//! The chat plugins' hooks in an interactive Claude Code session.
//!
//! Offline, Claude Code discards channel events, so each turn starts by typing the event's tag as a prompt.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sluice_fakes::Platform;
use sluice_fakes::telegram::Telegram;

use crate::e2e::agents::claude_code;
use crate::e2e::assertions::{ensure_contains, ensure_not_contains, wait_for_text};
use crate::e2e::chat_bot::{ChatBot, OWNER};
use crate::e2e::mock_model::ModelRequest;
use crate::e2e::programs::CLAUDE_CODE;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;
use crate::e2e::terminal;

const REPLY_TOOL: &str = "mcp__plugin_telegram_telegram__reply";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("hooks::question_is_answered_from_chat", &[CLAUDE_CODE], check_question),
        Scenario::new("hooks::missing_reply_is_requested_once", &[CLAUDE_CODE], check_missing_reply),
        Scenario::new("hooks::stop_prevents_next_command", &[CLAUDE_CODE], check_stop),
        Scenario::new("hooks::long_turn_shows_progress", &[CLAUDE_CODE], check_progress),
    ]
}

async fn check_question(sandbox: &mut Sandbox) -> Result<()> {
    let bot = start_session(sandbox).await?;
    let options = ["Postgres", "SQLite"].map(|label| json!({ "label": label, "description": "A database" }));
    let question =
        json!({ "question": "Which database?", "header": "Database", "multiSelect": false, "options": options });
    let request = start_turn(sandbox, &bot, "ask-question").await?;
    request.respond_with_tool_call("AskUserQuestion", json!({ "questions": [question] }));
    bot.click_button(OWNER, &bot.wait_for_message(OWNER, "Which database?").await?, "SQLite")?;
    let tool_result = sandbox.model.receive_request().await?.get_new_messages();
    ensure_not_contains(&tool_result, "Postgres")?;
    ensure_not_contains(&tool_result, r#""is_error":true"#)?;
    ensure_contains(&tool_result, "SQLite")
}

async fn check_missing_reply(sandbox: &mut Sandbox) -> Result<()> {
    const TERMINAL_TEXT: &str = "Terminal-only output";
    let bot = start_session(sandbox).await?;
    start_turn(sandbox, &bot, "omit-reply-once").await?.respond_with_text(TERMINAL_TEXT);
    let reminder = sandbox.model.receive_request().await?;
    ensure_contains(&reminder.get_new_messages(), "Nothing was sent to Telegram")?;
    reminder.respond_with_tool_call(
        REPLY_TOOL,
        json!({ "chat_id": Telegram::get_direct_chat_id(OWNER), "text": "Late reply" }),
    );
    bot.wait_for_message(OWNER, "Late reply").await?;
    sandbox.model.receive_request().await?.respond_with_text("First turn complete");
    terminal::wait_for_screen_text(sandbox, "First turn complete").await?;

    start_turn(sandbox, &bot, "omit-reply-twice").await?.respond_with_text(TERMINAL_TEXT);
    sandbox.model.receive_request().await?.respond_with_text(TERMINAL_TEXT);
    bot.wait_for_message(OWNER, "The turn ended with no reply").await?;
    ensure!(!sandbox.model.has_pending_request().await, "the model received a second reminder");
    ensure_not_contains(&bot.fake.state().read(|state| format!("{:?}", state.bot_messages)), TERMINAL_TEXT)
}

async fn check_stop(sandbox: &mut Sandbox) -> Result<()> {
    let bot = start_session(sandbox).await?;
    start_turn(sandbox, &bot, "create-files")
        .await?
        .respond_with_tool_call("Bash", json!({ "command": "touch before" }));
    let request = sandbox.model.receive_request().await?;
    ensure!(
        sandbox.get_path("project/before").exists(),
        "the command before /stop failed: {}",
        request.get_new_messages()
    );
    bot.send_direct_message(OWNER, "/stop");
    bot.wait_for_message(OWNER, "Stopping the turn").await?;
    request.respond_with_tool_call("Bash", json!({ "command": "touch after" }));
    bot.wait_for_message(OWNER, "was not run").await?;
    // The next request belongs to the next turn, so the stopped turn made no further request.
    ensure_contains(&start_turn(sandbox, &bot, "next-turn").await?.get_new_messages(), "next-turn")?;
    ensure!(!sandbox.get_path("project/after").exists(), "the command after /stop was run");
    Ok(())
}

async fn check_progress(sandbox: &mut Sandbox) -> Result<()> {
    let bot = start_session(sandbox).await?;
    let input = json!({ "command": "until [ -e release ]; do sleep 0.1; done", "description": "Wait for the release" });
    start_turn(sandbox, &bot, "long-turn").await?.respond_with_tool_call("Bash", input);
    let status = bot.wait_for_message(OWNER, "Bash: Wait for the release").await?;
    ensure_not_contains(&status.text, "sleep")?;
    ensure!(status.buttons.iter().any(|(label, _)| label.contains("Stop")), "the status message has no Stop button");
    sandbox.write_file("project/release", "")?;
    let reply = json!({ "chat_id": Telegram::get_direct_chat_id(OWNER), "text": "Released" });
    sandbox.model.receive_request().await?.respond_with_tool_call(REPLY_TOOL, reply);
    sandbox.model.receive_request().await?.respond_with_text("Turn complete");
    bot.wait_for_message(OWNER, "Released").await?;
    ensure!(bot.wait_for_message(OWNER, "Finished in").await?.id == status.id, "the summary is a new message");
    Ok(())
}

/// Starts Claude Code with the launch command that `setup` prints.
async fn start_session(sandbox: &mut Sandbox) -> Result<ChatBot<Telegram>> {
    claude_code::configure(sandbox)?;
    let (bot, launch_command) = ChatBot::run_setup(sandbox, &[OWNER]).await?;
    // The server would otherwise keep its events queued, because it detects that Claude Code discards them.
    sandbox.set_env("SLUICE_CHANNEL", "on");
    terminal::start_session(sandbox, &format!("{launch_command} --allowedTools Bash --permission-mode default"))
        .await?;
    sandbox.wait_for_status("telegram", "SLUICE_CHANNEL is on").await?;
    terminal::wait_for_screen_text(sandbox, "for shortcuts").await?;
    Ok(bot)
}

/// Sends `text` from the owner, and returns the first model request of its turn.
async fn start_turn(sandbox: &Sandbox, bot: &ChatBot<Telegram>, text: &str) -> Result<ModelRequest> {
    bot.send_direct_message(OWNER, text);
    // The server may still be writing the last line.
    let read_complete_lines =
        async || Ok(sandbox.read_log("server")?.rsplit_once('\n').unwrap_or_default().0.to_owned());
    let log = wait_for_text(text, read_complete_lines).await?;
    let frame = log.lines().filter_map(|line| line.strip_prefix("--> ")).find(|frame| frame.contains(text));
    let event = serde_json::from_str::<Value>(frame.context("the server did not send the event")?)?["params"].take();
    let tag = sluice_host::event::render_tag(&serde_json::from_value(event)?, "plugin:telegram:telegram", None);
    terminal::submit_line(sandbox, &tag.replace('\n', ""), text).await?;
    sandbox.model.receive_request().await
}
