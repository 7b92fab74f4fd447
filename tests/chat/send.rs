//! The `send` command, and the default chat.

use std::fs;

use serde_json::json;
use sluice_fakes::{InjectedFailure, Platform, RequestKind};

use super::{Bot, OWNER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains};

test_all_platforms!(
    send_delivers_argument_pipe_and_file_without_a_session,
    send_refuses_ambiguous_or_disallowed_input,
    send_during_outage_leaves_message_for_next_process,
    queued_send_that_is_refused_is_shown_in_status_and_doctor,
    instructions_name_the_only_paired_user_as_default_chat,
);

async fn send_delivers_argument_pipe_and_file_without_a_session<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let path = bot.ensure_directory("elsewhere").join("build.log");
    fs::write(&path, "log").unwrap();
    assert_contains(&bot.run(&["send", "built **__init__.py**"]).await, "sent (id: ");
    assert_eq!(bot.run_with_input(&["send"], "\u{feff}one\r\ntwo\r\n").await.code, Some(0));
    bot.run(&["send", "--markdown", "--file", path.to_str().unwrap(), "**bold**"]).await;

    let messages = bot.list_messages();
    assert!(messages.iter().all(|message| message.chat == P::get_direct_chat_id(OWNER)));
    assert!(messages[..3].iter().map(|message| &message.text).eq(["built **__init__.py**", "one\ntwo", "bold"]));
    assert_eq!(messages[3].file, Some(("build.log".into(), "log".into())));
}

async fn send_refuses_ambiguous_or_disallowed_input<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (room, stranger) = (P::get_room_id(1), P::get_direct_chat_id(UNPAIRED_USER));
    fs::write(bot.ensure_directory("project").join(".env"), "A=1").unwrap();
    for (arguments, expected) in [
        (&["send", "text"][..], "--chat-id is required"),
        (&["send", "--chat-id", &stranger, "text"], "is not allowed"),
        (&["send", "--chat-id", &room], "nothing to send"),
        (&["send", "--chat-id", &room, "--file", ".env"], "hold credentials"),
    ] {
        let output = bot.try_run(arguments).await;
        assert_eq!(output.code, Some(1), "{arguments:?}");
        assert_contains(&output.stderr, expected);
    }
    assert_eq!(bot.list_messages(), []);
    bot.run(&["send", "--chat-id", &room, "text"]).await;
    assert_eq!(bot.list_messages()[0].chat, room);
}

async fn send_during_outage_leaves_message_for_next_process<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    bot.fake.state().start_outage(&[RequestKind::Send, RequestKind::Other]);
    assert_contains(&bot.run(&["send", "backup failed"]).await, "queued: ");
    bot.fake.state().end_outage();
    let _listener = bot.spawn_listener();
    bot.wait_for_message("backup failed").await;
}

async fn queued_send_that_is_refused_is_shown_in_status_and_doctor<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    bot.fake.state().start_outage(&[RequestKind::Send]);
    assert_contains(&bot.run(&["send", "private text"]).await, "queued: ");
    bot.fake.state().inject_failures(RequestKind::Send, &[InjectedFailure::Forbidden]);
    bot.fake.state().end_outage();
    let listener = bot.spawn_listener();
    bot.wait_for_outbound_states(&["failed"]).await;
    listener.kill().await;
    assert_contains(&bot.run(&["status"]).await, "1 outbound message failed in the last 24 hours");
    let report = bot.try_run(&["doctor"]).await.stdout;
    assert_contains(&report, "1 outbound message failed");
    assert_not_contains(&report, "private text");
}

async fn instructions_name_the_only_paired_user_as_default_chat<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let instructions = session.initialize_result["instructions"].as_str().unwrap();
    let chat_id = instructions.rsplit_once("reply to chat_id ").unwrap().1.trim_end_matches('.');
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": "done" })).await;
    assert_eq!(bot.list_messages()[0].chat, P::get_direct_chat_id(OWNER));

    let bot = Bot::<P>::with_room().await;
    let session = bot.build_session().initialize().await;
    assert_not_contains(session.initialize_result["instructions"].as_str().unwrap(), "reply to chat_id");
}
