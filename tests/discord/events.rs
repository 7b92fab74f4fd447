//! Conversion of Discord's message types to events.

use std::fs;

use serde_json::json;
use sluice_fakes::discord::{BOT_NAME, BOT_ROLE, CATEGORY, Discord, FORUM, GUILD, TEAM_ROLE, make_user};
use sluice_fakes::{File, FileKind, Platform, UserMessage};

use super::{Bot, get_owner_chat_id, receive_texts};
use crate::chat::{OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn only_managed_bot_role_counts_as_mention() {
    let bot = Bot::with_room().await;
    let (mut session, room) = (bot.start_session().await, Discord::get_room_id(1));
    bot.fake.post_message(OWNER, &room, json!({ "content": "@everyone look", "mention_everyone": true }));
    for role in [TEAM_ROLE, BOT_ROLE, TEAM_ROLE, BOT_ROLE] {
        let content = format!("<@&{role}> ask <@!{}>", Discord::get_user_id(SECOND_USER));
        bot.fake.post_message(
            OWNER,
            &room,
            json!({ "content": content, "mention_roles": [role], "mentions": [make_user(SECOND_USER)] }),
        );
    }
    assert_eq!(receive_texts(&mut session, 2).await, vec![format!("@{BOT_NAME} ask @user2"); 2]);
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn thread_inherits_parent_access_and_needs_no_mention_after_reply() {
    let bot = Bot::with_access(json!({ "groups": { FORUM: {}, CATEGORY: {} } })).await;
    let mut session = bot.start_session().await;
    let [post, other, unauthorized] =
        [FORUM, FORUM, &Discord::get_room_id(1)].map(|parent| bot.fake.open_thread(parent));
    let make_mention =
        |chat: &str| UserMessage { chat: chat.into(), ..UserMessage::in_room::<Discord>(1, OWNER, "help") };
    // A category is also a room's parent, but authorizes nothing.
    bot.fake.send_message(make_mention(&Discord::get_room_id(1)));
    bot.fake.send_message(make_mention(&unauthorized));
    bot.send_without_mention(&post, "before the bot has spoken");
    bot.fake.send_message(make_mention(&post));
    assert_eq!(session.receive_event().await.meta["chat_id"], post);

    session.call_tool("reply", json!({ "chat_id": post, "text": "yes?" })).await;
    bot.send_without_mention(&other, "in another post");
    bot.fake.post_message(UNPAIRED_USER, &post, json!({ "content": "unauthorized text" }));
    bot.send_without_mention(&post, "go on");
    assert_eq!(session.receive_text().await, "go on");
    for chat in [unauthorized.clone(), format!("{FORUM}:{unauthorized}"), format!("0{post}")] {
        assert_contains(
            &session.call_failing_tool("reply", json!({ "chat_id": chat, "text": "leak" })).await,
            &format!("sending to chat {chat:?} is not allowed"),
        );
    }
}

#[tokio::test]
async fn forum_post_includes_title() {
    let bot = Bot::with_open_rooms(&[FORUM]).await;
    let mut session = bot.start_session().await;
    let post = bot.fake.open_thread(FORUM);
    bot.fake.lock_server().channels.get_mut(&post).unwrap()["name"] = "The build fails".into();
    bot.fake.post_message(OWNER, &post, json!({ "id": post, "content": "since today" }));
    bot.send_without_mention(&post, "and still");
    assert_eq!(receive_texts(&mut session, 2).await, ["The build fails\n\nsince today", "and still"]);
}

#[tokio::test]
async fn missing_content_intent_delivers_mentions_and_labels_empty_content() {
    let room = Discord::get_room_id(1);
    let bot = Bot::with_open_rooms(&[&room]).await;
    bot.fake.lock_server().is_content_intent_disabled = true;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.fake.send_message(UserMessage::in_room::<Discord>(1, OWNER, "hello"));
    bot.send_without_mention(&room, "unreadable");
    assert_eq!(session.receive_text().await, format!("@{BOT_NAME} hello"));
    assert_contains(&session.receive_text().await, "Message Content intent");

    // A session that started without the intent is not resumed after the intent is granted.
    bot.wait_until_queue_empty().await;
    session.close().await;
    bot.fake.lock_server().is_content_intent_disabled = false;
    bot.fake.lock_server().gateway.reset_identify_limit();
    let mut session = bot.start_session().await;
    bot.send_without_mention(&room, "readable");
    assert_eq!(session.receive_text().await, "readable");
}

#[tokio::test]
async fn webhook_and_system_messages_are_rejected_despite_allowed_id() {
    let room = Discord::get_room_id(1);
    let bot = Bot::with_open_rooms(&[&room]).await;
    let mut session = bot.start_session().await;
    let mut system = make_user(OWNER);
    system["system"] = true.into();
    for mut fields in [
        json!({ "webhook_id": "42" }),
        json!({ "author": system }),
        json!({ "type": 6 }),
        json!({ "type": 18 }),
        json!({ "type": 200 }),
    ] {
        fields["content"] = "not a person's words".into();
        bot.fake.post_message(OWNER, &room, fields);
    }
    bot.fake.dispatch("MESSAGE_CREATE", json!({ "guild_id": GUILD, "content": "not a person's words" }));
    bot.assert_no_pending_events(&mut session).await;
    let log = bot.wait_for_log("a malformed event").await;
    ["a webhook (2 times)", "a new member (3 times)"].iter().for_each(|reason| assert_contains(&log, reason));
    let history = session.call_tool("fetch_messages", json!({ "channel": room })).await;
    assert_eq!(history, "(2 messages left out: the sender is not allowed)");
    assert_not_contains(&bot.read_all_state(), "a person's words");
}

#[tokio::test]
async fn bot_embeds_are_delivered_and_link_previews_omitted() {
    let room = Discord::get_room_id(1);
    let listed = json!({ "requireMention": false, "allowFrom": ([OWNER, 900].map(Discord::get_user_id)) });
    let bot = Bot::with_access(json!({ "groups": { &room: listed } })).await;
    let mut session = bot.start_session().await;
    let embed = json!({
        "type": "rich", "author": { "name": "CI" }, "title": "Build failed", "url": "https://ci.example/1", "description": "on main",
        "fields": [{ "name": "Job", "value": "test" }], "footer": { "text": "3 min" },
    });
    let layout =
        json!([{ "type": 17, "components": [{ "type": 10, "content": "one" }, { "type": 10, "content": "two" }] }]);
    let preview = json!({
        "type": "rich", "url": "https://a.example/", "provider": { "name": "A" }, "description": "an unpaired user's page",
    });
    bot.fake.post_message(900, &room, json!({ "content": "look at https://ci.example/1", "embeds": [embed] }));
    // A preview's URL may differ from the link's URL.
    bot.fake.post_message(
        900,
        &room,
        json!({ "content": "https://short.example/", "embeds": [preview, { "type": "rich", "title": "own", "url": "https://ci.example/2" }] }),
    );
    bot.fake.post_message(900, &room, json!({ "flags": 1 << 15, "components": layout }));
    let link = bot.fake.post_message(OWNER, &room, json!({ "content": "https://short.example/", "embeds": [preview] }));
    let expected = "look at https://ci.example/1\nCI\nBuild failed\nhttps://ci.example/1\non main\nJob: test\n3 min";
    assert_eq!(
        receive_texts(&mut session, 4).await,
        [
            expected,
            "https://short.example/\nown\nhttps://ci.example/2\n(1 link preview left out)",
            "one\ntwo",
            "https://short.example/"
        ]
    );
    bot.fake.update_message(&room, &link, json!({ "embeds": [preview, preview], "pinned": true }));
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn stickers_polls_custom_reactions_and_replies_to_deleted_messages_are_delivered() {
    let bot = Bot::paired().await;
    let (mut session, chat) = (bot.start_session().await, get_owner_chat_id());
    let answers = ["yes", "no"].map(|text| json!({ "poll_media": { "text": text } }));
    let id = bot.fake.post_message(
        OWNER,
        &chat,
        json!({ "sticker_items": [{ "id": "1", "name": "Wave", "format_type": 1 }] }),
    );
    bot.fake.post_message(OWNER, &chat, json!({ "poll": { "question": { "text": "Ship?" }, "answers": answers } }));
    let deleted = json!({ "content": "this", "type": 19, "message_reference": { "message_id": "7" }, "referenced_message": null });
    bot.fake.post_message(OWNER, &chat, deleted);
    let emoji = json!({ "id": "55", "name": "ship", "animated": false });
    for _ in 0..2 {
        let reaction =
            json!({ "user_id": Discord::get_user_id(OWNER), "channel_id": chat, "message_id": id, "emoji": emoji });
        bot.fake.dispatch("MESSAGE_REACTION_ADD", reaction);
    }
    let expected = [
        "(sticker Wave)",
        "(poll) Ship?\n- yes\n- no",
        "this\n\n[In reply to a message that is left out",
        "<:ship:55>",
        "<:ship:55>",
    ];
    receive_texts(&mut session, 5).await.iter().zip(expected).for_each(|(text, part)| assert_contains(text, part));
}

#[tokio::test]
async fn download_refreshes_expired_attachment_url() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    for forwarded in [false, true] {
        bot.fake.lock_server().issues_expired_urls = true;
        let file = Some(File { kind: FileKind::Document, name: "a.pdf".into(), bytes: b"content".into() });
        bot.fake.send_message(UserMessage { file, forwarded, ..UserMessage::direct::<Discord>(OWNER, "") });
        let arguments = json!({ "file_id": session.receive_event().await.meta["attachment_file_id"] });
        bot.fake.lock_server().issues_expired_urls = false;
        assert_eq!(fs::read(session.call_tool("download_attachment", arguments).await).unwrap(), b"content");
    }
}

#[tokio::test]
async fn pinning_previously_edited_message_is_not_an_edit() {
    let room = Discord::get_room_id(1);
    let bot = Bot::with_open_rooms(&[&room]).await;
    bot.fake.state().update(|state| state.clock_offset_seconds = -7200);
    let id = bot.send_without_mention(&room, "an old order");
    bot.fake.edit_message(&room, &id, "an old order, corrected");
    bot.fake.state().update(|state| state.clock_offset_seconds = 0);
    let mut session = bot.start_session().await;
    bot.fake.update_message(&room, &id, json!({ "pinned": true }));
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn component_media_is_delivered_as_attachments() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let gallery = [
        json!({ "media": bot.fake.add_media("image/png", "picture"), "description": "graph" }),
        json!({ "media": { "url": "https://a.example/b.png" } }),
    ];
    let file = bot.fake.add_media("text/plain", "log");
    let components = json!([{ "type": 17, "components": [
        { "type": 9, "components": [{ "type": 10, "content": "Failed" }], "accessory": { "type": 2, "label": "Open", "url": "https://a.example/" } },
        { "type": 12, "items": gallery },
        { "type": 13, "file": file, "name": "build.log", "size": 3 },
        { "type": 99 },
    ] }]);
    bot.fake.post_message(OWNER, &get_owner_chat_id(), json!({ "flags": 1 << 15, "components": components }));
    let event = session.receive_event().await;
    assert_contains(
        &event.content,
        "Failed\n(button) Open https://a.example/\n(media) graph\n(media) https://a.example/b.png\n(a component of type 99",
    );
    assert_eq!(fs::read(&event.meta["image_path"]).unwrap(), b"picture");
    let path = session.call_tool("download_attachment", json!({ "file_id": file["attachment_id"] })).await;
    assert_eq!(fs::read(path).unwrap(), b"log");
}

#[tokio::test]
async fn attachment_keeps_original_name_from_title() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let file = json!({ "id": "5", "filename": "1a2b.pdf", "title": "отчёт 報告", "size": 1 });
    bot.fake.post_message(OWNER, &get_owner_chat_id(), json!({ "attachments": [file] }));
    assert_eq!(session.receive_event().await.meta["attachment_name"], "отчёт 報告.pdf");
}

#[tokio::test]
async fn application_command_gets_ephemeral_response_and_other_commands_are_kept() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().commands.push(json!({ "type": 1, "name": "deploy", "description": "Deploy" }));
    let _session = bot.start_session().await;
    bot.wait_for_server_state("the commands", |server| {
        server.commands.len() > 1 && server.commands[0]["name"] == "deploy"
    })
    .await;
    for (index, (user_number, expected)) in
        [(UNPAIRED_USER, "not allowed"), (OWNER, "Received /help")].into_iter().enumerate()
    {
        bot.fake.send_native_command(user_number, &Discord::get_direct_chat_id(user_number), "help", "");
        bot.wait_for_server_state("the response", |server| server.ephemeral_messages.len() > index).await;
        assert_contains(&bot.fake.lock_server().ephemeral_messages[index], expected);
    }
}
