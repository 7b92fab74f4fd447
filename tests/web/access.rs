//! Pairing, login links, revocation and requests from other sites.

use serde_json::json;

use super::WebFixture;
use super::client::{Browser, expect_json, expect_status, flatten_text, generate_key};
use crate::support::{assert_contains, assert_not_contains, wait_for_value};

#[tokio::test]
async fn unknown_browser_gets_only_a_pairing_code_until_it_is_paired() {
    let web = WebFixture::new();
    let mut session = web.start_session().await;
    let mut browser = Browser::new(web.port);
    let text = wait_for_value("a pairing code", async || {
        let response = browser.open_session(None).await;
        assert_eq!(response["is_paired"], false);
        response["pairing_text"].is_array().then(|| flatten_text(&response["pairing_text"], &mut Vec::new()))
    })
    .await;
    for path in ["messages?conversation=", "changes?after=0", "states?conversation=", "activity", "files/1"] {
        expect_status(401, browser.get(&format!("api/{path}"))).await;
    }
    expect_status(401, browser.build_message(&generate_key(), "", "too early", &[])).await;

    web.env.run(&["access", "pair", &text.split_once("/web:access pair ").unwrap().1[..6]]).await;
    let sender_id = browser.open_session(None).await["sender_id"].take();
    browser.send_message("", "hello").await;
    let event = session.receive_event().await;
    assert_eq!((&*event.content, event.get("user_id")), ("hello", sender_id.as_str()));
}

#[tokio::test]
async fn login_link_works_once_and_secrets_are_stored_hashed() {
    let web = WebFixture::new();
    let _session = web.start_session().await;
    let (code, browser) = (web.create_login_code().await, Browser::new(web.port));
    let log_in = |code: &str| browser.post("session").json(&json!({ "login_code": code }));
    expect_status(401, log_in("0123")).await;
    let response = expect_status(200, log_in(&code)).await;
    let cookie = response.headers()["set-cookie"].to_str().unwrap();
    assert_contains(cookie, "HttpOnly; SameSite=Strict");
    assert_contains(&expect_status(401, log_in(&code)).await.text().await.unwrap(), "was used or has expired");
    for secret in [&*code, cookie.split(['=', ';']).nth(1).unwrap()] {
        assert_not_contains(&web.env.read_all_state(), secret);
    }
}

#[tokio::test]
async fn access_remove_revokes_the_session_and_ends_its_stream() {
    let web = WebFixture::new();
    let _session = web.start_session().await;
    let (browser, sender_id) = web.log_in().await;
    let mut stream = browser.subscribe(0).await;
    web.env.run(&["access", "remove", &sender_id]).await;
    expect_status(401, browser.get("api/messages?conversation=")).await;
    assert_eq!(stream.receive_bot_messages().await, None);
}

#[tokio::test]
async fn revoked_session_stays_invalid_when_its_sender_is_allowed_again() {
    let web = WebFixture::new();
    let session = web.start_session().await;
    let ((removed, removed_id), (edited, edited_id)) = (web.log_in().await, web.log_in().await);
    let (kept, kept_id) = web.log_in().await;
    // No request and no receiver observes the removals.
    session.close().await;
    web.env.run(&["access", "remove", &removed_id]).await;
    web.env.run(&["access", "allow", &removed_id]).await;
    web.env.write_state_file("access.json", json!({ "allowFrom": [removed_id, kept_id] }).to_string());
    web.env.run(&["access", "allow", &edited_id]).await;
    let _session = web.start_session().await;
    for (browser, status) in [(removed, 401), (edited, 401), (kept, 200)] {
        expect_status(status, browser.get("api/messages?conversation=")).await;
    }
}

#[tokio::test]
async fn disabled_policy_suspends_the_session_without_revoking_it() {
    let web = WebFixture::new();
    let _session = web.start_session().await;
    let (mut browser, _) = web.log_in().await;
    browser.send_message("", "private text").await;
    web.env.run(&["access", "policy", "disabled"]).await;
    expect_status(401, browser.get("api/messages?conversation=")).await;
    assert_eq!(browser.open_session(None).await, json!({ "is_paired": false, "pairing_text": null }));
    web.env.run(&["access", "policy", "allowlist"]).await;
    assert_contains(&expect_json(browser.get("api/messages?conversation=")).await.to_string(), "private text");
}

#[tokio::test]
async fn deleting_access_file_revokes_the_session_at_once() {
    let web = WebFixture::new();
    let _session = web.start_session().await;
    let (browser, _) = web.log_in().await;
    std::fs::remove_file(web.env.state_directory.join("access.json")).unwrap();
    expect_status(401, browser.get("api/messages?conversation=")).await;
}

#[tokio::test]
async fn other_hosts_and_origins_are_rejected_unless_listed() {
    let mut web = WebFixture::new();
    web.env.set_env("WEB_ALLOWED_HOSTS", "https://Phone.Example/");
    let _session = web.start_session().await;
    let (browser, _) = web.log_in().await;
    for (host, status) in
        [("rebound.example", 403), ("localhost.example", 403), ("LOCALHOST:1", 200), ("phone.example", 200)]
    {
        let response = expect_status(status, browser.get("").header("Host", host)).await;
        assert_contains(response.headers()["content-security-policy"].to_str().unwrap(), "default-src 'none'");
    }
    let open_session = || browser.post_without_origin("session").json(&json!({}));
    expect_status(403, open_session()).await;
    for (origin, status) in [
        ("null", 403),
        ("http://127.0.0.1:1", 403),
        ("https://other.example", 403),
        ("https://phone.example:8443", 403),
        ("http://phone.example", 403),
        ("https://phone.example", 200),
    ] {
        expect_status(status, open_session().header("Origin", origin)).await;
    }
}

#[tokio::test]
async fn browser_reads_only_its_own_chat_and_activity_needs_an_approver() {
    let web = WebFixture::new();
    let _session = web.start_session().await;
    let ((approver, approver_id), (other, _)) = (web.log_in().await, web.log_in().await);
    web.env.run(&["access", "set", "approvers", &approver_id]).await;
    let message =
        expect_json(approver.build_message(&generate_key(), "", "private text", &[("a.txt", b"private")])).await;
    let file_path = format!("api/files/{}", message["files"][0]["id"].as_str().unwrap());
    expect_status(200, approver.get(&file_path)).await;
    expect_status(404, other.get(&file_path)).await;
    assert_not_contains(&expect_json(other.get("api/messages?conversation=")).await.to_string(), "private text");
    assert_contains(&expect_json(approver.get("api/activity")).await.to_string(), "private text");
    expect_status(403, other.get("api/activity")).await;
    for action in ["activity/replay", "activity/discard"] {
        expect_status(403, other.post(action).json(&json!({ "event_id": 1 }))).await;
    }
}
