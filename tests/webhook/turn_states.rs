//! Flow control and event states under the `sluice/host` extension.

use serde_json::{Value, json};

use super::{TOKEN, WebhookFixture, expect_accepted};
use crate::support::{HOST_REQUEST_METHOD, HostTurn, Session, assert_contains, assert_not_contains, wait_until};

async fn start_host(webhook: &WebhookFixture, window: usize) -> Session {
    let session = webhook.build_session().with_extension(window).start().await;
    webhook.wait_until_listening().await;
    session
}

async fn post_to_chat(webhook: &WebhookFixture, chat_id: &str, text: &str) {
    expect_accepted(webhook.post().json(&json!({ "text": text, "chat_id": chat_id }))).await;
}

async fn list_states(webhook: &WebhookFixture) -> Vec<Value> {
    webhook.get_log().await.iter().map(|entry| entry["state"].clone()).collect()
}

#[tokio::test]
async fn host_has_one_event_for_each_chat_within_window() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut host = start_host(&webhook, 2).await;
    for (chat_id, text) in [("a", "a1"), ("a", "a2"), ("b", "b1"), ("c", "c1")] {
        post_to_chat(&webhook, chat_id, text).await;
    }
    let (first, second) = (HostTurn::start(&mut host).await, HostTurn::start(&mut host).await);
    assert_eq!(list_states(&webhook).await, ["seen", "queued", "seen", "queued"]);
    assert_eq!(host.drain_messages().await, []);

    second.end(json!("completed"), "done").await;
    assert_eq!(host.receive_text().await, "c1");
    first.end(json!("completed"), "done").await;
    assert_eq!(host.receive_text().await, "a2");
    assert_eq!(list_states(&webhook).await, ["answered", "queued", "answered", "queued"]);
}

#[tokio::test]
async fn withheld_event_does_not_block_its_chat() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let token = webhook.run(&["access", "add", "ci"]).await;
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth(token).body("withheld")).await;
    webhook.run(&["access", "remove", "ci"]).await;
    webhook.post_text("first").await;
    let mut host = start_host(&webhook, 4).await;
    webhook.post_text("second").await;
    assert_eq!(host.receive_text().await, "first");
}

#[tokio::test]
async fn backlog_is_delivered_without_digest() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let _listener = webhook.start_listener().await;
    for index in 0..40 {
        post_to_chat(&webhook, &format!("c{index}"), &index.to_string()).await;
    }
    let mut host = start_host(&webhook, 64).await;
    for index in 0..40 {
        assert_eq!(host.receive_text().await, index.to_string());
    }
}

#[tokio::test]
async fn failed_and_cancelled_turns_are_logged_with_reason_and_can_be_replayed() {
    let webhook = WebhookFixture::new(&[]);
    let mut host = start_host(&webhook, 4).await;
    let id = webhook.post_text("first").await;
    webhook.post_text("second").await;
    HostTurn::start(&mut host).await.end(json!({ "failed": "usage limit" }), "").await;
    HostTurn::start(&mut host).await.end(json!("cancelled"), "").await;
    let log = webhook.get_log().await;
    assert_eq!(list_states(&webhook).await, ["failed", "failed"]);
    assert_eq!([&log[0]["reason"], &log[1]["reason"]], ["usage limit", "stopped by a user"]);

    webhook.run(&["replay", &id]).await;
    assert_eq!(host.receive_event().await.get("event_id"), Some(&*id));
}

#[tokio::test]
async fn repeated_start_and_end_have_no_effect() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut host = start_host(&webhook, 4).await;
    let mut stream = webhook.subscribe(TOKEN, None).await;
    webhook.post_text("question").await;
    let turn = HostTurn::start(&mut host).await;
    turn.end(json!("completed"), "answer").await;
    turn.report_start().await;
    turn.end(json!({ "failed": "late" }), "repeated").await;
    assert_eq!(list_states(&webhook).await, ["answered"]);
    host.call_tool("reply", json!({ "chat_id": "c", "text": "sentinel" })).await;
    assert_eq!([stream.receive_text().await, stream.receive_text().await], ["answer", "sentinel"]);
}

#[tokio::test]
async fn event_without_agent_stays_queued_and_is_sent_again() {
    for reports_start in [false, true] {
        let webhook = WebhookFixture::new(&[]);
        let mut host = start_host(&webhook, 4).await;
        webhook.post_text("first").await;
        webhook.post_text("second").await;
        let event = host.receive_event().await;
        let turn = HostTurn::new(&host, &event);
        if reports_start {
            turn.report_start().await;
        }
        turn.end(json!({ "not_started": "claud: not found" }), "").await;
        assert_contains(&webhook.wait_for_status("no agent could start: claud: not found").await, "2 events waiting");
        assert_eq!(list_states(&webhook).await, ["queued", "queued"]);

        HostTurn::start(&mut host).await.end(json!("completed"), "").await;
        assert_eq!(host.receive_text().await, "second");
        wait_until("the problem to clear", async || !webhook.run(&["status"]).await.contains("Problem")).await;
    }
}

#[tokio::test]
async fn killed_session_fails_started_event_and_requeues_unstarted_event() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut host = start_host(&webhook, 4).await;
    post_to_chat(&webhook, "a", "started").await;
    let mut turn = HostTurn::start(&mut host).await;
    post_to_chat(&webhook, "b", "only read").await;
    host.receive_event().await;
    host.kill().await;

    let mut host = start_host(&webhook, 4).await;
    assert_eq!(host.receive_text().await, "only read");
    webhook.wait_for_log("interrupted: the session exited during the turn").await;
    assert_eq!(list_states(&webhook).await, ["failed", "queued"]);
    assert_eq!(host.drain_messages().await, []);

    // The agent outlived its server.
    turn.client = (*host.server).clone();
    turn.end(json!("completed"), "late answer").await;
    assert_eq!(list_states(&webhook).await, ["answered", "queued"]);
}

#[tokio::test]
async fn invalid_turn_request_gets_error_without_its_values() {
    let webhook = WebhookFixture::new(&[]);
    let host = start_host(&webhook, 4).await;
    let params = json!({ "turn_id": "t", "session_id": "s", "questions": "private text" });
    let error = host.server.request(HOST_REQUEST_METHOD, params).await.unwrap_err().to_string();
    assert_contains(&error, "invalid params for sluice/turn");
    assert_not_contains(&error, "private text");
}
