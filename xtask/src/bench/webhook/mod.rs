//! The webhook's suite. Sluice runs with authentication and its store enabled.

mod alerts;
mod backlog;
mod intake;
mod load;

use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::table::{Table, format_distribution};
use super::target::{Environment, Session, Target};
use super::{Bench, process};
use crate::http::{self, Connection};
use load::{Requests, TOKEN};

pub async fn run_suite(bench: &Bench) -> Result<Table> {
    let targets = bench.list_targets("webhook")?;
    let http_peers: Vec<_> = bench.list_peers("http").map(|peer| targets[0].to_peer(peer)).collect();
    let mut table = Table::new(targets.iter().chain(&http_peers).map(|target| &*target.name));
    let (environments, ports): (Vec<_>, Vec<_>) = targets.iter().map(prepare_environment).collect::<Result<_>>()?;
    if bench.is_selected("start") {
        process::measure_startup_and_exit(&environments, &mut table.0).await;
    }
    for ((environment, port), column) in environments.iter().zip(ports).zip(&mut table.0) {
        let group = column.run_group("Session", async |column| {
            let (mut session, mut connection) = (environment.start_session().await?, Connection::open(port).await?);
            if bench.is_selected("idle") {
                process::measure_idle(session.pid, column).await;
            }
            if bench.is_selected("arrival") {
                column.set_result("POST to notification", measure_latency(&mut session, &mut connection).await);
            }
            session.kill_server().await
        });
        group.await;
    }
    intake::measure_loads(bench, &targets, &http_peers, &mut table.0).await?;
    let (sluice, column) = (&targets[0], &mut table.0[0]);
    if bench.is_selected("sustained") {
        intake::measure_sustained(sluice, column).await;
    }
    if bench.is_selected("backlog") {
        for count in [10_000, 100_000] {
            column.run_group("Backlog", async |column| backlog::measure_backlog(sluice, count, column).await).await;
        }
    }
    if bench.is_selected("alerts") {
        for count in [1_000, 10_000] {
            column.run_group("Coalescing", async |it| alerts::measure_coalescing(sluice, count, it).await).await;
        }
        column.run_group("`--reply-to`", async |column| alerts::measure_relay(bench, column).await).await;
    }
    Ok(table)
}

/// Returns the environment and its port.
fn prepare_environment(target: &Target) -> Result<(Environment<'_>, u16)> {
    let (mut environment, port) = (target.create_environment()?, http::find_free_port()?);
    environment.set_env("WEBHOOK_TOKEN", TOKEN);
    environment.set_env(if target.is_sluice { "WEBHOOK_LISTEN_PORT" } else { "PORT" }, port);
    environment.write_access(&json!({ "senders": { "gh": { "scheme": "github", "secret": TOKEN } } }))?;
    Ok((environment, port))
}

async fn measure_latency(session: &mut Session, connection: &mut Connection) -> Result<String> {
    let requests = Requests::plain("POST /", 200);
    let latencies = process::measure_repeatedly(1_000, async |index| {
        let (request, start) = (requests.get(index as usize), Instant::now());
        let receive = async { session.receive_event().await.map(|_| start.elapsed()) };
        Ok(tokio::try_join!(receive, connection.send_request(&request))?.0)
    });
    latencies.await.map(format_distribution)
}
