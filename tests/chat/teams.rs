//! Commands, threads and the audit log in chats with several people.

use serde_json::{Value, json};
use sluice_fakes::{Platform, UserMessage};

use super::approvals::find_audit_record;
use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains, wait_until};

test_all_platforms!(
    only_approver_rebinds_room_and_log_records_it,
    only_approver_resumes_session_in_room,
    log_records_access_changes_from_command_and_editor,
    access_list_shows_names_as_text_and_json,
    unknown_command_is_marked_only_for_paired_senders_own_text,
    command_is_executed_after_failed_attempt,
);

#[cfg(feature = "discord")]
test_platform!(
    discord_threads,
    sluice_fakes::discord::Discord,
    thread_message_for_another_person_is_rejected,
    thread_mention_quotes_first_message_of_authorized_author
);
#[cfg(feature = "slack")]
test_platform!(
    slack_threads,
    sluice_fakes::slack::Slack,
    thread_message_for_another_person_is_rejected,
    thread_mention_quotes_first_message_of_authorized_author
);

async fn only_approver_rebinds_room_and_log_records_it<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    bot.run(&["access", "set", "approvers", &P::get_user_id(OWNER)]).await;
    let (mut api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    let send_in_room = |from, text| bot.fake.send_message(UserMessage::in_room::<P>(1, from, text));
    send_in_room(SECOND_USER, "!use web");
    bot.wait_for_message("Only an approver can rebind a room").await;
    send_in_room(SECOND_USER, "unbound");
    assert!(api.receive_text().await.ends_with("unbound"));

    send_in_room(OWNER, "!use web");
    send_in_room(SECOND_USER, "!unbind");
    send_in_room(SECOND_USER, "bound");
    assert!(web.receive_text().await.ends_with("bound"));
    for (text, state, sender) in
        [("user2 sent !use web", "command", SECOND_USER), ("user1 bound the chat to web", "binding", OWNER)]
    {
        let record = find_audit_record(&bot, text).await;
        assert_eq!((&record["state"], &record["sender"]), (&json!(state), &json!(P::get_user_id(sender))));
    }
    bot.send_direct_message(SECOND_USER, "!mode acceptEdits");
    bot.wait_for_message("Only an approver can manage permissions").await;
}

async fn only_approver_resumes_session_in_room<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    bot.run(&["access", "set", "approvers", &P::get_user_id(OWNER)]).await;
    let _session = bot.start_session().await;
    bot.fake.send_message(UserMessage::in_room::<P>(1, SECOND_USER, "!resume abc"));
    bot.wait_for_message("Only an approver can rebind a room").await;
}

async fn log_records_access_changes_from_command_and_editor<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let second_id = P::get_user_id(SECOND_USER);
    bot.run(&["access", "allow", &second_id]).await;
    let _session = bot.start_session().await;
    bot.write_state_file("access.json", json!({ "dmPolicy": "allowlist", "allowFrom": [second_id] }).to_string());
    find_audit_record(&bot, "Removed sender").await;
    let log = bot.get_audit_log().await;
    let mut changes: Vec<_> = log.iter().map(|record| record["text"].as_str().unwrap()).collect();
    changes.sort_unstable();
    let owner_id = P::get_user_id(OWNER);
    let expected = [
        format!("Added approver {second_id}"),
        format!("Added sender {second_id}"),
        format!("Removed approver {owner_id}"),
        format!("Removed sender {owner_id}"),
    ];
    assert_eq!(changes, expected);
}

