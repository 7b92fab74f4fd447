//! The gateway connection: heartbeats, resuming, close codes, proxies and the daily session limit.

use std::time::Duration;

use serde_json::json;
use sluice_fakes::discord::GatewayCommand;
use sluice_fakes::{InjectedFailure, Platform, RequestKind};

use super::{Bot, get_owner_chat_id, receive_texts};
use crate::chat::OWNER;
use crate::support::{Session, assert_contains, assert_not_contains, wait_until};

fn make_frame_command(op: u8, data: bool) -> GatewayCommand {
    GatewayCommand::Send(json!({ "op": op, "d": data }))
}

/// Returns the numbers of Identify and Resume handshakes.
fn get_handshake_counts(bot: &Bot) -> (u64, usize) {
    let gateway = &bot.fake.lock_server().gateway;
    (gateway.identify_count, gateway.resume_count)
}

async fn wait_until_idle(session: &Session) {
    wait_until("one second in which the process is idle", async || {
        let before = session.read_cpu_ticks();
        tokio::time::sleep(Duration::from_secs(1)).await;
        session.read_cpu_ticks() - before < 5
    })
    .await;
}

#[tokio::test]
async fn heartbeat_sends_sequence_number_and_stalled_connection_is_replaced() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().gateway.heartbeat_interval = Some(Duration::from_secs(1));
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_for_server_state("a heartbeat", |server| {
        server.gateway.heartbeats.last().and_then(|s| s.as_u64()) >= Some(3)
    })
    .await;

    bot.fake.send_gateway_command(GatewayCommand::Stall);
    session.wait_for_stderr("did not acknowledge a heartbeat").await;
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_for_server_state("a resume", |server| {
        server.gateway.resume_count > 0 && server.gateway.identify_count == 1
    })
    .await;
}

#[tokio::test]
async fn heartbeat_request_is_answered_and_unknown_frames_are_ignored() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    bot.fake.dispatch("A_NEWER_EVENT", json!([1]));
    for command in [
        make_frame_command(99, true),
        make_frame_command(1, false),
        make_frame_command(1, false),
        make_frame_command(1, false),
    ] {
        bot.fake.send_gateway_command(command);
    }
    bot.wait_for_server_state("three heartbeats", |server| server.gateway.heartbeats.len() >= 3).await;
    bot.assert_no_pending_events(&mut session).await;
    assert_eq!(get_handshake_counts(&bot), (1, 0));
}

#[tokio::test]
async fn transient_disconnect_resumes_without_loss() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let id = bot.send_direct_message(OWNER, "first");
    session.receive_event().await;
    let codes = [1001, 4000, 4001, 4002, 4005, 4008, 4999].map(|code| GatewayCommand::Close(Some(code)));
    let others = [
        GatewayCommand::Close(None),
        GatewayCommand::Abort,
        make_frame_command(7, false),
        make_frame_command(9, true),
        GatewayCommand::Send("no frame".into()),
    ];
    for (index, command) in codes.into_iter().chain(others).enumerate() {
        bot.fake.send_gateway_command(command.clone());
        // Reactions are not backfilled, so only a resumed session can deliver this one.
        bot.fake.add_reaction(OWNER, &get_owner_chat_id(), &id, "👍");
        assert_contains(&session.receive_text().await, "👍");
        bot.wait_for_server_state("a resume", |server| server.gateway.resume_count > index).await;
        bot.assert_no_pending_events(&mut session).await;
        assert_eq!(get_handshake_counts(&bot), (1, index + 1), "{command:?}");
    }
    wait_until_idle(&session).await;
}

#[tokio::test]
async fn invalidated_session_is_not_resumed() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    for (index, command) in (1..).zip(
        [4003, 4007, 4009]
            .map(|code| GatewayCommand::Close(Some(code)))
            .into_iter()
            .chain([make_frame_command(9, false)]),
    ) {
        bot.fake.lock_server().gateway.reset_identify_limit();
        bot.fake.send_gateway_command(command);
        bot.wait_for_server_state("an identify", |server| server.gateway.identify_count > index).await;
        bot.assert_no_pending_events(&mut session).await;
        assert_eq!(get_handshake_counts(&bot), (index + 1, 0));
    }
}

#[tokio::test]
async fn repeated_resume_failure_falls_back_to_identify_and_backfill() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    bot.fake.lock_server().gateway.cannot_resume = true;
    bot.fake.send_gateway_command(GatewayCommand::Abort);
    session.wait_for_stderr("WebSocket handshake failed: HTTP 503").await;
    bot.send_direct_message(OWNER, "meanwhile");
    assert_eq!(session.receive_text().await, "meanwhile");
    assert_eq!(get_handshake_counts(&bot).1, 0);
}

