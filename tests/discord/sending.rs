//! Outbound requests: mentions, nonces, rate limits, files, emoji and buttons.

use std::fs;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use sluice_fakes::discord::{BOT_ROLE, Discord};
use sluice_fakes::{InjectedFailure, Platform, RequestKind};

use super::{Bot, get_owner_chat_id};
use crate::chat::{OWNER, UNPAIRED_USER};
use crate::support::{assert_contains, wait_until};

/// The fake also checks `allowed_mentions` in every other test.
#[tokio::test]
async fn messages_disable_mentions_and_link_previews() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let text = format!("@everyone @here <@{}> <@&{BOT_ROLE}> https://a.example/a_b_c", Discord::get_user_id(OWNER));
    fs::write(bot.ensure_directory("project").join("a.txt"), "a").unwrap();
    let messages = bot
        .reply_to_owner(
            &session,
            json!({ "text": text, "files": ["a.txt"], "reply_to": bot.send_direct_message(OWNER, "hi") }),
        )
        .await;
    session
        .call_tool(
            "edit_message",
            json!({ "chat_id": get_owner_chat_id(), "message_id": messages[0].id, "text": text }),
        )
        .await;
    assert_eq!(bot.list_messages()[0].text, text);
    let bodies = ["POST", "PATCH"]
        .map(|method| bot.list_requests(&format!("{method} channels/{}/messages", get_owner_chat_id())));
    let no_mentions = json!({ "parse": [], "users": [], "roles": [], "replied_user": false });
    let settings: Vec<_> = bodies.iter().flatten().map(|body| (&body["allowed_mentions"], &body["flags"])).collect();
    assert_eq!(settings, [(&no_mentions, &json!(4)); 3]);
}

#[tokio::test]
async fn literal_text_round_trips_through_escaping() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let pieces = [
        "*",
        "**",
        "_",
        "__",
        "~~",
        "||",
        "`",
        "```",
        "\\",
        "\n",
        " ",
        "# ",
        "-# ",
        "> ",
        "- ",
        "1. ",
        "[a]",
        "(",
        ")",
        "<@1>",
        "<",
        ">",
        "https://a.example/",
        "a",
        "é🙂",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..8 {
        let text = format!("a{}a", (0..300).map(|_| *random.choice(&pieces).unwrap()).collect::<String>());
        let messages = bot.reply_to_owner(&session, json!({ "text": text, "format": "text" })).await;
        assert_eq!((&messages[0].text, &messages[0].styles), (&text, &Vec::new()));
    }
}

#[tokio::test]
async fn nonce_deduplicates_retry_after_lost_response() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    fs::write(bot.ensure_directory("project").join("a.txt"), "a").unwrap();
    let failures = [
        InjectedFailure::LostResponse,
        InjectedFailure::ServerError,
        InjectedFailure::None,
        InjectedFailure::LostResponse,
    ];
    bot.fake.state().inject_failures(RequestKind::Send, &failures);
    bot.reply_to_owner(&session, json!({ "text": "once", "files": ["a.txt"], "reply_to": "7" })).await;
    let path = format!("POST channels/{}/messages", get_owner_chat_id());
    wait_until("five requests", async || bot.list_requests(&path).len() == 5).await;
    let messages = bot.list_messages();
    assert!(messages.len() == 2 && messages[1].file == Some(("a.txt".into(), "a".into())));
}

#[tokio::test]
async fn rate_limit_headers_prevent_rate_limit_errors() {
    let rooms: Vec<_> = (1..=30).map(Discord::get_room_id).collect();
    let bot = Bot::with_open_rooms(&rooms.iter().map(String::as_str).collect::<Vec<_>>()).await;
    bot.fake.lock_server().bucket = Some((2, Duration::from_millis(300)));
    let session = bot.build_session().env("SLUICE_CHANNEL", "off").initialize().await;
    let id = bot.send_direct_message(OWNER, "react to this");
    let reactions = (0..8).map(|_| {
        session.call_tool("react", json!({ "chat_id": get_owner_chat_id(), "message_id": id, "emoji": "👍" }))
    });
    join_all(reactions).await;
    join_all(rooms.iter().map(|room| session.call_tool("reply", json!({ "chat_id": room, "text": "a" })))).await;
    assert_eq!((bot.list_messages().len(), bot.fake.lock_server().rate_limited_count), (30, 0));
}

#[tokio::test]
async fn upload_enforces_default_and_per_chat_size_limits() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let make_arguments = |size| {
        fs::write(bot.ensure_directory("project").join("a.bin"), vec![0; size]).unwrap();
        json!({ "chat_id": get_owner_chat_id(), "text": "", "files": ["a.bin"] })
    };
    session.call_tool("reply", make_arguments(20 << 20)).await;
    assert_contains(&session.call_failing_tool("reply", make_arguments((20 << 20) + 1)).await, "20.0 MiB");
    bot.fake.lock_server().upload_limit = Some(1);
    assert_contains(
        &session.call_failing_tool("reply", make_arguments(2)).await,
        "exceeds Discord's upload limit for this chat",
    );
    assert_eq!(bot.list_requests(&format!("POST channels/{}/messages", get_owner_chat_id())).len(), 2);
}

#[tokio::test]
async fn react_accepts_custom_emoji_and_rejects_path_segments() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let id = bot.send_direct_message(OWNER, "done");
    let make_arguments = |emoji: &str| json!({ "chat_id": get_owner_chat_id(), "message_id": id, "emoji": emoji });
    for emoji in ["<:ship:55>", "<a:ship:55>", "ship:55", "#️⃣"] {
        session.call_tool("react", make_arguments(emoji)).await;
    }
    for emoji in [":ship:", "..", "", "../../../typing?"] {
        assert_contains(&session.call_failing_tool("react", make_arguments(emoji)).await, "<:name:id>");
    }
    let added_emoji = bot
        .fake
        .state()
        .read(|state| state.reactions.iter().map(|reaction| reaction.emoji.clone()).collect::<Vec<_>>());
    assert_eq!(added_emoji, ["ship:55", "ship:55", "ship:55", "#️⃣"]);
}

#[tokio::test]
async fn long_buttons_fit_and_click_response_is_ephemeral() {
    let bot = Bot::paired().await;
    let names: Vec<_> = (0..7).map(|n| format!("{n}{}", "x".repeat(30))).collect();
    let mut sessions = Vec::new();
    for name in &names {
        sessions.push(bot.start_session_in(name).await);
    }
    bot.send_owner_command("sessions");
    let choice = bot.wait_for_message("Choose one").await;
    assert!(choice.buttons.iter().map(|(label, _)| label).eq(&names));
    for (index, (user_number, expected)) in
        [(UNPAIRED_USER, "not allowed to use this button"), (OWNER, "now bound to 6")].into_iter().enumerate()
    {
        bot.fake.click_button(user_number, &choice, &names[6]);
        bot.wait_for_server_state("the answer", |server| server.ephemeral_messages.len() > index).await;
        assert_contains(&bot.fake.lock_server().ephemeral_messages[index], expected);
    }
    bot.assert_no_pending_events(&mut sessions[6]).await;
}
