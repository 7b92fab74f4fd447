//! Which events of each service are merged, and which go first.

use serde_json::{Value, json};
use sluice_host::event::Event;

use super::{WebhookFixture, expect_accepted};
use crate::support::assert_contains;

fn build_alert_group(name: &str, status: &str, severity: &str) -> Value {
    let alert = json!({ "status": status, "labels": { "alertname": name, "severity": severity } });
    json!({ "groupKey": name, "status": status, "alerts": [alert] })
}

/// Starts a session, and returns all waiting events.
async fn receive_backlog(webhook: &WebhookFixture) -> Vec<Event> {
    webhook.post_text("end of the backlog").await;
    let (mut session, mut events) = (webhook.start_session().await, Vec::<Event>::new());
    while events.last().is_none_or(|event| event.content != "end of the backlog") {
        events.extend(session.receive_events(1).await);
    }
    events.pop();
    events
}

fn list_headlines(events: &[Event]) -> Vec<(&str, Option<&str>)> {
    events.iter().map(|event| (event.content.lines().next().unwrap(), event.get("changes"))).collect()
}

#[tokio::test]
async fn flapping_group_becomes_one_event_behind_a_critical_alert() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let alertmanager = webhook.add_provider("alertmanager", &[]).await;
    for status in ["firing", "resolved"].repeat(6) {
        expect_accepted(alertmanager.post("", build_alert_group("Load", status, "warning"))).await;
    }
    expect_accepted(alertmanager.post("", build_alert_group("Disk", "resolved", "critical"))).await;
    expect_accepted(alertmanager.post("", build_alert_group("Down", "firing", "critical"))).await;
    let expected = [
        ("Alertmanager firing (1 alert): Down", None),
        ("Alertmanager resolved (1 alert): Load", Some("12")),
        ("Alertmanager resolved (1 alert): Disk", None),
    ];
    assert_eq!(list_headlines(&receive_backlog(&webhook).await), expected);
    let log = webhook.get_log().await;
    assert_eq!(log.iter().filter(|entry| entry["state"] == "coalesced" && entry["carried_by"] == "12").count(), 11);
}

#[tokio::test]
async fn repeated_alert_is_held_after_its_first_delivery() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let alertmanager = webhook.add_provider("alertmanager", &[]).await;
    alertmanager.deliver(&mut session, "", &build_alert_group("Load", "firing", "warning")).await;
    let held = expect_accepted(alertmanager.post("", build_alert_group("Load", "resolved", "warning"))).await;
    let next = alertmanager.deliver(&mut session, "", &build_alert_group("Disk", "firing", "warning")).await;
    assert_contains(&next.content, "Disk");
    let log = webhook.get_log().await;
    assert!(log.iter().any(|entry| entry["event_id"] == held["event_id"] && entry["state"] == "queued"), "{log:?}");
}

#[tokio::test]
async fn only_superseded_states_of_one_ci_task_are_merged() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let github = webhook.add_provider("github", &["--events", "all"]).await;
    let build_job = |id: u32, action: &str| {
        let job = json!({ "id": id, "run_id": 9, "name": format!("test {id}"), "conclusion": "failure" });
        ("workflow_job", json!({ "action": action, "workflow_job": job }))
    };
    let build_comment = |id: u32| ("issue_comment", json!({ "issue": { "number": 1 }, "comment": { "id": id } }));
    for (kind, body) in [
        build_job(1, "queued"),
        build_job(1, "in_progress"),
        build_job(2, "completed"),
        build_job(1, "completed"),
        // Out of order, so it must not replace the failure.
        build_job(2, "in_progress"),
        build_comment(1),
        build_comment(2),
    ] {
        expect_accepted(github.post(kind, body)).await;
    }
    for _ in 0..2 {
        expect_accepted(webhook.post().json(&json!({ "text": "same", "chat_id": "c" }))).await;
    }
    let expected = [
        ("GitHub job test 1 failed", Some("3")),
        ("GitHub job test 2 failed", None),
        ("GitHub job test 2 in progress", None),
        ("GitHub comment on issue #1", None),
        ("GitHub comment on issue #1", None),
        ("same", None),
        ("same", None),
    ];
    assert_eq!(list_headlines(&receive_backlog(&webhook).await), expected);
}

#[tokio::test]
async fn coalesce_off_delivers_every_notification() {
    let off = &["--coalesce", "off"][..];
    for (flags, rules, settings) in [(off, &[][..], ""), (&[], off, ""), (&[], &[], "WEBHOOK_COALESCE=off")] {
        let webhook = WebhookFixture::new(flags);
        webhook.write_state_file(".env", settings);
        let mut session = webhook.start_session().await;
        let alertmanager = webhook.add_provider("alertmanager", rules).await;
        for status in ["firing", "resolved", "firing"] {
            let event = alertmanager.deliver(&mut session, "", &build_alert_group("Load", status, "warning")).await;
            assert_eq!((event.get("status"), event.get("changes")), (Some(status), None));
        }
    }
}
