//! No request is acknowledged until its data would survive a power loss.

use std::fs;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use sluice_host::mcp::ServerMessage;
use tokio::time::timeout;

use super::approval::send_permission_request;
use super::{TOKEN, WebhookFixture, expect_accepted, expect_status};
use crate::support::{SimulatedDisk, assert_contains};

#[tokio::test]
async fn acknowledged_events_survive_power_loss() {
    let mut webhook = WebhookFixture::new(&[]);
    let disk = SimulatedDisk::install(&mut webhook);
    let listener = webhook.start_listener().await;
    // Enough data to fill the write-ahead log, so that it restarts.
    let mut texts: Vec<_> = (0..320).map(|n| format!("{n:03} {}", "x".repeat(15_000))).collect();
    for batch in texts.chunks(16) {
        join_all(batch.iter().map(|text| webhook.post_text(text))).await;
    }
    let long = "y".repeat(50_000);
    webhook.post_text(&long).await;
    webhook.post_text("last").await;
    listener.kill().await;
    disk.simulate_power_loss();

    let mut events = webhook.start_session().await.receive_events(322).await;
    assert_eq!(events.pop().unwrap().content, "last");
    assert!(fs::read_to_string(events.pop().unwrap().get("full_path").unwrap()).unwrap() == long);
    texts.retain(|text| events.iter().all(|event| event.content != *text));
    assert_eq!(texts.len(), 0);
}

#[tokio::test]
async fn response_and_delivery_wait_for_sync() {
    let mut webhook = WebhookFixture::new(&[]);
    let disk = SimulatedDisk::install(&mut webhook);
    let mut session = webhook.start_session().await;
    disk.stall_syncs();
    let mut posted = Box::pin(webhook.post_text("slow"));
    tokio::select! {
        _ = session.receive_text() => panic!("the event was delivered before the sync"),
        _ = &mut posted => panic!("the request was acknowledged before the sync"),
        () = tokio::time::sleep(Duration::from_millis(300)) => {}
    }
    disk.clear_faults();
    posted.await;
    assert_eq!(session.receive_text().await, "slow");
}

#[tokio::test]
async fn failed_sync_rejects_requests_until_disk_recovers() {
    for restart in [false, true] {
        let mut webhook = WebhookFixture::new(&[]);
        let disk = SimulatedDisk::install(&mut webhook);
        let mut listener = webhook.start_listener().await;
        webhook.post_text("before").await;
        disk.fail_syncs();
        let build_retried_request = || webhook.post().header("Idempotency-Key", "1").body("retried");
        assert_contains(&expect_status(503, build_retried_request()).await, "failed to store the event");
        listener.wait_for_stderr("Is the disk full or failing?").await;
        if restart {
            listener.kill().await;
            disk.clear_faults();
            listener = webhook.start_listener().await;
        }
        disk.clear_faults();
        expect_accepted(build_retried_request()).await;
        webhook.post_text("after").await;
        listener.kill().await;
        disk.simulate_power_loss();

        let texts: Vec<_> =
            webhook.start_session().await.receive_events(3).await.into_iter().map(|event| event.content).collect();
        assert_eq!(texts, ["before", "retried", "after"]);
    }
}

#[tokio::test]
async fn subscriber_receives_reply_only_after_sync() {
    let mut webhook = WebhookFixture::new(&["--enable-reply"]);
    let disk = SimulatedDisk::install(&mut webhook);
    let session = webhook.start_session().await;
    let mut stream = webhook.subscribe(TOKEN, None).await;
    disk.stall_syncs();
    let replied = session.server.call_tool("reply", json!({ "chat_id": "c", "text": "done" }));
    assert!(timeout(Duration::from_millis(300), stream.next()).await.is_err());
    disk.clear_faults();
    assert_eq!(stream.receive_text().await, "done");
    assert!(!replied.await.unwrap().is_error);
}

#[tokio::test]
async fn failed_sync_loses_no_verdict() {
    let mut webhook = WebhookFixture::new(&["--enable-reply"]);
    let phone = webhook.run(&["access", "add", "phone", "--approver"]).await;
    let _receiver = webhook.start_listener().await;
    let disk = SimulatedDisk::install(&mut webhook);
    let mut session = webhook.build_session().start().await;
    let mut prompts = webhook.subscribe(&phone, None).await;
    send_permission_request(&session, "abcde");
    prompts.next().await.unwrap();
    // The call returns when the session has no sync in progress.
    session.call_tool("reply", json!({ "chat_id": "c", "text": "waiting" })).await;
    disk.fail_syncs();
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth(&phone).body("yes abcde")).await;
    session.wait_for_stderr("Is the disk full or failing?").await;
    disk.clear_faults();
    assert_eq!(
        session.receive_message().await,
        ServerMessage::Verdict(sluice_host::event::Verdict {
            request_id: "abcde".into(),
            behavior: sluice_host::event::Behavior::Allow
        })
    );
}
