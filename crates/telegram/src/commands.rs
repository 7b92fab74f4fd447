//! Adds Sluice's commands to the bot's command menu.

use std::convert::Infallible;

use serde::de::IgnoredAny;
use sluice_core::chat::http::retry_idempotent;
use sluice_core::chat::{AdapterError, COMMANDS};
use teloxide::payloads::{GetMyCommands, SetMyCommands};
use teloxide::types::BotCommand;

use crate::api::Api;

/// Never returns. Typed commands work without the menu, so a failure is only logged.
pub async fn register_commands(api: &Api) -> Infallible {
    if let Err(error) = retry_idempotent(|| update_menu(api)).await {
        tracing::warn!("Failed to set the bot's command menu: {error}");
    }
    std::future::pending().await
}

/// Keeps the commands that the bot's owner has added.
async fn update_menu(api: &Api) -> Result<(), AdapterError> {
    let current: Vec<BotCommand> = api.call(&GetMyCommands::new()).await?;
    let custom = current.iter().filter(|entry| COMMANDS.iter().all(|command| command.name != entry.command));
    let builtin = COMMANDS.iter().map(|command| BotCommand::new(command.name, command.description));
    let commands: Vec<BotCommand> = builtin.chain(custom.cloned()).collect();
    if commands != current {
        api.call::<IgnoredAny>(&SetMyCommands::new(commands)).await?;
    }
    Ok(())
}
