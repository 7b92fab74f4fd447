//! The outbox: replies, files, prompts and notices survive outages and the exit of their process.

use std::fs;
use std::time::Duration;

use serde_json::json;
use sluice_fakes::{InjectedFailure, Platform, RequestKind};

use super::{Bot, OWNER, SECOND_USER};
use crate::support::{Session, assert_contains, run_with_timeout, wait_until};

test_all_platforms!(
    replies_during_outage_are_queued_and_sent_in_order,
    another_process_finishes_reply_and_file_of_killed_session,
    reply_with_lost_response_is_sent_once_or_logged_as_duplicate,
    refused_queued_edit_is_reported_to_chat,
    prompt_and_access_notice_survive_outage,
    answered_prompt_is_dropped_unsent,
    queued_reply_is_not_sent_after_access_is_removed,
    queued_reply_that_chat_refuses_is_shown_in_status,
    rate_limited_chat_delays_no_other_chat,
    queued_reply_does_not_answer_later_message,
);

const OUTAGE: &[RequestKind] = &[RequestKind::Send, RequestKind::Other];

impl<P: Platform> Bot<P> {
    /// Returns the state of each log entry of `kind`, oldest first.
    pub async fn list_log_states(&self, kind: &str) -> Vec<String> {
        let log: Vec<serde_json::Value> = serde_json::from_str(&self.run(&["log", "--json"]).await).unwrap();
        log.iter().filter(|entry| entry["kind"] == kind).map(|entry| entry["state"].as_str().unwrap().into()).collect()
    }

    pub async fn wait_for_outbound_states(&self, expected: &[&str]) {
        let description = format!("the outbound states {expected:?}");
        wait_until(&description, async || self.list_log_states("outbound").await == expected).await;
    }
}

async fn reply<P: Platform>(session: &Session, user: u32, text: &str) -> String {
    session.call_tool("reply", json!({ "chat_id": P::get_direct_chat_id(user), "text": text })).await
}

async fn request_permission(session: &Session) {
    let request = json!({ "request_id": "abcde", "tool_name": "Bash", "description": "List", "input_preview": "{}" });
    session.server.notify("notifications/claude/channel/permission_request", request);
}

async fn replies_during_outage_are_queued_and_sent_in_order<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    bot.fake.state().start_outage(OUTAGE);
    let (first, second) =
        tokio::join!(biased; reply::<P>(&session, OWNER, "first"), reply::<P>(&session, OWNER, "second"));
    assert!(first.starts_with("queued: ") && second.starts_with("queued: "), "{first}\n{second}");
    bot.wait_for_outbound_states(&["queued", "queued"]).await;
    bot.wait_for_status("2 outbound messages").await;

    bot.fake.state().end_outage();
    bot.wait_for_outbound_states(&["sent", "sent"]).await;
    assert!(bot.list_messages().iter().map(|message| &message.text).eq(["first", "second"]));
}

async fn another_process_finishes_reply_and_file_of_killed_session<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let _listener = bot.start_listener().await;
    let session = bot.start_session().await;
    let path = bot.ensure_directory("project").join("report.txt");
    fs::write(&path, "original").unwrap();
    bot.fake.state().start_outage(OUTAGE);
    session
        .call_tool("reply", json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "report", "files": [path] }))
        .await;
    session.kill().await;
    fs::remove_file(path).unwrap();

    bot.fake.state().end_outage();
    bot.wait_for_outbound_states(&["sent"]).await;
    let messages = bot.list_messages();
    assert_eq!((messages.len(), &*messages[0].text), (2, "report"));
    assert_eq!(messages[1].file, Some(("report.txt".into(), "original".into())));
    let count_copies = || fs::read_dir(bot.state_directory.join("outbox")).unwrap().count();
    wait_until("the copy to be deleted", async || count_copies() == 0).await;
}

