//! The notifications of the channel protocol: method names and parameters.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The experimental server capability that declares a channel.
pub const CHANNEL_CAPABILITY: &str = "claude/channel";
/// The experimental server capability that declares the permission relay.
pub const PERMISSION_CAPABILITY: &str = "claude/channel/permission";
/// The experimental client capability that declares ping responses to be delivery receipts.
pub const RECEIPTS_CAPABILITY: &str = "sluice/receipts";

/// An attribute with one of these prefixes is a path that the model would read. Sluice's servers let no sender set one.
pub const PATH_KEY_PREFIXES: [&str; 5] = ["full_path", "image_path", "file_path", "payload_path", "attachment_path"];

/// Server to host, with an [`Event`].
pub const EVENT_METHOD: &str = "notifications/claude/channel";
/// Host to server, with a [`PermissionRequest`].
pub const PERMISSION_REQUEST_METHOD: &str = "notifications/claude/channel/permission_request";
/// Server to host, with a [`Verdict`].
pub const VERDICT_METHOD: &str = "notifications/claude/channel/permission";

/// A message for the agent. The type parameters let a server serialize borrowed or already encoded fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event<Content = String, Meta = BTreeMap<String, String>> {
    pub content: Content,
    #[serde(default)]
    pub meta: Meta,
}

impl Event {
    /// The value of `key` in `meta`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.meta.get(key).map(String::as_str)
    }
}

/// A tool call that requires approval.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PermissionRequest {
    pub request_id: String,
    pub tool_name: String,
    #[serde(default)]
    pub description: String,
    #[serde(default)]
    pub input_preview: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Behavior {
    Allow,
    Deny,
}

/// The response to the [`PermissionRequest`] with the same `request_id`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub request_id: String,
    pub behavior: Behavior,
}
