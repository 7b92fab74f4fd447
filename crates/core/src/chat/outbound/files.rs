//! The copies of queued files under `outbox/`, in one directory for each message. The original may change or be
//! deleted before the message is sent.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::chat::transfer::upload::Upload;
use crate::state::StateDir;
use crate::sys::os;

/// A newer directory may belong to a message that is about to be stored.
const MIN_ORPHAN_AGE: Duration = Duration::from_hours(1);

#[derive(Clone)]
pub(super) struct OutboxFiles(PathBuf);

impl OutboxFiles {
    pub fn new(state: &StateDir) -> Self {
        Self(state.path().join("outbox"))
    }

    /// Copies `uploads` and syncs the copies.
    pub async fn save_files(&self, nonce: &str, uploads: Vec<Upload>) -> io::Result<()> {
        let directory = self.0.join(nonce);
        let save = move || {
            os::create_private_dir(&directory)?;
            for (index, upload) in uploads.iter().enumerate() {
                let mut copy = os::private_file_options().create(true).open(directory.join(index.to_string()))?;
                upload.copy_to(&mut copy)?;
                copy.sync_all()?;
            }
            directory.ancestors().take(3).try_for_each(os::sync_dir)
        };
        tokio::task::spawn_blocking(save).await?
    }

    pub fn open_file(&self, nonce: &str, index: usize, name: &str) -> io::Result<Upload> {
        Upload::from_file(name, File::open(self.0.join(nonce).join(index.to_string()))?)
    }

    pub fn delete_files(&self, nonce: &str) {
        let _ = fs::remove_dir_all(self.0.join(nonce));
    }

    /// Deletes the files that remained after a crash.
    pub fn delete_orphaned_files(&self, queued_nonces: &[String]) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|at| at.elapsed().ok());
            if age > Some(MIN_ORPHAN_AGE) && !queued_nonces.iter().any(|nonce| entry.file_name() == **nonce) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}
