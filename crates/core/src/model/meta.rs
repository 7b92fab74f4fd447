//! A `<channel>` tag's attributes, and the keys that a sender must not set.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sluice_types::escape::escape_attribute;
use sluice_types::event::PATH_KEY_PREFIXES;

pub const MAX_FIELDS: usize = 16;
/// The key for the path of the file that contains all of a truncated event.
pub const FULL_PATH: &str = "full_path";
/// Keys that only the host or Sluice sets, and two that some hosts discard.
const RESERVED_KEYS: [&str; 10] =
    ["source", "sender", "user_id", "event_id", "age", "meant_for", "digest", "command", "xml", "xmlns"];

/// Ordered fields. They share one string, because each allocation causes a cache miss on the store's thread.
#[derive(Clone)]
pub struct Meta {
    text: String,
    fields: Vec<Field>,
}

#[derive(Clone)]
struct Field {
    key: Range<usize>,
    value: Range<usize>,
}

impl Default for Meta {
    fn default() -> Self {
        Self { text: String::with_capacity(192), fields: Vec::with_capacity(8) }
    }
}

impl Meta {
    /// Sets a field with a trusted `key`.
    pub fn set(&mut self, key: impl AsRef<str>, value: impl AsRef<str>) {
        match self.find_index(key.as_ref()) {
            Some(index) => self.fields[index].value = append_text(&mut self.text, value.as_ref()),
            None => self.push(key.as_ref(), value.as_ref()),
        }
    }

    /// Adds fields whose keys a sender chose. A reserved or duplicate key gets the prefix `x_`, and a number if that
    /// is also a duplicate. No number is tried twice, so the cost is linear.
    pub fn extend_untrusted(&mut self, fields: impl IntoIterator<Item = (String, String)>) {
        let (mut key_index, mut number) = (HashSet::new(), 1_u64);
        for (key, value) in fields.into_iter().filter(|(key, _)| !key.is_empty()) {
            let key = sanitize_key(key);
            let mut unique_key = Cow::Borrowed(&*key);
            if !self.is_unused_key(&mut key_index, &key) {
                unique_key = format!("x_{key}").into();
                while !self.is_unused_key(&mut key_index, &unique_key) {
                    number += 1;
                    unique_key = format!("x_{number}_{key}").into();
                }
            }
            self.push(&unique_key, &value);
        }
    }

    pub(crate) fn remove_by_prefix(&mut self, prefix: &str) {
        self.fields.retain(|field| !self.text[field.key.clone()].starts_with(prefix));
    }

    /// Truncation removes fields from the end, so this gives `key` the highest priority.
    pub fn move_to_front(&mut self, key: &str) {
        if let Some(index) = self.find_index(key) {
            self.fields[..=index].rotate_right(1);
        }
    }

    /// Escapes `value` and sets the field, unless there are already `MAX_FIELDS` fields.
    pub(crate) fn try_insert(&mut self, key: &'static str, value: &str) {
        if self.fields.len() < MAX_FIELDS {
            self.set(key, escape_attribute(value));
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.find_index(key).map(|index| &self.text[self.fields[index].value.clone()])
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.fields.iter().map(|field| (&self.text[field.key.clone()], &self.text[field.value.clone()]))
    }

    /// For `#[serde(serialize_with)]`.
    pub(crate) fn serialize_as_object<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }

    /// Escapes each value for use in an attribute.
    pub(crate) fn into_escaped(mut self) -> Self {
        for field in &mut self.fields {
            if let Cow::Owned(escaped) = escape_attribute(&self.text[field.value.clone()]) {
                field.value = append_text(&mut self.text, &escaped);
            }
        }
        self
    }

    fn find_index(&self, key: &str) -> Option<usize> {
        self.fields.iter().position(|field| field.key.len() == key.len() && self.text[field.key.clone()] == *key)
    }

    fn push(&mut self, key: &str, value: &str) {
        self.fields.push(Field { key: append_text(&mut self.text, key), value: append_text(&mut self.text, value) });
    }

    /// Whether no field has `key`, ignoring case. From `MAX_FIELDS` fields on, `key_index` replaces the scan.
    fn is_unused_key(&self, key_index: &mut HashSet<String>, key: &str) -> bool {
        let mut keys = self.fields.iter().skip(key_index.len()).map(|field| &self.text[field.key.clone()]);
        if self.fields.len() < MAX_FIELDS {
            return !keys.any(|existing| existing.eq_ignore_ascii_case(key));
        }
        key_index.extend(keys.map(str::to_ascii_lowercase));
        !key_index.contains(&key.to_ascii_lowercase())
    }
}

fn append_text(text: &mut String, suffix: &str) -> Range<usize> {
    text.push_str(suffix);
    text.len() - suffix.len()..text.len()
}

fn sanitize_key(mut key: String) -> String {
    let is_invalid = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    if key.bytes().map(char::from).any(is_invalid) {
        key = key.replace(is_invalid, "_");
    }
    let is_reserved = RESERVED_KEYS.iter().any(|reserved| key.eq_ignore_ascii_case(reserved));
    if is_reserved || is_path_key(&key) || key.starts_with(|c: char| c.is_ascii_digit()) {
        key.insert_str(0, "x_");
    }
    key
}

pub(crate) fn is_path_key(key: &str) -> bool {
    PATH_KEY_PREFIXES.iter().any(|path| key.get(..path.len()).is_some_and(|start| start.eq_ignore_ascii_case(path)))
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Meta {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(fields: I) -> Self {
        let mut meta = Self::default();
        fields.into_iter().for_each(|(key, value)| meta.push(key.as_ref(), value.as_ref()));
        meta
    }
}

impl fmt::Debug for Meta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// The stored form is a list of pairs.
impl Serialize for Meta {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Meta {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<(String, String)>::deserialize(deserializer).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extend_untrusted_prefixes_reserved_and_duplicate_keys() {
        let mut meta = Meta::default();
        meta.set("channel", "trusted");
        let keys = ["Source", "user-id", "Image_path2", "channel", "a-b", "a_b", "", "1st", "é"];
        meta.extend_untrusted(keys.map(|key| (key.to_owned(), String::new())));
        let keys: Vec<_> = meta.iter().map(|(key, _)| key).collect();
        assert_eq!(
            keys,
            ["channel", "x_Source", "x_user_id", "x_Image_path2", "x_channel", "a_b", "x_a_b", "x_1st", "_"]
        );
    }

    #[test]
    fn extend_untrusted_keeps_colliding_keys_unique_and_short() {
        let mut meta = Meta::default();
        meta.extend_untrusted(('\u{4e00}'..).take(20_000).map(|key| (key.to_string(), String::new())));
        let keys: HashSet<_> = meta.iter().map(|(key, _)| key).collect();
        assert_eq!(keys.len(), 20_000);
        assert_eq!(keys.iter().map(|key| key.len()).max(), Some("x_19999__".len()));
    }

    #[test]
    fn meta_serializes_as_ordered_pairs() {
        let mut meta: Meta = serde_json::from_str(r#"[["a","1"],["b_1","\\é"],["c","<"]]"#).unwrap();
        meta.set("a", "2");
        meta.move_to_front("c");
        assert_eq!(serde_json::to_string(&meta.into_escaped()).unwrap(), r#"[["c","&lt;"],["a","2"],["b_1","\\é"]]"#);
    }
}
