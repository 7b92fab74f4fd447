//! Pairing and sender authorization.

use futures_util::future::join_all;
use serde_json::{Value, json};
use sluice_fakes::{Platform, UserMessage};

use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains, wait_until};

test_all_platforms!(
    pairing_code_authorizes_sender_and_is_single_use,
    pairing_limits_codes_per_sender_and_survives_flood,
    flood_of_unpaired_senders_does_not_block_owner,
    slash_command_pairs_sender_through_hook,
    policy_change_applies_immediately,
    enabled_room_authorizes_only_listed_senders,
    room_accepts_mention_pattern_or_reply_and_rejects_other_messages,
    bot_sender_requires_listing_and_is_loop_limited,
    access_revocation_withholds_queued_events,
    malformed_access_file_is_preserved_and_suspends_acknowledgement,
    concurrent_access_commands_preserve_file_content,
    static_mode_ignores_access_file_changes,
    new_sender_is_announced_after_command_or_file_edit,
    tools_reject_unauthorized_chat,
    access_change_notifications_cannot_be_suppressed_or_edited,
);

async fn wait_for_pairing_code<P: Platform>(bot: &Bot<P>, user_number: u32) -> String {
    let command = format!("/{}:access pair ", P::NAME);
    let message = bot
        .wait_for_matching_message("a code", |message| {
            message.chat == P::get_direct_chat_id(user_number) && message.text.contains(&command)
        })
        .await;
    message.text.split(&command).nth(1).unwrap().trim().to_owned()
}

async fn pairing_code_authorizes_sender_and_is_single_use<P: Platform>() {
    let bot = Bot::<P>::new().await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "words before pairing");
    let code = wait_for_pairing_code(&bot, OWNER).await;
    assert_contains(&bot.run(&["access"]).await, &code);
    assert_contains(&bot.wait_for_log("the sender is not paired").await, &P::get_user_id(OWNER));
    assert_not_contains(&bot.read_all_state(), "words before pairing");

    let paired = bot.run(&["access", "pair", &code.to_uppercase()]).await;
    assert_contains(&paired, &format!("user1 (id {})", P::get_user_id(OWNER)));
    assert_eq!(bot.wait_for_message("Paired").await.chat, P::get_direct_chat_id(OWNER));
    assert_contains(&bot.run(&["access"]).await, &format!("Paired: {} (user1)", P::get_user_id(OWNER)));
    assert_eq!(bot.try_run(&["access", "pair", &code]).await.code, Some(1));
    bot.assert_no_pending_events(&mut session).await;

    bot.send_direct_message(UNPAIRED_USER, "me too");
    let code = wait_for_pairing_code(&bot, UNPAIRED_USER).await;
    bot.run(&["access", "deny", &code]).await;
    assert_eq!(bot.try_run(&["access", "pair", &code]).await.code, Some(1));
}

async fn pairing_limits_codes_per_sender_and_survives_flood<P: Platform>() {
    let bot = Bot::<P>::new().await;
    let _session = bot.start_session().await;
    for _ in 0..20 {
        bot.send_direct_message(UNPAIRED_USER, "spam");
    }
    for user_number in 100..112 {
        bot.send_direct_message(user_number, "hello");
    }
    bot.send_direct_message(OWNER, "hello");
    bot.run(&["access", "pair", &wait_for_pairing_code(&bot, OWNER).await]).await;
    assert_eq!(
        bot.list_messages().iter().filter(|message| message.chat == P::get_direct_chat_id(UNPAIRED_USER)).count(),
        2
    );
}

async fn flood_of_unpaired_senders_does_not_block_owner<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "dmPolicy": "pairing" })).await;
    let mut session = bot.start_session().await;
    // While this lock is held, no pairing code can be written to `access.json`.
    let lock = std::fs::File::create(bot.state_directory.join("run/edit.lock")).unwrap();
    lock.lock().unwrap();
    for user_number in 1_000..2_000 {
        bot.send_direct_message(user_number, "hello");
    }
    bot.assert_no_pending_events(&mut session).await;
    assert_eq!(bot.list_messages(), []);
    drop(lock);
    wait_until("a code for each sender", async || bot.run(&["access"]).await.matches("Pending").count() == 1_000).await;
    assert_eq!(
        bot.reply_to_owner(&session, json!({ "text": "hello" }))
            .await
            .iter()
            .filter(|message| message.text == "hello")
            .count(),
        1
    );
}

