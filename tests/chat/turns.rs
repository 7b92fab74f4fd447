//! Turn tracking: missing replies, failures, stop requests and event states.

use serde_json::{Value, json};
use sluice_fakes::{Platform, UserMessage};

use super::hooks::Turn;
use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains, wait_until};

test_all_platforms!(
    stop_hook_requests_missing_reply_once_and_forwards_no_text,
    message_queued_during_turn_is_tracked_in_next_turn,
    message_that_joins_running_turn_ends_with_it,
    interrupt_ends_turn_and_keeps_queued_message,
    agent_commands_answer_that_they_need_the_host,
    command_for_exited_session_is_reported,
    turn_failure_is_reported_to_chat,
    stop_command_denies_next_tool_call_and_is_confirmed,
    stop_command_does_not_affect_later_turn,
    hooks_and_tool_calls_advance_event_from_sent_to_seen_to_answered,
    turn_end_closes_its_permission_prompts,
    activity_timeout_is_reported_once_with_resend_button,
    session_activity_confirms_earlier_messages,
    hook_tool_is_inert_when_channel_is_inactive_and_rejects_model_calls,
);

pub async fn wait_for_event_state<P: Platform>(bot: &Bot<P>, text: &str, state: &str) {
    let is_match = |entry: &Value| entry["text"] == text && entry["state"] == state;
    wait_until(&format!("{text:?} to be {state}"), async || bot.get_log().await.iter().any(is_match)).await;
}

pub fn count_messages<P: Platform>(bot: &Bot<P>, part: &str) -> usize {
    bot.list_messages().iter().filter(|message| message.text.contains(part)).count()
}

async fn stop_hook_requests_missing_reply_once_and_forwards_no_text<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    let reminder = turn.end().await;
    assert_eq!(reminder["decision"], "block");
    assert_contains(&reminder["reason"].to_string(), &P::get_direct_chat_id(OWNER));
    assert_eq!(turn.end().await, Value::Null);
    bot.wait_for_message("ended with no reply").await;

    let turn = Turn::start_from_owner(&bot, &mut session, "2").await;
    let reply = bot.reply_to_owner(turn.session, json!({ "text": "done" })).await.remove(0);
    assert_eq!(turn.end().await, Value::Null);

    bot.fake.add_reaction(OWNER, &reply.chat, &reply.id, "👍");
    let reaction = session.receive_event().await;
    assert_eq!(Turn::start_from_event::<P>(&session, "3", &reaction).await.end().await, Value::Null);
    assert_eq!((count_messages(&bot, "terminal words"), bot.list_messages().len()), (0, 2));
}

async fn message_queued_during_turn_is_tracked_in_next_turn<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "first");
    bot.send_direct_message(OWNER, "second");
    let events = [session.receive_event().await, session.receive_event().await];
    let first = Turn::start_from_event::<P>(&session, "1", &events[0]).await;
    Turn::start_from_event::<P>(&session, "1", &events[1]).await;
    wait_for_event_state(&bot, "first", "seen").await;
    wait_for_event_state(&bot, "second", "sent").await;
    bot.reply_to_owner(&session, json!({ "text": "the first is done" })).await;
    assert_eq!(first.end().await, Value::Null);

    assert_eq!(Turn::new::<P>(&session, "2").end().await["decision"], "block");
    wait_for_event_state(&bot, "second", "seen").await;
    wait_for_event_state(&bot, "first", "answered").await;
}

async fn message_that_joins_running_turn_ends_with_it<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    Turn::start_from_owner(&bot, &mut session, "1").await;
    bot.send_direct_message(OWNER, "also this");
    let event = session.receive_event().await;
    let turn = Turn::start_from_event::<P>(&session, "1", &event).await;
    bot.reply_to_owner(&session, json!({ "text": "the first is done" })).await;
    turn.finish_tool_batch().await;
    wait_for_event_state(&bot, "also this", "seen").await;

    // The reply preceded the second message's entry into the turn, so it does not answer that message.
    assert_eq!(turn.end().await["decision"], "block");
    bot.reply_to_owner(&session, json!({ "text": "the second is done" })).await;
    assert_eq!(turn.end().await, Value::Null);
    wait_for_event_state(&bot, "also this", "answered").await;
    bot.send_owner_command("stop");
    bot.wait_for_message("Nothing is running").await;
}

async fn interrupt_ends_turn_and_keeps_queued_message<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    Turn::start_from_owner(&bot, &mut session, "1").await;
    bot.send_direct_message(SECOND_USER, "next");
    let event = session.receive_event().await;
    Turn::start_from_event::<P>(&session, "1", &event).await.interrupt().await;
    assert_eq!(bot.wait_for_message("interrupted in the terminal").await.chat, P::get_direct_chat_id(OWNER));

    let next_turn = Turn::new::<P>(&session, "2");
    assert_contains(&next_turn.end().await["reason"].to_string(), &P::get_direct_chat_id(SECOND_USER));
    next_turn.interrupt().await;
    bot.send_owner_command("stop");
    bot.wait_for_message("Nothing is running").await;
}

