//! Authentication and authorization.

use std::os::unix::fs::PermissionsExt;

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{TOKEN, WebhookFixture, expect_accepted, expect_status, send_request};
use crate::support::{assert_contains, assert_not_contains, wait_until};

#[tokio::test]
async fn request_without_valid_token_is_rejected_and_not_stored() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let build_request = || webhook.post_unauthenticated("/").body("unauthorized words");
    for request in [
        build_request(),
        build_request().bearer_auth(&TOKEN[1..]),
        build_request().bearer_auth(format!("{TOKEN}x")),
        build_request().header("authorization", "Bearer"),
        build_request().basic_auth(TOKEN, None::<&str>),
        webhook.get("/events"),
    ] {
        let body = expect_status(401, request).await;
        assert_contains(&body, "sluice-webhook access token");
        assert_not_contains(&body, TOKEN);
    }
    expect_accepted(webhook.post_unauthenticated("/").basic_auth("anyone", Some(TOKEN)).body("basic")).await;
    expect_accepted(
        webhook.post_unauthenticated("/").header("authorization", format!("bearer  {TOKEN}")).body("lower case"),
    )
    .await;
    assert_eq!((session.receive_text().await, session.receive_text().await), ("basic".into(), "lower case".into()));
    webhook.wait_for_log("unknown credential").await;
    assert_not_contains(&webhook.read_all_state(), "unauthorized");
    assert_not_contains(&(webhook.read_all_state() + &session.read_stderr()), &TOKEN[1..]);
}

#[tokio::test]
async fn first_start_generates_one_token_and_private_files() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.set_env("WEBHOOK_TOKEN", "");
    webhook.write_state_file(".env", "# mine\r\nOTHER=1");
    let (_first, _second, token) =
        tokio::join!(webhook.start_session(), webhook.start_session(), webhook.run(&["access", "token"]));
    assert_eq!(webhook.read_state_file(".env"), format!("# mine\nOTHER=1\nWEBHOOK_TOKEN={token}\n"));
    assert!(token.len() >= 32);
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth(token).body("x".repeat(20_000))).await;
    webhook.run(&["access", "add", "ci"]).await;
    for path in webhook.list_state_files() {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[tokio::test]
async fn token_in_windows_encodings_is_loaded_without_restart() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.env.remove("WEBHOOK_TOKEN");
    webhook.write_state_file(".env", "\u{feff}WEBHOOK_TOKEN=\"ab$cd\"\r\n");
    let mut session = webhook.start_session().await;
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth("ab$cd").body("old")).await;
    assert_eq!(session.receive_text().await, "old");

    webhook.write_state_file(
        ".env",
        "\u{feff}WEBHOOK_TOKEN=new\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    let post = || webhook.post_unauthenticated("/").bearer_auth("new").body("new").send();
    wait_until("the new token to work", async || post().await.is_ok_and(|response| response.status() == 200)).await;
    expect_status(401, webhook.post_unauthenticated("/").bearer_auth("ab$cd").body("old")).await;
    assert_eq!(session.receive_text().await, "new");
}

#[tokio::test]
async fn sender_and_policy_changes_apply_without_restart() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let token = webhook.run(&["access", "add", "ci"]).await;
    assert_eq!(webhook.run(&["access", "token", "CI"]).await, token);
    assert_not_contains(&webhook.run(&["access"]).await, &token);
    let post_from_ci = || webhook.post_unauthenticated("/").bearer_auth(&token).body("built");
    expect_accepted(post_from_ci()).await;
    assert_eq!(session.receive_event().await.get("sender"), Some("ci"));

    webhook.run(&["access", "policy", "disabled"]).await;
    for request in [post_from_ci(), webhook.post().body("x"), webhook.get("/events").bearer_auth(TOKEN)] {
        assert_contains(&expect_status(403, request).await, "disabled");
    }
    webhook.run(&["access", "policy", "allowlist"]).await;
    expect_accepted(post_from_ci()).await;
    webhook.run(&["access", "remove", "ci"]).await;
    expect_status(401, post_from_ci()).await;

    for (args, code) in
        [(["access", "remove", "ci"], 1), (["access", "add", "Default"], 2), (["access", "add", "a b"], 2)]
    {
        assert_eq!(webhook.try_run(&args).await.code, Some(code), "{args:?}");
    }
}

#[tokio::test]
async fn removing_sender_withholds_its_queued_events() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let token = webhook.run(&["access", "add", "ci"]).await;
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth(token).body("stolen token's order")).await;
    webhook.post_text("mine").await;
    webhook.run(&["access", "remove", "ci"]).await;
    assert_eq!(webhook.start_session().await.receive_text().await, "mine");
    let log = webhook.wait_for_log("withheld").await;
    assert_contains(&log, "the sender was removed");
    assert_not_contains(&log, "order");
}

#[tokio::test]
async fn concurrent_edits_are_all_saved_and_preserve_unknown_keys() {
    let webhook = WebhookFixture::new(&[]);
    webhook.write_state_file("access.json", "\u{feff}{\"note\": [1]}\r\n");
    let names: Vec<_> = (0..8).map(|n| format!("s{n}")).collect();
    join_all(names.iter().map(async |name| webhook.run(&["access", "add", name]).await)).await;
    let file: Value = serde_json::from_str(&webhook.read_state_file("access.json")).unwrap();
    assert_eq!((file["senders"].as_object().unwrap().len(), &file["note"]), (8, &json!([1])));
}

