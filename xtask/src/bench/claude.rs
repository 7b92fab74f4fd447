//! A conversation with the real Claude Code and a mock model that answers at once, in the sandbox of the `e2e` task.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{Platform, UserMessage};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::sleep;

use super::Bench;
use super::chat::SILENCE;
use super::chat::fixture::{FIRST_USER, wait_for_message};
use super::input::generate_words;
use super::process::measure_repeatedly;
use super::table::{Column, Table, format_median, format_millis};
use super::target::Peer;
use crate::cargo::{self, FEATURES};
use crate::e2e::agents::claude_code;
use crate::e2e::build_namespace_command;
use crate::e2e::programs::{CLAUDE_CODE, Installer};
use crate::e2e::sandbox::{self, Sandbox, quote_path};

/// Each is measured after a short pause, and after `SILENCE`.
const FOLLOW_UP_COUNT: usize = 5;
/// The flags of the host's own connection that affect a turn.
const AGENT_FLAGS: &str = "-p --input-format stream-json --output-format stream-json --verbose \
                           --include-partial-messages --strict-mcp-config --permission-mode default";

/// Starts this program again in new namespaces, where it calls [`run_suite`].
pub async fn run_in_sandbox(bench: &Bench) -> Result<()> {
    let programs_directory = bench.options.programs.clone().unwrap_or(bench.target_directory.join("e2e-programs"));
    let installer = Installer::new(&programs_directory, Vec::new(), [CLAUDE_CODE].iter())?;
    let directory = TempDir::with_prefix_in("bench-", &bench.target_directory)?;
    sandbox::create_directory(directory.path(), &bench.binaries, &installer.install_all(&[CLAUDE_CODE]).await?)?;
    for feature in FEATURES {
        // The sandbox's launchers would log every frame.
        let launcher = directory.path().join("bin").join(cargo::format_binary_name(feature));
        std::fs::remove_file(&launcher)?;
        std::os::unix::fs::symlink(bench.binaries.get_path(feature)?, launcher)?;
    }
    let mut command = build_namespace_command()?;
    command.args(std::env::args_os().skip(1)).arg("--sandbox").arg(directory.path());
    let status = command.status().await.context("failed to run unshare")?;
    if !status.success() {
        bail!("the sandbox failed ({status}); its logs are in {}", directory.keep().display());
    }
    Ok(())
}

pub async fn run_suite(directory: &Path, peers: &[Peer]) -> Result<Table> {
    let mut sandbox = Sandbox::enter(directory.into()).await?;
    claude_code::configure(&mut sandbox)?;
    let script = quote_path(&cargo::get_workspace_root().join("contrib/claude-per-chat"))?;
    let build_host_command = |flag, value| vec!["sluice-host", "--channels", "telegram", flag, value];
    let mut bridges = vec![
        ("`--agent claude`", build_host_command("--agent", "claude")),
        ("`--exec`", build_host_command("--exec", &script)),
    ];
    let peers = peers.iter().filter(|peer| peer.kind == "claude");
    bridges.extend(peers.map(|peer| (&*peer.name, peer.command.iter().map(String::as_str).collect())));
    let mut table = Table::new(["The agent alone"].into_iter().chain(bridges.iter().map(|(name, _)| *name)));
    table.0[0].run_group("Conversation", async |column| measure_agent(&sandbox, column).await).await;
    for (index, ((_, command), column)) in bridges.iter().zip(&mut table.0[1..]).enumerate() {
        let user = FIRST_USER + index as u32;
        column.run_group("Conversation", async |it| measure_bridge(&mut sandbox, command, user, it).await).await;
    }
    Ok(table)
}

async fn measure_agent(sandbox: &Sandbox, column: &mut Column) -> Result<()> {
    let mut command = sandbox.build_command("claude", &AGENT_FLAGS.split(' ').collect::<Vec<_>>());
    let mut agent = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let (mut stdin, stdout) = agent.stdin.take().zip(agent.stdout.take()).context("the agent has no pipes")?;
    let mut lines = BufReader::new(stdout).lines();
    let run_turn = async |text: &str, answer: &str| {
        let frame = json!({ "type": "user", "message": { "role": "user", "content": text } });
        stdin.write_all(format!("{frame}\n").as_bytes()).await?;
        loop {
            let frame: Value = serde_json::from_str(&lines.next_line().await?.context("the agent exited")?)?;
            if frame["type"] == "result" {
                ensure!(frame["result"] == answer, "unexpected result: {frame}");
                return Ok(());
            }
        }
    };
    measure_conversation(sandbox, run_turn, column).await
}

/// `command` connects a Telegram bot to Claude Code, for the direct chat of `user`.
async fn measure_bridge(sandbox: &mut Sandbox, command: &[&str], user: u32, column: &mut Column) -> Result<()> {
    let fake = Telegram::start().await;
    fake.get_env().into_iter().for_each(|(name, value)| sandbox.set_env(name, value));
    sandbox.set_env("TELEGRAM_CHAT_ID", Telegram::get_direct_chat_id(user));
    sandbox.set_env("TELEGRAM_STATE_DIR", sandbox.get_path(&format!("home/telegram-{user}")).display().to_string());
    sandbox.run("sluice-telegram", &["access", "allow", &Telegram::get_user_id(user)]).await?;
    let mut bridge = sandbox.build_command(command[0], &command[1..]);
    let _bridge = bridge.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    // A bridge may discard the result of its first poll.
    fake.state().wait_for(|state| (state.receive_count > 0).then_some(())).await;
    sleep(Duration::from_secs(1)).await;
    let run_turn = async |text: &str, answer: &str| {
        fake.send_message(UserMessage::direct::<Telegram>(user, text));
        wait_for_message(&fake, answer).await.map(drop)
    };
    measure_conversation(sandbox, run_turn, column).await
}

/// `run_turn` sends a message, and waits for the answer that the mock model gives.
async fn measure_conversation(
    sandbox: &Sandbox,
    mut run_turn: impl AsyncFnMut(&str, &str) -> Result<()>,
    column: &mut Column,
) -> Result<()> {
    let durations = measure_repeatedly(1 + 2 * FOLLOW_UP_COUNT as u64, async |index| {
        let (text, answer) = (format!("Question {index}: {}?", generate_words(120, index)), format!("Answer {index}."));
        let respond = async {
            let request = sandbox.model.receive_request().await?;
            ensure!(request.get_conversation().contains("Question 0"), "message {index} started a new conversation");
            request.respond_with_text(&answer);
            Ok(())
        };
        // The short pause is long enough for Telegram's rate limit of one chat, and for the agent to become idle.
        sleep(if index > FOLLOW_UP_COUNT as u64 { SILENCE } else { Duration::from_millis(1100) }).await;
        let start = Instant::now();
        tokio::try_join!(run_turn(&text, &answer), respond).map(|_| start.elapsed())
    });
    let durations = durations.await?;
    column.set_cell("First message to its complete answer", format_millis(durations[0]));
    for (pause, samples) in ["1 s", "3 s"].into_iter().zip(durations[1..].chunks(FOLLOW_UP_COUNT)) {
        column.set_cell(format!("Follow-up after {pause} to its complete answer"), format_median(samples.to_vec()));
    }
    Ok(())
}
