//! What the relay passes between a source channel, such as the webhook, and a chat platform. All of it is stored as
//! JSON, so the field names must not change.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sluice_types::extension::HostRequest;

use crate::model::ids::{ProcessId, QueueId};
use crate::model::routing::RouteTarget;

/// An event has a limited number of attributes, and each file needs one.
pub(crate) const MAX_REPLY_FILES: usize = 4;

/// The conversation that a relayed message belongs to. Each pair of `sender` and `chat_id` gets one thread.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayOrigin {
    pub sender: String,
    /// In the source channel.
    pub chat_id: String,
    /// Untrusted text.
    pub heading: String,
    pub link: Option<String>,
}

/// An origin, and the session of the source channel that handles it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RelaySource {
    pub origin: RelayOrigin,
    pub state_directory: PathBuf,
    pub queue: QueueId,
    pub session: ProcessId,
    pub project: String,
}

impl RelaySource {
    pub fn get_conversation_key(&self) -> String {
        let Self { origin, state_directory, queue, .. } = self;
        serde_json::json!([state_directory.to_string_lossy(), queue, origin.sender, origin.chat_id]).to_string()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RelayRequest {
    pub source: RelaySource,
    /// The `chat_id` on the chat platform.
    pub target_chat_id: String,
    pub request: HostRequest,
}

/// The response to an approval, a question or a plan, or the reason why there is none.
pub(crate) type RelayResponse = Result<serde_json::Value, String>;

/// An authorized user's reply to a relayed message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChatReply {
    /// The deduplication key.
    pub key: String,
    /// From the [`RelayOrigin`], as is `chat_id`.
    pub sender: String,
    pub chat_id: String,
    pub platform: String,
    pub user: String,
    pub user_id: String,
    pub text: String,
    pub files: Vec<ReplyFile>,
    /// The session that wrote the relayed message.
    pub target: RouteTarget,
}

/// An attachment of a reply. It is in the source's inbox until the reply is acknowledged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplyFile {
    pub name: String,
    pub is_photo: bool,
}
