//! New files under `inbox/`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use sluice_types::text::is_invisible;

use crate::state::StateDir;
use crate::sys::{os, random};

/// File systems allow 255 bytes, and the name has a prefix.
const MAX_NAME_BYTES: usize = 200;
/// A deferred file that grows past this size is written to disk.
const MAX_DEFERRED_BYTES: usize = 128 << 10;

/// Deleted when dropped, unless the store has attached it to an event.
#[derive(Debug)]
pub struct InboxFile {
    path: PathBuf,
    state: FileState,
    size: u64,
}

#[derive(Debug)]
enum FileState {
    /// The content of a file that does not exist yet.
    Deferred(Vec<u8>),
    Open(BufWriter<File>),
    Closed,
    Kept,
}

impl InboxFile {
    /// Identifies the files that Sluice may delete. The official plugins download to the same directory.
    pub(crate) const PREFIX: &str = "sluice-";

    /// `name_hint` is untrusted. It is sanitized and appended to the file name.
    pub fn create(state: &StateDir, name_hint: &str) -> io::Result<Self> {
        let mut file = Self::create_deferred(state, name_hint);
        file.state = FileState::Open(BufWriter::new(create_file(&file.path)?));
        Ok(file)
    }

    /// Like [`Self::create`], for a file that is not read before its event is delivered. Small content is committed
    /// with the event, which saves two syncs, and the file is created on delivery.
    pub fn create_deferred(state: &StateDir, name_hint: &str) -> Self {
        let name = format!("{}{}-{}", Self::PREFIX, random::generate_hex::<6>(), sanitize_name(name_hint));
        Self { path: state.inbox().join(name), state: FileState::Deferred(Vec::new()), size: 0 }
    }

    /// Syncs and closes the file, if it exists. The transaction that attaches it syncs the directory entry.
    pub fn finish(&mut self) -> io::Result<()> {
        if let FileState::Open(writer) = &mut self.state {
            writer.flush()?;
            writer.get_ref().sync_all()?;
            self.state = FileState::Closed;
        }
        Ok(())
    }

    pub(crate) fn get_deferred_content(&self) -> Option<&[u8]> {
        if let FileState::Deferred(content) = &self.state { Some(content) } else { None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn keep(mut self) {
        self.state = FileState::Kept;
    }
}

fn create_file(path: &Path) -> io::Result<File> {
    let create = || os::private_file_options().create_new(true).open(path);
    create().or_else(|error| match path.parent() {
        // The user may have deleted the directory.
        Some(directory) if error.kind() == io::ErrorKind::NotFound => {
            os::create_private_dir(directory).and_then(|()| create())
        }
        _ => Err(error),
    })
}

/// Creates a deferred file from the store's copy. It is not synced, so one that a power loss damaged is replaced.
pub(crate) fn write_deferred_file(path: &Path, content: &[u8]) -> io::Result<()> {
    match create_file(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            if fs::read(path)? == content {
                Ok(())
            } else {
                fs::write(path, content)
            }
        }
        file => file?.write_all(content),
    }
}

/// Keeps the end of `name`, which has its extension. Replaces spaces, invisible characters, and the ASCII punctuation
/// that a path or a shell could interpret.
fn sanitize_name(name: &str) -> String {
    let is_safe = |c: char| match c.is_ascii() {
        true => c.is_ascii_alphanumeric() || matches!(c, '.' | '-'),
        false => !c.is_whitespace() && !is_invisible(c),
    };
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(MAX_NAME_BYTES))..];
    name.replace(|c| !is_safe(c), "_").replace("..", "_").trim_end_matches('.').to_owned()
}

impl Write for InboxFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.state {
            FileState::Deferred(content) if content.len() + bytes.len() <= MAX_DEFERRED_BYTES => content.extend(bytes),
            FileState::Deferred(content) => {
                let content = std::mem::take(content);
                self.state = FileState::Open(BufWriter::new(create_file(&self.path)?));
                self.size = 0;
                self.write_all(&content)?;
                return self.write(bytes);
            }
            FileState::Open(writer) => writer.write_all(bytes)?,
            FileState::Closed | FileState::Kept => return Err(io::Error::other("the file is already closed")),
        }
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let FileState::Open(writer) = &mut self.state { writer.flush() } else { Ok(()) }
    }
}

impl Drop for InboxFile {
    fn drop(&mut self) {
        if matches!(self.state, FileState::Open(_) | FileState::Closed) {
            self.state = FileState::Closed;
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sanitize_name_keeps_visible_unicode_and_replaces_unsafe_characters() {
        for (name, expected) in [
            ("отчёт 報告.pdf", "отчёт_報告.pdf"),
            ("re\u{301}sume\u{301} हिन्दी.txt", "re\u{301}sume\u{301}_हिन्दी.txt"),
            ("../a\\b/$(x).", "__a_b___x_"),
            ("a\u{202e}fdp\u{200b}\u{3000}\n.exe", "a_fdp___.exe"),
        ] {
            assert_eq!(sanitize_name(name), expected);
        }
        assert_eq!(sanitize_name(&format!("{}.pdf", "報".repeat(100))), format!("{}.pdf", "報".repeat(65)));
    }
}