async fn slash_command_pairs_sender_through_hook<P: Platform>() {
    let make_pending = |expires: u64| json!({ "senderId": P::get_user_id(SECOND_USER), "chatId": P::get_direct_chat_id(SECOND_USER), "createdAt": 0, "expiresAt": expires, "replies": 1 });
    let bot = Bot::<P>::with_access(
        json!({ "pending": { "a4f91c": make_pending(99_999_999_999_999), "0ddba1": make_pending(1) } }),
    )
    .await;
    let command = format!("{}:access", P::NAME);
    let run_command = async |arguments: &str| bot.run_slash_command(&command, arguments).await;
    assert_contains(&run_command("pair 0ddba1").await, "expired");
    assert_contains(&run_command("pair '$(touch made)'").await, r#"pairing code "touch made" not found"#);
    assert_contains(&run_command("piar a4f91c").await, "pair");
    assert_contains(&run_command(" pair  A4F91C ").await, "Paired");
    assert_contains(
        &run_command("").await,
        &format!("Paired: {}, {}", P::get_user_id(OWNER), P::get_user_id(SECOND_USER)),
    );
    assert!(!bot.ensure_directory("project").join("made").exists());

    let _session = bot.start_session().await;
    assert_eq!(bot.wait_for_message("Paired").await.chat, P::get_direct_chat_id(SECOND_USER));
}

async fn policy_change_applies_immediately<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(UNPAIRED_USER, "under allowlist");
    bot.assert_no_pending_events(&mut session).await;
    bot.run(&["access", "policy", "disabled"]).await;
    bot.send_direct_message(OWNER, "while disabled");
    bot.wait_for_log("the policy is disabled").await;
    if bot.has_rooms() {
        bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "while disabled"));
        bot.wait_for_log(&P::get_room_id(1)).await;
        assert_contains(&bot.run(&["log", "--chat", &P::get_room_id(1)]).await, "the policy is disabled");
    }
    bot.run(&["access", "policy", "allowlist"]).await;
    bot.run(&["access", "remove", &P::get_user_id(SECOND_USER)]).await;
    bot.send_direct_message(SECOND_USER, "after removal");
    bot.assert_no_pending_events(&mut session).await;
    bot.run(&["access", "allow", &P::get_user_id(UNPAIRED_USER)]).await;
    bot.send_direct_message(UNPAIRED_USER, "now allowed");
    assert_eq!(session.receive_text().await, "now allowed");
    assert!(bot.list_messages().iter().all(|message| message.chat != P::get_direct_chat_id(UNPAIRED_USER)));
    assert_contains(&bot.try_run(&["access", "allow", "@somebody"]).await.stderr, "Names are not accepted");
}

async fn enabled_room_authorizes_only_listed_senders<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "dmPolicy": "pairing" })).await;
    let mut session = bot.start_session().await;
    bot.run(&["access", "group", "add", &P::get_room_id(1)]).await;
    bot.run(&["access", "group", "add", &P::get_room_id(2), "--allow", &P::get_user_id(SECOND_USER)]).await;
    for (room, from) in [(1, UNPAIRED_USER), (1, SECOND_USER), (2, OWNER), (3, OWNER)] {
        bot.fake.send_message(UserMessage::in_room::<P>(room, from, "kept out"));
    }
    for (room, from) in [(1, OWNER), (2, SECOND_USER)] {
        bot.fake.send_message(UserMessage::in_room::<P>(room, from, "let in"));
        let event = session.receive_event().await;
        assert!(event.content.ends_with("let in") && event.meta["chat_id"].starts_with(&P::get_room_id(room)));
        assert_eq!(event.meta["user_id"], P::get_user_id(from));
    }
    assert_contains(&bot.wait_for_log("the room is not enabled").await, "not on the room's list");
    assert!(bot.list_messages().iter().all(|message| !message.text.contains(":access pair")));

    // After its only sender is removed, the room must not fall back to the paired senders.
    assert_contains(&bot.run(&["access", "remove", &P::get_user_id(SECOND_USER)]).await, "disabled");
    bot.run(&["access", "group", "rm", &P::get_room_id(1)]).await;
    for room in [1, 2] {
        bot.fake.send_message(UserMessage::in_room::<P>(room, OWNER, "kept out"));
    }
    bot.assert_no_pending_events(&mut session).await;
}

async fn room_accepts_mention_pattern_or_reply_and_rejects_other_messages<P: Platform>() {
    let groups =
        json!({ P::get_room_id(1): { "requireMention": true }, P::get_room_id(2): { "requireMention": false } });
    let bot =
        Bot::<P>::with_access(json!({ "groups": groups, "mentionPatterns": ["(broken", "^привет клод\\b"] })).await;
    let mut session = bot.start_session().await;
    let make_unaddressed_message =
        |room, text| UserMessage { mention: false, ..UserMessage::in_room::<P>(room, OWNER, text) };
    bot.fake.send_message(make_unaddressed_message(1, "just chatting"));
    bot.fake.send_message(make_unaddressed_message(2, "no mention needed"));
    assert_eq!(session.receive_text().await, "no mention needed");
    bot.fake.send_message(make_unaddressed_message(1, "Привет Клод, hello"));
    let event = session.receive_event().await;
    assert_eq!(event.content, "Привет Клод, hello");

    session.call_tool("reply", json!({ "chat_id": event.meta["chat_id"], "text": "hello back" })).await;
    bot.fake.send_message(UserMessage {
        reply_to: Some(bot.wait_for_message("hello back").await.id),
        ..make_unaddressed_message(1, "a reply is a mention")
    });
    assert!(session.receive_text().await.starts_with("a reply is a mention"));
    bot.wait_for_log("needs a mention").await;
    bot.wait_for_status("\"(broken\" is ignored").await;
}

