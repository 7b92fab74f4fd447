//! A mock of the model APIs. A scenario receives each request of a conversation and chooses the response.

mod chat_completions;
mod completion;
mod gemini;
mod messages;
mod responses;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use axum::extract::DefaultBodyLimit;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc, oneshot};

use super::assertions::run_with_timeout;
use completion::{Completion, ResponseBody};

/// Any key is accepted.
pub const API_KEY: &str = "made-up-for-the-mock";

pub struct MockModel {
    pub base_url: String,
    requests: Mutex<mpsc::UnboundedReceiver<ModelRequest>>,
    request_count: Arc<AtomicUsize>,
}

/// The agent waits until the scenario responds to this request or drops it.
pub struct ModelRequest {
    pub body: Value,
    responder: oneshot::Sender<Completion>,
}

impl MockModel {
    pub async fn start() -> Result<Self> {
        let ((sender, requests), request_count) = (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let build_route = |encode| build_route(encode, sender.clone(), request_count.clone());
        let router = Router::new()
            .route("/v1/messages", build_route(messages::encode_response as Encoder))
            .route("/v1/messages/count_tokens", post(async || Json(json!({ "input_tokens": 1 }))))
            .route("/v1/chat/completions", build_route(chat_completions::encode_response))
            .route("/v1/responses", build_route(responses::encode_response))
            .route("/v1beta/models/{method}", build_route(gemini::encode_response))
            .layer(DefaultBodyLimit::disable());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let base_url = format!("http://{}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(Self { base_url, requests: Mutex::new(requests), request_count })
    }

    pub async fn receive_request(&self) -> Result<ModelRequest> {
        let mut requests = self.requests.lock().await;
        run_with_timeout("a model request", requests.recv()).await?.context("the mock model has stopped")
    }

    pub async fn has_pending_request(&self) -> bool {
        !self.requests.lock().await.is_empty()
    }

    /// Includes the auxiliary requests, which scenarios do not receive.
    pub fn get_request_count(&self) -> usize {
        self.request_count.load(Ordering::Relaxed)
    }
}

impl ModelRequest {
    /// Returns all messages as JSON.
    pub fn get_conversation(&self) -> String {
        json!(self.list_messages()).to_string()
    }

    /// Returns the messages after the last assistant message as JSON.
    pub fn get_new_messages(&self) -> String {
        let is_from_model = |message: &Value| matches!(message["role"].as_str(), Some("assistant" | "model"));
        json!(self.list_messages().rsplit(is_from_model).next()).to_string()
    }

    fn list_messages(&self) -> &[Value] {
        ["messages", "input", "contents"].iter().find_map(|key| self.body[key].as_array()).map_or(&[], Vec::as_slice)
    }

    /// Returns the value of the attribute `name` in the last `<channel>` tag of the new messages.
    pub fn get_channel_attribute(&self, name: &str) -> Result<String> {
        let messages = self.get_new_messages();
        let find_value = || {
            let (_, tag) = messages.rsplit_once("<channel source=")?;
            let (_, value) = tag.split_once(&format!(r#" {name}=\""#))?;
            Some(value.split_once(r#"\""#)?.0.to_owned())
        };
        find_value().with_context(|| format!("no <channel> tag with the attribute {name} in:\n{messages}"))
    }

    pub fn respond_with_text(self, text: &str) {
        let _ = self.responder.send(Completion::Text(text.into()));
    }

    pub fn respond_with_tool_call(self, tool_name: &str, arguments: Value) {
        let _ = self.responder.send(Completion::ToolCall { name: tool_name.into(), arguments });
    }
}

/// Encodes a completion for one API, given the request body and a unique request number.
type Encoder = fn(Completion, &Value, usize) -> ResponseBody;

fn build_route(
    encode: Encoder,
    requests: mpsc::UnboundedSender<ModelRequest>,
    request_count: Arc<AtomicUsize>,
) -> MethodRouter {
    post(move |Json(body): Json<Value>| async move {
        let request_number = request_count.fetch_add(1, Ordering::Relaxed);
        let (responder, response) = oneshot::channel();
        let request = ModelRequest { body: body.clone(), responder };
        // A request without tools is auxiliary, such as the generation of a session title.
        if body["tools"][0].is_null() {
            request.respond_with_text("Auxiliary response");
        } else {
            let _ = requests.send(request);
        }
        let completion = response.await.unwrap_or_else(|_| Completion::Text("The request was dropped".into()));
        match encode(completion, &body, request_number) {
            ResponseBody::Json(value) => Json(value).into_response(),
            ResponseBody::EventStream(events) => {
                ([(header::CONTENT_TYPE, "text/event-stream")], events).into_response()
            }
        }
    })
}
