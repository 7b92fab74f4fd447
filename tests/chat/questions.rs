//! Relay of the model's questions and plans to the chat.

use serde_json::{Value, json};
use sluice_fakes::{BotMessage, Platform, UserMessage};

use super::hooks::{Turn, format_channel_tag};
use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, wait_until};

test_all_platforms!(
    question_accepts_single_choice_multiple_choice_and_text,
    question_in_room_requires_authorized_answer_addressed_to_bot,
    plan_is_accepted_or_rejected_only_by_approver,
    question_timeout_falls_back_to_terminal,
    hooks_ignore_turns_from_terminal_or_other_channel,
    answer_is_routed_to_asking_session_and_stop_cancels_question,
    cancelled_question_accepts_no_answer,
);

fn make_question(text: &str, labels: &[&str], is_multi_select: bool) -> Value {
    let options: Vec<_> =
        labels.iter().map(|label| json!({ "label": label, "description": format!("about *{label}*") })).collect();
    json!({ "question": text, "header": "Head", "options": options, "multiSelect": is_multi_select })
}

fn make_colour_question() -> Value {
    json!({ "questions": [make_question("Which colour?", &["Red", "Green"], false)] })
}

fn get_answers(output: &Value) -> &Value {
    assert_eq!(output["hookSpecificOutput"]["permissionDecision"], "allow", "{output}");
    &output["hookSpecificOutput"]["updatedInput"]["answers"]
}

async fn wait_for_question<P: Platform>(bot: &Bot<P>, text: &str) -> BotMessage {
    bot.wait_for_matching_message(text, |message| message.text.contains(text) && !message.buttons.is_empty()).await
}

async fn question_accepts_single_choice_multiple_choice_and_text<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    let questions = json!([
        make_question("Which colour?", &["Red", "Green"], false),
        make_question("Which parts?", &["Api", "Web", "Docs"], true),
        make_question("Which name?", &["Alpha", "Beta"], false),
        make_question("Which size?", &["Small", "Large"], false),
    ]);
    let send_answers = async {
        let first = wait_for_question(&bot, "(1 of 4) Which colour?").await;
        assert_contains(&first.text, "2. Green: about *Green*");
        bot.fake.click_button(OWNER, &first, "Green");
        assert_contains(&bot.wait_until_prompt_closed(&first).await, "user1 answered: Green");

        let second = wait_for_question(&bot, "Which parts?").await;
        bot.fake.click_button(OWNER, &first, "Red");
        bot.fake.click_button(OWNER, &second, "Done");
        for label in ["Docs", "Web", "Docs", "Api"] {
            bot.fake.click_button(OWNER, &second, label);
        }
        let selected = bot
            .wait_for_matching_message("three selected options", |message| {
                message.buttons.iter().filter(|(label, _)| label.starts_with('✓')).count() == 3
            })
            .await;
        bot.fake.click_button(OWNER, &selected, "✓ Web");
        bot.fake.click_button(OWNER, &selected, "Done");
        bot.wait_until_prompt_closed(&second).await;

        wait_for_question(&bot, "Which name?").await;
        bot.send_direct_message(OWNER, "neither, call it Gamma");
        wait_for_question(&bot, "Which size?").await;
        bot.send_direct_message(OWNER, "2");
    };
    let (output, ()) = tokio::join!(turn.use_tool("AskUserQuestion", json!({ "questions": questions })), send_answers);
    let expected = json!({ "Which colour?": "Green", "Which parts?": "Api, Docs", "Which name?": "neither, call it Gamma", "Which size?": "Large" });
    assert_eq!(*get_answers(&output), expected);
    assert_eq!(output["hookSpecificOutput"]["updatedInput"]["questions"], questions);
    bot.assert_no_pending_events(&mut session).await;
}

