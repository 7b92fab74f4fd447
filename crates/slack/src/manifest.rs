//! The app manifest, and checks of an installed app against it.

use serde_json::{Value, json};
use slack_morphism::prelude::*;
use sluice_core::chat::AdapterError;
use sluice_core::{Diagnostic, HealthComponent};

use crate::api::{APP_TOKEN_VARIABLE, Api, AuthTestResponse, BOT_TOKEN_VARIABLE, REINSTALL_HINT};

/// Each required scope with its purpose.
const SCOPES: [(&str, &str); 12] = [
    ("chat:write", "replies"),
    ("im:history", "direct messages"),
    ("im:read", "replies to direct messages"),
    ("im:write", "approvals and backfill"),
    ("channels:history", "public channels"),
    ("groups:history", "private channels"),
    ("mpim:history", "group chats"),
    ("files:read", "downloads"),
    ("files:write", "sending files"),
    ("reactions:read", "receiving reactions"),
    ("reactions:write", "sending reactions"),
    ("users:read", "user names"),
];
/// For the slash command and the names of linked channels. An app without them loses no messages.
const OPTIONAL_SCOPES: [&str; 3] = ["commands", "channels:read", "groups:read"];
const MAX_COMMAND_LENGTH: usize = 32;
/// These include mentions, so `app_mention` and its scope would only add duplicates.
const EVENTS: [&str; 5] = ["message.im", "message.channels", "message.groups", "message.mpim", "reaction_added"];

pub fn parse_app_name(name: &str) -> Result<String, &'static str> {
    let is_valid = name.chars().count() <= 35 && name.contains(|c: char| c.is_ascii_alphanumeric());
    is_valid.then(|| name.trim().to_owned()).ok_or("expected at most 35 characters, with a Latin letter or a digit")
}

pub fn build_manifest(name: &str) -> SlackAppManifest {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let handle = words.collect::<Vec<_>>().join("-").to_lowercase();
    // If two apps of a workspace have the same slash command, only one receives it, so it is named after the app.
    let command = format!("/{handle}").chars().take(MAX_COMMAND_LENGTH).collect();
    let command = SlackAppManifestFeaturesSlashCommand::new(command, "Run a Sluice command".into());
    let display_information = SlackAppManifestDisplayInformation::new(name.into());
    let app_home = SlackAppManifestFeaturesAppHome::new().with_messages_tab_enabled(true);
    let features = SlackAppManifestFeatures::new()
        .with_app_home(app_home.with_messages_tab_read_only_enabled(false))
        .with_slash_commands(vec![command.with_usage_hint("status | stop | help".into())])
        .with_bot_user(SlackAppManifestFeaturesBotUser::new(handle, true));
    let scopes = SCOPES.map(|(scope, _)| scope).into_iter().chain(OPTIONAL_SCOPES);
    let scopes = SlackAppManifestOAuthConfigScopes::new().with_bot(scopes.map(Into::into).collect());
    let events = SlackAppManifestSettingsEventSubscriptions::new().with_bot_events(EVENTS.map(Into::into).into());
    let settings = SlackAppManifestSettings::new()
        .with_event_subscriptions(events)
        .with_interactivity(SlackAppManifestSettingsInteractivity::new(true))
        .with_socket_mode_enabled(true);
    SlackAppManifest::new(display_information.with_description("Talk to a Claude Code session, through Sluice".into()))
        .with_features(features)
        .with_oauth_config(SlackAppManifestOAuthConfig::new().with_scopes(scopes))
        .with_settings(settings)
}

/// Uses the scopes of the last response. If a scope for receiving is missing, Slack sends neither events nor an error.
pub fn check_scopes(api: &Api) -> Option<Diagnostic> {
    let missing = SCOPES.iter().filter(|(scope, _)| api.lacks_scope(scope));
    let missing: Vec<_> = missing.map(|(scope, purpose)| format!("{scope} (for {purpose})")).collect();
    let (noun, pronoun) = if missing.len() == 1 { ("scope", "it") } else { ("scopes", "them") };
    (!missing.is_empty()).then(|| {
        let message = format!("The app lacks the {noun} {}", missing.join(", "));
        Diagnostic::error(message, format!("Add {pronoun} {REINSTALL_HINT}")).with_code(HealthComponent::Platform)
    })
}

pub async fn run_diagnostics(api: &Api) -> Result<Vec<Diagnostic>, AdapterError> {
    let AuthTestResponse { bot_id, .. } = api.call("auth.test", &()).await?;
    let mut diagnostics = Vec::from_iter(check_scopes(api));
    match api.fetch_socket_url().await {
        // Only a valid token can be rate-limited.
        Ok(_) | Err(AdapterError::RateLimited(_)) => {}
        Err(error) => return Err(error),
    }
    if !api.lacks_scope("users:read") {
        let response: Value = api.call("bots.info", &json!({ "bot": bot_id })).await?;
        let app_id = api.app_id();
        if let Some(bot_app_id) =
            response["bot"]["app_id"].as_str().filter(|&id| app_id.starts_with('A') && id != app_id)
        {
            let message = format!(
                "{BOT_TOKEN_VARIABLE} belongs to the app {bot_app_id} and {APP_TOKEN_VARIABLE} to {app_id}, so the bot \
                 receives no events"
            );
            diagnostics.push(Diagnostic::error(message, "Use both tokens of the same app"));
        }
    }
    Ok(diagnostics)
}
