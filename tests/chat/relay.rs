//! Alerts to chat: a webhook sender with `--reply-to`, on the plugin route and under a scripted host.

use serde_json::{Value, json};
use sluice_fakes::{BotMessage, File, FileKind, Platform, UserMessage};
use sluice_host::event::Event;
use sluice_host::mcp::ServerMessage;

use super::{Bot, OWNER, UNPAIRED_USER};
use crate::support::{HostTurn, Session, assert_contains};
use crate::webhook::{WebhookFixture, expect_accepted};

test_all_platforms!(
    reply_to_is_refused_for_chat_that_is_not_allowed,
    answers_are_threaded_by_alert_and_chat_reply_continues_conversation,
    answer_waits_for_platform_process,
    permission_request_is_answered_from_chat,
    host_turn_shows_progress_prompt_and_answer,
    prompt_closes_when_webhook_is_killed,
    stop_button_and_stop_reply_reach_host_of_relayed_turn,
    attachment_of_chat_reply_reaches_conversation,
);

/// A webhook whose sender `alerts` replies to the owner.
pub(super) struct Alerts {
    pub webhook: WebhookFixture,
    token: String,
}

fn create_webhook<P: Platform>(bot: &Bot<P>) -> WebhookFixture {
    let mut webhook = WebhookFixture::new(&["--coalesce", "off"]);
    bot.env.iter().filter(|(key, _)| *key != "HOME").for_each(|(key, value)| webhook.set_env(key, value));
    webhook
}

impl Alerts {
    pub async fn new<P: Platform>(bot: &Bot<P>) -> Self {
        let (webhook, target) = (create_webhook(bot), format!("{}:{}", P::NAME, P::get_user_id(OWNER)));
        let token = webhook.run(&["access", "add", "alerts", "--scheme", "alertmanager", "--reply-to", &target]).await;
        Self { webhook, token }
    }

    async fn start_host(&self) -> Session {
        let host = self.webhook.build_session().with_extension(4).start().await;
        self.webhook.wait_until_listening().await;
        host
    }

    async fn post_alert(&self, name: &str) {
        let labels = json!({ "alertname": name });
        let body = json!({
            "version": "4", "groupKey": name, "status": "firing", "groupLabels": labels, "commonLabels": labels,
            "externalURL": "https://alerts.example/",
            "alerts": [{ "status": "firing", "labels": labels, "generatorURL": "https://alerts.example/graph" }],
        });
        expect_accepted(self.webhook.post_unauthenticated("/hook/alerts").bearer_auth(&self.token).json(&body)).await;
    }

    pub async fn receive_alert(&self, session: &mut Session, name: &str) -> Event {
        self.post_alert(name).await;
        session.receive_event().await
    }
}

async fn answer_event<P: Platform>(bot: &Bot<P>, session: &Session, event: &Event, text: &str) -> BotMessage {
    session.call_tool("reply", json!({ "chat_id": event.get("chat_id"), "text": text })).await;
    bot.wait_for_message(text).await
}

fn get_thread_root(message: &BotMessage) -> Option<&String> {
    message.reply_to.as_ref().or(message.thread.as_ref())
}

pub(super) async fn wait_for_prompt<P: Platform>(bot: &Bot<P>) -> BotMessage {
    bot.wait_for_matching_message("a prompt", |message| message.buttons.iter().any(|(label, _)| label == "Deny")).await
}

fn make_approval() -> Value {
    json!({ "tool_name": "Bash", "description": "Check", "input": { "command": "df -h" }, "offered_rule": null })
}

async fn reply_to_is_refused_for_chat_that_is_not_allowed<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let webhook = create_webhook(&bot);
    let stranger = format!("{}:{}", P::NAME, P::get_direct_chat_id(UNPAIRED_USER));
    for (target, expected) in [(&*stranger, "is not allowed"), ("fax:1", "sluice-fax is not installed")] {
        let output = webhook.try_run(&["access", "add", "alerts", "--reply-to", target]).await;
        assert_eq!((output.code, &*output.stdout), (Some(1), ""));
        assert_contains(&output.stderr, expected);
    }
}

async fn answers_are_threaded_by_alert_and_chat_reply_continues_conversation<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut chat_session, alerts) = (bot.start_session().await, Alerts::new(&bot).await);
    let mut session = alerts.webhook.start_session().await;
    let disk_event = alerts.receive_alert(&mut session, "DiskFull").await;
    let memory_event = alerts.receive_alert(&mut session, "MemoryLow").await;
    let first = answer_event(&bot, &session, &disk_event, "first answer").await;
    let other = answer_event(&bot, &session, &memory_event, "other answer").await;
    let second = answer_event(&bot, &session, &disk_event, "second answer").await;
    assert_contains(first.text.lines().next().unwrap(), "DiskFull");
    assert_contains(&first.text, "https://alerts.example/");
    assert_contains(other.text.lines().next().unwrap(), "MemoryLow");
    assert_eq!([&first, &other, &second].map(get_thread_root), [None, None, Some(&first.id)]);

    let follow_up = UserMessage::direct::<P>(OWNER, "what about db1?");
    bot.fake.send_message(UserMessage { reply_to: Some(first.id), ..follow_up });
    let event = session.receive_event().await;
    assert_contains(&event.content, "what about db1?");
    assert_eq!(event.get("chat_id"), disk_event.get("chat_id"));
    assert_contains(&answer_event(&bot, &session, &event, "third answer").await.text, "DiskFull");
    bot.assert_no_pending_events(&mut chat_session).await;
}

