//! Removing a named sender releases every row that is keyed by its name.

use serde_json::{Value, json};

use super::{TOKEN, WebhookFixture, expect_accepted, expect_status};
use crate::support::Session;

fn post_to_chat(webhook: &WebhookFixture, token: &str, chat_id: &str, text: &str) -> reqwest::RequestBuilder {
    let request = webhook.post_unauthenticated("/").bearer_auth(token).header("Idempotency-Key", chat_id);
    request.json(&json!({ "chat_id": chat_id, "text": text }))
}

async fn send_reply(session: &Session, chat_id: &str, text: &str) {
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": text })).await;
}

fn write_senders(webhook: &WebhookFixture, senders: Value) {
    webhook.write_state_file("access.json", json!({ "senders": senders }).to_string());
}

/// Gives the sender `ci`, with the secret `old`, two chats, two idempotency keys and a reply.
async fn start_with_used_sender() -> (WebhookFixture, Session) {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    write_senders(&webhook, json!({ "ci": { "secret": "old" } }));
    let mut session = webhook.start_session().await;
    for chat_id in ["build", "deploy"] {
        expect_accepted(post_to_chat(&webhook, "old", chat_id, "first")).await;
        session.receive_event().await;
    }
    send_reply(&session, "build", "old reply").await;
    webhook.wait_until_queue_empty().await;
    (webhook, session)
}

async fn assert_released(webhook: &WebhookFixture, session: &Session, new_token: &str) {
    let mut stream = webhook.subscribe(new_token, Some("0")).await;
    assert_eq!(expect_accepted(post_to_chat(webhook, new_token, "build", "second")).await["duplicate"], Value::Null);
    expect_accepted(post_to_chat(webhook, TOKEN, "deploy", "second")).await;
    send_reply(session, "build", "new reply").await;
    assert_eq!(stream.receive_text().await, "new reply");
    assert_eq!(webhook.subscribe(TOKEN, Some("0")).await.receive_text().await, "old reply");
}

#[tokio::test]
async fn remove_then_add_releases_replies_chats_and_keys_even_with_the_same_secret() {
    let (webhook, session) = start_with_used_sender().await;
    webhook.run(&["access", "remove", "ci"]).await;
    assert_eq!(webhook.run_with_input(&["access", "add", "ci", "--secret-stdin"], "old").await.code, Some(0));
    assert_released(&webhook, &session, "old").await;
}

#[tokio::test]
async fn manual_removal_releases_chats_to_other_senders() {
    let (webhook, _session) = start_with_used_sender().await;
    expect_status(403, post_to_chat(&webhook, TOKEN, "build", "second")).await;
    write_senders(&webhook, json!({}));
    expect_accepted(post_to_chat(&webhook, TOKEN, "build", "second")).await;
}

#[tokio::test]
async fn manual_replacement_without_a_server_releases_rows_and_withholds_queued_events() {
    let (webhook, session) = start_with_used_sender().await;
    session.close().await;
    let listener = webhook.start_listener().await;
    expect_accepted(post_to_chat(&webhook, "old", "queued", "from the old sender")).await;
    listener.kill().await;
    write_senders(&webhook, json!({ "ci": { "secret": "new" } }));

    let mut session = webhook.start_session().await;
    webhook.post_text("marker").await;
    assert_eq!(session.receive_text().await, "marker");
    assert_released(&webhook, &session, "new").await;
}

#[tokio::test]
async fn rotation_keeps_replies_chats_and_keys() {
    let (webhook, session) = start_with_used_sender().await;
    session.close().await;
    webhook.run(&["access", "rotate", "ci", "--overlap", "0s"]).await;
    let token = webhook.run(&["access", "rotate", "ci", "--overlap", "0s"]).await;
    let _listener = webhook.start_listener().await;
    assert_eq!(webhook.subscribe(&token, Some("0")).await.receive_text().await, "old reply");
    assert_eq!(expect_accepted(post_to_chat(&webhook, &token, "build", "first")).await["duplicate"], true);
    expect_status(403, post_to_chat(&webhook, TOKEN, "build", "second")).await;
}
