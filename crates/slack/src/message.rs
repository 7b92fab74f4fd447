//! Translates a Slack message, from an event or from the history, into core's.

use serde::Deserialize;
use serde_json::{Value, json};
use sluice_core::chat::{AdapterError, Attachment, ChatAddress, ChatScope, Message, MessageKind, User, UserKind};

use crate::api::Api;
use crate::content::{join_lines, render_attachment, render_body};
use crate::id::{Names, Ts, is_direct_chat_id, is_user_id};
use crate::markup::{find_mentions, find_unnamed_ids, to_plain_text};

/// Every other subtype is a system message, such as a join or a topic change.
const USER_SUBTYPES: [&str; 5] = ["file_share", "thread_broadcast", "me_message", "bot_message", "message_share"];
const SYSTEM_USER_IDS: [&str; 2] = ["USLACKBOT", "USLACK"];
/// Each marks an attachment as a forwarded message or a link preview.
const FOREIGN_CONTENT_FIELDS: [&str; 6] =
    ["is_share", "is_app_unfurl", "is_msg_unfurl", "app_unfurl_url", "from_url", "original_url"];

#[derive(Deserialize)]
pub struct SlackMessage {
    pub ts: Ts,
    /// Set on the root of a thread.
    pub latest_reply: Option<Ts>,
    #[serde(default)]
    edited: Value,
    /// Only the history has this field.
    #[serde(default)]
    reactions: Value,
    subtype: Option<String>,
    user: Option<String>,
    bot_id: Option<String>,
    thread_ts: Option<Ts>,
    parent_user_id: Option<String>,
    #[serde(default)]
    text: String,
    #[serde(default)]
    files: Vec<File>,
    #[serde(default)]
    blocks: Value,
    /// Forwarded messages, link previews, pasted tables, and the parts of a bot's message.
    #[serde(default)]
    attachments: Vec<Value>,
}

#[derive(Deserialize)]
struct File {
    id: String,
    name: Option<String>,
    mimetype: Option<String>,
    size: Option<u64>,
    subtype: Option<String>,
    mode: Option<String>,
    url_private: Option<String>,
    url_private_download: Option<String>,
}

impl File {
    /// The sender chooses an external file's URL, which could be a Web API method that the bot token would then call.
    fn is_external(&self) -> bool {
        self.mode.as_deref() == Some("external")
    }

    /// The URL of an external file is empty, so that the download is rejected like any other outside Slack.
    fn get_download_url(&self) -> Option<String> {
        if self.is_external() {
            return Some(String::new());
        }
        self.url_private_download.clone().or_else(|| self.url_private.clone())
    }

    fn to_attachment(&self) -> Option<Attachment> {
        let kind = match (self.mode.as_deref(), self.subtype.as_deref()) {
            (Some("tombstone"), _) => return None,
            _ if self.is_external() => "document",
            (_, Some("slack_audio")) => "voice",
            _ => Attachment::infer_kind(self.mimetype.as_deref()),
        };
        let (id, name, mime) = (self.id.clone(), self.name.clone(), self.mimetype.clone());
        Some(Attachment { id, kind: kind.into(), name, mime, size: self.size, source: self.get_download_url() })
    }
}

/// An event from a Slack Connect channel has only the file's ID.
pub async fn fetch_file_url(api: &Api, file_id: &str) -> Result<String, AdapterError> {
    #[derive(Deserialize)]
    struct FileResponse {
        file: File,
    }
    let FileResponse { file } = api.call("files.info", &json!({ "file": file_id })).await?;
    file.get_download_url().ok_or_else(|| AdapterError::Rejected("Slack no longer has the file".into()))
}

pub fn make_user(id: &str, kind: UserKind, names: &Names) -> User {
    let kind = if SYSTEM_USER_IDS.contains(&id) || !is_user_id(id) { UserKind::SharedIdentity } else { kind };
    User { id: id.to_owned(), name: names.get(id).cloned().unwrap_or_default(), kind }
}

/// The bot receives events only from its own direct chats, so `sender_id` is the user of such a chat.
pub fn get_chat_scope(channel_id: &str, sender_id: &str) -> ChatScope {
    if is_direct_chat_id(channel_id) { ChatScope::Direct(sender_id.into()) } else { ChatScope::Room(channel_id.into()) }
}

pub fn mark_as_edit(message: Message, edited_at: Ts) -> Message {
    let key = format!("{}/edit/{edited_at}", message.key);
    Message { key, kind: MessageKind::Edit, at: edited_at.to_timestamp(), ..message }
}

impl SlackMessage {
    pub fn sender_id(&self) -> &str {
        self.user.as_deref().or(self.bot_id.as_deref()).unwrap_or("unknown")
    }

