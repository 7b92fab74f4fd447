//! The REST API and the attachment and gateway URLs: authentication, rate limits and routing.

use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use axum::extract::{FromRequest, Multipart, Path, Query, Request, State, WebSocketUpgrade};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::gateway::Connection;
use super::request::{ApiError, ApiRequest, ApiResult, INVALID_FORM_BODY, Parameters};
use super::{
    BOT_ID, BOT_ROLE, Backend, FIRST_DIRECT_CHAT_ID, FIRST_USER_ID, GUILD, TEAM_ROLE, as_text, get_token, make_bot_user,
};
use crate::state::abort_response;
use crate::{InjectedFailure, RequestKind, is_bot};

const GLOBAL_LIMIT: (u32, Duration) = (50, Duration::from_secs(1));
/// The commonly observed limit. Discord documents only the response headers.
const EDIT_LIMIT: (u32, Duration) = (5, Duration::from_secs(5));
/// View Channel, Send Messages and Send Messages in Threads.
const BASE_PERMISSIONS: u64 = 1 << 10 | 1 << 11 | 1 << 38;
const CREATE_PUBLIC_THREADS: u64 = 1 << 35;

pub(super) fn build_router(backend: Arc<Backend>) -> Router {
    Router::new()
        .route("/api/v10/{*path}", any(handle_request))
        .route("/attachments/{id}", get(handle_download))
        .route("/gateway/", get(handle_connect))
        .route("/resume/", get(handle_connect))
        .with_state(backend)
}

fn make_error_response((status, code, message): ApiError) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(json!({ "code": code, "message": message }))).into_response()
}

fn make_rate_limit_response(delay: Duration, global: bool) -> Response {
    let body =
        json!({ "message": "You are being rate limited.", "retry_after": delay.as_secs_f64(), "global": global });
    let headers = [(header::RETRY_AFTER, delay.as_secs_f64().ceil().to_string())];
    (StatusCode::TOO_MANY_REQUESTS, headers, Json(body)).into_response()
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).map_or("", |value| value.to_str().unwrap())
}

/// Returns the response of `handler`, unless a failure is injected for `kind`.
async fn apply_failure(backend: &Backend, kind: RequestKind, handler: impl FnOnce() -> Response) -> Response {
    match backend.state.take_failure(kind) {
        InjectedFailure::None => handler(),
        InjectedFailure::RateLimit(delay) => make_rate_limit_response(delay, false),
        InjectedFailure::ServerError | InjectedFailure::Conflict => {
            (StatusCode::BAD_GATEWAY, "<html>Bad gateway</html>").into_response()
        }
        InjectedFailure::Forbidden => make_error_response((403, 50013, "Missing Permissions")),
        InjectedFailure::LostResponse => {
            handler();
            abort_response()
        }
        InjectedFailure::Hang(delay) => {
            tokio::time::sleep(delay).await;
            abort_response()
        }
    }
}

