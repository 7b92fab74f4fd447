//! The Bot API methods, with their documented limits and errors.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, Multipart, Path, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Backend, get_token, make_bot_user};
use crate::state::abort_response;
use crate::{BotMessage, InjectedFailure, Reaction, RequestKind};

const REACTIONS: &str = "❤ 👍 👎 🔥 🥰 👏 😁 🤔 🤯 😱 😢 🎉 🙏 👌 💯 ⚡ 🏆 👀 ✍ 🤝";
const POLLING_CONFLICT_MESSAGE: &str =
    "Conflict: terminated by other getUpdates request; make sure that only one bot instance is running";

/// The `error_code`, `description` and `parameters` of an error response.
pub(super) struct Error(u16, String, Value);

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let Self(code, description, parameters) = self;
        (
            StatusCode::from_u16(code).unwrap(),
            Json(json!({ "ok": false, "error_code": code, "description": description, "parameters": parameters })),
        )
            .into_response()
    }
}

fn make_error(code: u16, description: &str) -> Error {
    Error(code, description.into(), json!({}))
}

pub(super) fn make_rate_limit_error(delay: Duration) -> Error {
    let seconds = delay.as_secs_f64().ceil() as u64;
    Error(429, format!("Too Many Requests: retry after {seconds}"), json!({ "retry_after": seconds }))
}

pub(super) fn require(condition: bool, description: &str) -> Result<(), Error> {
    condition.then_some(()).ok_or_else(|| make_error(400, &format!("Bad Request: {description}")))
}

pub(super) fn build_router(backend: Arc<Backend>) -> Router {
    Router::new()
        .route("/{bot}/{method}", any(handle_method))
        .route("/file/{bot}/files/{id}", get(handle_download))
        .with_state(backend)
}

async fn apply_failure(failure: InjectedFailure, handler: impl Future<Output = Response>) -> Response {
    match failure {
        InjectedFailure::None => handler.await,
        InjectedFailure::RateLimit(delay) => make_rate_limit_error(delay).into_response(),
        InjectedFailure::ServerError => {
            (StatusCode::BAD_GATEWAY, format!("<html>502 Bad Gateway for /bot{}</html>", get_token())).into_response()
        }
        InjectedFailure::LostResponse => {
            handler.await;
            abort_response()
        }
        InjectedFailure::Hang(delay) => {
            sleep(delay).await;
            abort_response()
        }
        InjectedFailure::Forbidden => make_error(403, "Forbidden: bot was blocked by the user").into_response(),
        InjectedFailure::Conflict => make_error(409, POLLING_CONFLICT_MESSAGE).into_response(),
    }
}

async fn handle_download(State(backend): State<Arc<Backend>>, Path((bot, id)): Path<(String, String)>) -> Response {
    let file = backend.lock_server().files.get(&id).cloned().filter(|_| bot == format!("bot{}", get_token()));
    apply_failure(backend.state.take_failure(RequestKind::Download), async {
        file.ok_or_else(|| make_error(404, "Not Found")).into_response()
    })
    .await
}

async fn handle_method(
    State(backend): State<Arc<Backend>>,
    Path((bot, method)): Path<(String, String)>,
    request: Request,
) -> Response {
    if bot != format!("bot{}", get_token()) {
        return make_error(401, "Unauthorized").into_response();
    }
    let Some((params, file)) = parse_parameters(request).await else {
        return make_error(400, "Bad Request: can't read the request").into_response();
    };
    let method = method.to_lowercase();
    backend.lock_server().requests.push((method.clone(), params.clone()));
    let kind = match &*method {
        "getupdates" => RequestKind::Receive,
        "sendmessage" | "sendphoto" | "senddocument" => RequestKind::Send,
        _ => RequestKind::Other,
    };
    let handler = async {
        backend
            .execute_method(&method, &params, file)
            .await
            .map(|result| crate::json::make_response(&json!({ "ok": true, "result": result })))
            .into_response()
    };
    // These run beside every connection, where they would consume the failures that are meant for other requests.
    if method.ends_with("mycommands") {
        return handler.await;
    }
    apply_failure(backend.state.take_failure(kind), handler).await
}

