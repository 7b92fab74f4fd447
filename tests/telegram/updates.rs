//! Conversion of Telegram updates to events, and identification of their senders.

use serde_json::json;
use sluice_fakes::Platform;
use sluice_fakes::telegram::{BOT_NAME, Telegram, make_user};

use super::Bot;
use crate::chat::{OWNER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains, wait_until};

#[tokio::test]
async fn each_message_type_is_converted_to_text() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let location = json!({ "latitude": 52.5, "longitude": 13.4 });
    let strikethrough = json!({ "type": "strikethrough", "offset": 0, "length": 4 });
    let rich = json!({ "blocks": [
        { "type": "heading", "text": "Title", "size": 1 },
        { "type": "paragraph", "text": ["see ", { "type": "url", "text": { "type": "bold", "text": "this" }, "url": "https://a.example" }] },
        { "type": "list", "items": [{ "label": "1.", "blocks": [{ "type": "newer", "text": "item" }] }] },
        { "type": "table", "cells": [[{ "text": "a" }, { "text": "b" }]] },
    ] });
    let make_external_reply = |author| json!({ "text": "this", "quote": { "text": "quoted" }, "external_reply": { "origin": { "type": "user", "sender_user": make_user(author) } } });
    for (fields, text) in [
        (
            json!({ "text": "🙂 here!", "entities": [{ "type": "text_link", "offset": 3, "length": 4, "url": "https://a.example" }] }),
            "🙂 here (https://a.example)!",
        ),
        (json!({ "text": "noon", "entities": [{ "type": "newer_entity", "offset": 0, "length": 4 }] }), "noon"),
        (json!({ "location": location }), "[Location: 52.5, 13.4]"),
        (
            json!({ "location": location, "venue": { "location": location, "title": "Café", "address": "Main St" } }),
            "[Place: Café, Main St, at 52.5, 13.4]",
        ),
        (json!({ "contact": { "first_name": "Ann", "phone_number": "+1555" } }), "[Contact: Ann, +1555]"),
        (json!({ "sticker": { "file_id": "s", "emoji": "🎉" } }), "[Sticker 🎉]"),
        (
            json!({ "poll": { "question": "Ship?", "options": [{ "text": "yes" }, { "text": "no" }] } }),
            "[Poll: Ship?]\n- yes\n- no",
        ),
        (json!({ "audio": { "file_id": "a" }, "caption": "a song" }), "a song"),
        (json!({ "video": { "file_id": "v" } }), "(video)"),
        (json!({ "animation": { "file_id": "g" }, "document": { "file_id": "g" } }), "(animation)"),
        (json!({ "rich_message": rich }), "# Title\nsee **this** (https://a.example)\n1. item\n| a | b |"),
        (
            json!({ "hologram": { "text": "somebody else's" } }),
            "[A message of a kind that Sluice can't read: hologram]",
        ),
        (
            json!({ "paid_media": { "star_count": 1 }, "caption": "buy this" }),
            "[A message of a kind that Sluice can't read: paid_media]\nbuy this",
        ),
        (
            json!({ "text": "Failed", "reply_markup": { "inline_keyboard": [[{ "text": "Log", "url": "https://a.example" }]] } }),
            "Failed\n[Button: Log (https://a.example)]",
        ),
        (
            json!({ "text": "found", "via_bot": { "id": 9, "is_bot": true, "username": "gif" } }),
            "[Forwarded via @gif; not the sender's own words:]\nfound",
        ),
        (
            json!({ "rich_message": { "blocks": [
                { "type": "paragraph", "text": { "type": "email_address", "text": "Ann", "email_address": "ann@a.example" } },
                { "type": "divider" },
                { "type": "gauge", "level": 1 },
            ] } }),
            "Ann (ann@a.example)\n---\n[Content of a kind that Sluice can't read: gauge]",
        ),
        (
            json!({ "poll": { "question": "Which?", "options": [{ "text": "a", "media": { "link": { "url": "https://a.example" } } }] } }),
            "[Poll: Which?]\n- a\n[Link: https://a.example]",
        ),
        (
            json!({ "checklist": { "title": "Clean", "tasks": [{ "text": "prod", "text_entities": [strikethrough] }] } }),
            "[Checklist: Clean]\n- ~~prod~~",
        ),
        (
            json!({ "text": "why?", "quote": { "text": "prod", "entities": [strikethrough] }, "reply_to_message": { "from": make_user(OWNER) } }),
            "why?\n\n[In reply to a message from user1:]\n> ~~prod~~",
        ),
        (make_external_reply(OWNER), "this\n\n[In reply to a message from user1:]\n> quoted"),
        (
            make_external_reply(UNPAIRED_USER),
            "this\n\n[In reply to a message that is left out, since its author is not allowed]",
        ),
    ] {
        bot.send_fields(fields);
        assert_eq!(session.receive_text().await, text);
    }
}

