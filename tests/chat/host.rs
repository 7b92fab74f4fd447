//! The `sluice/host` extension, driven by a scripted host.

use serde_json::{Value, json};
use sluice_fakes::{Platform, UserMessage};
use sluice_host::mcp::ServerMessage;

use super::turns::{count_messages, wait_for_event_state};
use super::{Bot, OWNER, UNPAIRED_USER};
use crate::support::{HostTurn, Session, assert_contains};

test_all_platforms!(
    answer_is_sent_once_and_marks_event_answered,
    each_end_reason_is_reported_to_chat,
    event_without_agent_stays_queued_and_is_reported_once,
    turn_of_killed_server_is_reported_with_continue_button,
    questions_and_plans_are_answered_from_chat,
    unanswered_prompts_time_out_and_are_reported,
    commands_reach_host_with_sender_and_offer_choices,
    command_reaches_host_before_next_message,
    stop_discards_earlier_message_whose_turn_has_not_started,
    hook_tool_is_refused_under_host,
);

/// Starts a session whose host declares the extension.
pub async fn start_scripted_host<P: Platform>(bot: &Bot<P>) -> Session {
    let session = bot.build_session().with_extension(4).start().await;
    bot.wait_until_receiving().await;
    session
}

/// Asserts that the next message is a command, responds to it with `text` and `choices`, and returns it.
async fn handle_command(session: &mut Session, text: &str, choices: Value) -> Value {
    let ServerMessage::Command { id, request } = session.receive_message().await else { panic!("expected a command") };
    session.server.respond(&id, json!({ "handled": { "text": text, "choices": choices } }));
    json!(request)
}

fn make_questions() -> Value {
    let options = ["Red", "Blue"].map(|label| json!({ "label": label, "description": "" }));
    json!([{ "question": "Which color?", "options": options, "is_multi_select": false }])
}

async fn answer_is_sent_once_and_marks_event_answered<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "question");
    let turn = HostTurn::start(&mut host).await;
    wait_for_event_state(&bot, "question", "seen").await;
    for _ in 0..2 {
        turn.end(json!("completed"), "The **answer**").await;
    }
    wait_for_event_state(&bot, "question", "answered").await;
    bot.send_owner_command("help");
    bot.wait_for_message("What you write here").await;
    assert_eq!(count_messages(&bot, "The answer"), 1);
    assert_eq!(bot.wait_for_message("The answer").await.styles, [("bold", "answer".to_owned())]);
}

async fn each_end_reason_is_reported_to_chat<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    for (reason, text, expected) in [
        (json!("completed"), "", "finished without a text answer"),
        (json!("cancelled"), "", "Stopped."),
        (json!({ "failed": "*usage* limit" }), "partial text", "The turn failed: *usage* limit"),
    ] {
        bot.send_direct_message(OWNER, expected);
        HostTurn::start(&mut host).await.end(reason, text).await;
        bot.wait_for_message(expected).await;
    }
    assert_eq!((count_messages(&bot, "partial text"), bot.list_messages().len()), (1, 4));
    wait_for_event_state(&bot, "The turn failed: *usage* limit", "failed").await;
}

async fn event_without_agent_stays_queued_and_is_reported_once<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "question");
    for _ in 0..2 {
        let event = host.receive_event().await;
        HostTurn::new(&host, &event).end(json!({ "not_started": "no login" }), "").await;
    }
    HostTurn::start(&mut host).await.end(json!("completed"), "the answer").await;
    bot.wait_for_message("the answer").await;
    assert_eq!(count_messages(&bot, "stays queued: no login"), 1);
}

async fn turn_of_killed_server_is_reported_with_continue_button<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "question");
    HostTurn::start(&mut host).await;
    host.kill().await;

    let mut host = start_scripted_host(&bot).await;
    let notice = bot.wait_for_message("The turn was interrupted").await;
    wait_for_event_state(&bot, "question", "failed").await;
    bot.fake.click_button(OWNER, &notice, "Continue");
    let command = handle_command(&mut host, "", json!([])).await;
    assert_eq!(json!([command["name"], command["chat_id"]]), json!(["continue", P::get_direct_chat_id(OWNER)]));
    bot.assert_no_pending_events(&mut host).await;
}

