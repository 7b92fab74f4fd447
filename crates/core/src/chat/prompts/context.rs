//! What a prompt knows about the turn that raised it.

use crate::chat::model::address::ChatAddress;
use crate::model::ids::EventId;

#[derive(Clone, Debug, Default)]
pub struct PromptContext {
    /// The chat whose message started the turn. `None` if the turn was started in the terminal.
    pub chat: Option<ChatAddress>,
    /// The message that started the turn, if it is in this store.
    pub event_id: Option<EventId>,
    /// Separates the grants of one process: the `chat_id` of a host's request, or empty for a plugin's session.
    pub conversation: String,
    /// The agent's session ID, or empty if it is unknown. A grant applies only while this is unchanged, so none
    /// is offered without it.
    pub agent_session: String,
}
