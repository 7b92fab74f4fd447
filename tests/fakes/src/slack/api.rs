//! The Web API: authentication, scopes, rate limits and method dispatch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Form, Json, Router};
use serde_json::{Value, json};

use super::request::{ApiResult, Arguments, get_bearer_token};
use super::{
    BOT_ID, BOT_NAME, BOT_USER_ID, Backend, EMOJI, Slack, TEAM_ID, blocks, files, get_app_token, get_bot_token,
    get_conversation_type, merge_objects, parse_number, socket,
};
use crate::state::abort_response;
use crate::{BotMessage, InjectedFailure, Platform, Reaction, RequestKind, is_bot};

const OPEN_CONNECTION_METHOD: &str = "apps.connections.open";
const TYPING_EMOJI: &str = "hourglass_flowing_sand";

pub(super) fn build_router(backend: Arc<Backend>) -> Router {
    Router::new()
        .route("/api/{method}", post(handle_method))
        .route("/link", get(socket::handle_connect))
        .route("/upload/{id}", post(files::handle_upload))
        .route("/files-pri/{id}", get(files::handle_download))
        .with_state(backend)
}

fn get_required_scope(method: &str, arguments: &Arguments) -> Option<&'static str> {
    match method {
        _ if method.starts_with("chat.") => Some("chat:write"),
        "conversations.history" | "conversations.replies" => {
            get_conversation_type(arguments.get("channel")?).map(|(_, scope)| scope)
        }
        "conversations.info" if arguments.get("channel")?.starts_with('D') => Some("im:read"),
        "conversations.info" if arguments.get("channel")?.starts_with('G') => Some("groups:read"),
        "conversations.info" => Some("channels:read"),
        "conversations.open" => Some("im:write"),
        "files.getUploadURLExternal" | "files.completeUploadExternal" => Some("files:write"),
        "files.info" => Some("files:read"),
        "reactions.add" | "reactions.remove" => Some("reactions:write"),
        "users.info" | "bots.info" => Some("users:read"),
        _ => None,
    }
}

/// Returns the number of requests per minute that the method's rate limit tier guarantees.
fn get_rate_limit(method: &str) -> Option<usize> {
    match method {
        "chat.startStream" | "chat.stopStream" => Some(20),
        "chat.update" | "chat.delete" => Some(50),
        "chat.appendStream" => Some(100),
        _ => None,
    }
}

fn make_error_response(code: &str) -> Response {
    Json(json!({ "ok": false, "error": code })).into_response()
}

fn make_rate_limit_response(seconds: u64) -> Response {
    (StatusCode::TOO_MANY_REQUESTS, [(header::RETRY_AFTER, seconds.to_string())], make_error_response("ratelimited"))
        .into_response()
}

async fn handle_method(
    State(backend): State<Arc<Backend>>,
    Path(method): Path<String>,
    headers: HeaderMap,
    Form(arguments): Form<HashMap<String, String>>,
) -> Response {
    backend.lock_server().requests.push((method.clone(), json!(arguments)));
    let (expected_token, wrong_type_token) = if method == OPEN_CONNECTION_METHOD {
        (get_app_token(), get_bot_token())
    } else {
        (get_bot_token(), get_app_token())
    };
    match get_bearer_token(&headers) {
        None => return make_error_response("not_authed"),
        Some(token) if token == wrong_type_token => return make_error_response("not_allowed_token_type"),
        Some(token) if token != expected_token => return make_error_response("invalid_auth"),
        Some(_) => {}
    }
    let is_stalled = |name: &String| *name == method || Some(name) == arguments.get("channel");
    while backend.lock_server().stalled.iter().any(is_stalled) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    if matches!(&*method, "conversations.history" | "conversations.replies")
        && backend.state.should_history_fail(arguments.get("channel").map_or("", String::as_str)).await
    {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    }
    if let Some(delay) = get_rate_limit(&method).and_then(|limit| backend.state.check_rate_limit(method.clone(), limit))
    {
        return make_rate_limit_response(delay.as_secs_f64().ceil() as u64);
    }
    let scopes = if method == OPEN_CONNECTION_METHOD {
        "connections:write".into()
    } else {
        Vec::from_iter(backend.lock_server().scopes.clone()).join(",")
    };
    ([("x-oauth-scopes", scopes)], handle_authorized(&backend, &method, &Arguments(arguments)).await).into_response()
}

