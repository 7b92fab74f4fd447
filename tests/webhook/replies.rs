//! `reply`, and `GET /events`.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{TOKEN, WebhookFixture, expect_accepted, expect_status};
use crate::support::assert_contains;

fn build_chat_message(chat: &str, text: &str) -> Value {
    json!({ "chat_id": chat, "text": text })
}

#[tokio::test]
async fn reply_is_published_on_event_stream() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut session = webhook.start_session().await;
    session.call_tool("reply", build_chat_message("c", "before anyone listened")).await;
    let mut stream = webhook.subscribe(TOKEN, None).await;
    expect_accepted(webhook.post().json(&build_chat_message("say \"hi\"", "ping"))).await;
    let chat = session.receive_event().await.meta.remove("chat_id").unwrap();
    assert_eq!(session.call_tool("reply", build_chat_message(&chat, "two\n\ndata: lines")).await, "ok");

    let sent = stream.next().await.unwrap();
    assert_eq!(sent.name, "reply");
    assert_eq!(
        sent.data,
        json!({ "chat_id": "say \"hi\"", "text": "two\n\ndata: lines", "ts": sent.data["ts"].as_str().unwrap() })
    );
    assert_contains(
        &session.call_failing_tool("reply", build_chat_message("c", " ")).await,
        "chat_id and text must not be blank",
    );
    assert_contains(&session.call_failing_tool("reply", json!({ "text": "a" })).await, "chat_id");
}

#[tokio::test]
async fn last_event_id_resumes_across_a_restart() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let session = webhook.start_session().await;
    let mut stream = webhook.subscribe(TOKEN, None).await;
    for text in ["one", "two", "three"] {
        session.call_tool("reply", build_chat_message("c", text)).await;
    }
    let first = stream.next().await.unwrap();
    session.kill().await;

    let _listener = webhook.start_listener().await;
    let mut stream = webhook.subscribe(TOKEN, Some(&first.id)).await;
    assert_eq!([stream.receive_text().await, stream.receive_text().await], ["two", "three"]);
    assert_eq!(webhook.subscribe(TOKEN, Some("0")).await.receive_text().await, "one");
    expect_status(400, webhook.get("/events").bearer_auth(TOKEN).header("Last-Event-ID", "x")).await;
}

#[tokio::test]
async fn slow_subscriber_gets_all_replies_and_blocks_no_other() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let session = webhook.start_session().await;
    let (mut slow, mut fast) = (webhook.subscribe(TOKEN, None).await, webhook.subscribe(TOKEN, None).await);
    // More data than the socket buffers can hold.
    let texts: Vec<_> = (0..100).map(|n| format!("{n} {}", "x".repeat(120_000))).collect();
    join_all(texts.iter().map(|text| session.call_tool("reply", build_chat_message("c", text)))).await;
    for stream in [&mut fast, &mut slow] {
        for text in &texts {
            assert!(stream.receive_text().await == *text);
        }
    }
}

#[tokio::test]
async fn named_sender_accesses_only_its_own_chats() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut session = webhook.start_session().await;
    let (ci, cron) = (webhook.run(&["access", "add", "ci"]).await, webhook.run(&["access", "add", "cron"]).await);
    let post = |token: &str, body: Value| webhook.post_unauthenticated("/").bearer_auth(token).json(&body);
    expect_accepted(post(&ci, build_chat_message("build", "failed"))).await;
    expect_accepted(post(TOKEN, build_chat_message("mine", "hello"))).await;
    let notification = json!({ "jsonrpc": "2.0", "method": "notifications/claude/channel", "params": { "content": "x", "meta": { "chat_id": "build" } } });
    for body in [
        build_chat_message("build", "x"),
        build_chat_message("mine", "x"),
        build_chat_message("sender:ci", "x"),
        json!({ "text": "x", "meta": { "chat-id": "build" } }),
        notification,
    ] {
        assert_contains(&expect_status(403, post(&cron, body)).await, "another sender");
    }
    session.call_tool("reply", build_chat_message("later", "unclaimed")).await;
    expect_accepted(post(&cron, build_chat_message("later", "claimed"))).await;
    expect_accepted(post(&cron, json!({ "text": "no chat" }))).await;
    let own = session.receive_events(4).await.remove(3).meta.remove("chat_id").unwrap();
    for (chat, text) in [("mine", "for the user"), ("build", "for ci"), (&own, "for cron")] {
        session.call_tool("reply", build_chat_message(chat, text)).await;
    }

    assert_eq!(webhook.subscribe(&cron, Some("0")).await.receive_text().await, "for cron");
    let mut all = webhook.subscribe(TOKEN, Some("0")).await;
    for text in ["unclaimed", "for the user", "for ci", "for cron"] {
        assert_eq!(all.receive_text().await, text);
    }
    let mut stream = webhook.subscribe(&ci, Some("0")).await;
    assert_eq!(stream.receive_text().await, "for ci");
    webhook.run(&["access", "remove", "ci"]).await;
    session.call_tool("reply", build_chat_message("build", "too late")).await;
    assert!(stream.next().await.is_none());
}
