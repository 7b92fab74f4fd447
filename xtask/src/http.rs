//! A minimal loopback HTTP client. Its low CPU use leaves the cores to the benchmarked server.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

pub fn find_free_port() -> Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// `headers` are complete lines, each with its CRLF.
pub fn format_request(method_and_path: &str, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head = format!("{method_and_path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {length}\r\n\r\n");
    [head.as_bytes(), body.as_ref()].concat()
}

/// For the requests that need more than [`Connection`].
pub fn create_client() -> Result<reqwest::Client> {
    #[expect(deprecated, reason = "reqwest needs a provider even for plain HTTP")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok(reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?)
}

pub struct Connection {
    stream: BufReader<TcpStream>,
    line: String,
}

impl Connection {
    /// Retries until `port` accepts a connection.
    pub async fn open(port: u16) -> Result<Self> {
        let connect = async {
            loop {
                match TcpStream::connect(("127.0.0.1", port)).await {
                    Ok(stream) => return stream,
                    Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
                }
            }
        };
        let stream = tokio::time::timeout(Duration::from_secs(20), connect)
            .await
            .with_context(|| format!("timed out connecting to port {port}"))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream: BufReader::new(stream), line: String::new() })
    }

    /// Returns the status code. A body with `Content-Length` is discarded; any other is left for [`Self::read_line`].
    pub async fn send_request(&mut self, request: &[u8]) -> Result<u16> {
        self.stream.write_all(request).await?;
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(body_start) = response.parse(self.stream.fill_buf().await?)? else {
            bail!("the response headers did not arrive in one read");
        };
        let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let length = length.map_or(Ok("0"), |header| str::from_utf8(header.value))?.parse()?;
        let status = response.code.context("the response has no status code")?;
        self.stream.consume(body_start);
        self.stream.read_exact(&mut vec![0; length]).await?;
        Ok(status)
    }

    pub async fn read_line(&mut self) -> Result<&str> {
        self.line.clear();
        ensure!(self.stream.read_line(&mut self.line).await? > 0, "the server closed the connection");
        Ok(self.line.trim_end())
    }
}
