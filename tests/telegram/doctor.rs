//! Telegram-specific `doctor` checks.

use std::process::Stdio;

use serde_json::json;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{InjectedFailure, Platform, RequestKind};

use super::Bot;
use crate::chat::UNPAIRED_USER;
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn doctor_reports_webhook_once_without_its_url() {
    let bot = Bot::after_setup().await;
    bot.fake.lock_server().has_webhook = true;
    let _session = bot.build_session().start().await;
    bot.wait_for_status("webhook registered").await;
    let report = bot.run_doctor(1).await;
    assert_contains(&report, "deleteWebhook");
    assert_not_contains(&report, "private-path");
    assert!(bot.fake.lock_server().has_webhook);
}

#[tokio::test]
async fn doctor_warns_about_privacy_mode() {
    let bot = Bot::after_setup().await;
    assert_not_contains(&bot.run_doctor(0).await, "/setprivacy");
    bot.fake.lock_server().privacy_mode = true;
    assert_contains(&bot.run_doctor(0).await, "/setprivacy");
}

#[tokio::test]
async fn doctor_reports_polling_conflict() {
    let bot = Bot::after_setup().await;
    bot.fake.state().inject_failures(RequestKind::Receive, &[InjectedFailure::Conflict]);
    let _session = bot.start_session().await;
    bot.wait_for_status("another program is polling").await;
    assert_contains(&bot.run_doctor(1).await, "another program is polling");
}

#[tokio::test]
async fn doctor_detects_running_official_plugin() {
    let bot = Bot::after_setup().await;
    let mut official = bot
        .build_command_for("/bin/sh".as_ref())
        .args(["-c", "read line", "server.ts"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = official.id().unwrap();
    bot.write_state_file("bot.pid", pid.to_string());
    assert_contains(&bot.run_doctor(1).await, &format!("The official plugin is polling this bot (process {pid})"));
    official.kill().await.unwrap();
    bot.run_doctor(0).await;
    bot.write_state_file("bot.pid", std::process::id().to_string());
    bot.run_doctor(0).await;
}

#[tokio::test]
async fn setup_and_doctor_sanitize_control_characters_in_sender_name() {
    let bot = Bot::new().await;
    let mut terminal = bot.spawn_in_terminal(&["setup", "--no-plugin", "--no-permissions"]);
    terminal.wait_for_text("Waiting for your message").await;
    let mut message = bot.fake.make_base_message(UNPAIRED_USER, &Telegram::get_direct_chat_id(UNPAIRED_USER));
    message["from"] = json!({ "id": message["from"]["id"], "is_bot": false, "first_name": "Eve\x1b]0;x\x07\u{202e}" });
    message["text"] = "hello".into();
    bot.fake.push_update(json!({ "message": message }));
    bot.wait_for_log("not paired").await;
    terminal.answer_prompt("Type the code", "").await;
    for screen in [terminal.wait_for_exit_code(0).await, bot.spawn_in_terminal(&["doctor"]).wait_for_exit_code(1).await]
    {
        assert_contains(&screen, "Eve");
        assert!(!screen.contains("\x1b]") && !screen.contains(['\x07', '\u{202e}']), "{screen:?}");
    }
}