/// Reads the query, a JSON body or a multipart form. In a query or form, objects are JSON strings.
async fn parse_parameters(request: Request) -> Option<(Value, Option<(String, Bytes)>)> {
    let parse_value = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
    let Query(query) = Query::<Vec<(String, String)>>::try_from_uri(request.uri()).ok()?;
    let (mut params, mut file): (Map<_, _>, _) =
        (query.into_iter().map(|(key, value)| (key, parse_value(&value))).collect(), None);
    if request.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"multipart")) {
        let mut form = Multipart::from_request(request, &()).await.ok()?;
        while let Some(field) = form.next_field().await.ok()? {
            match (field.name()?.to_owned(), field.file_name().map(str::to_owned)) {
                (_, Some(name)) => file = Some((name, field.bytes().await.ok()?)),
                (key, None) => drop(params.insert(key, parse_value(&field.text().await.ok()?))),
            }
        }
    } else {
        let body = Bytes::from_request(request, &()).await.ok()?;
        params.extend(if body.is_empty() { Map::new() } else { serde_json::from_slice(&body).ok()? });
    }
    Some((params.into(), file))
}

pub(super) fn parse_integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

impl Backend {
    async fn execute_method(
        &self,
        method: &str,
        params: &Value,
        file: Option<(String, Bytes)>,
    ) -> Result<Value, Error> {
        match method {
            "getme" => {
                let mut identity = make_bot_user();
                (identity["can_join_groups"], identity["can_read_all_group_messages"]) =
                    (true.into(), (!self.lock_server().privacy_mode).into());
                Ok(identity)
            }
            "getupdates" => self.get_updates(params).await,
            "getwebhookinfo" => {
                let server = self.lock_server();
                let url = if server.has_webhook { "https://hooks.example/private-path" } else { "" };
                Ok(json!({ "url": url, "has_custom_certificate": false, "pending_update_count": server.updates.len() }))
            }
            "deletewebhook" => {
                self.lock_server().has_webhook = false;
                Ok(true.into())
            }
            "sendmessage" => self.create_message(params, self.parse_content(params)?),
            "sendphoto" | "senddocument" => {
                let (_, bytes) =
                    file.as_ref().ok_or_else(|| make_error(400, "Bad Request: there is no file in the request"))?;
                require(!bytes.is_empty(), "file must be non-empty")?;
                require(bytes.len() <= if method == "sendphoto" { 10 << 20 } else { 50 << 20 }, "file is too big")?;
                require(
                    method == "senddocument" || bytes.starts_with(b"\x89PNG") || bytes.starts_with(b"\xff\xd8"),
                    "IMAGE_PROCESS_FAILED",
                )?;
                self.create_message(params, BotMessage { file, ..BotMessage::default() })
            }
            "editmessagetext" => self.edit_message(params),
            "sendmessagedraft" => self.send_draft(params),
            "getmycommands" => Ok(self.lock_server().commands.clone().into()),
            "setmycommands" => self.set_commands(params["commands"].as_array().cloned().unwrap_or_default()),
            "setmessagereaction" => {
                let (chat, message) = (self.parse_chat_id(params)?, parse_integer(&params["message_id"]).unwrap_or(0));
                require(self.lock_server().messages.contains_key(&(chat, message)), "message to react not found")?;
                let emoji = params["reaction"][0]["emoji"].as_str().unwrap_or_default().to_owned();
                require(REACTIONS.split(' ').any(|known| known == emoji), "REACTION_INVALID")?;
                self.state.update(|state| {
                    state.reactions.push(Reaction { chat: chat.to_string(), message: message.to_string(), emoji })
                });
                Ok(true.into())
            }
            "sendchataction" => self
                .parse_chat_id(params)
                .map(|chat| self.state.update(|state| state.typing.push(chat.to_string())))
                .map(|()| true.into()),
            "answercallbackquery" => {
                require(params["text"].as_str().unwrap_or_default().chars().count() <= 200, "MESSAGE_TOO_LONG")
                    .map(|()| true.into())
            }
            "getfile" => {
                let id = params["file_id"].as_str().unwrap_or_default();
                let size = self
                    .lock_server()
                    .files
                    .get(id)
                    .map(Bytes::len)
                    .ok_or_else(|| make_error(400, "Bad Request: invalid file_id"))?;
                require(size <= 20 << 20, "file is too big")?;
                Ok(
                    json!({ "file_id": id, "file_unique_id": format!("u{id}"), "file_size": size, "file_path": format!("files/{id}") }),
                )
            }
            _ => Err(make_error(404, "Not Found")),
        }
    }

