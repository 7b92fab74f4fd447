//! Inbound updates in platform-independent form.

use serde::{Deserialize, Serialize};
use sluice_types::text::sanitize_line;

use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::model::origin::{Origin, RejectedEvent, RejectionReason};
use crate::model::time::Timestamp;

#[derive(Debug)]
pub enum Update {
    Message(Box<Message>),
    ButtonClick(ButtonClick),
    /// A room's ID has changed.
    ChatMigrated {
        from: String,
        to: String,
    },
    /// An update that is only logged.
    Ignored(RejectedEvent),
}

impl From<Message> for Update {
    fn from(message: Message) -> Self {
        Self::Message(Box::new(message))
    }
}

impl Update {
    /// `reason` must not contain a sender's text.
    pub fn ignored(sender: Option<&str>, room: Option<&str>, reason: impl Into<RejectionReason>) -> Self {
        let origin = Origin { sender: sender.unwrap_or("unknown").to_owned(), room: room.map(str::to_owned) };
        Self::Ignored(RejectedEvent { origin, name: None, reason: reason.into() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub id: String,
    /// Chosen by the user, so never used for authorization.
    pub name: String,
    pub kind: UserKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserKind {
    Human,
    Bot,
    /// An ID that several people can post under: an anonymous admin, a channel, a webhook or the platform itself.
    SharedIdentity,
}

impl User {
    pub fn get_display_name(&self) -> String {
        sanitize_line(if self.name.trim().is_empty() { &self.id } else { &self.name }, 40)
    }

    pub(in crate::chat) fn to_origin(&self, scope: &ChatScope) -> Origin {
        Origin { sender: self.id.clone(), room: scope.room().map(str::to_owned) }
    }

    pub(in crate::chat) fn to_rejection(&self, scope: &ChatScope, reason: impl Into<RejectionReason>) -> RejectedEvent {
        RejectedEvent { origin: self.to_origin(scope), name: Some(self.get_display_name()), reason: reason.into() }
    }
}

#[derive(Clone, Debug)]
pub struct Message {
    /// The deduplication key: the same for a redelivery, and different for each edit or reaction.
    pub key: String,
    /// For an edit or a reaction, the ID of the target message.
    pub id: String,
    pub kind: MessageKind,
    pub address: ChatAddress,
    pub scope: ChatScope,
    pub from: User,
    /// By the platform's clock.
    pub at: Timestamp,
    /// Plain text or Markdown, with hidden link targets written out. For a reaction, the emoji.
    pub text: String,
    pub mentions_bot: bool,
    /// Whether the text mentions a user or a group other than the bot.
    pub mentions_others: bool,
    /// The message is not in the chat's history, as for a native command. It moves no cursor and cannot be quoted.
    pub is_ephemeral: bool,
    /// In a thread, no mention is required once the bot has sent a message there.
    pub in_thread: bool,
    /// The source of a forwarded message: `from Ann`, `via @gif`, or empty if it is unknown.
    pub forwarded: Option<String>,
    pub quote: Option<Quote>,
    pub attachments: Vec<Attachment>,
}

impl Message {
    /// Creates a text-only message whose key consists of its chat and `id`.
    pub fn new(id: String, address: ChatAddress, scope: ChatScope, from: User, at: Timestamp, text: String) -> Self {
        Self {
            key: format!("{}/{id}", address.chat),
            id,
            kind: MessageKind::New,
            address,
            scope,
            from,
            at,
            text,
            mentions_bot: false,
            mentions_others: false,
            is_ephemeral: false,
            in_thread: false,
            forwarded: None,
            quote: None,
            attachments: Vec::new(),
        }
    }

    /// Returns the `text` of a forward with its sender's `comment`. Every forwarded line is prefixed, so that none can be
    /// mistaken for the comment.
    pub fn format_commented_forward(forwarded_text: &str, comment: &str) -> String {
        format!("> {}\n\n[The sender's own comment on it:]\n{comment}", forwarded_text.replace('\n', "\n> "))
    }

    /// Returns the `chat_id` of the room or direct chat that contains the message or its thread.
    pub(in crate::chat) fn get_parent_chat_id(&self) -> String {
        ChatAddress::new(self.scope.room().unwrap_or(&self.address.chat)).to_string()
    }

    /// Returns where the message was posted. This differs from `address` if the reply would start a thread under it.
    pub(in crate::chat) fn get_source_address(&self) -> ChatAddress {
        if self.address.thread.as_ref() == Some(&self.id) {
            self.address.without_thread()
        } else {
            self.address.clone()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    New,
    Edit,
    Reaction,
}

/// The message that another message replies to.
#[derive(Clone, Debug, Default)]
pub struct Quote {
    /// `None` if the quoted message is in another chat.
    pub id: Option<String>,
    /// `text` is omitted from the event unless the author is known and authorized.
    pub author: Option<User>,
    pub text: String,
    pub attachments: Vec<Attachment>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// The `file_id` argument of `download_attachment`. At most 256 bytes.
    pub id: String,
    /// A `photo` is downloaded before delivery, and a `voice` note is transcribed. Other values are only descriptive.
    pub kind: String,
    pub name: Option<String>,
    pub mime: Option<String>,
    pub size: Option<u64>,
    /// Adapter-specific data for the download. The model never sees it.
    pub source: Option<String>,
}

impl Attachment {
    /// Derives `kind` from a media type. A `photo` is an image in a format that the model can read.
    pub fn infer_kind(mime: Option<&str>) -> &'static str {
        match mime.and_then(|mime| mime.split_once('/')) {
            Some(("image", "png" | "jpeg" | "gif" | "webp")) => "photo",
            Some(("audio", _)) => "audio",
            Some(("video", _)) => "video",
            _ => "document",
        }
    }
}

#[derive(Clone, Debug)]
pub struct ButtonClick {
    /// The deduplication key, if the platform provides one.
    pub id: Option<String>,
    pub from: User,
    pub address: ChatAddress,
    pub scope: ChatScope,
    pub data: String,
}
