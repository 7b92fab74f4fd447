//! Backfill of messages that were sent while no gateway session existed.

use std::time::Duration;

use serde_json::json;
use sluice_fakes::discord::{Discord, FORUM};
use sluice_fakes::{Platform, UserMessage};

use super::{Bot, get_owner_chat_id, receive_texts};
use crate::chat::{OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn backfill_skips_history_before_first_start_despite_clock_offset() {
    for days in [0, 3, -3] {
        let bot = Bot::with_room().await;
        bot.fake.state().update(|state| state.clock_offset_seconds = days * 86_400);
        let backdate = |message| UserMessage { age: Duration::from_secs(5), ..message };
        bot.fake.send_message(backdate(UserMessage::direct::<Discord>(OWNER, "before the first start")));
        bot.fake.send_message(backdate(UserMessage::in_room::<Discord>(1, OWNER, "before the first start")));
        let mut session = bot.start_session().await;
        bot.assert_no_pending_events(&mut session).await;
        bot.kill_and_expire_session(session).await;
        // The clock is advanced because the `Date` header has a resolution of one second.
        bot.fake.state().update(|state| state.clock_offset_seconds += 2);
        bot.send_direct_message(SECOND_USER, "while away");
        bot.fake.state().update(|state| state.clock_offset_seconds -= 2);
        assert_eq!(bot.start_session().await.receive_text().await, "while away", "{days} days");
    }
}

#[tokio::test]
async fn backfill_is_authorized_ordered_and_deduplicated_across_kill() {
    let room = Discord::get_room_id(1);
    let bot = Bot::with_open_rooms(&[&room]).await;
    bot.kill_and_expire_session(bot.start_session().await).await;
    let sent: Vec<_> = (0..350).map(|n| format!("message {n}")).collect();
    for text in &sent {
        bot.send_without_mention(&room, text);
    }
    bot.fake.post_message(UNPAIRED_USER, &room, json!({ "content": "unauthorized text" }));

    // The second page is rate limited. A live message must not advance the cursor past it.
    bot.fake.lock_server().bucket = Some((1, Duration::from_secs(200)));
    let listener = bot.spawn_listener();
    bot.wait_for_status("100 events waiting").await;
    bot.send_without_mention(&room, "live");
    listener.kill().await;
    bot.fake.lock_server().reset_limits();
    bot.fake.lock_server().gateway.expire_sessions();

    let mut session = bot.start_session().await;
    assert!(receive_texts(&mut session, 351).await == [sent, vec!["live".into()]].concat());
    bot.kill_and_expire_session(session).await;
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    assert_not_contains(&bot.wait_for_log("not paired").await, "times");
    assert_not_contains(&bot.read_all_state(), "unauthorized text");
}

#[tokio::test]
async fn backfill_includes_known_archived_and_new_threads() {
    let room = Discord::get_room_id(1);
    let bot = Bot::with_open_rooms(&[&room, FORUM]).await;
    let [archived, deleted, inactive] = [(); 3].map(|()| bot.fake.open_thread(&room));
    bot.fake.send_message(UserMessage { chat: inactive.clone(), ..UserMessage::direct::<Discord>(OWNER, "long ago") });
    let mut session = bot.start_session().await;
    for thread in [&archived, &deleted] {
        bot.send_without_mention(thread, "known");
        assert_eq!(session.receive_text().await, "known");
    }
    bot.kill_and_expire_session(session).await;
    bot.send_without_mention(&archived, "archived");
    bot.fake.lock_server().channels.get_mut(&archived).unwrap()["thread_metadata"]["archived"] = true.into();
    bot.fake.lock_server().channels.remove(&deleted);
    let [new, post, unauthorized] = [&room, FORUM, &Discord::get_room_id(2)].map(|parent| bot.fake.open_thread(parent));
    for (thread, text) in [(&new, "new"), (&post, "post"), (&unauthorized, "in a room that is not enabled")] {
        bot.send_without_mention(thread, text);
    }

    let mut session = bot.start_session().await;
    let events = session.receive_events(3).await;
    let mut arrived: Vec<_> = events.iter().map(|event| (&*event.content, &event.meta["chat_id"])).collect();
    arrived.sort();
    assert_eq!(arrived, [("archived", &archived), ("new", &new), ("post", &post)]);
    bot.assert_no_pending_events(&mut session).await;
    assert_not_contains(&bot.run(&["status"]).await, "Failed to read");
    assert!(bot.list_requests(&format!("GET channels/{inactive}/messages")).is_empty());
}

#[tokio::test]
async fn backfill_does_not_deliver_previously_rejected_messages() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    bot.run(&["access", "policy", "disabled"]).await;
    bot.send_direct_message(OWNER, "while disabled");
    bot.wait_for_log("the policy is disabled").await;
    bot.run(&["access", "policy", "allowlist"]).await;
    bot.kill_and_expire_session(session).await;
    bot.send_direct_message(SECOND_USER, "before being allowed");
    bot.run(&["access", "allow", &Discord::get_user_id(SECOND_USER)]).await;
    bot.send_direct_message(SECOND_USER, "after being allowed");
    session = bot.start_session().await;
    assert_eq!(session.receive_text().await, "after being allowed");
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn unreadable_history_is_reported_and_backfilled_later() {
    let room = Discord::get_room_id(1);
    for (is_hidden, suggestion) in [(true, "allow it to view the channel"), (false, "Read Message History")] {
        let bot = Bot::with_open_rooms(&[&room]).await;
        bot.kill_and_expire_session(bot.start_session().await).await;
        bot.send_without_mention(&room, "while away");
        if is_hidden {
            bot.fake.lock_server().hidden_channels.insert(room.clone());
        } else {
            bot.fake.lock_server().channels_without_history.insert(room.clone());
        }
        let mut session = bot.start_session().await;
        assert_contains(
            &bot.wait_for_status(&format!("Failed to read the missed messages of chat {room}")).await,
            suggestion,
        );
        bot.fake.lock_server().hidden_channels.clear();
        bot.send_without_mention(&room, "live");
        assert_eq!(session.receive_text().await, "live");

        bot.kill_and_expire_session(session).await;
        bot.fake.lock_server().channels_without_history.clear();
        let mut session = bot.start_session().await;
        assert_eq!(session.receive_text().await, "while away");
        bot.assert_no_pending_events(&mut session).await;
    }
}

#[tokio::test]
async fn backfill_skips_malformed_message() {
    let bot = Bot::paired().await;
    bot.kill_and_expire_session(bot.start_session().await).await;
    bot.fake.post_message(OWNER, &get_owner_chat_id(), json!({ "timestamp": "soon" }));
    bot.send_direct_message(OWNER, "after it");
    let mut session = bot.start_session().await;
    assert_eq!(session.receive_text().await, "after it");
    bot.wait_for_log("a malformed message in the history").await;
}

#[tokio::test]
async fn reply_reaches_paired_chat_without_prior_message() {
    let bot = Bot::new().await;
    let imported =
        json!({ "dmPolicy": "pairing", "allowFrom": [Discord::get_user_id(OWNER)], "groups": {}, "pending": {} });
    bot.write_state_file("access.json", imported.to_string());
    let session = bot.build_session().env("SLUICE_CHANNEL", "off").initialize().await;
    assert_eq!(bot.reply_to_owner(&session, json!({ "text": "hello" })).await[0].chat, get_owner_chat_id());
    assert_eq!(bot.fake.state().read(|state| state.receive_count), 0);
}

#[tokio::test]
async fn backfill_retries_rate_limited_direct_chat() {
    let bot = Bot::paired().await;
    bot.kill_and_expire_session(bot.start_session().await).await;
    bot.send_direct_message(OWNER, "missed");
    bot.fake.lock_server().rejects_next_direct_chat = true;
    assert_eq!(bot.start_session().await.receive_text().await, "missed");
}

#[tokio::test]
async fn unreadable_forum_history_is_reported() {
    let bot = Bot::with_open_rooms(&[FORUM]).await;
    bot.kill_and_expire_session(bot.start_session().await).await;
    let post = bot.fake.open_thread(FORUM);
    bot.send_without_mention(&post, "while away");
    bot.fake.lock_server().channels_without_history.insert(post.clone());
    let _session = bot.start_session().await;
    assert_contains(
        &bot.wait_for_status(&format!("Failed to read the missed messages of chat {post}")).await,
        "Read Message History",
    );
}

#[tokio::test]
async fn failing_history_blocks_no_chat_and_is_retried_on_same_connection() {
    let room = Discord::get_room_id(1);
    let bot = Bot::with_open_rooms(&[&room]).await;
    bot.kill_and_expire_session(bot.start_session().await).await;
    bot.send_without_mention(&room, "missed");
    bot.fake.state().update(|state| state.failing_histories.insert(room.clone()));
    let mut session = bot.start_session().await;
    let connection_count = bot.fake.state().read(|state| state.receive_count);
    bot.send_without_mention(&room, "live");
    assert_eq!(session.receive_text().await, "live");
    bot.wait_for_status(&format!("Failed to read the missed messages of chat {room}")).await;
    bot.send_owner_command("sessions");
    bot.fake.click_button(OWNER, &bot.wait_for_message("Choose one").await, "project");
    bot.wait_for_message("is now bound to").await;

    bot.fake.state().update(|state| state.failing_histories.clear());
    assert_eq!(session.receive_text().await, "missed");
    bot.assert_no_pending_events(&mut session).await;
    assert_not_contains(&bot.run(&["status"]).await, "Failed to read");
    assert_eq!(bot.fake.state().read(|state| state.receive_count), connection_count);
}