async fn agent_commands_answer_that_they_need_the_host<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    ["new", "clear", "compact", "model large"].into_iter().for_each(|command| bot.send_owner_command(command));
    wait_until("four responses", async || count_messages(&bot, "needs sluice-host") == 4).await;
    bot.assert_no_pending_events(&mut session).await;
}

async fn command_for_exited_session_is_reported<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    bot.start_session().await.kill().await;
    // A live session takes a command at once, so the test stores one as if the session had been killed first.
    let insert = "INSERT INTO session_commands
                  SELECT NULL, queue, id, 'new', '', ?, 'sender', TRUE, 0, NULL, 0 FROM processes";
    let database = rusqlite::Connection::open(bot.state_directory.join("store/sluice.db")).unwrap();
    assert_eq!(database.execute(insert, [P::get_direct_chat_id(OWNER)]), Ok(1));
    drop(database);
    let _next_session = bot.start_session().await;
    bot.wait_for_message(&format!("The session ended before it received {}new.", P::COMMAND_PREFIX)).await;
}

async fn turn_failure_is_reported_to_chat<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    let failure = json!({ "error": "rate_limit", "last_assistant_message": "You've hit your *limit* · resets 3pm" });
    assert_eq!(turn.run_hooks("StopFailure", failure).await, Value::Null);
    assert_contains(&bot.wait_for_message("a usage or rate limit").await.text, "You've hit your *limit* · resets 3pm");
}

async fn stop_command_denies_next_tool_call_and_is_confirmed<P: Platform>() {
    let room = json!({ P::get_room_id(1): { "allowFrom": [P::get_user_id(SECOND_USER)] } });
    let bot = Bot::<P>::with_access(json!({ "groups": room })).await;
    let (_receiver, mut session) = (bot.start_listener().await, bot.start_session().await);
    Turn::start_from_owner(&bot, &mut session, "1").await;
    let stop = format!("{}stop", P::COMMAND_PREFIX);
    bot.send_direct_message(UNPAIRED_USER, &stop);
    bot.fake.send_message(UserMessage::in_room::<P>(1, SECOND_USER, &stop));
    assert_contains(&session.receive_text().await, &stop);
    let turn = Turn::new::<P>(&session, "1");
    assert_eq!(turn.run_bash().await, Value::Null);

    bot.send_owner_command("stop");
    bot.wait_for_message("Stopping the turn").await;
    let in_subagent = turn.run_hooks("PreToolUse", json!({ "tool_name": "Read", "agent_id": "a1" })).await;
    for output in [in_subagent, turn.run_bash().await, turn.run_bash().await] {
        assert_eq!(
            (&output["continue"], &output["hookSpecificOutput"]["permissionDecision"]),
            (&json!(false), &json!("deny"))
        );
    }
    bot.wait_for_message("Stopped. Its next call, to Bash, was not run.").await;

    // The stop request ends with the next message, even if no hook reports a new turn.
    bot.assert_no_pending_events(&mut session).await;
    assert_eq!(Turn::new::<P>(&session, "1").run_bash().await, Value::Null);
    assert_eq!(count_messages(&bot, "Stopped."), 1);
}

async fn stop_command_does_not_affect_later_turn<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    bot.send_owner_command("stop");
    bot.wait_for_message("Nothing is running").await;
    let turn = Turn::start_from_prompt::<P>(&session, "1", "work").await;
    assert_eq!(turn.run_bash().await, Value::Null);

    bot.fake.send_message(UserMessage {
        age: std::time::Duration::from_secs(60),
        ..UserMessage::direct::<P>(OWNER, &format!("{}stop", P::COMMAND_PREFIX))
    });
    bot.wait_for_message("before the running turn began").await;
    assert_eq!(turn.run_bash().await, Value::Null);

    // The user has ended the turn with Esc, in a version of Claude Code that has no `Interrupt` hook.
    bot.send_owner_command("stop");
    bot.wait_for_message("Stopping the turn").await;
    let turn = Turn::start_from_prompt::<P>(&session, "2", "other work").await;
    assert_eq!(turn.run_bash().await, Value::Null);
    bot.wait_for_message("had already ended").await;

    bot.send_owner_command("stop");
    wait_until("a second response to the stop command", async || count_messages(&bot, "Stopping the turn") == 2).await;
    assert_eq!(turn.end().await, Value::Null);
    bot.wait_for_message("ended by itself").await;
    assert_eq!(Turn::new::<P>(&session, "3").run_bash().await, Value::Null);
}

