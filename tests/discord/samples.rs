//! Public sample events.

use serde_json::{Value, json};
use sluice_fakes::Platform;
use sluice_fakes::discord::Discord;

use super::Bot;
use crate::chat::OWNER;
use crate::support::{assert_contains, read_samples};

enum Outcome {
    Event(&'static str),
    Logged(&'static str),
    Ignored,
}

fn get_expected_outcome(name: &str) -> Outcome {
    match name.trim_end_matches(".json") {
        "MESSAGE_CREATE.docs-message" => Outcome::Event("Supa Hot"),
        "MESSAGE_CREATE.from-bot" => Outcome::Event("───────────\nDM Support: No\nPlatform: discord"),
        "MESSAGE_CREATE.in-thread" => Outcome::Event("Hey"),
        "MESSAGE_CREATE.user-mention" => Outcome::Event("@Chat SDK Demo Hey"),
        "MESSAGE_REACTION_ADD.recorded" => Outcome::Event("Reacted with 👍"),
        "MESSAGE_CREATE.docs-crosspost" => Outcome::Logged("shared identity"),
        "THREAD_CREATE.recorded" => Outcome::Ignored,
        name if name.starts_with("INTERACTION_CREATE.button") => Outcome::Logged("unrecognized button data"),
        name if name.ends_with("-command") => Outcome::Logged("an application command"),
        _ => panic!("sample {name} has no expected outcome"),
    }
}

#[tokio::test]
#[ignore = "needs the public sample payloads"]
async fn samples_produce_expected_event_or_rejection() {
    let (guild, room, thread) = ("1457468924290662599", "1457510428359004343", "1457536551830421524");
    for (name, bytes) in read_samples("discord") {
        let data: Value = serde_json::from_slice(&bytes).unwrap();
        let sender = [&data["author"], &data["member"]["user"], &data["user"]].map(|user| user["id"].as_str());
        let allowed: Vec<_> =
            sender.into_iter().flatten().map(str::to_owned).chain([Discord::get_user_id(OWNER)]).collect();
        let mut bot =
            Bot::with_access(json!({ "allowFrom": allowed, "groups": { room: { "requireMention": false } } })).await;
        bot.set_env("SLUICE_MAX_AGE", "100years");
        bot.fake.lock_server().channels.extend([
            (room.into(), json!({ "id": room, "type": 0, "guild_id": guild })),
            (thread.into(), json!({ "id": thread, "type": 11, "guild_id": guild, "parent_id": room })),
        ]);
        let mut session = bot.start_session().await;
        bot.fake.dispatch(name.split('.').next().unwrap(), data);
        match get_expected_outcome(&name) {
            Outcome::Event(text) => assert_contains(&session.receive_text().await, text),
            Outcome::Logged(reason) => drop(bot.wait_for_log(reason).await),
            Outcome::Ignored => {}
        }
        bot.assert_no_pending_events(&mut session).await;
    }
}
