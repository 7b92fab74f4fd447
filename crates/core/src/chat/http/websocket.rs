//! WebSocket connections that carry JSON.

use std::fmt::Display;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use reqwest::{StatusCode, Upgraded, Url, header};
use sluice_types::json::replace_lone_surrogates;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role, WebSocketConfig};

use crate::chat::http::client::Http;
use crate::chat::model::error::AdapterError;

const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct WebSocket(WebSocketStream<Upgraded>);

pub enum Frame {
    /// A text frame, with unpaired surrogate escapes replaced.
    Json(String),
    /// Holds the close code.
    Close(Option<u16>),
    /// Any other frame, which only shows that the connection is alive.
    Other,
}

impl WebSocket {
    /// Opens a `ws:` or `wss:` URL with the proxies and root certificates of `http`.
    pub async fn connect(http: &Http, url: &str) -> Result<Self, AdapterError> {
        let url = url.strip_prefix("ws").and_then(|suffix| Url::parse(&format!("http{suffix}")).ok());
        let url =
            url.ok_or_else(|| AdapterError::Transient("the platform returned an invalid WebSocket URL".into()))?;
        let key = generate_key();
        let request = (http.get_client().await?.get(url))
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, &key);
        let response = http.send(request).await?;
        let (status, accept) = (response.status(), response.headers().get(header::SEC_WEBSOCKET_ACCEPT));
        if status != StatusCode::SWITCHING_PROTOCOLS
            || accept.is_none_or(|accept| *accept != *derive_accept_key(key.as_bytes()))
        {
            return Err(AdapterError::Transient(format!("WebSocket handshake failed: HTTP {status}")));
        }
        let config = WebSocketConfig::default().read_buffer_size(16 << 10);
        Ok(Self(WebSocketStream::from_raw_socket(response.upgrade().await?, Role::Client, Some(config)).await))
    }

    /// Responds to pings while it waits. Cancellation-safe.
    pub async fn receive(&mut self) -> Result<Frame, AdapterError> {
        let message = self.0.next().await.ok_or_else(|| make_socket_error("end of stream"))?;
        Ok(match message.map_err(make_socket_error)? {
            Message::Text(text) => Frame::Json(replace_lone_surrogates(&text).into_owned()),
            Message::Close(frame) => Frame::Close(frame.map(|frame| frame.code.into())),
            _ => Frame::Other,
        })
    }

    pub async fn send(&mut self, json: &serde_json::Value) -> Result<(), AdapterError> {
        self.write(Message::text(json.to_string())).await
    }

    pub async fn ping(&mut self) -> Result<(), AdapterError> {
        self.write(Message::Ping(Default::default())).await
    }

    async fn write(&mut self, message: Message) -> Result<(), AdapterError> {
        let result = tokio::time::timeout(WRITE_TIMEOUT, self.0.send(message)).await;
        result.map_err(|_| make_socket_error("write timed out"))?.map_err(make_socket_error)
    }
}

pub fn make_socket_error(cause: impl Display) -> AdapterError {
    AdapterError::Transient(format!("WebSocket connection lost: {cause}"))
}
