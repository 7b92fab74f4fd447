//! `show`, `discard` and `replay`, and coalesced events in them.

use serde_json::json;

use super::{collect_field, post_to_chat, run_json};
use crate::support::{assert_contains, assert_not_contains};
use crate::webhook::{TOKEN, WebhookFixture, expect_accepted};

#[tokio::test]
async fn show_prints_complete_text_history_and_own_replies() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut session = webhook.start_session().await;
    let long_text = format!("start\n\t{}\x1b[2Jmiddle{}", "a".repeat(20_000), "b".repeat(20_000));
    let mut ids = Vec::new();
    for (text, reply) in [(&*long_text, "first reply"), ("next", "second reply")] {
        ids.push(post_to_chat(&webhook, TOKEN, "deploys", text).await);
        session.receive_event().await;
        webhook.wait_until_queue_empty().await;
        session.call_tool("reply", json!({ "chat_id": "deploys", "text": reply })).await;
        webhook.wait_for_log(reply).await;
    }

    let event = run_json(&webhook, &["show", &ids[0]]).await;
    assert!(event["text"] == long_text);
    assert_eq!((&event["event_id"], &event["meta"]["chat_id"]), (&json!(ids[0]), &json!("deploys")));
    assert_eq!(collect_field(&event["history"], "state")[..2], ["queued", "sent"]);
    assert_eq!(collect_field(&event["replies"], "text"), ["first reply"]);
    assert_eq!(collect_field(&run_json(&webhook, &["show", &ids[1]]).await["replies"], "text"), ["second reply"]);
    let output = webhook.run(&["show", &ids[0]]).await;
    for expected in ["Text\n  start\n  \taaa", "a [2Jmiddleb", "History\n", "Z queued\n", "Z sent\n    first reply"] {
        assert_contains(&output, expected);
    }

    let output = webhook.try_run(&["show", "99"]).await;
    assert_eq!(output.code, Some(1));
    assert_contains(&output.stderr, "event 99 not found");
}

#[tokio::test]
async fn show_omits_content_of_withheld_event() {
    let webhook = WebhookFixture::new(&[]);
    let token = webhook.run(&["access", "add", "ci"]).await;
    let _listener = webhook.start_listener().await;
    let id = post_to_chat(&webhook, &token, "builds", &"untrusted ".repeat(5000)).await;
    webhook.run(&["access", "remove", "ci"]).await;
    let _session = webhook.start_session().await;
    webhook.wait_for_log("withheld").await;
    let output = webhook.run(&["show", &id, "--json"]).await;
    assert_not_contains(&output, "untrusted");
    assert_not_contains(&output, "inbox");
}

#[tokio::test]
async fn discarded_events_stay_in_log_and_can_be_replayed() {
    let webhook = WebhookFixture::new(&[]);
    let ci_token = webhook.run(&["access", "add", "ci"]).await;
    let _listener = webhook.start_listener().await;
    let first_id = post_to_chat(&webhook, &ci_token, "builds", "one").await;
    post_to_chat(&webhook, &ci_token, "builds", "two").await;
    let third_id = webhook.post_text("three").await;
    webhook.post_text("four").await;

    assert_contains(&webhook.run(&["discard", "--sender", "ci"]).await, "Discarded 2 waiting events.");
    let output = webhook.try_run(&["discard", &third_id, &first_id, "99"]).await;
    assert_eq!(output.code, Some(1));
    assert_contains(&output.stdout, "Discarded 1 waiting event.");
    assert_contains(&output.stderr, &format!("no event is waiting with the ID {first_id}, 99"));
    assert_eq!(webhook.try_run(&["discard"]).await.code, Some(2));
    assert_eq!(webhook.get_status().await["queues"][0]["waiting"], 1);
    let entries = run_json(&webhook, &["log", "--state", "discarded"]).await;
    assert_eq!(collect_field(&entries, "text"), ["one", "two", "three"]);

    webhook.run(&["replay", &first_id]).await;
    let mut session = webhook.start_session().await;
    assert_eq!([session.receive_text().await, session.receive_text().await], ["four", "one"]);
    webhook.wait_until_queue_empty().await;
    let event = run_json(&webhook, &["show", &first_id]).await;
    assert_eq!(collect_field(&event["history"], "state"), ["queued", "discarded", "queued", "sent"]);
    assert_eq!(event["history"][1]["reason"], "discarded by terminal");
}

#[tokio::test]
async fn held_event_is_released_and_show_links_it_with_superseded_one() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let alertmanager = webhook.add_provider("alertmanager", &[]).await;
    let build_alert = |status: &str| json!({ "groupKey": "Load", "status": status, "alerts": [{ "status": status, "labels": { "alertname": "Load" } }] });
    alertmanager.deliver(&mut session, "", &build_alert("firing")).await;
    for status in ["firing", "resolved"] {
        expect_accepted(alertmanager.post("", build_alert(status))).await;
    }
    assert!(session.close().await.is_empty());
    assert_eq!(run_json(&webhook, &["show", "2"]).await["carried_by"], "3");
    assert_eq!(run_json(&webhook, &["show", "3"]).await["carries"], json!(["2"]));

    // Shortens the minute, so that it ends after the next session has started.
    let database = rusqlite::Connection::open(webhook.state_directory.join("store/sluice.db")).unwrap();
    let update = "UPDATE coalescing_groups SET release_at = (unixepoch() + 3) * 1000 WHERE release_at IS NOT NULL";
    assert_eq!(database.execute(update, []), Ok(1));
    let event = webhook.start_session().await.receive_event().await;
    assert_contains(&event.content, "resolved");
    assert_eq!((event.get("event_id"), event.get("changes")), (Some("3"), Some("2")));
}
