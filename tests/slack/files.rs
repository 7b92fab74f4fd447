//! File downloads and uploads, and the hosts that may receive the token.

use serde_json::{Value, json};
use sluice_fakes::slack::Slack;
use sluice_fakes::{File, FileKind, Platform, SECRET_MARKER};

use super::{Bot, RecordingProxy};
use crate::support::{Session, assert_contains, assert_not_contains};

fn add_document(bot: &Bot, name: &str) -> Value {
    bot.fake.add_file(File { kind: FileKind::Document, name: name.into(), bytes: b"<html>content".into() })
}

/// Sends `file`, and returns the `download_attachment` arguments for it.
async fn share_file(bot: &Bot, session: &mut Session, file: Value) -> Value {
    bot.send_fields(json!({ "subtype": "file_share", "files": [file] }));
    json!({ "file_id": session.receive_event().await.meta["attachment_file_id"] })
}

#[tokio::test]
async fn download_sends_token_to_no_other_host_after_redirect() {
    let (bot, other) = (Bot::paired().await, Slack::start().await);
    let other_host = RecordingProxy::start(&other).await;
    let address = format!("http://{}/files-pri/F1", other_host.address);
    let mut session = bot.start_session().await;
    let external =
        share_file(&bot, &mut session, json!({ "id": "F0EXTERNAL", "mode": "external", "url_private": address })).await;
    assert_contains(&session.call_failing_tool("download_attachment", external).await, "hosted outside Slack");
    assert_eq!(other_host.read_recorded(), "");

    bot.fake.lock_server().download_redirect = Some(address);
    let redirected = share_file(&bot, &mut session, add_document(&bot, "a.txt")).await;
    assert_contains(&session.call_failing_tool("download_attachment", redirected).await, "login page");
    assert_contains(&other_host.read_recorded(), "GET /files-pri/F1");
    assert_not_contains(&other_host.read_recorded(), SECRET_MARKER);

    other.lock_server().download_redirect = Some("/files-pri/F2".into());
    let redirected_twice = share_file(&bot, &mut session, add_document(&bot, "a.txt")).await;
    let error = session.call_failing_tool("download_attachment", redirected_twice).await;
    assert_not_contains(&other_host.read_recorded(), SECRET_MARKER);
    assert_contains(&error, "HTTP 307");
}

#[tokio::test]
async fn download_rejects_external_file_even_on_slack_host() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let mut file = add_document(&bot, "a.txt");
    (file["mode"], file["id"]) = ("external".into(), "F0EXTERNAL".into());
    let linked = share_file(&bot, &mut session, file).await;
    assert_contains(&session.call_failing_tool("download_attachment", linked).await, "hosted outside Slack");
}

#[tokio::test]
async fn download_rejects_login_page_and_accepts_html_file() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let page = share_file(&bot, &mut session, add_document(&bot, "report.html")).await;
    bot.fake.lock_server().scopes.remove("files:read");
    assert_contains(
        &session.call_failing_tool("download_attachment", page.clone()).await,
        "login page instead of the file",
    );
    assert_eq!(std::fs::read_dir(bot.state_directory.join("inbox")).unwrap().count(), 0);
    bot.fake.lock_server().scopes.insert("files:read".into());
    assert_eq!(std::fs::read(session.call_tool("download_attachment", page).await).unwrap(), b"<html>content");
}

#[tokio::test]
async fn download_looks_up_file_that_has_only_an_id() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let stub =
        json!({ "id": add_document(&bot, "a.txt")["id"], "mode": "file_access", "file_access": "check_file_info" });
    let arguments = share_file(&bot, &mut session, stub).await;
    assert_eq!(std::fs::read(session.call_tool("download_attachment", arguments).await).unwrap(), b"<html>content");
}

#[tokio::test]
async fn upload_is_retried_after_failure_of_any_step() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    std::fs::write(bot.ensure_directory("project").join("a.txt"), "a").unwrap();
    let reply = json!({ "chat_id": Slack::get_direct_chat_id(1), "text": "", "files": ["a.txt"] });
    let methods = ["files.getUploadURLExternal", "files.completeUploadExternal"];
    bot.fake.lock_server().errors.extend(methods.map(|method| (method, "internal_error")));
    session.call_tool("reply", reply).await;
    bot.wait_for_matching_message("the file", |message| message.file.is_some()).await;
    assert_eq!((bot.list_messages().len(), bot.list_requests("files.completeUploadExternal").len()), (1, 2));
}
