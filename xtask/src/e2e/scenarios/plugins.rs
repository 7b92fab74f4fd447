//! Each plugin in Claude Code: validation, installation, the MCP handshake, standby and slash commands.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sluice_fakes::Platform;
use sluice_fakes::discord::Discord;
use sluice_fakes::slack::Slack;
use sluice_fakes::telegram::Telegram;

use crate::cargo;
use crate::e2e::agents::claude_code;
use crate::e2e::assertions::{ensure_contains, ensure_not_contains};
use crate::e2e::chat_bot::{ChatBot, OWNER};
use crate::e2e::programs::CLAUDE_CODE;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

pub fn list_scenarios() -> Vec<Scenario> {
    let mut scenarios = vec![
        Scenario::new("plugins::marketplace_is_valid", &[CLAUDE_CODE], check_marketplace),
        Scenario::new("plugins::webhook_installs_and_enters_standby", &[CLAUDE_CODE], check_webhook_plugin),
        Scenario::new("plugins::webhook_slash_commands_bypass_model", &[CLAUDE_CODE], check_webhook_slash_commands),
    ];
    scenarios.extend(list_chat_scenarios::<Telegram>());
    scenarios.extend(list_chat_scenarios::<Discord>());
    scenarios.extend(list_chat_scenarios::<Slack>());
    scenarios
}

fn list_chat_scenarios<P: Platform>() -> [Scenario; 2] {
    let name = P::NAME;
    [
        Scenario::new(format!("plugins::{name}_installs_and_enters_standby"), &[CLAUDE_CODE], check_chat_plugin::<P>),
        Scenario::new(format!("plugins::{name}_slash_command_pairs_sender"), &[CLAUDE_CODE], check_pairing::<P>),
    ]
}

async fn check_marketplace(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    validate_plugin(sandbox, &cargo::get_workspace_root().to_string_lossy()).await
}

async fn check_webhook_plugin(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    sandbox.run("sluice-webhook", &["setup", "--yes"]).await?;
    check_installation(sandbox, "webhook").await?;
    check_standby(sandbox, "webhook", async || sandbox.run("sluice-webhook", &["send", "queued"]).await.map(drop)).await
}

async fn check_webhook_slash_commands(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    sandbox.run("sluice-webhook", &["setup", "--yes"]).await?;
    ensure_contains(
        &run_slash_command(sandbox, "/webhook:access policy disabled").await?,
        "All requests are rejected",
    )?;
    ensure_contains(&run_slash_command(sandbox, "/webhook:configure").await?, "Policy: disabled")
}

async fn check_chat_plugin<P: Platform>(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    let (bot, _) = ChatBot::<P>::run_setup(sandbox, &[OWNER]).await?;
    check_installation(sandbox, P::NAME).await?;
    let send_event = async || {
        bot.send_direct_message(OWNER, "queued");
        Ok(())
    };
    check_standby(sandbox, P::NAME, send_event).await
}

async fn check_pairing<P: Platform>(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    let ((bot, _), name) = (ChatBot::<P>::run_setup(sandbox, &[]).await?, P::NAME);
    sandbox.spawn(&format!("sluice-{name}"), &["listen"])?;
    sandbox.wait_for_status(name, "Receiving").await?;
    bot.send_direct_message(OWNER, "hello");
    let instructions = bot.wait_for_message(OWNER, ":access pair").await?.text;
    ensure_contains(&run_slash_command(sandbox, instructions.lines().last().unwrap_or_default()).await?, "Paired")?;
    bot.wait_for_message(OWNER, "Paired").await?;
    let summary = run_slash_command(sandbox, &format!("/{name}:configure")).await?;
    ensure_contains(&summary, &format!("Paired: {}", P::get_user_id(OWNER)))
}

async fn validate_plugin(sandbox: &Sandbox, directory: &str) -> Result<()> {
    ensure_contains(&sandbox.run("claude", &["plugin", "validate", "--strict", directory]).await?, "Validation passed")
}

async fn check_installation(sandbox: &Sandbox, name: &str) -> Result<()> {
    let id = format!("{name}@sluice");
    let plugins: Vec<Value> = serde_json::from_str(&sandbox.run("claude", &["plugin", "list", "--json"]).await?)?;
    let plugin = plugins.iter().find(|plugin| plugin["id"] == id).with_context(|| format!("plugin {id} not found"))?;
    ensure!(plugin["enabled"] == true && plugin["errors"].is_null(), "plugin is disabled or has errors: {plugin}");
    validate_plugin(sandbox, plugin["installPath"].as_str().context("plugin has no installPath")?).await
}

/// Checks that `claude mcp list` and `claude -p` do not consume the event that `send_event` queues.
async fn check_standby(sandbox: &Sandbox, name: &str, send_event: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let mut listener = sandbox.spawn(&format!("sluice-{name}"), &["listen"])?;
    sandbox.wait_for_status(name, "Receiving").await?;
    send_event().await?;
    sandbox.wait_for_status(name, "1 event waiting").await?;
    listener.kill().await?;

    let servers = sandbox.run("claude", &["mcp", "list"]).await?;
    let server = servers.lines().find(|line| line.starts_with(&format!("plugin:{name}:{name}")));
    ensure_contains(server.with_context(|| format!("server {name} not found in:\n{servers}"))?, "Connected")?;
    let check_during_turn = async {
        let request = sandbox.model.receive_request().await?;
        ensure_contains(&request.body["tools"].to_string(), &format!("mcp__plugin_{name}_{name}__reply"))?;
        let status = sandbox.wait_for_status(name, "Claude Code was launched without this channel").await?;
        ensure_contains(&status, "Not receiving")?;
        request.respond_with_text("Done");
        Ok(())
    };
    tokio::try_join!(sandbox.run("claude", &["-p", "hello"]), check_during_turn)?;

    let log = sandbox.read_log("server")?;
    let sent_frames = log.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("--> ")?).ok());
    let initialize_results: Vec<_> =
        sent_frames.map(|mut frame| frame["result"].take()).filter(|it| it["capabilities"].is_object()).collect();
    // Claude Code registers no channel for a server that negotiates a later protocol revision.
    let is_channel = |result: &Value| {
        result["protocolVersion"] == "2025-11-25"
            && result["capabilities"]["experimental"]["claude/channel"] == json!({})
    };
    ensure!(
        initialize_results.len() == 2 && initialize_results.iter().all(is_channel),
        "expected 2 initialize results that declare a channel, got {initialize_results:?}"
    );
    ensure_not_contains(&log, "notifications/claude/channel")?;
    ensure_contains(&sandbox.run(&format!("sluice-{name}"), &["status"]).await?, "1 event waiting")
}

/// Returns the output of `command`, which must not cause a model request.
async fn run_slash_command(sandbox: &Sandbox, command: &str) -> Result<String> {
    let output = sandbox.run("claude", &["-p", command]).await;
    ensure!(sandbox.model.get_request_count() == 0, "{command} caused a model request");
    output
}
