//! Executes core's actions as Bot API methods.

use reqwest::multipart::Form;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use sluice_core::chat::markdown::{SplitOptions, split};
use sluice_core::chat::{Action, AdapterError, Button, ChatAddress, RichText, Style, Upload, http};
use sluice_core::model::time::Timestamp;
use teloxide::payloads::{EditMessageText, SendChatAction, SendMessage, SetMessageReaction};
use teloxide::requests::Payload;
use teloxide::types::{
    ChatAction, ChatId, InlineKeyboardButton, InlineKeyboardMarkup, LinkPreviewOptions, MessageEntity, MessageId,
    ParseMode, ReactionType, ReplyParameters, ThreadId,
};

use crate::api::{Api, ApiError, ErrorCode};
use crate::entities::{MAX_TEXT_LENGTH, render_text};
use crate::mentions::disable_mentions;

const MAX_PHOTO_BYTES: u64 = 10 << 20;
const PHOTO_EXTENSIONS: [&str; 4] = [".jpg", ".jpeg", ".png", ".webp"];

/// To build a preview, Telegram would fetch any URL in a reply or a prompt, which leaks the data in that URL.
const NO_PREVIEW: LinkPreviewOptions = LinkPreviewOptions {
    is_disabled: true,
    url: None,
    prefer_small_media: false,
    prefer_large_media: false,
    show_above_text: false,
};

#[derive(Deserialize)]
struct SentMessage {
    message_id: i64,
}

/// teloxide predates this method.
#[derive(Serialize)]
struct SendMessageDraft {
    chat_id: ChatId,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_thread_id: Option<ThreadId>,
    draft_id: i32,
    text: String,
    entities: Vec<MessageEntity>,
}

impl Payload for SendMessageDraft {
    type Output = bool;

    const NAME: &'static str = "SendMessageDraft";
}

pub async fn execute_action(
    api: &Api,
    address: &ChatAddress,
    action: &Action<'_>,
) -> Result<Option<String>, AdapterError> {
    let chat_id = ChatId(parse_id(&address.chat, "chat")?);
    let message_thread_id = address.thread.as_deref().map(parse_message_id).transpose()?.map(ThreadId);
    let result: Result<IgnoredAny, ApiError> = match *action {
        Action::Send { text, reply_to, buttons, .. } => {
            let FormattedText { text, parse_mode, entities } = format_text(text)?;
            let request = SendMessage {
                message_thread_id,
                parse_mode,
                entities,
                link_preview_options: Some(NO_PREVIEW),
                reply_parameters: build_reply_parameters(reply_to)?,
                reply_markup: build_keyboard(buttons).map(Into::into),
                ..SendMessage::new(chat_id, text)
            };
            return Ok(Some(api.call::<SentMessage>(&request).await?.message_id.to_string()));
        }
        Action::Upload { file, reply_to, .. } => {
            let message = upload_file(api, address, file, build_reply_parameters(reply_to)?).await?;
            return Ok(Some(message.message_id.to_string()));
        }
        Action::Edit { message_id, text, buttons } => {
            let FormattedText { text, parse_mode, entities } = format_text(text)?;
            let request = EditMessageText {
                parse_mode,
                entities,
                link_preview_options: Some(NO_PREVIEW),
                reply_markup: build_keyboard(buttons),
                ..EditMessageText::new(chat_id, parse_message_id(message_id)?, text)
            };
            api.call(&request).await
        }
        Action::Stream { stream_id, markdown, .. } => {
            // The ID must not be zero, and must differ from that of the chat's previous draft.
            let new_id = || Ok(1 + Timestamp::now().0.rem_euclid(i32::MAX.into()) as i32);
            let draft_id = stream_id.map_or_else(new_id, |id| parse_id(id, "draft"))?;
            let (text, entities) = render_last_part(markdown);
            api.call::<IgnoredAny>(&SendMessageDraft { chat_id, message_thread_id, draft_id, text, entities }).await?;
            return Ok(Some(draft_id.to_string()));
        }
        Action::React { message_id, emoji } => {
            // Telegram's list of reactions omits the variation selector that keyboards add.
            let reaction = Some(vec![ReactionType::Emoji { emoji: emoji.replace('\u{fe0f}', "") }]);
            let request = SetMessageReaction::new(chat_id, parse_message_id(message_id)?);
            api.call(&SetMessageReaction { reaction, ..request }).await
        }
        Action::Typing { is_active: true, .. } => {
            api.call(&SendChatAction { message_thread_id, ..SendChatAction::new(chat_id, ChatAction::Typing) }).await
        }
        // The typing indicator and a draft expire automatically, and end with the bot's next message.
        Action::Typing { is_active: false, .. } | Action::EndStream { .. } => return Ok(None),
    };
    match result {
        Err(error) if error.code != Some(ErrorCode::MessageNotModified) => Err(error.into()),
        _ => Ok(None),
    }
}