#[tokio::test]
async fn entities_are_converted_to_markdown() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    for (text, entities, expected) in [
        ("Clean up prod staging", &[("strikethrough", 9, 5)][..], "Clean up ~~prod~~ staging"),
        ("🙂 a b c", &[("bold", 3, 5), ("italic", 5, 1), ("code", 7, 1)], "🙂 **a *b* `c`**"),
        ("run a`b now", &[("code", 4, 3), ("spoiler", 8, 3)], "run `` a`b `` ||now||"),
        ("see\nx = 1 then", &[("pre", 4, 5)], "see\n```py\nx = 1\n```\n then"),
        ("a\nb\nreply", &[("blockquote", 0, 3), ("underline", 2, 1)], "> a\n> <u>b</u>\nreply"),
    ] {
        let make_entity = |&(kind, offset, length): &(&str, u32, u32)| json!({ "type": kind, "offset": offset, "length": length, "language": "py" });
        bot.send_fields(json!({ "text": text, "entities": Vec::from_iter(entities.iter().map(make_entity)) }));
        assert_eq!(session.receive_text().await, expected);
    }
    // A name that is copied from the bot's message may have the code style.
    bot.send_fields(json!({ "text": "/use project", "entities": [{ "type": "code", "offset": 5, "length": 7 }] }));
    bot.wait_for_message("now bound to project").await;
}

#[tokio::test]
async fn command_menu_keeps_custom_commands() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().commands.push(json!({ "command": "deploy", "description": "Deploy" }));
    let _session = bot.start_session().await;
    wait_until("the command menu", async || bot.fake.state().read(|state| state.commands.contains(&"deploy".into())))
        .await;
}

#[tokio::test]
async fn unchanged_edit_does_not_repeat_agent_command_with_mention() {
    let (bot, text) = (Bot::paired().await, format!("@{BOT_NAME} /review 12"));
    let mut session = bot.start_session().await;
    let id = bot.send_direct_message(OWNER, &text);
    assert_eq!(session.receive_text().await, "/review 12");
    bot.fake.edit_message(&Telegram::get_direct_chat_id(OWNER), &id, &text);
    bot.wait_for_log("an edit that changed nothing").await;
}

#[tokio::test]
async fn malformed_update_is_logged_and_skipped() {
    let bot = Bot::paired().await;
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    for update in [
        json!({ "message": 5 }),
        json!({ "message": { "chat": { "id": "x" } } }),
        json!({ "message": deep }),
        json!({}),
    ] {
        bot.fake.push_update(update);
    }
    bot.send_fields(json!({ "pinned_message": { "text": "pinned words" } }));
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    assert_contains(&bot.wait_for_log("a malformed update (4 times)").await, "a service message");
}

#[tokio::test]
async fn album_across_polls_is_one_event() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let send_item = |bytes: &'static str, caption: Option<&str>| {
        bot.send_fields(json!({ "media_group_id": "7", "photo": [bot.fake.add_file(bytes)], "caption": caption }))
    };
    let polls = bot.list_requests("getupdates").len();
    send_item("first", Some("compare these"));
    wait_until("a poll", async || bot.list_requests("getupdates").len() >= polls.max(2)).await;
    send_item("second", None);
    send_item("third", None);
    let event = session.receive_event().await;
    assert!(event.content.starts_with("compare these"));
    let photos =
        ["image_path", "image_path_2", "image_path_3"].map(|key| std::fs::read_to_string(&event.meta[key]).unwrap());
    assert_eq!(photos, ["first", "second", "third"]);
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn unauthorized_album_does_not_delay_acknowledgement() {
    let (bot, room) = (Bot::paired().await, Telegram::get_room_id(1));
    let unpaired_user = json!({ "id": 66, "is_bot": false, "first_name": "S" });
    bot.send_fields_in(
        &room,
        json!({ "media_group_id": "7", "photo": [bot.fake.add_file("a")], "from": unpaired_user }),
    );
    bot.send_fields(json!({ "text": "behind it" }));
    assert_eq!(bot.start_session().await.receive_text().await, "behind it");
    let polls_without_offset = bot.list_requests("getupdates").into_iter().filter(|poll| poll["offset"].is_null());
    assert_eq!(polls_without_offset.count(), 1);
}

