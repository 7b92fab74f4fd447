//! Public sample payloads.

use serde_json::{Value, json};
use sluice_fakes::slack::BOT_USER_ID;

use super::Bot;
use crate::support::{assert_contains, read_samples};

enum Outcome {
    Event(&'static str),
    Logged(&'static str),
    Command(&'static str),
    Ignored,
}

/// Returns `None` for payloads that Slack sends only over HTTP.
fn get_expected_outcome(name: &str) -> Option<Outcome> {
    Some(match name.trim_end_matches(".json") {
        "event.app_mention.mention-pair" | "event.message.mention-pair" => Outcome::Event("@sluice 1"),
        "event.app_mention.slack-connect" => Outcome::Event("hey"),
        "event.app_mention.with-file" => Outcome::Event("I don't really understand"),
        "event.message.im" => Outcome::Event("hello hello"),
        "event.message.message_changed" => Outcome::Event("[Edited message 1665102338.901939; it now says:]\nupdated"),
        "event.message.thread-reply" => Outcome::Event("2"),
        "socket.app_mention" => Outcome::Event("hey"),
        "block_actions.button" | "block_actions.ephemeral" | "socket.block_actions" => {
            Outcome::Logged("unrecognized button data")
        }
        "event.message.bot_message" => Outcome::Logged("shared identity"),
        "event.message.message_deleted" => Outcome::Logged("a deletion"),
        "socket.slash_commands" => Outcome::Command("List the commands"),
        "event.message.bot-edit" | "event.message.own-bot-reply" | "socket.hello" => Outcome::Ignored,
        "legacy-outgoing-webhook.form" | "slash-command.signed.form" | "url_verification" => return None,
        _ => panic!("sample {name} has no expected outcome"),
    })
}

#[tokio::test]
#[ignore = "needs the public sample payloads"]
async fn samples_produce_expected_event_or_rejection() {
    let user_ids = ["U0000000001", "U00FAKEUSER1", "U00FAKEUSER2", "U08REALUSER1", "U0ADXQT6CRW", "U111", "U234"];
    let rooms = ["C00FAKECHAN1", "C00FAKECHAN3", "C08REALCHAN1", "C111"];
    let groups: Value = rooms.into_iter().map(|room| (room, json!({ "requireMention": false }))).collect();
    for (name, bytes) in read_samples("slack") {
        let Some(outcome) = get_expected_outcome(&name) else { continue };
        let mut bot = Bot::with_access(json!({ "allowFrom": user_ids, "groups": groups })).await;
        // Sample files are hosted by Slack, which tests must not contact.
        let own_files = format!("http://{}", bot.fake.address);
        let text = String::from_utf8(bytes)
            .unwrap()
            .replace("U00FAKEBOT01", BOT_USER_ID)
            .replace("https://files.slack.com", &own_files);
        assert!(!text.contains("files.slack.com"));
        let sample: Value = serde_json::from_str(&text).unwrap();
        bot.set_env("SLUICE_MAX_AGE", "100years");
        let mut session = bot.start_session().await;
        bot.fake.deliver(match name.split('.').next() {
            Some("socket") => sample,
            Some("event") => json!({ "type": "events_api", "payload": sample }),
            _ => json!({ "type": "interactive", "payload": sample }),
        });
        bot.wait_until_acknowledged().await;
        match outcome {
            Outcome::Event(text) => assert_contains(&session.receive_text().await, text),
            Outcome::Logged(reason) => drop(bot.wait_for_log(reason).await),
            Outcome::Command(response) => drop(bot.wait_for_message(response).await),
            Outcome::Ignored => assert_eq!(bot.get_log().await, [Value::Null; 0], "{name}"),
        }
        bot.assert_no_pending_events(&mut session).await;
    }
}
