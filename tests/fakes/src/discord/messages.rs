//! The channel and message endpoints.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::markdown::{self, Styles};
use super::request::{ApiError, ApiRequest, ApiResult, INVALID_FORM_BODY, Parameters};
use super::{BOT_ID, Backend, as_text, format_timestamp, make_bot_user, make_user, merge_fields, strip_content};
use crate::{BotMessage, Reaction};

const MAX_FILE_SIZE: usize = 20 << 20;
const UNKNOWN_MESSAGE: ApiError = (404, 10008, "Unknown Message");

pub(super) fn route_request(
    backend: &Backend,
    method: &str,
    channel: Value,
    path: &[&str],
    api_request: ApiRequest,
) -> ApiResult {
    let id = as_text(&channel["id"]);
    let find = |message| backend.lock_server().get_message(id, message).ok_or(UNKNOWN_MESSAGE);
    match (method, path) {
        ("GET", []) => Ok(channel),
        _ if channel["type"] == 15 => Err((400, 50024, "Cannot execute action on this channel type")),
        ("GET", ["messages"]) => list_messages(backend, &channel, &api_request.query),
        ("GET", ["messages", message]) => Ok(serialize_message(backend, &channel, find(message)?)),
        ("POST", ["messages"]) => create_message(backend, &channel, api_request),
        ("PATCH", ["messages", message]) => edit_message(backend, find(message)?, &api_request.body),
        ("GET", ["messages", message, "reactions", emoji]) => {
            let reactions = backend.lock_server().user_reactions.clone();
            let reactions = reactions.iter().filter(|(id, name, _)| id == message && name == emoji);
            Ok(reactions.map(|&(_, _, user_number)| make_user(user_number)).collect())
        }
        ("PUT", ["messages", message, "reactions", emoji, "@me"]) => {
            find(message)?;
            let is_custom = emoji.split_once(':').is_some_and(|(_, id)| id.parse::<u64>().is_ok());
            if emoji.contains(['<', '>']) || (emoji.is_ascii() && !is_custom) {
                return Err((400, 10014, "Unknown Emoji"));
            }
            let reaction =
                Reaction { chat: get_chat_and_thread(&channel).0, message: (*message).into(), emoji: (*emoji).into() };
            backend.state.update(|state| state.reactions.push(reaction));
            Ok(Value::Null)
        }
        ("POST", ["messages", message, "threads"]) => {
            find(message)?;
            let (server, name) = (backend.lock_server(), as_text(&api_request.body["name"]));
            match () {
                () if channel["type"] != 0 => return Err((400, 50024, "Cannot execute action on this channel type")),
                () if !(1..=100).contains(&name.trim().encode_utf16().count()) => return Err(INVALID_FORM_BODY),
                () if !server.may_create_threads => return Err((403, 50013, "Missing Permissions")),
                () if server.channels.contains_key(*message) => {
                    return Err((400, 160004, "A thread has already been created for this message"));
                }
                () => drop(server),
            }
            Ok(backend.create_thread(id, message, BOT_ID, name))
        }
        ("POST", ["typing"]) => {
            backend.state.update(|state| state.typing.push(get_chat_and_thread(&channel).0));
            Ok(Value::Null)
        }
        _ => Err((404, 0, "404: Not Found")),
    }
}

fn get_chat_and_thread(channel: &Value) -> (String, Option<String>) {
    let id = as_text(&channel["id"]).to_owned();
    if channel["thread_metadata"].is_object() { (as_text(&channel["parent_id"]).into(), Some(id)) } else { (id, None) }
}

fn serialize_message(backend: &Backend, channel: &Value, mut message: Value) -> Value {
    let mut counts = BTreeMap::<String, usize>::new();
    for (_, emoji, _) in backend.lock_server().user_reactions.iter().filter(|(id, ..)| message["id"] == **id) {
        *counts.entry(emoji.clone()).or_default() += 1;
    }
    let format_reaction = |(name, count)| json!({ "emoji": { "id": null, "name": name }, "count": count, "me": false });
    message["reactions"] = counts.into_iter().map(format_reaction).collect();
    let is_content_stripped = backend.lock_server().is_content_intent_disabled && channel["type"] != 1;
    backend.sign_attachment_urls(if is_content_stripped { strip_content(message) } else { message })
}

fn list_messages(backend: &Backend, channel: &Value, query: &Parameters) -> ApiResult {
    let parse_number =
        |key| query.get(key).map(|number| number.parse::<i64>().map_err(|_| INVALID_FORM_BODY)).transpose();
    let limit = Some(parse_number("limit")?.unwrap_or(50))
        .filter(|limit| (1..=100).contains(limit))
        .ok_or(INVALID_FORM_BODY)? as usize;
    let server = backend.lock_server();
    let history = server
        .get_history(as_text(&channel["id"]))
        .filter(|_| !server.channels_without_history.contains(as_text(&channel["id"])));
    let mut page: Vec<Value> = match parse_number("after")? {
        Some(after) => {
            history.filter(|item| as_text(&item["id"]).parse::<i64>().unwrap() > after).take(limit).cloned().collect()
        }
        None => history.rev().take(limit).cloned().collect(),
    };
    drop(server);
    page.sort_by_key(|message| std::cmp::Reverse(as_text(&message["id"]).parse::<u64>().unwrap()));
    Ok(page.into_iter().map(|message| serialize_message(backend, channel, message)).collect())
}

