//! `POST /`: converts a bearer sender's request to an event.

use std::io::Write;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use sluice_core::Context;
use sluice_core::event::inbound::{ChatClaim, EventOptions, InboundEvent};
use sluice_core::event::truncate::MAX_VALUE;
use sluice_core::model::meta::Meta;
use sluice_types::escape::escape_attribute;
use sluice_types::text::sanitize_line;

use super::approval;
use super::connections::Connection;
use super::state::AppState;
use crate::auth::credentials::is_reserved_name;
use crate::auth::senders::{SENDER_CHAT_PREFIX, Sender};
use crate::body::{BufferedBody, ContentEncoding, run_by_size};
use crate::message::{Format, Message, Upload};
use crate::rejection::Rejection;
use crate::translate::{parse_route_target, write_inbox_file};

/// Further files are named only in the text.
const MAX_FILE_ATTRIBUTES: usize = 4;

pub async fn handle_request(State(app): State<Arc<AppState>>, request: Request) -> Response {
    match app.authenticate_request(request.headers()).await {
        Ok(sender) => handle_authenticated_request(&app, &sender, request).await,
        Err(rejection) => app.reject_request(None, rejection),
    }
}

pub async fn handle_authenticated_request(app: &AppState, sender: &Sender, request: Request) -> Response {
    let result = submit_message(app, sender, request).await;
    result.unwrap_or_else(|rejection| app.log_rejection(sender.origin(), rejection).into_response())
}

async fn submit_message(app: &AppState, sender: &Sender, request: Request) -> Result<Response, Rejection> {
    let (head, body) = request.into_parts();
    let encoding = ContentEncoding::from_headers(&head.headers)?;
    let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let format = Format::from_content_type(content_type)?;
    let body = app.authenticated_memory.read_body(body).await?;
    let _pin = head.extensions.get().map(Connection::pin);
    let BufferedBody { bytes, permit: _permit } = app.body_processor.decode_body(body, encoding).await?;
    let length = bytes.len();
    let mut message = app.body_processor.process_body(bytes, move |bytes| format.parse_body(&bytes)).await?;
    app.authorize_sender(sender).await?;
    if sender.is_approver
        && let Some(response) = approval::record_verdict(&app.context, sender, &message).await?
    {
        return Ok(response);
    }
    let (payload, uploads) = (message.payload.take(), std::mem::take(&mut message.files));
    let mut event = build_event(app, sender, &head, message)?;
    if payload.is_some() || !uploads.is_empty() {
        let (_permit, context) = (app.translation_permits.acquire().await, app.context.clone());
        event = run_by_size(length, move || attach_files(&context, event, payload, uploads)).await?;
    }
    app.submit_event(sender, event).await
}

/// Saves the parts of a body that are not its text, and names them in `event`.
fn attach_files(
    context: &Context,
    mut event: InboundEvent,
    payload: Option<String>,
    uploads: Vec<Upload>,
) -> Result<InboundEvent, Rejection> {
    for (index, Upload { name, content }) in uploads.into_iter().enumerate() {
        let file = write_inbox_file(context, &name, |file| file.write_all(&content))?;
        let path = file.path().to_string_lossy();
        event.content += &format!("\n[Attached: {}, {} bytes, in {path}]", sanitize_line(&name, 200), content.len());
        if index < MAX_FILE_ATTRIBUTES {
            event.meta.set(if index == 0 { "file_path".into() } else { format!("file_path_{}", index + 1) }, path);
        }
        event.options.files.push(file);
    }
    if let Some(json) = payload {
        let file = write_inbox_file(context, "payload.json", |file| file.write_all(json.as_bytes()))?;
        event.meta.set("payload_path", file.path().to_string_lossy());
        // Truncation removes attributes from the end.
        event.meta.move_to_front("payload_path");
        event.meta.move_to_front("chat_id");
        event.options.files.push(file);
    }
    Ok(event)
}

fn build_event(app: &AppState, sender: &Sender, head: &Parts, mut message: Message) -> Result<InboundEvent, Rejection> {
    if !is_reserved_name(sender.name()) {
        message.restrict_to_named_sender();
    }
    let Message { text, fields, is_passthrough, .. } = message;
    let mut meta = Meta::default();
    if !is_passthrough {
        meta.set("channel", &*app.context.name);
        meta.set("sender", sender.name());
    }
    meta.extend_untrusted(fields);
    if !is_passthrough && (app.settings.enable_reply || sender.has_reply_target) && meta.get("chat_id").is_none() {
        meta.set("chat_id", sender.get_default_chat_id());
    }
    meta.move_to_front("chat_id");

    let mut options = EventOptions { is_passthrough, ..EventOptions::new(parse_route_target(&head.uri)) };
    if let Some(label) = meta.get("chat_id") {
        let chat_id = escape_attribute(label);
        if chat_id.len() > MAX_VALUE {
            return Err(Rejection::bad_request(format!("the chat_id exceeds {MAX_VALUE} bytes")));
        }
        if chat_id.strip_prefix(SENDER_CHAT_PREFIX).is_some_and(|owner| owner != sender.owner()) {
            return Err(Rejection::chat_owner_mismatch());
        }
        options.chat = Some(chat_id.into_owned());
        options.claim = Some(ChatClaim { owner: sender.owner().to_owned(), label: label.to_owned() });
    }
    let idempotency_key = head.headers.get("idempotency-key").filter(|key| !key.is_empty());
    options.dedup_keys.extend(idempotency_key.map(|key| sender.make_dedup_key(key)));
    Ok(InboundEvent { origin: sender.get_event_origin(), content: text, meta, options })
}
