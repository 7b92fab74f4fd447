//! An outgoing message and its recipient.

use serde::{Deserialize, Serialize};

use crate::chat::markdown::RichText;
use crate::chat::model::address::ChatAddress;
use crate::chat::model::button::Button;
use crate::chat::outbound::origin::split_origin;
use crate::chat::transfer::upload::Upload;
use crate::model::ids::{PromptId, RelayOriginId};

/// The variant names are stored, and must not change.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum MessageSource {
    /// A reply, or the answer of a turn.
    Model,
    /// A prompt, or a notice about a turn. A reply to it is routed to this session, as for `Model`.
    Session,
    /// A notice that belongs to no session. It gets no session prefix.
    Receiver,
}

/// The variant names are stored, and must not change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Recipient {
    Chat(ChatAddress),
    /// The direct chat of the user with this ID. It is resolved at send time, because that may need the network.
    User(String),
}

impl From<ChatAddress> for Recipient {
    fn from(address: ChatAddress) -> Self {
        Self::Chat(address)
    }
}

pub struct OutgoingMessage {
    pub source: MessageSource,
    pub text: RichText,
    /// The ID of the message to quote.
    pub reply_to: Option<String>,
    /// Attached to the last part of `text`.
    pub buttons: Vec<Button>,
    /// Sent after `text`, one message for each.
    pub files: Vec<Upload>,
    /// The number of characters that each part leaves free for a later edit.
    pub reserved_length: usize,
    /// The message is dropped if this prompt closes first. Otherwise its last part is added to the prompt's messages.
    pub prompt_id: Option<PromptId>,
    /// The ID of the message whose text and buttons this one replaces.
    pub edit_target: Option<String>,
    /// The relayed conversation whose heading and thread the message gets.
    pub origin: Option<RelayOriginId>,
    /// A message is not stored if another one has the same key.
    pub dedup_key: Option<String>,
}

impl OutgoingMessage {
    pub fn new(source: MessageSource, text: RichText) -> Self {
        Self {
            source,
            text,
            reply_to: None,
            buttons: Vec::new(),
            files: Vec::new(),
            reserved_length: 0,
            prompt_id: None,
            edit_target: None,
            origin: None,
            dedup_key: None,
        }
    }

    pub fn from_receiver(text: impl Into<String>) -> Self {
        Self::new(MessageSource::Receiver, RichText::literal(text))
    }

    pub fn with_buttons(self, buttons: Vec<Button>) -> Self {
        Self { buttons, ..self }
    }

    pub fn with_prompt(self, prompt_id: PromptId) -> Self {
        Self { prompt_id: Some(prompt_id), ..self }
    }

    pub fn with_edit_target(self, message_id: impl Into<String>) -> Self {
        Self { edit_target: Some(message_id.into()), ..self }
    }

    pub fn with_dedup_key(self, key: String) -> Self {
        Self { dedup_key: Some(key), ..self }
    }

    /// Takes the origin from `address`, the chat of the turn that the message is about.
    pub fn with_origin_of(self, address: &ChatAddress) -> Self {
        Self { origin: split_origin(address).1, ..self }
    }
}

/// The stored form of the message that carries a prompt's buttons.
#[derive(Serialize, Deserialize)]
pub struct PromptMessage {
    #[serde(rename = "place")]
    pub address: ChatAddress,
    #[serde(rename = "message")]
    pub message_id: String,
    pub text: RichText,
}

impl PromptMessage {
    pub fn parse_all(stored: &[String]) -> impl Iterator<Item = Self> {
        stored.iter().filter_map(|json| serde_json::from_str(json).ok())
    }
}
