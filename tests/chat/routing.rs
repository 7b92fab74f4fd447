//! Routing between several sessions of one bot, and the chat commands that control it.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use sluice_fakes::{InjectedFailure, Platform, RequestKind, UserMessage};

use super::hooks::Turn;
use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains};

test_all_platforms!(
    reply_is_routed_to_sending_session_and_reassigns_chat,
    message_without_project_session_waits_and_offers_sessions,
    first_session_receives_backlog_with_meant_for,
    binding_persists_across_restarts_and_retains_events,
    room_binding_applies_to_threads,
    session_list_is_shown_only_to_paired_users_in_direct_chat,
    old_message_expires_and_sender_is_notified,
    edit_and_reaction_follow_original_message_without_reassigning_chat,
    reply_to_partially_sent_message_is_routed_to_its_session,
    reply_to_turn_notice_is_routed_to_its_session,
    unrouted_message_is_reported_although_next_is_delivered,
    stop_in_new_thread_follows_room_binding,
    suspended_session_is_skipped_and_its_sender_is_notified,
    sender_is_notified_that_session_would_discard_message,
);

async fn reply_is_routed_to_sending_session_and_reassigns_chat<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (mut api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.assert_no_pending_events(&mut api).await;
    let question = bot.reply_to_owner(&web, json!({ "text": "Delete it?" })).await.remove(0);
    assert_eq!(question.text, "[web]\nDelete it?");
    bot.fake
        .send_message(UserMessage { reply_to: Some(question.id), ..UserMessage::direct::<P>(OWNER, "Yes, delete it") });
    let event = web.receive_event().await;
    assert!(event.content.starts_with("Yes, delete it"));

    let thread = event.meta["chat_id"].split_once(':').map(|(_, thread)| thread.to_owned());
    bot.start_session_in("docs").await.close().await;
    bot.fake.send_message(UserMessage { thread, ..UserMessage::direct::<P>(OWNER, "and then") });
    bot.send_direct_message(SECOND_USER, "a new chat");
    // The first event of a thread quotes the thread's first message after its own text.
    assert_eq!(web.receive_text().await.lines().next(), Some("and then"));
    assert_eq!(api.receive_text().await, "a new chat");
}

async fn message_without_project_session_waits_and_offers_sessions<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (mut first, mut web, mut second) =
        (bot.start_session_in("api").await, bot.start_session_in("web").await, bot.start_session_in("api").await);
    bot.assert_no_pending_events(&mut first).await;
    bot.wait_until_queue_empty().await;
    first.close().await;
    bot.assert_no_pending_events(&mut second).await;
    bot.wait_until_queue_empty().await;
    second.close().await;

    bot.send_direct_message(OWNER, "Yes, delete it");
    bot.send_direct_message(OWNER, "really");
    let session_choice = bot.wait_for_message("your message waits").await;
    bot.send_direct_message(SECOND_USER, "not held up");
    assert_eq!(web.receive_text().await, "not held up");
    bot.fake.click_button(UNPAIRED_USER, &session_choice, "web");
    bot.wait_for_log("not paired").await;
    assert_eq!(web.drain_messages().await, []);

    bot.fake.click_button(OWNER, &session_choice, "web");
    let events = web.receive_events(2).await;
    assert_eq!([&*events[0].content, &*events[1].content], ["Yes, delete it", "really"]);
    assert_eq!(events[0].get("meant_for"), bot.ensure_directory("api").to_str());
    assert_eq!(bot.list_messages().iter().filter(|message| message.text.contains("waits")).count(), 1);
}

async fn first_session_receives_backlog_with_meant_for<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let _listener = bot.start_listener().await;
    let mut api = bot.start_session_in("api").await;
    bot.assert_no_pending_events(&mut api).await;
    bot.wait_until_queue_empty().await;
    api.close().await;
    for text in ["one", "two", "three"] {
        bot.send_direct_message(OWNER, text);
    }
    bot.wait_for_message("No session is open").await;
    bot.wait_for_status("3 events waiting").await;

    let mut web = bot.start_session_in("web").await;
    for text in ["one", "two", "three"] {
        let event = web.receive_event().await;
        assert_eq!(
            (&*event.content, event.get("meant_for"), event.get("age").is_some()),
            (text, bot.ensure_directory("api").to_str(), true)
        );
    }
    bot.send_direct_message(OWNER, "live");
    assert_eq!(web.receive_event().await.get("meant_for"), None);
    assert_eq!(bot.list_messages().len(), 1);
}