    pub fn is_system_message(&self) -> bool {
        self.subtype.as_deref().is_some_and(|subtype| !USER_SUBTYPES.contains(&subtype))
    }

    /// Returns `None` unless the message is a thread reply. The `thread_ts` of a root is its own `ts`.
    pub fn get_thread_root(&self) -> Option<Ts> {
        self.thread_ts.filter(|&root| root != self.ts)
    }

    pub fn get_edit_time(&self) -> Option<Ts> {
        Ts::deserialize(&self.edited["ts"]).ok()
    }

    /// Yields the emoji name and the user ID of each reaction.
    pub fn iter_reactions(&self) -> impl Iterator<Item = (&str, &str)> {
        self.reactions.as_array().into_iter().flatten().flat_map(|reaction| {
            let users = reaction["users"].as_array().into_iter().flatten();
            users.filter_map(|user| reaction["name"].as_str().zip(user.as_str()))
        })
    }

    pub fn has_nonce(&self, nonce: &str) -> bool {
        self.blocks[0]["block_id"] == nonce
    }

    pub fn find_file_id(&self, name: &str, size: u64) -> Option<String> {
        let file = self.files.iter().find(|file| file.name.as_deref() == Some(name) && file.size == Some(size));
        file.map(|file| file.id.clone())
    }

    /// Lists the users and channels whose names [`Self::translate`] uses.
    pub fn list_named_ids(&self) -> Vec<String> {
        let markup = self.render_own_markup() + &self.render_forwarded_markup();
        std::iter::once(self.sender_id()).chain(find_unnamed_ids(&markup)).map(str::to_owned).collect()
    }

    fn iter_forwards(&self) -> impl Iterator<Item = &Value> {
        self.attachments.iter().filter(|attachment| attachment["is_share"] == true)
    }

    /// Omits link previews, whose text is by the author of the linked page or message. A human can attach only blocks.
    pub fn render_own_markup(&self) -> String {
        let is_own = |attachment: &&Value| {
            let is_foreign =
                FOREIGN_CONTENT_FIELDS.iter().any(|key| !matches!(attachment[key], Value::Null | Value::Bool(false)));
            !is_foreign && (self.bot_id.is_some() || attachment["blocks"].is_array())
        };
        let body = render_body(&self.text, &self.blocks, self.bot_id.is_some());
        join_lines(std::iter::once(body).chain(self.attachments.iter().filter(is_own).map(render_attachment)))
    }

    fn render_forwarded_markup(&self) -> String {
        join_lines(self.iter_forwards().map(render_attachment))
    }

    /// The error is the reason why the message is ignored.
    pub fn translate(&self, channel_id: &str, bot_id: &str, names: &Names) -> Result<Message, &'static str> {
        if self.is_system_message() {
            return Err("a system message, such as a join or a deletion");
        }
        // A message that an app posts in a user's name counts as a bot's.
        let from =
            make_user(self.sender_id(), if self.bot_id.is_some() { UserKind::Bot } else { UserKind::Human }, names);
        let scope = get_chat_scope(channel_id, &from.id);
        // A reply to a top-level message in a room starts a thread.
        let thread = self.get_thread_root().or(scope.room().map(|_| self.ts));
        let address = ChatAddress { chat: channel_id.to_owned(), thread: thread.map(|root| root.to_string()) };
        let forwarded_files: Vec<File> = self
            .iter_forwards()
            .filter_map(|forward| Vec::<File>::deserialize(&forward["files"]).ok())
            .flatten()
            .collect();
        let files = self.files.iter().chain(&forwarded_files);
        let forward_author = self.iter_forwards().next().map(|forward| forward["author_name"].as_str());
        let own_markup = self.render_own_markup();
        let [own_text, forwarded_text] = [&own_markup, &self.render_forwarded_markup()]
            .map(|markup| to_plain_text(markup.trim_matches('\n'), names));
        let text = if forwarded_text.is_empty() || own_text.is_empty() {
            forwarded_text + &own_text
        } else {
            Message::format_commented_forward(&forwarded_text, &own_text)
        };
        let message = Message {
            mentions_bot: find_mentions(&own_markup).chain(self.parent_user_id.as_deref()).any(|id| id == bot_id),
            mentions_others: find_mentions(&own_markup).any(|id| id != bot_id) || own_markup.contains("<!subteam^"),
            in_thread: self.get_thread_root().is_some(),
            forwarded: forward_author.map(|name| name.map(|name| format!("from {name}")).unwrap_or_default()),
            attachments: files.filter_map(File::to_attachment).collect(),
            ..Message::new(self.ts.to_string(), address, scope, from, self.ts.to_timestamp(), text)
        };
        let is_empty = message.text.trim().is_empty() && message.attachments.is_empty();
        if is_empty { Err("a message with no text and no file") } else { Ok(message) }
    }
}
