//! Receive errors are reported and retried, and no accepted message is lost.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, prlimit};
use serde_json::json;
use sluice_fakes::json::LONE_SURROGATE;
use sluice_fakes::{InjectedFailure, Platform, RequestKind, SECRET_MARKER, UserMessage};

use super::{Bot, OWNER, UNPAIRED_USER};
use crate::support::{SimulatedDisk, assert_contains, assert_not_contains};

test_all_platforms!(
    missing_token_is_reported_and_reloaded_from_crlf_env_file,
    rejected_token_is_reported_without_its_value,
    receiver_retries_after_platform_failures,
    second_session_receives_only_after_failover,
    unread_events_of_killed_session_are_redelivered,
    messages_sent_during_downtime_are_delivered_once,
    edit_and_reaction_during_downtime_are_delivered_once,
    lone_surrogate_is_replaced_in_live_and_backfilled_messages,
    message_is_not_acknowledged_when_storage_fails,
    unsynced_event_is_not_acknowledged_before_power_loss,
    platform_clock_offset_does_not_expire_messages,
);

async fn missing_token_is_reported_and_reloaded_from_crlf_env_file<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    let (variable, token) = bot.fake.get_env().remove(0);
    bot.set_env(variable, "");
    let mut session = bot.build_session().start().await;
    bot.wait_for_status(&format!("{variable} is not set")).await;
    assert_contains(
        &session.call_failing_tool("reply", json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "a" })).await,
        ".env",
    );
    bot.write_state_file(".env", format!("\u{feff}# bot\r\n{variable}=\"{token}\"\r\n"));
    bot.wait_until_receiving().await;
    bot.assert_no_pending_events(&mut session).await;
}

async fn rejected_token_is_reported_without_its_value<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    let (variable, token) = bot.fake.get_env().remove(0);
    bot.env.remove(variable);
    bot.write_state_file(".env", format!("{variable}={token}x"));
    let mut session = bot.build_session().start().await;
    assert_not_contains(&bot.wait_for_status(&format!("rejected {variable}")).await, SECRET_MARKER);
    let result = session.call_tool("reply", json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "kept" })).await;
    assert_contains(&result, "queued");
    assert_not_contains(&result, SECRET_MARKER);
    bot.write_state_file(".env", format!("{variable}={token}"));
    bot.wait_for_message("kept").await;
    bot.wait_until_receiving().await;
    bot.assert_no_pending_events(&mut session).await;
}

async fn receiver_retries_after_platform_failures<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let delay = Duration::from_millis(100);
    bot.fake.state().inject_failures(
        RequestKind::Receive,
        &[
            InjectedFailure::ServerError,
            InjectedFailure::Hang(delay),
            InjectedFailure::RateLimit(delay),
            InjectedFailure::LostResponse,
        ],
    );
    let mut session = bot.start_session().await;
    bot.fake.state().wait_until_failures_consumed().await;
    session.wait_for_stderr("Not receiving").await;
    bot.assert_no_pending_events(&mut session).await;
}

async fn second_session_receives_only_after_failover<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut first = bot.start_session().await;
    let mut second = bot.start_session().await;
    bot.start_session().await.close().await;
    bot.assert_no_pending_events(&mut first).await;
    assert_not_contains(&first.read_stderr(), "Not receiving");
    assert_eq!(second.drain_messages().await, []);
    bot.wait_until_queue_empty().await;
    first.kill().await;
    bot.assert_no_pending_events(&mut second).await;
}

async fn unread_events_of_killed_session_are_redelivered<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut stalled = bot.start_session().await;
    bot.assert_no_pending_events(&mut stalled).await;
    bot.wait_until_queue_empty().await;
    stalled.server.set_read_enabled(false);
    let texts: Vec<_> = (0..200).map(|n| format!("{n} {}", "x".repeat(1_500))).collect();
    texts.iter().for_each(|text| drop(bot.send_direct_message(OWNER, text)));
    bot.wait_for_status("200 events waiting").await;
    stalled.kill().await;
    let mut next = bot.start_session().await;
    assert!(next.receive_events(200).await.iter().map(|event| &event.content).eq(&texts));
    bot.assert_no_pending_events(&mut next).await;
}

