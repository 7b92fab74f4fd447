//! Approvals under the host extension, and "Allow for this session" on both routes.

use serde_json::{Value, json};
use sluice_fakes::Platform;

use super::approvals::{find_audit_record, make_verdict, request_permission, wait_for_prompt};
use super::hooks::Turn;
use super::host::start_scripted_host;
use super::{Bot, OWNER, SECOND_USER};
use crate::support::{Session, assert_contains, run_with_timeout};

test_all_platforms!(
    grant_covers_only_identical_input_of_its_session,
    incomplete_preview_offers_no_grant,
    grant_requires_known_session_and_ends_with_it,
    session_start_hook_enables_grant_for_doubly_encoded_preview,
    grant_ends_on_revocation_or_loss_of_approver_role,
    host_grant_covers_offered_rule_until_agent_session_changes,
    host_denial_carries_reason,
    host_approval_without_approver_or_with_oversized_input_is_denied,
);

const GRANT_LABEL: &str = "Allow for this session";
const TEST_PREVIEW: &str = r#"{"command":"cargo test"}"#;

/// Runs the hook that precedes a permission request, which names the agent's session.
async fn report_agent_session<P: Platform>(session: &Session, session_id: &str) {
    Turn::new::<P>(session, "1")
        .run_hooks("PreToolUse", json!({ "tool_name": "Bash", "session_id": session_id }))
        .await;
}

async fn assert_no_grant_offer<P: Platform>(bot: &Bot<P>, session: &Session, id: &str, preview: &str) {
    request_permission(session, id, preview);
    let prompt = wait_for_prompt(bot, id, OWNER).await;
    assert!(prompt.buttons.iter().map(|(label, _)| label).eq(["Allow", "Deny"]), "{id}");
}

async fn grant_test_command<P: Platform>(bot: &Bot<P>, session: &mut Session, id: &str, approver: u32) {
    request_permission(session, id, TEST_PREVIEW);
    let prompt = wait_for_prompt(bot, id, approver).await;
    assert_contains(&prompt.text, "covers only calls with exactly this input");
    bot.fake.click_button(approver, &prompt, GRANT_LABEL);
    assert_eq!(session.receive_message().await, make_verdict(id, "allow"));
}

/// Sends an approval request for `command` in the owner's chat, and returns the response.
async fn request_approval<P: Platform>(host: &Session, agent_session: &str, command: &str) -> Value {
    let approval = json!({ "tool_name": "Bash", "description": "", "input": { "command": command }, "offered_rule": "Bash(cargo test:*)" });
    let params = json!({ "turn_id": "t", "session_id": agent_session, "chat_id": P::get_direct_chat_id(OWNER), "event_id": null, "approval": approval });
    run_with_timeout("a verdict", host.server.request("sluice/turn", params)).await.unwrap()
}

async fn press_prompt_button<P: Platform>(bot: &Bot<P>, command: &str, label: &str) -> String {
    let prompt = bot
        .wait_for_matching_message(command, |message| message.text.contains(command) && !message.buttons.is_empty())
        .await;
    bot.fake.click_button(OWNER, &prompt, label);
    prompt.text
}

async fn grant_covers_only_identical_input_of_its_session<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (mut api, web) = (bot.start_session_in("api").await, bot.start_session_in("web").await);
    for session in [&api, &web] {
        report_agent_session::<P>(session, "s1").await;
    }
    grant_test_command(&bot, &mut api, "first", OWNER).await;
    for id in ["again", "third"] {
        request_permission(&api, id, TEST_PREVIEW);
        assert_eq!(api.receive_message().await, make_verdict(id, "allow"));
    }
    assert_eq!(bot.list_messages().len(), 1);
    assert_eq!(find_audit_record(&bot, "Allowed by grant 1 of user1: Bash: cargo test").await["state"], "verdict");

    request_permission(&api, "other", r#"{"command":"cargo test --release"}"#);
    request_permission(&web, "webid", TEST_PREVIEW);
    for id in ["other", "webid"] {
        wait_for_prompt(&bot, id, OWNER).await;
    }
    api.close().await;
    let restarted = bot.start_session_in("api").await;
    report_agent_session::<P>(&restarted, "s1").await;
    request_permission(&restarted, "fresh", TEST_PREVIEW);
    wait_for_prompt(&bot, "fresh", OWNER).await;
    bot.send_owner_command("permissions");
    bot.wait_for_message("Nothing is allowed").await;
}

