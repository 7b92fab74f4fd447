//! Shows an answer as it is written, in a streamed message that is deleted when the answer is complete.

use serde::Deserialize;
use serde::de::IgnoredAny;
use slack_morphism::prelude::*;
use sluice_core::chat::{AdapterError, ChatAddress};

use crate::api::Api;
use crate::id::parse_message_id;
use crate::lookup_cache::LookupCache;

/// The limit on `markdown_text`, in characters.
const MAX_STREAM_LENGTH: usize = 12_000;
const WORD_JOINER: char = '\u{2060}';

/// Starts the stream if `stream_id` is `None`, appends `markdown` from `shown_length` on, and returns the stream's ID.
pub async fn update_stream(
    api: &Api,
    lookups: &LookupCache,
    address: &ChatAddress,
    stream_id: Option<&str>,
    (markdown, shown_length): (&str, usize),
    user_id: &str,
) -> Result<String, AdapterError> {
    #[derive(Deserialize)]
    struct StartedStream {
        ts: String,
    }
    let (channel, text) = (SlackChannelId(address.chat.clone()), escape_suffix(markdown, shown_length));
    if let Some(stream_id) = stream_id {
        if !text.is_empty() {
            let request = SlackApiChatAppendStreamRequest::new(channel, parse_message_id(stream_id)?.into());
            api.call::<IgnoredAny>("chat.appendStream", &request.with_markdown_text(text)).await?;
        }
        return Ok(stream_id.to_owned());
    }
    let request = SlackApiChatStartStreamRequest::new(channel)
        .opt_thread_ts(address.thread.as_deref().map(parse_message_id).transpose()?.map(Into::into))
        .with_recipient_user_id(SlackUserId(user_id.into()))
        .with_recipient_team_id(SlackTeamId(lookups.get_team_id().await?.into()))
        .with_markdown_text(text);
    Ok(api.call::<StartedStream>("chat.startStream", &request).await?.ts)
}

pub async fn end_stream(api: &Api, address: &ChatAddress, stream_id: &str) -> Result<(), AdapterError> {
    let (channel, ts) = (SlackChannelId(address.chat.clone()), SlackTs::from(parse_message_id(stream_id)?));
    let request = SlackApiChatStopStreamRequest::new(channel.clone(), ts.clone(), SlackMessageContent::new());
    match api.call::<IgnoredAny>("chat.stopStream", &request).await.map_err(AdapterError::from) {
        // Slack also stops a stream by itself.
        Ok(_) | Err(AdapterError::Rejected(_)) => {}
        Err(error) => return Err(error),
    }
    match api.call::<IgnoredAny>("chat.delete", &SlackApiChatDeleteRequest::new(channel, ts)).await {
        Err(error) if error.code != "message_not_found" => Err(error.into()),
        _ => Ok(()),
    }
}

/// Returns `markdown` from `start` on, as far as the whole fits in a stream.
///
/// A stream has no option that disables mentions or link previews, and a preview would leak the data in its URL. An
/// invisible character therefore breaks every tag, mention, scheme and host name.
fn escape_suffix(markdown: &str, start: usize) -> String {
    let (mut output, mut length, mut previous) = (String::new(), 0, ' ');
    for (offset, character) in markdown.char_indices() {
        let needs_joiner = "<@:.".contains(previous) && (character.is_alphanumeric() || "/@!#\\&%".contains(character));
        length += 1 + usize::from(needs_joiner);
        if length > MAX_STREAM_LENGTH {
            break;
        }
        if offset >= start {
            output.extend(needs_joiner.then_some(WORD_JOINER).into_iter().chain([character]));
        }
        previous = character;
    }
    output
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn escape_suffix_breaks_mentions_and_urls_at_any_split_point(markdown in r"(<!here>|<@U1>|@here|https://a\.example|é| ){1,8}", index: prop::sample::Index) {
            let split_point = markdown.floor_char_boundary(index.index(markdown.len()));
            let streamed = escape_suffix(&markdown[..split_point], 0) + &escape_suffix(&markdown, split_point);
            prop_assert!(["<!", "<@", "@here", "://", ".example"].iter().all(|markup| !streamed.contains(markup)));
            prop_assert_eq!(streamed.replace(WORD_JOINER, ""), markdown);
        }
    }
}
