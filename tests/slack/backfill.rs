//! Backfill from message history.

use std::time::Duration;

use serde_json::json;
use sluice_fakes::slack::Slack;
use sluice_fakes::{Platform, UserMessage};

use super::Bot;
use crate::chat::{OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{Session, assert_not_contains};

fn make_thread_message(root: &str, from: u32, text: &str) -> UserMessage {
    UserMessage { thread: Some(root.into()), mention: false, ..UserMessage::in_room::<Slack>(1, from, text) }
}

fn strip_thread_root(content: &str) -> &str {
    content.split("\n\n[The thread starts with").next().unwrap()
}

async fn drain_and_kill_session(bot: &Bot, mut session: Session) {
    bot.assert_no_pending_events(&mut session).await;
    bot.kill_and_expire_session(session).await;
}

#[tokio::test]
async fn first_start_backfills_no_history() {
    let bot = Bot::with_room().await;
    bot.send_direct_message(OWNER, "old order");
    let root = bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, "old order"));
    bot.fake.send_message(UserMessage { mention: true, ..make_thread_message(&root, OWNER, "old order") });
    let mut session = bot.start_session().await;
    for message in [
        UserMessage::in_room::<Slack>(1, OWNER, "new"),
        UserMessage { mention: true, ..make_thread_message(&root, OWNER, "new") },
    ] {
        bot.fake.send_message(message);
        assert_eq!(strip_thread_root(&session.receive_text().await), "@sluice new");
    }
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn backfill_includes_threads_and_authorizes_senders() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    let (answered, old) = (
        bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, "question")),
        bot.fake.open_thread(&Slack::get_room_id(1)),
    );
    let chat_id = session.receive_event().await.meta.remove("chat_id");
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": "answer" })).await;
    let direct = bot.reply_to_owner(&session, json!({ "text": "Shall I?" })).await.remove(0).id;
    drain_and_kill_session(&bot, session).await;

    bot.fake.send_message(make_thread_message(&answered, OWNER, "follow-up"));
    bot.fake.send_message(make_thread_message(&answered, UNPAIRED_USER, "unauthorized text"));
    bot.fake.post_message(
        &Slack::get_room_id(1),
        json!({ "subtype": "thread_broadcast", "thread_ts": answered, "text": "for all" }),
    );
    bot.fake.send_message(make_thread_message(&old, SECOND_USER, "chatter"));
    bot.fake.send_message(UserMessage { mention: true, ..make_thread_message(&old, SECOND_USER, "in an old thread") });
    let new = bot
        .fake
        .send_message(UserMessage { mention: false, ..UserMessage::in_room::<Slack>(1, UNPAIRED_USER, "a new topic") });
    bot.fake.send_message(UserMessage { mention: true, ..make_thread_message(&new, OWNER, "in a new thread") });
    bot.send_fields(json!({ "thread_ts": direct, "text": "Do" }));

    let mut session = bot.start_session().await;
    let mut events = session.receive_events(5).await;
    events.sort_by_key(|event| event.meta["chat_id"].clone());
    let (room, chat) = (Slack::get_room_id(1), Slack::get_direct_chat_id(OWNER));
    assert_eq!(
        events
            .iter()
            .map(|event| (event.meta["chat_id"].clone(), strip_thread_root(&event.content)))
            .collect::<Vec<_>>(),
        [
            (format!("{room}:{old}"), "@sluice in an old thread"),
            (format!("{room}:{answered}"), "follow-up"),
            (format!("{room}:{answered}"), "for all"),
            (format!("{room}:{new}"), "@sluice in a new thread"),
            (format!("{chat}:{direct}"), "Do\n\n[In reply to your message:]\n> Shall I?"),
        ]
    );
    assert_not_contains(&bot.read_all_state(), "unauthorized text");
    drain_and_kill_session(&bot, session).await;
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
}

#[tokio::test]
async fn backfill_keeps_order_with_small_pages_and_rate_limits() {
    let bot = Bot::paired().await;
    drain_and_kill_session(&bot, bot.start_session().await).await;
    let texts: Vec<_> = (0..40).map(|n| n.to_string()).collect();
    texts.iter().for_each(|text| drop(bot.send_direct_message(OWNER, text)));
    {
        let mut server = bot.fake.lock_server();
        server.page_size = 15;
        server.errors = ["ratelimited", "", "internal_error", "", "ratelimited"]
            .map(|error| ("conversations.history", error))
            .into();
    }
    let mut session = bot.start_session().await;
    assert!(session.receive_events(40).await.iter().map(|event| &event.content).eq(&texts));
    bot.assert_no_pending_events(&mut session).await;
    let server = bot.fake.lock_server();
    assert_eq!((server.errors.len(), server.early_retry_count), (0, 0));
}

