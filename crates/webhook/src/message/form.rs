//! The fields and files of a form, URL-encoded or multipart.

use std::borrow::Cow;
use std::convert::Infallible;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use futures_util::{FutureExt, stream};
use percent_encoding::percent_decode_str;

use super::{Message, TEXT_KEYS, Upload, decode_text, json, parse_charset};
use crate::body::SMALL_BODY_BYTES;
use crate::rejection::Rejection;

/// Slack's and Discord's names for a field that contains JSON.
const JSON_KEYS: [&str; 2] = ["payload", "payload_json"];
const MAX_FIELDS: usize = 1_000;
const MAX_FILES: usize = 100;

#[derive(Default)]
pub struct Form {
    fields: Vec<(String, String)>,
    files: Vec<Upload>,
}

impl Form {
    /// Returns an empty form unless every part is `name=value` and one contains the message, so that any other body is
    /// delivered unchanged.
    pub fn parse_url_encoded(body: &str, encoding: &'static Encoding) -> Result<Self, Rejection> {
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.[]%+*~".contains(&byte))
        };
        let pairs = body.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
        let mut form = Self::default();
        if !pairs.clone().all(|pair| pair.is_some_and(|(name, _)| is_name(name)))
            || !pairs.clone().flatten().any(|(name, _)| is_message_key(name))
        {
            return Ok(form);
        }
        for (name, encoded_value) in pairs.flatten() {
            let value = match decode_component(encoded_value, encoding) {
                Err(_) if !is_message_key(name) => encoded_value.to_owned(),
                result => result?,
            };
            form.fields.push((decode_component(name, encoding).unwrap_or_else(|_| name.to_owned()), value));
            form.check_limits()?;
        }
        Ok(form)
    }

    /// Parses the format that `curl -F` sends.
    pub fn parse_multipart(body: &[u8], boundary: &str, encoding: &'static Encoding) -> Result<Self, Rejection> {
        let make_rejection = || Rejection::bad_request("the multipart form is malformed");
        let chunks = body.chunks(SMALL_BODY_BYTES).map(|chunk| Ok::<_, Infallible>(Bytes::copy_from_slice(chunk)));
        let mut parts = multer::Multipart::new(stream::iter(chunks), boundary);
        let read_fields = async {
            let mut form = Self::default();
            while let Some(part) = parts.next_field().await.map_err(|error| make_rejection().with_detail(error))? {
                let name = part.name().unwrap_or_default().to_owned();
                // `curl -F text=@FILE` sends the message with a file name.
                let requires_text = name == "text" || JSON_KEYS.contains(&&*name);
                let file_name = part.file_name().filter(|_| !requires_text).map(str::to_owned);
                let charset = part.content_type().map(parse_charset).transpose();
                let content = part.bytes().await.map_err(|error| make_rejection().with_detail(error))?;
                let decode = || Ok(decode_text(charset?.flatten().unwrap_or(encoding), &content)?.into_owned());
                match file_name.is_none().then(decode) {
                    Some(Ok(text)) => form.fields.push((name, text)),
                    Some(Err(rejection)) if is_message_key(&name) => return Err(rejection),
                    _ => form.files.push(Upload { name: file_name.unwrap_or(name), content }),
                }
                form.check_limits()?;
            }
            Ok(form)
        };
        // The body is fully buffered, so the future is ready.
        read_fields.now_or_never().unwrap_or_else(|| Err(make_rejection()))
    }

    fn check_limits(&self) -> Result<(), Rejection> {
        if self.fields.len() > MAX_FIELDS || self.files.len() > MAX_FILES {
            return Err(Rejection::bad_request(format!("the form exceeds {MAX_FIELDS} fields or {MAX_FILES} files")));
        }
        Ok(())
    }

    /// Removes the first non-blank field that has one of `keys`, in their order.
    fn take_field(&mut self, keys: &[&str]) -> Option<String> {
        let find_index =
            |key: &&str| self.fields.iter().position(|(name, value)| name == key && !value.trim().is_empty());
        let index = keys.iter().find_map(find_index)?;
        Some(self.fields.remove(index).1)
    }

    /// Returns `None` if the form has neither a message field nor a file.
    pub fn into_message(mut self) -> Result<Option<Message>, Rejection> {
        if self.files.is_empty() && !self.fields.iter().any(|(name, _)| is_message_key(name)) {
            return Ok(None);
        }
        let mut message = match self.take_field(&TEXT_KEYS) {
            Some(text) => Message::from_text(text),
            None => match self.take_field(&JSON_KEYS) {
                Some(json) => json::parse_message(&json)?,
                None => Message::from_text(String::new()),
            },
        };
        message.prepend_chat_id(self.take_field(&["chat_id"]));
        self.fields.retain(|(_, value)| !value.trim().is_empty());
        if !self.fields.is_empty() {
            // A list of pairs, since a name may be repeated.
            self.fields.extend(message.payload.take().map(|json| (JSON_KEYS[0].to_owned(), json)));
            message.payload = serde_json::to_string_pretty(&self.fields).ok();
        }
        message.files = self.files;
        Ok(Some(message))
    }
}

fn is_message_key(name: &str) -> bool {
    TEXT_KEYS.contains(&name) || JSON_KEYS.contains(&name)
}

fn decode_component(component: &str, encoding: &'static Encoding) -> Result<String, Rejection> {
    let component = component.replace('+', " ");
    // Percent escapes are in the declared charset. Unescaped characters are already decoded.
    let encoding = if component.is_ascii() { encoding.output_encoding() } else { UTF_8 };
    Ok(decode_text(encoding, &Cow::from(percent_decode_str(&component)))?.into_owned())
}
