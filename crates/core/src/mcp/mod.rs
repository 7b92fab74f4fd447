//! The MCP connection to the host, on stdio. No other module uses rmcp or writes to a server's stdout.
//!
//! rmcp handles the handshake and the tools. Events and pings are serialized here, so that a batch is one write.

pub mod extension;
mod frame;
mod handler;
pub mod message;
mod output;
mod stdio;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use sluice_types::event::{EVENT_METHOD, VERDICT_METHOD};
use sluice_types::extension::{CommandRequest, CommandResponse};
use sluice_types::jsonrpc;
use tokio::sync::{mpsc, watch};

use crate::mcp::handler::Handler;
use crate::mcp::message::{ClientInfo, Notification, Ping, Request};
use crate::mcp::stdio::Stdio;
use crate::model::permission::Verdict;
use crate::model::tool::ServerInfo;

#[derive(Clone)]
pub(crate) struct Host {
    stdio: Stdio,
    client_info: watch::Receiver<Option<ClientInfo>>,
    ping_count: Arc<AtomicU64>,
}

impl Host {
    /// Returns the host, its requests, and the future that serves the connection until the host disconnects.
    pub fn attach(
        name: String,
        server_info: ServerInfo,
        is_tracing: bool,
    ) -> io::Result<(Self, mpsc::UnboundedReceiver<Request>, impl Future<Output = ()>)> {
        let (requests, request_receiver) = mpsc::unbounded_channel();
        let stdio = Stdio::start(is_tracing, requests.clone())?;
        let handler = Handler { name, server_info: Arc::new(server_info), client_info: Default::default(), requests };
        let host =
            Self { stdio: stdio.clone(), client_info: handler.client_info.subscribe(), ping_count: Arc::default() };
        let connection = async move {
            // Responses that are almost ready are still sent after EOF, in case stdin is a file.
            let closed = async {
                stdio.wait_until_closed().await;
                tokio::time::sleep(Duration::from_millis(30)).await;
            };
            tokio::select! {
                () = serve_connection(handler, stdio.clone()) => {}
                () = closed => {}
            }
        };
        Ok((host, request_receiver, connection))
    }

    /// Resolves when the handshake is complete.
    pub async fn wait_for_client_info(&self) -> ClientInfo {
        let client_info = self.client_info.clone().wait_for(Option::is_some).await.ok().and_then(|info| info.clone());
        match client_info {
            Some(client_info) => client_info,
            None => std::future::pending().await,
        }
    }

    pub fn allocate_ping(&self) -> Ping {
        Ping(self.ping_count.fetch_add(1, Ordering::Relaxed))
    }

    /// Writes `events` and then `ping`. Never resolves if stdout is closed.
    pub async fn send_events(&self, events: &[Notification], ping: Option<Ping>) {
        let mut frames = Vec::with_capacity(events.iter().map(|event| event.content.len() + 256).sum());
        for event in events {
            jsonrpc::append_request(&mut frames, None, EVENT_METHOD, event);
        }
        frames.extend(ping.map(stdio::format_ping_frame).unwrap_or_default().bytes());
        if self.stdio.output.write_frames(frames).await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn send_verdict(&self, verdict: &Verdict) {
        let _ = self.stdio.output.write_frames(jsonrpc::encode_request(None, VERDICT_METHOD, verdict)).await;
    }

    pub async fn send_command(&self, request: &CommandRequest) -> anyhow::Result<CommandResponse> {
        self.stdio.extension.send_command(request).await
    }

    /// The highest ping that the host has responded to.
    pub fn subscribe_to_ping_responses(&self) -> watch::Receiver<Option<Ping>> {
        self.stdio.ping_responses.clone()
    }
}

async fn serve_connection(handler: Handler, stdio: Stdio) {
    loop {
        match handler.clone().serve(stdio.clone()).await {
            Ok(service) => return drop(service.waiting().await),
            Err(ServerInitializeError::ConnectionClosed(_) | ServerInitializeError::TransportError { .. }) => return,
            // The host does not restart a server, so it must be able to retry the handshake.
            Err(error) => tracing::warn!("The handshake failed: {error}"),
        }
    }
}
