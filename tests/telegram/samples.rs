//! Public sample updates.

use serde_json::{Value, json};

use super::Bot;
use crate::support::{assert_contains, read_samples};

/// Returns a substring of the event (`Ok`) or of the logged rejection (`Err`) for the sample `name`.
fn get_expected_outcome(name: &str) -> Result<&'static str, &'static str> {
    match name.trim_end_matches(".json") {
        "command" => Ok("/test"),
        "document" => Ok("(document)"),
        "edited_message" => Ok("Editing this message\n\n[In reply to a message from super:]\n> This message"),
        "entities" => Ok("test **bold** <u>underline</u> 😆👍 look **here** (http://google.it/)"),
        "message_general_topic_reply" => Ok("bbbb\n\n[In reply to a message from MarioBros:]\n> aaaaaa"),
        "message_topic" => Ok("lòklò"),
        "photo" => Ok("asdasdasdasdasdasd"),
        "recorded-followup" => Ok("how are you"),
        "recorded-mention" => Ok("@vercelchatsdkbot hi"),
        "teloxide-message_reaction" => Ok("Reacted with 🌭"),
        "teloxide-reply_in_thread" => Ok("/report\n\n[In reply to a message that is left out"),
        "callback_query" | "callback_query_inaccessible_message" => Err("unrecognized button data"),
        "channel_post" => Err("a channel post"),
        "forum_topic_created" | "migrate_to_chat_id" => Err("a service message"),
        "guest_message" => Err("not a member of"),
        "teloxide-my_chat_member" => Err("removed or blocked"),
        "teloxide-unknown_update_kind" => Err("an unsupported update type"),
        _ => panic!("sample {name} has no expected outcome"),
    }
}

#[tokio::test]
#[ignore = "needs the public sample payloads"]
async fn samples_produce_expected_event_or_rejection() {
    for (name, bytes) in read_samples("telegram") {
        let update: Value = serde_json::from_slice(&bytes).unwrap();
        let body = update.as_object().unwrap().values().find(|value| value.is_object()).unwrap();
        let sender = body["from"]["id"].as_i64().or(body["user"]["id"].as_i64()).unwrap_or(1);
        let mut bot = Bot::with_access(
            json!({ "allowFrom": [sender], "groups": { body["chat"]["id"].to_string(): { "requireMention": false } } }),
        )
        .await;
        bot.set_env("SLUICE_MAX_AGE", "100years");
        bot.fake.push_update(update.clone());
        let mut session = bot.build_session().initialize().await;
        match get_expected_outcome(&name) {
            Ok(text) => assert_contains(&session.receive_text().await, text),
            Err(reason) => drop(bot.wait_for_log(reason).await),
        }
    }
}
