//! Decides which files a reply may attach, and opens them.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use sluice_types::text::sanitize_line;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::chat::model::error::AdapterError;
use crate::chat::transfer::credential_files::{contains_private_key, is_credential_path};
use crate::state::{self, StateDir};

/// A file that passed the upload policy. It is already open, so it cannot be replaced after the check.
#[derive(Debug)]
pub struct Upload {
    pub name: String,
    pub size: u64,
    file: File,
}

impl Upload {
    pub(in crate::chat) fn from_text(name: &str, text: &str) -> io::Result<Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(text.as_bytes())?;
        Ok(Self { name: name.into(), size: text.len() as u64, file })
    }

    /// `file` must be a copy of a file that passed the upload policy.
    pub(in crate::chat) fn from_file(name: &str, file: File) -> io::Result<Self> {
        Ok(Self { name: name.into(), size: file.metadata()?.len(), file })
    }

    /// Copies the first `size` bytes.
    pub(in crate::chat) fn copy_to(&self, destination: &mut File) -> io::Result<()> {
        let mut source = &self.file;
        source.rewind()?;
        io::copy(&mut source.take(self.size), destination).map(drop)
    }

    /// Returns a reader of the first `size` bytes. Each call restarts at the beginning of the file.
    pub fn open_reader(&self) -> Result<impl AsyncRead + Send + Unpin + use<>, AdapterError> {
        let file = self.file.try_clone().and_then(|mut file| file.rewind().map(|()| file));
        let file = file.map_err(|error| AdapterError::Rejected(format!("failed to read {}: {error}", self.name)))?;
        Ok(tokio::fs::File::from_std(file).take(self.size))
    }
}

#[derive(Clone)]
pub struct UploadPolicy {
    pub project_directory: PathBuf,
    pub state: StateDir,
    pub session_start: SystemTime,
    pub max_size: u64,
}

impl UploadPolicy {
    /// `file_roots` are the additional directories that `access.json` allows.
    pub fn open(&self, path: &str, file_roots: &[String]) -> Result<Upload> {
        self.check_and_open(&self.project_directory.join(state::expand_home(path.into())), file_roots)
            .with_context(|| format!("failed to attach {path}, so nothing was sent"))
    }

    fn check_and_open(&self, requested_path: &Path, file_roots: &[String]) -> Result<Upload> {
        let path = requested_path.canonicalize()?;
        ensure!(
            !is_credential_path(requested_path) && !is_credential_path(&path),
            "files with this path hold credentials"
        );
        let metadata = path.metadata()?;
        let is_under = |root: PathBuf| root.canonicalize().is_ok_and(|root| path.starts_with(root));
        if !is_under(self.state.inbox()) {
            let claude_paths = state::get_claude_config_dir()
                .into_iter()
                .flat_map(|config| [config.join("channels"), config.join(".credentials.json")]);
            let state_paths = [self.state.path().to_owned(), self.state.env_file(), self.state.access_file()];
            let is_state = path.ancestors().any(StateDir::is_state_directory)
                || state_paths.into_iter().chain(claude_paths).any(is_under);
            ensure!(!is_state, "the file is part of a channel's state or Claude Code's");
            let mut roots =
                file_roots.iter().map(|root| state::expand_home(root.into())).filter(|root| root.is_absolute());
            if !roots.any(is_under) {
                self.check_default_roots(&path, &metadata)?;
            }
        }
        // Checked before opening, which would block on a pipe.
        ensure!(metadata.is_file(), "the path is not a regular file");
        ensure!(metadata.len() > 0, "the file is empty");
        ensure!(
            metadata.len() <= self.max_size,
            "the file is over the platform's limit of {}",
            ByteSize(self.max_size).display().iec()
        );
        let name = sanitize_line(&requested_path.file_name().unwrap_or_default().to_string_lossy(), 200);
        let file = File::open(&path)?;
        ensure!(!contains_private_key(&file)?, "the file contains a private key");
        Ok(Upload { name, size: metadata.len(), file })
    }

    /// Accepts a canonical `path` in the project, or one that was created in the temporary directory in this session.
    fn check_default_roots(&self, path: &Path, metadata: &Metadata) -> Result<()> {
        let project = self.project_directory.as_path();
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let temporary = std::env::temp_dir().canonicalize().ok();
        let is_project = project.parent().is_some() && !home.as_ref().is_some_and(|home| home.starts_with(project));
        // These directories can be nested in any order. The innermost decides, and of equal ones the last.
        let roots = [
            (Root::Project, is_project.then_some(project)),
            (Root::Temporary, temporary.as_deref()),
            (Root::Home, home.as_deref()),
        ];
        let innermost = roots
            .into_iter()
            .filter_map(|(root, directory)| Some((root, directory.filter(|directory| path.starts_with(directory))?)))
            .max_by_key(|(_, directory)| directory.components().count());
        match innermost {
            Some((Root::Project, _)) => {}
            Some((Root::Temporary, _)) => {
                // Not every file system records a creation time.
                let created = metadata.created().or_else(|_| metadata.modified())?;
                ensure!(
                    created >= self.session_start,
                    "the file was created in the temporary directory before this session started"
                );
            }
            Some((Root::Home, _)) | None => bail!(
                "files are sent only from the project, the temporary directory, inbox/ and the directories in \
                 `fileRoots`; the home directory and its ancestors are not projects"
            ),
        }
        Ok(())
    }
}

enum Root {
    Project,
    Temporary,
    Home,
}
