//! Assertions that return errors, and waiting with a timeout.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Only a failing scenario waits this long, so it allows for a heavily loaded machine.
const TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub fn ensure_contains(text: &str, expected: &str) -> Result<()> {
    ensure!(text.contains(expected), "expected {expected:?} in:\n{text}");
    Ok(())
}

pub fn ensure_not_contains(text: &str, unexpected: &str) -> Result<()> {
    ensure!(!text.contains(unexpected), "unexpected {unexpected:?} in:\n{text}");
    Ok(())
}

pub async fn run_with_timeout<T>(description: &str, future: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, future).await.with_context(|| format!("timed out waiting for {description}"))
}

pub async fn wait_until(description: &str, condition: impl Fn() -> bool) -> Result<()> {
    run_with_timeout(description, async {
        while !condition() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    })
    .await
}

/// Polls `read_text` until its result contains `expected`, and returns that result.
pub async fn wait_for_text(expected: &str, mut read_text: impl AsyncFnMut() -> Result<String>) -> Result<String> {
    let start = Instant::now();
    loop {
        let text = read_text().await?;
        if text.contains(expected) || start.elapsed() > TIMEOUT {
            return ensure_contains(&text, expected).map(|()| text);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Waits until a server accepts connections on the loopback `port`.
pub async fn wait_for_port(port: u16) -> Result<()> {
    run_with_timeout(&format!("a server on port {port}"), async {
        while tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_err() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    })
    .await
}