async fn question_in_room_requires_authorized_answer_addressed_to_bot<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    bot.fake.send_message(UserMessage::in_room::<P>(1, OWNER, "paint it"));
    let event = session.receive_event().await;
    let turn = Turn::start_from_event::<P>(&session, "1", &event).await;
    let send_answers = async {
        let prompt = wait_for_question(&bot, "Which colour?").await;
        assert_eq!(prompt.chat, P::get_room_id(1));
        let make_thread_message =
            |from, text| UserMessage { thread: prompt.thread.clone(), ..UserMessage::in_room::<P>(1, from, text) };
        bot.fake.click_button(UNPAIRED_USER, &prompt, "Red");
        bot.fake.send_message(make_thread_message(UNPAIRED_USER, "Red"));
        bot.fake.send_message(UserMessage { mention: false, ..UserMessage::in_room::<P>(1, OWNER, "Red") });
        bot.send_direct_message(OWNER, "Red");
        bot.fake.send_message(make_thread_message(SECOND_USER, "green"));
    };
    let (output, ()) = tokio::join!(turn.use_tool("AskUserQuestion", make_colour_question()), send_answers);
    assert_eq!(get_answers(&output)["Which colour?"], "Green");
    assert_eq!(session.receive_text().await, "Red");
    bot.assert_no_pending_events(&mut session).await;
}

async fn plan_is_accepted_or_rejected_only_by_approver<P: Platform>() {
    let bot = Bot::<P>::with_access(
        json!({ "allowFrom": ([OWNER, SECOND_USER].map(P::get_user_id)), "approvers": [P::get_user_id(OWNER)] }),
    )
    .await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(SECOND_USER, "plan it");
    let event = session.receive_event().await;
    let turn = Turn::start_from_event::<P>(&session, "1", &event).await;
    let make_plan = |text: &str| json!({ "plan": format!("# Steps\n\n{text}"), "planFilePath": "/plan.md" });

    let (output, ()) = tokio::join!(turn.use_tool("ExitPlanMode", make_plan("drop the table")), async {
        let prompt = wait_for_question(&bot, "drop the table").await;
        assert_eq!(prompt.chat, P::get_direct_chat_id(OWNER));
        assert_eq!(bot.wait_for_message("with the approvers").await.chat, P::get_direct_chat_id(SECOND_USER));
        bot.fake.click_button(SECOND_USER, &prompt, "Accept");
        bot.send_direct_message(SECOND_USER, "Accept");
        bot.send_direct_message(OWNER, "back it up first");
    });
    assert_eq!(output["hookSpecificOutput"]["permissionDecision"], "deny");
    assert_contains(&output["hookSpecificOutput"]["permissionDecisionReason"].to_string(), "back it up first");

    // The plan's buttons are not numbered, so "1" is feedback text.
    let (output, ()) = tokio::join!(turn.use_tool("ExitPlanMode", make_plan("1. keep it, or 2. move it?")), async {
        wait_for_question(&bot, "move it?").await;
        bot.send_direct_message(OWNER, "1");
    });
    assert_eq!(output["hookSpecificOutput"]["permissionDecision"], "deny");

    let (output, ()) = tokio::join!(turn.use_tool("ExitPlanMode", make_plan("rename the table")), async {
        wait_for_question(&bot, "rename the table").await;
        bot.send_direct_message(OWNER, "Yes.");
    });
    assert_eq!(output["hookSpecificOutput"]["permissionDecision"], "allow");

    let (output, ()) = tokio::join!(turn.use_tool("ExitPlanMode", make_plan("copy the table")), async {
        bot.fake.click_button(OWNER, &wait_for_question(&bot, "copy the table").await, "Accept");
    });
    assert_eq!(output["hookSpecificOutput"]["permissionDecision"], "allow");
    assert_eq!(output["hookSpecificOutput"]["updatedInput"], make_plan("copy the table"));
}

