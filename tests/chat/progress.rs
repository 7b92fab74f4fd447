//! Status messages and streaming, from Claude Code's hooks and from a host.

use std::time::{Duration, Instant};

use serde_json::json;
use sluice_fakes::{BotMessage, Platform, RequestKind, UserMessage};

use super::hooks::Turn;
use super::host::start_scripted_host;
use super::turns::{count_messages, wait_for_event_state};
use super::{Bot, OWNER, SECOND_USER};
use crate::support::{HostTurn, assert_contains, assert_not_contains, run_with_timeout};

test_all_platforms!(
    status_message_shows_steps_and_becomes_one_line,
    status_message_appears_only_after_three_seconds,
    status_message_in_room_shows_only_tool_names,
    status_message_shows_pending_approval,
    stop_button_stops_only_its_own_turn,
    terminal_turn_and_disabled_progress_show_nothing,
    status_message_of_killed_session_is_closed_by_next_session,
    answer_is_streamed_within_rate_limit_and_sent_once,
    preview_of_killed_session_is_removed_by_next_session,
    failing_progress_updates_do_not_block_answer,
    unprompted_message_keeps_status_of_running_turn,
);

/// Creates a bot with two users and a room, whose turns get a status message at once.
async fn create_bot<P: Platform>() -> Bot<P> {
    let mut bot = Bot::<P>::with_room().await;
    bot.set_env("SLUICE_PROGRESS_AFTER", "0s");
    bot
}

/// Returns every version of every message, as one text.
fn dump_message_versions<P: Platform>(bot: &Bot<P>) -> String {
    bot.fake.state().read(|state| format!("{:?}{:?}", state.bot_messages, state.edits))
}

/// Waits until a preview contains `expected`. Returns true for a stream, and false for the status message.
async fn wait_for_preview<P: Platform>(bot: &Bot<P>, expected: &str) -> bool {
    let preview = bot.fake.state().wait_for(|state| {
        let is_in_stream = state.streams.iter().any(|stream| stream.text.contains(expected));
        let is_in_status = state.bot_messages.iter().any(|message| message.text.contains(expected));
        (is_in_stream || is_in_status).then_some(is_in_stream)
    });
    run_with_timeout("the preview", preview).await
}

async fn wait_until_streams_closed<P: Platform>(bot: &Bot<P>) {
    let closed = bot.fake.state().wait_for(|state| state.streams.iter().all(|stream| !stream.is_open).then_some(()));
    run_with_timeout("the streams to close", closed).await;
}

fn list_button_labels(message: &BotMessage) -> Vec<&str> {
    message.buttons.iter().map(|(label, _)| &**label).collect()
}

async fn status_message_shows_steps_and_becomes_one_line<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut session = bot.start_session().await;
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    let project = bot.ensure_directory("project");
    turn.use_tool("Edit", json!({ "file_path": project.join("src/main.rs") })).await;
    turn.use_tool("Read", json!({ "file_path": project.join("../private/key") })).await;
    turn.use_tool("mcp__tracker__create", json!({ "description": "private report" })).await;
    turn.run_hooks("PreToolUse", json!({ "tool_name": "Grep", "agent_id": "a1" })).await;
    turn.finish_tool_batch().await;
    turn.use_tool("Bash", json!({ "command": "make private", "description": "Run *all* tests" })).await;
    let status = bot.wait_for_message("▸ Bash").await;
    let (heading, steps) = status.text.split_once('\n').unwrap();
    assert_contains(heading, "Working for");
    assert_eq!(steps, "✓ Edit: src/main.rs\n✓ Read\n✓ mcp__tracker__create\n▸ Bash: Run *all* tests");
    assert_eq!(list_button_labels(&status), ["Stop"]);

    // The status message is not a reply.
    assert_eq!(turn.end().await["decision"], "block");
    wait_for_event_state(&bot, "do it", "seen").await;
    bot.reply_to_owner(turn.session, json!({ "text": "done" })).await;
    turn.end().await;
    let summary = bot.wait_until_prompt_closed(&status).await;
    assert!(summary.starts_with("Finished in ") && summary.ends_with(", 4 steps"), "{summary}");
    assert_eq!(bot.list_messages().iter().map(|message| &*message.text).collect::<Vec<_>>(), [&*summary, "done"]);
    assert_not_contains(&dump_message_versions(&bot), "private");
}