#[tokio::test]
async fn shared_identity_is_rejected_even_when_listed() {
    let room = Telegram::get_room_id(1);
    let listed = json!([1_087_968_824, 136_817_688, 777_000, Telegram::get_user_id(OWNER)]);
    let bot = Bot::with_access(json!({ "groups": { &room: { "requireMention": false, "allowFrom": listed } } })).await;
    for id in listed.as_array().unwrap().iter().take(3) {
        bot.send_fields_in(&room, json!({ "text": "anonymous", "from": { "id": id, "is_bot": false } }));
    }
    bot.send_fields_in(&room, json!({ "text": "anonymous", "sender_chat": { "id": -100, "type": "channel" } }));
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    assert_eq!(bot.wait_for_log("shared identity").await.matches("shared identity").count(), 4);
    assert_not_contains(&bot.read_all_state(), "\"anonymous");
}

#[tokio::test]
async fn chat_id_includes_thread_only_for_topics() {
    let (room, direct) = (Telegram::get_room_id(1), Telegram::get_direct_chat_id(OWNER));
    let bot = Bot::with_access(json!({ "groups": { &room: { "requireMention": false } } })).await;
    let mut session = bot.start_session().await;
    for (chat, thread, is_topic, chat_id) in
        [(&room, 42, false, room.clone()), (&room, 1, true, room.clone()), (&direct, 42, true, format!("{direct}:42"))]
    {
        bot.send_fields_in(chat, json!({ "text": "hello", "message_thread_id": thread, "is_topic_message": is_topic }));
        assert_eq!(session.receive_event().await.meta["chat_id"], chat_id);
        session.call_tool("reply", json!({ "chat_id": chat_id, "text": "here" })).await;
    }
    assert_eq!(
        bot.list_messages().iter().map(|message| message.thread.as_deref()).collect::<Vec<_>>(),
        [None, None, Some("42")]
    );
}

#[tokio::test]
async fn command_addressed_to_other_bot_is_ignored() {
    let bot = Bot::with_room().await;
    let _session = bot.start_session().await;
    for command in ["/status@other_bot".to_owned(), format!("/help@{}", BOT_NAME.to_uppercase())] {
        bot.send_fields_in(
            &Telegram::get_room_id(1),
            json!({ "text": command, "entities": [{ "type": "bot_command", "offset": 0, "length": command.len() }] }),
        );
    }
    bot.wait_for_message("List the commands").await;
    assert_eq!(bot.list_messages().len(), 1);
}

#[tokio::test]
async fn group_access_survives_supergroup_migration() {
    for receives_migration_update in [true, false] {
        let bot = Bot::with_access(json!({ "groups": { "-42": { "requireMention": false } } })).await;
        let (mut session, new_id) = (bot.start_session().await, Telegram::get_room_id(1));
        bot.fake.lock_server().migrated_chats.insert(-42, new_id.parse().unwrap());
        if receives_migration_update {
            bot.send_fields_in(&new_id, json!({ "migrate_from_chat_id": -42 }));
            bot.assert_no_pending_events(&mut session).await;
        } else {
            session.call_tool("reply", json!({ "chat_id": "-42", "text": "to the old id" })).await;
            assert_eq!(bot.wait_for_message("to the old id").await.chat, new_id);
        }
        bot.send_fields_in(&new_id, json!({ "text": "after the move" }));
        assert_eq!(session.receive_text().await, "after the move");
        bot.run(&["access", "group", "rm", &new_id]).await;
        session.call_failing_tool("reply", json!({ "chat_id": "-42", "text": "no longer" })).await;
    }
}

#[tokio::test]
async fn poll_and_checklist_omit_entries_added_by_others() {
    let room = Telegram::get_room_id(1);
    let bot = Bot::with_access(json!({ "groups": { &room: { "requireMention": false } } })).await;
    let mut session = bot.start_session().await;
    let added = json!({ "text": "unauthorized text", "added_by_user": make_user(UNPAIRED_USER), "addition_date": 1 });
    let poll = json!({ "question": "Ship?", "options": [{ "text": "yes" }, added] });
    let make_checklist = |tasks| json!({ "title": "To do", "tasks": tasks, "others_can_add_tasks": true });
    bot.send_fields_in(&room, json!({ "checklist": make_checklist(json!([{ "text": "mine" }])) }));
    assert_eq!(session.receive_text().await, "[Checklist: To do]\n- mine");
    for (kind, shared) in
        [("poll", poll), ("checklist", make_checklist(json!([{ "text": "mine" }, { "text": "unauthorized text" }])))]
    {
        let mut message = bot.fake.make_base_message(OWNER, &room);
        message[kind] = shared;
        bot.send_fields_in(&room, json!({ "text": "do these", "reply_to_message": message }));
        bot.fake.push_update(json!({ "edited_message": message }));
        for text in [session.receive_text().await, session.receive_text().await] {
            assert_not_contains(&text, "unauthorized text");
            assert_contains(&text, "left out");
        }
    }
}
