//! Shared test support: isolated environments, MCP sessions, pseudo-terminals, assertions and polling.

mod claude;
mod disk;
mod host_turn;
mod session;
mod terminal;
mod test_env;
mod transaction;
mod wait;

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU16, Ordering};

pub use disk::SimulatedDisk;
pub use host_turn::{HOST_REQUEST_METHOD, HostTurn};
pub use session::{Session, expand_digest};
pub use test_env::TestEnv;
pub use wait::{TEST_TIMEOUT, run_with_timeout, wait_for_value, wait_until};

/// Returns a port below the ephemeral range, so that no outgoing connection takes it before the binary binds it.
pub fn find_free_port() -> u16 {
    static NEXT_OFFSET: AtomicU16 = AtomicU16::new(0);
    let first_port = 10_000 + (std::process::id() % 2_000) as u16 * 10;
    std::iter::repeat_with(|| first_port + NEXT_OFFSET.fetch_add(1, Ordering::Relaxed))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// Pooling is off, because a pooled connection could belong to a process that the test has ended.
pub fn create_http_client() -> reqwest::Client {
    #[expect(deprecated, reason = "reqwest needs a provider even for plain HTTP")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0).build().unwrap()
}

/// The public sample payloads, which are not part of the project. A test that calls this is `#[ignore]`d.
pub fn get_samples_directory() -> PathBuf {
    let directory = PathBuf::from("../shared/payloads");
    assert!(directory.is_dir(), "the sample payloads are missing: {} is not a directory", directory.display());
    directory
}

/// The file names and contents of one platform's sample payloads.
pub fn read_samples(platform: &str) -> Vec<(String, Vec<u8>)> {
    let entries = std::fs::read_dir(get_samples_directory().join(platform)).unwrap().flatten();
    let samples: Vec<_> =
        entries.map(|entry| (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())).collect();
    assert!(!samples.is_empty(), "there are no sample payloads for {platform}");
    samples
}

#[track_caller]
pub fn assert_contains(text: &str, substring: &str) {
    assert!(text.contains(substring), "expected {substring:?} in:\n{text}");
}

#[track_caller]
pub fn assert_not_contains(text: &str, substring: &str) {
    assert!(!text.contains(substring), "did not expect {substring:?} in:\n{text}");
}
