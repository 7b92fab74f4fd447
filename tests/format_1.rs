//! State directories that release 0.1.0 wrote, in store format 1, open with all of their content.
//!
//! The fixtures never change. Their `.env` files set age limits of 100 years, so that no event expires.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rusqlite::Connection;
use serde_json::{Value, json};
use sluice_fakes::discord::Discord;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{BotMessage, Platform, UserMessage};

use crate::chat::{Bot, OWNER, SECOND_USER};
use crate::support::{TestEnv, assert_contains};
use crate::webhook::{WebhookFixture, expect_accepted, expect_status};

/// The time of the Discord fixture's history cursor. Its sender was allowed 12 seconds earlier.
const DISCORD_CURSOR_TIME: Duration = Duration::from_secs(1_799_564_879);

/// Copies a fixture into the state directory, and returns a connection to its database.
fn install_fixture(test_env: &TestEnv, platform: &str) -> Connection {
    copy_directory(&Path::new("tests/fixtures/format-1").join(platform), &test_env.state_directory);
    let database = Connection::open(test_env.state_directory.join("store/sluice.db")).unwrap();
    assert_eq!(database.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).unwrap(), 1);
    // No setting extends the retention of these two tables.
    database
        .execute_batch("UPDATE keys SET at = unixepoch() * 1000; UPDATE chats SET at = unixepoch() * 1000")
        .unwrap();
    database
}

fn copy_directory(source: &Path, destination: &Path) {
    fs::create_dir_all(destination).unwrap();
    for entry in fs::read_dir(source).unwrap().flatten() {
        if entry.path().is_dir() {
            copy_directory(&entry.path(), &destination.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), destination.join(entry.file_name())).unwrap();
        }
    }
}

/// The state of each entry of `log`, with its text or else its sender.
async fn summarize_log(test_env: &TestEnv) -> Vec<String> {
    let summarize = |entry: &Value| {
        let text = entry["text"].as_str().or(entry["sender"].as_str()).unwrap();
        format!("{}: {text}", entry["state"].as_str().unwrap())
    };
    test_env.get_log().await.iter().map(summarize).collect()
}

/// Recreates the platform's side of the Telegram fixture: message IDs 101 to 108, of which 106 has the open prompt.
fn recreate_telegram_messages(fake: &Telegram) -> BotMessage {
    let chat = Telegram::get_direct_chat_id(OWNER);
    for _ in 101..=108 {
        fake.send_message(UserMessage::direct::<Telegram>(OWNER, "placeholder"));
    }
    fake.lock_server().updates.clear();
    let buttons = vec![("Allow".into(), "allow:abcde:1".into())];
    let prompt = BotMessage { id: "106".into(), chat, buttons, ..BotMessage::default() };
    fake.state().update(|state| state.bot_messages.push(prompt.clone()));
    prompt
}

#[tokio::test]
async fn telegram_fixture_keeps_events_bindings_prompts_and_sent_messages() {
    let bot = Bot::<Telegram>::new().await;
    drop(install_fixture(&bot, "telegram"));
    let prompt = recreate_telegram_messages(&bot.fake);
    let log = summarize_log(&bot).await;
    for expected in [
        "answered: answered message",
        &format!("dropped: {}", Telegram::get_user_id(66)),
        "queued: @sluice_test_bot queued in the bound room",
        "queued: queued direct message",
    ] {
        assert!(log.iter().any(|entry| entry == expected), "{expected:?} is not in {log:?}");
    }
    assert_contains(&bot.run(&["access"]).await, &format!("Approvers: {}", Telegram::get_user_id(OWNER)));

    // The bound room's event stays queued for its project, and the unbound chat's event moves.
    let mut other_session = bot.build_session().env("CLAUDE_PROJECT_DIR", "/projects/beta").start().await;
    let event = other_session.receive_event().await;
    assert_eq!((&*event.content, event.get("event_id")), ("queued direct message", Some("3")));
    assert_eq!(
        (event.get("user_id"), event.get("meant_for")),
        (Some(&*Telegram::get_user_id(SECOND_USER)), Some("/projects/alpha"))
    );
    let mut session = bot.build_session().env("CLAUDE_PROJECT_DIR", "/projects/alpha").start().await;
    assert_contains(&session.receive_text().await, "queued in the bound room");

    let closed = bot
        .wait_for_matching_message("the closed prompt", |posted| posted.id == prompt.id && posted.buttons.is_empty())
        .await;
    assert_contains(&closed.text, "cargo test");
    let history = session.call_tool("fetch_messages", json!({ "chat_id": Telegram::get_direct_chat_id(OWNER) })).await;
    assert_contains(&history, "answered message");
    assert_contains(&history, "stored reply");
    bot.send_direct_message(SECOND_USER, "new message");
    assert_eq!(other_session.receive_event().await.get("event_id"), Some("4"));
}

