//! The connections to the running servers, and the calls that the host makes through them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sluice_types::event::Behavior;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use crate::mcp::McpClient;
use crate::policy::Policy;

/// Applies to the wait for a restarting server, and again to its response. A platform may rate-limit a long reply.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_TOOL_PAGES: usize = 20;
pub const REPLY_TOOL: &str = "reply";

/// One process of a server, after its handshake.
pub struct Server {
    pub name: String,
    pub client: McpClient,
    pub is_channel: bool,
    pub has_tools: bool,
    pub relays_permissions: bool,
    /// Whether the server declared the `sluice/host` extension.
    pub has_extension: bool,
    pub instructions: Option<String>,
    /// The permission requests of the standard relay that have no verdict yet, by `request_id`.
    pub pending_verdicts: Mutex<HashMap<String, oneshot::Sender<Behavior>>>,
}

pub struct Servers {
    pub policy: Policy,
    /// By name. `None` while the server is starting.
    connections: watch::Sender<BTreeMap<String, Option<Arc<Server>>>>,
}

impl Servers {
    pub fn new(policy: Policy, names: impl Iterator<Item = String>) -> Self {
        Self { policy, connections: watch::Sender::new(names.map(|name| (name, None)).collect()) }
    }

    pub fn set_connection(&self, name: &str, server: Option<Arc<Server>>) {
        self.connections.send_modify(|connections| drop(connections.insert(name.into(), server)));
    }

    pub fn list_connected_servers(&self) -> Vec<String> {
        self.connections.borrow().values().flatten().map(|server| server.name.clone()).collect()
    }

    /// Returns the `chat_id` to which a reply can be sent through `server`.
    pub fn check_reply<'a>(&self, server: &Server, chat_id: Option<&'a str>) -> Result<&'a str> {
        ensure!(server.has_tools, "the channel is one-way");
        self.policy.check_tool_call(&server.name, REPLY_TOOL)?;
        chat_id.context("the message has no chat_id")
    }

    /// A failed call is not retried, because it may have taken effect.
    pub async fn call_tool(&self, name: &str, tool: &str, arguments: Value) -> Result<String> {
        self.call_tool_with_meta(name, tool, arguments, None).await
    }

    pub async fn call_tool_with_meta(
        &self,
        name: &str,
        tool: &str,
        arguments: Value,
        meta: Option<Value>,
    ) -> Result<String> {
        self.policy.check_tool_call(name, tool)?;
        let server = self.wait_for_server(name).await?;
        let result = wait_for_response(server.client.call_tool_with_meta(tool, arguments, meta)).await?;
        ensure!(!result.is_error, "{}", result.text);
        Ok(result.text)
    }

    pub async fn list_tools(&self, name: &str) -> Result<Vec<Value>> {
        let (server, mut tools, mut params) = (self.wait_for_server(name).await?, Vec::new(), json!({}));
        for _ in 0..MAX_TOOL_PAGES {
            let page = wait_for_response(server.client.request("tools/list", params)).await?;
            tools.extend(page["tools"].as_array().into_iter().flatten().cloned());
            let Some(cursor) = page["nextCursor"].as_str() else { return Ok(tools) };
            params = json!({ "cursor": cursor });
        }
        bail!("tools/list returned more than {MAX_TOOL_PAGES} pages")
    }

    /// Returns the current process of the server `name`, or `None` while it restarts.
    pub fn get_server(&self, name: &str) -> Option<Arc<Server>> {
        self.connections.borrow().get(name)?.clone().filter(|server| !server.client.is_closed())
    }

    pub async fn wait_for_server(&self, name: &str) -> Result<Arc<Server>> {
        ensure!(self.connections.borrow().contains_key(name), "server '{name}' not found");
        let mut changes = self.connections.subscribe();
        let wait = async {
            loop {
                if let Some(server) = self.get_server(name) {
                    return server;
                }
                let _ = changes.changed().await;
            }
        };
        timeout(REQUEST_TIMEOUT, wait).await.map_err(|_| anyhow!("server '{name}' is not running"))
    }
}

pub async fn wait_for_response<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    let result = timeout(REQUEST_TIMEOUT, request).await;
    result.map_err(|_| anyhow!("the request timed out after {} s", REQUEST_TIMEOUT.as_secs()))?
}
