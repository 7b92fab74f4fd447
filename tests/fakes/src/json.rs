//! JSON serialization that can emit a lone surrogate, which a Rust string cannot hold.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

/// A placeholder that is serialized as a high surrogate, as when a platform truncates text inside an emoji.
pub const LONE_SURROGATE: char = '\u{f8ff}';

pub(crate) fn serialize(value: &Value) -> String {
    value.to_string().replace(LONE_SURROGATE, r"\ud83d")
}

pub(crate) fn make_response(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], serialize(value)).into_response()
}
