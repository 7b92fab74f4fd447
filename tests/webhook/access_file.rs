//! Saves, deletions and misspelled keys of `access.json`.

use std::fs;

use serde_json::json;

use super::{WebhookFixture, expect_accepted, expect_status};
use crate::support::assert_contains;

#[tokio::test]
async fn non_atomic_save_preserves_senders_and_deletion_revokes_them() {
    let webhook = WebhookFixture::new(&[]);
    let secret = webhook.run(&["access", "add", "ci"]).await;
    let mut session = webhook.start_session().await;
    let build_request = || webhook.post_unauthenticated("/").bearer_auth(&secret).body("during the save");
    let (path, content) = (webhook.state_directory.join("access.json"), webhook.read_state_file("access.json"));

    fs::remove_file(&path).unwrap();
    let complete_save = async {
        session.wait_for_stderr("waiting for a save to complete").await;
        fs::write(&path, &content).unwrap();
    };
    tokio::join!(expect_accepted(build_request()), webhook.run(&["access", "add", "deploy"]), complete_save);
    assert_eq!(session.receive_text().await, "during the save");
    let senders = webhook.run(&["access"]).await;
    assert_contains(&senders, "ci: bearer");
    assert_contains(&senders, "deploy: bearer");

    fs::remove_file(&path).unwrap();
    expect_status(401, build_request()).await;
}

#[tokio::test]
async fn misspelled_key_is_reported_and_rejects_requests() {
    let webhook = WebhookFixture::new(&[]);
    let _session = webhook.start_session().await;
    let sender = json!({ "scheme": "github", "secret": "0123456789abcdef0123456789abcdef", "author": ["octocat"] });
    for (document, expected) in
        [(json!({ "Policy": "disabled" }), "policy"), (json!({ "senders": { "gh": sender } }), "authors")]
    {
        webhook.write_state_file("access.json", document.to_string());
        expect_status(503, webhook.post().body("rejected")).await;
        webhook.wait_for_status(&format!("misspelling of {expected:?}")).await;
    }
}
