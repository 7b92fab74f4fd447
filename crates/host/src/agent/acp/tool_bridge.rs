//! Gives an ACP agent the channel's tools. The agent starts `sluice-host` as a stdio MCP server, and that process
//! copies its stdin and stdout to a loopback connection on which it authenticates with a token.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use agent_client_protocol::v1::schema::{EnvVariable, McpServer, McpServerStdio};
use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use uuid::Uuid;

use crate::lines::LineReader;
use crate::tools::ChannelTools;

/// Contains `PORT:TOKEN`. The token is not an argument, because other users can read arguments.
const BRIDGE_VARIABLE: &str = "SLUICE_TOOL_BRIDGE";
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// Dropping it closes the listener and its connections.
pub struct ToolBridge {
    _listener_task: JoinSet<()>,
}

impl ToolBridge {
    /// Also returns the definition of the server that the agent must start.
    pub fn start(channel: Arc<ChannelTools>) -> Result<(Self, McpServer)> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("failed to listen on loopback")?;
        listener.set_nonblocking(true)?;
        let token = Uuid::new_v4().simple().to_string();
        let variable = EnvVariable::new(BRIDGE_VARIABLE, format!("{}:{token}", listener.local_addr()?.port()));
        let executable = std::env::current_exe().context("failed to find the path of sluice-host")?;
        let definition = McpServerStdio::new(&*channel.server.name, executable).args(vec!["--tool-bridge".into()]);
        let listener_task = JoinSet::from_iter([accept_connections(TcpListener::from_std(listener)?, token, channel)]);
        Ok((Self { _listener_task: listener_task }, McpServer::Stdio(definition.env(vec![variable]))))
    }
}

async fn accept_connections(listener: TcpListener, token: String, channel: Arc<ChannelTools>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        connections.spawn(serve_connection(stream, token.clone(), channel.clone()));
    }
}

async fn serve_connection(mut stream: TcpStream, token: String, channel: Arc<ChannelTools>) {
    let mut received_token = vec![0; token.len()];
    let is_complete =
        matches!(timeout(AUTHENTICATION_TIMEOUT, stream.read_exact(&mut received_token)).await, Ok(Ok(_)));
    // The time that a comparison of digests takes reveals nothing about the token.
    if !is_complete || Sha256::digest(&received_token) != Sha256::digest(&token) {
        return;
    }
    let (reader, writer) = stream.into_split();
    let (mut lines, writer) = (LineReader::new(reader, MAX_REQUEST_BYTES), Arc::new(Mutex::new(writer)));
    while let Some(line) = lines.read_line().await {
        // Closing the connection fails the agent's call, which would otherwise get no response.
        let Ok(message) = serde_json::from_slice(&line.prefix) else { return };
        let (channel, writer) = (channel.clone(), writer.clone());
        tokio::spawn(async move {
            if let Some(response) = channel.handle_message(&message).await {
                let _ = writer.lock().await.write_all(format!("{response}\n").as_bytes()).await;
            }
        });
    }
}

/// The process that the agent starts. Returns when either side closes.
pub async fn run_bridge() -> Result<()> {
    let address = std::env::var(BRIDGE_VARIABLE).unwrap_or_default();
    let address = address.split_once(':').and_then(|(port, token)| Some((port.parse::<u16>().ok()?, token)));
    let (port, token) = address.with_context(|| format!("{BRIDGE_VARIABLE} must be PORT:TOKEN"))?;
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.context("failed to connect to the host")?;
    let ((mut reader, mut writer), mut stdin, mut stdout) =
        (stream.into_split(), tokio::io::stdin(), tokio::io::stdout());
    writer.write_all(token.as_bytes()).await?;
    tokio::select! {
        result = tokio::io::copy(&mut stdin, &mut writer) => result?,
        result = tokio::io::copy(&mut reader, &mut stdout) => result?,
    };
    Ok(())
}
