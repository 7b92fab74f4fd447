//! The thread in which the bot answers a mention, and the first message of a thread.

use serde_json::json;
use sluice_fakes::discord::{BOT_NAME, Discord, FORUM};
use sluice_fakes::{Platform, UserMessage};

use super::Bot;
use crate::chat::{OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{Session, assert_contains, assert_not_contains};

/// Mentions the bot in room 1, where it may create threads. Returns the message ID and the event's `chat_id`.
async fn send_mention(bot: &Bot, session: &mut Session) -> (String, String) {
    bot.fake.lock_server().may_create_threads = true;
    let id = bot.fake.send_message(UserMessage::in_room::<Discord>(1, OWNER, "fix the build"));
    (id, session.receive_event().await.meta.remove("chat_id").unwrap())
}

#[tokio::test]
async fn mention_is_answered_in_thread_that_keeps_its_chat_id() {
    let bot = Bot::with_room().await;
    let (mut session, room) = (bot.start_session().await, Discord::get_room_id(1));
    let (id, chat_id) = send_mention(&bot, &mut session).await;
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": "on it", "reply_to": id })).await;
    let reply = bot.wait_for_message("on it").await;
    assert_eq!((&reply.chat, reply.thread.as_ref()), (&room, Some(&id)));
    assert_eq!(bot.fake.lock_server().channels[&id]["name"], "fix the build");
    session.call_tool("react", json!({ "chat_id": chat_id, "message_id": id, "emoji": "👍" })).await;
    session.call_tool("edit_message", json!({ "chat_id": chat_id, "message_id": reply.id, "text": "done" })).await;

    bot.send_without_mention(&id, "follow-up");
    let event = session.receive_event().await;
    assert_eq!((&*event.content, &event.meta["chat_id"]), ("follow-up", &chat_id));

    bot.kill_and_expire_session(session).await;
    bot.send_without_mention(&id, "missed");
    let event = bot.start_session().await.receive_event().await;
    assert_eq!((&*event.content, &event.meta["chat_id"]), ("missed", &chat_id));
}

#[tokio::test]
async fn mention_is_answered_in_channel_if_thread_creation_is_refused() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    let (id, chat_id) = send_mention(&bot, &mut session).await;
    bot.fake.lock_server().may_create_threads = false;
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": "on it" })).await;
    let reply = bot.wait_for_message("on it").await;
    assert_eq!((reply.thread, reply.reply_to), (None, Some(id)));
}

#[tokio::test]
async fn command_with_mention_creates_no_thread() {
    let bot = Bot::with_room().await;
    bot.fake.lock_server().may_create_threads = true;
    let _session = bot.start_session().await;
    bot.fake.send_message(UserMessage::in_room::<Discord>(1, OWNER, "!help"));
    assert_eq!(bot.wait_for_message("List the commands").await.thread, None);
    assert!(bot.fake.lock_server().channels.is_empty());
}

#[tokio::test]
async fn mention_in_thread_includes_first_message_of_allowed_author() {
    let room = Discord::get_room_id(1);
    let bot = Bot::with_access(
        json!({ "allowFrom": ([OWNER, SECOND_USER].map(Discord::get_user_id)), "groups": { &room: {}, FORUM: {} } }),
    )
    .await;
    let mut session = bot.start_session().await;
    let start_thread = |from, text: &str| {
        bot.fake.open_thread_under(&room, &bot.fake.post_message(from, &room, json!({ "content": text })))
    };
    let post = bot.fake.open_thread(FORUM);
    bot.fake.post_message(SECOND_USER, &post, json!({ "id": post, "content": "a forum question" }));
    for (thread, expected) in [
        (start_thread(SECOND_USER, "the deploy fails"), "> the deploy fails"),
        (start_thread(UNPAIRED_USER, "unauthorized text"), "left out"),
        (post, "> a forum question"),
    ] {
        bot.fake
            .send_message(UserMessage { thread: Some(thread), ..UserMessage::in_room::<Discord>(1, OWNER, "why?") });
        let text = session.receive_text().await;
        assert!(text.starts_with(&format!("@{BOT_NAME} why?")), "{text}");
        assert_contains(&text, expected);
    }
    assert_not_contains(&bot.read_all_state(), "unauthorized text");
}
