//! Executes core's actions as Web API methods.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use slack_morphism::prelude::*;
use sluice_core::chat::{Action, AdapterError, ChatAddress, Upload};

use crate::api::{Api, ApiError};
use crate::blocks::render_message;
use crate::emoji::get_emoji_name;
use crate::id::parse_message_id;
use crate::lookup_cache::LookupCache;
use crate::stream::{end_stream, update_stream};

/// A bot cannot show a typing indicator, so the message that the session is working on gets this reaction.
const TYPING_REACTION: &str = "hourglass_flowing_sand";

/// Disables mention parsing and link previews. To build a preview, Slack would fetch any URL in a reply or a prompt,
/// which leaks the data in that URL.
#[derive(Serialize)]
struct VerbatimRequest<R> {
    #[serde(flatten)]
    request: R,
    parse: &'static str,
    link_names: bool,
    unfurl_links: bool,
    unfurl_media: bool,
}

impl<R> VerbatimRequest<R> {
    fn new(request: R) -> Self {
        Self { request, parse: "none", link_names: false, unfurl_links: false, unfurl_media: false }
    }
}

pub async fn execute_action(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
    action: &Action<'_>,
) -> Result<Option<String>, AdapterError> {
    #[derive(Deserialize)]
    struct SentMessage {
        ts: String,
    }
    let channel = SlackChannelId(address.chat.clone());
    let parse_ts = |id| parse_message_id(id).map(SlackTs::from);
    let get_thread_ts = |reply_to| address.thread.as_deref().or(reply_to).map(parse_ts).transpose();
    match *action {
        Action::Send { text, reply_to, buttons, nonce } => {
            let mut content = render_message(text, buttons)?;
            // Slack has no nonce, but the history shows each block's ID.
            if let Some(SlackBlock::RichText(block)) = content.blocks.iter_mut().flatten().next() {
                block.block_id = Some(nonce.into());
            }
            let request = SlackApiChatPostMessageRequest::new(channel, content);
            let request = VerbatimRequest::new(request.opt_thread_ts(get_thread_ts(reply_to)?));
            return Ok(Some(api.call::<SentMessage>("chat.postMessage", &request).await?.ts));
        }
        Action::Upload { file, reply_to, .. } => {
            return upload_file(api, channel, get_thread_ts(reply_to)?, file).await.map(Some);
        }
        Action::Edit { message_id, text, buttons } => {
            let request =
                SlackApiChatUpdateRequest::new(channel, render_message(text, buttons)?, parse_ts(message_id)?);
            api.call::<IgnoredAny>("chat.update", &VerbatimRequest::new(request)).await?;
        }
        Action::Stream { stream_id, markdown, shown_length, user_id } => {
            return update_stream(api, lookups, address, stream_id, (markdown, shown_length), user_id).await.map(Some);
        }
        Action::EndStream { stream_id } => end_stream(api, address, stream_id).await?,
        Action::React { message_id, emoji } => {
            let name = get_emoji_name(emoji).ok_or_else(|| {
                AdapterError::Rejected("expected one emoji or its Slack name, such as :thumbsup:".into())
            })?;
            add_reaction(api, channel, parse_ts(message_id)?, &name).await?;
        }
        Action::Typing { message_id, is_active: true } => {
            add_reaction(api, channel, parse_ts(message_id)?, TYPING_REACTION).await?;
        }
        Action::Typing { message_id, is_active: false } => {
            let request = SlackApiReactionsRemoveRequest::new(TYPING_REACTION.into());
            let request = request.with_channel(channel).with_timestamp(parse_ts(message_id)?);
            ignore_error_code("no_reaction", api.call("reactions.remove", &request).await)?;
        }
    }
    Ok(None)
}

async fn add_reaction(api: &Api, channel: SlackChannelId, ts: SlackTs, name: &str) -> Result<(), AdapterError> {
    let request = SlackApiReactionsAddRequest::new(channel, name.into(), ts);
    ignore_error_code("already_reacted", api.call("reactions.add", &request).await)
}

fn ignore_error_code(code: &str, result: Result<IgnoredAny, ApiError>) -> Result<(), AdapterError> {
    match result {
        Err(error) if error.code != code => Err(error.into()),
        _ => Ok(()),
    }
}

/// Returns the file ID, because Slack creates the message asynchronously and does not return its ID.
async fn upload_file(
    api: &Api,
    channel: SlackChannelId,
    thread_ts: Option<SlackTs>,
    file: &Upload,
) -> Result<String, AdapterError> {
    let transfer = async {
        let request = SlackApiFilesGetUploadUrlExternalRequest::new(file.name.clone(), file.size as usize);
        let target: SlackApiFilesGetUploadUrlExternalResponse =
            api.call("files.getUploadURLExternal", &request).await?;
        api.upload_file(target.upload_url.0.as_str(), file).await.map(|()| target.file_id)
    };
    // A file is invisible until the last step, so the previous steps are safe to retry.
    let file_id = transfer.await.map_err(|error| {
        if let AdapterError::Indeterminate(cause) = error { AdapterError::Transient(cause) } else { error }
    })?;
    let request = SlackApiFilesCompleteUploadExternalRequest::new(vec![SlackApiFilesComplete::new(file_id.clone())]);
    let request = request.with_channel_id(channel).opt_thread_ts(thread_ts);
    api.call::<IgnoredAny>("files.completeUploadExternal", &request).await?;
    Ok(file_id.0)
}
