//! HTTP and WebSocket support for adapters: one TLS stack, the system's root certificates, the proxy variables, and
//! no URL in any error.

pub(super) mod cache;
mod client;
pub(super) mod clock;
mod response;
pub(super) mod retry;
mod tls;
mod transfer;
#[cfg(feature = "websocket")]
mod websocket;

pub use client::{Http, REQUEST_TIMEOUT, TRANSFER_TIMEOUT, get_api_url};
pub use clock::CLOCK_TOLERANCE;
pub use response::{
    check_retryable_status, check_success_status, make_rate_limit_error, parse_seconds_header, read_json_text,
};
pub use retry::retry_idempotent;
pub use transfer::{make_upload_body, make_upload_part, save_response};
#[cfg(feature = "websocket")]
pub use websocket::{Frame, WebSocket, make_socket_error};
