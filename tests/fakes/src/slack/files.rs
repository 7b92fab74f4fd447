//! The three steps of a file upload, and authenticated downloads.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use serde_json::{Value, json};

use super::request::{ApiResult, Arguments, get_bearer_token};
use super::{Backend, get_bot_token};
use crate::state::abort_response;
use crate::{BotMessage, InjectedFailure, RequestKind};

impl Backend {
    pub(super) fn create_file(&self, name: &str, size: usize, bytes: Option<Bytes>) -> Value {
        let mut server = self.lock_server();
        let id = format!("F{:010}", server.files.len());
        let url = format!("http://{}/files-pri/{id}", server.origin);
        let mime = if name.ends_with(".html") { "text/html" } else { "application/octet-stream" };
        let fields = json!({ "id": id, "name": name, "size": size, "mimetype": mime, "mode": "hosted", "url_private_download": url });
        server.files.insert(id, (fields.clone(), bytes));
        fields
    }

    pub(super) fn begin_upload(&self, arguments: &Arguments) -> ApiResult {
        let length =
            arguments.require("length")?.parse().ok().filter(|&length| length > 0).ok_or("invalid_arguments")?;
        let id = self.create_file(arguments.require("filename")?, length, None)["id"].as_str().unwrap().to_owned();
        Ok(json!({ "upload_url": format!("http://{}/upload/{id}", self.lock_server().origin), "file_id": id }))
    }

    pub(super) fn complete_upload(self: &Arc<Self>, arguments: &Arguments) -> ApiResult {
        let channel = self.require_membership(arguments, "channel_id")?;
        let files: Value = serde_json::from_str(arguments.require("files")?).map_err(|_| "invalid_arguments")?;
        let stored_file = self.lock_server().files.get(files[0]["id"].as_str().unwrap_or_default()).cloned();
        let Some((file, Some(bytes))) = stored_file else { return Err("file_not_found") };
        let rendered =
            BotMessage { file: Some((file["name"].as_str().unwrap().into(), bytes)), ..BotMessage::default() };
        self.post_as_bot(channel, json!({ "subtype": "file_share", "text": "", "files": [file] }), arguments, rendered);
        Ok(json!({ "files": [{ "id": file["id"] }] }))
    }
}

pub(super) async fn handle_upload(
    State(backend): State<Arc<Backend>>,
    Path(id): Path<String>,
    body: Bytes,
) -> StatusCode {
    match backend.lock_server().files.get_mut(&id) {
        Some((fields, bytes @ None)) if fields["size"] == body.len() => {
            *bytes = Some(body);
            StatusCode::OK
        }
        _ => StatusCode::BAD_REQUEST,
    }
}

pub(super) async fn handle_download(
    State(backend): State<Arc<Backend>>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Response {
    if let Some(redirect_url) = &backend.lock_server().download_redirect {
        return Redirect::temporary(redirect_url).into_response();
    }
    let login_page = Html("<!DOCTYPE html><title>Sign in</title>").into_response();
    if get_bearer_token(&headers) != Some(&get_bot_token()) || !backend.lock_server().scopes.contains("files:read") {
        return login_page;
    }
    let stored_file = backend.lock_server().files.get(&id).cloned();
    match (backend.state.take_failure(RequestKind::Download), stored_file) {
        (InjectedFailure::Forbidden, _) => login_page,
        (InjectedFailure::ServerError | InjectedFailure::RateLimit(_), _) => StatusCode::BAD_GATEWAY.into_response(),
        (InjectedFailure::LostResponse | InjectedFailure::Hang(_), _) => abort_response(),
        (_, Some((fields, Some(bytes)))) => {
            let mime = fields["mimetype"].as_str().unwrap().to_owned();
            ([(header::CONTENT_TYPE, mime), (header::CONTENT_DISPOSITION, "attachment".into())], bytes).into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}
