//! Passes a user's reply to a relayed message to the channel of that message.
//!
//! A reply is first stored in this platform's store, so that the download of its attachments delays no other update.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{RelayServer, is_process_alive, write_to_source};
use crate::chat::model::address::ChatAddress;
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::{Attachment, Message, MessageKind};
use crate::chat::outbound::message::OutgoingMessage;
use crate::model::ids::RelayOriginId;
use crate::model::origin::Origin;
use crate::model::relay::{ChatReply, MAX_REPLY_FILES, RelaySource, ReplyFile};
use crate::model::routing::RouteTarget;
use crate::model::text::format_count;
use crate::state::StateDir;
use crate::state::inbox::InboxFile;
use crate::store::QueueStore;
use crate::store::error::StoreError;
use crate::store::relay::RelayTopic;
use crate::sys::backoff::Backoff;

/// For all attachments of one reply. Later replies wait for them.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct PendingReply {
    source: RelaySource,
    reply: ChatReply,
    /// The message's room, chat and ID on this platform.
    room_id: Option<String>,
    address: ChatAddress,
    message_id: String,
    attachments: Vec<Attachment>,
}

impl RelayServer {
    /// Returns whether `message`, which must be authorized, replies to a relayed message. It then goes to that
    /// conversation, and is not an event of this channel.
    pub async fn forward_reply(&self, message: &Message) -> Result<bool, AdapterError> {
        let Some((_, source)) = self.find_source(message).await? else { return Ok(false) };
        let prefix = if message.forwarded.is_some() { "[forwarded message]\n" } else { "" };
        let reply = ChatReply {
            key: format!("{}/{}", self.channel_name, message.key),
            sender: source.origin.sender.clone(),
            chat_id: source.origin.chat_id.clone(),
            platform: self.channel_name.clone(),
            user: message.from.get_display_name(),
            user_id: message.from.id.clone(),
            text: format!("{prefix}{}", message.text),
            files: Vec::new(),
            target: RouteTarget::project(&source.project, Some(source.session)),
        };
        let (topic, key) = (RelayTopic::PendingReply(self.store.queue_id()), reply.key.clone());
        let pending = PendingReply {
            source,
            reply,
            room_id: message.scope.room().map(Into::into),
            address: message.address.clone(),
            message_id: message.id.clone(),
            attachments: message.attachments.clone(),
        };
        let body = serde_json::to_string(&pending).map_err(|error| AdapterError::Rejected(error.to_string()))?;
        self.store.relay_messages().insert_message(topic, key, body).await?;
        Ok(true)
    }

    /// Finds the conversation of the message that `message` quotes, or else of the one that starts its thread.
    pub(crate) async fn find_source(
        &self,
        message: &Message,
    ) -> Result<Option<(RelayOriginId, RelaySource)>, StoreError> {
        let quoted_id = message.quote.as_ref().and_then(|quote| quote.id.as_ref());
        let candidates = [quoted_id, message.address.thread.as_ref()];
        for id in candidates.into_iter().flatten().filter(|id| message.kind == MessageKind::New && **id != message.id) {
            if let Some(sent) =
                self.store.sent_messages().find_message(message.address.chat.clone(), id.clone()).await?
            {
                let Some(origin) = sent.relay_origin else { return Ok(None) };
                return Ok(self.load_source(origin).await?.map(|source| (origin, source)));
            }
        }
        Ok(None)
    }

    /// Sends the stored replies in order. Each is deleted afterwards, so the next receiver repeats it after a crash.
    pub async fn send_pending_replies(&self) -> Infallible {
        let (mut changes, mut backoff) = (self.store.subscribe_to_changes(), Backoff::for_local_errors());
        let (messages, mut last_id) = (self.store.relay_messages(), 0);
        loop {
            let send_next = async {
                let topic = RelayTopic::PendingReply(self.store.queue_id());
                let Some(message) = messages.find_next(topic, last_id).await? else { return Ok(None) };
                match serde_json::from_str(&message.body) {
                    Ok(pending) => {
                        self.send_reply(pending).await?;
                        messages.delete_message(message.key).await?;
                    }
                    Err(error) => {
                        tracing::warn!("Failed to parse a stored reply; upgrade all Sluice binaries: {error}")
                    }
                }
                anyhow::Ok(Some(message.id))
            };
            match send_next.await {
                Ok(Some(id)) => last_id = id,
                Ok(None) => changes.changed().await,
                Err(_) => backoff.sleep().await,
            }
        }
    }

    /// Fails only if this platform's store does. The chat is notified of any other failure.
    async fn send_reply(&self, mut pending: PendingReply) -> Result<()> {
        let (files, mut notices) = self.download_files(&mut pending).await;
        let PendingReply { source, reply, address, .. } = pending;
        let write_reply = async {
            let (topic, body) = (RelayTopic::Reply(source.queue), serde_json::to_string(&reply)?);
            let source_store = write_to_source(&source, topic, reply.key.clone(), body).await?;
            files.into_iter().for_each(InboxFile::keep);
            anyhow::Ok(QueueStore::new(source_store, source.queue).queue().list_sessions().await.unwrap_or_default())
        };
        match write_reply.await {
            Err(error) => {
                tracing::warn!("Failed to forward a reply to {}: {error:#}", source.state_directory.display());
                notices = vec![
                    "Your message was not passed on, because the store of the channel that it answers can't be written."
                        .into(),
                ];
            }
            Ok(sessions)
                if sessions.iter().any(|it| it.project == source.project && is_process_alive(&source, it.id)) => {}
            Ok(_) => notices
                .push("The project that handled this has no session now. Your message waits for the next one.".into()),
        }
        if !notices.is_empty() {
            let notice =
                OutgoingMessage::from_receiver(notices.join("\n")).with_dedup_key(format!("relay/{}", reply.key));
            self.sender.enqueue_message(address, notice).await?;
        }
        Ok(())
    }

    /// Downloads the attachments to the source's inbox, and adds them to the reply. Also returns a notice for each
    /// failure, which the reply's text gets too.
    async fn download_files(&self, pending: &mut PendingReply) -> (Vec<InboxFile>, Vec<String>) {
        let PendingReply { source, reply, room_id, address, message_id, attachments } = pending;
        let (state, deadline) = (StateDir::from_path(&source.state_directory), Instant::now() + DOWNLOAD_TIMEOUT);
        let origin = Origin { sender: reply.user_id.clone(), room: room_id.clone() };
        let (mut files, mut notices) = (Vec::new(), Vec::new());
        for attachment in attachments.iter().take(MAX_REPLY_FILES) {
            let download = self.attachments.download_file(
                &state,
                &origin,
                address.clone(),
                message_id.clone(),
                attachment.clone(),
            );
            match timeout_at(deadline, download).await.context("timed out").flatten() {
                Ok(file) => {
                    reply.files.push(ReplyFile { name: file.name(), is_photo: attachment.kind == "photo" });
                    files.push(file);
                }
                Err(error) => notices.push(format!("An attachment was left out: {error:#}.")),
            }
        }
        if let excess_count @ 1.. = attachments.len().saturating_sub(MAX_REPLY_FILES) {
            let count = format_count(excess_count as u64, "attachment");
            notices.push(format!("{count} left out: a reply takes at most {MAX_REPLY_FILES}."));
        }
        notices.iter().for_each(|notice| reply.text += &format!("\n[{notice}]"));
        (files, notices)
    }
}
