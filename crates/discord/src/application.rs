//! The bot's identity and its settings in the developer portal, with the checks for `doctor`.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serenity::model::prelude::{ApplicationFlags, ApplicationId, BotGateway, Permissions};
use sluice_core::chat::{AdapterError, BotIdentity};
use sluice_core::{Diagnostic, HealthComponent};

use crate::api::{Api, Route};
use crate::{model, session};

const REQUIRED_PERMISSIONS: Permissions = Permissions::VIEW_CHANNEL
    .union(Permissions::SEND_MESSAGES)
    .union(Permissions::SEND_MESSAGES_IN_THREADS)
    .union(Permissions::CREATE_PUBLIC_THREADS)
    .union(Permissions::READ_MESSAGE_HISTORY)
    .union(Permissions::ATTACH_FILES)
    .union(Permissions::ADD_REACTIONS);

#[derive(Deserialize)]
pub struct Application {
    pub id: ApplicationId,
    #[serde(default)]
    flags: ApplicationFlags,
    interactions_endpoint_url: Option<String>,
}

impl Application {
    pub async fn fetch(api: &Api) -> Result<Self, AdapterError> {
        api.get(Route::get("applications/@me")).await
    }

    pub fn has_content_intent(&self) -> bool {
        self.flags
            .intersects(ApplicationFlags::GATEWAY_MESSAGE_CONTENT | ApplicationFlags::GATEWAY_MESSAGE_CONTENT_LIMITED)
    }

    pub fn check_interactions_endpoint(&self) -> Option<Diagnostic> {
        self.interactions_endpoint_url.as_ref().filter(|url| !url.is_empty()).map(|_| {
            Diagnostic::error(
                "The application has an Interactions Endpoint URL, so Discord sends button clicks and commands there",
                "In the developer portal, clear the URL on the General Information page",
            )
            .with_code(HealthComponent::Platform)
        })
    }

    fn format_invite_url(&self) -> String {
        let permissions = REQUIRED_PERMISSIONS.bits();
        format!("https://discord.com/oauth2/authorize?client_id={}&scope=bot&permissions={permissions}", self.id)
    }
}

pub async fn fetch_identity(api: &Api) -> Result<BotIdentity, AdapterError> {
    let bot: model::User = api.get(Route::get("users/@me")).await?;
    let link = Application::fetch(api).await?.format_invite_url();
    Ok(BotIdentity { id: bot.id.to_string(), handle: bot.username, link })
}

/// Does not connect to the gateway, which would count against the daily session start limit.
pub async fn run_diagnostics(api: &Api) -> Result<Vec<Diagnostic>, AdapterError> {
    let application = Application::fetch(api).await?;
    let guilds: Vec<IgnoredAny> = api.call(Route::get("users/@me/guilds"), |get| get.query(&[("limit", 1)])).await?;
    let limit = api.get::<BotGateway>(Route::get("gateway/bot")).await?.session_start_limit;
    let diagnostics = [
        (!application.has_content_intent()).then(|| {
            Diagnostic::warning(
                "The Message Content intent is off, so in a server the bot can read only the messages that mention it",
                "To read all messages, enable the intent on the Bot page of the developer portal",
            )
        }),
        application.check_interactions_endpoint(),
        guilds.is_empty().then(|| {
            Diagnostic::error(
                "The bot is in no server, and users can message a bot only if they share a server with it",
                format!("Invite the bot: {}", application.format_invite_url()),
            )
        }),
        session::get_identify_delay(&limit).map(|_| {
            Diagnostic::error(
                format!("The bot has only {} of its {} daily sessions left", limit.remaining, limit.total),
                "Look for a program that reconnects repeatedly with this token",
            )
        }),
    ];
    Ok(diagnostics.into_iter().flatten().collect())
}
