//! The permission relay.

use serde_json::json;
use sluice_host::mcp::ServerMessage;

use super::{TOKEN, WebhookFixture, expect_accepted};
use crate::support::Session;

fn relays_permissions(session: &Session) -> bool {
    session.initialize_result["capabilities"]["experimental"].get("claude/channel/permission").is_some()
}

pub fn send_permission_request(session: &Session, id: &str) {
    let prompt =
        json!({ "request_id": id, "tool_name": "Bash", "description": "Run it", "input_preview": "make clean" });
    session.server.notify("notifications/claude/channel/permission_request", prompt);
}

#[tokio::test]
async fn only_approver_receives_prompt_and_answers_once() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let ci = webhook.run(&["access", "add", "ci"]).await;
    let mut receiver = webhook.start_session().await;
    let phone = webhook.run(&["access", "add", "phone", "--approver"]).await;
    let mut requester = webhook.build_session().start().await;
    assert!(!relays_permissions(&receiver) && relays_permissions(&requester));
    let (mut phone_stream, mut owner_stream, mut ci_stream) = (
        webhook.subscribe(&phone, None).await,
        webhook.subscribe(TOKEN, None).await,
        webhook.subscribe(&ci, None).await,
    );
    let post_text = async |token: &str, text: &str| {
        expect_accepted(webhook.post_unauthenticated("/").bearer_auth(token).body(text.to_owned())).await
    };

    send_permission_request(&requester, "abcde");
    let prompt = phone_stream.next().await.unwrap();
    assert_eq!(prompt.name, "permission_request");
    assert_eq!((&prompt.data["request_id"], &prompt.data["input_preview"]), (&json!("abcde"), &json!("make clean")));

    // From another sender, or without a matching prompt, the text is an ordinary message.
    for (token, text) in [(TOKEN, "yes abcde"), (&ci, "yes abcde"), (&phone, "no sorry")] {
        post_text(token, text).await;
        assert_eq!(receiver.receive_text().await, text);
    }
    assert_eq!(post_text(&phone, "Yes ABCDE").await["behavior"], "allow");
    assert!(
        matches!(requester.receive_message().await, ServerMessage::Verdict(sluice_host::event::Verdict { request_id, behavior }) if request_id == "abcde" && behavior == sluice_host::event::Behavior::Allow)
    );
    assert!(post_text(&phone, "no abcde").await["behavior"].is_null());
    assert!(requester.drain_messages().await.is_empty());

    receiver.call_tool("reply", json!({ "chat_id": "sender:ci", "text": "after the prompt" })).await;
    assert_eq!([owner_stream.receive_text().await, ci_stream.receive_text().await], ["after the prompt"; 2]);
}

#[tokio::test]
async fn revoked_approver_cannot_answer_prompt() {
    let webhook = WebhookFixture::new(&[]);
    let phone = webhook.run(&["access", "add", "phone", "--approver"]).await;
    let mut session = webhook.start_session().await;
    let mut stream = webhook.subscribe(&phone, None).await;
    send_permission_request(&session, "qwert");
    stream.next().await.unwrap();
    let post_verdict =
        || expect_accepted(webhook.post_unauthenticated("/").bearer_auth(&phone).json(&json!({ "text": "no qwert" })));

    webhook.run(&["access", "set", "phone", "--approver=false"]).await;
    post_verdict().await;
    assert_eq!(session.receive_text().await, "no qwert");
    webhook.run(&["access", "set", "phone", "--approver"]).await;
    post_verdict().await;
    assert!(
        matches!(session.receive_message().await, ServerMessage::Verdict(sluice_host::event::Verdict { behavior, .. }) if behavior == sluice_host::event::Behavior::Deny)
    );
}

#[tokio::test]
async fn verdict_accepts_request_id_of_any_length() {
    let webhook = WebhookFixture::new(&[]);
    let phone = webhook.run(&["access", "add", "phone", "--approver"]).await;
    let mut session = webhook.start_session().await;
    let mut stream = webhook.subscribe(&phone, None).await;
    for id in ["7", "Req42abcdef", "toolu_01A-9", "123e4567-e89b-12d3-a456-426614174000"] {
        send_permission_request(&session, id);
        stream.next().await.unwrap();
        expect_accepted(webhook.post_unauthenticated("/").bearer_auth(&phone).body(format!("yes {id}"))).await;
        let message = session.receive_message().await;
        assert!(matches!(&message, ServerMessage::Verdict(verdict) if verdict.request_id == id), "{message:?}");
    }
}
