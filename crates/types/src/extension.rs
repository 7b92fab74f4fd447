//! The `sluice/host` extension of the channel protocol, which `docs/host-protocol.md` specifies.
//!
//! Both sides declare [`CAPABILITY`] under `capabilities.experimental`. The host then reports each turn, and the server
//! decides what the chat shows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const CAPABILITY: &str = "sluice/host";
/// Carries a [`HostRequest`]. Progress events are sent as notifications with this method, and get no response.
pub const HOST_REQUEST_METHOD: &str = "sluice/turn";
/// Carries a [`CommandRequest`] from the server to the host.
pub const COMMAND_METHOD: &str = "sluice/command";
/// The key in a tool call's `_meta` whose value is the absolute path of the calling conversation's project.
pub const PROJECT_DIRECTORY_KEY: &str = "sluice/projectDirectory";

/// The host's value of [`CAPABILITY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostCapability {
    /// The maximum number of events whose turns have not ended. The server sends at most one for each chat.
    pub window: usize,
}

/// What the host reports or asks about one turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRequest {
    /// Unique across restarts of the host. A repeated `started` or `ended` with the same ID has no further effect.
    pub turn_id: String,
    /// The agent session that runs the turn. Permission grants end when it changes.
    pub session_id: String,
    pub chat_id: Option<String>,
    /// The event that the turn answers. `None` if the agent started the turn, as when a background task ends.
    pub event_id: Option<String>,
    #[serde(flatten)]
    pub body: RequestBody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestBody {
    /// The response to `started` is a [`StartedResponse`], and to `ended` `{}`. Each means that the change is on disk.
    Event(TurnEvent),
    /// The response is an [`ApprovalResponse`].
    Approval(ApprovalRequest),
    /// The response is a [`QuestionsResponse`].
    Questions(Vec<Question>),
    /// The plan, in Markdown. The response is an [`ApprovalResponse`], whose `reason` says what should change.
    Plan(String),
}

/// One step of an agent's turn. Claude Code's hooks and `sluice-host` both produce these.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TurnEvent {
    /// An agent is running and is about to get the event, which therefore leaves the queue and is never sent again.
    Started,
    ToolStarted {
        call_id: String,
        tool_name: String,
        /// The call's description or project-relative path. Never a command line or output.
        summary: Option<String>,
    },
    ToolFinished {
        call_id: String,
        is_error: bool,
    },
    TextDelta {
        text: String,
    },
    Ended {
        reason: EndReason,
        /// The final answer, in Markdown. The server sends it to the chat once.
        text: String,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StartedResponse {
    /// The event was discarded after its delivery, as by `/stop`. The host does not run the turn or report its end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_discarded: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Completed,
    /// A user stopped the turn.
    Cancelled,
    /// The agent's own error, without secrets.
    Failed(String),
    /// The agent or the host exited during the turn. The chat is offered a button that sends `continue`.
    Interrupted(String),
    /// No agent got the event, whether or not `started` was sent. It is queued again and resent after a delay.
    NotStarted(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApprovalRequest {
    pub tool_name: String,
    pub description: String,
    /// The tool call's complete input.
    pub input: Value,
    /// The rule that the agent offers for the rest of its session, such as `Bash(cargo test:*)`.
    pub offered_rule: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalResponse {
    pub is_allowed: bool,
    /// The approver granted `offered_rule`. The server records and applies the grant; the agent is told to allow once.
    pub grants_rule: bool,
    /// Why the call was denied, for the agent.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub question: String,
    pub options: Vec<QuestionOption>,
    pub is_multi_select: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuestionOption {
    pub label: String,
    pub description: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuestionsResponse {
    /// Each question's answer, by its text. `None` if nobody answered in time.
    pub answers: Option<BTreeMap<String, String>>,
}

/// A chat command from a paired user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandRequest {
    pub chat_id: String,
    /// The sender's ID, as the platform verified it.
    pub sender_id: String,
    /// Whether the chat is direct. A response for a room contains no paths.
    pub is_direct: bool,
    /// Lower case, without its prefix: `stop`, `new`, `compact`, `model`, `mode`, `resume`, `project`, `status`,
    /// `continue`, or the name of one of the agent's own commands.
    pub name: String,
    pub arguments: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandResponse {
    Handled {
        /// Plain text for the chat. Empty if a turn follows that reports the result.
        text: String,
        /// Each becomes a button that sends the same command with other arguments.
        choices: Vec<CommandChoice>,
    },
    /// Neither the host nor the agent has this command, so the server delivers the message as an ordinary event.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandChoice {
    pub label: String,
    /// At most 48 bytes, so that it fits in a button's data.
    pub arguments: String,
}