async fn binding_persists_across_restarts_and_retains_events<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.send_owner_command("sessions");
    let list = bot.wait_for_message("Choose one").await;
    assert_eq!(list.buttons.iter().map(|(label, _)| &**label).collect::<Vec<_>>(), ["api", "web"]);
    bot.fake.click_button(OWNER, &list, "web");
    bot.wait_for_message("bound to web").await;
    bot.assert_no_pending_events(&mut web).await;
    bot.wait_until_queue_empty().await;
    web.close().await;
    api.close().await;

    let mut api = bot.start_session_in("api").await;
    bot.send_direct_message(OWNER, "for web");
    bot.send_direct_message(SECOND_USER, "for anybody");
    assert_eq!(api.receive_text().await, "for anybody");
    bot.send_owner_command("status");
    assert_contains(&bot.wait_for_message("waits for a session in").await.text, "• api");
    let mut web = bot.start_session_in("web").await;
    assert_eq!(web.receive_text().await, "for web");
    bot.send_owner_command("use API");
    bot.assert_no_pending_events(&mut api).await;
}

async fn room_binding_applies_to_threads<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (mut api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    let (own, other) = (bot.fake.open_thread(&P::get_room_id(1)), bot.fake.open_thread(&P::get_room_id(1)));
    let send = |thread: Option<&String>, text: &str| {
        bot.fake.send_message(UserMessage { thread: thread.cloned(), ..UserMessage::in_room::<P>(1, OWNER, text) })
    };
    send(None, "!use web");
    // The histories that are read after the start have no order among each other.
    bot.wait_for_message("now bound to web").await;
    send(Some(&own), "!use api");
    send(Some(&own), "own");
    send(Some(&other), "other");
    // The first event of a thread quotes the thread's first message after its own text.
    let assert_text = |text: String, expected: &str| {
        assert!(text.lines().next().unwrap().ends_with(expected), "{text:?} does not start with {expected:?}");
    };
    assert_text(api.receive_text().await, "own");
    assert_text(web.receive_text().await, "other");
    send(None, "room");
    assert_text(web.receive_text().await, "room");
    send(None, "!unbind");
    send(Some(&bot.fake.open_thread(&P::get_room_id(1))), "new");
    assert_text(api.receive_text().await, "new");
}

async fn session_list_is_shown_only_to_paired_users_in_direct_chat<P: Platform>() {
    let groups = json!({ P::get_room_id(1): { "allowFrom": [P::get_user_id(OWNER), P::get_user_id(SECOND_USER)] } });
    let bot = Bot::<P>::with_access(json!({ "dmPolicy": "pairing", "groups": groups })).await;
    let mut session = bot.start_session_in("secret-project").await;
    for command in ["!status", "!sessions", "!use x"] {
        bot.send_direct_message(UNPAIRED_USER, command);
        bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, command));
    }
    bot.wait_for_message("No session has that name").await;
    bot.wait_for_message(":access pair").await;
    bot.list_messages().iter().for_each(|message| assert_not_contains(&message.text, "secret-project"));

    bot.send_owner_command("start");
    bot.send_owner_command("STATUS");
    bot.wait_for_message(&format!("{}use: Bind", P::COMMAND_PREFIX)).await;
    assert_eq!(bot.wait_for_message("secret-project").await.chat, P::get_direct_chat_id(OWNER));
    bot.fake.send_message(UserMessage::in_room::<P>(1, SECOND_USER, "!status"));
    bot.send_owner_command("status of the build?");
    assert!(
        session.receive_text().await.ends_with("!status")
            && session.receive_text().await.ends_with("status of the build?")
    );
}

async fn old_message_expires_and_sender_is_notified<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.set_env("SLUICE_MAX_AGE", "3s");
    let _listener = bot.start_listener().await;
    bot.send_direct_message(OWNER, "waited too long");
    bot.wait_for_message("1 message from here expired").await;
    let mut session = bot.start_session().await;
    bot.fake.send_message(UserMessage {
        age: Duration::from_secs(90_000),
        ..UserMessage::direct::<P>(OWNER, "old on arrival")
    });
    bot.assert_no_pending_events(&mut session).await;
    assert_eq!(bot.get_log().await.iter().filter(|entry| entry["state"] == "expired").count(), 2);
    bot.run(&["replay", "1"]).await;
    assert_eq!(session.receive_text().await, "waited too long");
}