async fn handle_authorized(backend: &Arc<Backend>, method: &str, arguments: &Arguments) -> Response {
    let bucket = format!("{method} {}", arguments.get("channel").unwrap_or_default());
    let injected_error = {
        let mut server = backend.lock_server();
        let missing_scope = get_required_scope(method, arguments).filter(|scope| !server.scopes.contains(*scope));
        if let Some(missing_scope) = missing_scope
            .or((method == OPEN_CONNECTION_METHOD && server.app_token_lacks_scope).then_some("connections:write"))
        {
            return Json(json!({ "ok": false, "error": "missing_scope", "needed": missing_scope })).into_response();
        }
        if server.rate_limit_deadlines.get(&bucket).is_some_and(|&deadline| Instant::now() < deadline) {
            server.early_retry_count += 1;
            return make_rate_limit_response(1);
        }
        if arguments.get("channel").is_some_and(|channel| server.failing.contains(channel)) {
            return make_error_response("internal_error");
        }
        if let Some(interval) = server.history_interval.filter(|_| method == "conversations.history") {
            server.rate_limit_deadlines.insert(bucket.clone(), Instant::now() + interval);
        }
        server.errors.iter().position(|(failing, _)| *failing == method).map(|index| server.errors.remove(index).1)
    };
    let failure = match injected_error {
        None | Some("") => backend.state.take_failure(match method {
            "chat.postMessage" | "files.completeUploadExternal" => RequestKind::Send,
            _ => RequestKind::Other,
        }),
        Some("ratelimited") => InjectedFailure::RateLimit(Duration::from_secs(1)),
        Some(code) => return make_error_response(code),
    };
    match failure {
        InjectedFailure::RateLimit(delay) => {
            backend.lock_server().rate_limit_deadlines.insert(bucket, Instant::now() + delay);
            make_rate_limit_response(delay.as_secs_f64().ceil() as u64)
        }
        InjectedFailure::ServerError => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        InjectedFailure::Hang(delay) => {
            tokio::time::sleep(delay).await;
            abort_response()
        }
        InjectedFailure::Forbidden => make_error_response("restricted_action"),
        InjectedFailure::None | InjectedFailure::Conflict | InjectedFailure::LostResponse => {
            match backend.execute_method(method, arguments) {
                _ if failure == InjectedFailure::LostResponse => abort_response(),
                Ok(fields) => crate::json::make_response(&merge_objects(json!({ "ok": true }), fields)),
                Err(code) => make_error_response(code),
            }
        }
    }
}

impl Backend {
    fn execute_method(self: &Arc<Self>, method: &str, arguments: &Arguments) -> ApiResult {
        match method {
            OPEN_CONNECTION_METHOD => Ok(self.open_connection()),
            "auth.test" => Ok(
                json!({ "user": BOT_NAME, "user_id": BOT_USER_ID, "bot_id": BOT_ID, "team_id": TEAM_ID, "team": "Team" }),
            ),
            "bots.info" if arguments.get("bot") == Some(BOT_ID) => {
                Ok(json!({ "bot": { "id": BOT_ID, "app_id": self.lock_server().bot_app_id } }))
            }
            "users.info" => {
                let number = parse_number(arguments.require("user")?).ok_or("user_not_found")?;
                let profile = json!({ "display_name": "", "real_name": format!("user{number}") });
                Ok(
                    json!({ "user": { "id": Slack::get_user_id(number), "name": "login", "is_bot": is_bot(number), "profile": profile } }),
                )
            }
            "conversations.open" => match parse_number(arguments.require("users")?).ok_or("user_not_found")? {
                number if is_bot(number) => Err("cannot_dm_bot"),
                number => Ok(json!({ "channel": { "id": Slack::get_direct_chat_id(number) } })),
            },
            "conversations.info" if !arguments.require("channel")?.starts_with('D') => {
                let id = arguments.require("channel")?;
                Ok(
                    json!({ "channel": { "id": id, "name": format!("room{}", parse_number(id).ok_or("channel_not_found")?) } }),
                )
            }
            "conversations.info" => {
                let number = parse_number(arguments.require("channel")?).ok_or("channel_not_found")?;
                Ok(
                    json!({ "channel": { "id": Slack::get_direct_chat_id(number), "is_im": true, "user": Slack::get_user_id(number) } }),
                )
            }
            "conversations.history" => self.get_history(arguments),
            "conversations.replies" => self.get_replies(arguments),
            "chat.postMessage" => {
                let (channel, (fields, rendered)) =
                    (self.require_membership(arguments, "channel")?, self.parse_content(arguments)?);
                if ["unfurl_links", "unfurl_media"].iter().any(|flag| arguments.get(flag) != Some("false")) {
                    self.record_violation("unfurl_links or unfurl_media is not false");
                }
                Ok(json!({ "channel": channel, "ts": self.post_as_bot(channel, fields, arguments, rendered) }))
            }
            "chat.postEphemeral" => {
                let _ = (
                    self.require_membership(arguments, "channel")?,
                    arguments.require("user")?,
                    self.parse_content(arguments)?,
                );
                Ok(json!({ "message_ts": self.generate_ts(Duration::ZERO) }))
            }
            "chat.update" => self.update_bot_message(arguments),
            "chat.startStream" => self.start_stream(arguments),
            "chat.appendStream" => self.append_stream(arguments),
            "chat.stopStream" => self.stop_stream(arguments),
            "chat.delete" => self.delete_stream(arguments),
            "reactions.add" | "reactions.remove" => self.set_reaction(arguments, method == "reactions.add"),
            "files.getUploadURLExternal" => self.begin_upload(arguments),
            "files.completeUploadExternal" => self.complete_upload(arguments),
            "files.info" => Ok(
                json!({ "file": self.lock_server().files.get(arguments.require("file")?).ok_or("file_not_found")?.0 }),
            ),
            _ => Err("unknown_method"),
        }
    }

