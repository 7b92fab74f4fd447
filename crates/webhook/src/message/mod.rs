//! Parses a bearer sender's body: JSON, a form or plain text, in its declared encoding.

mod form;
pub mod json;
mod rich_text;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use axum::http::StatusCode;
use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use mime::Mime;
use serde::de::IgnoredAny;

use self::form::Form;
use crate::rejection::Rejection;

/// The fields that may contain the text, in order of precedence.
const TEXT_KEYS: [&str; 4] = ["text", "content", "message", "body"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub text: String,
    /// Keys in the sender's spelling, with a top-level `chat_id` first.
    pub fields: Vec<(String, String)>,
    /// The body is a prebuilt channel notification, to which no attribute is added.
    pub is_passthrough: bool,
    /// The body's fields as JSON, if it has any that `text` and `fields` don't represent.
    pub payload: Option<String>,
    pub files: Vec<Upload>,
}

/// A file in a multipart form.
#[derive(Debug, PartialEq, Eq)]
pub struct Upload {
    pub name: String,
    pub content: Bytes,
}

impl Message {
    fn from_text(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    /// Makes a prebuilt notification an ordinary message, which gets `sender` and `channel`. Prefixes the keys that
    /// `Meta::extend_untrusted` doesn't reserve but that would imitate the webhook's own: `left_out`, and `chat_id` in a
    /// letter case that bypasses the ownership check.
    pub fn restrict_to_named_sender(&mut self) {
        self.is_passthrough = false;
        self.prepend_chat_id(None);
        for (key, _) in &mut self.fields {
            let name = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            if name.eq_ignore_ascii_case("left_out") || (name.eq_ignore_ascii_case("chat_id") && name != "chat_id") {
                key.insert_str(0, "x_");
            }
        }
    }

    /// A blank ID is discarded, because `reply` could not address it.
    fn prepend_chat_id(&mut self, chat_id: Option<String>) {
        let chat_id = chat_id.filter(|chat_id| !chat_id.trim().is_empty());
        self.fields
            .retain(|(key, value)| key != "chat_id" || !(value.trim().is_empty() || chat_id.as_ref() == Some(value)));
        if let Some(chat_id) = chat_id {
            self.fields.insert(0, ("chat_id".into(), chat_id));
        }
    }
}

/// The media type and encoding that a request declares for its body.
pub struct Format {
    media_type: MediaType,
    encoding: &'static Encoding,
}

#[derive(PartialEq, Eq)]
enum MediaType {
    Json,
    /// Also curl's default for any body.
    Form,
    Multipart {
        boundary: String,
    },
    Other,
}

impl Format {
    pub fn from_content_type(content_type: Option<&str>) -> Result<Self, Rejection> {
        let Some(mime) = content_type.and_then(parse_media_type) else {
            return Ok(Self { media_type: MediaType::Form, encoding: UTF_8 });
        };
        let media_type = match (mime.type_(), mime.subtype(), mime.get_param(mime::BOUNDARY)) {
            (_, subtype, _) if subtype == mime::JSON || mime.suffix() == Some(mime::JSON) => MediaType::Json,
            (mime::APPLICATION, mime::WWW_FORM_URLENCODED, _) => MediaType::Form,
            (mime::MULTIPART, mime::FORM_DATA, Some(boundary)) => {
                MediaType::Multipart { boundary: boundary.to_string() }
            }
            (mime::MULTIPART, ..) => {
                return Err(make_unsupported_rejection("a multipart body must be form-data with a boundary"));
            }
            _ => MediaType::Other,
        };
        Ok(Self { media_type, encoding: parse_charset(&mime)?.unwrap_or(UTF_8) })
    }

    pub fn parse_body(&self, bytes: &[u8]) -> Result<Message, Rejection> {
        let mut message = self.parse_content(bytes)?;
        if message.text.trim().is_empty() && !message.is_passthrough {
            if message.payload.is_none() && message.files.is_empty() && message.fields.is_empty() {
                return Err(Rejection::bad_request("the text is empty, and the body has no other content"));
            }
            message.text =
                "(No text. The content is in this event's attributes, or in the files that they name.)".into();
        }
        Ok(message)
    }

    fn parse_content(&self, bytes: &[u8]) -> Result<Message, Rejection> {
        if let MediaType::Multipart { boundary } = &self.media_type {
            let message = Form::parse_multipart(bytes, boundary, self.encoding)?.into_message()?;
            return message
                .ok_or_else(|| Rejection::bad_request("the form has no file, and no field `text` or `payload`"));
        }
        let body = decode_text(self.encoding, bytes)?;
        let start = body.trim_start();
        if self.media_type == MediaType::Json
            || (start.starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(&body).is_ok())
        {
            return json::parse_message(&body);
        }
        if start.is_empty() {
            return Err(Rejection::bad_request("the body is empty"));
        }
        if self.media_type == MediaType::Form
            && let Some(message) = Form::parse_url_encoded(body.trim(), self.encoding)?.into_message()?
        {
            return Ok(message);
        }
        Ok(Message::from_text(body.into_owned()))
    }
}

/// HTTP allows empty parameters and spaces around each `;`, and the `mime` crate doesn't.
fn parse_media_type(content_type: &str) -> Option<Mime> {
    if !content_type.contains(';') {
        return content_type.trim().parse().ok();
    }
    let parts = content_type.split(';').map(str::trim).filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join(";").parse().ok()
}

fn parse_charset(mime: &Mime) -> Result<Option<&'static Encoding>, Rejection> {
    let find_encoding = |label: mime::Name| {
        Encoding::for_label_no_replacement(label.as_str().as_bytes())
            .ok_or_else(|| make_unsupported_rejection("the charset is unknown; send UTF-8"))
    };
    mime.get_param(mime::CHARSET).map(find_encoding).transpose()
}

/// A byte-order mark overrides `encoding`.
fn decode_text<'a>(encoding: &'static Encoding, bytes: &'a [u8]) -> Result<Cow<'a, str>, Rejection> {
    match encoding.decode(bytes) {
        (text, _, false) if memchr::memchr(0, text.as_bytes()).is_none() => Ok(text),
        (_, encoding, _) => Err(Rejection::bad_request(format!("the body is not {} text", encoding.name()))
            .with_detail("declare its encoding, as in `Content-Type: text/plain; charset=windows-1252`")),
    }
}

fn make_unsupported_rejection(reason: &'static str) -> Rejection {
    Rejection::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, reason)
}
