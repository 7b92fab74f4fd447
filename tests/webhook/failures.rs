//! Failures of the disk, the state directory, the store and the settings are reported and recovered from.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use rustix::process::{Resource, Rlimit, Signal, getuid, prlimit};
use serde_json::json;

use super::{WebhookFixture, expect_status};
use crate::support::{assert_contains, assert_not_contains, wait_until};

#[tokio::test]
async fn full_disk_gives_retryable_rejection() {
    let webhook = WebhookFixture::new(&[]);
    let listener = webhook.start_listener().await;
    webhook.post_text("before").await;
    let set_file_size_limit =
        |current| prlimit(Some(listener.get_pid()), Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    set_file_size_limit(Some(4096));
    expect_status(503, webhook.post().body("small")).await;
    expect_status(503, webhook.post().body("large".repeat(10_000))).await;
    listener.wait_for_stderr("Is the disk full").await;
    assert_contains(&webhook.run(&["status"]).await, "Is the disk full");
    assert_contains(&webhook.try_run(&["doctor"]).await.stdout, "Is the disk full");
    assert_eq!(fs::read_dir(webhook.state_directory.join("inbox")).unwrap().count(), 0);
    set_file_size_limit(None);
    webhook.post_text("after").await;
    wait_until("the problem to be cleared", async || !webhook.run(&["status"]).await.contains("Problem")).await;
    let mut session = webhook.start_session().await;
    assert_eq!([session.receive_text().await, session.receive_text().await], ["before", "after"]);
}

#[tokio::test]
async fn status_reports_full_disk_before_any_write_fails() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let mut command = webhook.build_command_for("sh".as_ref());
    command.args(["-c", "trap '' XFSZ; ulimit -f 64; exec \"$0\" status"]).arg(&webhook.binary);
    let output = String::from_utf8(command.output().await.unwrap().stdout).unwrap();
    assert_contains(&output, "New events are refused until it is writable");
}

#[tokio::test]
async fn read_only_state_directory_is_reported_until_writable() {
    const NOBODY: u32 = 65_534;
    let mut webhook = WebhookFixture::new(&["--enable-reply"]);
    fs::create_dir(&webhook.state_directory).unwrap();
    fs::set_permissions(&webhook.state_directory, Permissions::from_mode(0o500)).unwrap();
    // Permissions don't apply to root, and another user may have no access to the build directory.
    let is_root = getuid().is_root();
    if is_root {
        let copy = webhook.root().join("sluice-webhook");
        assert!(std::process::Command::new("cp").args([&webhook.binary, &copy]).status().unwrap().success());
        webhook.binary = copy;
        fs::set_permissions(webhook.root(), Permissions::from_mode(0o755)).unwrap();
        chown(&webhook.state_directory, Some(NOBODY), None).unwrap();
    }
    let mut launch = webhook.build_session();
    if is_root {
        launch.command.uid(NOBODY);
    }
    let mut session = launch.initialize().await;
    assert_contains(
        &session.call_failing_tool("reply", json!({ "chat_id": "c", "text": "t" })).await,
        "Permission denied",
    );
    session.wait_for_stderr(&format!("failed to create {}", webhook.state_directory.display())).await;

    fs::set_permissions(&webhook.state_directory, Permissions::from_mode(0o700)).unwrap();
    webhook.wait_until_listening().await;
    webhook.post_text("recovered").await;
    assert_eq!(session.receive_text().await, "recovered");
}

#[tokio::test]
async fn store_from_newer_version_is_rejected_and_unmodified() {
    let webhook = WebhookFixture::new(&[]);
    webhook.start_listener().await.kill().await;
    let path = webhook.state_directory.join("store/sluice.db");
    rusqlite::Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
    let before = fs::read(&path).unwrap();
    let session = webhook.build_session().initialize().await;
    session.wait_for_stderr("a newer Sluice wrote format 99").await;
    webhook.wait_for_status("Upgrade Sluice").await;
    assert!(webhook.get("/healthz").send().await.is_err());
    assert!(fs::read(&path).unwrap() == before);
}

