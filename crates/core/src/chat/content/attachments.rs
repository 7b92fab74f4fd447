//! Downloads attachments, and adds photos and transcripts to an event before delivery.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, timeout, timeout_at};

use crate::chat::access::source::AccessSource;
use crate::chat::adapter::Adapter;
use crate::chat::content::format::{ATTACHMENT_KEY_PREFIX, EventExtra};
use crate::chat::content::transcriber::Transcriber;
use crate::chat::http::retry::retry_idempotent;
use crate::chat::model::address::ChatAddress;
use crate::chat::model::message::Attachment;
use crate::chat::transfer::download::Download;
use crate::event::truncate::EventDraft;
use crate::model::ids::EventId;
use crate::model::meta::MAX_FIELDS;
use crate::model::origin::Origin;
use crate::state::StateDir;
use crate::state::inbox::InboxFile;
use crate::state::limits::Limits;
use crate::store::QueueStore;
use crate::store::records::StoredEvent;

/// Later events wait for an event's photos and transcripts, so both have a timeout.
const PHOTO_TIMEOUT: Duration = Duration::from_secs(30);
const TRANSCRIPT_TIMEOUT: Duration = Duration::from_secs(120);
/// Delivery may add `event_id`, `age` and `meant_for`.
const RESERVED_FIELD_COUNT: usize = 3;

pub struct AttachmentFetcher {
    pub adapter: Arc<dyn Adapter>,
    pub access: Arc<AccessSource>,
    pub state: StateDir,
    pub store: QueueStore,
    pub limits: Limits,
    pub max_download_bytes: u64,
    pub transcriber: Option<Transcriber>,
}

/// Who sent an attachment and where, and the event whose retention period the downloaded file shares.
pub struct AttachmentSource {
    pub event_id: EventId,
    pub origin: Origin,
    pub address: ChatAddress,
}

impl AttachmentSource {
    pub fn from_event(event: &StoredEvent) -> Self {
        let address = ChatAddress::parse(event.chat.as_deref().unwrap_or_default());
        Self { event_id: event.id, origin: event.origin.clone(), address }
    }
}

impl AttachmentFetcher {
    /// Authorizes and downloads `attachment`, and returns its path under `inbox/`.
    pub async fn download_attachment(
        &self,
        source: &AttachmentSource,
        message_id: String,
        attachment: Attachment,
    ) -> Result<PathBuf> {
        let file =
            self.download_file(&self.state, &source.origin, source.address.clone(), message_id, attachment).await?;
        let path = file.path().to_owned();
        self.store.pending().attach_file(source.event_id, file, self.limits).await?;
        Ok(path)
    }

    /// Authorizes `attachment`, and downloads it to the inbox of `state`.
    pub async fn download_file(
        &self,
        state: &StateDir,
        origin: &Origin,
        address: ChatAddress,
        message_id: String,
        attachment: Attachment,
    ) -> Result<InboxFile> {
        let authorized = (self.access.get_rules()?)
            .authorize_attachment(origin, address, message_id, attachment)
            .map_err(anyhow::Error::msg)?;
        let download_file = async || {
            let mut download = Download::new(state, authorized.attachment(), self.max_download_bytes)?;
            self.adapter.download_attachment(&authorized, &mut download).await.map(|()| download.into_file())
        };
        retry_idempotent(download_file).await?.context("the platform returned no file")
    }

    /// Whether [`Self::add_media`] would download anything for `event`.
    pub fn has_media(&self, event: &StoredEvent) -> bool {
        let is_media = |(_, file): &(String, Attachment)| {
            file.kind == "photo" || (file.kind == "voice" && self.transcriber.is_some())
        };
        event.meta.get("attachment_kind").is_some() && EventExtra::from_event(event).attachments.iter().any(is_media)
    }

    /// Downloads the photos and transcribes the voice notes of `event`. Errors are appended to its content.
    pub async fn add_media(&self, event: &mut StoredEvent) {
        let (source, attachments) = (AttachmentSource::from_event(event), EventExtra::from_event(event).attachments);
        let has_only_photos = attachments.iter().all(|(_, file)| file.kind == "photo");
        let (mut notes, mut photo_paths, deadline) = (String::new(), Vec::new(), Instant::now() + PHOTO_TIMEOUT);
        for (message_id, attachment) in attachments {
            let kind = attachment.kind.clone();
            let download = self.download_attachment(&source, message_id, attachment);
            match (&*kind, &self.transcriber) {
                ("photo", _) => match timeout_at(deadline, download).await.context("timed out").flatten() {
                    Ok(path) => photo_paths.push(path),
                    Err(error) => {
                        notes += &format!("\n\n[A photo was not downloaded: {error:#}. Try download_attachment]")
                    }
                },
                ("voice", Some(transcriber)) => {
                    let transcription = async { transcriber.transcribe_file(&download.await?).await };
                    notes += &match timeout(TRANSCRIPT_TIMEOUT, transcription).await.context("timed out").flatten() {
                        Ok(transcript) => format!("\n\n[Transcript of the voice note:]\n{transcript}"),
                        Err(error) => format!("\n\n[The voice note was not transcribed: {error:#}]"),
                    };
                }
                _ => {}
            }
        }

        let mut meta = event.meta.clone();
        if has_only_photos && notes.is_empty() {
            meta.remove_by_prefix(ATTACHMENT_KEY_PREFIX);
        }
        // Photos beyond this capacity are listed only in the content, by `file_id`.
        let capacity = (MAX_FIELDS - RESERVED_FIELD_COUNT).saturating_sub(meta.iter().count());
        for (index, path) in photo_paths.iter().take(capacity).enumerate() {
            let key = if index == 0 { "image_path".into() } else { format!("image_path_{}", index + 1) };
            meta.set(key, path.to_string_lossy());
        }
        let content = format!("{}{notes}", event.content);
        let draft = EventDraft { content, meta, reserved_field_count: RESERVED_FIELD_COUNT };
        if let Err(error) = self.replace_content(event, draft).await {
            tracing::warn!("Event {} is delivered without its media: {error:#}", event.id);
        }
    }

    async fn replace_content(&self, event: &mut StoredEvent, draft: EventDraft) -> Result<()> {
        let truncated = draft.truncate_to_limits(&self.state).await?;
        if let Some(file) = truncated.file {
            self.store.pending().attach_file(event.id, file, self.limits).await?;
        }
        (event.content, event.meta) = (truncated.content, truncated.meta);
        Ok(())
    }
}