async fn incomplete_preview_offers_no_grant<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    report_agent_session::<P>(&session, "s1").await;
    for (id, preview) in [
        ("masked", r#"{"command":"curl -H [REDACTED]"}"#),
        ("elided", r#"{"command":"a\n⋯ 70 code points elided ⋯\nz"}"#),
        ("cutoff", r#"{"command":"echo aaa"#),
        ("outer", r#""{\"command\":\"echo aaa"#),
        ("inner", r#""{\"command\":\"echo aaa""#),
        ("nested", r#""{\"command\":\"echo \u2026\"}""#),
    ] {
        assert_no_grant_offer(&bot, &session, id, preview).await;
    }
}

async fn grant_requires_known_session_and_ends_with_it<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    assert_no_grant_offer(&bot, &session, "nohook", TEST_PREVIEW).await;
    report_agent_session::<P>(&session, "s1").await;
    grant_test_command(&bot, &mut session, "first", OWNER).await;
    report_agent_session::<P>(&session, "s2").await;
    request_permission(&session, "cleared", TEST_PREVIEW);
    wait_for_prompt(&bot, "cleared", OWNER).await;
}

/// CodeBuddy Code runs only command hooks, and encodes its preview twice.
async fn session_start_hook_enables_grant_for_doubly_encoded_preview<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    let run_hook = async |session_id: &str| {
        let input = json!({ "hook_event_name": "SessionStart", "session_id": session_id });
        let output = bot.run_with_input(&["hook"], input.to_string()).await;
        assert_eq!((output.code, &*output.stdout), (Some(0), ""));
    };
    let preview = json!(r#"{"command":"cargo test","command":"rm x"}"#).to_string();
    run_hook("s1").await;
    request_permission(&session, "first", &preview);
    let prompt = wait_for_prompt(&bot, "first", OWNER).await;
    assert!(prompt.text.contains("cargo test") && prompt.text.contains("rm x") && !prompt.text.contains('{'));
    bot.fake.click_button(OWNER, &prompt, GRANT_LABEL);
    assert_eq!(session.receive_message().await, make_verdict("first", "allow"));
    request_permission(&session, "again", &preview);
    assert_eq!(session.receive_message().await, make_verdict("again", "allow"));
    request_permission(&session, "other", &json!(r#"{"command":"rm x"}"#).to_string());
    wait_for_prompt(&bot, "other", OWNER).await;
    run_hook("s2").await;
    request_permission(&session, "cleared", &preview);
    wait_for_prompt(&bot, "cleared", OWNER).await;
}

async fn grant_ends_on_revocation_or_loss_of_approver_role<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let mut session = bot.start_session().await;
    report_agent_session::<P>(&session, "s1").await;
    grant_test_command(&bot, &mut session, "first", OWNER).await;
    bot.send_owner_command("permissions");
    let list = bot.wait_for_message("1. Bash: cargo test (in project, by user1)").await;
    bot.fake.click_button(OWNER, &list, "Revoke 1");
    find_audit_record(&bot, "user1 revoked grant 1: Bash: cargo test").await;

    grant_test_command(&bot, &mut session, "again", SECOND_USER).await;
    bot.run(&["access", "set", "approvers", &P::get_user_id(OWNER)]).await;
    request_permission(&session, "third", TEST_PREVIEW);
    wait_for_prompt(&bot, "third", OWNER).await;
    bot.send_direct_message(SECOND_USER, "!permissions");
    bot.wait_for_message("Only an approver can manage permissions").await;
}

async fn host_grant_covers_offered_rule_until_agent_session_changes<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    let (response, text) = tokio::join!(
        request_approval::<P>(&host, "s1", "cargo test -p a"),
        press_prompt_button(&bot, "cargo test -p a", GRANT_LABEL)
    );
    assert_contains(&text, "covers every call that matches: Bash(cargo test:*)");
    assert_eq!(response, json!({ "is_allowed": true, "grants_rule": true, "reason": null }));
    assert_eq!(request_approval::<P>(&host, "s1", "cargo test -p b").await["is_allowed"], true);
    for (agent_session, command) in [("s1", "cargo test; rm x"), ("s2", "cargo test -p c")] {
        let (response, _) = tokio::join!(
            request_approval::<P>(&host, agent_session, command),
            press_prompt_button(&bot, command, "Deny")
        );
        assert_eq!(response["is_allowed"], false, "{command}");
    }
    assert_eq!(host.drain_messages().await, []);
}

async fn host_denial_carries_reason<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut host = start_scripted_host(&bot).await;
    let (response, ()) = tokio::join!(request_approval::<P>(&host, "s1", "deploy"), async {
        let prompt = bot.wait_for_message("Or answer").await;
        let id = prompt.buttons[0].1.split(':').nth(1).unwrap();
        bot.send_direct_message(OWNER, &format!("no {id} use staging"));
    });
    assert_eq!(response, json!({ "is_allowed": false, "grants_rule": false, "reason": "use staging" }));
    bot.assert_no_pending_events(&mut host).await;
}

async fn host_approval_without_approver_or_with_oversized_input_is_denied<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let host = start_scripted_host(&bot).await;
    assert_eq!(request_approval::<P>(&host, "s1", &"x".repeat(100_001)).await["is_allowed"], false);
    bot.wait_for_message("was denied: its input is over 100000 bytes").await;
    bot.run(&["access", "set", "approvers", "[]"]).await;
    assert_eq!(request_approval::<P>(&host, "s1", "deploy").await["is_allowed"], false);
    bot.wait_for_message("The call to Bash was denied: no approver is available").await;
    find_audit_record(&bot, "Denied (no approver is available): Bash: deploy").await;
}