async fn status_message_appears_only_after_three_seconds<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.env.remove("SLUICE_PROGRESS_AFTER");
    let mut session = bot.start_session().await;
    let start_time = Instant::now();
    Turn::start_from_owner(&bot, &mut session, "1").await;
    bot.wait_for_message("Working for").await;
    assert!(start_time.elapsed() >= Duration::from_secs(3));
}

async fn status_message_in_room_shows_only_tool_names<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut session = bot.start_session().await;
    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "do it"));
    let event = session.receive_event().await;
    let turn = Turn::start_from_event::<P>(&session, "1", &event).await;
    turn.use_tool("Bash", json!({ "command": "ls", "description": "List the salaries" })).await;
    assert_eq!(bot.wait_for_message("▸ Bash").await.chat, P::get_room_id(1));
    assert_not_contains(&dump_message_versions(&bot), "salaries");
}

async fn status_message_shows_pending_approval<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut session = bot.start_session().await;
    Turn::start_from_owner(&bot, &mut session, "1").await.run_bash().await;
    let request = json!({ "request_id": "abcde", "tool_name": "Bash" });
    session.server.notify("notifications/claude/channel/permission_request", request);
    let status = bot.wait_for_message("Waiting for approval").await;
    assert_contains(&status.text, "Working for");
    bot.wait_for_message("abcde").await;
    bot.send_direct_message(OWNER, "yes abcde");
    let is_working = |message: &BotMessage| message.id == status.id && message.text.ends_with("▸ Bash");
    bot.wait_for_matching_message("the status without the wait", is_working).await;
}

async fn stop_button_stops_only_its_own_turn<P: Platform>() {
    let bot = create_bot::<P>().await;
    let (_receiver, mut session) = (bot.start_listener().await, bot.start_session().await);
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    let status = bot.wait_for_message("Working for").await;
    bot.fake.click_button(OWNER, &status, "Stop");
    bot.wait_for_message("Stopping the turn").await;
    assert_eq!(turn.run_bash().await["continue"], false);
    assert_contains(&bot.wait_until_prompt_closed(&status).await, "Stopped after");

    let turn = Turn::start_from_owner(&bot, &mut session, "2").await;
    bot.fake.click_button(OWNER, &status, "Stop");
    bot.wait_for_message("had already ended").await;
    assert!(turn.run_bash().await.is_null());
}

async fn terminal_turn_and_disabled_progress_show_nothing<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut session = bot.start_session().await;
    let turn = Turn::start_from_prompt::<P>(&session, "1", "typed in the terminal").await;
    turn.run_bash().await;
    bot.run(&["access", "set", "progress", "off"]).await;
    turn.end().await;

    let turn = Turn::start_from_owner(&bot, &mut session, "2").await;
    turn.run_bash().await;
    wait_for_event_state(&bot, "do it", "seen").await;
    bot.reply_to_owner(turn.session, json!({ "text": "done" })).await;
    turn.end().await;

    // Updates are sent in order, so this turn's status message would follow those of the turns above.
    bot.run(&["access", "set", "progress", "on"]).await;
    bot.send_direct_message(SECOND_USER, "next");
    let event = session.receive_event().await;
    Turn::start_from_event::<P>(&session, "3", &event).await;
    assert_eq!(bot.wait_for_message("Working for").await.chat, P::get_direct_chat_id(SECOND_USER));
    assert_eq!((count_messages(&bot, "Working for"), count_messages(&bot, "Finished in")), (1, 0));
}

async fn status_message_of_killed_session_is_closed_by_next_session<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut session = bot.start_session().await;
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    bot.wait_for_message("Working for").await;
    // An edit shows that the message's ID is in the store.
    turn.run_bash().await;
    let status = bot.wait_for_message("▸ Bash").await;
    session.kill().await;
    let _next_session = bot.start_session().await;
    assert_eq!(bot.wait_until_prompt_closed(&status).await, "The session ended during this turn.");
}

