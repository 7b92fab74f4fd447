//! Reads and classifies HTTP responses.

use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Response, StatusCode};
use sluice_types::json::replace_lone_surrogates;

use crate::chat::model::error::AdapterError;

/// Reads the body and replaces unpaired surrogate escapes, which serde_json rejects. Platforms produce them by
/// truncating text inside an emoji.
pub async fn read_json_text(response: Response) -> Result<String, AdapterError> {
    Ok(replace_lone_surrogates(&String::from_utf8_lossy(&response.bytes().await?)).into_owned())
}

/// Fails if the status is 429 or 5xx.
pub fn check_retryable_status(response: Response) -> Result<Response, AdapterError> {
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS => {
            Err(make_rate_limit_error(parse_seconds_header(response.headers(), "retry-after")))
        }
        // A gateway returns these when it did not reach the application.
        status @ (StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE) => {
            Err(AdapterError::Transient(format_status(status)))
        }
        status if status.is_server_error() => Err(AdapterError::Indeterminate(format_status(status))),
        _ => Ok(response),
    }
}

/// Fails unless the status is 2xx. For file transfers, whose responses have no error body.
pub fn check_success_status(response: Response) -> Result<Response, AdapterError> {
    let response = check_retryable_status(response)?;
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(AdapterError::Rejected(format_status(response.status())))
    }
}

fn format_status(status: StatusCode) -> String {
    format!("unexpected response from the platform: HTTP {status}")
}

pub fn parse_seconds_header(headers: &HeaderMap, name: &str) -> Option<f64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

/// `seconds` is the retry delay that the platform requested.
pub fn make_rate_limit_error(seconds: Option<f64>) -> AdapterError {
    let delay = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(Duration::from_secs(1));
    AdapterError::RateLimited(delay.clamp(Duration::from_millis(50), Duration::from_hours(24)))
}
