//! Size limits of a message and of an answer.

use sluice_types::event::Event;

use crate::event::is_allowed_key;

const MAX_CONTENT_BYTES: usize = 16 << 10;
const MAX_KEY_BYTES: usize = 128;
pub const MAX_META_FIELDS: usize = 16;
pub const MAX_VALUE_BYTES: usize = 1024;
pub const MAX_INSTRUCTIONS_CHARS: usize = 4096;
pub const MAX_ANSWER_BYTES: usize = 256 << 10;
/// For one line from an agent. A tool result can contain an image twice.
pub const MAX_AGENT_FRAME_BYTES: usize = 32 << 20;

/// Truncates the content, and returns the number of meta fields removed. A meta value is never truncated, because a
/// prefix of an ID may be another ID.
pub fn truncate_to_limits(event: &mut Event) -> usize {
    truncate_text(&mut event.content, MAX_CONTENT_BYTES);
    let original_count = event.meta.len();
    event.meta.retain(|key, value| is_allowed_key(key) && key.len() <= MAX_KEY_BYTES && value.len() <= MAX_VALUE_BYTES);
    let is_required = |key: &str| matches!(key, "chat_id" | "event_id");
    let mut capacity = 0..MAX_META_FIELDS - event.meta.keys().filter(|key| is_required(key)).count();
    event.meta.retain(|key, _| is_required(key) || capacity.next().is_some());
    original_count - event.meta.len()
}

/// Truncates `text` to `max_bytes`, including a line that states its full size.
pub fn truncate_text(text: &mut String, max_bytes: usize) {
    if text.len() > max_bytes {
        let suffix = format!("\n[Truncated: the full message has {} bytes]", text.len());
        *text = [&text[..text.floor_char_boundary(max_bytes - suffix.len())], &suffix].concat();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn truncate_to_limits_enforces_limits_and_keeps_chat_id(
            prefix in "x{0,3}",
            emoji_count in 4090..4100usize,
            mut meta in prop::collection::btree_map("[a-d ]{0,3}", "v?", 0..40),
        ) {
            meta.insert("chat_id".into(), "7".into());
            let original = Event { content: prefix + &"🌊".repeat(emoji_count), meta };
            let mut event = original.clone();
            let removed_count = truncate_to_limits(&mut event);
            prop_assert!(event.content.len() <= MAX_CONTENT_BYTES && event.meta.len() <= MAX_META_FIELDS);
            prop_assert_eq!(event.content == original.content, original.content.len() <= MAX_CONTENT_BYTES);
            prop_assert_eq!((event.get("chat_id"), removed_count + event.meta.len()), (Some("7"), original.meta.len()));
        }
    }
}