async fn reply_with_lost_response_is_sent_once_or_logged_as_duplicate<P: Platform>() {
    use InjectedFailure::{Hang, LostResponse};
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let path = bot.ensure_directory("project").join("report.txt");
    fs::write(&path, "report").unwrap();
    let arguments = json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "same text", "files": [path] });
    // The first attempts of the second reply have no effect, and must not be mistaken for the first reply.
    for (failure, states) in [(LostResponse, &["sent"][..]), (Hang(Duration::ZERO), &["sent", "sent"])] {
        let is_repeated = P::NAME != "slack" || failure != LostResponse;
        let part_failures = [failure].into_iter().chain(is_repeated.then_some(InjectedFailure::None));
        bot.fake.state().inject_failures(RequestKind::Send, &Vec::from_iter(part_failures).repeat(2));
        session.call_tool("reply", arguments.clone()).await;
        bot.wait_for_outbound_states(states).await;
    }
    let is_telegram = P::NAME == "telegram";
    assert_eq!(bot.list_messages().len(), if is_telegram { 6 } else { 4 });
    assert_eq!(bot.run(&["log"]).await.contains("may appear twice"), is_telegram);
}

async fn refused_queued_edit_is_reported_to_chat<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    reply::<P>(&session, OWNER, "original").await;
    bot.wait_for_outbound_states(&["sent"]).await;
    let original = bot.list_messages().remove(0);
    // The edit waits behind this reply.
    bot.fake.state().start_outage(&[RequestKind::Send]);
    let edit = json!({ "chat_id": original.chat, "message_id": original.id, "text": "edited" });
    let queue_edit = async {
        bot.wait_for_outbound_states(&["sent", "queued"]).await;
        assert_contains(&session.call_tool("edit_message", edit).await, "queued: ");
    };
    tokio::join!(reply::<P>(&session, OWNER, "second"), queue_edit);
    bot.fake.state().inject_failures(RequestKind::Other, &[InjectedFailure::Forbidden]);
    bot.fake.state().end_outage();
    assert_contains(&bot.wait_for_message("was not sent completely").await.text, "\"edited\"");
    bot.wait_for_outbound_states(&["sent", "sent", "failed", "sent"]).await;
}

async fn prompt_and_access_notice_survive_outage<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    bot.fake.state().start_outage(OUTAGE);
    request_permission(&session).await;
    bot.wait_for_outbound_states(&["queued"]).await;
    bot.run(&["access", "allow", &P::get_user_id(SECOND_USER)]).await;
    bot.wait_for_outbound_states(&["queued", "queued"]).await;
    let state = bot.fake.state();
    run_with_timeout("retries", state.wait_for(|state| (state.outage_request_count > 6).then_some(()))).await;

    state.end_outage();
    bot.wait_for_message("Access has changed").await;
    let prompt = bot.wait_for_matching_message("the prompt", |message| !message.buttons.is_empty()).await;
    bot.fake.click_button(OWNER, &prompt, "Allow");
    bot.wait_until_prompt_closed(&prompt).await;
}

async fn answered_prompt_is_dropped_unsent<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    bot.fake.state().start_outage(&[RequestKind::Send]);
    request_permission(&session).await;
    bot.wait_for_outbound_states(&["queued"]).await;
    bot.send_direct_message(OWNER, "yes abcde");
    bot.wait_for_outbound_states(&["dropped"]).await;

    bot.fake.state().end_outage();
    reply::<P>(&session, OWNER, "done").await;
    assert!(bot.list_messages().iter().map(|message| &message.text).eq(["done"]));
}

async fn queued_reply_is_not_sent_after_access_is_removed<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let session = bot.start_session().await;
    bot.fake.state().start_outage(&[RequestKind::Send]);
    reply::<P>(&session, SECOND_USER, "private").await;
    bot.run(&["access", "remove", &P::get_user_id(SECOND_USER)]).await;
    assert_contains(&bot.wait_for_log("is not allowed").await, "failed");
    bot.fake.state().end_outage();
    reply::<P>(&session, OWNER, "sentinel").await;
    assert!(bot.list_messages().iter().all(|message| message.chat != P::get_direct_chat_id(SECOND_USER)));
}

async fn queued_reply_that_chat_refuses_is_shown_in_status<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    // The second rejection is for the notice of the failure.
    let rate_limit = InjectedFailure::RateLimit(Duration::from_secs(6));
    let failures = [rate_limit, InjectedFailure::Forbidden, InjectedFailure::Forbidden];
    bot.fake.state().inject_failures(RequestKind::Send, &failures);
    assert_contains(&reply::<P>(&session, OWNER, "refused").await, "queued: ");
    bot.wait_for_status("2 outbound messages failed").await;
}

