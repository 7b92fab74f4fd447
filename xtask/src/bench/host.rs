//! The host's suite, with the Telegram fake and the scripted agents.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{Platform, UserMessage};
use tokio::process::Command;
use tokio::time::sleep;

use super::Bench;
use super::chat::fixture::{FIRST_USER, prepare_environment, wait_for_message};
use super::input::generate_words;
use super::process::{format_resident_memory, measure_repeatedly};
use super::table::{Column, Table, format_median, format_millis, format_size};

const AGENTS: [(&str, [&str; 2]); 2] =
    [("stream-json", ["--agent", "claude"]), ("ACP", ["--agent-command", "acp-agent"])];
const CONVERSATION_COUNT: u32 = 100;

pub async fn run_suite(bench: &Bench) -> Result<Table> {
    let mut table = Table::new(AGENTS.map(|(protocol, _)| protocol));
    for ((_, flags), column) in AGENTS.into_iter().zip(&mut table.0) {
        column.run_group("Host", async |column| measure_host(bench, flags, column).await).await;
    }
    Ok(table)
}

/// The scripted agents answer at once, so each time is that of the host, the channel and the fake.
async fn measure_host(bench: &Bench, flags: [&str; 2], column: &mut Column) -> Result<()> {
    let telegram = bench.get_sluice(Telegram::NAME)?;
    let (fake, environment) = prepare_environment::<Telegram>(&telegram, CONVERSATION_COUNT).await?;
    let agents_directory = environment.get_path("agents");
    sluice_fakes::agent::install_agents(&agents_directory, &[]);
    let mut command = Command::new(bench.binaries.get_path("host")?);
    command.args(["--channels", Telegram::NAME, "--max-agents", &CONVERSATION_COUNT.to_string()]).args(flags);
    command.envs(environment.env.iter().cloned()).env("HOME", environment.get_path("home")).env("NO_PROXY", "*");
    command.env("PATH", format!("{}:/usr/bin:/bin", agents_directory.display()));
    let start = Instant::now();
    let mut host = command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    let pid = host.id().context("the host has exited")?;
    measure_answer(&fake, FIRST_USER, "first").await?;
    column.set_cell("Spawn to the first answer", format_millis(start.elapsed()));

    let mut first_answer_times = Vec::new();
    for live_count in 2..=CONVERSATION_COUNT {
        first_answer_times.push(measure_answer(&fake, FIRST_USER + live_count - 1, "hello").await?);
        if [CONVERSATION_COUNT / 10, CONVERSATION_COUNT].contains(&live_count) {
            column.set_cell(format!("The host's memory, {live_count} live conversations"), format_resident_memory(pid));
        }
    }
    column.set_cell("First message of a conversation to its answer", format_median(first_answer_times));
    // Each follow-up is in another chat, to stay under the rate limit of one.
    let mut users = FIRST_USER..;
    for size in [200, 2_000] {
        let durations = measure_repeatedly(21, async |seed| {
            sleep(Duration::from_millis(50)).await;
            measure_answer(&fake, users.next().unwrap_or_default(), generate_words(size, seed).trim()).await
        });
        let row = format!("Follow-up of {} to its complete answer", format_size(size));
        column.set_result(row, durations.await.map(format_median));
    }
    Ok(host.kill().await?)
}

/// Measures the time from a user's message until the platform has the complete answer.
async fn measure_answer(fake: &Telegram, user: u32, text: &str) -> Result<Duration> {
    let (marker, start) = (format!("end-{}.", fastrand::u64(..)), Instant::now());
    fake.send_message(UserMessage::direct::<Telegram>(user, &format!("{text} {marker}")));
    wait_for_message(fake, &marker).await.map(|_| start.elapsed())
}
