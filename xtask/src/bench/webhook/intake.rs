//! Throughput and response times under load.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use sluice_host::mcp::ServerMessage;

use super::load::{Requests, generate_load};
use super::prepare_environment;
use crate::bench::table::{Column, compute_percentile, format_millis, format_size};
use crate::bench::target::{Session, Target, run_with_timeout};
use crate::bench::{Bench, process};

const ROUND_COUNT: usize = 3;
const ROUND_DURATION: Duration = Duration::from_secs(1);
/// The default size of the queue and of the log.
const EVENT_LIMIT: usize = 100_000;
/// The encoding, the body size and the connection count. Peers get only the plain loads.
const LOADS: [(&str, usize, usize); 11] = [
    ("plain", 200, 1),
    ("signed", 200, 1),
    ("plain", 200, 64),
    ("signed", 200, 64),
    ("plain", 200, 640),
    ("plain", 10_000, 64),
    ("signed", 10_000, 64),
    ("gzip", 10_000, 64),
    ("plain", 1_000_000, 16),
    ("signed", 1_000_000, 16),
    ("gzip", 1_000_000, 16),
];

/// Ordered by rate.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Round {
    requests_per_second: u64,
    p99: Duration,
    /// The CPU time per request and the peak memory. An `http` peer may consist of several processes, and has none.
    usage: String,
}

impl Round {
    fn new(mut response_times: Vec<Duration>, start: Instant) -> Self {
        let requests_per_second = (response_times.len() as f64 / start.elapsed().as_secs_f64()) as u64;
        Self { requests_per_second, p99: compute_percentile(&mut response_times, 99), usage: String::new() }
    }

    fn format_cell(&self) -> String {
        format!("{}/s, p99 {}{}", self.requests_per_second, format_millis(self.p99), self.usage)
    }
}

/// `columns` are those of `targets`, followed by those of `http_peers`.
pub async fn measure_loads(
    bench: &Bench,
    targets: &[Target],
    http_peers: &[Target],
    columns: &mut [Column],
) -> Result<()> {
    let (mut cells, mut subjects) = (Vec::new(), Vec::new());
    for (encoding, size, connection_count) in LOADS {
        let load = format!("{encoding}, {}, {connection_count} at once", format_size(size));
        for (column_index, target) in targets.iter().chain(http_peers).enumerate() {
            let is_http_peer = column_index >= targets.len();
            let requests = match encoding {
                _ if !bench.is_selected(&format!("intake {load}")) => continue,
                "plain" => Requests::plain(if is_http_peer { &bench.options.http_request } else { "POST /" }, size),
                _ if !target.is_sluice => continue,
                "signed" => Requests::signed(size),
                _ => Requests::compressed(size)?,
            };
            cells.push((column_index, format!("Intake, {load}")));
            subjects.push(Ok((target, is_http_peer, requests, connection_count, size)));
        }
    }
    // Deletion is deferred: after many deletions, ext4 without a journal is temporarily slow to create files.
    let mut retained_environments = Vec::new();
    let results = process::measure_interleaved(subjects, ROUND_COUNT, async |subject, _| {
        let &mut (target, is_http_peer, ref requests, connection_count, size) = subject;
        let (environment, port) = prepare_environment(target)?;
        let mut session = if is_http_peer { None } else { Some(environment.start_session().await?) };
        let _http_server = is_http_peer.then(|| environment.build_command(&[]).spawn()).transpose()?;
        drop(crate::http::Connection::open(port).await?);
        let mut run_for = async |duration| {
            let deadline = Instant::now() + duration;
            let should_send = move |_| Instant::now() < deadline;
            run_with_timeout("a round", run_round(session.as_mut(), port, requests, connection_count, should_send))
                .await?
        };
        run_for(ROUND_DURATION / 4).await?;
        let round = run_for(ROUND_DURATION).await;
        if let Some(session) = &mut session {
            session.kill_server().await?;
        }
        retained_environments.extend((size < 1_000_000).then_some(environment));
        round
    });
    for ((column_index, row), result) in cells.into_iter().zip(results.await) {
        let format_median_round = |mut rounds: Vec<Round>| {
            rounds.sort();
            rounds[ROUND_COUNT / 2].format_cell()
        };
        columns[column_index].set_result(row, result.map(format_median_round));
    }
    Ok(())
}

/// With a `session`, the round ends when it has received every event.
async fn run_round(
    session: Option<&mut Session>,
    port: u16,
    requests: &Arc<Requests>,
    connection_count: usize,
    should_send: impl Fn(usize) -> bool + Copy + Send + 'static,
) -> Result<Round> {
    let (load, start) = (generate_load(port, requests, connection_count, should_send), Instant::now());
    let Some(session) = session else { return Ok(Round::new(load.await?, start)) };
    let (initial_cpu_time, mut received_count) = (process::read_cpu_time(session.pid), 0);
    let count_events = async {
        while let Some(message) = session.server.incoming.recv().await {
            received_count += usize::from(matches!(message, ServerMessage::Event(_)));
        }
    };
    let response_times = tokio::select! {
        response_times = load => response_times?,
        () = count_events => bail!("the server exited"),
    };
    session.receive_events(response_times.len().saturating_sub(received_count)).await?;
    let cpu_micros = process::read_cpu_time(session.pid).saturating_sub(initial_cpu_time).as_micros() as usize;
    let (cpu_micros, peak) = (cpu_micros / response_times.len().max(1), process::format_peak_memory(session.pid));
    Ok(Round { usage: format!(" (CPU {cpu_micros} µs, peak {peak})"), ..Round::new(response_times, start) })
}

/// Measures the second 100,000 events of a session. If its host answers pings, each event displaces one from the log.
/// Otherwise no event is confirmed, and all stay queued.
pub async fn measure_sustained(sluice: &Target, column: &mut Column) {
    for (answers_pings, host) in [(true, "answers pings"), (false, "answers no pings")] {
        let row = format!("Intake past {EVENT_LIMIT} events, 200 B, 64 at once, host {host}");
        let group = column.run_group(&row, async |column| {
            let ((mut environment, port), requests) = (prepare_environment(sluice)?, Requests::plain("POST /", 200));
            environment.set_env("SLUICE_QUEUE_EVENTS", EVENT_LIMIT * 10);
            let mut session = environment.start_session().await?;
            session.server.set_manual_ping_response(!answers_pings);
            let mut run_batch = async || {
                // The client buffers the events that are not received.
                run_round(answers_pings.then_some(&mut session), port, &requests, 64, |index| index < EVENT_LIMIT).await
            };
            run_batch().await?;
            column.set_cell(&row, run_batch().await?.format_cell());
            session.kill_server().await
        });
        group.await;
    }
}
