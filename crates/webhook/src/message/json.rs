//! Extracts the text, `chat_id` and `meta` from a bearer sender's JSON.

use std::fmt;

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;
use sluice_types::json::replace_lone_surrogates;

use super::rich_text::{RICH_KEYS, append_rich_text};
use super::{Message, TEXT_KEYS};
use crate::payload::bounded;
use crate::rejection::Rejection;

const MAX_DEPTH: usize = 100;
const MAX_FIELDS: usize = 1_000;
const NOTIFICATION_METHOD: &str = "notifications/claude/channel";

/// Values stay unparsed, so memory use is bounded by the body size for any JSON structure.
#[derive(Default)]
struct Object<'a> {
    /// In the order of `TEXT_KEYS`.
    texts: [Option<&'a RawValue>; TEXT_KEYS.len()],
    /// In the order of `RICH_KEYS`.
    rich_parts: [Option<&'a RawValue>; RICH_KEYS.len()],
    chat_id: Option<&'a RawValue>,
    meta: Option<&'a RawValue>,
    jsonrpc: Option<&'a RawValue>,
    id: Option<&'a RawValue>,
    method: Option<&'a RawValue>,
    params: Option<&'a RawValue>,
    /// The number of members that have content, other than `chat_id` and `meta`.
    content_member_count: usize,
}

struct ObjectVisitor;

impl<'de> Visitor<'de> for ObjectVisitor {
    type Value = Object<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut object = Object::default();
        while let Some((key, value)) = map.next_entry::<String, Option<&RawValue>>()? {
            let has_content = value.is_some_and(|value| !is_blank(value));
            object.content_member_count += usize::from(has_content && key != "chat_id" && key != "meta");
            let find_index = |keys: &[&str]| keys.iter().position(|known| *known == key);
            let slot = match (&*key, find_index(&TEXT_KEYS), find_index(&RICH_KEYS)) {
                (_, Some(index), _) => &mut object.texts[index],
                (_, _, Some(index)) => &mut object.rich_parts[index],
                ("chat_id", ..) => &mut object.chat_id,
                ("meta", ..) => &mut object.meta,
                ("jsonrpc", ..) => &mut object.jsonrpc,
                ("id", ..) => &mut object.id,
                ("method", ..) => &mut object.method,
                ("params", ..) => &mut object.params,
                _ => continue,
            };
            if std::mem::replace(slot, value).is_some() {
                return Err(de::Error::custom(format!("duplicate field `{key}`")));
            }
        }
        Ok(object)
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectVisitor)
    }
}

pub fn parse_message(json: &str) -> Result<Message, Rejection> {
    let json = replace_lone_surrogates(json);
    let object = parse_object(&json)?.ok_or_else(make_missing_text_rejection)?;
    if is_too_deep(&json) {
        return Err(Rejection::bad_request(format!("the JSON is nested more than {MAX_DEPTH} levels deep")));
    }
    let method = parse_string(object.method);
    if object.jsonrpc.is_some() || method.as_ref().is_some_and(|method| method.starts_with("notifications/")) {
        let params = object.params.filter(|_| method.as_deref() == Some(NOTIFICATION_METHOD) && object.id.is_none());
        let params = params.map(|params| parse_object(params.get())).transpose()?.flatten();
        let make_rejection = || {
            Rejection::bad_request(format!(
                "the only accepted JSON-RPC message is a {NOTIFICATION_METHOD} notification with a string as its content"
            ))
        };
        let params = params.ok_or_else(make_rejection)?;
        let [_, content, ..] = params.texts;
        let text = parse_string(content).ok_or_else(make_rejection)?;
        return Ok(Message {
            fields: parse_meta_fields(params.meta)?,
            is_passthrough: true,
            ..Message::from_text(text)
        });
    }
    let plain_text = object.texts.into_iter().filter_map(parse_string).find(|text| !text.trim().is_empty());
    let has_other_content = object.content_member_count > usize::from(plain_text.is_some());
    let mut text = plain_text.unwrap_or_default();
    for parts in object.rich_parts.into_iter().flatten() {
        // A part that can't be parsed, as with a number that is out of range, remains in the payload file.
        append_rich_text(&mut text, &bounded::parse_json(parts.get()).unwrap_or_default().0);
    }
    if text.is_empty() && !object.texts.iter().flatten().any(|value| value.get().starts_with('"')) {
        return Err(make_missing_text_rejection());
    }
    let mut message = Message {
        fields: parse_meta_fields(object.meta)?,
        payload: has_other_content.then(|| json.to_string()),
        ..Message::from_text(text)
    };
    message.prepend_chat_id(object.chat_id.map(stringify));
    Ok(message)
}

