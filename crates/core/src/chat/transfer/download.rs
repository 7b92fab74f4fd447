//! Saves an attachment in the inbox.

use std::io::{self, Write};

use bytesize::ByteSize;
use futures_util::{Stream, TryStreamExt};

use crate::chat::model::error::AdapterError;
use crate::chat::model::message::Attachment;
use crate::state::StateDir;
use crate::state::inbox::InboxFile;

/// The destination of one download attempt.
pub struct Download {
    state: StateDir,
    file_name: String,
    max_size: u64,
    file: Option<InboxFile>,
}

impl Download {
    /// Fails if the declared size of `attachment` exceeds `max_size`.
    pub(in crate::chat) fn new(state: &StateDir, attachment: &Attachment, max_size: u64) -> Result<Self, AdapterError> {
        let download = Self { state: state.clone(), file_name: choose_file_name(attachment), max_size, file: None };
        download.check_size(attachment.size.unwrap_or(0)).map(|()| download)
    }

    /// Writes `chunks` to disk. Fails as soon as `declared_size` or the received size exceeds the limit.
    pub async fn save(
        &mut self,
        declared_size: Option<u64>,
        chunks: impl Stream<Item = Result<impl AsRef<[u8]>, AdapterError>>,
    ) -> Result<(), AdapterError> {
        let make_write_error =
            |error| AdapterError::Rejected(format!("failed to write to {}: {error}", self.state.inbox().display()));
        let mut file = InboxFile::create(&self.state, &self.file_name).map_err(make_write_error)?;
        self.check_size(declared_size.unwrap_or(0))?;
        let mut chunks = std::pin::pin!(chunks);
        while let Some(chunk) = chunks.try_next().await? {
            self.check_size(file.size() + chunk.as_ref().len() as u64)?;
            file.write_all(chunk.as_ref()).map_err(make_write_error)?;
        }
        let result = tokio::task::spawn_blocking(move || file.finish().map(|()| file)).await;
        self.file = Some(result.map_err(io::Error::from).flatten().map_err(make_write_error)?);
        Ok(())
    }

    pub(in crate::chat) fn into_file(self) -> Option<InboxFile> {
        self.file
    }

    fn check_size(&self, size: u64) -> Result<(), AdapterError> {
        (size <= self.max_size).then_some(()).ok_or_else(|| {
            AdapterError::Rejected(format!("the file is over the limit of {}", ByteSize(self.max_size).display().iec()))
        })
    }
}

/// The model's `Read` tool detects an image by its extension, so an unnamed attachment gets one from its media type.
fn choose_file_name(attachment: &Attachment) -> String {
    let subtype = attachment.mime.as_deref().and_then(|mime| mime.split([';', '/']).nth(1));
    let extension = subtype.map_or("bin", |subtype| if subtype == "jpeg" { "jpg" } else { subtype });
    attachment.name.clone().unwrap_or_else(|| format!("{}.{extension}", attachment.kind))
}