async fn messages_sent_during_downtime_are_delivered_once<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_until_queue_empty().await;
    session.kill().await;
    for n in 0..130 {
        bot.fake.send_message(UserMessage::in_room::<P>(
            1,
            if n % 10 == 9 { UNPAIRED_USER } else { OWNER },
            &format!("room {n}"),
        ));
    }
    bot.send_direct_message(OWNER, "direct");

    let mut session = bot.start_session().await;
    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "room live"));
    let (direct, room): (Vec<_>, Vec<_>) =
        session.receive_events(119).await.into_iter().map(|event| event.content).partition(|text| text == "direct");
    let expected = (0..130).filter(|n| n % 10 != 9).map(|n| n.to_string()).chain(["live".into()]);
    assert!(direct.len() == 1 && room.iter().map(|text| text.rsplit(' ').next().unwrap()).eq(expected), "{room:?}");
    bot.assert_no_pending_events(&mut session).await;
}

async fn edit_and_reaction_during_downtime_are_delivered_once<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut session, chat) = (bot.start_session().await, P::get_direct_chat_id(OWNER));
    let [early, late] = ["deploy a", "deploy b"].map(|text| bot.send_direct_message(OWNER, text));
    session.receive_events(2).await;
    session.call_tool("reply", json!({ "chat_id": chat, "text": "Shall I?" })).await;
    bot.wait_for_outbound_states(&["sent"]).await;
    let question = bot.list_messages().remove(0).id;
    // Slack's history has the time of an edit in seconds, which must follow the first start.
    tokio::time::sleep(Duration::from_secs(1)).await;
    bot.fake.edit_message(&chat, &early, "deploy c");
    bot.fake.add_reaction(OWNER, &chat, &question, "👀");
    session.receive_events(2).await;
    bot.kill_and_expire_session(session).await;

    bot.fake.edit_message(&chat, &late, "do not deploy");
    bot.fake.add_reaction(OWNER, &chat, &question, "👍");
    let mut session = bot.start_session().await;
    assert_eq!(session.receive_text().await, format!("[Edited message {late}; it now says:]\ndo not deploy"));
    assert_contains(&session.receive_text().await, &format!("[Reacted with 👍 to message {question}]"));
    bot.kill_and_expire_session(session).await;
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
}

async fn lone_surrogate_is_replaced_in_live_and_backfilled_messages<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.send_direct_message(OWNER, &format!("live {LONE_SURROGATE}"));
    assert_eq!(session.receive_text().await, "live \u{fffd}");
    bot.assert_no_pending_events(&mut session).await;
    bot.kill_and_expire_session(session).await;
    bot.send_direct_message(OWNER, &format!("missed {LONE_SURROGATE}"));
    assert_eq!(bot.start_session().await.receive_text().await, "missed \u{fffd}");
}

async fn message_is_not_acknowledged_when_storage_fails<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_until_queue_empty().await;
    prlimit(Some(session.get_pid()), Resource::Fsize, Rlimit { current: Some(8192), maximum: None }).unwrap();
    bot.send_direct_message(OWNER, "on a full disk");
    session.wait_for_stderr("Is the disk full").await;
    session.kill().await;
    assert_eq!(bot.start_session().await.receive_text().await, "on a full disk");
}

async fn unsynced_event_is_not_acknowledged_before_power_loss<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    let disk = SimulatedDisk::install(&mut bot);
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_until_queue_empty().await;
    disk.stall_syncs();
    bot.send_direct_message(OWNER, "not on the disk yet");
    // Allows time for a premature acknowledgement, which has no condition to wait for.
    tokio::time::sleep(Duration::from_millis(500)).await;
    session.kill().await;
    disk.simulate_power_loss();
    let mut next = bot.start_session().await;
    // The power loss may also have reverted the receipt of an earlier event.
    while next.receive_text().await != "not on the disk yet" {}
}

async fn platform_clock_offset_does_not_expire_messages<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    bot.fake.state().update(|state| state.clock_offset_seconds = -3 * 86_400);
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "fresh by the platform's clock");
    let event = session.receive_event().await;
    assert_eq!((&*event.content, event.get("age")), ("fresh by the platform's clock", None));
}