/// Returns `None` for valid JSON that is not an object.
fn parse_object(json: &str) -> Result<Option<Object<'_>>, Rejection> {
    if json.trim_start().starts_with('{') {
        serde_json::from_str(json).map(Some).map_err(Rejection::malformed_json)
    } else {
        serde_json::from_str::<IgnoredAny>(json).map(|_| None).map_err(Rejection::malformed_json)
    }
}

fn is_blank(value: &RawValue) -> bool {
    let is_short_blank_string =
        || value.get().len() <= 64 && parse_string(Some(value)).is_some_and(|text| text.trim().is_empty());
    matches!(value.get(), "[]" | "{}") || is_short_blank_string()
}

fn parse_string(value: Option<&RawValue>) -> Option<String> {
    value.filter(|value| value.get().starts_with('"')).map(stringify)
}

/// Returns the content of a string, or the JSON of any other value. A number keeps its exact digits.
fn stringify(value: &RawValue) -> String {
    let json = value.get();
    let normalized = if json.starts_with('"') {
        serde_json::from_str(json).ok()
    } else if json.starts_with(['{', '[']) && json.len() < 4096 {
        serde_json::from_str::<Value>(json).ok().map(|value| value.to_string())
    } else {
        None
    };
    normalized.unwrap_or_else(|| json.to_owned())
}

fn parse_meta_fields(meta: Option<&RawValue>) -> Result<Vec<(String, String)>, Rejection> {
    struct FieldsVisitor;
    impl<'de> Visitor<'de> for FieldsVisitor {
        type Value = Vec<(String, String)>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            let mut fields = Vec::new();
            while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
                if fields.len() == MAX_FIELDS {
                    return Err(de::Error::custom(format!("more than {MAX_FIELDS} fields")));
                }
                // A null `chat_id` comes from an unset variable. As an ID, the first sender to post it would own it.
                if key != "chat_id" || value.get() != "null" {
                    fields.push((key, stringify(value)));
                }
            }
            Ok(fields)
        }
    }
    match meta {
        Some(meta) if meta.get().starts_with('{') => meta
            .deserialize_map(FieldsVisitor)
            .map_err(|error| Rejection::bad_request("failed to parse `meta`").with_detail(error)),
        // `meta` is not an object. It is delivered as one attribute, so that no data is lost.
        Some(meta) => Ok(vec![("meta".into(), stringify(meta))]),
        None => Ok(Vec::new()),
    }
}

/// `json` must be well-formed. serde_json doesn't limit the depth of the values that it skips.
fn is_too_deep(json: &str) -> bool {
    // Fast path: few bodies have that many brackets, and counting them is much faster than tracking depth.
    if memchr::memchr2_iter(b'{', b'[', json.as_bytes()).nth(MAX_DEPTH).is_none() {
        return false;
    }
    let (mut depth, mut in_string, mut bytes) = (0, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string && depth == MAX_DEPTH => return true,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth -= 1,
            _ => {}
        }
    }
    false
}

fn make_missing_text_rejection() -> Rejection {
    Rejection::bad_request("the JSON must be an object with a string in `text`, `content`, `message` or `body`")
}
