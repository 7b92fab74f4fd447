//! Long texts and forwards, which Telegram's clients send as several messages.

use serde_json::{Value, json};
use sluice_fakes::telegram::{BOT_NAME, Telegram};
use sluice_fakes::{Platform, UserMessage};

use super::Bot;
use crate::chat::{OWNER, SECOND_USER};
use crate::support::{Session, assert_contains, wait_until};

fn make_room_message(from: u32, text: &str, mention: bool, forwarded: bool) -> UserMessage {
    UserMessage { mention, forwarded, ..UserMessage::in_room::<Telegram>(1, from, text) }
}

#[tokio::test]
async fn long_text_across_polls_is_one_event() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    // The first long poll repeats an offset, so Telegram answers it with the first part alone.
    wait_until("a long poll", async || bot.list_requests("getupdates").len() >= 2).await;
    let (first, second) = ("a".repeat(4096 - BOT_NAME.len() - 2), "b".repeat(4000));
    bot.fake.send_message(make_room_message(OWNER, &first, true, false));
    bot.fake.send_message(make_room_message(SECOND_USER, "unrelated", false, false));
    bot.fake.send_message(make_room_message(OWNER, &second, false, false));
    bot.fake.send_message(make_room_message(OWNER, &"c".repeat(200), false, false));
    assert_eq!(session.receive_text().await, format!("@{BOT_NAME} {first}{second}\n{}", "c".repeat(200)));
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn command_after_long_text_is_not_merged() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, &"a".repeat(4096));
    bot.send_owner_command("help");
    assert_eq!(session.receive_text().await, "a".repeat(4096));
    bot.wait_for_message("List the commands").await;
}

#[tokio::test]
async fn forwards_and_comment_are_one_event_in_either_order() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    // Telegram limits the first long poll to one update, because it repeats an offset.
    bot.assert_no_pending_events(&mut session).await;
    for comment_index in [0, 2] {
        let mut messages = ["one", "two"].map(|text| make_room_message(OWNER, text, false, true)).to_vec();
        messages.insert(comment_index, make_room_message(OWNER, "look", true, false));
        messages.into_iter().for_each(|message| drop(bot.fake.send_message(message)));
        assert_eq!(
            session.receive_text().await,
            format!(
                "[Forwarded from user666; not the sender's own words:]\n> one\n> \n> two\n\n[The sender's own comment on it:]\n@{BOT_NAME} look"
            )
        );
    }
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn comment_one_poll_before_forward_is_one_event() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    // The first long poll repeats an offset, so Telegram answers it with the comment alone.
    wait_until("a long poll", async || bot.list_requests("getupdates").len() >= 2).await;
    bot.fake.send_message(make_room_message(OWNER, "look", true, false));
    bot.fake.send_message(make_room_message(OWNER, "one", false, true));
    assert_contains(
        &session.receive_text().await,
        &format!("> one\n\n[The sender's own comment on it:]\n@{BOT_NAME} look"),
    );
    bot.assert_no_pending_events(&mut session).await;
}

/// Starts a session for a room in which the pattern `claude,` counts as a mention. Also returns the current date.
async fn start_with_mention_pattern() -> (Bot, Session, u64) {
    let room = Telegram::get_room_id(1);
    let bot = Bot::with_access(json!({ "groups": { &room: {} }, "mentionPatterns": ["claude,"] })).await;
    let (session, message) = (bot.start_session().await, bot.fake.make_base_message(OWNER, &room));
    (bot, session, message["date"].as_u64().unwrap())
}

fn make_forward(text: &str, date: u64) -> Value {
    json!({ "text": text, "forward_origin": { "type": "hidden_user", "sender_user_name": "Ann" }, "date": date })
}

#[tokio::test]
async fn forward_after_delivered_comment_needs_no_mention() {
    let ((bot, mut session, date), room) = (start_with_mention_pattern().await, Telegram::get_room_id(1));
    bot.send_fields_in(&room, json!({ "text": "claude, look", "date": date }));
    assert_eq!(session.receive_text().await, "claude, look");
    bot.send_fields(json!({ "text": "another chat", "date": date }));
    assert_eq!(session.receive_text().await, "another chat");
    bot.send_fields_in(&room, make_forward("related", date + 5));
    assert_contains(&session.receive_text().await, "related");
    bot.send_fields_in(&room, make_forward("later", date + 60));
    bot.wait_for_log("needs a mention").await;
}

#[tokio::test]
async fn rejected_forward_is_delivered_with_later_comment() {
    let ((bot, mut session, date), room) = (start_with_mention_pattern().await, Telegram::get_room_id(1));
    bot.send_fields_in(&room, make_forward("related", date));
    bot.wait_for_log("needs a mention").await;
    bot.send_fields_in(&room, json!({ "text": "claude, look", "date": date + 5 }));
    assert_contains(&session.receive_text().await, "> related\n\n[The sender's own comment on it:]\nclaude, look");
}

#[tokio::test]
async fn rejected_forward_is_not_merged_into_later_command() {
    let ((bot, mut session, date), room) = (start_with_mention_pattern().await, Telegram::get_room_id(1));
    bot.send_fields_in(&room, make_forward("unrelated", date));
    bot.wait_for_log("needs a mention").await;
    bot.send_fields_in(&room, json!({ "text": "/review claude, the last commit", "date": date + 5 }));
    assert_eq!(session.receive_text().await, "/review claude, the last commit");
}

#[tokio::test]
async fn message_in_backlog_is_committed_without_another_poll() {
    let bot = Bot::paired().await;
    bot.send_direct_message(OWNER, "hello");
    assert_eq!(bot.start_session().await.receive_text().await, "hello");
    assert_eq!(bot.list_requests("getupdates").iter().filter(|poll| poll["offset"].is_null()).count(), 1);
}