async fn access_list_shows_names_as_text_and_json<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let [owner_id, second_id] = [OWNER, SECOND_USER].map(P::get_user_id);
    bot.assert_no_pending_events(&mut bot.start_session().await).await;
    bot.run(&["access", "set", "approvers", &owner_id]).await;
    bot.run(&["access", "set", "progress", "OFF"]).await;
    let text = bot.run(&["access", "list"]).await;
    assert_contains(&text, &format!("Paired: {owner_id} (user1), {second_id}\nApprovers: {owner_id} (user1)"));
    assert_eq!(bot.run(&["access"]).await, text);
    let expected = json!({
        "policy": "allowlist",
        "senders": [
            { "id": owner_id, "name": "user1", "is_approver": true },
            { "id": second_id, "name": null, "is_approver": false },
        ],
        "rooms": [{ "id": P::get_room_id(1), "requires_mention": true, "senders": [] }],
        "pending": [],
        "settings": { "progress": "off" },
        "problems": [],
    });
    assert_eq!(serde_json::from_str::<Value>(&bot.run(&["access", "list", "--json"]).await).unwrap(), expected);
}

async fn unknown_command_is_marked_only_for_paired_senders_own_text<P: Platform>() {
    let groups = json!({ P::get_room_id(1): { "allowFrom": ([OWNER, SECOND_USER].map(P::get_user_id)) } });
    let bot = Bot::<P>::with_access(json!({ "groups": groups })).await;
    let mut session = bot.start_session().await;
    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "!review 12"));
    let event = session.receive_event().await;
    assert_eq!((&*event.content, event.get("command")), ("!review 12", Some("review")));
    for message in [
        UserMessage::in_room::<P>(1, SECOND_USER, "!review 12"),
        UserMessage { forwarded: true, ..UserMessage::direct::<P>(OWNER, "!review 12") },
        UserMessage::direct::<P>(OWNER, "!clear the cache"),
    ] {
        bot.fake.send_message(message);
        assert_eq!(session.receive_event().await.get("command"), None);
    }
}

async fn command_is_executed_after_failed_attempt<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    bot.wait_until_queue_empty().await;
    let database = rusqlite::Connection::open(bot.state_directory.join("store/sluice.db")).unwrap();
    let trigger = "CREATE TRIGGER fault BEFORE UPDATE OF binding ON chats BEGIN SELECT RAISE(ABORT, 'injected'); END";
    database.execute_batch(trigger).unwrap();
    bot.send_owner_command("use project");
    wait_until("the command to fail", async || session.read_stderr().contains("injected")).await;
    session.kill().await;
    database.execute_batch("DROP TRIGGER fault").unwrap();
    drop(database);
    let _listener = bot.start_listener().await;
    bot.wait_for_message("No session has that name").await;
}

async fn thread_message_for_another_person_is_rejected<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    let thread = Some(bot.fake.open_thread(&P::get_room_id(1)));
    let send_in_thread = |text, mention, mentioned_user| {
        let message = UserMessage::in_room::<P>(1, OWNER, text);
        bot.fake.send_message(UserMessage { thread: thread.clone(), mention, mentioned_user, ..message })
    };
    send_in_thread("start", true, None);
    let chat_id = session.receive_event().await.meta.remove("chat_id");
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": "started" })).await;
    send_in_thread("for a colleague", false, Some(SECOND_USER));
    send_in_thread("for both", true, Some(SECOND_USER));
    send_in_thread("follow-up", false, None);
    assert_contains(&session.receive_text().await, "for both");
    assert_eq!(session.receive_text().await, "follow-up");
}

async fn thread_mention_quotes_first_message_of_authorized_author<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    for (author, expected) in [
        (SECOND_USER, "[The thread starts with a message from user2:]\n> report by 2"),
        (UNPAIRED_USER, "[The thread starts with a message that is left out, since its author is not allowed]"),
    ] {
        let root =
            UserMessage { mention: false, ..UserMessage::in_room::<P>(1, author, &format!("report by {author}")) };
        let thread = Some(bot.fake.open_thread_under(&P::get_room_id(1), &bot.fake.send_message(root)));
        bot.fake.send_message(UserMessage { thread, ..UserMessage::in_room::<P>(1, OWNER, "fix this") });
        assert_contains(&session.receive_text().await, &format!("fix this\n\n{expected}"));
    }
    assert_not_contains(&bot.read_all_state(), &format!("report by {UNPAIRED_USER}"));
}
