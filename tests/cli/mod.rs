//! The commands that every channel shares, run through `sluice-webhook`.

mod events;
mod log;

use serde_json::{Value, json};

use crate::webhook::{WebhookFixture, expect_accepted};

/// Posts `text` to `chat_id` with the bearer token `token`.
async fn post_to_chat(webhook: &WebhookFixture, token: &str, chat_id: &str, text: &str) -> String {
    let body = json!({ "content": text, "meta": { "chat_id": chat_id } }).to_string();
    let request = webhook.post_unauthenticated("/").bearer_auth(token).header("Content-Type", "application/json");
    expect_accepted(request.body(body)).await["event_id"].as_str().unwrap().to_owned()
}

async fn run_json(webhook: &WebhookFixture, args: &[&str]) -> Value {
    serde_json::from_str(&webhook.run(&[args, &["--json"]].concat()).await).unwrap()
}

/// Returns the string at `key` of each object in `array`.
fn collect_field<'a>(array: &'a Value, key: &str) -> Vec<&'a str> {
    array.as_array().unwrap().iter().map(|object| object[key].as_str().unwrap_or_default()).collect()
}