    fn record_violation(&self, description: &str) {
        self.state.update(|state| state.violations.push(description.into()));
    }

    /// Returns the stored fields of a message and its rendered form.
    fn parse_content(&self, arguments: &Arguments) -> Result<(Value, BotMessage), &'static str> {
        let text = arguments.get("text").unwrap_or_default();
        let resolves_names =
            matches!(arguments.get("link_names"), Some("true" | "1")) || arguments.get("parse") == Some("full");
        if text.contains("<!") || text.contains("<@") || (resolves_names && text.contains('@')) {
            self.record_violation(&format!("{text:?} contains a mention that notifies users"));
        }
        match arguments.get("blocks") {
            Some(json) => {
                let blocks: Value = serde_json::from_str(json).map_err(|_| "invalid_blocks_format")?;
                Ok((
                    json!({ "text": text, "blocks": blocks }),
                    blocks::render_blocks(&blocks, |description| self.record_violation(description))?,
                ))
            }
            None if text.is_empty() => Err("no_text"),
            None => {
                Ok((json!({ "text": text, "blocks": [] }), BotMessage { text: text.into(), ..BotMessage::default() }))
            }
        }
    }

    fn update_bot_message(self: &Arc<Self>, arguments: &Arguments) -> ApiResult {
        let (channel, ts) = (self.require_membership(arguments, "channel")?, arguments.require("ts")?);
        let previous = self.find_message(channel, ts).ok_or("message_not_found")?;
        if previous["user"] != BOT_USER_ID {
            return Err("cant_update_message");
        }
        if arguments.get("text").is_some_and(|text| text.chars().count() > 4000) {
            return Err("msg_too_long");
        }
        let (fields, rendered) = self.parse_content(arguments)?;
        self.update_message(channel, previous, fields);
        self.state.update(|state| state.apply_edit(ts, rendered));
        Ok(json!({ "channel": channel, "ts": ts }))
    }

    fn set_reaction(self: &Arc<Self>, arguments: &Arguments, should_add: bool) -> ApiResult {
        let (chat, ts, name) = (
            self.require_membership(arguments, "channel")?,
            arguments.require("timestamp")?,
            arguments.require("name")?,
        );
        self.find_message(chat, ts).ok_or("message_not_found")?;
        let (_, emoji) =
            EMOJI.iter().find(|(known, _)| name.split("::").next() == Some(known)).ok_or("invalid_name")?;
        let key = (chat.to_owned(), ts.to_owned(), name.to_owned());
        if !should_add {
            return self.lock_server().reactions.remove(&key).then(|| json!({})).ok_or("no_reaction");
        }
        self.lock_server().reactions.insert(key).then_some(()).ok_or("already_reacted")?;
        self.state.update(|state| match name {
            TYPING_EMOJI => state.typing.push(chat.into()),
            _ => state.reactions.push(Reaction { chat: chat.into(), message: ts.into(), emoji: (*emoji).into() }),
        });
        self.publish_reaction(BOT_USER_ID, chat, ts, name);
        Ok(json!({}))
    }
}
