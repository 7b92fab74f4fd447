//! Request and result types of the REST API.

use std::collections::HashMap;

use axum::body::Bytes;
use serde_json::Value;

pub(super) type Parameters = HashMap<String, String>;
/// The HTTP status, Discord's error code and the error message.
pub(super) type ApiError = (u16, u32, &'static str);
/// `Value::Null` is a response without content.
pub(super) type ApiResult = Result<Value, ApiError>;

pub(super) const INVALID_FORM_BODY: ApiError = (400, 50035, "Invalid Form Body");

#[derive(Default)]
pub(super) struct ApiRequest {
    pub query: Parameters,
    pub body: Value,
    pub file: Option<(String, Bytes)>,
}