#[tokio::test]
async fn fatal_close_code_reports_fix_and_is_not_retried() {
    for (code, suggestion) in [
        (4004, "Reset Token"),
        (4010, "Public Bot"),
        (4011, "Public Bot"),
        (4012, "Update Sluice"),
        (4013, "Update Sluice"),
        (4014, "Privileged Gateway Intents"),
    ] {
        let bot = Bot::paired().await;
        bot.fake.lock_server().is_content_intent_disabled = true;
        bot.fake.lock_server().gateway.identify_close_code = Some(code);
        let session = bot.build_session().start().await;
        bot.wait_for_status(suggestion).await;
        wait_until_idle(&session).await;
        assert_eq!(get_handshake_counts(&bot), (1, 0), "{code}");
    }
}

#[tokio::test]
async fn rejected_content_intent_reconnects_without_it() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().gateway.rejects_content_intent = true;
    let mut session = bot.start_session().await;
    assert_contains(&session.read_stderr(), "continues without the Message Content intent");
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn next_process_resumes_session_and_receives_missed_edits() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let id = bot.send_direct_message(OWNER, "first");
    session.receive_event().await;
    for round in 1..=5 {
        bot.wait_until_queue_empty().await;
        session.kill().await;
        bot.fake.edit_message(&get_owner_chat_id(), &id, &format!("version {round}"));
        session = bot.start_session().await;
        assert!(session.receive_text().await.ends_with(&format!("version {round}")));
    }
    bot.assert_no_pending_events(&mut session).await;
    assert_eq!(get_handshake_counts(&bot), (1, 5));
}

#[tokio::test]
async fn identify_is_throttled_near_daily_limit_and_keeps_reserve() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().gateway.identify_count = 980;
    for _ in 0..3 {
        let session = bot.build_session().start().await;
        assert_contains(&session.wait_for_stderr("would reset its token").await, "only 20 of its 1000");
        session.kill().await;
    }
    bot.fake.lock_server().gateway.identify_count = 900;
    let session = bot.build_session().start().await;
    assert_contains(&bot.wait_for_status("Throttling reconnects").await, "begins in 17m");
    session.kill().await;
    assert_eq!((get_handshake_counts(&bot), bot.fake.state().read(|state| state.receive_count)), ((900, 0), 0));

    bot.fake.lock_server().gateway.reset_after = Some(Duration::from_secs(8));
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    assert_not_contains(&bot.run(&["status"]).await, "Throttling reconnects");
}

#[tokio::test]
async fn burst_larger_than_buffer_is_delivered_in_order_on_one_connection() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let sent: Vec<_> = (0..2500).map(|n| n.to_string()).collect();
    sent.iter().for_each(|text| drop(bot.send_direct_message(OWNER, text)));
    assert!(receive_texts(&mut session, sent.len()).await == sent);
    assert_eq!(get_handshake_counts(&bot), (1, 0));
}

#[tokio::test]
async fn button_click_is_acknowledged_while_earlier_messages_are_blocked() {
    let bot = Bot::with_room().await;
    let _session = bot.start_session().await;
    bot.send_owner_command("sessions");
    let choice = bot.wait_for_message("Choose one").await;
    bot.wait_until_queue_empty().await;
    // The thread lookup is rate limited, which blocks all later events.
    bot.fake.state().inject_failures(RequestKind::Other, &[InjectedFailure::RateLimit(Duration::from_secs(200))]);
    bot.send_without_mention(&bot.fake.open_thread(&super::Discord::get_room_id(1)), "held up");
    bot.fake.state().wait_until_failures_consumed().await;
    bot.fake.click_button(OWNER, &choice, "project");
    bot.wait_for_server_state("the acknowledgement", |server| server.acknowledged_count == 1).await;
    assert_eq!(bot.fake.lock_server().ephemeral_messages, [""; 0]);
}

#[tokio::test]
async fn requests_and_gateway_use_proxy() {
    let mut bot = Bot::paired().await;
    // The fake acts as the proxy. The listener at `DISCORD_API_URL` never responds.
    let direct = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = format!("http://{}", bot.fake.address);
    bot.set_env("DISCORD_API_URL", format!("http://{}/", direct.local_addr().unwrap()));
    bot.write_state_file(".env", format!("HTTP_PROXY={proxy}"));
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    direct.set_nonblocking(true).unwrap();
    assert!(direct.accept().is_err());
}

#[tokio::test]
async fn session_from_other_api_url_is_not_resumed() {
    let mut bot = Bot::paired().await;
    bot.start_session().await.close().await;
    let other = super::Discord::start().await;
    other.get_env().into_iter().for_each(|(key, value)| bot.set_env(key, value));
    let _session = bot.start_session().await;
    assert_eq!(
        (bot.fake.state().read(|state| state.receive_count), other.lock_server().gateway.identify_count),
        (1, 1)
    );
}
