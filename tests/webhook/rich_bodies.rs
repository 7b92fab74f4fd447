//! Bodies with more than a text: Slack and Discord formats, further fields, files and compression.

use std::fs;

use reqwest::multipart::{Form, Part};
use serde_json::{Value, json};

use super::provider_client::read_payload_file;
use super::{TOKEN, WebhookFixture, expect_accepted, expect_status};
use crate::support::assert_contains;

#[tokio::test]
async fn slack_and_discord_bodies_are_rendered_and_saved() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let attachment = json!({
        "color": "danger", "fallback": "unused", "title": "Disk full", "title_link": "https://x.example/1",
        "text": "db1 at 97%", "fields": [{ "title": "Severity", "value": "critical" }],
    });
    let embed = json!({
        "author": { "name": "Monitor" }, "title": "Down", "description": "No response", "url": "https://x.example/2",
        "fields": [{ "name": "Attempts", "value": 3 }], "footer": { "text": "eu-1" }, "color": 255,
    });
    let words =
        json!([{ "type": "text", "text": "See " }, { "type": "link", "text": "logs", "url": "https://x.example/3" }]);
    let blocks = json!([
        { "type": "header", "text": { "type": "plain_text", "text": "Deploy failed" } },
        { "type": "section", "fields": [{ "type": "mrkdwn", "text": "*Env* prod" }] },
        { "type": "rich_text", "elements": [{ "type": "rich_text_section", "elements": words }] },
        { "type": "table", "rows": [[{ "type": "raw_text", "text": "a" }, { "type": "raw_text", "text": "b" }]] },
    ]);
    for (body, expected) in [
        (
            json!({ "text": "", "attachments": [attachment] }),
            "Disk full\nhttps://x.example/1\ndb1 at 97%\nSeverity: critical",
        ),
        (json!({ "attachments": [{ "fallback": "Only a fallback" }] }), "Only a fallback"),
        (
            json!({ "content": "", "embeds": [embed] }),
            "Monitor\nDown\nNo response\nhttps://x.example/2\nAttempts: 3\neu-1",
        ),
        (
            json!({ "text": "Deploy failed", "blocks": blocks }),
            "Deploy failed\n*Env* prod\nSee logs (https://x.example/3)\na | b",
        ),
        (json!({ "text": "disk full", "host": "db1" }), "disk full"),
        (json!({ "text": "title", "body": "details" }), "title"),
    ] {
        expect_accepted(webhook.post().json(&body)).await;
        let event = session.receive_event().await;
        assert_eq!(event.content, expected);
        assert_eq!(serde_json::from_str::<Value>(&read_payload_file(&event)).unwrap(), body);
    }

    expect_accepted(webhook.post().json(&json!({ "text": "", "message": "disk full", "chat_id": "c" }))).await;
    let event = session.receive_event().await;
    assert_eq!((&*event.content, event.get("payload_path")), ("disk full", None));
    assert_contains(&expect_status(400, webhook.post().json(&json!({ "text": " \n", "embeds": [] }))).await, "empty");
}

#[tokio::test]
async fn form_fields_and_files_are_saved_and_named() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let build_file = || Part::bytes(&b"\xff\0log"[..]).file_name("../build.log");
    let form = Form::new().text("text", "failed").text("job", "import").part("log", build_file());
    expect_accepted(webhook.post().multipart(form)).await;
    let event = session.receive_event().await;
    let path = &event.meta["file_path"];
    assert_eq!(event.content, format!("failed\n[Attached: ../build.log, 5 bytes, in {path}]"));
    assert_eq!(fs::canonicalize(path).unwrap().parent(), Some(&*webhook.state_directory.join("inbox")));
    assert_eq!(fs::read(path).unwrap(), b"\xff\0log");
    assert_eq!(serde_json::from_str::<Value>(&read_payload_file(&event)).unwrap(), json!([["job", "import"]]));

    expect_accepted(webhook.post().multipart(Form::new().part("file", build_file()))).await;
    assert_contains(&session.receive_text().await, "[Attached: ../build.log");
    expect_accepted(webhook.post().body("text=&message=disk+full&host=db1")).await;
    let event = session.receive_event().await;
    assert_eq!(event.content, "disk full");
    assert_contains(&read_payload_file(&event), "db1");
    let form = (0..101).fold(Form::new(), |form, _| form.part("file", build_file()));
    assert_contains(&expect_status(400, webhook.post().multipart(form)).await, "100 files");
}

async fn compress_with_gzip(webhook: &WebhookFixture, content: impl AsRef<[u8]>) -> Vec<u8> {
    let path = webhook.root().join("uncompressed");
    fs::write(&path, content).unwrap();
    webhook.build_command_for("gzip".as_ref()).args(["-1", "-c"]).arg(path).output().await.unwrap().stdout
}

#[tokio::test]
async fn gzip_body_is_decompressed_within_the_size_limit() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let post = |encoding: &str, body: Vec<u8>| webhook.post().header("Content-Encoding", encoding).body(body);
    expect_accepted(post("Identity", "plain".into())).await;
    assert_eq!(session.receive_text().await, "plain");
    expect_accepted(post("GZIP", compress_with_gzip(&webhook, r#"{"text":"small"}"#).await)).await;
    assert_eq!(session.receive_text().await, "small");
    expect_accepted(post("gzip", compress_with_gzip(&webhook, "x".repeat(200_000)).await)).await;
    assert_eq!(fs::metadata(&session.receive_event().await.meta["full_path"]).unwrap().len(), 200_000);
    expect_status(413, post("gzip", compress_with_gzip(&webhook, vec![b'x'; (25 << 20) + 1]).await)).await;
    assert_contains(&expect_status(400, post("gzip", "plain".into())).await, "not valid gzip");
    assert_contains(&expect_status(415, post("br", "plain".into())).await, "must use gzip");

    let alertmanager = webhook.add_provider("alertmanager", &[]).await;
    let body = compress_with_gzip(&webhook, r#"{"status":"firing","alerts":[]}"#).await;
    expect_accepted(alertmanager.post("", "").header("Content-Encoding", "gzip").body(body)).await;
    assert_contains(&session.receive_text().await, "Alertmanager firing");
}

#[tokio::test]
async fn every_endpoint_accepts_a_trailing_slash() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let token = webhook.run(&["access", "add", "ci"]).await;
    for path in ["//", "/hook/ci/"] {
        expect_accepted(webhook.post_unauthenticated(path).bearer_auth(&token).body("text")).await;
    }
    expect_accepted(webhook.get("/healthz/")).await;
    assert_eq!(webhook.get("/events/").bearer_auth(TOKEN).send().await.unwrap().status(), 200);
}