async fn handle_connect(
    State(backend): State<Arc<Backend>>,
    uri: Uri,
    headers: HeaderMap,
    Query(query): Query<Parameters>,
    upgrade: WebSocketUpgrade,
) -> Response {
    if json!(query) != json!({ "v": "10", "encoding": "json" }) {
        backend.record_violation("the gateway URL lacks v=10 or encoding=json");
    }
    let is_at_resume_url = uri.path() == "/resume/";
    if is_at_resume_url && backend.lock_server().gateway.cannot_resume {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    let (socket_backend, host) = (backend.clone(), get_header(&headers, "host").to_owned());
    let serve = move |socket| Connection::new(socket_backend, host, is_at_resume_url).serve(socket);
    apply_failure(&backend, RequestKind::Receive, || upgrade.on_upgrade(serve)).await
}

async fn handle_download(
    State(backend): State<Arc<Backend>>,
    Path(id): Path<String>,
    Query(query): Query<Parameters>,
    headers: HeaderMap,
) -> Response {
    if headers.contains_key(header::AUTHORIZATION) {
        backend.record_violation("the token was sent to an attachment URL");
    }
    let expiry = UNIX_EPOCH + Duration::from_secs(u64::from_str_radix(&query["ex"], 16).unwrap());
    let file = backend.lock_server().files.get(&id).cloned().filter(|_| backend.state.now() < expiry);
    let file = file.ok_or((StatusCode::NOT_FOUND, "This content is no longer available."));
    apply_failure(&backend, RequestKind::Download, || file.into_response()).await
}

async fn parse_request(request: Request) -> Option<ApiRequest> {
    let mut api_request = ApiRequest { query: Query::try_from_uri(request.uri()).ok()?.0, ..ApiRequest::default() };
    match get_header(request.headers(), "content-type").split(';').next()? {
        "application/json" => api_request.body = Json::from_request(request, &()).await.ok()?.0,
        "multipart/form-data" => {
            let mut form = Multipart::from_request(request, &()).await.ok()?;
            while let Some(field) = form.next_field().await.ok()? {
                match field.name()? {
                    "payload_json" => api_request.body = serde_json::from_slice(&field.bytes().await.ok()?).ok()?,
                    "files[0]" => api_request.file = Some((field.file_name()?.into(), field.bytes().await.ok()?)),
                    _ => return None,
                }
            }
        }
        _ => {}
    }
    Some(api_request)
}

async fn handle_request(State(backend): State<Arc<Backend>>, Path(path): Path<String>, request: Request) -> Response {
    let (method, headers) = (request.method().to_string(), request.headers().clone());
    let Some(api_request) = parse_request(request).await else { return make_error_response(INVALID_FORM_BODY) };
    if !get_header(&headers, "user-agent").starts_with("DiscordBot (") {
        backend.record_violation("User-Agent does not start with DiscordBot");
    }
    backend.lock_server().requests.push((format!("{method} {path}"), api_request.body.clone()));
    let segments: Vec<&str> = path.split('/').collect();
    let respond = |result: ApiResult| match result {
        Ok(Value::Null) => StatusCode::NO_CONTENT.into_response(),
        Ok(body) => crate::json::make_response(&body),
        Err(error) => make_error_response(error),
    };
    match (&*method, &segments[..]) {
        ("POST", ["interactions", _, token, "callback"]) => {
            return respond(acknowledge_interaction(&backend, token, &api_request.body));
        }
        ("POST", ["webhooks", BOT_ID, token]) => return respond(create_follow_up(&backend, token, &api_request.body)),
        _ if get_header(&headers, "authorization") != format!("Bot {}", get_token()) => {
            return make_error_response((401, 0, "401: Unauthorized"));
        }
        // These run beside every connection, where they would consume the failures that are meant for other requests.
        ("GET", ["applications", BOT_ID, "commands"]) => {
            return respond(Ok(backend.lock_server().commands.clone().into()));
        }
        ("PUT", ["applications", BOT_ID, "commands"]) => return respond(set_commands(&backend, api_request.body)),
        ("GET", ["channels", id, "messages"]) if backend.state.should_history_fail(id).await => {
            return make_error_response((500, 0, "500: Internal Server Error"));
        }
        _ => {}
    }

    // A bucket covers one route in one channel or guild.
    let bucket = format!("{method}-{}-{}-{}", segments[0], segments.get(2).unwrap_or(&""), segments.len());
    let default_limit = if method == "PATCH" { EDIT_LIMIT } else { (20, Duration::from_millis(100)) };
    let limit = backend.lock_server().bucket.filter(|_| segments[0] == "channels").unwrap_or(default_limit);
    if let (None, delay) = consume_rate_limit(&backend, "global".into(), GLOBAL_LIMIT) {
        return make_rate_limit_response(delay, true);
    }
    let (remaining, reset) = consume_rate_limit(&backend, format!("{bucket} {:?}", segments.get(1)), limit);
    if method == "PATCH" && remaining.is_none() {
        backend.state.update(|state| state.rate_limited_count += 1);
    }
    let kind = if matches!((&*method, &segments[..]), ("POST", ["channels", _, "messages"])) {
        RequestKind::Send
    } else {
        RequestKind::Other
    };
    let handler = || respond(route_request(&backend, &method, &segments, get_header(&headers, "host"), api_request));
    let response = if remaining.is_some() {
        apply_failure(&backend, kind, handler).await
    } else {
        make_rate_limit_response(reset, false)
    };
    let rate_limit_headers = [
        ("x-ratelimit-bucket", bucket),
        ("x-ratelimit-limit", limit.0.to_string()),
        ("x-ratelimit-remaining", remaining.unwrap_or(0).to_string()),
        ("x-ratelimit-reset-after", format!("{:.3}", reset.as_secs_f64() + 0.001)),
    ];
    (rate_limit_headers, response).into_response()
}

/// Counts one request. Returns the remaining count, or `None` if `limit` is exceeded, and the time until reset.
fn consume_rate_limit(backend: &Backend, key: String, (limit, length): (u32, Duration)) -> (Option<u32>, Duration) {
    let (mut server, now) = (backend.lock_server(), Instant::now());
    server.rate_limit_windows.retain(|_, (end, _)| *end > now);
    let (end, request_count) = server.rate_limit_windows.entry(key).or_insert((now + length, 0));
    *request_count += 1;
    let result = (limit.checked_sub(*request_count), *end - now);
    server.rate_limited_count += usize::from(result.0.is_none());
    result
}

fn route_request(backend: &Backend, method: &str, path: &[&str], host: &str, api_request: ApiRequest) -> ApiResult {
    if let ["channels", id, rest @ ..] = path {
        let channel = backend.lock_server().get_channel(id).ok_or((404, 10003, "Unknown Channel"))?;
        if backend.lock_server().hidden_channels.contains(*id) {
            return Err((403, 50001, "Missing Access"));
        }
        return super::messages::route_request(backend, method, channel, rest, api_request);
    }
    let mut server = backend.lock_server();
    Ok(match (method, path) {
        ("GET", ["users", "@me"]) => make_bot_user(),
        ("GET", ["users", "@me", "guilds"]) if server.is_in_no_guild => json!([]),
        ("GET", ["users", "@me", "guilds"]) => json!([{ "id": GUILD, "name": "Server" }]),
        ("POST", ["users", "@me", "channels"]) => {
            if std::mem::take(&mut server.rejects_next_direct_chat) {
                return Err((400, 40003, "You are opening direct messages too fast"));
            }
            let id = as_text(&api_request.body["recipient_id"]).parse::<u64>().map_err(|_| INVALID_FORM_BODY)?;
            match id.checked_sub(FIRST_USER_ID).and_then(|number| u32::try_from(number).ok()) {
                Some(number) if is_bot(number) => return Err((400, 50007, "Cannot send messages to this user")),
                Some(number) => server.get_channel(&(FIRST_DIRECT_CHAT_ID + u64::from(number)).to_string()).into(),
                None => return Err((400, 50033, "Invalid Recipient(s)")),
            }
        }
        ("GET", ["applications", "@me"]) => json!({
            "id": BOT_ID, "name": "Sluice", "flags": if server.is_content_intent_disabled { 0 } else { 1 << 19 },
            "interactions_endpoint_url": server.interactions_url,
        }),
        ("GET", ["gateway", "bot"]) => {
            json!({ "url": format!("ws://{host}/gateway"), "shards": 1, "session_start_limit": server.gateway.get_session_start_limit() })
        }
        ("GET", ["guilds", _, "roles"]) => {
            let bot_permissions = if server.may_create_threads { CREATE_PUBLIC_THREADS } else { 0 };
            json!([
                { "id": GUILD, "name": "@everyone", "permissions": BASE_PERMISSIONS.to_string() },
                { "id": TEAM_ROLE, "name": "Team", "permissions": "0" },
                { "id": BOT_ROLE, "name": "Sluice", "permissions": bot_permissions.to_string(), "managed": true, "tags": { "bot_id": BOT_ID } },
            ])
        }
        ("GET", ["guilds", _, "members", BOT_ID]) => json!({ "user": make_bot_user(), "roles": [BOT_ROLE, TEAM_ROLE] }),
        ("GET", ["guilds", guild, "threads", "active"]) => {
            let is_active =
                |channel: &Value| channel["guild_id"] == *guild && channel["thread_metadata"]["archived"] == false;
            let threads: Vec<_> =
                server.channels.keys().filter_map(|id| server.get_channel(id)).filter(is_active).collect();
            json!({ "threads": threads, "members": [] })
        }
        _ => return Err((404, 0, "404: Not Found")),
    })
}

fn set_commands(backend: &Backend, body: Value) -> ApiResult {
    let has_valid_names = |item: &Value| {
        let name = as_text(&item["name"]);
        (1..=32).contains(&name.len())
            && name == name.to_lowercase()
            && (1..=100).contains(&as_text(&item["description"]).chars().count())
    };
    let is_valid = |command: &Value| {
        has_valid_names(command) && command["options"].as_array().into_iter().flatten().all(has_valid_names)
    };
    let commands = body
        .as_array()
        .filter(|commands| commands.len() <= 100 && commands.iter().all(is_valid))
        .ok_or(INVALID_FORM_BODY)?;
    backend.lock_server().commands = commands.clone();
    backend
        .state
        .update(|state| state.commands = commands.iter().map(|command| as_text(&command["name"]).into()).collect());
    Ok(body)
}

fn acknowledge_interaction(backend: &Backend, token: &str, body: &Value) -> ApiResult {
    let mut server = backend.lock_server();
    match server.interactions.get_mut(token) {
        Some((_, true)) => return Err((400, 40060, "Interaction has already been acknowledged.")),
        _ if !matches!(body["type"].as_u64(), Some(4..=7)) => return Err(INVALID_FORM_BODY),
        Some((created_at, acknowledged)) if created_at.elapsed() < Duration::from_secs(3) => *acknowledged = true,
        _ => return Err((404, 10062, "Unknown interaction")),
    }
    server.acknowledged_count += 1;
    Ok(Value::Null)
}

fn create_follow_up(backend: &Backend, token: &str, body: &Value) -> ApiResult {
    if !matches!(backend.lock_server().interactions.get(token), Some((_, true))) {
        return Err((404, 10015, "Unknown Webhook"));
    }
    let (text, _) = super::messages::render_content(backend, body)?;
    if body["flags"].as_u64().is_none_or(|flags| flags & 1 << 6 == 0) {
        backend.record_violation("the response to an interaction is not ephemeral");
    }
    backend.lock_server().ephemeral_messages.push(text);
    Ok(json!({ "id": backend.generate_id() }))
}
