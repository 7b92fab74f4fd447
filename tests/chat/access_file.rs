//! Saves, deletions and misspelled keys of `access.json`, and messages that predate an admission.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use sluice_fakes::{Platform, UserMessage};

use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains, wait_until};

test_all_platforms!(
    non_atomic_save_causes_no_rejection_notification_or_overwrite,
    permanent_deletion_revokes_access,
    misspelled_key_is_reported_and_suspends_delivery,
    message_sent_before_admission_is_dropped_and_logged,
);

async fn non_atomic_save_causes_no_rejection_notification_or_overwrite<P: Platform>() {
    let allowlist = json!([P::get_user_id(OWNER), P::get_user_id(SECOND_USER)]);
    let bot = Bot::<P>::with_access(json!({ "dmPolicy": "pairing", "allowFrom": allowlist })).await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    let (path, content) = (bot.state_directory.join("access.json"), bot.read_state_file("access.json"));

    // The steps of a save in vim: rename, create, write.
    fs::rename(&path, bot.state_directory.join("access.json~")).unwrap();
    bot.send_direct_message(UNPAIRED_USER, "requests a pairing code");
    bot.send_direct_message(OWNER, "during the save");
    session.wait_for_stderr("waiting for a save to complete").await;
    fs::write(&path, "").unwrap();
    bot.send_direct_message(OWNER, "while empty");
    fs::write(&path, content).unwrap();

    assert_eq!([session.receive_text().await, session.receive_text().await], ["during the save", "while empty"]);
    bot.wait_for_message(":access pair").await;
    assert_eq!(serde_json::from_str::<Value>(&bot.read_state_file("access.json")).unwrap()["allowFrom"], allowlist);
    // Notifications to one chat are ordered, so a false one would precede this one.
    bot.run(&["access", "allow", &P::get_user_id(3)]).await;
    let notification =
        bot.wait_for_matching_message("a notification", |message| message.chat == P::get_direct_chat_id(OWNER)).await;
    assert_contains(&notification.text, &format!("{} is paired", P::get_user_id(3)));
    assert_not_contains(&notification.text, &P::get_user_id(SECOND_USER));
}

async fn permanent_deletion_revokes_access<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    fs::remove_file(bot.state_directory.join("access.json")).unwrap();
    bot.send_direct_message(OWNER, "after the deletion");
    bot.wait_for_log("the sender is not paired").await;
    assert_eq!(session.drain_messages().await, []);
}

async fn misspelled_key_is_reported_and_suspends_delivery<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.assert_no_pending_events(&mut session).await;
    let owner = P::get_user_id(OWNER);
    for (document, expected) in [
        (json!({ "allow_from": [owner] }), "allowFrom"),
        (json!({ "dmPolicy ": "disabled" }), "dmPolicy"),
        (json!({ "aprover": [] }), "approvers"),
        (json!({ "groups": { P::get_room_id(1): { "allowForm": [owner] } } }), "allowFrom"),
        (json!({ "allowFrom": [owner], "Approvers": [] }), "approvers"),
    ] {
        bot.write_state_file("access.json", document.to_string());
        let error = bot.try_run(&["access", "allow", &P::get_user_id(SECOND_USER)]).await.stderr;
        assert_contains(&error, &format!("misspelling of {expected:?}"));
        assert_eq!(bot.read_state_file("access.json"), document.to_string());
    }
    bot.wait_for_status("\"Approvers\" at the top level").await;
    bot.send_direct_message(OWNER, "while misspelled");
    // The web chat keeps serving its page, which shows the error and repeats the request.
    if P::NAME != "web" {
        session.wait_for_stderr("Not receiving").await;
    }
    assert_eq!(session.drain_messages().await, []);

    bot.write_state_file(
        "access.json",
        json!({ "allowFrom": [owner], "approvers": [], "comment": "unrelated" }).to_string(),
    );
    assert_eq!(session.receive_text().await, "while misspelled");
}

async fn message_sent_before_admission_is_dropped_and_logged<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    bot.run(&["access", "allow", &P::get_user_id(SECOND_USER)]).await;
    bot.run(&["access", "group", "add", &P::get_room_id(1)]).await;
    let mut messages = vec![UserMessage::direct::<P>(SECOND_USER, "current")];
    messages.extend(bot.has_rooms().then(|| UserMessage::in_room::<P>(1, OWNER, "current")));
    for message in messages.clone() {
        let (age, text) = (Duration::from_secs(60), "too early".into());
        bot.fake.send_message(UserMessage { age, text, ..message.clone() });
        bot.fake.send_message(message);
        assert_contains(&session.receive_text().await, "current");
    }
    wait_until("the rejections to be logged", async || {
        bot.run(&["log"]).await.matches("sent before its sender or room was allowed").count() == messages.len()
    })
    .await;
    assert_not_contains(&bot.read_all_state(), "too early");
}