async fn edit_and_reaction_follow_original_message_without_reassigning_chat<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    let request_id = bot.send_direct_message(OWNER, "deploy prod");
    api.receive_event().await;
    let reply = bot.reply_to_owner(&api, json!({ "text": "Deployed." })).await.remove(0);
    bot.send_owner_command("use web");
    bot.send_owner_command("unbind");
    bot.assert_no_pending_events(&mut web).await;

    bot.fake.edit_message(&P::get_direct_chat_id(OWNER), &request_id, "deploy staging");
    assert!(api.receive_text().await.ends_with("deploy staging"));
    bot.assert_no_pending_events(&mut web).await;
    for message in [&reply.id, &request_id] {
        bot.fake.add_reaction(OWNER, &reply.chat, message, "👍");
        assert_contains(&api.receive_text().await, "👍");
        bot.assert_no_pending_events(&mut web).await;
    }
}

async fn reply_to_partially_sent_message_is_routed_to_its_session<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "textChunkLimit": 20 })).await;
    let (_api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.fake.state().inject_failures(
        RequestKind::Send,
        &[InjectedFailure::None, InjectedFailure::RateLimit(Duration::from_secs(200))],
    );
    let reply = json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "Delete it?\n\nIt is not in use." });
    let first = tokio::select! {
        result = web.server.call_tool("reply", reply) => panic!("reply returned before the rate limit elapsed: {result:?}"),
        first = bot.wait_for_recorded_message("Delete it?") => first,
    };
    bot.fake
        .send_message(UserMessage { reply_to: Some(first.id), ..UserMessage::direct::<P>(OWNER, "Yes, delete it") });
    assert!(web.receive_text().await.starts_with("Yes, delete it"));
}

async fn reply_to_turn_notice_is_routed_to_its_session<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    let turn = Turn::start_from_owner(&bot, &mut api, "1").await;
    bot.send_owner_command("use web");
    bot.assert_no_pending_events(&mut web).await;
    turn.run_hooks("StopFailure", json!({ "error": "overloaded" })).await;
    let notice = bot.wait_for_recorded_message("The turn ended unfinished").await;
    bot.fake.send_message(UserMessage { reply_to: Some(notice.id), ..UserMessage::direct::<P>(OWNER, "try again") });
    assert!(api.receive_text().await.starts_with("try again"));
}

async fn unrouted_message_is_reported_although_next_is_delivered<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut api, web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.assert_no_pending_events(&mut api).await;
    let question = bot.reply_to_owner(&web, json!({ "text": "Delete it?" })).await.remove(0);
    web.close().await;
    bot.send_owner_command("sessions");
    bot.wait_for_message("Choose one").await;
    bot.fake
        .send_message(UserMessage { reply_to: Some(question.id), ..UserMessage::direct::<P>(OWNER, "Yes, delete it") });
    bot.assert_no_pending_events(&mut api).await;
    bot.wait_for_message("your message waits").await;
}

async fn stop_in_new_thread_follows_room_binding<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (api, web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "!use web"));
    bot.wait_for_message("bound to web").await;
    web.close().await;
    let turn = Turn::start_from_prompt::<P>(&api, "1", "work").await;
    let thread = Some(bot.fake.open_thread(&P::get_room_id(1)));
    bot.fake.send_message(UserMessage { thread: thread.clone(), ..UserMessage::in_room::<P>(1, OWNER, "!stop") });
    bot.wait_for_message("Nothing is running").await;
    assert!(turn.run_bash().await.is_null());
    bot.fake.send_message(UserMessage { thread, ..UserMessage::in_room::<P>(1, OWNER, "!unbind") });
    bot.wait_for_message("still follows").await;
}

async fn suspended_session_is_skipped_and_its_sender_is_notified<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let builder = bot.build_session().with_claude_parent(&["--channels", "server:chat"]);
    let mut api = builder.project("api").initialize().await;
    bot.wait_for_status("Session api").await;
    let mut web = bot.start_session_in("web").await;
    bot.assert_no_pending_events(&mut api).await;

    api.suspend().await;
    bot.send_direct_message(OWNER, "for api");
    bot.send_direct_message(SECOND_USER, "a new chat");
    assert_eq!(web.receive_text().await, "a new chat");
    bot.wait_for_message("The session api is suspended").await;
    assert_eq!(api.drain_messages().await, []);
    api.send_signal(Signal::CONT);
    assert_eq!(api.receive_text().await, "for api");
}

async fn sender_is_notified_that_session_would_discard_message<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let builder = bot.build_session().with_claude_parent(&["--channels", "server:chat"]);
    let _discarding = builder.env("DISABLE_TELEMETRY", "1").initialize().await;
    bot.wait_for_status("Claude Code would discard them").await;
    bot.wait_until_receiving().await;
    bot.send_direct_message(OWNER, "kept");
    bot.wait_for_message("DISABLE_TELEMETRY is set").await;
    assert_eq!(bot.start_session().await.receive_text().await, "kept");
}
