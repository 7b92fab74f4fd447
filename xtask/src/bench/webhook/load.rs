//! The load generator and its requests.

use std::borrow::Cow;
use std::io::{Seek, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::json;
use sha2::Sha256;
use tokio::task::JoinSet;

use crate::bench::input::generate_words;
use crate::http::{Connection, format_request};

pub const TOKEN: &str = "bench-token-0123456789abcdef0123456789abcdef";
const DISTINCT_BODY_COUNT: u64 = 8;

pub enum Requests {
    Repeated(Vec<Vec<u8>>),
    /// GitHub deliveries. Each has a new number, or it would be a duplicate.
    Signed {
        texts: Vec<String>,
        next_number: AtomicUsize,
    },
}

impl Requests {
    pub fn plain(method_and_path: &str, size: usize) -> Arc<Self> {
        Self::from_bodies(method_and_path, "", generate_bodies(size))
    }

    /// `size` is that of the decompressed body.
    pub fn compressed(size: usize) -> Result<Arc<Self>> {
        let bodies: Result<Vec<_>> = generate_bodies(size).map(|body| compress_body(&body)).collect();
        Ok(Self::from_bodies("POST /", "Content-Encoding: gzip\r\n", bodies?))
    }

    pub fn signed(size: usize) -> Arc<Self> {
        let text_size = size - format_issue_event(0, "").len();
        let texts = (0..DISTINCT_BODY_COUNT).map(|seed| generate_words(text_size, seed)).collect();
        Arc::new(Self::Signed { texts, next_number: AtomicUsize::default() })
    }

    pub fn from_bodies(
        method_and_path: &str,
        headers: &str,
        bodies: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Arc<Self> {
        let headers = format!("Authorization: Bearer {TOKEN}\r\nContent-Type: application/json\r\n{headers}");
        Arc::new(Self::Repeated(bodies.into_iter().map(|it| format_request(method_and_path, &headers, it)).collect()))
    }

    pub fn get(&self, index: usize) -> Cow<'_, [u8]> {
        match self {
            Self::Repeated(requests) => requests[index % requests.len()].as_slice().into(),
            Self::Signed { texts, next_number } => {
                let number = next_number.fetch_add(1, Ordering::Relaxed);
                let body = format_issue_event(number, &texts[index % texts.len()]);
                let mac = Hmac::<Sha256>::new_from_slice(TOKEN.as_bytes()).expect("HMAC accepts any key length");
                let headers = format!(
                    "Content-Type: application/json\r\nX-GitHub-Event: issues\r\nX-GitHub-Delivery: {number}\r\n\
                     X-Hub-Signature-256: sha256={}\r\n",
                    hex::encode(mac.chain_update(&body).finalize().into_bytes())
                );
                format_request("POST /hook/gh", &headers, body).into()
            }
        }
    }
}

/// Each body has exactly `size` bytes.
fn generate_bodies(size: usize) -> impl Iterator<Item = String> {
    (0..DISTINCT_BODY_COUNT).map(move |seed| {
        let format_body = |text: &str| {
            json!({ "text": text, "chat_id": format!("run-{seed}"), "meta": { "severity": "high" } }).to_string()
        };
        format_body(&generate_words(size - format_body("").len(), seed))
    })
}

fn format_issue_event(number: usize, text: &str) -> String {
    let author = r#""user":{"login":"octo"},"author_association":"OWNER""#;
    let issue = format!(r#""number":{number:>6},"title":"Bug","body":"{text}",{author}"#);
    format!(r#"{{"action":"opened","repository":{{"full_name":"octo/app"}},"issue":{{{issue}}}}}"#)
}

fn compress_body(body: &str) -> Result<Vec<u8>> {
    let mut input = tempfile::tempfile()?;
    input.write_all(body.as_bytes())?;
    input.rewind()?;
    let output = std::process::Command::new("gzip").stdin(input).output().context("failed to run gzip")?;
    ensure!(output.status.success(), "gzip failed ({})", output.status);
    Ok(output.stdout)
}

/// Each connection sends its next request after the previous response, while `should_send` returns true for the
/// request's index. Returns the response times.
pub async fn generate_load(
    port: u16,
    requests: &Arc<Requests>,
    connection_count: usize,
    should_send: impl Fn(usize) -> bool + Copy + Send + 'static,
) -> Result<Vec<Duration>> {
    let (sent_count, mut clients) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    for _ in 0..connection_count {
        let (sent_count, requests) = (sent_count.clone(), requests.clone());
        clients.spawn(async move {
            let (mut connection, mut response_times) = (Connection::open(port).await?, Vec::new());
            while let index = sent_count.fetch_add(1, Ordering::Relaxed)
                && should_send(index)
            {
                let (request, start) = (requests.get(index), Instant::now());
                let status = connection.send_request(&request).await?;
                ensure!(status == 200, "the request returned HTTP {status}");
                response_times.push(start.elapsed());
            }
            Ok(response_times)
        });
    }
    Ok(clients.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat())
}
