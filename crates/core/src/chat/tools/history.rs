//! The tools that read from a chat: `fetch_messages` and `download_attachment`.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use sluice_types::escape::escape_channel_tags;
use tokio::sync::OnceCell;

use crate::chat::access::authorize::AuthorizedChat;
use crate::chat::access::rules::Id;
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::Adapter;
use crate::chat::content::attachments::{AttachmentFetcher, AttachmentSource};
use crate::chat::content::format::{Attachments, EventExtra, format_content};
use crate::chat::http::retry::retry_idempotent;
use crate::chat::model::address::ChatAddress;
use crate::chat::model::history::HistoryQuery;
use crate::chat::model::message::Message;
use crate::chat::model::profile::BotIdentity;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::tools::schema::{DownloadArguments, FetchArguments};
use crate::event::authorize::Authorizer;
use crate::model::text::format_count;
use crate::model::time::Timestamp;
use crate::store::QueueStore;

const MAX_MESSAGES: usize = 100;
const MAX_TEXT_BYTES: usize = 4_000;

pub struct HistoryTools {
    pub adapter: Arc<dyn Adapter>,
    pub identity: Arc<OnceCell<BotIdentity>>,
    pub access: Arc<AccessSource>,
    pub sender: Arc<MessageSender>,
    pub attachments: Arc<AttachmentFetcher>,
    pub store: QueueStore,
}

/// One line of the result of `fetch_messages`.
#[derive(Serialize)]
struct HistoryEntry {
    #[serde(skip)]
    at: Timestamp,
    ts: String,
    message_id: String,
    user: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<String>,
    text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attachments: Vec<String>,
}

impl HistoryEntry {
    /// `author` is a name and an ID, or `None` for the bot.
    fn new(
        at: Timestamp,
        message_id: String,
        author: Option<(String, String)>,
        text: &str,
        files: Attachments,
    ) -> Self {
        let excerpt = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        let text =
            format!("{}{}", escape_channel_tags(excerpt), if excerpt.len() < text.len() { " [truncated]" } else { "" });
        let (user, user_id) =
            author.map_or(("you".into(), None), |(name, id)| (escape_channel_tags(&name).into_owned(), Some(id)));
        let attachments = files.into_iter().map(|(_, file)| file.kind).collect();
        Self { at, ts: at.to_string(), message_id, user, user_id, text, attachments }
    }
}

impl HistoryTools {
    pub async fn download_attachments(&self, arguments: DownloadArguments) -> Result<String> {
        let (source, files) = match arguments {
            DownloadArguments { file_id: Some(Id(file_id)), .. } if !file_id.is_empty() => {
                let event = self.store.received_messages().find_by_attachment(file_id.clone()).await?;
                let event = event.context("no accepted message has an attachment with that file_id")?;
                let file = EventExtra::from_event(&event).attachments.into_iter().find(|(_, file)| file.id == file_id);
                (AttachmentSource::from_event(&event), Vec::from_iter(file))
            }
            DownloadArguments { chat_id: Some(Id(chat_id)), message_id: Some(Id(message_id)), .. } => {
                self.find_message_attachments(&chat_id, &message_id).await?
            }
            _ => bail!("give a file_id, or a chat_id and a message_id"),
        };
        ensure!(!files.is_empty(), "that message has no attachment");
        let mut paths = Vec::new();
        for (message_id, attachment) in files {
            paths.push(
                self.attachments.download_attachment(&source, message_id, attachment).await?.display().to_string(),
            );
        }
        Ok(paths.join("\n"))
    }

