//! A small payload is committed with its event, and a large one is synced as a file. Both are as durable as the event.

use std::fs;

use serde_json::{Value, json};

use super::provider_client::read_payload_file;
use super::{WebhookFixture, expect_accepted};
use crate::support::SimulatedDisk;

#[tokio::test]
async fn payload_of_any_size_survives_power_loss_before_and_after_delivery() {
    let mut webhook = WebhookFixture::new(&[]);
    let disk = SimulatedDisk::install(&mut webhook);
    let listener = webhook.start_listener().await;
    let sender = webhook.add_provider("standard", &[]).await;
    let bodies = [10, 20_000, 200_000].map(|length| json!({ "type": "build.failed", "log": "x".repeat(length) }));
    for body in &bodies {
        expect_accepted(sender.post("", body)).await;
    }
    listener.kill().await;

    for is_replay in [false, true] {
        disk.simulate_power_loss();
        let mut session = webhook.start_session().await;
        for (id, expected) in (1..).zip(&bodies) {
            if is_replay {
                webhook.run(&["replay", &id.to_string()]).await;
            }
            let payload: Value = serde_json::from_str(&read_payload_file(&session.receive_event().await)).unwrap();
            assert!(payload == *expected, "event {id} has a different payload");
        }
        webhook.wait_until_queue_empty().await;
        session.kill().await;
    }
}

#[tokio::test]
async fn show_names_existing_payload_file_of_queued_event() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    expect_accepted(webhook.post().json(&json!({ "text": "failed", "job": "import" }))).await;
    let details: Value = serde_json::from_str(&webhook.run(&["show", "1", "--json"]).await).unwrap();
    let path = details["files"][0].as_str().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap()["job"], "import");

    fs::write(path, "edited").unwrap();
    webhook.run(&["show", "1"]).await;
    assert_eq!(fs::read_to_string(path).unwrap(), "edited");
}
