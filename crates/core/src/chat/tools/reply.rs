//! The tools that write to a chat: `reply`, `edit_message` and `react`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::chat::access::rules::{Access, Id};
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::Action;
use crate::chat::markdown::{RichText, Style};
use crate::chat::model::address::ChatAddress;
use crate::chat::outbound::message::{MessageSource, OutgoingMessage, Recipient};
use crate::chat::outbound::sender::{MessageSender, parse_markdown};
use crate::chat::outbound::typing::TypingIndicators;
use crate::chat::tools::schema::{EditArguments, ReactArguments, ReplyArguments, TextFormat};
use crate::chat::transfer::upload::UploadPolicy;
use crate::chat::turns::tracker::TurnTracker;
use crate::store::QueueStore;
use crate::store::outbox::{OutboxStatus, SendReport};

pub const MAX_FILES: usize = 10;

pub struct ReplyTools {
    pub access: Arc<AccessSource>,
    pub sender: Arc<MessageSender>,
    pub typing: Arc<TypingIndicators>,
    pub tracker: Arc<TurnTracker>,
    pub store: QueueStore,
    pub upload_policy: UploadPolicy,
    pub supports_markdown_v2: bool,
}

impl ReplyTools {
    /// Awaits nothing before it enqueues the reply, so that concurrent calls keep their order.
    /// `project_directory` replaces this process's project in the upload policy.
    pub async fn send_reply(&self, arguments: ReplyArguments, project_directory: Option<PathBuf>) -> Result<String> {
        let ReplyArguments { chat_id: Id(chat_id), text, format, reply_to, files } = arguments;
        let (access, paths) = (self.access.get_rules()?, files.unwrap_or_default());
        ensure!(!text.trim().is_empty() || !paths.is_empty(), "a reply needs a text or a file");
        ensure!(paths.len() <= MAX_FILES, "a reply takes at most {MAX_FILES} files");
        let file_roots = access.file_roots.as_deref().unwrap_or_default();
        let mut message = OutgoingMessage::new(MessageSource::Model, RichText::default());
        message.reply_to = reply_to.map(|id| id.0).filter(|id| !id.is_empty());
        let mut upload_policy = self.upload_policy.clone();
        if let Some(directory) = project_directory.filter(|_| !paths.is_empty()) {
            upload_policy.project_directory =
                directory.canonicalize().context("failed to resolve the project's directory")?;
        }
        message.files = paths.iter().map(|path| upload_policy.open(path, file_roots)).collect::<Result<_>>()?;
        if !text.trim().is_empty() {
            message.text = self.parse_text(&text, format);
        }
        let file_name = if matches!(format, Some(TextFormat::Text)) { "reply.txt" } else { "reply.md" };
        let is_too_long = self.sender.attach_text_if_too_long(&mut message, file_name, &text)?;
        let id = self.sender.enqueue_message(parse_recipient(&chat_id, &access), message).await?;
        let address = ChatAddress::parse(&chat_id);
        self.typing.stop_indicator(&address);
        let report = self.sender.wait_for_result_with_timeout(id).await?;
        if report.status == OutboxStatus::Queued || !report.message_ids.is_empty() {
            self.tracker.record_reply(&address);
        }
        Ok(format_report(&report, "sent")?
            + if is_too_long { "; the text was too long for messages, so it went as a file" } else { "" })
    }

    pub async fn edit_message(&self, arguments: EditArguments) -> Result<String> {
        let EditArguments { chat_id, message_id: Id(message_id), text, format } = arguments;
        ensure!(!text.trim().is_empty(), "an edit needs a text");
        let chat = self.sender.authorize_chat(&ChatAddress::parse(&chat_id.0)).await?;
        let original = self.store.sent_messages().find_message(chat.address().chat.clone(), message_id.clone()).await?;
        ensure!(
            original.is_some_and(|message| message.is_reply),
            "only a message that `reply` sent can be edited, not a prompt or a notice"
        );
        let edit = OutgoingMessage::new(MessageSource::Model, self.parse_text(&text, format));
        let id = self.sender.enqueue_message(chat.address().clone(), edit.with_edit_target(message_id)).await?;
        format_report(&self.sender.wait_for_result_with_timeout(id).await?, "edited")
    }

    pub async fn add_reaction(&self, ReactArguments { chat_id, message_id, emoji }: ReactArguments) -> Result<String> {
        let chat = self.sender.authorize_chat(&ChatAddress::parse(&chat_id.0)).await?;
        self.sender
            .execute_idempotent(&chat, &Action::React { message_id: &message_id.0, emoji: emoji.trim() })
            .await?;
        Ok("reacted".into())
    }

    fn parse_text(&self, text: &str, format: Option<TextFormat>) -> RichText {
        match format.unwrap_or_default() {
            TextFormat::Text => RichText::literal(text),
            TextFormat::MarkdownV2 if self.supports_markdown_v2 => RichText::styled(text, Style::Native),
            TextFormat::MarkdownV2 => RichText::from_escaped_markdown(text),
            TextFormat::Markdown => parse_markdown(text),
        }
    }
}

/// A paired user's ID means their direct chat, whose own ID is different on some platforms.
pub fn parse_recipient(chat_id: &str, access: &Access) -> Recipient {
    let id = chat_id.trim();
    if access.is_paired(id) && access.find_room(id).is_none() {
        Recipient::User(id.to_owned())
    } else {
        Recipient::Chat(ChatAddress::parse(id))
    }
}

/// A success uses the wording of the official plugins. An error says which parts were sent.
pub(in crate::chat) fn format_report(report: &SendReport, verb: &str) -> Result<String> {
    let sent_parts = match &report.message_ids[..] {
        [] => None,
        [id] => Some(format!("{verb} (id: {id})")),
        ids => Some(format!("{verb} {} parts (ids: {})", ids.len(), ids.join(", "))),
    };
    match (report.status, report.reason.as_deref(), sent_parts) {
        (OutboxStatus::Sent, _, sent_parts) => Ok(sent_parts.unwrap_or_default()),
        (OutboxStatus::Queued, reason, _) => Ok(format!(
            "queued: {}. It is stored and will be sent in order, so do not send it again",
            reason.unwrap_or("the platform has not accepted it yet")
        )),
        (_, reason, None) => bail!("{}", reason.unwrap_or_default()),
        (_, reason, Some(sent_parts)) => bail!("{}. Before it: {sent_parts}", reason.unwrap_or_default()),
    }
}