#[tokio::test]
async fn store_restored_from_backup_keeps_events() {
    let webhook = WebhookFixture::new(&[]);
    let listener = webhook.start_listener().await;
    webhook.post_text("backed up").await;
    listener.kill().await;
    let (store, backup) = (webhook.state_directory.join("store"), webhook.ensure_directory("backup"));
    let copy = backup.join("sluice.db").display().to_string();
    rusqlite::Connection::open(store.join("sluice.db")).unwrap().execute("VACUUM INTO ?", [copy]).unwrap();
    fs::remove_dir_all(&store).unwrap();
    fs::rename(backup, store).unwrap();

    let _listener = webhook.start_listener().await;
    webhook.post_text("after").await;
    let mut session = webhook.start_session().await;
    assert_eq!([session.receive_text().await, session.receive_text().await], ["backed up", "after"]);
}

#[tokio::test]
async fn deleting_state_directory_loses_no_later_event() {
    let webhook = WebhookFixture::new(&[]);
    let listener = webhook.start_listener().await;
    fs::rename(&webhook.state_directory, webhook.root().join("moved")).unwrap();
    wait_until("a post to be accepted", async || {
        webhook.post().body("after").send().await.is_ok_and(|response| response.status() == 200)
    })
    .await;
    listener.kill().await;
    assert_eq!(webhook.start_session().await.receive_text().await, "after");
}

#[tokio::test]
async fn invalid_setting_is_reported_and_reloaded_when_fixed() {
    let webhook = WebhookFixture::new(&[]);
    webhook.write_state_file(".env", "A=1\nmarker-secret\n");
    let mut session = webhook.build_session().start().await;
    assert_not_contains(&webhook.wait_for_status(".env, line 2").await, "marker-secret");
    webhook.write_state_file(".env", "SLUICE_QUEUE_SIZE=lots");
    session.wait_for_stderr("SLUICE_QUEUE_SIZE=\"lots\"").await;
    webhook.write_state_file(".env", "");
    webhook.wait_until_listening().await;
    webhook.post_text("recovered").await;
    assert_eq!(session.receive_text().await, "recovered");
}

#[tokio::test]
async fn status_reports_suspended_receiver() {
    let webhook = WebhookFixture::new(&[]);
    let listener = webhook.start_listener().await;
    webhook.wait_for_status("Receiving on").await;
    listener.send_signal(Signal::STOP);
    webhook.wait_for_status("is suspended").await;
}

#[tokio::test]
async fn wait_for_access_file_save_blocks_no_other_request() {
    let webhook = WebhookFixture::new(&[]);
    let token = webhook.run(&["access", "add", "ci"]).await;
    let session = webhook.start_session().await;
    let content = webhook.read_state_file("access.json");
    fs::remove_file(webhook.state_directory.join("access.json")).unwrap();
    // If the wait blocked the server, this would complete the save only after its timeout.
    let complete_save = async {
        session.wait_for_stderr("waiting for a save to complete").await;
        expect_status(200, webhook.get("/healthz")).await;
        webhook.write_state_file("access.json", content);
    };
    tokio::join!(expect_status(200, webhook.post_unauthenticated("/").bearer_auth(token).body("saved")), complete_save);
}

#[tokio::test]
async fn colliding_meta_keys_are_numbered() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    // Each of these keys is sanitized to `_`.
    let meta: serde_json::Map<_, _> = ('\u{4e00}'..).take(1000).map(|key| (key.into(), json!("v"))).collect();
    let body = json!({ "content": "text", "meta": meta }).to_string();
    expect_status(200, webhook.post().header("Content-Type", "application/json").body(body)).await;
    let event = session.receive_event().await;
    assert_eq!(["_", "x__", "x_2__"].map(|key| event.get(key)), [Some("v"); 3]);
    assert_contains(&fs::read_to_string(event.get("full_path").unwrap()).unwrap(), "\"x_999__\"");
}