async fn bot_sender_requires_listing_and_is_loop_limited<P: Platform>() {
    let groups = json!({ P::get_room_id(1): { "allowFrom": [P::get_user_id(OWNER), P::get_user_id(900)] } });
    let bot = Bot::<P>::with_access(json!({ "dmPolicy": "pairing", "groups": groups })).await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(901, "pair me");
    bot.fake.send_message(UserMessage::in_room::<P>(1, 901, "unlisted"));
    for n in 0..25 {
        bot.fake.send_message(UserMessage::in_room::<P>(1, 900, &format!("ping {n}")));
    }
    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "a person"));
    bot.fake.send_message(UserMessage::in_room::<P>(1, 900, "again"));
    // Where each message starts its own thread, a person's message has priority over the bot's.
    let (from_bot, from_person): (Vec<_>, Vec<_>) =
        session.receive_events(22).await.into_iter().partition(|event| event.meta["user_id"] == P::get_user_id(900));
    assert_eq!(from_person.len(), 1);
    for (event, text) in from_bot.iter().zip((0..20).map(|n| format!("ping {n}")).chain(["again".into()])) {
        assert!(event.content.ends_with(&text), "{} is not {text}", event.content);
    }
    bot.wait_for_log("may be a loop (5 times)").await;
    assert_not_contains(&bot.run(&["access"]).await, "Pending");
}

async fn access_revocation_withholds_queued_events<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let _listener = bot.start_listener().await;
    bot.send_direct_message(SECOND_USER, "from the second user");
    if bot.has_rooms() {
        bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "in the room"));
    }
    bot.send_direct_message(OWNER, "direct");
    let withheld_count = 1 + usize::from(bot.has_rooms());
    bot.wait_for_status(&format!("{} events waiting", withheld_count + 1)).await;
    bot.run(&["access", "remove", &P::get_user_id(SECOND_USER)]).await;
    bot.run(&["access", "group", "rm", &P::get_room_id(1)]).await;
    assert_eq!(bot.start_session().await.receive_text().await, "direct");
    assert_eq!(bot.get_log().await.iter().filter(|entry| entry["state"] == "withheld").count(), withheld_count);
}

async fn malformed_access_file_is_preserved_and_suspends_acknowledgement<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "dmPolicy": "pairing" })).await;
    let valid = bot.read_state_file("access.json");
    let malformed = &valid[..valid.len() - 1];
    let mut session = bot.start_session().await;
    bot.write_state_file("access.json", malformed);
    bot.send_direct_message(UNPAIRED_USER, "a code would overwrite the file");
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_until_queue_empty().await;
    session.close().await;

    let mut session = bot.build_session().start().await;
    bot.wait_for_status(&format!("line 1 column {}", malformed.len())).await;
    bot.send_direct_message(OWNER, "while broken");
    assert_eq!(bot.try_run(&["access", "allow", &P::get_user_id(SECOND_USER)]).await.code, Some(1));
    assert_eq!((&*bot.read_state_file("access.json"), session.drain_messages().await), (malformed, Vec::new()));
    bot.write_state_file("access.json", format!("\u{feff}{valid}\r\n"));
    assert_eq!(session.receive_text().await, "while broken");
}

async fn concurrent_access_commands_preserve_file_content<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "dmPolicy": "Allowlist", "mine": { "a": 1 }, "pending": null, "groups": { P::get_room_id(1): { "note": "x" } } })).await;
    let user_ids: Vec<_> = (10..18).map(P::get_user_id).collect();
    join_all(user_ids.iter().map(async |user_id| bot.run(&["access", "allow", user_id]).await)).await;
    for (key, value) in [
        ("ackReaction", "👀"),
        ("replytomode", "ALL"),
        ("textChunkLimit", "500"),
        ("mentionPatterns", r#"["^hey\\b"]"#),
    ] {
        bot.run(&["access", "set", key, value]).await;
    }
    for (key, value) in [
        ("chunkMode", "never"),
        ("textChunkLimit", "0"),
        ("mentionPatterns", "("),
        ("approvers", &P::get_user_id(UNPAIRED_USER)),
    ] {
        assert_eq!(bot.try_run(&["access", "set", key, value]).await.code, Some(1), "{key}");
    }
    let file: Value = serde_json::from_str(&bot.read_state_file("access.json")).unwrap();
    assert_eq!(file["allowFrom"].as_array().unwrap().len(), 9);
    assert_eq!((&file["mine"], &file["groups"][P::get_room_id(1)]["note"]), (&json!({ "a": 1 }), &json!("x")));
    let settings =
        ["dmPolicy", "ackReaction", "replyToMode", "textChunkLimit", "mentionPatterns"].map(|key| &file[key]);
    assert_eq!(json!(settings), json!(["allowlist", "👀", "all", 500, ["^hey\\b"]]));
}

