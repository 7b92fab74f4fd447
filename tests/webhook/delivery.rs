//! An accepted event is never lost, and a sent event is repeated only on request.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};

use futures_util::future::join_all;
use serde_json::json;
use sluice_host::mcp::ServerMessage;

use super::WebhookFixture;
use crate::support::{assert_contains, wait_until};

#[tokio::test]
async fn accepted_posts_arrive_in_order_despite_kills_under_load() {
    let webhook = WebhookFixture::new(&[]);
    let (accepted, done) = (RefCell::new(BTreeMap::new()), Cell::new(false));
    let post = async |client: usize| {
        for n in (0..).take_while(|_| !done.get()) {
            let text = format!("{client} {n}");
            if let Ok(response) = webhook.post().body(text.clone()).send().await
                && response.status() == 200
                && let Ok(body) = response.json::<serde_json::Value>().await
            {
                accepted.borrow_mut().insert(text, body["event_id"].as_str().unwrap().to_owned());
            }
        }
    };
    let kill = async {
        let (mut random, mut sessions) = (fastrand::Rng::with_seed(7), Vec::new());
        for _ in 0..8 {
            let mut session = webhook.build_session().with_pings_held().initialize().await;
            let ServerMessage::Ping(probe) = session.receive_message().await else { panic!("expected a ping first") };
            session.server.respond_to_ping(&probe);
            session.server.set_manual_ping_response(false);
            let target_count = accepted.borrow().len() + random.usize(50..200);
            wait_until("more posts", async || accepted.borrow().len() >= target_count).await;
            sessions.push(session.kill().await);
        }
        done.set(true);
        sessions
    };
    let (_, mut sessions) = tokio::join!(join_all((0..16).map(post)), kill);
    let last = webhook.start_session().await;
    webhook.wait_until_queue_empty().await;
    sessions.push(last.close().await);

    let mut arrived = HashMap::new();
    for events in sessions {
        let ids: Vec<u64> = events.iter().map(|event| event.meta["event_id"].parse().unwrap()).collect();
        assert!(ids.is_sorted_by(|a, b| a < b), "out of order, or repeated within a session");
        for mut event in events {
            let id = event.meta.remove("event_id").unwrap();
            assert!(arrived.insert(event.content, id.clone()).is_none_or(|earlier| earlier == id));
        }
    }
    for (text, id) in accepted.take() {
        assert_eq!(arrived.get(&text), Some(&id), "{text} was lost");
    }
}

#[tokio::test]
async fn stalled_host_neither_blocks_requests_nor_loses_events() {
    let webhook = WebhookFixture::new(&[]);
    let mut stalled = webhook.start_session().await;
    webhook.post_text("read").await;
    stalled.receive_text().await;
    webhook.wait_until_queue_empty().await;
    stalled.server.set_read_enabled(false);
    let texts: Vec<_> = (0..200).map(|n| format!("{n} {}", "x".repeat(5_000))).collect();
    for text in &texts {
        webhook.post_text(text).await;
    }
    stalled.kill().await;
    let events = webhook.start_session().await.receive_events(200).await;
    assert!(events.iter().map(|event| &event.content).eq(&texts));
}

#[tokio::test]
async fn event_is_marked_sent_only_after_ping_response() {
    let webhook = WebhookFixture::new(&[]);
    let mut first = webhook.start_session().await;
    webhook.post_text("answered").await;
    first.receive_text().await;
    webhook.wait_until_queue_empty().await;
    first.server.set_manual_ping_response(true);
    let id = webhook.post_text("unanswered").await;
    webhook.post_text("not held up").await;
    assert_eq!([first.receive_text().await, first.receive_text().await], ["unanswered", "not held up"]);
    first.close().await;

    let event = webhook.start_session().await.receive_event().await;
    assert_eq!((&*event.content, event.get("event_id")), ("unanswered", Some(&*id)));
    assert!(event.get("age").is_some());
}

#[tokio::test]
async fn ping_response_just_before_exit_is_recorded() {
    let webhook = WebhookFixture::new(&[]);
    let mut first = webhook.build_session().with_pings_held().start().await;
    webhook.wait_until_listening().await;
    webhook.post_text("once").await;
    first.receive_text().await;
    let ServerMessage::Ping(ping) = first.receive_message().await else { panic!("expected a ping") };
    first.server.respond_to_ping(&ping);
    first.close().await;
    assert_eq!(webhook.get_log().await[0]["state"], "sent");
}

#[tokio::test]
async fn backlog_survives_host_that_reads_nothing_and_exits() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let id = webhook.post_text("kept").await;
    let session = webhook.build_session().with_pings_held().start().await;
    webhook.wait_for_status("does not respond to MCP pings").await;
    session.close().await;
    assert_eq!(webhook.start_session().await.receive_event().await.get("event_id"), Some(&*id));
}

#[tokio::test]
async fn tool_call_is_receipt_if_host_never_responds_to_pings() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut session = webhook.build_session().with_pings_held().start().await;
    webhook.wait_until_listening().await;
    webhook.post_text("read").await;
    assert_eq!(session.receive_text().await, "read");
    assert_eq!(webhook.get_log().await[0]["state"], "queued");
    session.call_tool("reply", json!({ "chat_id": "c", "text": "done" })).await;
    webhook.wait_until_queue_empty().await;
}

#[tokio::test]
async fn replay_resends_event_with_same_id() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let id = webhook.post_text("again\x1b[2J").await;
    session.receive_event().await;
    webhook.wait_until_queue_empty().await;
    assert_contains(&webhook.run(&["log", "--state", "sent"]).await, "again [2J");
    webhook.run(&["replay", &id]).await;
    assert_eq!(session.receive_event().await.get("event_id"), Some(&*id));
    let missing = webhook.try_run(&["replay", "999"]).await;
    assert_eq!(missing.code, Some(1));
    assert_contains(&missing.stderr, "event 999 not found");
}

#[tokio::test]
async fn live_events_use_one_notification_each() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    join_all((0..150).map(|_| webhook.post_text("live"))).await;
    for _ in 0..150 {
        assert_eq!(session.receive_text().await, "live");
    }
}
