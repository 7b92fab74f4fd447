//! Priorities in a backlog, and digests for a backlog and for a host with a small message buffer.

use std::time::Instant;

use serde_json::json;

use super::{WebhookFixture, expect_accepted, expect_status};
use crate::support::{HostTurn, Session, expand_digest};

async fn post_events(webhook: &WebhookFixture, count: usize) {
    for n in 0..count {
        expect_accepted(
            webhook.post().json(&json!({ "text": format!("event {n}"), "chat_id": format!("c{}", n % 3) })),
        )
        .await;
    }
}

/// Checks that all events of `post_events` arrive complete and in order, and returns the notification count.
async fn count_notifications(session: &mut Session, count: usize) -> usize {
    let (mut events, mut notifications) = (Vec::new(), 0);
    while events.len() < count {
        let notification = session.receive_event().await;
        assert!(notification.content.len() <= 16_000);
        events.extend(expand_digest(notification));
        notifications += 1;
    }
    let expected = (0..count).map(|n| (format!("event {n}"), format!("c{}", n % 3)));
    assert!(events.into_iter().map(|mut event| (event.content, event.meta.remove("chat_id").unwrap())).eq(expected));
    notifications
}

#[tokio::test]
async fn backlog_uses_at_most_32_notifications_and_live_events_one_each() {
    for (count, expected) in [(32, 32), (40, 32), (700, 32)] {
        let webhook = WebhookFixture::new(&[]);
        let _listener = webhook.start_listener().await;
        post_events(&webhook, count).await;
        let mut session = webhook.start_session().await;
        assert_eq!(count_notifications(&mut session, count).await, expected);
        post_events(&webhook, 40).await;
        assert_eq!(count_notifications(&mut session, 40).await, 40);
    }
}

#[tokio::test]
async fn live_burst_fits_syntic_message_buffer() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.build_session().client("Syntic Code").start().await;
    webhook.wait_until_listening().await;
    let started_at = Instant::now();
    post_events(&webhook, 200).await;
    let notification_count = count_notifications(&mut session, 200).await as u64;
    // The window releases one more slot every 30 seconds.
    let elapsed = started_at.elapsed();
    assert!(notification_count <= 32 + elapsed.as_secs() / 30, "{notification_count} notifications in {elapsed:?}");
}

#[tokio::test]
async fn full_window_opens_on_session_activity() {
    let webhook = WebhookFixture::new(&["--max-waiting", "1", "--enable-reply"]);
    let mut session = webhook.start_session().await;
    webhook.post_text("first").await;
    assert_eq!(session.receive_text().await, "first");
    post_events(&webhook, 5).await;
    assert_eq!(session.drain_messages().await, []);
    session.call_tool("reply", json!({ "chat_id": "c", "text": "done" })).await;
    assert_eq!(count_notifications(&mut session, 5).await, 1);
}

#[tokio::test]
async fn waiting_events_are_delivered_by_priority_and_in_order_within_chat() {
    for uses_extension in [false, true] {
        let webhook = WebhookFixture::new(&["--coalesce", "off"]);
        let _listener = webhook.start_listener().await;
        let alertmanager = webhook.add_provider("alertmanager", &[]).await;
        let slack = webhook.add_provider("slack", &["--authors", "U1"]).await;
        let build_alert = |group: &str, severity: &str| {
            let alert = json!({ "status": "firing", "labels": { "alertname": group, "severity": severity } });
            alertmanager.post("", json!({ "groupKey": group, "status": "firing", "alerts": [alert] }))
        };
        let message = json!({ "type": "app_mention", "user": "U1", "channel": "C1", "ts": "1.0", "text": "hello" });
        for request in [
            build_alert("load", "warning"),
            build_alert("disk", "warning"),
            build_alert("down", "critical"),
            build_alert("disk", "critical"),
            slack.post("", json!({ "type": "event_callback", "event_id": "E1", "event": message })),
        ] {
            expect_status(200, request).await;
        }
        let log = webhook.get_log().await;

        let builder = webhook.build_session();
        let mut session = if uses_extension { builder.with_extension(1) } else { builder }.start().await;
        for index in [4, 1, 2, 3, 0] {
            let event = session.receive_event().await;
            assert_eq!(event.meta["event_id"], log[index]["event_id"], "{}", event.content);
            if uses_extension {
                HostTurn::new(&session, &event).end(json!("completed"), "").await;
            }
        }
        webhook.wait_until_queue_empty().await;
    }
}
