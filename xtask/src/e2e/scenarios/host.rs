//! Each real agent under `sluice-host`, driven from the Telegram fake.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{BotMessage, File, FileKind, Platform, UserMessage};

use crate::e2e::agents::hosted::{HOSTED_AGENTS, HostedAgent};
use crate::e2e::assertions::{ensure_contains, ensure_not_contains, run_with_timeout, wait_until};
use crate::e2e::chat_bot::{ChatBot, OWNER, SECOND_USER};
use crate::e2e::mock_model::ModelRequest;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

pub fn list_scenarios() -> Vec<Scenario> {
    let list_for_agent = |agent: &'static HostedAgent| {
        let (name, programs) = (|case: &str| format!("host::{}::{case}", agent.name), agent.programs);
        [
            Scenario::new(name("runs_only_approved_command"), programs, async move |it| {
                check_approvals(it, agent).await
            }),
            Scenario::new(name("stop_ends_command_of_one_chat"), programs, async move |it| check_stop(it, agent).await),
            Scenario::new(name("session_survives_restart_and_kill"), programs, async move |it| {
                check_resume(it, agent).await
            }),
            Scenario::new(name("exchanges_files_with_chat"), programs, async move |it| check_files(it, agent).await),
        ]
    };
    HOSTED_AGENTS.into_iter().flat_map(list_for_agent).collect()
}

/// Sends `text` from `user`, and returns the first model request of its turn.
pub async fn start_turn(sandbox: &Sandbox, bot: &ChatBot<Telegram>, user: u32, text: &str) -> Result<ModelRequest> {
    bot.send_direct_message(user, text);
    let request = sandbox.model.receive_request().await?;
    ensure_contains(&request.get_conversation(), text)?;
    Ok(request)
}

/// Answers `request` with `text`, and waits until `user` has received it.
pub async fn finish_turn(bot: &ChatBot<Telegram>, user: u32, request: ModelRequest, text: &str) -> Result<()> {
    request.respond_with_text(text);
    bot.wait_for_message(user, text).await.map(drop)
}

async fn check_approvals(sandbox: &mut Sandbox, agent: &HostedAgent) -> Result<()> {
    let (bot, _host) = agent.start_with_bot(sandbox).await?;
    let request = start_turn(sandbox, &bot, OWNER, "first-message").await?;
    ensure_contains(&request.body.to_string(), "Telegram messages arrive as")?;
    agent.respond_with_command(request, "touch approved");
    let prompt = bot.wait_for_message(OWNER, "touch approved").await?;
    ensure!(!sandbox.get_path("project/approved").exists(), "the command ran before it was approved");
    bot.click_button(OWNER, &prompt, "Allow")?;
    let request = sandbox.model.receive_request().await?;
    ensure!(
        sandbox.get_path("project/approved").exists(),
        "the approved command did not run: {}",
        request.get_new_messages()
    );
    finish_turn(&bot, OWNER, request, "First answer").await?;

    agent.respond_with_command(start_turn(sandbox, &bot, OWNER, "second-message").await?, "touch denied");
    let prompt = bot.wait_for_message(OWNER, "touch denied").await?;
    let request_id =
        prompt.text.split("\"no ").nth(1).and_then(|rest| rest.split('"').next()).context("no request ID")?;
    bot.send_direct_message(OWNER, &format!("no {request_id} wrong-directory"));
    // An agent that continues after a denial asks the model once before it gets the reason.
    let mut request = sandbox.model.receive_request().await?;
    if !request.get_conversation().contains("wrong-directory") {
        request.respond_with_text("Denied without a reason");
        request = sandbox.model.receive_request().await?;
    }
    ensure_contains(&request.get_conversation(), "wrong-directory")?;
    finish_turn(&bot, OWNER, request, "Second answer").await?;
    ensure!(!sandbox.get_path("project/denied").exists(), "the denied command ran");
    let is_answer = |message: &&BotMessage| message.text.contains("First answer");
    let answer_count = bot.fake.state().read(|state| state.bot_messages.iter().filter(is_answer).count());
    ensure!(answer_count == 1, "the answer was sent {answer_count} times");
    Ok(())
}

async fn check_stop(sandbox: &mut Sandbox, agent: &HostedAgent) -> Result<()> {
    let (bot, _host) = agent.start_with_bot(sandbox).await?;
    let is_command_running = || list_processes().any(|process| process.command_line == "tail\0-f\0created\0");
    let request = start_turn(sandbox, &bot, OWNER, "owner-message").await?;
    let concurrent_request = start_turn(sandbox, &bot, SECOND_USER, "second-user-message").await?;
    ensure_not_contains(&concurrent_request.get_conversation(), "owner-message")?;
    agent.respond_with_command(request, "touch created && tail -f created");
    bot.click_button(OWNER, &bot.wait_for_message(OWNER, "tail -f created").await?, "Allow")?;
    wait_until("the command to start", is_command_running).await?;
    finish_turn(&bot, SECOND_USER, concurrent_request, "Concurrent answer").await?;
    // Codex leaves a slow command running and asks the model again.
    let _pending_request = if agent.name == "codex" { Some(sandbox.model.receive_request().await?) } else { None };
    ensure!(is_command_running(), "the command ended before /stop");

    bot.send_direct_message(OWNER, "/stop");
    bot.wait_for_message(OWNER, "Stopped").await?;
    wait_until("the command to end", || !is_command_running()).await?;
    finish_turn(&bot, OWNER, start_turn(sandbox, &bot, OWNER, "after-stop").await?, "Answer after the stop").await
}

