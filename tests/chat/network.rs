//! Corporate networks: private certificate authorities and proxies. All platforms share the HTTP client.

use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use sluice_fakes::telegram::Telegram;
use tokio::sync::mpsc;

use super::Bot;
use crate::support::{assert_contains, assert_not_contains, run_with_timeout};

/// A certificate for 127.0.0.1 and its key, both made for this test.
const SERVER_PEM: &[u8] = include_bytes!("../fixtures/tls/server.pem");
const CA_PEM: &str = include_str!("../fixtures/tls/ca.pem");
/// An authority that has issued no certificate.
const OTHER_CA_PEM: &str = include_str!("../fixtures/tls/other-ca.pem");

/// Returns the port of a server that reports the first line of each connection, and then closes it.
fn spawn_server<S: Read>(
    wrap_stream: impl Fn(TcpStream) -> S + Send + 'static,
) -> (u16, mpsc::UnboundedReceiver<String>) {
    let (listener, (line_sender, lines)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::unbounded_channel());
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            if let Some(Ok(line)) = BufReader::new(wrap_stream(stream)).lines().next() {
                let _ = line_sender.send(line);
            }
        }
    });
    (port, lines)
}

/// Returns a bot whose API URL is a TLS server with a certificate of the private authority, and that server's lines.
async fn create_bot_with_private_ca() -> (Bot<Telegram>, mpsc::UnboundedReceiver<String>) {
    #[expect(deprecated, reason = "ring is the only provider in the build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let (certificate, key) = (CertificateDer::from_pem_slice(SERVER_PEM), PrivateKeyDer::from_pem_slice(SERVER_PEM));
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.unwrap()], key.unwrap());
    let config = Arc::new(config.unwrap());
    let (port, lines) =
        spawn_server(move |stream| StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream));
    let mut bot = Bot::<Telegram>::paired().await;
    bot.set_env("TELEGRAM_API_URL", format!("https://127.0.0.1:{port}"));
    (bot, lines)
}

#[tokio::test]
async fn system_roots_are_trusted_together_with_ssl_cert_file() {
    let (mut bot, mut lines) = create_bot_with_private_ca().await;
    let (system_path, other_path) = (bot.root().join("system.pem"), bot.root().join("other.pem"));
    std::fs::write(&system_path, "").unwrap();
    std::fs::write(&other_path, OTHER_CA_PEM).unwrap();
    bot.preload_library(include_str!("../support/system_roots.c"));
    bot.set_env("TEST_SYSTEM_ROOTS", system_path.display());
    bot.set_env("SSL_CERT_FILE", other_path.display());
    assert_contains(&bot.try_run(&["doctor"]).await.stdout, "unknown issuer");

    std::fs::write(&system_path, CA_PEM).unwrap();
    assert_not_contains(&bot.try_run(&["doctor"]).await.stdout, "unknown issuer");
    assert_contains(&run_with_timeout("a request", lines.recv()).await.unwrap(), "HTTP/1.1");
}

#[tokio::test]
async fn private_ca_is_trusted_from_variables_and_doctor_names_the_fix() {
    let (mut bot, mut lines) = create_bot_with_private_ca().await;
    assert_contains(&bot.try_run(&["doctor"]).await.stdout, "NODE_EXTRA_CA_CERTS");
    assert!(lines.is_empty());

    let path = bot.ensure_directory("home").join("corporate ca.pem");
    std::fs::write(&path, CA_PEM.replace('\n', "\r\n")).unwrap();
    for (variable, is_exported) in
        [("NODE_EXTRA_CA_CERTS", false), ("SSL_CERT_FILE", false), ("NODE_EXTRA_CA_CERTS", true)]
    {
        bot.write_state_file(
            ".env",
            if is_exported { String::new() } else { format!("{variable}=\"~/corporate ca.pem\"") },
        );
        if is_exported {
            bot.set_env(variable, path.display());
        }
        assert_not_contains(&bot.try_run(&["doctor"]).await.stdout, "unknown issuer");
        assert_contains(&run_with_timeout(variable, lines.recv()).await.unwrap(), "HTTP/1.1");
    }
}

#[tokio::test]
async fn https_request_falls_back_to_http_proxy() {
    let (port, mut lines) = spawn_server(|stream| stream);
    let mut bot = Bot::<Telegram>::paired().await;
    bot.set_env("TELEGRAM_API_URL", format!("https://127.0.0.1:{port}"));
    bot.set_env("HTTP_PROXY", format!("http://127.0.0.1:{port}"));
    bot.try_run(&["doctor"]).await;
    assert_eq!(lines.try_recv().ok(), Some(format!("CONNECT 127.0.0.1:{port} HTTP/1.1")));
}
