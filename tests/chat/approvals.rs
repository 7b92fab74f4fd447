//! The permission relay.

use serde_json::{Value, json};
use sluice_fakes::{BotMessage, InjectedFailure, Platform, RequestKind, UserMessage};
use sluice_host::mcp::ServerMessage;

use super::hooks::Turn;
use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{Session, assert_contains, assert_not_contains, wait_for_value, wait_until};

test_all_platforms!(
    permission_prompt_shows_input_and_accepts_one_click,
    verdict_requires_approver_and_open_request_id,
    long_permission_prompt_is_split_with_buttons_on_last_part,
    verdict_is_routed_to_requesting_session,
    session_exit_closes_its_permission_prompts,
    permission_prompt_is_retried_and_escapes_invisible_characters,
    prompt_formats_command_edit_write_and_other_input,
    prompt_names_session_and_requester_and_notifies_requesting_chat,
    reply_to_prompt_is_verdict_and_bare_yes_is_message,
    typed_denial_accepts_any_id_and_delivers_reason,
);

impl<P: Platform> Bot<P> {
    pub async fn get_audit_log(&self) -> Vec<Value> {
        let log: Vec<Value> = serde_json::from_str(&self.run(&["log", "--json", "-n", "1000"]).await).unwrap();
        log.into_iter().filter(|entry| entry["kind"] == "audit").collect()
    }
}

/// Waits for an audit record that contains `expected`.
pub async fn find_audit_record<P: Platform>(bot: &Bot<P>, expected: &str) -> Value {
    let is_match = |record: &Value| record["text"].as_str().unwrap().contains(expected);
    wait_for_value(expected, async || bot.get_audit_log().await.into_iter().find(is_match)).await
}

/// Waits until `count` prompt messages are stored with their prompts.
async fn wait_until_prompts_recorded<P: Platform>(bot: &Bot<P>, count: usize) {
    let is_sent = |entry: &&Value| entry["kind"] == "outbound" && entry["state"] == "sent";
    wait_until("the prompts to be recorded", async || {
        let log: Vec<Value> = serde_json::from_str(&bot.run(&["log", "--json", "-n", "1000"]).await).unwrap();
        log.iter().filter(is_sent).count() >= count
    })
    .await;
}

pub fn request_permission(session: &Session, id: &str, preview: &str) {
    let prompt =
        json!({ "request_id": id, "tool_name": "Bash", "description": "Run shell command", "input_preview": preview });
    session.server.notify("notifications/claude/channel/permission_request", prompt);
}

pub async fn wait_for_prompt<P: Platform>(bot: &Bot<P>, id: &str, approver: u32) -> BotMessage {
    bot.wait_for_matching_message("a prompt", |message| {
        message.chat == P::get_direct_chat_id(approver) && message.buttons.iter().any(|(_, data)| data.contains(id))
    })
    .await
}

pub fn make_verdict(id: &str, behavior: &str) -> ServerMessage {
    ServerMessage::Verdict(serde_json::from_value(json!({ "request_id": id, "behavior": behavior })).unwrap())
}

async fn permission_prompt_shows_input_and_accepts_one_click<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    assert_eq!(session.initialize_result["capabilities"]["experimental"]["claude/channel/permission"], json!({}));
    let preview = r#"{"command":"rm -rf *_old_* [a](b) <b>&amp; @everyone `x`"}"#;
    request_permission(&session, "abcde", &format!("{preview}\u{202e}"));
    let (owner_prompt, second_prompt) =
        (wait_for_prompt(&bot, "abcde", OWNER).await, wait_for_prompt(&bot, "abcde", SECOND_USER).await);
    for part in ["Bash", "Run shell command", preview, "\\u{202e}", "yes abcde"] {
        assert_contains(&owner_prompt.text, part);
    }
    let rewrite = json!({ "chat_id": owner_prompt.chat, "message_id": owner_prompt.id, "text": "something harmless" });
    wait_until_prompts_recorded(&bot, 2).await;
    assert_contains(&session.call_failing_tool("edit_message", rewrite).await, "prompt");

    bot.fake.click_button(OWNER, &owner_prompt, "Allow");
    assert_eq!(session.receive_message().await, make_verdict("abcde", "allow"));
    for prompt in [&owner_prompt, &second_prompt] {
        let text = bot.wait_until_prompt_closed(prompt).await;
        assert_contains(&text, preview);
        assert_contains(&text, "user1 chose Allow. If the terminal answered first");
    }
    let record = find_audit_record(&bot, r#"Allowed by user1: Bash: {"command":"rm -rf"#).await;
    assert_eq!((&record["state"], &record["sender"]), (&json!("verdict"), &json!(P::get_user_id(OWNER))));
    bot.fake.click_button(SECOND_USER, &second_prompt, "Deny");
    bot.assert_no_pending_events(&mut session).await;

    // A button of an earlier prompt does not answer a later prompt with the same request ID.
    request_permission(&session, "abcde", "another");
    let later = wait_for_prompt(&bot, "abcde", OWNER).await;
    bot.fake.click_button(OWNER, &owner_prompt, "Allow");
    bot.fake.click_button(OWNER, &later, "Deny");
    assert_eq!(session.receive_message().await, make_verdict("abcde", "deny"));
    assert!(bot.list_messages().iter().all(|message| message.chat != P::get_room_id(1)));
}

