//! Socket Mode: acknowledgement and reconnection.

use rustix::process::{Resource, Rlimit, prlimit};
use serde_json::json;
use sluice_fakes::slack::Slack;
use sluice_fakes::{Platform, UserMessage};

use super::{Bot, RecordingProxy};
use crate::chat::{OWNER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains, wait_until};

#[tokio::test]
async fn envelope_is_acknowledged_only_after_storage() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_until_queue_empty().await;
    bot.wait_until_acknowledged().await;
    let set_file_size_limit =
        |current| prlimit(Some(session.get_pid()), Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    set_file_size_limit(Some(8192));
    bot.send_direct_message(OWNER, "on a full disk");
    session.wait_for_stderr("Not receiving from Slack").await;
    assert_eq!(bot.fake.lock_server().unacknowledged.len(), 1);
    set_file_size_limit(None);
    assert_eq!(session.receive_text().await, "on a full disk");
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn stalled_user_lookup_does_not_block_delivery() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().stalled.insert("users.info".into());
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "hello");
    assert_eq!(session.receive_event().await.meta["user"], Slack::get_user_id(OWNER));
    bot.wait_until_acknowledged().await;
}

#[tokio::test]
async fn mention_and_redelivery_are_deduplicated() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    let ts = bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, "once"));
    assert_eq!(session.receive_text().await, "@sluice once");
    bot.fake.send_message(UserMessage::in_room::<Slack>(1, UNPAIRED_USER, "me too"));
    bot.wait_until_acknowledged().await;
    assert_not_contains(&bot.wait_for_log("not paired").await, "times");
    bot.wait_until_queue_empty().await;
    session.close().await;

    let mut session = bot.start_session().await;
    let event = json!({ "type": "app_mention", "channel": Slack::get_room_id(1), "user": Slack::get_user_id(OWNER), "ts": ts, "text": "<@U0SLUICEBOT> once" });
    bot.fake.deliver(json!({ "type": "events_api", "retry_attempt": 1, "payload": { "event": event } }));
    bot.wait_until_acknowledged().await;
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn socket_refresh_loses_no_event_and_logs_no_warning() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let id = bot.send_direct_message(OWNER, "first");
    session.receive_event().await;
    for (reason, emoji) in [("warning", "👍"), ("refresh_requested", "🔥")] {
        bot.fake.disconnect(reason);
        // Reactions are not backfilled, and only the old socket is open at this point.
        bot.fake.add_reaction(OWNER, &Slack::get_direct_chat_id(OWNER), &id, emoji);
        assert_contains(&session.receive_text().await, emoji);
        wait_until("a new socket", async || bot.fake.count_open_sockets() == 1).await;
    }
    bot.assert_no_pending_events(&mut session).await;
    assert_not_contains(&session.read_stderr(), "WARN");
}

#[tokio::test]
async fn dropped_or_stalled_socket_is_replaced_without_loss() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    for (inject_failure, expected) in
        [(Slack::drop_sockets as fn(&Slack), "WebSocket connection lost"), (Slack::stall_sockets, "ping timed out")]
    {
        bot.assert_no_pending_events(&mut session).await;
        inject_failure(&bot.fake);
        bot.send_direct_message(OWNER, "meanwhile");
        assert_eq!(session.receive_text().await, "meanwhile");
        session.wait_for_stderr(expected).await;
    }
}

#[tokio::test]
async fn disabled_socket_mode_is_reported() {
    let bot = Bot::paired().await;
    let _session = bot.start_session().await;
    bot.fake.disconnect("link_disabled");
    bot.wait_for_status("Socket Mode is off. Switch it on").await;
}

#[tokio::test]
async fn only_receiver_connects_and_other_client_is_reported_until_gone() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().other_connection_count = 1;
    let (mut first, _second) = (bot.start_session().await, bot.start_session().await);
    bot.wait_for_status("another program had a socket of this app open").await;
    bot.assert_no_pending_events(&mut first).await;
    assert_eq!(bot.list_requests("apps.connections.open").len(), 1);

    bot.fake.lock_server().other_connection_count = 0;
    bot.fake.disconnect("refresh_requested");
    first.wait_for_stderr("Resolved: When Sluice connected").await;
}

#[tokio::test]
async fn malformed_envelope_is_acknowledged_and_logged_without_content() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    bot.fake.send_frame("not JSON");
    let event = json!({ "type": "message", "channel": Slack::get_room_id(1), "user": Slack::get_user_id(UNPAIRED_USER), "ts": "1.000001", "files": "their words" });
    bot.fake.deliver(json!({ "type": "events_api", "payload": { "event": event } }));
    bot.fake.deliver(json!({ "type": "something_new", "payload": {} }));
    bot.wait_until_acknowledged().await;
    let log = bot.wait_for_log("a malformed envelope: invalid type: string, expected a sequence").await;
    for part in [&*Slack::get_user_id(UNPAIRED_USER), "expected a JSON object", "an unsupported event type"] {
        assert_contains(&log, part);
    }
    assert_not_contains(&bot.read_all_state(), "their words");
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn requests_and_socket_use_proxy() {
    let mut bot = Bot::paired().await;
    let proxy = RecordingProxy::start(&bot.fake).await;
    bot.set_env("http_proxy", format!("http://{}", proxy.address));
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    assert_contains(&proxy.read_recorded(), &format!("POST http://{}/api/auth.test", bot.fake.address));
    assert_contains(&proxy.read_recorded(), &format!("GET http://{}/link", bot.fake.address));
}
