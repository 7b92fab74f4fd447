//! Detects misspelled keys in `access.json`. Unknown keys are preserved, so a misspelled restriction would
//! otherwise be ignored.

use serde_json::Value;

/// The keys that a JSON file's type recognizes.
pub trait KeySchema {
    /// The path of each kind of object, in which `*` matches every key, and that object's known keys.
    const KNOWN_KEYS: &[(&[&str], &[&str])];
}

/// A key that is not known, but resembles a known key of the same object.
#[derive(Debug, thiserror::Error)]
#[error(
    "the key {key:?} at {location} looks like a misspelling of {expected:?}. Correct or remove it; until then no sender is authorized"
)]
pub(super) struct MisspelledKey {
    key: String,
    location: String,
    expected: &'static str,
}

pub(super) fn validate_keys<T: KeySchema>(document: &Value) -> Result<(), MisspelledKey> {
    T::KNOWN_KEYS.iter().try_for_each(|(path, known_keys)| validate_object(document, path, known_keys, ""))
}

/// Validates the objects at `path` under `value`, whose own location is the JSON pointer `pointer`.
fn validate_object(
    value: &Value,
    path: &[&str],
    known_keys: &[&'static str],
    pointer: &str,
) -> Result<(), MisspelledKey> {
    for (key, child) in value.as_object().into_iter().flatten() {
        match path {
            [segment, rest @ ..] if *segment == "*" || segment == key => {
                validate_object(child, rest, known_keys, &format!("{pointer}/{key}"))?;
            }
            [] if let Some(expected) = find_similar_key(key, known_keys) => {
                let location = if pointer.is_empty() { "the top level".into() } else { format!("{pointer:?}") };
                return Err(MisspelledKey { key: key.clone(), location, expected });
            }
            _ => {}
        }
    }
    Ok(())
}

/// Ignoring letter case and punctuation, the known key within one edit of `key`, or two if it has 8 or more letters.
pub fn find_similar_key(key: &str, known_keys: &[&'static str]) -> Option<&'static str> {
    if known_keys.contains(&key) {
        return None;
    }
    let normalized: String = key.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect();
    known_keys.iter().copied().find(|known| {
        let max_distance = if known.len() < 8 { 1 } else { 2 };
        strsim::osa_distance(&normalized, &known.to_ascii_lowercase()) <= max_distance
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn find_similar_key_detects_every_single_character_edit(
            known in prop::sample::select(vec!["groups", "approvers", "requireMention"]),
            index in 0..6usize,
            removed_count in 0..2usize,
            inserted in "[a-zA-Z_ ]?",
        ) {
            let key = format!("{}{inserted}{}", &known[..index], &known[index + removed_count..]);
            prop_assert_eq!(find_similar_key(&key, &[known]), (key != known).then_some(known));
        }
    }
}
