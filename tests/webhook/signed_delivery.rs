//! Responses of `/hook/NAME`: filters, backpressure, deadlines and large bodies.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::provider_client::{get_unix_time, read_payload_file};
use super::{WebhookFixture, expect_accepted, expect_status, send_request};
use crate::support::{assert_contains, assert_not_contains, wait_until};

fn build_run_event(action: &str, conclusion: Option<&str>) -> Value {
    json!({ "action": action, "workflow_run": { "id": fastrand::u32(..), "conclusion": conclusion } })
}

#[tokio::test]
async fn filtered_delivery_gets_200_and_is_logged() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let github = webhook.add_provider("github", &[]).await;
    let is_filtered = async |kind, body: Value| expect_accepted(github.post(kind, body)).await["filtered"].is_string();
    assert!(is_filtered("ping", json!({ "zen": "unseen words" })).await);
    assert!(is_filtered("workflow_run", build_run_event("in_progress", None)).await);
    webhook.wait_for_log("filtered: ping is excluded by default").await;
    webhook.wait_for_log("filtered: workflow_run:in_progress").await;

    let set = webhook.run(&["access", "set", "github", "--events", "workflow_run:failure,ping"]).await;
    assert_contains(&set, "events workflow_run:failure,ping");
    assert!(is_filtered("workflow_run", build_run_event("completed", Some("success"))).await);
    webhook.wait_for_log("filtered: workflow_run:success does not match this sender's --events").await;
    assert_not_contains(&webhook.read_all_state(), "unseen");
    let event = github.deliver(&mut session, "workflow_run", &build_run_event("completed", Some("timed_out"))).await;
    assert_eq!((event.get("status"), event.get("severity")), (Some("timed_out"), Some("error")));
    // A filtered delivery has no deduplication key, so it can be redelivered once the filter includes it.
    github.deliver(&mut session, "ping", &json!({ "zen": "unseen words" })).await;
}

#[tokio::test]
async fn full_queue_gives_503_and_retry_is_not_duplicate() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.set_env("SLUICE_QUEUE_EVENTS", 1);
    let _listener = webhook.start_listener().await;
    let sentry = webhook.add_provider("sentry", &[]).await;
    webhook.post_text("first").await;
    let post = || sentry.post_with_id("1", get_unix_time(), "issue", "{}");
    assert_contains(&expect_status(503, post()).await, "the queue is full");
    let mut session = webhook.start_session().await;
    webhook.wait_until_queue_empty().await;
    assert!(expect_accepted(post()).await["duplicate"].is_null());
    assert_eq!(session.receive_events(2).await[1].get("event"), Some("issue"));
}

#[tokio::test]
async fn stalled_store_gives_503_by_deadline_and_keeps_event() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let github = webhook.add_provider("github", &[]).await;
    let store = webhook
        .list_state_files()
        .into_iter()
        .find(|path| path.extension().is_some_and(|extension| extension == "db"))
        .unwrap();
    let blocking_connection = rusqlite::Connection::open(store).unwrap();
    blocking_connection.execute_batch("BEGIN IMMEDIATE").unwrap();
    let post = || github.post_with_id("1", get_unix_time(), "star", "{}");
    let start = Instant::now();
    assert_contains(&expect_status(503, post()).await, "not stored yet");
    // Generous, for a busy machine. The store itself waits much longer.
    assert!(start.elapsed() < Duration::from_secs(2));
    drop(blocking_connection);
    assert_eq!(session.receive_event().await.get("event"), Some("star"));
    assert_eq!(expect_accepted(post()).await["duplicate"], true);
}

#[tokio::test]
async fn unverified_bodies_do_not_use_authenticated_capacity() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let (github, gitlab) = (webhook.add_provider("github", &[]).await, webhook.add_provider("gitlab", &[]).await);
    let head =
        "POST /hook/github HTTP/1.1\r\nHost: x\r\nX-Hub-Signature-256: sha256=00\r\nContent-Length: 26214400\r\n\r\n";
    let build_large_body = |size: usize| json!({ "padding": "x".repeat(size) });
    let mut unfinished = [webhook.connect().await, webhook.connect().await];
    for stream in &mut unfinished {
        stream.write_all(head.as_bytes()).await.unwrap();
    }
    // A declared length reserves no capacity.
    expect_accepted(github.post("ping", build_large_body(500_000))).await;
    for stream in &mut unfinished {
        stream.write_all(&vec![b'x'; 26_214_399]).await.unwrap();
    }
    wait_until("the memory limit to be reached", async || {
        send_request(github.post("ping", build_large_body(500_000))).await.1.contains("too many large")
    })
    .await;
    expect_accepted(github.post("ping", build_large_body(1_000))).await;
    expect_accepted(gitlab.post("", build_large_body(500_000))).await;
    webhook.post_text(&"x".repeat(500_000)).await;
}

#[tokio::test]
async fn huge_payload_uses_bounded_memory_and_file_is_complete() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let alertmanager = webhook.add_provider("alertmanager", &[]).await;
    let body = format!(r#"{{"alerts":[{}0],"status":"firing"}}"#, "0,".repeat(5_000_000));
    assert!([200, 503].contains(&send_request(alertmanager.post("", &body)).await.0));
    let event = session.receive_event().await;
    assert_contains(&event.content, "Alertmanager firing");
    assert_contains(&event.content, "The payload is very large");
    assert!(event.content.len() < 1_000 && read_payload_file(&event) == body);
    assert!(session.read_proc_status_field("VmHWM") < 120_000, "{} KB", session.read_proc_status_field("VmHWM"));
}

#[tokio::test]
async fn payload_with_lone_surrogate_is_delivered() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let sentry = webhook.add_provider("sentry", &[]).await;
    expect_accepted(sentry.post("issue", r#"{"action":"created","data":{"issue":{"title":"cut \ud83d"}}}"#)).await;
    assert_contains(&session.receive_text().await, "Sentry issue created: cut \u{fffd}");
}

#[tokio::test]
async fn invalid_body_and_disabled_policy_are_rejected_with_cause() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let github = webhook.add_provider("github", &[]).await;
    assert_contains(&expect_status(400, github.post("push", "{\n\"a\": }")).await, "line 2 column");
    assert_contains(&expect_status(400, github.post("push", "[".repeat(5_000))).await, "recursion limit");
    assert_contains(&expect_status(400, github.post("push", " ")).await, "empty");
    webhook.run(&["access", "policy", "disabled"]).await;
    assert_contains(&expect_status(403, github.post("ping", "{}")).await, "disabled");
}

#[tokio::test]
async fn delivery_selects_session_and_owns_its_chat() {
    let webhook = WebhookFixture::new(&[]);
    let _first = webhook.start_session().await;
    let mut second = webhook.build_session().project("docs").start().await;
    let gitlab = webhook.add_provider("gitlab", &[]).await;
    let body = json!({ "object_kind": "pipeline", "object_attributes": { "id": 4, "status": "failed" } });
    expect_accepted(gitlab.post("", body).query(&[("session", "docs")])).await;
    let chat = second.receive_event().await.meta.remove("chat_id").unwrap();
    let other = webhook.run(&["access", "add", "ci"]).await;
    expect_status(
        403,
        webhook.post_unauthenticated("/").bearer_auth(other).json(&json!({ "text": "mine", "chat_id": chat })),
    )
    .await;
}