/// Validates the `content` of `body`, and returns its rendered text and styles.
pub(super) fn render_content(backend: &Backend, body: &Value) -> Result<(String, Styles), ApiError> {
    let allowed = &body["allowed_mentions"];
    let is_empty_list = |key| allowed[key].as_array().is_none_or(Vec::is_empty);
    if !allowed.is_object()
        || !["parse", "users", "roles"].into_iter().all(is_empty_list)
        || allowed["replied_user"] == true
    {
        backend.record_violation("allowed_mentions permits a notification");
    }
    let content = as_text(&body["content"]);
    if content.encode_utf16().count() > 2000 { Err(INVALID_FORM_BODY) } else { Ok(markdown::render(content.trim())) }
}

fn parse_buttons(body: &Value) -> Result<Vec<(String, String)>, ApiError> {
    let (rows, mut buttons) = (body["components"].as_array().map_or(&[][..], Vec::as_slice), Vec::new());
    for row in rows {
        let row = row["components"].as_array().filter(|buttons| row["type"] == 1 && (1..=5).contains(&buttons.len()));
        for button in row.ok_or(INVALID_FORM_BODY)? {
            let (label, id) = (as_text(&button["label"]), as_text(&button["custom_id"]));
            let has_valid_lengths =
                (1..=80).contains(&label.trim().chars().count()) && (1..=100).contains(&id.chars().count());
            if !has_valid_lengths || button["type"] != 2 || !matches!(button["style"].as_u64(), Some(1..=4)) {
                return Err(INVALID_FORM_BODY);
            }
            buttons.push((label.to_owned(), id.to_owned()));
        }
    }
    let are_distinct = buttons.iter().map(|(_, id)| id).collect::<HashSet<_>>().len() == buttons.len();
    (rows.len() <= 5 && are_distinct).then_some(buttons).ok_or(INVALID_FORM_BODY)
}

fn create_message(backend: &Backend, channel: &Value, ApiRequest { body, mut file, .. }: ApiRequest) -> ApiResult {
    let ((rendered, styles), buttons, nonce) =
        (render_content(backend, &body)?, parse_buttons(&body)?, as_text(&body["nonce"]));
    let max_file_size = backend.lock_server().upload_limit.unwrap_or(MAX_FILE_SIZE);
    match &mut file {
        _ if nonce.len() > 25 => return Err(INVALID_FORM_BODY),
        Some((_, bytes)) if bytes.len() > max_file_size => return Err((413, 40005, "Request entity too large")),
        Some((name, _)) => body["attachments"][0]["filename"].as_str().unwrap_or(&name.clone()).clone_into(name),
        None if rendered.is_empty() => return Err((400, 50006, "Cannot send an empty message")),
        None => {}
    }
    if let Some(original) = backend.lock_server().nonces.get(nonce).filter(|_| body["enforce_nonce"] == true) {
        return Ok(original.clone());
    }
    let mut message = backend.make_base_message(make_bot_user(), as_text(&channel["id"]));
    let reference = &body["message_reference"];
    let referenced = backend.lock_server().get_message(as_text(&channel["id"]), as_text(&reference["message_id"]));
    match &referenced {
        Some(referenced) => merge_fields(
            &mut message,
            json!({ "type": 19, "message_reference": reference, "referenced_message": referenced }),
        ),
        None if reference.is_object() && reference["fail_if_not_exists"] != false => return Err(INVALID_FORM_BODY),
        None => {}
    }
    let attachment = |(name, bytes): &(String, _)| backend.create_attachment(name, "text/plain", Clone::clone(bytes));
    let attachments: Vec<_> = file.iter().map(attachment).collect();
    let components = body.get("components").cloned().unwrap_or(json!([]));
    merge_fields(
        &mut message,
        json!({ "content": as_text(&body["content"]), "components": components, "attachments": attachments }),
    );
    if !nonce.is_empty() {
        backend.lock_server().nonces.insert(nonce.into(), message.clone());
    }
    backend.publish("MESSAGE_CREATE", &message);
    let ((chat, thread), id) = (get_chat_and_thread(channel), as_text(&message["id"]).into());
    let reply_to = referenced.map(|referenced| as_text(&referenced["id"]).into());
    let bot_message = BotMessage { id, chat, thread, text: rendered, styles, reply_to, buttons, file };
    backend.state.update(|state| state.bot_messages.push(bot_message));
    Ok(backend.sign_attachment_urls(message))
}

/// Fields that `body` omits are unchanged.
fn edit_message(backend: &Backend, mut message: Value, body: &Value) -> ApiResult {
    if message["author"]["id"] != BOT_ID {
        return Err((403, 50005, "Cannot edit a message authored by another user"));
    }
    let mut edited = json!({ "content": message["content"], "components": message["components"] });
    merge_fields(&mut edited, body.clone());
    let ((rendered, styles), buttons) = (render_content(backend, &edited)?, parse_buttons(&edited)?);
    let now = format_timestamp(backend.state.now());
    merge_fields(
        &mut message,
        json!({ "content": edited["content"], "components": edited["components"], "edited_timestamp": now }),
    );
    backend.publish("MESSAGE_UPDATE", &message);
    let content = BotMessage { text: rendered, styles, buttons, ..BotMessage::default() };
    backend.state.update(|state| state.apply_edit(as_text(&message["id"]), content));
    Ok(backend.sign_attachment_urls(message))
}
