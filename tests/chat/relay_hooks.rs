//! Alerts to chat through the hooks of the webhook's Claude Code plugin.

use serde_json::{Value, json};
use sluice_fakes::Platform;
use sluice_host::mcp::ServerMessage;

use super::approvals::make_verdict;
use super::hooks::{Turn, format_channel_tag};
use super::relay::{Alerts, wait_for_prompt};
use super::{Bot, OWNER};
use crate::support::{Session, assert_contains, assert_not_contains, wait_for_value};
use crate::webhook::TOKEN;

test_all_platforms!(
    only_alert_turn_sends_progress_and_prompts_to_chat,
    stop_button_denies_next_tool_call_of_alert_turn,
    relayed_grant_ends_with_agent_session
);

fn send_permission_request(session: &Session, id: &str, command: &str) {
    let request =
        json!({ "request_id": id, "tool_name": "Bash", "input_preview": json!({ "command": command }).to_string() });
    session.server.notify("notifications/claude/channel/permission_request", request);
}

async fn only_alert_turn_sends_progress_and_prompts_to_chat<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.set_env("SLUICE_PROGRESS_AFTER", "0s");
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut session = alerts.webhook.start_session().await;
    let mut stream = alerts.webhook.subscribe(TOKEN, None).await;
    let event = alerts.receive_alert(&mut session, "DiskFull").await;
    alerts.receive_alert(&mut session, "MemoryLow").await;

    let terminal_turn = Turn::for_plugin(&session, "webhook", "1");
    terminal_turn.run_hooks("UserPromptSubmit", json!({ "prompt": "typed in the terminal" })).await;
    terminal_turn.run_hooks("PreToolUse", json!({ "tool_name": "PrivateTool" })).await;
    send_permission_request(&session, "aaaaa", "private-command");
    session.wait_for_stderr("only in the terminal").await;
    // The alert waits for the running turn, and then starts its own with no further UserPromptSubmit.
    terminal_turn.run_hooks("UserPromptSubmit", json!({ "prompt": format_channel_tag("webhook", &event) })).await;
    assert_eq!(terminal_turn.run_hooks("Stop", json!({})).await, Value::Null);

    let turn = Turn::for_plugin(&session, "webhook", "2");
    turn.run_hooks("PreToolUse", json!({ "tool_name": "Grep", "tool_use_id": "t1" })).await;
    assert_contains(&bot.wait_for_message("Grep").await.text, "DiskFull");
    send_permission_request(&session, "bbbbb", "df -h");
    let prompt = wait_for_prompt(&bot).await;
    assert_contains(&prompt.text, "DiskFull");
    bot.fake.click_button(OWNER, &prompt, "Allow");
    assert!(
        matches!(session.receive_message().await, ServerMessage::Verdict(verdict) if verdict.request_id == "bbbbb")
    );

    let turn = Turn::for_plugin(&session, "webhook", "2");
    assert_contains(turn.run_hooks("Stop", json!({})).await["reason"].as_str().unwrap(), &event.meta["chat_id"]);
    session.call_tool("reply", json!({ "chat_id": event.get("chat_id"), "text": "Space was freed" })).await;
    assert_eq!(turn.run_hooks("Stop", json!({})).await, Value::Null);
    assert_contains(&bot.wait_for_message("Space was freed").await.text, "DiskFull");
    assert_eq!(stream.receive_text().await, "Space was freed");
    assert_not_contains(&format!("{:?}", bot.list_messages()).to_lowercase(), "private");
}

async fn stop_button_denies_next_tool_call_of_alert_turn<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.set_env("SLUICE_PROGRESS_AFTER", "0s");
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut session = alerts.webhook.start_session().await;
    let event = alerts.receive_alert(&mut session, "DiskFull").await;
    let queued_event = alerts.receive_alert(&mut session, "HighLoad").await;
    let turn = Turn::for_plugin(&session, "webhook", "1");
    turn.run_hooks("UserPromptSubmit", json!({ "prompt": format_channel_tag("webhook", &event) })).await;
    turn.run_hooks("UserPromptSubmit", json!({ "prompt": format_channel_tag("webhook", &queued_event) })).await;
    bot.fake.click_button(OWNER, &bot.wait_for_message("Working for").await, "Stop");
    let output = wait_for_value("a denial", async || Some(turn.run_bash().await).filter(|it| !it.is_null())).await;
    assert_eq!(
        (&output["continue"], &output["hookSpecificOutput"]["permissionDecision"]),
        (&json!(false), &json!("deny"))
    );
    assert_eq!(turn.run_bash().await, output, "a parallel call is denied too");
    bot.wait_for_message("Stopped.").await;
    turn.run_hooks("UserPromptSubmit", json!({ "prompt": "typed in the terminal" })).await;
    assert_eq!(turn.run_bash().await, Value::Null);
    assert_eq!(turn.run_hooks("Stop", json!({})).await, Value::Null, "the terminal's turn owes no reply");
}

async fn relayed_grant_ends_with_agent_session<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut session = alerts.webhook.start_session().await;
    let prompt = format_channel_tag("webhook", &alerts.receive_alert(&mut session, "DiskFull").await);
    let start_turn = async |session: &Session, id: &str| {
        let fields = json!({ "prompt": prompt, "session_id": id });
        Turn::for_plugin(session, "webhook", id).run_hooks("UserPromptSubmit", fields).await
    };
    start_turn(&session, "s1").await;
    send_permission_request(&session, "aaaaa", "df -h");
    let first_prompt = wait_for_prompt(&bot).await;
    bot.fake.click_button(OWNER, &first_prompt, "Allow for this session");
    assert_eq!(session.receive_message().await, make_verdict("aaaaa", "allow"));
    send_permission_request(&session, "bbbbb", "df -h");
    assert_eq!(session.receive_message().await, make_verdict("bbbbb", "allow"));

    start_turn(&session, "s2").await;
    send_permission_request(&session, "ccccc", "df -h");
    bot.wait_for_matching_message("a second prompt", |it| it.id != first_prompt.id && it.text.contains("df -h")).await;
}
