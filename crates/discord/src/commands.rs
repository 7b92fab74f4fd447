//! Registers Sluice's commands as global application commands, and reads their invocations.

use std::convert::Infallible;

use reqwest::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use serenity::builder::{CreateCommand, CreateCommandOption};
use serenity::model::prelude::{ApplicationId, CommandOptionType};
use sluice_core::chat::http::retry_idempotent;
use sluice_core::chat::{AdapterError, COMMANDS, CommandInfo};

use crate::api::{Api, Route};

const CHAT_INPUT_COMMAND_TYPE: u64 = 1;

/// Never returns. The `!` commands work without registration, so a failure is only logged.
pub async fn register_commands(api: &Api, application_id: ApplicationId) -> Infallible {
    if let Err(error) = retry_idempotent(|| update_commands(api, application_id)).await {
        tracing::warn!("Failed to register the application commands: {error}");
    }
    std::future::pending().await
}

/// The request replaces the whole list, so it includes the application's other commands.
async fn update_commands(api: &Api, application_id: ApplicationId) -> Result<(), AdapterError> {
    let build_route = |method| Route::new(method, "applications/{}/commands").with(application_id);
    let mut commands: Vec<Value> =
        api.call(build_route(Method::GET), |get| get.query(&[("with_localizations", true)])).await?;
    let is_registered = |command: &CommandInfo| {
        commands.iter().any(|entry| entry["name"] == command.name && entry["description"] == command.description)
    };
    if !COMMANDS.iter().all(is_registered) {
        commands.retain(|entry| find_command(entry).is_none());
        commands.extend(COMMANDS.iter().map(build_command));
        api.call::<IgnoredAny>(build_route(Method::PUT), |put| put.json(&commands)).await?;
    }
    Ok(())
}

fn build_command(command: &CommandInfo) -> Value {
    let option = CreateCommandOption::new(CommandOptionType::String, "arguments", "The text after the command's name");
    let mut definition = json!(CreateCommand::new(command.name).description(command.description).add_option(option));
    // Only a server installation, and only servers and the bot's own direct chats: the bot can answer nowhere else.
    (definition["integration_types"], definition["contexts"]) = (json!([0]), json!([0, 1]));
    definition["type"] = CHAT_INPUT_COMMAND_TYPE.into();
    definition
}

/// `data` is a command's definition or an interaction's data.
fn find_command(data: &Value) -> Option<&'static CommandInfo> {
    COMMANDS.iter().find(|command| data["type"] == CHAT_INPUT_COMMAND_TYPE && data["name"] == command.name)
}

/// Returns `/name arguments`, or `None` if the interaction's `data` is not one of Sluice's commands.
pub fn format_invocation(data: &Value) -> Option<String> {
    let arguments = data["options"][0]["value"].as_str().unwrap_or_default();
    Some(format!("/{} {arguments}", find_command(data)?.name).trim_end().to_owned())
}
