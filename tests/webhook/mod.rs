//! Tests of `sluice-webhook`, and through it of the parts of core that every channel shares.

mod access;
mod access_file;
mod approval;
mod authors;
mod bodies;
mod bursts;
mod coalescing;
mod delivery;
mod doctor;
mod durability;
mod failures;
mod gitea;
mod host_requests;
mod launch;
mod limits;
mod payload_files;
mod protocol;
mod provider_client;
mod recovery;
mod removal;
mod replies;
mod rich_bodies;
mod samples;
mod send;
mod sessions;
mod settings;
mod setup;
mod signatures;
mod signed_delivery;
mod soak;
mod summaries;
mod turn_states;

use std::ops::{Deref, DerefMut};

use reqwest::{Client, RequestBuilder, Response};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Session, TestEnv, create_http_client, find_free_port, run_with_timeout, wait_until};

pub const TOKEN: &str = "marker-secret-token";

/// A webhook channel's test environment and port.
pub struct WebhookFixture {
    test_env: TestEnv,
    pub port: u16,
    http: Client,
}

impl Deref for WebhookFixture {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.test_env
    }
}

impl DerefMut for WebhookFixture {
    fn deref_mut(&mut self) -> &mut TestEnv {
        &mut self.test_env
    }
}

impl WebhookFixture {
    pub fn new(flags: &[&str]) -> Self {
        let (mut test_env, port) = (TestEnv::new(env!("CARGO_BIN_EXE_sluice-webhook"), "webhook"), find_free_port());
        test_env.set_env("WEBHOOK_TOKEN", TOKEN);
        test_env.flags = ["--listen-port", &port.to_string()].iter().chain(flags).map(ToString::to_string).collect();
        Self { test_env, port, http: create_http_client() }
    }

    /// Starts a session, and waits until the port is open.
    pub async fn start_session(&self) -> Session {
        let session = self.build_session().start().await;
        self.wait_until_listening().await;
        session
    }

    /// Starts `listen`, and waits until the port is open.
    pub async fn start_listener(&self) -> Session {
        let listener = self.spawn_listener();
        self.wait_until_listening().await;
        listener
    }

    pub async fn wait_until_listening(&self) {
        wait_until("the port to open", async || self.get("/healthz").send().await.is_ok()).await;
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.http.get(format!("http://127.0.0.1:{}{path}", self.port))
    }

    pub fn post_unauthenticated(&self, path: &str) -> RequestBuilder {
        self.http.post(format!("http://127.0.0.1:{}{path}", self.port))
    }

    pub fn post(&self) -> RequestBuilder {
        self.post_unauthenticated("/").bearer_auth(TOKEN)
    }

    /// Posts text that must be accepted, and returns its `event_id`.
    pub async fn post_text(&self, text: &str) -> String {
        expect_accepted(self.post().body(text.to_owned())).await["event_id"].as_str().unwrap().to_owned()
    }

    pub async fn connect(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.port)).await.unwrap()
    }

    /// Sends `request`, and returns all data received until the server closes the connection.
    pub async fn send_raw_request(&self, request: &str) -> String {
        let mut stream = self.connect().await;
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        run_with_timeout("the connection to close", stream.read_to_string(&mut response)).await.unwrap();
        response
    }

    pub async fn subscribe(&self, token: &str, last_event_id: Option<&str>) -> EventStream {
        let request = last_event_id
            .into_iter()
            .fold(self.get("/events").bearer_auth(token), |request, id| request.header("Last-Event-ID", id));
        let response = request.send().await.unwrap();
        assert_eq!(
            (response.status().as_u16(), response.headers()["content-type"].to_str().unwrap()),
            (200, "text/event-stream")
        );
        EventStream { response, buffer: Vec::new() }
    }
}

/// Returns the status code and the body.
pub async fn send_request(request: RequestBuilder) -> (u16, String) {
    let response = run_with_timeout("a response", request.send()).await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

pub async fn expect_accepted(request: RequestBuilder) -> Value {
    let (status, body) = send_request(request).await;
    assert_eq!(status, 200, "{body}");
    let body: Value = serde_json::from_str(&body).unwrap();
    assert_eq!(body["ok"], true);
    body
}

/// Asserts the status code `expected`, and returns the body.
pub async fn expect_status(expected: u16, request: RequestBuilder) -> String {
    let (status, body) = send_request(request).await;
    assert_eq!(status, expected, "{body}");
    body
}

/// Server-sent events.
pub struct EventStream {
    response: Response,
    buffer: Vec<u8>,
}

pub struct ServerSentEvent {
    pub name: String,
    pub id: String,
    pub data: Value,
}

impl EventStream {
    /// The next event that has data, or `None` at the end of the stream.
    pub async fn next(&mut self) -> Option<ServerSentEvent> {
        loop {
            while let Some(end) = self.buffer.windows(2).position(|pair| pair == b"\n\n") {
                let block = String::from_utf8(self.buffer.drain(..end + 2).collect()).unwrap();
                let get_field = |name: &str| {
                    block.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
                };
                if let Some(data) = get_field("data") {
                    return Some(ServerSentEvent {
                        name: get_field("event").unwrap(),
                        id: get_field("id").unwrap(),
                        data: serde_json::from_str(&data).unwrap(),
                    });
                }
            }
            self.buffer.extend(run_with_timeout("a server-sent event", self.response.chunk()).await.ok()??);
        }
    }

    pub async fn receive_text(&mut self) -> String {
        self.next().await.unwrap().data["text"].as_str().unwrap().to_owned()
    }
}
