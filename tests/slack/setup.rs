//! The app manifest, and errors for a misconfigured app or token.

use serde_json::{Value, json};
use sluice_fakes::slack::{Slack, get_app_token, get_bot_token};
use sluice_fakes::{File, FileKind, Platform, SECRET_MARKER, UserMessage};

use super::Bot;
use crate::chat::OWNER;
use crate::support::{assert_contains, assert_not_contains};

async fn generate_manifest(bot: &Bot, flags: &[&str]) -> Value {
    serde_json::from_str(&bot.run(&[&["manifest"], flags].concat()).await).unwrap()
}

#[tokio::test]
async fn manifest_enables_socket_mode_and_direct_messages() {
    let bot = Bot::new().await;
    let app = generate_manifest(&bot, &["--name", "Ann's \"Claude\""]).await;
    assert_eq!(app["display_information"]["name"], "Ann's \"Claude\"");
    assert_eq!(app["features"]["bot_user"]["display_name"], "ann-s-claude");
    assert_eq!(
        app["features"]["app_home"],
        json!({ "messages_tab_enabled": true, "messages_tab_read_only_enabled": false })
    );
    assert_eq!(app["features"]["slash_commands"][0]["command"], "/ann-s-claude");
    let events = ["message.im", "message.channels", "message.groups", "message.mpim", "reaction_added"];
    let settings = json!({ "event_subscriptions": { "bot_events": events }, "interactivity": { "is_enabled": true }, "socket_mode_enabled": true });
    assert_eq!(app["settings"], settings);
    assert_eq!(bot.try_run(&["manifest", "--name", &"x".repeat(36)]).await.code, Some(2));
}

#[tokio::test]
async fn manifest_scopes_cover_all_operations() {
    let rooms = [Slack::get_room_id(1), "G0PRIVATE1".into(), "GM0GROUP01".into()];
    let bot = Bot::with_access(json!({ "groups": { &rooms[0]: {}, &rooms[1]: {}, &rooms[2]: {} } })).await;
    let scopes =
        serde_json::from_value(generate_manifest(&bot, &[]).await["oauth_config"]["scopes"]["bot"].take()).unwrap();
    bot.fake.lock_server().scopes = scopes;
    let mut session = bot.start_session().await;
    // A second process, which must look up the user of the direct chat.
    bot.reply_to_owner(&bot.start_session().await, json!({ "text": "hello" })).await;
    for chat in rooms.into_iter().chain([Slack::get_direct_chat_id(OWNER)]) {
        let file = Some(File { kind: FileKind::Photo, name: "a.jpg".into(), bytes: b"picture".into() });
        let id = bot.fake.send_message(UserMessage {
            chat: chat.clone(),
            file,
            ..UserMessage::in_room::<Slack>(0, OWNER, "look")
        });
        let event = session.receive_event().await;
        assert_eq!((event.get("user"), event.get("message_id")), (Some("user1"), Some(&*id)));
        let chat_id = &event.meta["chat_id"];
        session
            .call_tool("reply", json!({ "chat_id": chat_id, "text": "seen", "files": [event.meta["image_path"]] }))
            .await;
        session.call_tool("react", json!({ "chat_id": chat_id, "message_id": id, "emoji": "👍" })).await;
        assert_contains(&session.call_tool("fetch_messages", json!({ "chat_id": chat_id })).await, "seen");
        bot.fake.add_reaction(OWNER, &chat, &bot.list_messages().pop().unwrap().id, "🔥");
        assert_contains(&session.receive_text().await, "🔥");
    }
    assert_not_contains(&bot.run(&["status"]).await, "Problem");
}

#[tokio::test]
async fn wrong_token_type_is_reported_before_any_request() {
    for (bot_token, app_token, expected) in [
        (get_app_token(), get_bot_token(), "SLACK_BOT_TOKEN and SLACK_APP_TOKEN are swapped"),
        (get_bot_token().replace("xoxb", "xoxp"), get_app_token(), "SLACK_BOT_TOKEN is not a bot token"),
        (get_bot_token(), get_bot_token(), "SLACK_APP_TOKEN is not an app-level token"),
    ] {
        let mut bot = Bot::paired().await;
        bot.set_env("SLACK_BOT_TOKEN", bot_token);
        bot.set_env("SLACK_APP_TOKEN", app_token);
        let session = bot.build_session().start().await;
        assert_not_contains(&bot.wait_for_status(expected).await, SECRET_MARKER);
        assert_contains(
            &session
                .call_failing_tool("reply", json!({ "chat_id": Slack::get_direct_chat_id(OWNER), "text": "a" }))
                .await,
            expected,
        );
        assert_eq!(bot.fake.lock_server().requests, []);
    }
}

#[tokio::test]
async fn rejected_app_token_is_reported_and_replacement_is_loaded() {
    let mut bot = Bot::paired().await;
    bot.env.remove("SLACK_APP_TOKEN");
    bot.write_state_file(".env", format!("SLACK_APP_TOKEN={}x", get_app_token()));
    let mut session = bot.build_session().start().await;
    bot.wait_for_status("Slack rejected SLACK_APP_TOKEN (invalid_auth). Generate a new one").await;
    bot.write_state_file(".env", format!("SLACK_APP_TOKEN={}", get_app_token()));
    bot.wait_until_receiving().await;
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn missing_scope_is_reported_until_granted() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().scopes.retain(|scope| scope != "groups:history" && scope != "chat:write");
    let mut session = bot.start_session().await;
    bot.wait_for_status("lacks the scopes chat:write (for replies), groups:history (for private channels). Add them")
        .await;
    let error =
        session.call_failing_tool("reply", json!({ "chat_id": Slack::get_direct_chat_id(OWNER), "text": "a" })).await;
    assert_contains(&error, "lacks the scope chat:write. Add it under the app's OAuth & Permissions, and reinstall");

    bot.fake.lock_server().scopes.extend(["groups:history".into(), "chat:write".into()]);
    bot.reply_to_owner(&session, json!({ "text": "a" })).await;
    bot.assert_no_pending_events(&mut session).await;
    session.wait_for_stderr("Resolved: The app lacks").await;
}

#[tokio::test]
async fn unjoined_room_error_suggests_invite() {
    let bot = Bot::with_room().await;
    bot.fake.lock_server().unjoined_rooms.insert(Slack::get_room_id(1));
    let mut session = bot.start_session().await;
    assert_contains(&bot.wait_for_status("Type /invite there").await, &Slack::get_room_id(1));
    assert_contains(
        &session.call_failing_tool("reply", json!({ "chat_id": Slack::get_room_id(1), "text": "a" })).await,
        "Type /invite there",
    );
    bot.assert_no_pending_events(&mut session).await;
}

#[tokio::test]
async fn doctor_reports_app_errors_without_connecting() {
    let bot = Bot::after_setup().await;
    assert_contains(&bot.run_doctor(0).await, "No problems found in the bot's settings on Slack");
    bot.fake.lock_server().scopes.remove("im:history");
    assert_contains(&bot.run_doctor(1).await, "The app lacks the scope im:history (for direct messages)");
    bot.fake.lock_server().bot_app_id = "A0ANOTHER1".into();
    assert_contains(
        &bot.run_doctor(2).await,
        "SLACK_BOT_TOKEN belongs to the app A0ANOTHER1 and SLACK_APP_TOKEN to A0SLUICE01",
    );
    bot.fake.lock_server().app_token_lacks_scope = true;
    assert_contains(&bot.run_doctor(1).await, "SLACK_APP_TOKEN lacks the scope connections:write");
    assert_eq!(bot.fake.state().read(|state| state.receive_count), 0);
}
