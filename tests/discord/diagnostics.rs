//! Token validation, and `doctor` checks of the application's settings.

use sluice_fakes::Platform;
use sluice_fakes::discord::{BOT_ID, get_token};

use super::Bot;
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn doctor_reports_application_settings_without_connecting() {
    let mut bot = Bot::paired().await;
    bot.install_on_path();
    let error_count = bot.try_run(&["doctor"]).await.stdout.matches("\n  error").count();
    assert_not_contains(&bot.run_doctor(error_count).await, "Message Content");
    bot.fake.lock_server().is_content_intent_disabled = true;
    assert_contains(&bot.run_doctor(error_count).await, "The Message Content intent is off");

    bot.fake.lock_server().interactions_url = Some("https://a.example/".into());
    bot.fake.lock_server().is_in_no_guild = true;
    bot.fake.lock_server().gateway.identify_count = 700;
    let report = bot.run_doctor(error_count + 3).await;
    let invitation =
        format!("https://discord.com/oauth2/authorize?client_id={BOT_ID}&scope=bot&permissions=309237746752");
    for part in ["Interactions Endpoint URL", &invitation, "only 300 of its 1000"] {
        assert_contains(&report, part);
    }
    assert_eq!(bot.fake.state().read(|state| state.receive_count), 0);
}

#[tokio::test]
async fn status_reports_interactions_endpoint_url() {
    let bot = Bot::paired().await;
    bot.fake.lock_server().interactions_url = Some("https://a.example/".into());
    let _session = bot.start_session().await;
    bot.wait_for_status("Interactions Endpoint URL").await;
}

#[tokio::test]
async fn client_secret_is_rejected_and_bot_prefix_is_accepted() {
    let mut bot = Bot::paired().await;
    bot.set_env("DISCORD_BOT_TOKEN", "");
    bot.write_state_file(".env", "DISCORD_BOT_TOKEN=0123456789abcdefghijklmnopqrstuv");
    let mut session = bot.build_session().start().await;
    bot.wait_for_status("neither the client secret").await;
    assert!(bot.list_requests("").is_empty());
    bot.write_state_file(".env", format!("DISCORD_BOT_TOKEN=\"Bot {}\"", get_token()));
    bot.wait_until_receiving().await;
    bot.assert_no_pending_events(&mut session).await;
}