struct FormattedText {
    text: String,
    parse_mode: Option<ParseMode>,
    entities: Option<Vec<MessageEntity>>,
}

/// Text with the style `Native` is MarkdownV2, which Telegram parses.
fn format_text(rich_text: &RichText) -> Result<FormattedText, AdapterError> {
    let (text, entities) = render_text(&disable_mentions(rich_text))
        .ok_or_else(|| AdapterError::Rejected("the text exceeds the limits of one Telegram message".into()))?;
    let parse_mode = rich_text.spans.iter().any(|span| span.style == Style::Native).then_some(ParseMode::MarkdownV2);
    Ok(FormattedText { text, parse_mode, entities: (!entities.is_empty()).then_some(entities) })
}

/// A draft has the limits of one message, so it shows the part that is being written.
fn render_last_part(markdown: &str) -> (String, Vec<MessageEntity>) {
    let options = SplitOptions { max_length: MAX_TEXT_LENGTH, split_anywhere: false };
    let last_part = split(&RichText::from_markdown(markdown), options, |part| render_text(part).is_some()).last();
    last_part.as_ref().and_then(render_text).unwrap_or_default()
}

/// Sends an image as a photo, and falls back to a document if Telegram rejects its size or dimensions.
async fn upload_file(
    api: &Api,
    address: &ChatAddress,
    file: &Upload,
    reply_parameters: Option<ReplyParameters>,
) -> Result<SentMessage, AdapterError> {
    let build_form = |file_field: &'static str| {
        let fields = [
            ("chat_id", Some(address.chat.clone())),
            ("message_thread_id", address.thread.clone()),
            ("reply_parameters", reply_parameters.as_ref().and_then(|value| serde_json::to_string(value).ok())),
        ];
        let form = fields
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .fold(Form::new(), |form, (name, value)| form.text(name, value));
        http::make_upload_part(file).map(|part| form.part(file_field, part))
    };
    let file_name = file.name.to_lowercase();
    if file.size <= MAX_PHOTO_BYTES && PHOTO_EXTENSIONS.iter().any(|extension| file_name.ends_with(extension)) {
        match api.upload_file("sendPhoto", build_form("photo")?).await {
            Err(AdapterError::Rejected(_)) => {}
            result => return result,
        }
    }
    api.upload_file("sendDocument", build_form("document")?).await
}

fn parse_id<T: std::str::FromStr>(id: &str, kind: &str) -> Result<T, AdapterError> {
    id.parse().map_err(|_| AdapterError::Rejected(format!("{id:?} is not a Telegram {kind} ID")))
}

fn parse_message_id(id: &str) -> Result<MessageId, AdapterError> {
    parse_id(id, "message or topic").map(MessageId)
}

/// The reply is sent even if the message `reply_to` has been deleted.
fn build_reply_parameters(reply_to: Option<&str>) -> Result<Option<ReplyParameters>, AdapterError> {
    reply_to.map(|id| Ok(ReplyParameters::new(parse_message_id(id)?).allow_sending_without_reply())).transpose()
}

/// Two short buttons share a row. Otherwise each button gets its own row, because phones truncate the labels.
fn build_keyboard(buttons: &[Button]) -> Option<InlineKeyboardMarkup> {
    let column_count =
        if buttons.len() == 2 && buttons.iter().all(|button| button.label.chars().count() <= 14) { 2 } else { 1 };
    let rows = buttons
        .chunks(column_count)
        .map(|row| row.iter().map(|button| InlineKeyboardButton::callback(&button.label, &button.data)));
    (!buttons.is_empty()).then(|| InlineKeyboardMarkup::new(rows))
}