async fn question_timeout_falls_back_to_terminal<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.set_env("SLUICE_ANSWER_WITHIN", "300ms");
    let mut session = bot.start_session().await;
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    assert_eq!(turn.use_tool("AskUserQuestion", make_colour_question()).await, Value::Null);
    bot.wait_for_message("question now waits in the terminal: no answer came").await;
    // On a slow machine the question expires in the outbox, and is never sent.
    if let Some(prompt) = bot.list_messages().iter().find(|message| message.text.contains("Which colour?")) {
        assert_contains(&bot.wait_until_prompt_closed(prompt).await, "no longer open");
    }
    assert_eq!(turn.use_tool("AskUserQuestion", json!({ "questions": 5 })).await, Value::Null);
    bot.wait_for_message("invalid tool input").await;
    bot.assert_no_pending_events(&mut session).await;
}

async fn hooks_ignore_turns_from_terminal_or_other_channel<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "hello");
    let event = session.receive_event().await;
    let (own_tag, other_tag) = (format_channel_tag(P::NAME, &event), format_channel_tag("webhook", &event));
    let prompts =
        [("1", "paint it".into()), ("2", format!("explain {own_tag}")), ("3", format!("{other_tag}\n{own_tag}"))];
    for (id, prompt) in &prompts {
        let turn = Turn::start_from_prompt::<P>(&session, id, prompt).await;
        assert_eq!(turn.use_tool("AskUserQuestion", make_colour_question()).await, Value::Null);
        assert_eq!(turn.use_tool("ExitPlanMode", json!({ "plan": "secret" })).await, Value::Null);
        assert_eq!(turn.end().await, Value::Null);
    }
    Turn::start_from_prompt::<P>(&session, "4", "again")
        .await
        .run_hooks("StopFailure", json!({ "error": "overloaded" }))
        .await;
    bot.reply_to_owner(&session, json!({ "text": "only this" })).await;
    assert_eq!(bot.list_messages().len(), 1);
}

async fn answer_is_routed_to_asking_session_and_stop_cancels_question<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (mut api, mut web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.send_owner_command("use web");
    let turn = Turn::start_from_owner(&bot, &mut web, "1").await;
    let (output, ()) = tokio::join!(turn.use_tool("AskUserQuestion", make_colour_question()), async {
        assert!(wait_for_question(&bot, "Which colour?").await.text.starts_with("[web]"));
        bot.send_direct_message(SECOND_USER, "Green");
        assert_eq!(api.receive_text().await, "Green");
        bot.send_direct_message(OWNER, "Red");
    });
    assert_eq!(get_answers(&output)["Which colour?"], "Red");

    let again = json!({ "questions": [make_question("Sure?", &["Yes", "No"], false)] });
    let (output, prompt) = tokio::join!(turn.use_tool("AskUserQuestion", again), async {
        let prompt = wait_for_question(&bot, "Sure?").await;
        bot.send_owner_command("stop");
        prompt
    });
    assert_eq!(output["continue"], false);
    bot.wait_until_prompt_closed(&prompt).await;
}

async fn cancelled_question_accepts_no_answer<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.build_session().args(&["--debug-protocol"]).start().await;
    bot.wait_until_receiving().await;
    let turn = Turn::start_from_owner(&bot, &mut session, "1").await;
    let prompt = tokio::select! {
        output = turn.use_tool("AskUserQuestion", make_colour_question()) => panic!("the hook returned without an answer: {output}"),
        prompt = wait_for_question(&bot, "Which colour?") => prompt,
    };
    wait_until("the question to be logged", async || session.read_stderr().contains("Which colour?")).await;
    let frames = session.read_stderr();
    let frame = frames.lines().find(|line| line.contains("Which colour?")).unwrap();
    let request: Value = serde_json::from_str(&frame[frame.find('{').unwrap()..]).unwrap();
    session.server.notify("notifications/cancelled", json!({ "requestId": request["id"] }));
    bot.wait_until_prompt_closed(&prompt).await;
    bot.assert_no_pending_events(&mut session).await;
}
