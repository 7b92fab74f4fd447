//! Alerts: coalescing, and `--reply-to` with the Telegram fake.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{Platform, UserMessage};
use tokio::time::sleep;

use super::load::{Requests, TOKEN, generate_load};
use super::prepare_environment;
use crate::bench::chat::fixture::{self, FIRST_USER};
use crate::bench::input::{generate_markdown, generate_words};
use crate::bench::table::{Column, format_median, format_millis};
use crate::bench::target::Target;
use crate::bench::{Bench, process};
use crate::http::Connection;

const GROUP_COUNT: usize = 10;
/// Within the burst that one chat allows.
const RELAYED_COUNT: u64 = 9;

fn format_notification(index: usize, group_count: usize) -> String {
    let status = ["firing", "resolved"][index / group_count % 2];
    let labels = json!({ "alertname": format!("Alert{}", index % group_count), "severity": "warning" });
    let annotations = json!({ "summary": generate_words(80, index as u64) });
    let alert = json!({ "status": status, "labels": labels, "annotations": annotations });
    json!({ "version": "4", "groupKey": labels["alertname"], "status": status, "groupLabels": labels, "alerts": [alert] })
        .to_string()
}

/// Alert groups flap `count` times in total while no session is open.
pub async fn measure_coalescing(sluice: &Target, count: usize, column: &mut Column) -> Result<()> {
    let (environment, port) = prepare_environment(sluice)?;
    environment.write_access(&json!({ "senders": { "alerts": { "scheme": "alertmanager", "secret": TOKEN } } }))?;
    let bodies = (0..count).map(|index| format_notification(index, GROUP_COUNT));
    let (requests, mut listener) =
        (Requests::from_bodies("POST /hook/alerts", "", bodies), environment.build_command(&["listen"]).spawn()?);
    drop(Connection::open(port).await?);
    let start = Instant::now();
    generate_load(port, &requests, 64, move |index| index < count).await?;
    let scenario = format!("{count} notifications of {GROUP_COUNT} alert groups");
    column.set_cell(format!("Intake of {scenario}"), format_millis(start.elapsed()));
    let start = Instant::now();
    let mut session = environment.start_session().await?;
    session.receive_events(count).await?;
    column.set_cell(format!("Coalesced delivery of {scenario}"), format_millis(start.elapsed()));
    session.kill_server().await?;
    Ok(listener.kill().await?)
}

pub async fn measure_relay(bench: &Bench, column: &mut Column) -> Result<()> {
    let (webhook, telegram) = (bench.get_sluice("webhook")?, bench.get_sluice("telegram")?);
    let (fake, chat_environment) = fixture::prepare_environment::<Telegram>(&telegram, 1).await?;
    let _listener = chat_environment.build_command(&["listen"]).spawn()?;
    let (mut environment, port) = prepare_environment(&webhook)?;
    environment.env.extend(chat_environment.env.iter().cloned());
    let chat = format!("telegram:{}", Telegram::get_user_id(FIRST_USER));
    let arguments = ["access", "add", "alerts", "--scheme", "alertmanager", "--reply-to", &chat];
    let token = environment.run_command(&arguments).await?;
    let headers = format!("Authorization: Bearer {}\r\nContent-Type: application/json\r\n", token.trim());
    let (mut session, mut connection) = (environment.start_session().await?, Connection::open(port).await?);
    let samples = process::measure_repeatedly(RELAYED_COUNT, async |index| {
        let body = format_notification(index as usize, usize::MAX);
        let status = connection.send_request(&crate::http::format_request("POST /hook/alerts", &headers, body)).await?;
        ensure!(status == 200, "the request returned HTTP {status}");
        let (event, marker) = (session.receive_event().await?, format!("Answer {index}."));
        let text = format!("{marker} {}", generate_markdown(1_500, index));
        sleep(Duration::from_millis(100)).await;
        let start = Instant::now();
        let reply = session.call_tool("reply", json!({ "chat_id": event.get("chat_id"), "text": text }));
        let receive = async { fixture::wait_for_message(&fake, &marker).await.map(|it| (it, start.elapsed())) };
        let ((), (answer, answer_time)) = tokio::try_join!(reply, receive)?;
        sleep(Duration::from_millis(100)).await;
        let (follow_up, start) = (UserMessage::direct::<Telegram>(FIRST_USER, "what about db1?"), Instant::now());
        fake.send_message(UserMessage { reply_to: Some(answer.id), ..follow_up });
        session.receive_event().await?;
        Ok((answer_time, start.elapsed()))
    });
    let (answer_times, follow_up_times): (Vec<_>, Vec<_>) = samples.await?.into_iter().unzip();
    column.set_cell("`--reply-to`: `reply` of 1.5 KB to the chat", format_median(answer_times));
    column.set_cell("`--reply-to`: follow-up from the chat to notification", format_median(follow_up_times));
    session.kill_server().await
}