async fn answer_waits_for_platform_process<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let alerts = Alerts::new(&bot).await;
    let mut session = alerts.webhook.start_session().await;
    let event = alerts.receive_alert(&mut session, "DiskFull").await;
    session.call_tool("reply", json!({ "chat_id": event.get("chat_id"), "text": "late answer" })).await;
    session.kill().await;
    bot.wait_for_status("1 outbound message").await;
    let _listener = bot.spawn_listener();
    bot.wait_for_message("late answer").await;
}

async fn permission_request_is_answered_from_chat<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut session = alerts.webhook.start_session().await;
    alerts.receive_alert(&mut session, "DiskFull").await;
    let request = json!({ "request_id": "abcde", "tool_name": "Bash", "input_preview": r#"{"command":"df -h"}"# });
    session.server.notify("notifications/claude/channel/permission_request", request);
    let prompt = wait_for_prompt(&bot).await;
    assert!(prompt.text.contains("DiskFull") && prompt.text.contains("df -h"), "{}", prompt.text);
    assert!(prompt.buttons.iter().map(|(label, _)| label).eq(["Allow", "Deny"]), "no hook has named the session");
    bot.fake.click_button(OWNER, &prompt, "Allow");
    let ServerMessage::Verdict(verdict) = session.receive_message().await else { panic!("expected a verdict") };
    assert_eq!(json!(verdict), json!({ "request_id": "abcde", "behavior": "allow" }));
}

async fn host_turn_shows_progress_prompt_and_answer<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.set_env("SLUICE_PROGRESS_AFTER", "0s");
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut host = alerts.start_host().await;
    alerts.post_alert("DiskFull").await;
    let turn = HostTurn::start(&mut host).await;
    turn.send_event(json!({ "type": "tool_started", "call_id": "1", "tool_name": "Grep", "summary": null }));
    let status = bot.wait_for_message("Grep").await;
    assert_contains(&status.text, "DiskFull");

    let approve = async { bot.fake.click_button(OWNER, &wait_for_prompt(&bot).await, "Allow") };
    let (response, ()) = tokio::join!(turn.send_request("approval", make_approval()), approve);
    assert_eq!(response["is_allowed"], true);
    turn.end(json!("completed"), "The disk is **fine**").await;
    assert_eq!(get_thread_root(&bot.wait_for_message("The disk is fine").await), Some(&status.id));
}

async fn prompt_closes_when_webhook_is_killed<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut host = alerts.start_host().await;
    alerts.post_alert("DiskFull").await;
    let turn = HostTurn::start(&mut host).await;
    let prompt = tokio::select! {
        response = turn.send_request("approval", make_approval()) => panic!("unexpected response {response}"),
        prompt = wait_for_prompt(&bot) => prompt,
    };
    host.kill().await;
    bot.wait_until_prompt_closed(&prompt).await;
    assert_contains(&bot.wait_for_message("its session ended").await.text, "DiskFull");
}

async fn stop_button_and_stop_reply_reach_host_of_relayed_turn<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    bot.set_env("SLUICE_PROGRESS_AFTER", "0s");
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut host = alerts.start_host().await;
    let event = alerts.receive_alert(&mut host, "DiskFull").await;
    let turn = HostTurn::new(&host, &event);
    turn.report_start().await;
    let status = bot.wait_for_message("Working for").await;
    // The status message is stored before its first edit.
    turn.send_event(json!({ "type": "tool_started", "call_id": "1", "tool_name": "Grep", "summary": null }));
    bot.wait_for_message("Grep").await;
    let mut expect_stop = async || {
        let ServerMessage::Command { id, request } = host.receive_message().await else { panic!("expected a command") };
        assert_eq!((&*request.name, Some(&*request.chat_id)), ("stop", event.get("chat_id")));
        host.server.respond(&id, json!({ "handled": { "text": "", "choices": [] } }));
    };
    bot.fake.click_button(OWNER, &status, "Stop");
    expect_stop().await;
    let command = UserMessage::direct::<P>(OWNER, &format!("{}stop", P::COMMAND_PREFIX));
    bot.fake.send_message(UserMessage { reply_to: Some(status.id), ..command });
    expect_stop().await;
    turn.end(json!("cancelled"), "").await;
    bot.wait_for_message("Stopped.").await;
}

async fn attachment_of_chat_reply_reaches_conversation<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (_listener, alerts) = (bot.start_listener().await, Alerts::new(&bot).await);
    let mut session = alerts.webhook.start_session().await;
    let alert = alerts.receive_alert(&mut session, "DiskFull").await;
    let first = answer_event(&bot, &session, &alert, "first answer").await;
    // The first message is stored before the second is sent.
    answer_event(&bot, &session, &alert, "second answer").await;
    let files = [(FileKind::Document, "df.txt", "attachment_path"), (FileKind::Photo, "graph.png", "image_path")];
    for (kind, name, key) in files {
        let file = Some(File { kind, name: name.into(), bytes: name.into() });
        let message =
            UserMessage { file, reply_to: Some(first.id.clone()), ..UserMessage::direct::<P>(OWNER, "see this") };
        bot.fake.send_message(message);
        let event = session.receive_event().await;
        assert_eq!((&*event.content, event.get("chat_id")), ("see this", alert.get("chat_id")));
        assert!(std::path::Path::new(&event.meta[key]).starts_with(&alerts.webhook.state_directory), "{event:?}");
        assert_eq!(std::fs::read_to_string(&event.meta[key]).unwrap(), name);
    }
}