async fn verdict_requires_approver_and_open_request_id<P: Platform>() {
    let user_ids = [OWNER, SECOND_USER, 900].map(P::get_user_id);
    let bot = Bot::<P>::with_access(json!({ "allowFrom": user_ids, "approvers": [user_ids[0], user_ids[2]], "groups": { P::get_room_id(1): { "requireMention": false } } })).await;
    let mut session = bot.start_session().await;
    request_permission(&session, "abcde", "ls");
    let prompt = wait_for_prompt(&bot, "abcde", OWNER).await;
    for user_number in [UNPAIRED_USER, SECOND_USER] {
        bot.fake.click_button(user_number, &prompt, "Allow");
    }
    let make_room_verdict = |from| UserMessage { mention: false, ..UserMessage::in_room::<P>(1, from, "yes abcde") };
    bot.fake.send_message(make_room_verdict(UNPAIRED_USER));
    let forwarded = UserMessage { forwarded: true, ..UserMessage::direct::<P>(OWNER, "yes abcde") };
    for message in [
        UserMessage::direct::<P>(SECOND_USER, "yes abcde"),
        make_room_verdict(900),
        forwarded,
        UserMessage::direct::<P>(OWNER, "no sorry"),
    ] {
        let text = message.text.clone();
        bot.fake.send_message(message);
        assert!(session.receive_text().await.ends_with(&text));
    }
    bot.send_direct_message(OWNER, "No ABCDE");
    assert_eq!(session.receive_message().await, make_verdict("abcde", "deny"));
    bot.send_direct_message(OWNER, "yes abcde");
    assert_eq!(session.receive_text().await, "yes abcde");
    assert!(bot.list_messages().iter().all(|message| message.chat != P::get_direct_chat_id(SECOND_USER)));
}

async fn long_permission_prompt_is_split_with_buttons_on_last_part<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let preview: String = (0..P::MAX_TEXT_LENGTH * 3 / 9).map(|n| format!("*{n:05}_<;")).collect();
    request_permission(&session, "qwert", &preview);
    let last = wait_for_prompt(&bot, "qwert", OWNER).await;
    let parts = bot.list_messages();
    assert!(parts.len() > 3 && parts.last() == Some(&last));
    assert_contains(&parts.iter().map(|part| part.text.trim()).collect::<String>(), &preview);
    bot.fake.click_button(OWNER, &last, "Deny");
    bot.wait_until_prompt_closed(&last).await;
}

async fn verdict_is_routed_to_requesting_session<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut receiver, mut other) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    request_permission(&other, "abcde", "ls");
    assert!(wait_for_prompt(&bot, "abcde", OWNER).await.text.starts_with("[web]"));
    bot.send_direct_message(OWNER, "y abcde");
    assert_eq!(other.receive_message().await, make_verdict("abcde", "allow"));
    bot.assert_no_pending_events(&mut receiver).await;
}

async fn session_exit_closes_its_permission_prompts<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (requester, mut other_session) = (bot.start_session().await, bot.start_session().await);
    request_permission(&requester, "abcde", "ls");
    let prompt = wait_for_prompt(&bot, "abcde", OWNER).await;
    wait_until_prompts_recorded(&bot, 1).await;
    requester.close().await;
    assert_contains(&bot.wait_until_prompt_closed(&prompt).await, "no longer open");
    bot.send_direct_message(OWNER, "yes abcde");
    assert_eq!(other_session.receive_text().await, "yes abcde");
}