    fn set_commands(&self, commands: Vec<Value>) -> Result<Value, Error> {
        let get_field = |command: &Value, key: &str| command[key].as_str().unwrap_or_default().to_owned();
        let is_valid = |command: &Value| {
            let name = get_field(command, "command");
            (1..=32).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_')
                && (1..=256).contains(&get_field(command, "description").chars().count())
        };
        require(commands.len() <= 100 && commands.iter().all(is_valid), "BOT_COMMAND_INVALID")?;
        self.state
            .update(|state| state.commands = commands.iter().map(|command| get_field(command, "command")).collect());
        self.lock_server().commands = commands;
        Ok(true.into())
    }

    /// `offset` acknowledges all earlier updates. A new poll terminates the pending one.
    async fn get_updates(&self, params: &Value) -> Result<Value, Error> {
        let (mut changes, deadline) = (
            self.changes.subscribe(),
            Instant::now() + Duration::from_secs(params["timeout"].as_u64().unwrap_or(0).min(50)),
        );
        let (poll_id, limit) = {
            let mut server = self.lock_server();
            if server.has_webhook {
                return Err(make_error(
                    409,
                    "Conflict: can't use getUpdates method while webhook is active; use deleteWebhook to delete the webhook first",
                ));
            }
            if let Ok(allowed) = serde_json::from_value(params["allowed_updates"].clone()) {
                server.allowed_updates = allowed;
            }
            match params["offset"].as_i64() {
                Some(offset) if offset < 0 => {
                    let skipped_count = server.updates.len().saturating_sub(offset.unsigned_abs() as usize);
                    server.updates.drain(..skipped_count);
                }
                offset => server.updates.retain(|update| update["update_id"].as_i64() >= offset),
            }
            // Telegram throttles a client that immediately repeats an offset.
            let offset = params["offset"].as_i64().unwrap_or(0);
            let previous_poll = server.last_offset.replace((offset, Instant::now()));
            let is_throttled = previous_poll.is_some_and(|(last_offset, time)| {
                last_offset == offset && time.elapsed() < Duration::from_millis(500)
            });
            server.last_poll_id += 1;
            (
                server.last_poll_id,
                if is_throttled { 1 } else { params["limit"].as_u64().unwrap_or(100).clamp(1, 100) as usize },
            )
        };
        self.changes.send_replace(());
        loop {
            changes.mark_unchanged();
            let updates: Vec<Value> = match self.lock_server() {
                server if server.last_poll_id != poll_id => return Err(make_error(409, POLLING_CONFLICT_MESSAGE)),
                server => server.updates.iter().take(limit).cloned().collect(),
            };
            if !updates.is_empty() || timeout_at(deadline, changes.changed()).await.is_err() {
                return Ok(updates.into());
            }
        }
    }

    pub(super) fn parse_chat_id(&self, params: &Value) -> Result<i64, Error> {
        let chat = parse_integer(&params["chat_id"]).ok_or_else(|| make_error(400, "Bad Request: chat not found"))?;
        require(params["message_thread_id"] != 1, "message thread not found")?;
        match self.lock_server().migrated_chats.get(&chat) {
            Some(new) => Err(Error(
                400,
                "Bad Request: group chat was upgraded to a supergroup chat".into(),
                json!({ "migrate_to_chat_id": new }),
            )),
            None => Ok(chat),
        }
    }

    pub(super) fn parse_content(&self, params: &Value) -> Result<BotMessage, Error> {
        let (raw, entities) = (
            params["text"].as_str().unwrap_or_default(),
            params["entities"].as_array().map_or(&[][..], |entities| entities),
        );
        let is_markup = params["parse_mode"] == "MarkdownV2";
        if is_markup || !entities.is_empty() {
            let rejection_count = &mut self.lock_server().formatting_rejection_count;
            require(
                std::mem::replace(rejection_count, rejection_count.saturating_sub(1)) == 0,
                "can't parse entities",
            )?;
        }
        let text = if is_markup { unescape(raw)? } else { raw.to_owned() };
        require(!text.trim().is_empty(), "message text is empty")?;
        require(raw.len() <= 32_768 && text.chars().count() <= 4096, "message is too long")?;
        if entities.len() > 100 || (is_markup && !entities.is_empty()) {
            self.state.update(|state| state.violations.push("the message has entities that Telegram ignores".into()));
        }
        let buttons = params["reply_markup"]["inline_keyboard"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|row| row.as_array().into_iter().flatten());
        let get_field = |button: &Value, name: &str| button[name].as_str().unwrap_or_default().to_owned();
        let buttons: Vec<_> =
            buttons.map(|button| (get_field(button, "text"), get_field(button, "callback_data"))).collect();
        require(
            buttons.iter().all(|(label, data)| !label.is_empty() && (1..=64).contains(&data.len())),
            "BUTTON_DATA_INVALID",
        )?;
        Ok(BotMessage { styles: parse_styles(&text, entities)?, text, buttons, ..BotMessage::default() })
    }

