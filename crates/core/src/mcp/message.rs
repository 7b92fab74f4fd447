//! The values that the server exchanges with the MCP connection.

use serde::Serialize;
use sluice_types::event::Event;
use sluice_types::extension::HostRequest;
use tokio::sync::oneshot;

use crate::mcp::extension::HostResponder;
use crate::model::meta::Meta;
use crate::model::permission::PermissionRequest;
use crate::model::tool::ToolCall;

/// The host's parameters from `initialize`.
#[derive(Clone, Debug)]
pub(crate) struct ClientInfo {
    pub name: String,
    /// Set if the host responds to a ping only after it has processed the batch: its limit of unacknowledged events.
    pub receipt_window: Option<usize>,
    /// Set if the host supports the `sluice/host` extension: its limit of events whose turns have not ended.
    pub turn_window: Option<usize>,
}

/// A request from the host to the channel.
pub(crate) enum Request {
    CallTool(ToolCall, oneshot::Sender<anyhow::Result<String>>),
    Permission(PermissionRequest),
    Host(Box<HostRequest>, HostResponder),
}

/// The sequence number of a ping. Its response proves that the host has read every earlier frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ping(pub u64);

pub(crate) type Notification = Event<String, EventMeta>;

/// The protocol has an object where the store has a list of pairs.
#[derive(Serialize)]
pub(crate) struct EventMeta(#[serde(serialize_with = "Meta::serialize_as_object")] pub Meta);