#[tokio::test]
async fn stalled_history_blocks_no_chat_and_no_acknowledgement() {
    let bot = Bot::with_room().await;
    drain_and_kill_session(&bot, bot.start_session().await).await;
    let send_in_room = |text| bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, text));
    send_in_room("missed");
    bot.fake.state().update(|state| state.stalled_histories.insert(Slack::get_room_id(1)));
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    send_in_room("live");
    assert_eq!(session.receive_text().await, "@sluice live");
    bot.wait_until_acknowledged().await;

    // The live message has not moved the cursor past the missed one.
    drain_and_kill_session(&bot, session).await;
    bot.fake.state().update(|state| state.stalled_histories.clear());
    let mut session = bot.start_session().await;
    assert_eq!(session.receive_text().await, "@sluice missed");
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn messages_that_another_socket_took_are_backfilled() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().other_connection_count = 1;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    let send_to_other_socket = |text| {
        bot.fake.lock_server().diverts_events = true;
        bot.send_direct_message(OWNER, text);
        bot.fake.lock_server().diverts_events = false;
    };
    send_to_other_socket("before a live message");
    bot.send_direct_message(OWNER, "live");
    assert_eq!([session.receive_text().await, session.receive_text().await], ["before a live message", "live"]);
    send_to_other_socket("with no later message");
    assert_eq!(session.receive_text().await, "with no later message");
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn discovered_thread_is_backfilled_after_kill() {
    let bot = Bot::with_room().await;
    drain_and_kill_session(&bot, bot.start_session().await).await;
    let root = bot.fake.open_thread(&Slack::get_room_id(1));
    bot.fake.send_message(UserMessage { mention: true, ..make_thread_message(&root, OWNER, "in the thread") });
    bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, "in the room"));
    bot.fake.lock_server().stalled.insert("conversations.replies".into());
    let mut session = bot.start_session().await;
    assert_eq!(session.receive_text().await, "@sluice in the room");
    drain_and_kill_session(&bot, session).await;

    bot.fake.lock_server().stalled.clear();
    let mut session = bot.start_session().await;
    assert_eq!(strip_thread_root(&session.receive_text().await), "@sluice in the thread");
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn backfill_completes_under_one_page_rate_limit() {
    let bot = Bot::paired().await;
    drain_and_kill_session(&bot, bot.start_session().await).await;
    bot.send_direct_message(OWNER, "missed");
    bot.fake.lock_server().history_interval = Some(Duration::from_millis(900));
    assert_eq!(bot.start_session().await.receive_text().await, "missed");
}

#[tokio::test]
async fn failing_backfill_does_not_block_other_chats() {
    let bot = Bot::with_room().await;
    drain_and_kill_session(&bot, bot.start_session().await).await;
    bot.send_direct_message(SECOND_USER, "in the failing chat");
    bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, "in the room"));
    bot.fake.lock_server().failing.insert(Slack::get_direct_chat_id(SECOND_USER));
    let mut session = bot.start_session().await;
    assert_eq!(session.receive_text().await, "@sluice in the room");
    session.wait_for_stderr("internal_error").await;
    bot.fake.lock_server().failing.clear();
    assert_eq!(session.receive_text().await, "in the failing chat");
}

#[tokio::test]
async fn backfill_logs_undeliverable_messages() {
    let bot = Bot::paired().await;
    drain_and_kill_session(&bot, bot.start_session().await).await;
    bot.send_fields(json!({ "files": "their words" }));
    bot.send_fields(json!({ "text": "" }));
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    for reason in
        ["a malformed message in the history: invalid type: string, expected a sequence", "no text and no file"]
    {
        assert_not_contains(&bot.wait_for_log(reason).await, "their words");
    }
}

#[tokio::test]
async fn reply_in_answered_thread_is_backfilled_after_many_later_messages() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    let root = bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, "question"));
    let chat_id = session.receive_event().await.meta.remove("chat_id");
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": "answer" })).await;
    bot.wait_for_outbound_states(&["sent"]).await;
    for _ in 0..201 {
        bot.fake.post_message(&Slack::get_room_id(1), json!({ "text": "unaddressed" }));
    }
    bot.fake.send_message(UserMessage::in_room::<Slack>(1, OWNER, "last"));
    assert_eq!(session.receive_text().await, "@sluice last");
    bot.kill_and_expire_session(session).await;

    bot.fake.send_message(make_thread_message(&root, OWNER, "follow-up"));
    assert_eq!(bot.start_session().await.receive_text().await, "follow-up");
}
