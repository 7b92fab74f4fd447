//! A paired browser's messages, button clicks and files.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::multipart::MultipartError;
use axum::extract::{Multipart, Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sluice_core::chat::{Attachment, ButtonClick, Message, Quote, RichText, Update, User, UserKind};
use sluice_core::model::time::Timestamp;
use sluice_types::json::replace_lone_surrogates;
use sluice_types::text::sanitize_line;

use crate::database::messages::NewMessage;
use crate::http::app::App;
use crate::http::error::{HttpError, HttpResult};
use crate::http::session::PairedBrowser;
use crate::model::{File, MAX_TEXT_LENGTH, StoredFile, StoredMessage, convert_buttons, convert_text, flatten_text};
use crate::settings::{BOT_ID, is_key};

const MAX_FILES: usize = 10;

#[derive(Deserialize)]
pub struct PageQuery {
    conversation: String,
    before: Option<i64>,
}

pub async fn list_messages(
    State(app): State<Arc<App>>,
    browser: PairedBrowser,
    Query(PageQuery { conversation, before }): Query<PageQuery>,
) -> HttpResult<Json<Vec<StoredMessage>>> {
    Ok(Json(app.database.list_messages(browser.user.id, conversation, before.unwrap_or(i64::MAX)).await?))
}

/// The form field `message`.
#[derive(Deserialize)]
struct Draft {
    key: String,
    conversation: String,
    text: String,
    reply_to: Option<i64>,
    /// How long ago it was written. A message that waited offline expires like any other.
    #[serde(default)]
    age_ms: u64,
}

/// Responds only after core has stored the message. A repeated request has no further effect.
pub async fn submit_message(
    State(app): State<Arc<App>>,
    browser: PairedBrowser,
    form: Multipart,
) -> HttpResult<Json<StoredMessage>> {
    let (draft, files) = parse_form(form).await?;
    let quote = match draft.reply_to {
        Some(id) => Some(convert_quote(find_message(&app, &browser, id).await?, &browser.user)),
        None => None,
    };
    let result = store_message(&app, browser, draft, files, quote).await;
    app.sink.set_warning(result.as_ref().err().map(|error| format!("Failed to store a browser's message: {error:#}")));
    Ok(Json(result?))
}

async fn store_message(
    app: &App,
    browser: PairedBrowser,
    draft: Draft,
    files: Vec<File>,
    quote: Option<Quote>,
) -> anyhow::Result<StoredMessage> {
    let (address, scope) = (browser.get_address(&draft.conversation), browser.get_scope());
    let at = Timestamp::now().minus(Duration::from_millis(draft.age_ms));
    let new_message = NewMessage {
        address: address.clone(),
        is_inbound: true,
        dedup_key: draft.key,
        at,
        text: convert_text(&RichText::literal(&*draft.text)),
        buttons: convert_buttons(&[]),
        files,
        reply_to: draft.reply_to,
    };
    let stored = app.database.insert_message(new_message).await?;
    let mut message = Message::new(stored.id.to_string(), address, scope, browser.user, at, draft.text);
    message.attachments = stored.files.iter().map(convert_file).collect();
    message.quote = quote;
    app.sink.submit(message.into()).await?;
    Ok(stored)
}

async fn find_message(app: &App, browser: &PairedBrowser, id: i64) -> HttpResult<StoredMessage> {
    let message = app.database.find_message(browser.user.id.clone(), id).await?;
    message.ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, format!("Message {id} not found")))
}

/// `user` is the only person in the chat of `message`.
fn convert_quote(message: StoredMessage, user: &User) -> Quote {
    let author = match message.client_key {
        Some(_) => user.clone(),
        None => User { id: BOT_ID.into(), name: BOT_ID.into(), kind: UserKind::Bot },
    };
    Quote {
        id: Some(message.id.to_string()),
        author: Some(author),
        text: flatten_text(&message.text).trim_end().to_owned(),
        attachments: message.files.iter().map(convert_file).collect(),
    }
}

async fn parse_form(mut form: Multipart) -> HttpResult<(Draft, Vec<File>)> {
    let make_error = |message: String| HttpError::new(StatusCode::BAD_REQUEST, message);
    let convert_error = |error: MultipartError| HttpError::new(error.status(), error.body_text());
    let (mut draft_json, mut files) = (String::new(), Vec::new());
    while let Some(field) = form.next_field().await.map_err(convert_error)? {
        match field.file_name().map(|name| sanitize_line(name, 200)) {
            Some(_) if files.len() == MAX_FILES => {
                return Err(make_error(format!("A message can have at most {MAX_FILES} files")));
            }
            Some(name) => files.push(File { name, content: field.bytes().await.map_err(convert_error)? }),
            None => draft_json = field.text().await.map_err(convert_error)?,
        }
    }
    let draft: Draft = serde_json::from_str(&replace_lone_surrogates(&draft_json))
        .map_err(|error| make_error(format!("Invalid form field `message`: {error}")))?;
    if !is_key(&draft.key) || !(draft.conversation.is_empty() || is_key(&draft.conversation)) {
        return Err(make_error("`key` and `conversation` must be 16 lower-case hexadecimal digits".into()));
    }
    if draft.text.chars().count() > MAX_TEXT_LENGTH {
        return Err(make_error(format!("The text has more than {MAX_TEXT_LENGTH} characters. Attach it as a file")));
    }
    Ok((draft, files))
}

fn convert_file(file: &StoredFile) -> Attachment {
    Attachment {
        id: file.id.clone(),
        kind: Attachment::infer_kind(file.image_type.as_deref()).into(),
        name: Some(file.name.clone()),
        mime: file.image_type.clone(),
        size: Some(file.size),
        source: None,
    }
}

#[derive(Deserialize)]
pub struct ClickRequest {
    key: String,
    message_id: i64,
    data: String,
}

/// Responds with core's short text for the click.
pub async fn submit_click(
    State(app): State<Arc<App>>,
    browser: PairedBrowser,
    Json(ClickRequest { key, message_id, data }): Json<ClickRequest>,
) -> HttpResult<Json<String>> {
    let message = find_message(&app, &browser, message_id).await?;
    let (address, scope) = (browser.get_address(&message.conversation), browser.get_scope());
    let click =
        ButtonClick { id: Some(format!("{}/{key:.16}", address.chat)), from: browser.user, address, scope, data };
    Ok(Json(app.sink.submit(Update::ButtonClick(click)).await?.unwrap_or_default()))
}

pub async fn get_file(
    State(app): State<Arc<App>>,
    browser: PairedBrowser,
    Path(id): Path<String>,
) -> HttpResult<impl IntoResponse> {
    let file = app.database.get_file(browser.user.id, id).await?;
    let file = file.ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, "File not found"))?;
    let media_type = file.detect_image_type().unwrap_or("application/octet-stream").to_owned();
    let disposition = format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&file.name, NON_ALPHANUMERIC));
    Ok(([(header::CONTENT_TYPE, media_type), (header::CONTENT_DISPOSITION, disposition)], file.content))
}
