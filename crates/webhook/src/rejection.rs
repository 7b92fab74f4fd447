//! The HTTP error type, and response helpers.

use std::borrow::Cow;
use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use sluice_core::model::origin::{RejectionCode, RejectionReason};

#[derive(Debug)]
pub struct Rejection {
    pub status: StatusCode,
    /// Stored in the log, so it must not quote the request.
    pub reason: RejectionReason,
    /// Sent in the response only.
    pub detail: Option<String>,
}

impl Rejection {
    pub fn new(status: StatusCode, reason: impl Into<RejectionReason>) -> Self {
        Self { status, reason: reason.into(), detail: None }
    }

    pub fn bad_request(reason: impl Into<RejectionReason>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub fn malformed_json(error: serde_json::Error) -> Self {
        Self::bad_request("the JSON is malformed").with_detail(error)
    }

    /// The request has no valid bearer token or Basic password.
    pub fn invalid_token(message: &'static str) -> Self {
        Self::invalid_credential(message).with_detail(
            "send `Authorization: Bearer TOKEN`, or the token as a Basic password. `sluice-webhook access token` prints it. A sender with a scheme posts to /hook/NAME",
        )
    }

    pub fn invalid_credential(message: impl Into<Cow<'static, str>>) -> Self {
        Self::unauthorized(RejectionReason::new(RejectionCode::InvalidCredential, message))
    }

    pub fn unauthorized(reason: impl Into<RejectionReason>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, reason)
    }

    pub fn forbidden(reason: impl Into<RejectionReason>) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    /// A retryable failure.
    pub fn unavailable(reason: impl Into<RejectionReason>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    /// The cause contains local paths, so only `status` reports it.
    pub fn storage_failure() -> Self {
        Self::unavailable("failed to store the event; `sluice-webhook status` shows the cause")
    }

    pub fn chat_owner_mismatch() -> Self {
        Self::forbidden("the chat_id belongs to another sender")
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("the receiver is shutting down")
    }

    pub fn with_detail(self, detail: impl Display) -> Self {
        Self { detail: Some(detail.to_string()), ..self }
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let error = self.detail.map_or_else(|| self.reason.to_string(), |detail| format!("{}: {detail}", self.reason));
        let mut response =
            (self.status, make_json_response(json!({ "ok": false, "error": error }).to_string())).into_response();
        let mut append_header = |name, value| response.headers_mut().append(name, HeaderValue::from_static(value));
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            append_header(header::RETRY_AFTER, "5");
        }
        if self.status == StatusCode::UNAUTHORIZED {
            // Some clients send a password only after a Basic challenge.
            append_header(header::WWW_AUTHENTICATE, "Bearer realm=\"sluice\"");
            append_header(header::WWW_AUTHENTICATE, "Basic realm=\"sluice\"");
        }
        response
    }
}

/// An unauthenticated client may not keep its connection open.
pub fn close_connection(response: impl IntoResponse) -> Response {
    ([(header::CONNECTION, HeaderValue::from_static("close"))], response).into_response()
}

pub fn make_json_response(json: String) -> Response {
    let mut response = Response::new(json.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
