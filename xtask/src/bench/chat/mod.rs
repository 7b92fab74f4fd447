//! The suite of a chat platform, against its fake.

pub mod fixture;
mod outbox;
mod tools;
mod turns;

use std::time::{Duration, Instant};

use anyhow::Result;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{Platform, UserMessage};
use tokio::time::sleep;

use super::input::generate_markdown;
use super::table::{Column, Table, format_distribution, format_millis};
use super::target::Target;
use super::{Bench, process};
use fixture::{FIRST_USER, Fixture, prepare_environment};

const USER_COUNT: u32 = 100;
const MESSAGE_COUNT: usize = 300;
/// After three seconds without an update, `sluice-telegram` briefly holds a text message, in case a forward follows it.
pub const SILENCE: Duration = Duration::from_millis(3100);

pub async fn run_suite<P: Platform>(bench: &Bench) -> Result<Table> {
    let targets = bench.list_targets(P::NAME)?;
    let mut table = Table::new(targets.iter().map(|target| &*target.name));
    if bench.is_selected("start") {
        let (mut fakes, mut environments) = (Vec::new(), Vec::new());
        for target in &targets {
            let (fake, environment) = prepare_environment::<P>(target, USER_COUNT).await?;
            fakes.push(fake);
            environments.push(environment);
        }
        process::measure_startup_and_exit(&environments, &mut table.0).await;
    }
    for (target, column) in targets.iter().zip(&mut table.0) {
        if bench.is_selected("idle") || bench.is_selected("tools") {
            column.run_group("Session", async |column| measure_session::<P>(bench, target, column).await).await;
        }
    }
    if bench.is_selected("arrival") {
        for user_count in [USER_COUNT, 10_000] {
            let row = format!("Platform to notification, {user_count} allowed");
            measure_arrival::<P>(&targets, user_count, (MESSAGE_COUNT, Duration::from_millis(5)), &row, &mut table.0)
                .await;
        }
        if P::NAME == Telegram::NAME {
            let schedule = (3, SILENCE / targets.len() as u32);
            measure_arrival::<P>(&targets, 1, schedule, "Platform to notification, after 3 s of silence", &mut table.0)
                .await;
        }
    }
    let (sluice, column) = (&targets[0], &mut table.0[0]);
    if bench.is_selected("turns") {
        column.run_group("Turns", async |column| turns::measure_turns::<P>(sluice, column).await).await;
    }
    if bench.is_selected("outbox") {
        column.run_group("Commands", async |column| outbox::measure_commands::<P>(sluice, column).await).await;
        for count in [10, 100] {
            column.run_group("Outbox", async |column| outbox::measure_recovery::<P>(sluice, count, column).await).await;
        }
    }
    Ok(table)
}

async fn measure_session<P: Platform>(bench: &Bench, target: &Target, column: &mut Column) -> Result<()> {
    let mut fixture = Fixture::<P>::start(target, USER_COUNT).await?;
    process::wait_until_idle(fixture.session.pid).await;
    if bench.is_selected("idle") {
        process::measure_idle(fixture.session.pid, column).await;
    }
    if bench.is_selected("tools") {
        tools::measure_tools(&mut fixture, target.is_sluice, column).await;
        // These run last, because a peer may send rate-limited typing indicators for them for up to a minute.
        for count in [200, 2_000] {
            column.set_result(format!("A burst of {count} messages"), measure_burst(&mut fixture, count).await);
        }
        column.set_cell("Peak memory after all of these", process::format_peak_memory(fixture.session.pid));
    }
    fixture.session.kill_server().await
}

async fn measure_burst<P: Platform>(fixture: &mut Fixture<'_, P>, count: usize) -> Result<String> {
    let texts: Vec<_> = (0..count).map(|index| generate_markdown(120, index as u64)).collect();
    let start = Instant::now();
    texts.iter().for_each(|text| drop(fixture.fake.send_message(UserMessage::direct::<P>(FIRST_USER, text))));
    fixture.session.receive_events(count).await?;
    Ok(format_millis(start.elapsed()))
}

/// Measures the latency of `count` single messages to each target, with `pause` before each.
async fn measure_arrival<P: Platform>(
    targets: &[Target],
    user_count: u32,
    (count, pause): (usize, Duration),
    row: &str,
    columns: &mut [Column],
) {
    let mut fixtures = Vec::new();
    for target in targets {
        fixtures.push(Fixture::<P>::start(target, user_count).await);
    }
    let results = process::measure_interleaved(fixtures, count, async |fixture, index| {
        sleep(pause).await;
        let (text, start) = (generate_markdown(120, index as u64), Instant::now());
        fixture.fake.send_message(UserMessage::direct::<P>(FIRST_USER, &text));
        fixture.session.receive_event().await.map(|_| start.elapsed())
    });
    for (result, column) in results.await.into_iter().zip(columns) {
        column.set_result(row, result.map(format_distribution));
    }
}