async fn questions_and_plans_are_answered_from_chat<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "work");
    let turn = HostTurn::start(&mut host).await;
    let (response, ()) = tokio::join!(turn.send_request("questions", make_questions()), async {
        bot.fake.click_button(OWNER, &bot.wait_for_message("Which color?").await, "Blue");
    });
    assert_eq!(response, json!({ "answers": { "Which color?": "Blue" } }));

    let (response, ()) = tokio::join!(turn.send_request("plan", json!("First plan")), async {
        bot.wait_for_message("First plan").await;
        bot.send_direct_message(OWNER, "add tests");
    });
    assert_eq!(response["is_allowed"], false);
    assert_contains(response["reason"].as_str().unwrap(), "add tests");

    let (response, ()) = tokio::join!(turn.send_request("plan", json!("Second plan")), async {
        bot.fake.click_button(OWNER, &bot.wait_for_message("Second plan").await, "Accept");
    });
    assert_eq!(response["is_allowed"], true);
}

async fn unanswered_prompts_time_out_and_are_reported<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.set_env("SLUICE_ANSWER_WITHIN", "200ms");
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "work");
    let turn = HostTurn::start(&mut host).await;
    assert_eq!(turn.send_request("questions", make_questions()).await, json!({ "answers": null }));
    bot.wait_for_message("The agent's question got no answer").await;
    assert_eq!(turn.send_request("plan", json!("A plan")).await["is_allowed"], false);
    bot.wait_for_message("The agent's plan got no answer").await;
    let approval = json!({ "tool_name": "Bash", "description": "", "input": { "command": "ls" } });
    assert_eq!(turn.send_request("approval", approval).await["is_allowed"], false);
}

async fn commands_reach_host_with_sender_and_offer_choices<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (_receiver, mut host) = (bot.start_listener().await, start_scripted_host(&bot).await);
    bot.send_direct_message(UNPAIRED_USER, &format!("{}new", P::COMMAND_PREFIX));
    bot.send_owner_command("model");
    let long_name = "x".repeat(60);
    let choices =
        json!([{ "label": "Large", "arguments": "vendor:large" }, { "label": "Long", "arguments": long_name }]);
    let mut expected = json!({
        "chat_id": P::get_direct_chat_id(OWNER),
        "sender_id": P::get_user_id(OWNER),
        "is_direct": true,
        "name": "model",
        "arguments": "",
    });
    assert_eq!(handle_command(&mut host, "Choose a model.", choices).await, expected);
    let menu = bot.wait_for_message("Choose a model.").await;
    assert_contains(&menu.text, &format!("Long: {}model {long_name}", P::COMMAND_PREFIX));
    bot.fake.click_button(OWNER, &menu, "Large");
    expected["arguments"] = "vendor:large".into();
    assert_eq!(handle_command(&mut host, "", json!([])).await, expected);

    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, &format!("{}clear", P::COMMAND_PREFIX)));
    let command = handle_command(&mut host, "New session.", json!([])).await;
    assert_eq!(json!([command["name"], command["is_direct"]]), json!(["new", false]));
    assert_eq!(bot.wait_for_message("New session.").await.chat, P::get_room_id(1));
}

async fn command_reaches_host_before_next_message<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    for _ in 0..3 {
        bot.send_owner_command("new");
        bot.send_direct_message(OWNER, "first message");
        assert_eq!(handle_command(&mut host, "", json!([])).await["name"], "new");
        HostTurn::start(&mut host).await.end(json!("completed"), "done").await;
    }
}

async fn stop_discards_earlier_message_whose_turn_has_not_started<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    bot.send_direct_message(OWNER, "stopped");
    let event = host.receive_event().await;
    bot.send_owner_command("stop");
    bot.send_direct_message(OWNER, "later");
    assert_eq!(handle_command(&mut host, "No turn is running.", json!([])).await["name"], "stop");
    let response = HostTurn::new(&host, &event).send_request("event", json!({ "type": "started" })).await;
    assert_eq!(response, json!({ "is_discarded": true }));
    HostTurn::start(&mut host).await.end(json!("completed"), "the answer").await;
    wait_for_event_state(&bot, "stopped", "discarded").await;
    wait_for_event_state(&bot, "later", "answered").await;
    bot.wait_for_message("Stopped. The agent did not get the message.").await;
    bot.wait_for_message("the answer").await;
    assert_eq!(count_messages(&bot, "No turn is running"), 0);
}

async fn hook_tool_is_refused_under_host<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let host = start_scripted_host(&bot).await;
    let call = json!({ "name": "hook", "arguments": { "hook_event_name": "Stop" } });
    let result = host.server.request("tools/call", call).await.unwrap();
    assert_eq!(result["isError"], true);
    assert_contains(&result.to_string(), "not for the model");
}
