//! Executes core's actions as REST requests.

use reqwest::multipart::Form;
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serenity::builder::{CreateActionRow, CreateAllowedMentions, CreateButton, CreateMessage, EditMessage};
use serenity::model::prelude::{ButtonStyle, ChannelId, MessageFlags, MessageId, MessageReference, Nonce};
use sluice_core::chat::{Action, AdapterError, Button, ChatAddress, http};

use crate::api::{Api, Route};
use crate::lookup_cache::LookupCache;
use crate::markup::render_markup;
use crate::model::parse_id;
use crate::threads::{resolve_channel, resolve_destination, resolve_message_channel};

/// To build a preview, Discord would fetch any URL in a reply or a prompt, which leaks the data in that URL.
const NO_PREVIEW: MessageFlags = MessageFlags::SUPPRESS_EMBEDS;
const MAX_BUTTON_ROWS: usize = 5;
const MAX_BUTTONS: usize = 5 * MAX_BUTTON_ROWS;

pub async fn execute_action(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
    action: &Action<'_>,
) -> Result<Option<String>, AdapterError> {
    let _: IgnoredAny = match *action {
        Action::Send { text, reply_to, buttons, nonce } => {
            let (channel_id, reply_to) = resolve_destination(api, lookups, address, reply_to).await?;
            let message = build_message(channel_id, reply_to, nonce)?;
            let message = message.content(render_markup(text)?).components(build_button_rows(buttons)?);
            return create_message(api, channel_id, |post| post.json(&message)).await;
        }
        Action::Upload { file, reply_to, nonce } => {
            let (channel_id, reply_to) = resolve_destination(api, lookups, address, reply_to).await?;
            // serenity's builder would load the whole file into memory.
            let mut message = json!(build_message(channel_id, reply_to, nonce)?);
            message["attachments"] = json!([{ "id": 0, "filename": file.name }]);
            let form =
                Form::new().text("payload_json", message.to_string()).part("files[0]", http::make_upload_part(file)?);
            return create_message(api, channel_id, |post| post.multipart(form).timeout(http::TRANSFER_TIMEOUT)).await;
        }
        Action::Edit { message_id, text, buttons } => {
            let edit = EditMessage::new().content(render_markup(text)?).components(build_button_rows(buttons)?);
            let edit = edit.allowed_mentions(disallow_mentions()).flags(NO_PREVIEW);
            let route = Route::new(Method::PATCH, "channels/{}/messages/{}");
            api.call(add_message_arguments(route, lookups, address, message_id).await?, |patch| patch.json(&edit))
                .await?
        }
        Action::React { message_id, emoji } => {
            let route = Route::new(Method::PUT, "channels/{}/messages/{}/reactions/{}/@me");
            let route = add_message_arguments(route, lookups, address, message_id).await?;
            api.call(route.with(format_emoji_segment(emoji)?), set_empty_body).await?
        }
        Action::Typing { is_active: true, .. } => {
            let channel_id = resolve_channel(lookups, address).await?;
            api.call(Route::post("channels/{}/typing").with(channel_id), set_empty_body).await?
        }
        // The typing indicator expires automatically.
        Action::Typing { is_active: false, .. } => return Ok(None),
        Action::Stream { .. } | Action::EndStream { .. } => {
            return Err(AdapterError::Rejected("Discord does not support streaming".into()));
        }
    };
    Ok(None)
}

/// Adds the ID of the message's channel, and `message_id`.
async fn add_message_arguments(
    route: Route,
    lookups: &LookupCache,
    address: &ChatAddress,
    message_id: &str,
) -> Result<Route, AdapterError> {
    let id: MessageId = parse_id(message_id, "message")?;
    Ok(route.with(resolve_message_channel(lookups, address, message_id).await?).with(id))
}

/// Without `allowed_mentions`, any text that has the syntax of a mention notifies its target.
fn disallow_mentions() -> CreateAllowedMentions {
    CreateAllowedMentions::new().replied_user(false)
}

/// reqwest omits `Content-Length` for an empty body, and a server may reject a `POST` or `PUT` without it.
fn set_empty_body(request: RequestBuilder) -> RequestBuilder {
    request.header(reqwest::header::CONTENT_LENGTH, 0)
}

/// The message is sent even if the message `reply_to` has been deleted.
fn build_message(channel_id: ChannelId, reply_to: Option<&str>, nonce: &str) -> Result<CreateMessage, AdapterError> {
    let message = CreateMessage::new().allowed_mentions(disallow_mentions()).flags(NO_PREVIEW);
    let message = message.nonce(Nonce::String(nonce.into())).enforce_nonce(true);
    let Some(quoted_id) = reply_to else { return Ok(message) };
    let reference = MessageReference::from((channel_id, parse_id::<MessageId>(quoted_id, "message")?));
    Ok(message.reference_message(reference.fail_if_not_exists(false)))
}

async fn create_message(
    api: &Api,
    channel_id: ChannelId,
    set_body: impl FnOnce(RequestBuilder) -> RequestBuilder,
) -> Result<Option<String>, AdapterError> {
    #[derive(Deserialize)]
    struct CreatedMessage {
        id: MessageId,
    }
    let CreatedMessage { id } = api.call(Route::post("channels/{}/messages").with(channel_id), set_body).await?;
    Ok(Some(id.to_string()))
}

/// Two buttons share a row. More are spread over as many rows as possible, because phones truncate long labels.
fn build_button_rows(buttons: &[Button]) -> Result<Vec<CreateActionRow>, AdapterError> {
    if buttons.len() > MAX_BUTTONS {
        return Err(AdapterError::Rejected(format!("a Discord message can have at most {MAX_BUTTONS} buttons")));
    }
    let column_count = if buttons.len() <= 2 { 2 } else { buttons.len().div_ceil(MAX_BUTTON_ROWS) };
    let build_button = |Button { label, data }: &Button| {
        CreateButton::new(data).label(if label.trim().is_empty() { "…" } else { label }).style(ButtonStyle::Secondary)
    };
    let rows = buttons.chunks(column_count);
    Ok(rows.map(|row| CreateActionRow::Buttons(row.iter().map(build_button).collect())).collect())
}

/// A custom emoji is `name:id` in a URL path, but `<:name:id>` or `<a:name:id>` in message text.
pub fn format_emoji_segment(emoji: &str) -> Result<String, AdapterError> {
    let is_name =
        |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match emoji.trim_matches(['<', '>']).split(':').collect::<Vec<_>>()[..] {
        [_] if !emoji.is_ascii() => Ok(emoji.to_owned()),
        [name, id] | ["" | "a", name, id] if is_name(name) && parse_id::<u64>(id, "").is_ok() => {
            Ok(format!("{name}:{id}"))
        }
        _ => Err(AdapterError::Rejected("expected a Unicode emoji such as 👍, or a custom emoji as <:name:id>".into())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn format_emoji_segment_accepts_only_custom_emoji_syntax(name in "[a-zA-Z0-9_]{2,32}", id in 1u64..) {
            for valid in [format!("<:{name}:{id}>"), format!("<a:{name}:{id}>"), format!("{name}:{id}")] {
                prop_assert_eq!(format_emoji_segment(&valid).ok(), Some(format!("{name}:{id}")));
            }
            for invalid in [format!(":{name}:"), name.clone(), format!("../{name}:{id}"), "..".into(), String::new()] {
                prop_assert!(format_emoji_segment(&invalid).is_err());
            }
        }
    }
}