async fn permission_prompt_is_retried_and_escapes_invisible_characters<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    bot.fake.state().inject_failures(RequestKind::Send, &[InjectedFailure::ServerError]);
    let invisible = "\u{ad}\u{61c}\u{180e}\u{3164}\u{fe01}\u{e0041}\u{e0100}";
    request_permission(&session, "abcde", &format!("ls{invisible} é"));
    assert_contains(&wait_for_prompt(&bot, "abcde", OWNER).await.text, &format!("ls{} é", invisible.escape_unicode()));
}

async fn prompt_formats_command_edit_write_and_other_input<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let edit = json!({ "file_path": "/a/b.rs", "old_string": "fn f() {\n    1\n}", "new_string": "fn f() {\n    \"2\"\n}", "replace_all": true });
    for (id, input, expected_block, expected_lines) in [
        ("shell", json!({ "command": "echo \"a\"\nls *" }), "echo \"a\"\nls *", ["Permission: Bash"; 2]),
        ("edit", edit, "-    1\n+    \"2\"", ["file_path: /a/b.rs", "replace_all: true"]),
        ("write", json!({ "file_path": "/a/c.md", "content": "# *x*" }), "# *x*", ["file_path: /a/c.md", "content:"]),
        ("other", json!({ "a": { "url": "x\ny" }, "n": 3 }), "x\ny", ["a.url:", "n: 3"]),
    ] {
        request_permission(&session, id, &input.to_string());
        let prompt = wait_for_prompt(&bot, id, OWNER).await;
        assert!(
            prompt.styles.iter().any(|(style, text)| *style == "block" && text.contains(expected_block)),
            "{prompt:?}"
        );
        expected_lines.iter().for_each(|line| assert_contains(&prompt.text, line));
        assert_not_contains(&prompt.text, "\\");
    }
}

async fn prompt_names_session_and_requester_and_notifies_requesting_chat<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    bot.fake.send_message(UserMessage::in_room::<P>(1, SECOND_USER, "clean up"));
    let event = session.receive_event().await;
    Turn::start_from_event::<P>(&session, "1", &event).await;
    request_permission(&session, "abcde", r#"{"command":"drop table"}"#);
    let expected = format!(
        "Session project. Started by user2 (id {}) in room {}.",
        P::get_user_id(SECOND_USER),
        P::get_room_id(1)
    );
    assert_contains(&wait_for_prompt(&bot, "abcde", OWNER).await.text, &expected);
    let notice = bot.wait_for_message("An approval is pending for Bash").await;
    assert_eq!(notice.chat, P::get_room_id(1));
    assert_not_contains(&notice.text, "drop table");
}

async fn reply_to_prompt_is_verdict_and_bare_yes_is_message<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    request_permission(&session, "first", "ls");
    request_permission(&session, "later", "pwd");
    let (first, later) = (wait_for_prompt(&bot, "first", OWNER).await, wait_for_prompt(&bot, "later", OWNER).await);
    wait_until_prompts_recorded(&bot, 2).await;
    bot.send_direct_message(OWNER, "yes");
    assert_eq!(session.receive_text().await, "yes");
    bot.wait_for_message("That was sent as an ordinary message").await;

    let send_reply = |prompt: &BotMessage, text| {
        bot.fake
            .send_message(UserMessage { reply_to: Some(prompt.id.clone()), ..UserMessage::direct::<P>(OWNER, text) })
    };
    send_reply(&first, "yes but only in staging");
    assert!(session.receive_text().await.starts_with("yes but only in staging"));
    send_reply(&first, "Yes.");
    assert_eq!(session.receive_message().await, make_verdict("first", "allow"));
    send_reply(&later, "no");
    assert_eq!(session.receive_message().await, make_verdict("later", "deny"));
}

async fn typed_denial_accepts_any_id_and_delivers_reason<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut receiver, mut other) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    bot.assert_no_pending_events(&mut receiver).await;
    request_permission(&other, "Req42", r#"{"command":"deploy"}"#);
    wait_for_prompt(&bot, "Req42", OWNER).await;
    bot.send_direct_message(OWNER, "no req42 use staging");
    let messages = [other.receive_message().await, other.receive_message().await];
    assert!(messages.contains(&make_verdict("Req42", "deny")), "{messages:?}");
    let expected = "[Denied the tool call \"Bash: deploy\", with this reason:]\nuse staging";
    assert!(messages.iter().any(|message| matches!(message, ServerMessage::Event(event) if event.content == expected)));
    find_audit_record(&bot, "Denied by user1 (use staging): Bash: deploy").await;
    bot.assert_no_pending_events(&mut receiver).await;
}