    fn create_message(&self, params: &Value, content: BotMessage) -> Result<Value, Error> {
        let (chat, thread, reply) =
            (self.parse_chat_id(params)?, parse_integer(&params["message_thread_id"]), &params["reply_parameters"]);
        let reply_to =
            parse_integer(&reply["message_id"]).filter(|&id| self.lock_server().messages.contains_key(&(chat, id)));
        require(
            reply.is_null() || reply_to.is_some() || reply["allow_sending_without_reply"] == true,
            "message to be replied not found",
        )?;
        let mut message = self.make_base_message(make_bot_user(), chat, thread);
        message["text"] = content.text.clone().into();
        self.store_message(&message);
        let (thread, reply_to) = (thread.map(|id| id.to_string()), reply_to.map(|id| id.to_string()));
        self.state.update(|state| {
            let drafts =
                state.streams.iter_mut().filter(|draft| draft.chat == chat.to_string() && draft.thread == thread);
            drafts.for_each(|draft| draft.is_open = false);
            state.bot_messages.push(BotMessage {
                id: message["message_id"].to_string(),
                chat: chat.to_string(),
                thread,
                reply_to,
                ..content
            })
        });
        Ok(message)
    }

    fn edit_message(&self, params: &Value) -> Result<Value, Error> {
        let (chat, id, new) = (
            self.parse_chat_id(params)?.to_string(),
            parse_integer(&params["message_id"]).unwrap_or(0).to_string(),
            self.parse_content(params)?,
        );
        self.check_edit_rate(self.parse_chat_id(params)?)?;
        self.state.update(|state| {
            let old = state
                .bot_messages
                .iter()
                .find(|old| old.chat == chat && old.id == id)
                .ok_or_else(|| make_error(400, "Bad Request: message can't be edited"))?;
            require(
                (&old.text, &old.styles, &old.buttons) != (&new.text, &new.styles, &new.buttons),
                "message is not modified",
            )?;
            state.apply_edit(&id, new);
            Ok(())
        })?;
        Ok(self.find_message(&chat, &id))
    }
}

/// Entity offsets are UTF-16 code units and must not split a character. Only a quote may overlap code, and a
/// link's host must contain a dot.
fn parse_styles(text: &str, entities: &[Value]) -> Result<Vec<(&'static str, String)>, Error> {
    let units: Vec<u16> = text.encode_utf16().collect();
    let get_range = |entity: &Value| {
        entity["offset"]
            .as_u64()
            .zip(entity["length"].as_u64())
            .map_or(0..0, |(start, length)| start as usize..(start + length) as usize)
    };
    let parse_style = |(index, entity): (usize, &Value)| {
        let entity_range = get_range(entity);
        let covered = units
            .get(entity_range.clone())
            .and_then(|units| String::from_utf16(units).ok())
            .filter(|covered| !covered.is_empty());
        let overlaps = |(other_index, other): (usize, &Value)| {
            other_index != index
                && other["type"] != "blockquote"
                && get_range(other).start < entity_range.end
                && entity_range.start < get_range(other).end
        };
        let is_disjoint = || !entities.iter().enumerate().any(overlaps);
        let name = match entity["type"].as_str()? {
            "bold" => "bold",
            "italic" => "italic",
            "strikethrough" => "strike",
            "blockquote" => "quote",
            "code" if is_disjoint() => "code",
            "pre" if is_disjoint() => "block",
            "text_link" if entity["url"].as_str()?.strip_prefix("http")?.split('/').nth(2)?.contains('.') => "link",
            _ => return None,
        };
        Some((name, covered?))
    };
    entities
        .iter()
        .enumerate()
        .map(parse_style)
        .collect::<Option<_>>()
        .ok_or_else(|| make_error(400, "Bad Request: can't parse entities"))
}

/// Parses enough of MarkdownV2 to reject an unescaped reserved character.
fn unescape(markup: &str) -> Result<String, Error> {
    let (mut text, mut chars) = (String::new(), markup.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => text.extend(chars.next()),
            '*' | '_' | '~' | '`' => {}
            c => require(
                !"#+-={}.!()[]".contains(c),
                &format!("can't parse entities: Character '{c}' is reserved and must be escaped"),
            )
            .map(|()| text.push(c))?,
        }
    }
    Ok(text)
}
