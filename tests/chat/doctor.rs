//! `doctor` checks that all chat platforms share. The Claude Code checks are tested in `webhook::doctor`.

use serde_json::json;
use sluice_fakes::{Platform, UserMessage};

use super::setup::make_revoked_token;
use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains, find_free_port, wait_until};

test_all_platforms!(
    doctor_does_not_interrupt_receiver,
    doctor_reports_missing_or_rejected_token,
    doctor_reports_unreachable_platform,
    doctor_reports_unusable_access_rules,
    doctor_suggestion_authorizes_rejected_message,
);

impl<P: Platform> Bot<P> {
    /// Creates a bot and runs `setup` with the owner allowed.
    pub async fn after_setup() -> Self {
        let mut bot = Self::new().await;
        bot.install_on_path();
        bot.run(&["setup", "--yes", "--no-plugin", "--allow", &P::get_user_id(OWNER)]).await;
        bot
    }
}

async fn doctor_does_not_interrupt_receiver<P: Platform>() {
    let bot = Bot::<P>::after_setup().await;
    assert_contains(&bot.run_doctor(0).await, "No process is receiving");
    assert_eq!(bot.fake.state().read(|state| state.receive_count), 0);
    let mut session = bot.start_session().await;
    assert_contains(&bot.run_doctor(0).await, &format!("Process {} is receiving as @", session.pid));
    bot.assert_no_pending_events(&mut session).await;
    assert_not_contains(&session.read_stderr(), "WARN");
}

async fn doctor_reports_missing_or_rejected_token<P: Platform>() {
    let mut bot = Bot::<P>::after_setup().await;
    let (variable, token) = bot.remove_credentials().remove(0);
    bot.set_env(variable, make_revoked_token(&token));
    let report = bot.run_doctor(1).await;
    assert_contains(&report, &format!("{variable} in the environment differs from the one in .env"));
    assert_contains(&report, &format!("fix: sluice-{} setup", P::NAME));
    bot.remove_credentials();
    std::fs::write(bot.state_directory.join(".env"), "").unwrap();
    assert_contains(&bot.run_doctor(1).await, &format!("{variable} is not set"));
    std::fs::write(bot.state_directory.join(".env"), token).unwrap();
    assert_contains(&bot.run_doctor(1).await, "line 1: expected KEY=value");
}

async fn doctor_reports_unreachable_platform<P: Platform>() {
    let mut bot = Bot::<P>::after_setup().await;
    let variable = format!("{}_API_URL", P::NAME.to_uppercase());
    bot.set_env(&variable, format!("http://127.0.0.1:{}", find_free_port()));
    let report = bot.run_doctor(1).await;
    assert_contains(&report, "failed to connect to the platform");
    assert_contains(&report, &variable);
}

async fn doctor_reports_unusable_access_rules<P: Platform>() {
    let bot = Bot::<P>::after_setup().await;
    for (rules, expected) in [
        ("{\n\"allowFrom\": [", "line 2"),
        ("{}", "No sender is paired"),
        (
            &*json!({ "dmPolicy": "disabled", "allowFrom": [P::get_user_id(OWNER)] }).to_string(),
            "access policy allowlist",
        ),
        (r#"{ "allowFrom": ["@owner"] }"#, "which is not a valid ID"),
    ] {
        std::fs::write(bot.state_directory.join("access.json"), rules).unwrap();
        assert_contains(&bot.run_doctor(1).await, expected);
    }
}

async fn doctor_suggestion_authorizes_rejected_message<P: Platform>() {
    let bot = Bot::<P>::after_setup().await;
    let mut session = bot.start_session().await;
    for (message, reason) in [
        (UserMessage::in_room::<P>(1, OWNER, "private words"), "the room is not enabled"),
        (UserMessage::in_room::<P>(1, UNPAIRED_USER, "private words"), "the sender is not paired"),
        (UserMessage { mention: false, ..UserMessage::in_room::<P>(1, OWNER, "private words") }, "needs a mention"),
        (UserMessage::in_room::<P>(1, SECOND_USER, "private words"), "not on the room's list"),
        (UserMessage::direct::<P>(UNPAIRED_USER, "private words"), "the sender is not paired"),
    ] {
        let count_rejections = async || bot.get_log().await.iter().filter(|entry| entry["state"] == "dropped").count();
        let previous_count = count_rejections().await;
        bot.fake.send_message(message.clone());
        wait_until("the rejection to be logged", async || count_rejections().await > previous_count).await;
        let report = bot.run_doctor(0).await;
        assert_not_contains(&report, "private words");
        // The earlier rejections are resolved, so only the latest has a suggestion.
        let rejections: Vec<_> = report.split_once("Recent rejections\n").unwrap().1.lines().collect();
        assert_eq!(rejections.iter().filter(|line| line.contains("fix:")).count(), 1, "{report}");
        assert_contains(rejections[0], reason);
        bot.run(&rejections[1].split_whitespace().skip(2).collect::<Vec<_>>()).await;
        bot.fake.send_message(message);
        assert_contains(&session.receive_text().await, "private words");
    }
}
