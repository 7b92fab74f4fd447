//! Removes credentials from an agent's errors and streamed text before they are stored or sent to a chat.

use sluice_types::text::sanitize_line;

const MAX_ERROR_CHARS: usize = 600;
const MIN_SECRET_BYTES: usize = 8;
const MIN_TOKEN_BYTES: usize = 24;
/// After a word of this length, a stream shows nothing until it is flushed.
const MAX_PENDING_BYTES: usize = 16 << 10;
const REPLACEMENT: &str = "[redacted]";

/// Returns `error` on one line, without the secrets of the host's environment or anything shaped like a token.
pub fn redact_error(error: &str) -> String {
    let text = redact_secrets(error, list_environment_secrets());
    let words: Vec<_> = text.split_whitespace().collect();
    sanitize_line(&words.join(" "), MAX_ERROR_CHARS)
}

/// Redacts text that arrives in chunks. It withholds any suffix that a later chunk could make part of a credential.
/// Codex streams an API error as text.
pub struct StreamRedactor {
    secrets: Vec<String>,
    pending: String,
}

impl StreamRedactor {
    pub fn from_environment() -> Self {
        Self { secrets: list_environment_secrets().collect(), pending: String::new() }
    }

    /// Returns the redacted text that no later chunk can change.
    pub fn push_chunk(&mut self, chunk: &str) -> String {
        if self.pending.len() > MAX_PENDING_BYTES {
            return String::new();
        }
        self.pending.push_str(chunk);
        let mut end = find_word_start(&self.pending);
        while let Some(start) = self.find_secret_across(end) {
            end = find_word_start(&self.pending[..start]);
        }
        redact_secrets(self.pending.drain(..end).as_str(), self.secrets.iter().cloned())
    }

    /// Returns the withheld text, redacted. Call it when the agent's message is complete.
    pub fn flush_text(&mut self) -> String {
        let text = Some(std::mem::take(&mut self.pending)).filter(|text| text.len() <= MAX_PENDING_BYTES);
        redact_secrets(&text.unwrap_or_default(), self.secrets.iter().cloned())
    }

    /// Returns the start of a secret, complete or not, that begins before `index` and ends after it.
    fn find_secret_across(&self, index: usize) -> Option<usize> {
        self.secrets.iter().find_map(|secret| {
            let is_match = |suffix: &str| suffix.starts_with(secret) || secret.starts_with(suffix);
            ((index + 1).saturating_sub(secret.len())..index)
                .find(|&start| self.pending.get(start..).is_some_and(is_match))
        })
    }
}

/// Returns the index of the last word. Text in a script without spaces is divided too, unless it is part of a URL.
fn find_word_start(text: &str) -> usize {
    let last_word = text.rsplit(char::is_whitespace).next().unwrap_or_default();
    let is_url = last_word.contains("://");
    let suffix =
        if is_url { last_word } else { last_word.rsplit(|it: char| !it.is_ascii()).next().unwrap_or_default() };
    text.len() - suffix.len()
}

fn list_environment_secrets() -> impl Iterator<Item = String> {
    let is_secret = |name: &str| ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|word| name.contains(word));
    let secrets = std::env::vars_os().filter(move |(name, _)| is_secret(&name.to_string_lossy().to_uppercase()));
    secrets.filter_map(|(_, value)| value.into_string().ok())
}

fn redact_secrets(text: &str, secrets: impl Iterator<Item = String>) -> String {
    let secrets = secrets.filter(|secret| secret.len() >= MIN_SECRET_BYTES);
    let text = secrets.fold(text.to_owned(), |text, secret| text.replace(&secret, REPLACEMENT));
    text.split_inclusive(char::is_whitespace).map(redact_word).collect()
}

fn redact_word(word: &str) -> String {
    let without_password = word
        .split_once("://")
        .and_then(|(scheme, rest)| Some(format!("{scheme}://{REPLACEMENT}@{}", rest.rsplit_once('@')?.1)));
    let is_separator = |character: char| !character.is_ascii_alphanumeric() && !matches!(character, '-' | '_');
    let redact_part = |part: &str| {
        let token = part.trim_end_matches(is_separator);
        // A model's name is long too, but its segments are short.
        let is_random = |segment: &str| segment.len() >= 12 && segment.contains(|it: char| it.is_ascii_digit());
        let is_token = token.len() >= MIN_TOKEN_BYTES && token.split(['-', '_']).any(is_random);
        if is_token { [REPLACEMENT, &part[token.len()..]].concat() } else { part.to_owned() }
    };
    without_password.as_deref().unwrap_or(word).split_inclusive(is_separator).map(redact_part).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn stream_redactor_gives_same_result_for_every_chunk_size() {
        let text = "key correct horse, sk-test-a1b2c3d4e5f6g7h8i9j0 at https://me:pä55@proxy.test 完了。correct";
        let expected = "key [redacted], [redacted] at https://[redacted]@proxy.test 完了。";
        let characters: Vec<_> = text.chars().collect();
        for chunk_size in 1..=characters.len() {
            let mut redactor = StreamRedactor { secrets: vec!["correct horse".into()], pending: String::new() };
            let chunks = characters.chunks(chunk_size).map(String::from_iter);
            let output: String = chunks.map(|chunk| redactor.push_chunk(&chunk)).collect();
            assert_eq!((&*output, &*redactor.flush_text()), (expected, "correct"), "{chunk_size}");
        }
    }

    #[test]
    fn redact_secrets_removes_known_secrets_tokens_and_url_passwords() {
        for (error, expected) in [
            ("bad key hunter2hunter2.", "bad key [redacted]."),
            ("key \"sk-test-a1b2c3d4e5f6g7h8i9j0\" expired", "key \"[redacted]\" expired"),
            ("via https://me:p@ss@proxy.test/v1", "via https://[redacted]@proxy.test/v1"),
            ("limit of claude-sonnet-4-5-20250929\nreached", "limit of claude-sonnet-4-5-20250929\nreached"),
        ] {
            assert_eq!(redact_secrets(error, ["hunter2hunter2".into(), "key".into()].into_iter()), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn redact_secrets_removes_secret_in_any_context([prefix, suffix] in prop::array::uniform2("(://|[a1é@ \n_-]){0,20}")) {
            let text = redact_secrets(&format!("{prefix}hunter2hunter2{suffix}"), ["hunter2hunter2".into()].into_iter());
            prop_assert!(text.contains(REPLACEMENT) && !text.contains("hunter2"));
        }
    }
}
