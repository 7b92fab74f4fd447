//! Answers and approvals on `/events`, under the `sluice/host` extension.

use serde_json::{Value, json};

use super::{TOKEN, WebhookFixture, expect_accepted};
use crate::support::{HostTurn, Session, assert_contains};

async fn start_turn(webhook: &WebhookFixture) -> (Session, HostTurn) {
    let mut session = webhook.build_session().with_extension(4).start().await;
    webhook.wait_until_listening().await;
    expect_accepted(webhook.post().json(&json!({ "text": "do it", "chat_id": "say \"hi\"" }))).await;
    let turn = HostTurn::start(&mut session).await;
    (session, turn)
}

fn build_approval() -> Value {
    json!({ "tool_name": "Bash", "description": "Clean", "input": { "command": "make clean" } })
}

#[tokio::test]
async fn answer_and_failure_are_published_once() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let (mut session, turn) = start_turn(&webhook).await;
    let mut stream = webhook.subscribe(TOKEN, None).await;
    turn.send_event(json!({ "type": "text_delta", "text": "Do" }));
    turn.end(json!("completed"), "Done").await;
    turn.end(json!("completed"), "Done").await;
    let reply = stream.next().await.unwrap();
    assert_eq!(
        (&*reply.name, &reply.data["chat_id"], &reply.data["text"]),
        ("reply", &json!("say \"hi\""), &json!("Done"))
    );

    webhook.post_text("again").await;
    HostTurn::start(&mut session).await.end(json!({ "failed": "usage limit" }), "").await;
    assert_eq!(stream.receive_text().await, "The turn failed: usage limit");
}

#[tokio::test]
async fn approver_verdict_answers_the_approval_request() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let phone = webhook.run(&["access", "add", "phone", "--approver"]).await;
    let (_session, turn) = start_turn(&webhook).await;
    let mut stream = webhook.subscribe(&phone, None).await;
    for (keyword, is_allowed) in [("yes", true), ("no", false)] {
        let (response, ()) = tokio::join!(turn.send_request("approval", build_approval()), async {
            let prompt = stream.next().await.unwrap().data;
            assert_eq!(prompt["input_preview"], r#"{"command":"make clean"}"#);
            let verdict = format!("{keyword} {}", prompt["request_id"].as_str().unwrap());
            expect_accepted(webhook.post_unauthenticated("/").bearer_auth(&phone).body(verdict)).await;
        });
        assert_eq!(response["is_allowed"], is_allowed);
    }
    webhook.wait_for_log("Denied permission request").await;
}

#[tokio::test]
async fn approval_is_denied_with_notice_without_approver_or_after_timeout() {
    let mut webhook = WebhookFixture::new(&["--enable-reply"]);
    webhook.set_env("SLUICE_ANSWER_WITHIN", "100ms");
    let (_session, turn) = start_turn(&webhook).await;
    let mut stream = webhook.subscribe(TOKEN, None).await;
    let mut expect_denial = async |cause: &str| {
        let response = turn.send_request("approval", build_approval()).await;
        assert_contains(response["reason"].as_str().unwrap(), cause);
        let notice = stream.next().await.unwrap();
        assert_eq!(
            (&response["is_allowed"], &*notice.name, &notice.data["text"]),
            (&json!(false), "notice", &response["reason"])
        );
    };
    expect_denial("no webhook sender is an approver").await;
    webhook.run(&["access", "add", "phone", "--approver"]).await;
    expect_denial("no approver answered").await;
    assert_eq!(turn.send_request("questions", json!([])).await, json!({ "answers": null }));
}
