//! Bounds on requests, the queue, the log and the inbox.

use std::path::Path;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{TOKEN, WebhookFixture, expect_status, send_request};
use crate::support::{assert_contains, run_with_timeout, wait_until};

fn build_request_head(framing: &str) -> String {
    format!("POST / HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n{framing}\r\n\r\n")
}

#[tokio::test]
async fn body_over_25_mb_is_rejected_before_reading() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let response = webhook
        .send_raw_request(&build_request_head("Expect: 100-continue\r\nConnection: close\r\nContent-Length: 26214401"))
        .await;
    assert!(response.starts_with("HTTP/1.1 413"), "{response}");
    let chunk = format!("100000\r\n{}\r\n", "x".repeat(1 << 20));
    let response =
        webhook.send_raw_request(&(build_request_head("Transfer-Encoding: chunked") + &chunk.repeat(26))).await;
    assert!(response.starts_with("HTTP/1.1 413"), "{response}");
}

#[tokio::test]
async fn concurrent_large_bodies_use_bounded_memory() {
    let webhook = WebhookFixture::new(&[]);
    let listener = webhook.start_listener().await;
    let responses = join_all((0..16).map(|_| send_request(webhook.post().body(vec![b'x'; 20_000_000])))).await;
    assert!(
        responses.iter().all(|(status, _)| [200, 503].contains(status))
            && responses.iter().any(|(status, _)| *status == 200)
    );
    let peak = listener.read_proc_status_field("VmHWM");
    assert!((20_000..160_000).contains(&peak), "{peak} KB");
}

#[tokio::test]
async fn slow_and_idle_connections_are_closed() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let starts = [
        String::new(),
        "POST / HT".into(),
        build_request_head("Content-Length: 9") + "half",
        build_request_head("Content-Length: 2") + "ok",
    ];
    let responses = join_all(starts.map(async |start| {
        let (mut stream, mut response) = (webhook.connect().await, String::new());
        stream.write_all(start.as_bytes()).await.unwrap();
        run_with_timeout("the server to close the connection", stream.read_to_string(&mut response)).await.unwrap();
        response
    }))
    .await;
    assert_contains(&responses[2], "408");
    assert_contains(&responses[3], "200 OK");
}

#[tokio::test]
async fn full_queue_gives_retry_after_and_accepts_retry() {
    for (setting, value) in [("SLUICE_QUEUE_EVENTS", "2"), ("SLUICE_QUEUE_SIZE", "2.5 KB")] {
        let mut webhook = WebhookFixture::new(&[]);
        webhook.set_env(setting, value);
        let _listener = webhook.start_listener().await;
        let text = "x".repeat(1_000);
        webhook.post_text(&text).await;
        webhook.post_text(&text).await;
        let post_third_event = || webhook.post().header("Idempotency-Key", "3").body(text.clone());
        let response = post_third_event().send().await.unwrap();
        assert_eq!((response.status().as_u16(), response.headers().contains_key("retry-after")), (503, true));
        webhook.wait_for_status("the queue is full").await;

        let mut session = webhook.start_session().await;
        webhook.wait_until_queue_empty().await;
        assert!(!expect_status(200, post_third_event()).await.contains("duplicate"));
        assert_eq!(session.receive_events(3).await.len(), 3);
    }
}

#[tokio::test]
async fn pruning_removes_history_but_not_pending_events() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.set_env("SLUICE_LOG_EVENTS", 5);
    let _listener = webhook.start_listener().await;
    for n in 0..20 {
        webhook.post_text(&n.to_string()).await;
    }
    assert_eq!(webhook.get_log().await.len(), 20);
    let _session = webhook.start_session().await;
    webhook.wait_until_queue_empty().await;
    assert_eq!(webhook.post_text("one more").await, "21");
    assert_eq!(webhook.get_log().await.len(), 5);
}

#[tokio::test]
async fn inbox_file_is_pruned_with_its_event_by_size_or_age() {
    for (setting, value) in [("SLUICE_INBOX_SIZE", "50 KB"), ("SLUICE_LOG_AGE", "1s")] {
        let mut webhook = WebhookFixture::new(&[]);
        webhook.set_env(setting, value);
        let mut session = webhook.start_session().await;
        webhook.write_state_file("inbox/not-ours.jpg", "");
        webhook.post_text(&"x".repeat(30_000)).await;
        let first = session.receive_event().await.meta.remove("full_path").unwrap();
        wait_until("the first file to be deleted", async || {
            webhook.post_text(&"x".repeat(30_000)).await;
            assert!(Path::new(&session.receive_event().await.meta["full_path"]).exists());
            !Path::new(&first).exists()
        })
        .await;
        assert!(webhook.get_log().await.iter().all(|entry| entry["event_id"] != "1"));
        assert!(webhook.state_directory.join("inbox/not-ours.jpg").exists());
    }
}

/// With 200 open files, the server allows 100 connections and 50 streams.
async fn start_listener_with_low_file_limit(webhook: &WebhookFixture) -> tokio::process::Child {
    let mut command = webhook.build_command_for("/bin/sh".as_ref());
    command.args(["-c", r#"ulimit -n 200 && exec "$0" listen "$@""#]).arg(&webhook.binary).args(&webhook.flags);
    let child = command.stderr(std::process::Stdio::null()).spawn().unwrap();
    webhook.wait_until_listening().await;
    child
}

#[tokio::test]
async fn idle_connections_are_evicted_for_new_ones_but_streams_are_not() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let _listener = start_listener_with_low_file_limit(&webhook).await;
    let session = webhook.start_session().await;
    let mut stream = webhook.subscribe(TOKEN, None).await;
    let mut connections = Vec::new();
    for index in 0..150 {
        let mut connection = webhook.connect().await;
        let start = if index % 2 == 0 { build_request_head("Content-Length: 9") + "half" } else { String::new() };
        connection.write_all(start.as_bytes()).await.unwrap();
        connections.push(connection);
    }
    webhook.post_text("accepted").await;
    // After a timeout instead of an eviction, this connection would have received a 408.
    let mut response = Vec::new();
    let _ = run_with_timeout("the eviction", connections[0].read_to_end(&mut response)).await;
    assert_eq!(String::from_utf8_lossy(&response), "");
    session.call_tool("reply", serde_json::json!({ "chat_id": "c", "text": "still open" })).await;
    assert_eq!(stream.receive_text().await, "still open");
}

#[tokio::test]
async fn stream_beyond_the_limit_gets_503_and_posts_continue() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = start_listener_with_low_file_limit(&webhook).await;
    let _streams = join_all((0..50).map(|_| webhook.subscribe(TOKEN, None))).await;
    assert_contains(&expect_status(503, webhook.get("/events").bearer_auth(TOKEN)).await, "too many streams");
    webhook.post_text("accepted").await;
    webhook.wait_for_log("too many streams").await;
}
