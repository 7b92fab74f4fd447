//! What only Claude Code does under `sluice-host`: offered rules, questions, plans, background tasks and `/compact`.

use anyhow::{Result, ensure};
use serde_json::json;
use sluice_fakes::BotMessage;

use super::host::{finish_turn, start_turn};
use crate::e2e::agents::hosted::CLAUDE;
use crate::e2e::assertions::{ensure_contains, ensure_not_contains};
use crate::e2e::chat_bot::OWNER;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("host::claude::shows_progress_and_applies_grant", CLAUDE.programs, check_progress_and_grant),
        Scenario::new("host::claude::asks_question_and_presents_plan", CLAUDE.programs, check_question_and_plan),
        Scenario::new("host::claude::reports_background_task_and_compacts", CLAUDE.programs, check_background_task),
    ]
}

async fn check_progress_and_grant(sandbox: &mut Sandbox) -> Result<()> {
    let (bot, _host) = CLAUDE.start_with_bot(sandbox).await?;
    CLAUDE.respond_with_command(start_turn(sandbox, &bot, OWNER, "run-twice").await?, "echo line >> lines");
    let prompt = bot.wait_for_message(OWNER, "echo line >> lines").await?;
    let status = bot.wait_for_message(OWNER, "Waiting for approval").await?;
    ensure_contains(&status.text, "Bash: Run a step")?;
    ensure_not_contains(&status.text, "echo line")?;
    bot.click_button(OWNER, &prompt, "Allow for this session")?;
    CLAUDE.respond_with_command(sandbox.model.receive_request().await?, "echo line >> lines");
    finish_turn(&bot, OWNER, sandbox.model.receive_request().await?, "Both ran").await?;
    ensure_contains(&std::fs::read_to_string(sandbox.get_path("project/lines"))?, "line\nline\n")?;
    ensure_contains(&bot.wait_for_message(OWNER, "Finished in").await?.text, "2 steps")?;
    ensure!(!sandbox.get_path("project/.claude/settings.local.json").exists(), "the grant wrote a settings file");

    bot.send_direct_message(OWNER, "/new");
    bot.wait_for_message(OWNER, "starts a new session").await?;
    CLAUDE.respond_with_command(start_turn(sandbox, &bot, OWNER, "run-again").await?, "echo line >> lines");
    let is_new_prompt = |message: &BotMessage| message.id != prompt.id && message.text.contains("echo line >> lines");
    bot.wait_for_matching_message("a prompt in the new session", is_new_prompt).await.map(drop)
}

async fn check_question_and_plan(sandbox: &mut Sandbox) -> Result<()> {
    let (bot, _host) = CLAUDE.start_with_bot(sandbox).await?;
    for (command, expected) in [("/mode plan", "The mode is now plan"), ("/model sonnet", "The model is now sonnet")] {
        bot.send_direct_message(OWNER, command);
        bot.wait_for_message(OWNER, expected).await?;
    }
    let request = start_turn(sandbox, &bot, OWNER, "make-a-plan").await?;
    ensure_contains(&request.body["model"].to_string(), "sonnet")?;
    let conversation = request.get_conversation();
    let plan_path =
        conversation.split([' ', '`', '\\']).find(|word| word.contains("/plans/")).unwrap_or_default().to_owned();
    let options = ["Postgres", "SQLite"].map(|label| json!({ "label": label, "description": "A database" }));
    let question =
        json!({ "question": "Which database?", "header": "Database", "multiSelect": false, "options": options });
    request.respond_with_tool_call("AskUserQuestion", json!({ "questions": [question] }));
    bot.click_button(OWNER, &bot.wait_for_message(OWNER, "Which database?").await?, "SQLite")?;
    let request = sandbox.model.receive_request().await?;
    ensure_contains(&request.get_new_messages(), "SQLite")?;

    request.respond_with_tool_call("Write", json!({ "file_path": plan_path, "content": "Migrate the schema" }));
    sandbox.model.receive_request().await?.respond_with_tool_call("ExitPlanMode", json!({}));
    bot.click_button(OWNER, &bot.wait_for_message(OWNER, "Migrate the schema").await?, "Accept")?;
    CLAUDE.respond_with_command(sandbox.model.receive_request().await?, "touch after-plan");
    bot.click_button(OWNER, &bot.wait_for_message(OWNER, "touch after-plan").await?, "Allow")?;
    finish_turn(&bot, OWNER, sandbox.model.receive_request().await?, "Plan executed").await?;
    bot.send_direct_message(OWNER, "/status");
    let status = bot.wait_for_message(OWNER, "Mode: default").await?;
    ensure_contains(&status.text, "Context: ")
}

async fn check_background_task(sandbox: &mut Sandbox) -> Result<()> {
    let (bot, _host) = CLAUDE.start_with_bot(sandbox).await?;
    let input =
        json!({ "command": "touch started; until [ -e release ]; do sleep 0.1; done", "run_in_background": true });
    start_turn(sandbox, &bot, OWNER, "start-task").await?.respond_with_tool_call("Bash", input);
    bot.click_button(OWNER, &bot.wait_for_message(OWNER, "touch started").await?, "Allow")?;
    finish_turn(&bot, OWNER, sandbox.model.receive_request().await?, "Task started").await?;
    sandbox.write_file("project/release", "")?;
    finish_turn(&bot, OWNER, sandbox.model.receive_request().await?, "Task finished").await?;

    bot.send_direct_message(OWNER, "/compact");
    sandbox.model.receive_request().await?.respond_with_text("<summary>compacted-history</summary>");
    bot.wait_for_message(OWNER, "The session is compacted").await?;
    ensure_contains(&start_turn(sandbox, &bot, OWNER, "after-compact").await?.get_conversation(), "compacted-history")
}