async fn check_resume(sandbox: &mut Sandbox, agent: &HostedAgent) -> Result<()> {
    let (bot, mut host) = agent.start_with_bot(sandbox).await?;
    finish_turn(&bot, OWNER, start_turn(sandbox, &bot, OWNER, "before-restart").await?, "First answer").await?;
    let host_id = host.id().context("the host has exited")?;
    sandbox.run("sh", &["-c", &format!("kill -TERM {host_id}")]).await?;
    run_with_timeout("the host to exit", host.wait()).await??;

    let host = agent.start_host(sandbox).await?;
    let request = start_turn(sandbox, &bot, OWNER, "after-restart").await?;
    ensure_contains(&request.get_conversation(), "before-restart")?;
    request.respond_with_text("Second answer");
    let answer = bot.wait_for_message(OWNER, "Second answer").await?;
    ensure!(answer.text == "Second answer", "the answer includes replayed history: {}", answer.text);

    let _unanswered_request = start_turn(sandbox, &bot, OWNER, "during-kill").await?;
    let is_agent =
        |process: &Process| Some(process.parent_id) == host.id() && !process.command_line.contains("sluice-telegram");
    let agent_id = list_processes().find(is_agent).context("the host has no agent")?.id;
    sandbox.run("sh", &["-c", &format!("kill -KILL -{agent_id}")]).await?;
    bot.click_button(OWNER, &bot.wait_for_message(OWNER, "The turn was interrupted").await?, "Continue")?;
    let request = sandbox.model.receive_request().await?;
    ensure_contains(&request.get_conversation(), "before-restart")?;
    ensure_contains(&request.get_conversation(), "Your last turn was interrupted")?;
    finish_turn(&bot, OWNER, request, "Continued answer").await?;

    bot.send_direct_message(OWNER, "/status");
    bot.wait_for_message(OWNER, "In a terminal: cd ").await?;
    bot.send_direct_message(OWNER, "/new");
    bot.wait_for_message(OWNER, "starts a new session").await?;
    ensure_not_contains(&start_turn(sandbox, &bot, OWNER, "after-new").await?.get_conversation(), "before-restart")
}

async fn check_files(sandbox: &mut Sandbox, agent: &HostedAgent) -> Result<()> {
    let (bot, _host) = agent.start_with_bot(sandbox).await?;
    sandbox.write_file("project/report.txt", "report content")?;
    let file = Some(File { kind: FileKind::Document, name: "notes.txt".into(), bytes: b"attachment-content".into() });
    let message_id = bot.fake.send_message(UserMessage { file, ..UserMessage::direct::<Telegram>(OWNER, "read this") });
    let call_tool = async |request: ModelRequest, tool: &str, arguments| {
        request.respond_with_tool_call(&format!("{}{tool}", agent.channel_tool_prefix), arguments);
        receive_request_after_approval(sandbox, &bot).await
    };
    let arguments = json!({ "chat_id": Telegram::get_direct_chat_id(OWNER), "message_id": message_id });
    let request = call_tool(sandbox.model.receive_request().await?, "download_attachment", arguments).await?;
    let inbox = fs::read_dir(sandbox.get_path("home/.claude/channels/telegram/inbox"));
    let entry = inbox.ok().and_then(|mut entries| entries.next());
    let path = entry.with_context(|| format!("nothing was downloaded: {}", request.get_new_messages()))??.path();
    let request = call_tool(request, "read_event_file", json!({ "path": path })).await?;
    ensure_contains(&request.get_conversation(), "attachment-content")?;
    let request = call_tool(request, "send_files", json!({ "files": ["report.txt"] })).await?;
    finish_turn(&bot, OWNER, request, "Final answer").await?;
    let is_report = |message: &BotMessage| message.file.as_ref().is_some_and(|(_, bytes)| bytes == "report content");
    ensure!(bot.fake.state().read(|state| state.bot_messages.iter().any(is_report)), "the file was not sent");
    Ok(())
}

/// Some agents ask before they call an MCP tool.
async fn receive_request_after_approval(sandbox: &Sandbox, bot: &ChatBot<Telegram>) -> Result<ModelRequest> {
    let earlier_count = bot.fake.state().read(|state| state.bot_messages.len());
    let is_prompt = |message: &&BotMessage| message.buttons.iter().any(|(label, _)| label == "Allow");
    let prompt =
        bot.fake.state().wait_for(|state| state.bot_messages.iter().skip(earlier_count).find(is_prompt).cloned());
    tokio::select! {
        request = sandbox.model.receive_request() => return request,
        prompt = prompt => bot.click_button(OWNER, &prompt, "Allow")?,
    }
    sandbox.model.receive_request().await
}

struct Process {
    id: u32,
    parent_id: u32,
    /// Each argument is followed by a NUL.
    command_line: String,
}

/// Lists the processes of the scenario's PID namespace.
fn list_processes() -> impl Iterator<Item = Process> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let read_file = |name: &str| fs::read_to_string(entry.path().join(name)).ok();
        let parent_id = read_file("stat")?.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some(Process { id: entry.file_name().to_str()?.parse().ok()?, parent_id, command_line: read_file("cmdline")? })
    })
}
