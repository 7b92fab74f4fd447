//! A channel server process together with its connection, for programs that run a single server.

use std::io;
use std::process::Stdio;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::{Child, Command};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::mcp::client::{McpClient, ServerMessage};

/// Dereferences to its [`McpClient`].
pub struct ServerProcess {
    pub child: Child,
    pub incoming: UnboundedReceiver<ServerMessage>,
    client: McpClient,
}

impl ServerProcess {
    /// Starts `command` with piped stdin and stdout. Dropping the result kills the process.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let (stdout, stdin) = child.stdout.take().zip(child.stdin.take()).expect("stdin and stdout are piped");
        Ok(Self::from_streams(child, stdout, stdin))
    }

    /// Connects to a running `child`: `reader` reads its stdout, and `writer` writes its stdin.
    pub fn from_streams(
        child: Child,
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        let (client, incoming) = McpClient::connect(reader, writer);
        Self { child, incoming, client }
    }
}

impl std::ops::Deref for ServerProcess {
    type Target = McpClient;

    fn deref(&self) -> &McpClient {
        &self.client
    }
}