async fn hooks_and_tool_calls_advance_event_from_sent_to_seen_to_answered<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "with hooks");
    let event = session.receive_event().await;
    wait_for_event_state(&bot, "with hooks", "sent").await;
    Turn::start_from_event::<P>(&session, "1", &event).await;
    wait_for_event_state(&bot, "with hooks", "seen").await;
    bot.send_owner_command("status");
    bot.wait_for_message("The last message here is seen.").await;
    bot.reply_to_owner(&session, json!({ "text": "done" })).await;
    wait_for_event_state(&bot, "with hooks", "answered").await;

    let id = bot.send_direct_message(OWNER, "without");
    session.receive_event().await;
    wait_for_event_state(&bot, "without", "sent").await;
    session
        .call_tool("react", json!({ "chat_id": P::get_direct_chat_id(OWNER), "message_id": id, "emoji": "👍" }))
        .await;
    wait_for_event_state(&bot, "without", "seen").await;
    wait_for_event_state(&bot, "with hooks", "answered").await;
}

async fn turn_end_closes_its_permission_prompts<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    for (id, background) in [("abcde", json!([{ "id": "task" }])), ("fghij", json!([]))] {
        let turn = Turn::start_from_prompt::<P>(&session, id, "work").await;
        session.server.notify(
            "notifications/claude/channel/permission_request",
            json!({ "request_id": id, "tool_name": "Bash" }),
        );
        bot.wait_for_message(id).await;
        turn.run_hooks("Stop", json!({ "background_tasks": background })).await;
        if id == "abcde" {
            bot.send_direct_message(OWNER, "yes abcde");
            assert!(matches!(session.receive_message().await, sluice_host::mcp::ServerMessage::Verdict(_)));
        }
    }
    assert_contains(&bot.wait_for_message("no longer open").await.text, "fghij");
    bot.send_direct_message(OWNER, "yes fghij");
    assert_eq!(session.receive_text().await, "yes fghij");
}

async fn activity_timeout_is_reported_once_with_resend_button<P: Platform>() {
    let mut bot = Bot::<P>::with_room().await;
    bot.set_env("SLUICE_SIGN_WITHIN", "500ms");
    let (_receiver, mut session) = (bot.start_listener().await, bot.start_session().await);
    bot.send_direct_message(OWNER, "anybody there?");
    let event = session.receive_event().await;
    let notice = bot.wait_for_message("Unconfirmed: 1 message").await;
    assert_contains(&bot.wait_for_log("unconfirmed").await, "anybody there?");
    bot.fake.click_button(SECOND_USER, &notice, "Send again");
    bot.send_owner_command("help");
    bot.wait_for_message("What you write here").await;
    assert_eq!((session.drain_messages().await, count_messages(&bot, "Unconfirmed")), (Vec::new(), 1));

    bot.fake.click_button(OWNER, &notice, "Send again");
    let again = session.receive_event().await;
    assert_eq!((&again.content, again.get("event_id")), (&event.content, event.get("event_id")));
    Turn::start_from_event::<P>(&session, "1", &again).await;
    wait_for_event_state(&bot, "anybody there?", "seen").await;
    assert_not_contains(&bot.run(&["log"]).await, "unconfirmed");
    bot.fake.click_button(OWNER, &notice, "Send again");
    bot.assert_no_pending_events(&mut session).await;
}

async fn session_activity_confirms_earlier_messages<P: Platform>() {
    let mut bot = Bot::<P>::with_room().await;
    bot.set_env("SLUICE_SIGN_WITHIN", "3s");
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "before activity");
    session.receive_event().await;
    Turn::new::<P>(&session, "1").run_bash().await;
    bot.send_direct_message(SECOND_USER, "after the last activity");
    session.receive_event().await;
    assert_eq!(bot.wait_for_message("Unconfirmed").await.chat, P::get_direct_chat_id(SECOND_USER));
    assert_eq!(bot.wait_for_log("unconfirmed").await.matches("unconfirmed").count(), 1);
}

async fn hook_tool_is_inert_when_channel_is_inactive_and_rejects_model_calls<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let prompt = format!(r#"<channel source="{}" chat_id="{}">hi</channel>"#, P::NAME, P::get_direct_chat_id(OWNER));
    let credential = bot.fake.get_env()[0].0;
    for builder in [bot.build_session().env("SLUICE_CHANNEL", "off"), bot.build_session().env(credential, "")] {
        let session = builder.start().await;
        let turn = Turn::start_from_prompt::<P>(&session, "1", &prompt).await;
        assert_eq!(turn.use_tool("ExitPlanMode", json!({ "plan": "a plan" })).await, Value::Null);
        assert_eq!(turn.end().await, Value::Null);
    }
    assert_eq!(bot.list_messages(), []);

    let session = bot.start_session().await;
    let call = json!({ "name": "hook", "arguments": { "hook_event_name": "Stop" }, "_meta": { "claudecode/toolUseId": "toolu_1" } });
    let result = session.server.request("tools/call", call).await.unwrap();
    assert_eq!(result["isError"], true);
    assert_contains(&result.to_string(), "not for the model");
    assert_not_contains(&session.server.request("tools/list", json!({})).await.unwrap().to_string(), "\"hook\"");
}
