//! Long polling and its failures.

use std::time::Duration;

use serde_json::json;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{InjectedFailure, Platform, RequestKind, UserMessage};

use super::Bot;
use crate::chat::{OWNER, SECOND_USER};
use crate::support::{assert_contains, find_free_port, wait_until};

#[tokio::test]
async fn hung_poll_times_out_and_is_retried() {
    let bot = Bot::paired().await;
    bot.fake.state().inject_failures(RequestKind::Receive, &[InjectedFailure::Hang(Duration::from_hours(1))]);
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    assert_contains(&session.read_stderr(), "timed out");
}

#[tokio::test]
async fn polling_conflict_is_retried_and_reported() {
    let bot = Bot::paired().await;
    bot.fake.state().inject_failures(RequestKind::Receive, &[InjectedFailure::Conflict; 4]);
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    assert_contains(&bot.run(&["status"]).await, "another program is polling this bot");
}

#[tokio::test]
async fn registered_webhook_is_reported_and_not_deleted() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().has_webhook = true;
    let _session = bot.build_session().start().await;
    bot.wait_for_status("has a webhook registered").await;
    assert!(bot.fake.lock_server().has_webhook);
    assert_eq!(bot.list_requests("getupdates").len(), 1);
}

#[tokio::test]
async fn update_is_acknowledged_only_after_storage() {
    let mut bot = Bot::paired().await;
    bot.set_env("SLUICE_QUEUE_EVENTS", 2);
    for text in ["one", "two", "three"] {
        bot.send_direct_message(OWNER, text);
    }
    let _listener = bot.spawn_listener();
    bot.wait_for_status("the queue is full").await;
    assert_eq!(bot.fake.lock_server().updates.back().unwrap()["message"]["text"], "three");
    let mut session = bot.start_session().await;
    assert_eq!(
        [session.receive_text().await, session.receive_text().await, session.receive_text().await],
        ["one", "two", "three"]
    );
    wait_until("the updates to be acknowledged", async || bot.fake.lock_server().updates.is_empty()).await;
}

#[tokio::test]
async fn polling_accepts_reset_to_lower_update_ids() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().last_update_id = 900_000;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    wait_until("the updates to be acknowledged", async || bot.fake.lock_server().updates.is_empty()).await;
    bot.wait_until_queue_empty().await;
    session.close().await;
    bot.fake.lock_server().last_update_id = 5;
    bot.send_direct_message(OWNER, "after a quiet week");
    assert_eq!(bot.start_session().await.receive_text().await, "after a quiet week");
}

#[tokio::test]
async fn proxy_variable_from_env_file_is_used() {
    let mut bot = Bot::paired().await;
    // The fake also accepts proxy requests. Nothing listens at `TELEGRAM_API_URL`.
    bot.set_env("TELEGRAM_API_URL", format!("http://127.0.0.1:{}/", find_free_port()));
    let mut session = bot.build_session().start().await;
    bot.wait_for_status("failed to connect to the platform").await;
    bot.write_state_file(".env", format!("http_proxy=http://{}", bot.fake.address));
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn access_file_accepts_numeric_ids() {
    let owner: i64 = Telegram::get_user_id(OWNER).parse().unwrap();
    let bot = Bot::with_access(json!({ "allowFrom": [owner] })).await;
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
}

#[tokio::test]
async fn redelivered_button_click_does_not_override_later_binding() {
    let bot = Bot::paired().await;
    let (mut api, _web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.send_owner_command("sessions");
    let list = bot.wait_for_message("Choose one").await;
    wait_until("the updates to be acknowledged", async || bot.fake.lock_server().updates.is_empty()).await;
    // The poll that would acknowledge the next two updates fails.
    bot.fake.state().inject_failures(RequestKind::Receive, &[InjectedFailure::ServerError]);
    bot.fake.click_button(OWNER, &list, "web");
    bot.send_owner_command("use api");
    wait_until("the updates to be acknowledged", async || bot.fake.lock_server().updates.is_empty()).await;
    bot.assert_no_pending_events(&mut api).await;
}

#[tokio::test]
async fn backlog_excludes_messages_sent_before_admission() {
    for is_first_start in [true, false] {
        let bot = Bot::paired().await;
        if !is_first_start {
            let mut session = bot.start_session().await;
            bot.assert_no_pending_events(&mut session).await;
            bot.kill_and_expire_session(session).await;
        }
        bot.fake.send_message(UserMessage {
            age: Duration::from_secs(5),
            ..UserMessage::direct::<Telegram>(SECOND_USER, "before admission")
        });
        bot.run(&["access", "allow", &Telegram::get_user_id(SECOND_USER)]).await;
        bot.send_direct_message(SECOND_USER, "after admission");
        assert_eq!(bot.start_session().await.receive_text().await, "after admission");
        bot.wait_for_log("sent before its sender or room was allowed").await;
    }
}

#[tokio::test]
async fn backlog_of_migrated_group_is_delivered() {
    let bot = Bot::with_room().await;
    bot.send_fields_in(
        &Telegram::get_room_id(1),
        json!({ "migrate_to_chat_id": Telegram::get_room_id(2).parse::<i64>().unwrap() }),
    );
    bot.fake.send_message(UserMessage {
        age: Duration::from_secs(5),
        ..UserMessage::in_room::<Telegram>(2, OWNER, "after migration")
    });
    assert_contains(&bot.start_session().await.receive_text().await, "after migration");
}

#[tokio::test]
async fn backlog_ignores_admission_time_left_by_manual_removal() {
    let bot = Bot::new().await;
    let document =
        json!({ "allowFrom": [Telegram::get_user_id(OWNER)], "admittedAt": { Telegram::get_user_id(SECOND_USER): 1 } });
    bot.write_state_file("access.json", document.to_string());
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.kill_and_expire_session(session).await;
    bot.fake.send_message(UserMessage {
        age: Duration::from_secs(5),
        ..UserMessage::direct::<Telegram>(SECOND_USER, "while removed")
    });
    bot.run(&["access", "allow", &Telegram::get_user_id(SECOND_USER)]).await;
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
}