#[tokio::test]
async fn telegram_fixture_keeps_access_snapshot() {
    let bot = Bot::<Telegram>::new().await;
    drop(install_fixture(&bot, "telegram"));
    recreate_telegram_messages(&bot.fake);
    bot.run(&["access", "allow", &Telegram::get_user_id(3)]).await;
    let _listener = bot.start_listener().await;
    let notice = bot.wait_for_message(&format!("{} is paired", Telegram::get_user_id(3))).await;
    assert_eq!((notice.chat, notice.text.matches("is paired").count()), (Telegram::get_direct_chat_id(OWNER), 1));
}

#[tokio::test]
async fn discord_fixture_resumes_backfill_at_its_cursor() {
    let bot = Bot::<Discord>::new().await;
    drop(install_fixture(&bot, "discord"));
    let fixture_age =
        SystemTime::now().duration_since(UNIX_EPOCH + DISCORD_CURSOR_TIME).unwrap().as_secs().cast_signed();
    for (offset_seconds, text) in [(-6, "before the cursor"), (6, "after the cursor")] {
        bot.fake.state().update(|state| state.clock_offset_seconds = offset_seconds - fixture_age);
        bot.send_direct_message(OWNER, text);
    }
    bot.fake.state().update(|state| state.clock_offset_seconds = 0);
    let mut session = bot.build_session().env("CLAUDE_PROJECT_DIR", "/projects/alpha").start().await;
    assert_eq!(session.receive_text().await, "after the cursor");
}

#[tokio::test]
async fn webhook_fixture_keeps_senders_events_files_and_replies() {
    let mut webhook = WebhookFixture::new(&["--enable-reply"]);
    webhook.env.remove("WEBHOOK_TOKEN");
    install_fixture(&webhook, "webhook").execute("UPDATE queues SET name = 'webhook:' || ?", [webhook.port]).unwrap();
    assert_eq!(summarize_log(&webhook).await[..2], ["sent: finished event", "queued: queued event"]);
    let ci_token = webhook.run(&["access", "token", "ci"]).await;
    assert_eq!(ci_token, "d21c98abd25722b752248af03bd8d3597e4dc5a52e20daef");

    let mut session = webhook.start_session().await;
    let event = session.receive_event().await;
    assert_eq!((&*event.content, event.get("sender"), event.get("event_id")), ("queued event", Some("ci"), Some("2")));
    let signed_event = session.receive_event().await;
    let payload_name = Path::new(signed_event.get("payload_path").unwrap()).file_name().unwrap();
    assert_contains(
        &fs::read_to_string(webhook.state_directory.join("inbox").join(payload_name)).unwrap(),
        "example/app",
    );
    assert_eq!(webhook.subscribe(&ci_token, Some("0")).await.receive_text().await, "stored reply");

    // The chat still belongs to its sender, and the signed delivery is still known.
    let other_token = webhook.run(&["access", "add", "other"]).await;
    expect_status(
        403,
        webhook.post_unauthenticated("/").bearer_auth(other_token).json(&json!({ "chat_id": "build", "text": "x" })),
    )
    .await;
    let redelivery = webhook
        .post_unauthenticated("/hook/github")
        .header("X-Hub-Signature-256", "sha256=b26541b4f6f5705b34208694108b09604a57c1a9eec4a63ee93ecde165f455ae")
        .header("X-GitHub-Event", "release")
        .header("X-GitHub-Delivery", "delivery-1")
        .body(r#"{"action":"published","release":{"tag_name":"v1"},"repository":{"full_name":"example/app"}}"#);
    assert_eq!(expect_accepted(redelivery).await["duplicate"], true);
}

#[tokio::test]
async fn migration_waits_until_format_1_process_exits() {
    let webhook = WebhookFixture::new(&[]);
    let database = install_fixture(&webhook, "webhook");
    let get_format = || database.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).unwrap();
    let insert_process = "INSERT INTO processes (id, rank, pid, role, terms, name, project, reason, started)
        VALUES (77, 77, 4242, 'listener', '', '', '', '', 0)";
    database.execute_batch(insert_process).unwrap();
    let liveness_lock = fs::File::create(webhook.ensure_directory("state/run").join("process-77.lock")).unwrap();
    liveness_lock.lock().unwrap();
    let output = webhook.try_run(&["status"]).await;
    assert_contains(&(output.stdout + &output.stderr), "blocked by a running older version of Sluice (process 4242)");
    assert_eq!(get_format(), 1);

    // Another test's child process may briefly inherit the descriptor, so closing it would not release the lock.
    liveness_lock.unlock().unwrap();
    assert_eq!(summarize_log(&webhook).await[..2], ["sent: finished event", "queued: queued event"]);
    assert_eq!(get_format(), 2);
}