async fn answer_is_streamed_within_rate_limit_and_sent_once<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut host = start_scripted_host(&bot).await;
    let direct_message = UserMessage::direct::<P>(OWNER, "write");
    for (index, message) in [direct_message, UserMessage::in_room::<P>(1, OWNER, "write")].into_iter().enumerate() {
        // Telegram has drafts in direct chats, and Slack has streams in threads.
        let has_streams = matches!((P::NAME, index), ("telegram", 0) | ("slack", 1));
        bot.fake.send_message(message);
        let turn = HostTurn::start(&mut host).await;
        for marker in ["first", "second"].map(|marker| format!("{marker}{index}")) {
            (0..200).for_each(|_| turn.send_event(json!({ "type": "text_delta", "text": "x " })));
            turn.send_event(json!({ "type": "text_delta", "text": format!("{marker} ") }));
            assert_eq!(wait_for_preview(&bot, &marker).await, has_streams);
        }
        let status = bot.wait_for_message("Working for").await;
        let answer = format!("The answer {index}");
        turn.end(json!("completed"), &answer).await;
        assert_ne!(bot.wait_for_message(&answer).await.id, status.id);
        assert_not_contains(&bot.wait_until_prompt_closed(&status).await, "\n");
        wait_until_streams_closed(&bot).await;
    }
    assert_eq!((bot.list_messages().len(), bot.fake.state().read(|state| state.rate_limited_count)), (4, 0));
}

async fn preview_of_killed_session_is_removed_by_next_session<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut host = start_scripted_host(&bot).await;
    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "write"));
    let turn = HostTurn::start(&mut host).await;
    // The second update shows that the preview's ID is in the store.
    for word in ["first", "second"] {
        turn.send_event(json!({ "type": "text_delta", "text": format!("{word} ") }));
        wait_for_preview(&bot, word).await;
    }
    host.kill().await;
    let _next_host = start_scripted_host(&bot).await;
    bot.wait_for_message("The session ended during this turn.").await;
    wait_until_streams_closed(&bot).await;
    assert_eq!(count_messages(&bot, "second"), 0);
}

async fn failing_progress_updates_do_not_block_answer<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "work");
    let turn = HostTurn::start(&mut host).await;
    let status = bot.wait_for_message("Working for").await;
    turn.send_event(json!({ "type": "tool_started", "call_id": "1", "tool_name": "Bash", "summary": "Build" }));
    turn.send_event(json!({ "type": "tool_finished", "call_id": "1", "is_error": true }));
    bot.wait_for_message("✗ Bash: Build").await;

    bot.fake.state().start_outage(&[RequestKind::Other]);
    turn.send_event(json!({ "type": "tool_started", "call_id": "2", "tool_name": "Read" }));
    let has_failed = bot.fake.state().wait_for(|state| (state.outage_request_count > 0).then_some(()));
    run_with_timeout("a request to fail", has_failed).await;
    turn.end(json!("completed"), "the answer").await;
    bot.wait_for_message("the answer").await;
    bot.fake.state().end_outage();
    assert_contains(&bot.wait_until_prompt_closed(&status).await, "2 steps");
}

async fn unprompted_message_keeps_status_of_running_turn<P: Platform>() {
    let bot = create_bot::<P>().await;
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "work");
    let mut event = host.receive_event().await;
    let turn = HostTurn::new(&host, &event);
    turn.report_start().await;
    let status = bot.wait_for_message("Working for").await;

    event.meta.remove("event_id");
    let unprompted_turn = HostTurn::new(&host, &event);
    unprompted_turn.report_start().await;
    unprompted_turn.end(json!("completed"), "background done").await;
    bot.wait_for_message("background done").await;

    turn.end(json!("completed"), "the answer").await;
    assert_contains(&bot.wait_until_prompt_closed(&status).await, "Finished in");
}
