//! A chat message through CodeBuddy Code to the model, with a relayed approval, a session grant and a reply.

use anyhow::{Result, ensure};
use serde_json::json;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{BotMessage, Platform};

use crate::e2e::agents::codebuddy;
use crate::e2e::assertions::{ensure_contains, wait_until};
use crate::e2e::chat_bot::{ChatBot, OWNER};
use crate::e2e::programs::CODEBUDDY_CODE;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;
use crate::e2e::terminal;

pub fn list_scenarios() -> Vec<Scenario> {
    vec![Scenario::new(
        "codebuddy_chat::message_gets_reply_and_grant_ends_with_session",
        &[CODEBUDDY_CODE],
        check_round_trip,
    )]
}

async fn check_round_trip(sandbox: &mut Sandbox) -> Result<()> {
    let bot = ChatBot::<Telegram>::configure(sandbox, &[OWNER]).await?;
    codebuddy::start_session(sandbox, Telegram::NAME, &[]).await?;
    bot.send_direct_message(OWNER, "Create the file");
    let mut request = sandbox.model.receive_request().await?;
    ensure_contains(&request.get_new_messages(), "Create the file")?;
    let chat_id = request.get_channel_attribute("chat_id")?;

    let file = sandbox.get_path("project/approved");
    let input = json!({ "command": "touch approved", "description": "Create a file" });
    request.respond_with_tool_call("Bash", input.clone());
    let prompt = bot.wait_for_message(OWNER, "touch approved").await?;
    ensure!(!file.exists(), "the command ran before it was approved");
    bot.click_button(OWNER, &prompt, "Allow for this session")?;
    request = sandbox.model.receive_request().await?;
    ensure!(file.exists(), "the approved command did not run: {}", request.get_new_messages());

    std::fs::remove_file(&file)?;
    request.respond_with_tool_call("Bash", input.clone());
    request = sandbox.model.receive_request().await?;
    ensure!(file.exists(), "the grant did not cover the second call: {}", request.get_new_messages());

    codebuddy::respond_with_reply(request, Telegram::NAME, &chat_id, "The file was created");
    bot.wait_for_message(OWNER, "The file was created").await?;
    sandbox.model.receive_request().await?.respond_with_text("Turn complete");
    terminal::wait_for_screen_text(sandbox, "Turn complete").await?;

    let sessions_directory = sandbox.get_path("home/.claude/channels/telegram/run/agent-sessions");
    let read_session_id = || {
        let mut paths = std::fs::read_dir(&sessions_directory).ok()?.flatten().map(|entry| entry.path());
        std::fs::read_to_string(
            paths.find(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] != b'.'))?,
        )
        .ok()
    };
    let first_session_id = read_session_id();
    terminal::submit_line(sandbox, "/clear", "/clear").await?;
    wait_until("the hook to report a new session", || read_session_id() != first_session_id).await?;
    // CodeBuddy can ignore a channel event that follows `/clear`, so this turn starts in the terminal.
    terminal::wait_for_screen_text(sandbox, "> /clear").await?;
    terminal::submit_line(sandbox, "Create it again", "Create it again").await?;
    sandbox.model.receive_request().await?.respond_with_tool_call("Bash", input);
    let is_new_prompt = |message: &BotMessage| message.id != prompt.id && message.text.contains("touch approved");
    bot.wait_for_matching_message("a prompt in the new session", is_new_prompt).await.map(drop)
}
