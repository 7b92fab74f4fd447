//! The record that lets a conversation survive its agent, the host and the machine: one JSON file for each.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use uuid::Uuid;

use crate::agent::interface::Setting;
use crate::os;

const MAX_EARLIER_SESSIONS: usize = 8;
/// A webhook can start a conversation with every event, so unused records are deleted.
const MAX_RECORD_AGE: Duration = Duration::from_hours(90 * 24);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// A name in the user's `projects`. `None` is the host's working directory.
    pub project: Option<String>,
    pub model: Option<String>,
    pub mode: Option<String>,
    pub session: Option<SessionRecord>,
    /// Newest first.
    pub earlier_sessions: Vec<SessionRecord>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SessionRecord {
    pub id: String,
    pub project: Option<String>,
    /// The start of its first message.
    pub title: String,
}

impl Record {
    /// Moves the current session to the earlier ones, so that the next turn starts a new one.
    pub fn archive_session(&mut self) {
        self.earlier_sessions.splice(..0, self.session.take());
        self.earlier_sessions.truncate(MAX_EARLIER_SESSIONS);
    }

    pub fn get_setting_mut(&mut self, setting: Setting) -> &mut Option<String> {
        match setting {
            Setting::Model => &mut self.model,
            Setting::Mode => &mut self.mode,
        }
    }
}

/// Returns the default record if `path` does not exist. Errors omit the path, because they are sent to the chat.
pub async fn load_record(path: PathBuf) -> Result<Record> {
    let read_record = move || match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(Record::default()),
        file => {
            let file = file?;
            let _ = file.set_modified(std::time::SystemTime::now());
            Ok(serde_json::from_reader(io::BufReader::new(file))?)
        }
    };
    tokio::task::spawn_blocking(read_record).await?.context("failed to read this chat's record (/new replaces it)")
}

pub async fn save_record(path: PathBuf, record: &Record) -> Result<()> {
    let bytes = serde_json::to_vec(record)?;
    let write_record = move || -> io::Result<()> {
        let directory = path.parent().unwrap_or(&path);
        os::create_private_directory(directory)?;
        let mut file = NamedTempFile::new_in(directory)?;
        file.write_all(&bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        os::sync_directory(directory)
    };
    let result = tokio::task::spawn_blocking(write_record).await?;
    result
        .map_err(|error| error.kind())
        .map_err(io::Error::from)
        .context("failed to save this chat's record in ~/.sluice/host")
}

pub fn delete_unused_records(directory: &Path) {
    let get_age = |entry: &fs::DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if get_age(&entry).is_some_and(|age| age > MAX_RECORD_AGE) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// The hash includes the working directory, because an agent may search every project for a conversation.
pub fn derive_chat_uuid(working_directory: &Path, server: &str, chat_id: &str) -> Uuid {
    let mut hasher = Sha256::new();
    for part in [working_directory.as_os_str().as_encoded_bytes(), server.as_bytes(), chat_id.as_bytes()] {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    let hash = hasher.finalize();
    // Formatted as version 4, which every validator accepts.
    uuid::Builder::from_random_bytes(std::array::from_fn(|index| hash[index])).into_uuid()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected value was computed independently. If it changes, every chat loses its conversation.
    #[test]
    fn derive_chat_uuid_is_stable_and_depends_on_every_input() {
        let uuid = derive_chat_uuid("/p".as_ref(), "ci", "17");
        assert_eq!(uuid.to_string(), "1ed111c0-6469-4cf9-80d5-7bb6aff58089");
        for (project, server, chat_id) in
            [("/q", "ci", "17"), ("/p", "cd", "17"), ("/p", "ci", "18"), ("/p", "ci1", "7")]
        {
            assert_ne!(derive_chat_uuid(project.as_ref(), server, chat_id), uuid);
        }
    }

    #[test]
    fn delete_unused_records_keeps_recent_ones() {
        let directory = tempfile::tempdir().unwrap();
        let [old, recent] = ["old", "recent"].map(|name| directory.path().join(name));
        File::create(&recent).unwrap();
        File::create(&old).unwrap().set_modified(std::time::SystemTime::now() - MAX_RECORD_AGE * 2).unwrap();
        delete_unused_records(directory.path());
        assert_eq!((old.exists(), recent.exists()), (false, true));
    }
}