async fn rate_limited_chat_delays_no_other_chat<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let session = bot.start_session().await;
    bot.fake.state().inject_failures(RequestKind::Send, &[InjectedFailure::RateLimit(Duration::from_secs(600))]);
    assert_contains(&reply::<P>(&session, SECOND_USER, "delayed").await, "queued: rate-limited");
    reply::<P>(&session, OWNER, "immediate").await;
    bot.wait_for_outbound_states(&["queued", "sent"]).await;
}

async fn queued_reply_does_not_answer_later_message<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.send_direct_message(OWNER, "first");
    session.receive_event().await;
    bot.fake.state().start_outage(&[RequestKind::Send]);
    reply::<P>(&session, OWNER, "answer").await;
    bot.send_direct_message(OWNER, "second");
    session.receive_event().await;
    bot.wait_until_queue_empty().await;
    bot.fake.state().end_outage();
    bot.wait_for_outbound_states(&["sent"]).await;
    assert_eq!(bot.list_log_states("event").await, ["answered", "sent"]);
}

#[cfg(feature = "slack")]
#[tokio::test]
async fn slack_typing_reaction_is_removed_after_session_exits_or_is_killed() {
    let bot = Bot::<sluice_fakes::slack::Slack>::paired().await;
    let count_reactions = || bot.fake.lock_server().reactions.len();
    let _listener = bot.start_listener().await;
    for should_kill in [false, true] {
        let mut session = bot.start_session().await;
        bot.send_direct_message(OWNER, "task");
        session.receive_event().await;
        bot.wait_until_queue_empty().await;
        wait_until("the reaction", async || count_reactions() == 1).await;
        drop(if should_kill { session.kill().await } else { session.close().await });
        wait_until("the reaction to be removed", async || count_reactions() == 0).await;
    }
}

#[cfg(feature = "slack")]
#[tokio::test]
async fn reloading_settings_does_not_repeat_request_in_flight() {
    type Slack = sluice_fakes::slack::Slack;
    const METHOD: &str = "chat.postMessage";
    let bot = Bot::<Slack>::paired().await;
    let session = bot.start_session().await;
    let count_requests = || bot.fake.lock_server().requests.iter().filter(|(method, _)| method == METHOD).count();
    bot.fake.lock_server().stalled.insert(METHOD.into());
    let reload_settings = async {
        wait_until("the request", async || count_requests() == 1).await;
        bot.write_state_file(".env", "SLUICE_CHANNEL=on");
        bot.wait_for_status("SLUICE_CHANNEL is on").await;
        bot.fake.lock_server().stalled.clear();
    };
    tokio::join!(reply::<Slack>(&session, OWNER, "during"), reload_settings);
    reply::<Slack>(&session, OWNER, "after").await;
    bot.wait_for_outbound_states(&["sent", "sent"]).await;
    assert!(bot.list_messages().iter().map(|message| &message.text).eq(["during", "after"]));
    assert_eq!(count_requests(), 2);
}

#[cfg(feature = "discord")]
#[tokio::test]
async fn discord_reply_with_lost_response_is_not_repeated_after_nonce_expires() {
    type Discord = sluice_fakes::discord::Discord;
    let bot = Bot::<Discord>::paired().await;
    let session = bot.start_session().await;
    let failures = [InjectedFailure::LostResponse, InjectedFailure::RateLimit(Duration::from_secs(600))];
    bot.fake.state().inject_failures(RequestKind::Send, &failures);
    reply::<Discord>(&session, OWNER, "once").await;
    run_with_timeout("both attempts", bot.fake.state().wait_until_failures_consumed()).await;
    session.kill().await;
    crate::soak::open_database(&bot).execute("UPDATE outbox SET at = at - 3600000", []).unwrap();
    bot.fake.lock_server().nonces.clear();
    bot.fake.lock_server().reset_limits();

    let _listener = bot.spawn_listener();
    bot.wait_for_outbound_states(&["sent"]).await;
    assert_eq!(bot.list_messages().len(), 1);
}