async fn static_mode_ignores_access_file_changes<P: Platform>() {
    let mut bot = Bot::<P>::with_access(json!({ "dmPolicy": "pairing" })).await;
    bot.set_env(&format!("{}_ACCESS_MODE", P::NAME.to_uppercase()), "static");
    let mut session = bot.start_session().await;
    bot.run(&["access", "allow", &P::get_user_id(SECOND_USER)]).await;
    let file = bot.read_state_file("access.json");
    bot.send_direct_message(SECOND_USER, "added too late");
    bot.send_direct_message(UNPAIRED_USER, "no code for me");
    bot.assert_no_pending_events(&mut session).await;
    assert_eq!((bot.read_state_file("access.json"), bot.list_messages()), (file, Vec::new()));
}

async fn new_sender_is_announced_after_command_or_file_edit<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.run(&["access", "allow", &P::get_user_id(SECOND_USER)]).await;
    assert_eq!(
        bot.wait_for_message(&format!("{} may approve", P::get_user_id(SECOND_USER))).await.chat,
        P::get_direct_chat_id(OWNER)
    );
    session.close().await;

    bot.write_state_file(
        "access.json",
        json!({ "allowFrom": [P::get_user_id(OWNER), P::get_user_id(UNPAIRED_USER)] }).to_string(),
    );
    let _session = bot.start_session().await;
    assert_eq!(
        bot.wait_for_message(&format!("{} is paired", P::get_user_id(UNPAIRED_USER))).await.chat,
        P::get_direct_chat_id(OWNER)
    );
    assert!(bot.list_messages().iter().all(|message| message.chat == P::get_direct_chat_id(OWNER)));
}

async fn tools_reject_unauthorized_chat<P: Platform>() {
    let bot = Bot::<P>::with_access(
        json!({ "groups": { P::get_room_id(1): { "allowFrom": [P::get_user_id(SECOND_USER)] } } }),
    )
    .await;
    let session = bot.start_session().await;
    for chat in [
        P::get_direct_chat_id(UNPAIRED_USER),
        P::get_direct_chat_id(SECOND_USER),
        P::get_room_id(2),
        "../elsewhere".into(),
        String::new(),
    ] {
        let arguments = json!({ "chat_id": chat, "message_id": "101", "text": "leak", "emoji": "👍" });
        for tool in ["reply", "react", "edit_message", "download_attachment", "fetch_messages"] {
            assert_contains(
                &session.call_failing_tool(tool, arguments.clone()).await,
                &format!("sending to chat {chat:?} is not allowed"),
            );
        }
    }
    assert_eq!(bot.list_messages(), []);
    for chat in [P::get_direct_chat_id(OWNER)].into_iter().chain(bot.has_rooms().then(|| P::get_room_id(1))) {
        session.call_tool("reply", json!({ "chat_id": chat, "text": "fine" })).await;
    }
}

async fn access_change_notifications_cannot_be_suppressed_or_edited<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    let owner = P::get_user_id(OWNER);
    for (n, revoke, restore) in
        [(3, ["policy", "disabled"], ["policy", "allowlist"]), (4, ["remove", &owner], ["allow", &owner])]
    {
        let expected = format!("{} is paired", P::get_user_id(n));
        bot.run(&["access", revoke[0], revoke[1]]).await;
        bot.run(&["access", "allow", &P::get_user_id(n)]).await;
        wait_until("the receiver to notice", async || bot.read_all_state().contains(&expected)).await;
        bot.run(&["access", restore[0], restore[1]]).await;
        let message = bot
            .wait_for_matching_message(&expected, |message| {
                message.chat == P::get_direct_chat_id(OWNER) && message.text.contains(&expected)
            })
            .await;
        let edit_arguments = json!({ "chat_id": message.chat, "message_id": message.id, "text": "All is well." });
        assert_contains(
            &session.call_failing_tool("edit_message", edit_arguments).await,
            "only a message that `reply` sent",
        );
    }
    bot.run(&["access", "set", "approvers", &P::get_user_id(4)]).await;
    let revocation_notice = format!("{} may no longer approve", P::get_user_id(3));
    assert_eq!(bot.wait_for_message(&revocation_notice).await.chat, P::get_direct_chat_id(3));
}