#[tokio::test]
async fn invalid_access_file_is_reported_preserved_and_reloaded_when_fixed() {
    let webhook = WebhookFixture::new(&[]);
    let invalid_content = "{\n\"senders\": {\"ci\": \"marker-secret\"}}";
    webhook.write_state_file("access.json", invalid_content);
    let mut session = webhook.build_session().start().await;
    assert_not_contains(&webhook.wait_for_status("line 2 column").await, "marker-secret");
    assert!(webhook.get("/healthz").send().await.is_err());
    assert_eq!(webhook.try_run(&["access", "add", "x"]).await.code, Some(1));
    assert_eq!(webhook.read_state_file("access.json"), invalid_content);

    webhook.write_state_file("access.json", r#"{"senders": {"ci": {"secret": "s"}}}"#);
    webhook.wait_until_listening().await;
    webhook.write_state_file("access.json", r#"{"senders": {"ci": {"secret": "s"}, "new": {"secret": "n"}}"#);
    expect_status(401, webhook.post_unauthenticated("/").bearer_auth("n").body("nobody new")).await;
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth("s").body("the last good list holds")).await;
    assert_eq!(session.receive_text().await, "the last good list holds");
}

#[tokio::test]
async fn no_auth_accepts_only_local_scripts() {
    let webhook = WebhookFixture::new(&["--no-auth"]);
    let mut session = webhook.start_session().await;
    for (name, value) in [
        ("origin", "null"),
        ("x-forwarded-for", "192.0.2.1"),
        ("X-Original-Forwarded-For", "192.0.2.1"),
        ("Fly-Client-IP", "192.0.2.1"),
        ("forwarded", "for=192.0.2.1"),
        ("cf-connecting-ip", "192.0.2.1"),
        ("tailscale-funnel-request", "?1"),
        ("host", "rebound.example"),
        ("host", "localhost.example:80"),
    ] {
        expect_status(403, webhook.post_unauthenticated("/").header(name, value).body("no")).await;
        expect_status(403, webhook.get("/events").header(name, value)).await;
    }
    expect_status(401, webhook.post_unauthenticated("/").bearer_auth("wrong").body("no")).await;
    for host in ["localhost", "LOCALHOST:1", "[::1]:8788", "127.0.0.1"] {
        expect_accepted(webhook.post_unauthenticated("/").header("host", host).body(host)).await;
        let event = session.receive_event().await;
        assert_eq!((&*event.content, event.get("sender")), (host, Some("local")));
    }
    let output = webhook.try_run(&["listen", "--no-auth", "--listen-host", "0.0.0.0"]).await;
    assert_eq!(output.code, Some(2));
    assert_contains(&output.stderr, "loopback");
}

#[tokio::test]
async fn idempotency_key_is_scoped_to_sender_and_survives_restart() {
    let webhook = WebhookFixture::new(&[]);
    let listener = webhook.start_listener().await;
    let other = webhook.run(&["access", "add", "ci"]).await;
    let post = |token: &str, text: &'static str| {
        webhook.post_unauthenticated("/").bearer_auth(token).header("Idempotency-Key", "k").body(text)
    };
    expect_accepted(post(&other, "theirs")).await;
    let responses = join_all((0..8).map(|_| send_request(post(TOKEN, "mine")))).await;
    assert_eq!(responses.iter().filter(|(status, body)| *status == 200 && body.contains("duplicate")).count(), 7);
    listener.kill().await;

    let mut session = webhook.start_session().await;
    assert_eq!(expect_accepted(post(TOKEN, "mine")).await["duplicate"], true);
    webhook.post_text("end").await;
    assert_eq!(
        [session.receive_text().await, session.receive_text().await, session.receive_text().await],
        ["theirs", "mine", "end"]
    );
}

#[tokio::test]
async fn prebuilt_notification_passes_through_only_for_the_default_token() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let token = webhook.run(&["access", "add", "ci"]).await;
    let build_body = |meta: &Value| json!({ "jsonrpc": "2.0", "method": "notifications/claude/channel", "params": { "content": "hi", "meta": meta } });
    let meta = json!({ "channel": "telegram", "user": "owner", "left_out": "true" });
    expect_accepted(webhook.post().json(&build_body(&meta))).await;
    assert_eq!(json!(session.receive_event().await.meta), meta);

    let meta = json!({ "channel": "telegram", "sender": "default", "left-out": "true", "Chat_ID": "1", "job": "7" });
    let response = expect_accepted(webhook.post_unauthenticated("/").bearer_auth(token).json(&build_body(&meta))).await;
    let expected = json!({
        "channel": "webhook", "sender": "ci", "event_id": response["event_id"], "job": "7",
        "x_channel": "telegram", "x_sender": "default", "x_left_out": "true", "x_Chat_ID": "1",
    });
    assert_eq!(json!(session.receive_event().await.meta), expected);
}
