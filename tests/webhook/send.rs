//! `sluice-webhook send`.

use super::WebhookFixture;
use crate::support::{assert_contains, find_free_port};

#[tokio::test]
async fn send_finds_receiver_and_token_and_posts_text_unchanged() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.env.remove("WEBHOOK_TOKEN");
    let mut first = webhook.start_session().await;
    let mut second = webhook.build_session().project("a&b").start().await;
    webhook.wait_for_status("on http://").await;

    let id = webhook.run(&["send", "--chat-id", "c", "--meta", "job=a=b", "the build", "failed"]).await;
    let event = first.receive_event().await;
    assert_eq!(event.content, "the build failed");
    assert_eq!(
        ["event_id", "chat_id", "job", "sender"].map(|key| event.get(key).unwrap()),
        [&*id, "c", "a=b", "default"]
    );

    for (input, text) in
        [(&br#"{"text":"no JSON"}"#[..], r#"{"text":"no JSON"}"#), (b"text=a\xff\n", "text=a\u{fffd}\n")]
    {
        assert_eq!(webhook.run_with_input(&["send", "--session", "a&b"], input).await.code, Some(0));
        let event = second.receive_event().await;
        assert_eq!((&*event.content, event.get("chat_id")), (text, None));
    }
}

#[tokio::test]
async fn send_reports_cause_of_failure() {
    let webhook = WebhookFixture::new(&[]);
    let run_failing_command = async |args: &[&str]| {
        let output = webhook.try_run(args).await;
        assert_eq!(output.code, Some(1));
        output.stderr
    };
    assert_contains(&run_failing_command(&["send", "x"]).await, "no receiver is running");
    let _listener = webhook.start_listener().await;
    webhook.wait_for_status("on http://").await;
    assert_contains(&run_failing_command(&["send"]).await, "empty");

    let port = find_free_port().to_string();
    let _other =
        webhook.build_command().args(["listen", "--listen-port", &port]).env("SLUICE_LOG", "error").spawn().unwrap();
    webhook.wait_for_status(&format!("on http://127.0.0.1:{port}")).await;
    assert_contains(&run_failing_command(&["send", "x"]).await, "Choose one with --listen-port");
    webhook.run(&["send", "--listen-port", &port, "x"]).await;
    webhook.run(&["access", "policy", "disabled"]).await;
    assert_contains(&run_failing_command(&["send", "--listen-port", &port, "x"]).await, "the policy is disabled");
}
