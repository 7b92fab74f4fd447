//! Conversion of blocks and attachments to text.

use serde_json::{Value, json};
use sluice_fakes::slack::Slack;
use sluice_fakes::{Platform, UserMessage};

use super::Bot;
use crate::chat::{OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains};

fn make_rich_text(elements: Value) -> Value {
    json!({ "type": "rich_text", "elements": [{ "type": "rich_text_section", "elements": elements }] })
}

#[tokio::test]
async fn pasted_table_is_delivered_and_preview_blocks_are_omitted() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let header = make_rich_text(json!([{ "type": "text", "text": "name", "style": { "bold": true } }]));
    let make_table = |count: u32| {
        let rows =
            json!([[header, null], [{ "type": "raw_text", "text": "a<b" }, { "type": "raw_number", "value": count }]]);
        json!({ "fallback": "[no preview available]", "blocks": [{ "type": "table", "rows": rows }] })
    };
    let preview = json!({ "is_app_unfurl": true, "blocks": [make_rich_text(json!([{ "type": "text", "text": "a page's text" }]))] });
    let blocks = [make_rich_text(json!([{ "type": "text", "text": "sum this" }]))];
    let id = bot.send_fields(json!({ "text": "sum this", "blocks": blocks, "attachments": [make_table(2), preview] }));
    assert_eq!(session.receive_text().await, "sum this\n| **name** |  |\n| --- | --- |\n| a<b | 2 |");
    bot.fake.update_message(&Slack::get_direct_chat_id(OWNER), &id, json!({ "attachments": [make_table(3)] }));
    assert_contains(&session.receive_text().await, "| a<b | 3 |");
}

#[tokio::test]
async fn each_block_type_of_listed_bot_is_converted_to_text() {
    let room = Slack::get_room_id(1);
    let bot = Bot::with_access(
        json!({ "groups": { &room: { "requireMention": false, "allowFrom": [Slack::get_user_id(900)] } } }),
    )
    .await;
    let mut session = bot.start_session().await;
    let make_text = |text: &str| json!({ "type": "plain_text", "text": text });
    let make_markup = |text: &str| json!({ "type": "mrkdwn", "text": text });
    let item = json!({ "type": "rich_text_section", "elements": [
        { "type": "user", "user_id": Slack::get_user_id(SECOND_USER) }, { "type": "emoji", "name": "fire" },
        { "type": "link", "url": "https://a.example/", "text": "log" },
    ] });
    let button =
        json!({ "type": "button", "text": make_text("Open"), "url": "https://a.example/1", "value": "internal" });
    for (block, expected) in [
        (json!({ "type": "header", "text": make_text("Disk <90%") }), "Disk <90%"),
        (
            json!({ "type": "section", "text": make_markup("<https://a.example/|db1>"), "fields": [make_markup("*Env:* prod")], "accessory": button }),
            "db1 (https://a.example/)\n*Env:* prod\n[Button: Open https://a.example/1]",
        ),
        (
            json!({ "type": "context", "elements": [{ "type": "image", "alt_text": "graph", "image_url": "https://a.example/g" }] }),
            "[Image: graph https://a.example/g]",
        ),
        (
            json!({ "type": "rich_text", "elements": [{ "type": "rich_text_list", "style": "ordered", "elements": [item] }] }),
            "1. @user2🔥log (https://a.example/)",
        ),
        (
            json!({ "type": "container", "title": make_text("a"), "child_blocks": [{ "type": "markdown", "text": "**b**" }] }),
            "a\n**b**",
        ),
        (
            json!({ "type": "plan", "title": "a", "tasks": [{ "type": "task_card", "title": "b", "status": "error" }] }),
            "a\nb\nerror",
        ),
        (json!({ "type": "hologram", "shape": 1 }), "[Content of a kind that Sluice can't read: hologram]"),
    ] {
        let attachment = json!({ "fallback": "[no preview available]", "blocks": [block] });
        for mut fields in [
            json!({ "text": "", "attachments": [attachment] }),
            json!({ "text": "This content can't be displayed.", "blocks": [block] }),
        ] {
            (fields["user"], fields["bot_id"]) = (Slack::get_user_id(900).into(), "B0ALERTS01".into());
            bot.fake.post_message(&room, fields);
            assert_eq!(session.receive_text().await, expected);
        }
    }
}

#[tokio::test]
async fn legacy_attachment_includes_title_fields_and_footer() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    let attachment = json!({
        "fallback": "summary", "pretext": "Alert", "title": "db1", "title_link": "https://a.example/", "text": "disk full",
        "fields": [{ "title": "Env", "value": "prod" }], "footer": "monitor",
    });
    bot.send_fields(json!({ "bot_id": "B0ALERTS01", "attachments": [attachment] }));
    assert_eq!(session.receive_text().await, "Alert\ndb1 (https://a.example/)\ndisk full\nEnv: prod\nmonitor");
}

#[tokio::test]
async fn linked_channel_is_named_if_app_has_scope() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    bot.fake.lock_server().scopes.remove("groups:read");
    bot.send_fields(
        json!({ "text": format!("<#{}|> <#{}> <#G0000000009>", Slack::get_room_id(7), Slack::get_room_id(8)) }),
    );
    assert_eq!(session.receive_text().await, "#room7 #room8 #G0000000009");
    assert_not_contains(&bot.run(&["status"]).await, "groups:read");
}

#[tokio::test]
async fn mention_in_thread_includes_first_message_of_allowed_author() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    for (from, text, expected) in
        [(SECOND_USER, "the deploy fails", "> the deploy fails"), (UNPAIRED_USER, "unauthorized text", "left out")]
    {
        let thread =
            Some(bot.fake.send_message(UserMessage { mention: false, ..UserMessage::in_room::<Slack>(1, from, text) }));
        bot.fake.send_message(UserMessage { thread, ..UserMessage::in_room::<Slack>(1, OWNER, "why?") });
        assert_contains(&session.receive_text().await, expected);
    }
    assert_not_contains(&bot.read_all_state(), "unauthorized text");
}
