//! Pairing codes. A code proves only that the user who enters it in the terminal can read the sender's chat.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sluice_types::text::sanitize_line;

use crate::chat::access::rules::{Access, Id, PendingPairing};
use crate::chat::model::message::User;
use crate::model::time::Timestamp;
use crate::state::StateDir;
use crate::sys::{os, random};

const CODE_TTL: Duration = Duration::from_hours(1);
/// The code and one reminder.
const MAX_REPLIES: u32 = 2;
/// Above this count the oldest code is evicted, so evicting the owner's code takes this many accounts.
pub const MAX_PENDING: usize = 1_000;
/// Omits `0`, `1`, `i`, `l` and `o`.
const ALPHABET: &[u8] = b"23456789abcdefghjkmnpqrstuvwxyz";

impl Access {
    /// Whether [`Self::issue_code`] would return a code. Needs no write to `access.json`.
    pub fn should_send_code(&self, sender_id: &str, now: Timestamp) -> bool {
        let mut unexpired = self.pending.values().filter(|pending| pending.expires_at > now);
        !unexpired.any(|pending| pending.sender_id.0 == sender_id && pending.replies >= MAX_REPLIES)
    }

    /// Returns the code to send to `user`, or `None` if it was already sent `MAX_REPLIES` times.
    pub fn issue_code(&mut self, user: &User, chat: &str, now: Timestamp) -> Option<String> {
        self.pending.retain(|_, pending| pending.expires_at > now);
        if let Some((code, pending)) = self.pending.iter_mut().find(|(_, pending)| pending.sender_id.0 == user.id) {
            return (pending.replies < MAX_REPLIES).then(|| {
                pending.replies += 1;
                code.clone()
            });
        }
        self.pending.drain(..(self.pending.len() + 1).saturating_sub(MAX_PENDING));
        let code = std::iter::repeat_with(generate_code).find(|code| !self.pending.contains_key(code))?;
        let pending = PendingPairing {
            sender_id: Id(user.id.clone()),
            chat_id: Id(chat.to_owned()),
            created_at: now,
            expires_at: now.plus(CODE_TTL),
            replies: 1,
            name: Some(user.get_display_name()),
            ..PendingPairing::default()
        };
        self.pending.insert(code.clone(), pending);
        Some(code)
    }

    /// Removes `code` and returns its pairing request.
    pub fn take_code(&mut self, code: &str, now: Timestamp) -> Result<PendingPairing> {
        let code = code.trim_matches(|c: char| !c.is_alphanumeric());
        let index = self.pending.keys().position(|known| known.eq_ignore_ascii_case(code));
        let (_, pending) = index
            .and_then(|index| self.pending.shift_remove_index(index))
            .with_context(|| format!("pairing code {code:?} not found. Message the bot for a code"))?;
        ensure!(pending.expires_at > now, "the code {code} has expired. Message the bot for a new one");
        Ok(pending)
    }
}

impl PendingPairing {
    pub fn format_sender(&self) -> String {
        let id = &self.sender_id.0;
        sanitize_line(&self.name.as_ref().map_or_else(|| id.clone(), |name| format!("{name} (id {id})")), 100)
    }
}

fn generate_code() -> String {
    // Rejection sampling avoids modulo bias.
    let letters = std::iter::repeat_with(random::generate_bytes::<16>)
        .flatten()
        .filter_map(|byte| ALPHABET.get(usize::from(byte % 32)));
    letters.take(6).map(|&letter| char::from(letter)).collect()
}

/// Holds an empty file for each paired sender who has not received a confirmation, as in the official plugins.
fn get_confirmation_directory(state: &StateDir) -> PathBuf {
    state.path().join("approved")
}

/// Percent-encodes every byte but ASCII letters and digits, so that no ID can name another path.
fn encode_file_name(id: &Id) -> String {
    let encode = |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("%{byte:02X}") };
    id.0.bytes().map(encode).collect()
}

pub fn queue_pairing_confirmation(state: &StateDir, sender_id: &Id) -> Result<()> {
    let directory = get_confirmation_directory(state);
    os::create_private_dir(&directory)
        .and_then(|()| os::private_file_options().create(true).open(directory.join(encode_file_name(sender_id))))
        .map(drop)
        .with_context(|| format!("failed to write to {}", directory.display()))
}

/// Returns the IDs of the paired senders who are due a confirmation, each only once.
pub fn take_pairing_confirmations(state: &StateDir, access: &Access) -> Vec<String> {
    let take_entry = |entry: fs::DirEntry| {
        let file_name = entry.file_name();
        let sender_id = access.allow_from.iter().find(|id| file_name == *encode_file_name(id))?;
        fs::remove_file(entry.path()).ok().map(|()| sender_id.0.clone())
    };
    fs::read_dir(get_confirmation_directory(state)).into_iter().flatten().flatten().filter_map(take_entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::model::message::UserKind;

    fn make_user(id: usize) -> User {
        User { id: id.to_string(), name: String::new(), kind: UserKind::Human }
    }

    #[test]
    fn issue_code_evicts_old_codes_at_capacity() {
        let (mut access, now) = (Access::default(), Timestamp(0));
        for id in 0..MAX_PENDING + 5 {
            assert!(access.issue_code(&make_user(id), "chat", now).is_some());
        }
        assert_eq!(access.pending.len(), MAX_PENDING);
        assert!(access.pending.keys().all(|code| code.len() == 6 && !code.contains(['0', 'o', '1', 'l', 'i'])));
    }

    #[test]
    fn expired_code_is_rejected_and_replaced() {
        let (mut access, now) = (Access::default(), Timestamp(0));
        let codes: Vec<_> = (0..3).map(|_| access.issue_code(&make_user(1), "chat", now)).collect();
        assert!(codes[0].is_some() && codes[0] == codes[1] && codes[2].is_none());
        assert!(access.clone().take_code(codes[0].as_ref().unwrap(), now.plus(CODE_TTL)).is_err());
        assert!(
            access.issue_code(&make_user(1), "chat", now.plus(CODE_TTL)).is_some_and(|code| Some(code) != codes[0])
        );
    }

    #[test]
    fn confirmation_file_name_encodes_separators() {
        assert_eq!(encode_file_name(&Id("U42".into())), "U42");
        assert_eq!(encode_file_name(&Id("../a:%".into())), "%2E%2E%2Fa%3A%25");
    }
}
