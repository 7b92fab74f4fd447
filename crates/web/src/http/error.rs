//! Error responses, in plain text.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

pub struct HttpError(pub StatusCode, pub String);

pub type HttpResult<T> = Result<T, HttpError>;

impl HttpError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self(status, message.into())
    }
}

/// A storage error. The page repeats the request.
impl<E: Into<anyhow::Error>> From<E> for HttpError {
    fn from(error: E) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("{:#}", error.into()))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}
