//! The stored form of a queued message. Another process may read it, so the field names must not change.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::chat::markdown::RichText;
use crate::chat::model::button::Button;
use crate::chat::outbound::message::{MessageSource, OutgoingMessage, Recipient};
use crate::chat::outbound::origin::split_origin;
use crate::model::ids::{ProcessId, PromptId, RelayOriginId, SequenceNumber};
use crate::store::outbox::{NewMessage, OutboxKind};
use crate::sys::random;

const MAX_EXCERPT_BYTES: usize = 1_000;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Part {
    Text(RichText),
    /// `index` identifies the copy under `outbox/`.
    File {
        name: String,
        index: usize,
    },
}

impl Part {
    pub fn to_text(&self) -> RichText {
        match self {
            Self::Text(text) => text.clone(),
            Self::File { name, .. } => RichText::literal(format!("(file {name})")),
        }
    }
}

/// The session that wrote a message.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Author {
    pub session: ProcessId,
    pub project: String,
    /// The last event that a reply can answer. `None` if the host reports the state of each event.
    pub last_sent: Option<SequenceNumber>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Payload {
    pub recipient: Recipient,
    pub source: MessageSource,
    pub author: Author,
    pub unsent_parts: VecDeque<Part>,
    pub sent_count: usize,
    pub reply_to: Option<String>,
    /// The label and the data of each button.
    buttons: Vec<(String, String)>,
    pub reserved_length: usize,
    pub prompt_id: Option<PromptId>,
    pub edit_target: Option<String>,
    pub origin: Option<RelayOriginId>,
    /// Whether a part was sent again although an earlier attempt may have succeeded.
    pub may_be_duplicated: bool,
}

impl Payload {
    /// The buttons are on the last part, so that they appear only after the whole text.
    pub fn list_next_buttons(&self) -> Vec<Button> {
        let buttons = self.buttons.iter().filter(|_| self.unsent_parts.len() == 1).cloned();
        buttons.map(|(label, data)| Button { label, data }).collect()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Builds the row for a notice that fits in one message, so that it can be stored in the caller's transaction.
pub(in crate::chat) fn build_notice_row(recipient: Recipient, notice: &OutgoingMessage) -> NewMessage {
    build_row(recipient, notice, vec![notice.text.clone()], Author::default())
}

/// `text_parts` are the text of `message`, split to fit.
pub(super) fn build_row(
    recipient: Recipient,
    message: &OutgoingMessage,
    text_parts: Vec<RichText>,
    author: Author,
) -> NewMessage {
    let (chat, chat_address, recipient) = match recipient {
        Recipient::Chat(address) => {
            let address = split_origin(&address).0;
            (address.chat.clone(), address.to_string(), Recipient::Chat(address))
        }
        Recipient::User(id) => (id.clone(), id.clone(), Recipient::User(id)),
    };
    let kind = match message {
        OutgoingMessage { edit_target: Some(_), .. } => OutboxKind::Edit,
        OutgoingMessage { prompt_id: Some(_), .. } => OutboxKind::Prompt,
        OutgoingMessage { source: MessageSource::Model, .. } => OutboxKind::Reply,
        _ => OutboxKind::Notice,
    };
    let files = message.files.iter().enumerate().map(|(index, file)| Part::File { name: file.name.clone(), index });
    let payload = Payload {
        recipient,
        source: message.source,
        author,
        unsent_parts: text_parts.into_iter().map(Part::Text).chain(files).collect(),
        sent_count: 0,
        reply_to: message.reply_to.clone(),
        buttons: message.buttons.iter().map(|button| (button.label.clone(), button.data.clone())).collect(),
        reserved_length: message.reserved_length,
        prompt_id: message.prompt_id,
        edit_target: message.edit_target.clone(),
        origin: message.origin,
        may_be_duplicated: false,
    };
    let mut text = payload.unsent_parts.front().map(|part| part.to_text().text).unwrap_or_default();
    text.truncate(text.floor_char_boundary(MAX_EXCERPT_BYTES));
    let (nonce, dedup_key) = (random::generate_hex::<10>(), message.dedup_key.clone());
    NewMessage { chat, chat_address, kind, nonce, dedup_key, text, payload: payload.to_json() }
}