    /// Searches the store, then the platform's history.
    async fn find_message_attachments(
        &self,
        chat_id: &str,
        message_id: &str,
    ) -> Result<(AttachmentSource, Attachments)> {
        let chat = self.sender.authorize_chat(&ChatAddress::parse(chat_id)).await?;
        for event in self.store.received_messages().list_versions(chat.address().to_string(), message_id.into()).await?
        {
            let files = EventExtra::from_event(&event).attachments;
            if !files.is_empty() {
                return Ok((AttachmentSource::from_event(&event), files));
            }
        }
        let page = retry_idempotent(|| self.adapter.fetch_history(&chat, HistoryQuery::One(message_id))).await?;
        let message = page.into_iter().flat_map(|page| page.messages).find(|message| message.id == message_id);
        let Message { from, scope, address, attachments, .. } =
            message.context("no accepted message with that message_id has an attachment")?;
        self.access.get_rules()?.authorize_user(&from, &scope).map_err(anyhow::Error::msg)?;
        let event_id = self.store.history().get_last_event_id().await?;
        let files = attachments.into_iter().map(|file| (message_id.to_owned(), file)).collect();
        Ok((AttachmentSource { event_id, origin: from.to_origin(&scope), address }, files))
    }

    pub async fn fetch_messages(&self, FetchArguments { chat_id, channel, limit }: FetchArguments) -> Result<String> {
        let chat =
            self.sender.authorize_chat(&ChatAddress::parse(&chat_id.or(channel).context("give a chat_id")?.0)).await?;
        let limit = limit.unwrap_or(20).clamp(1, MAX_MESSAGES);
        let entries = match retry_idempotent(|| self.adapter.fetch_history(&chat, HistoryQuery::Latest(limit))).await? {
            Some(page) => self.convert_messages(page.messages).await?,
            None => self.load_stored_entries(&chat, limit).await?,
        };
        let mut lines: Vec<String> = entries.iter().flatten().map(serde_json::to_string).collect::<Result<_, _>>()?;
        let omitted_count = (entries.len() - lines.len()) as u64;
        if omitted_count > 0 {
            lines.push(format!("({} left out: the sender is not allowed)", format_count(omitted_count, "message")));
        }
        Ok(if lines.is_empty() { "(no messages)".into() } else { lines.join("\n") })
    }

    /// An entry is `None` if its sender is not authorized.
    async fn convert_messages(&self, messages: Vec<Message>) -> Result<Vec<Option<HistoryEntry>>> {
        let bot = self.identity.get_or_try_init(|| retry_idempotent(|| self.adapter.get_identity())).await?;
        let access = self.access.get_rules()?;
        let convert = |message: Message| {
            let is_from_bot = message.from.id == bot.id;
            (is_from_bot || access.authorize_user(&message.from, &message.scope).is_ok()).then(|| {
                let (text, files) = format_content(&message, &access, bot);
                let author = (!is_from_bot).then(|| (message.from.get_display_name(), message.from.id.clone()));
                HistoryEntry::new(message.at, message.id, author, &text, files)
            })
        };
        Ok(messages.into_iter().map(convert).collect())
    }

    async fn load_stored_entries(&self, chat: &AuthorizedChat, limit: usize) -> Result<Vec<Option<HistoryEntry>>> {
        let events = self.store.received_messages().list_recent(chat.address().to_string(), limit).await?;
        let replies = self.store.sent_messages().list_recent_replies(chat.address().to_string(), limit).await?;
        let access = self.access.get_rules()?;
        let received = events.into_iter().map(|event| {
            let (is_authorized, files) =
                (access.authorize(&event.origin).is_ok(), EventExtra::from_event(&event).attachments);
            let author = Some((event.meta.get("user").unwrap_or_default().to_owned(), event.origin.sender));
            (
                HistoryEntry::new(event.at, event.message.unwrap_or_default(), author, &event.content, files),
                is_authorized,
            )
        });
        let sent = replies
            .into_iter()
            .map(|reply| (HistoryEntry::new(reply.at, reply.message, None, &reply.text, Vec::new()), true));
        let mut entries: Vec<_> = received.chain(sent).collect();
        // A platform's timestamps may have a resolution of one second. Numeric message IDs break the ties.
        entries.sort_by_key(|(entry, _)| (entry.at.0 / 1000, entry.message_id.parse::<u64>().ok()));
        let newest = entries.split_off(entries.len().saturating_sub(limit));
        Ok(newest.into_iter().map(|(entry, is_authorized)| is_authorized.then_some(entry)).collect())
    }
}
