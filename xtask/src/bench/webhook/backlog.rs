//! A full queue: its memory use, the commands that read it, and its delivery to a session.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Map, json};

use super::load::{Requests, TOKEN, generate_load};
use super::prepare_environment;
use crate::bench::process;
use crate::bench::table::{Column, format_millis};
use crate::bench::target::Target;

/// Filters that match nothing read the most entries.
const LOG_COMMANDS: [&str; 7] = [
    "log",
    "log --state failed",
    "log --sender absent",
    "log --chat absent",
    "log --since 1h",
    "show 5000",
    "send Hello",
];

pub async fn measure_backlog(sluice: &Target, event_count: usize, column: &mut Column) -> Result<()> {
    let (environment, port) = prepare_environment(sluice)?;
    let mut listener = environment.build_command(&["listen"]).spawn()?;
    generate_load(port, &Requests::plain("POST /", 200), 64, move |index| index < event_count).await?;
    let peak_memory = process::format_peak_memory(listener.id().unwrap_or_default());
    column.set_cell(format!("Peak memory, {event_count} queued"), peak_memory);

    let make_sender = |index| (format!("s{index}"), json!({ "secret": format!("{TOKEN}{index}") }));
    let senders: Map<_, _> = (0..event_count / 10).map(make_sender).collect();
    let scenario = format!("{event_count} queued, {} senders", senders.len());
    environment.write_access(&json!({ "senders": senders }))?;
    process::measure_commands(&environment, &["status", "access", "doctor"], &scenario, column).await;

    let start = Instant::now();
    let mut session = environment.start_session().await?;
    session.receive_events(event_count).await?;
    column.set_cell(format!("Backlog of {event_count} to a new session"), format_millis(start.elapsed()));
    let commands = [&["replay 5000"][..], &LOG_COMMANDS].concat();
    process::measure_commands(&environment, &commands, &format!("{event_count} in the log"), column).await;
    session.kill_server().await?;
    Ok(listener.kill().await?)
}
