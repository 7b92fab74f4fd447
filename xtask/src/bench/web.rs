//! The web chat's suite, through the HTTP interface that its page uses.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reqwest::header::{COOKIE, ORIGIN, SET_COOKIE};
use reqwest::multipart::Form;
use serde_json::json;
use tokio::time::sleep;

use super::input::generate_markdown;
use super::table::{Column, Table, format_median, format_size};
use super::target::{Environment, run_with_timeout};
use super::{Bench, process};
use crate::http::{self, Connection};

pub async fn run_suite(bench: &Bench) -> Result<Table> {
    let (sluice, port) = (bench.get_sluice("web")?, http::find_free_port()?);
    let (mut table, mut environment) = (Table::new([&*sluice.name]), sluice.create_environment()?);
    environment.set_env("WEB_LISTEN_PORT", port);
    if bench.is_selected("start") {
        process::measure_startup_and_exit(std::slice::from_ref(&environment), &mut table.0).await;
    }
    table.0[0].run_group("Session", async |column| measure_session(bench, &environment, port, column).await).await;
    Ok(table)
}

async fn measure_session(bench: &Bench, environment: &Environment<'_>, port: u16, column: &mut Column) -> Result<()> {
    let (client, origin) = (http::create_client()?, format!("http://127.0.0.1:{port}"));
    let mut session = environment.start_session().await?;
    drop(Connection::open(port).await?);
    let links = environment.run_command(&["open", "--no-browser"]).await?;
    let login_code = links.split_once("#login=").and_then(|(_, rest)| rest.lines().next()).context("no login link")?;
    let post = |path: &str| client.post(format!("{origin}/api/{path}")).header(ORIGIN, &origin);
    let login = post("session").json(&json!({ "login_code": login_code })).send().await?.error_for_status()?;
    let cookie = login.headers().get(SET_COOKIE).context("no session cookie")?.to_str()?;
    let cookie = cookie.split(';').next().unwrap_or_default();
    let get = |path: &str| client.get(format!("{origin}/api/{path}")).header(COOKIE, cookie).send();
    let mut changes = get("changes?after=0").await?.error_for_status()?;
    if bench.is_selected("idle") {
        process::measure_idle(session.pid, column).await;
    }
    for size in [200, 1_500, 15_000, 150_000].into_iter().filter(|_| bench.is_selected("arrival")) {
        let samples = process::measure_repeatedly(21, async |seed| {
            let (key, text) = (format!("{:016x}", fastrand::u64(..)), generate_markdown(size, seed));
            let form = Form::new().text("message", json!({ "key": key, "conversation": "", "text": text }).to_string());
            sleep(Duration::from_millis(10)).await;
            let start = Instant::now();
            let send =
                async { Ok(post("messages").header(COOKIE, cookie).multipart(form).send().await?.error_for_status()?) };
            let receive = async { session.receive_event().await.map(|event| (event, start.elapsed())) };
            let (_, (event, inbound_time)) = tokio::try_join!(send, receive)?;

            // The chunks up to here have the browser's own message.
            while let Ok(chunk) = tokio::time::timeout(Duration::from_millis(10), changes.chunk()).await {
                chunk?.context("the change stream ended")?;
            }
            let (marker, mut received) = (format!("End{key}"), Vec::new());
            let reply = json!({ "chat_id": event.get("chat_id"), "text": format!("{text}\n\n{marker}") });
            let start = Instant::now();
            let receive = async {
                while !String::from_utf8_lossy(&received).contains(&marker) {
                    received.extend(run_with_timeout("the reply", changes.chunk()).await??.context("no reply")?);
                }
                Ok(start.elapsed())
            };
            Ok((inbound_time, tokio::try_join!(session.call_tool("reply", reply), receive)?.1))
        });
        let (inbound_times, reply_times): (Vec<_>, Vec<_>) = samples.await?.into_iter().unzip();
        column.set_cell(format!("Browser to notification, {}", format_size(size)), format_median(inbound_times));
        column.set_cell(format!("`reply` to browser, {} of Markdown", format_size(size)), format_median(reply_times));
    }
    column.set_cell("Peak memory", process::format_peak_memory(session.pid));
    session.kill_server().await
}
