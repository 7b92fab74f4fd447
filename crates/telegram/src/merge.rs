//! Merges the messages into which Telegram's clients divide one action: an album, a long text, or forwarded messages
//! and their comment. The parts have no end marker.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::Value;
use sluice_core::chat::{BotIdentity, ChatAddress, Message, MessageKind, Update};

use crate::entities::MAX_TEXT_LENGTH;
use crate::formatting::{is_control_text, starts_with_control_text};

/// Message dates have a resolution of one second.
const MAX_PART_INTERVAL: Duration = Duration::from_secs(1);
/// In a room, a forward and its comment share one mention even if a slow connection separates them by this long.
const MAX_COMMENT_INTERVAL: Duration = Duration::from_secs(10);
/// Bounds the rejected parts that are kept for a later mention.
const MAX_RETAINED_PARTS: usize = 100;
/// A client may end a part at a line or a word anywhere in the second half of the length limit.
const MIN_SPLIT_LENGTH: usize = MAX_TEXT_LENGTH / 2;

/// The properties of a raw message that show whether it is a part.
#[derive(Clone)]
pub struct PartInfo {
    pub album_id: Option<String>,
    is_forward: bool,
    /// In UTF-16 code units. Zero for a message with a caption.
    text_length: usize,
}

impl PartInfo {
    pub fn from_message(message: &Value) -> Self {
        Self {
            album_id: message["media_group_id"].as_str().map(str::to_owned),
            is_forward: message["forward_origin"].is_object(),
            text_length: message["text"].as_str().unwrap_or_default().encode_utf16().count(),
        }
    }

    /// Whether to wait for another part.
    pub fn may_continue(&self) -> bool {
        self.album_id.is_some() || self.is_forward || self.text_length >= MIN_SPLIT_LENGTH
    }
}

#[derive(Clone)]
struct Part {
    message: Message,
    info: PartInfo,
}

fn is_own_text(message: &Message, info: &PartInfo, bot: &BotIdentity) -> bool {
    info.text_length > 0 && message.forwarded.is_none() && !is_control_text(&message.text, bot)
}

/// Whether `update` may be the comment of a forward that follows. Nothing distinguishes it from other plain text.
pub fn may_be_comment(update: &Update, info: &PartInfo, bot: &BotIdentity) -> bool {
    matches!(update, Update::Message(message) if message.quote.is_none() && is_own_text(message, info, bot))
}

impl Part {
    fn is_own_text(&self, bot: &BotIdentity) -> bool {
        is_own_text(&self.message, &self.info, bot)
    }

    /// Whether this part continues `group`, the previous parts from its sender in its chat.
    fn continues_group(&self, group: &[Self], max_interval: Duration, bot: &BotIdentity) -> bool {
        let Some(last) = group.last() else { return false };
        let is_same_album = self.info.album_id.is_some() && self.info.album_id == last.info.album_id;
        let is_adjacent = self.message.at.duration_since(last.message.at) <= max_interval;
        // Clients remove the whitespace at a split point, which is at most a blank line.
        let is_split = last.info.text_length >= MIN_SPLIT_LENGTH
            && last.info.text_length + 2 + self.info.text_length > MAX_TEXT_LENGTH;
        let is_related = match (last.info.is_forward, self.info.is_forward) {
            (true, true) => true,
            (false, true) => last.is_own_text(bot),
            (true, false) => self.is_own_text(bot) && group.iter().all(|part| part.info.is_forward),
            (false, false) => is_split && last.is_own_text(bot) && self.is_own_text(bot),
        };
        is_same_album || (is_adjacent && is_related)
    }
}

/// A sender's ID and a chat.
type GroupKey = (String, ChatAddress);

/// The parts of the last event that a sender caused in a room.
struct SubmittedGroup {
    parts: Vec<Part>,
    /// Core rejects such a group.
    lacks_mention: bool,
}

#[derive(Default)]
pub struct PartMerger {
    submitted_groups: HashMap<GroupKey, SubmittedGroup>,
}

impl PartMerger {
    /// Replaces the first part of each group in `page` by the merged message, and removes the other parts.
    /// `requires_mention` tells whether core rejects a message unless it is addressed to the bot.
    pub fn merge_parts(
        &mut self,
        page: Vec<(Update, PartInfo)>,
        bot: &BotIdentity,
        requires_mention: impl Fn(&Message) -> bool,
    ) -> Vec<Update> {
        let (mut updates, mut groups) = (Vec::new(), Vec::<(usize, GroupKey, Vec<Part>)>::new());
        let mut group_indexes: HashMap<GroupKey, usize> = HashMap::new();
        for (update, info) in page {
            let part = match update {
                Update::Message(message) if message.kind == MessageKind::New => Part { message: *message, info },
                update => {
                    updates.push(Some(update));
                    continue;
                }
            };
            let key = (part.message.from.id.clone(), part.message.address.clone());
            if let Some((.., group)) = group_indexes.get(&key).map(|&index| &mut groups[index])
                && part.continues_group(group, MAX_PART_INTERVAL, bot)
            {
                group.push(part);
                continue;
            }
            group_indexes.insert(key.clone(), groups.len());
            groups.push((updates.len(), key, vec![part]));
            updates.push(None);
        }
        for (index, key, mut parts) in groups {
            let sent_at = parts[0].message.at;
            self.submitted_groups.retain(|_, group| {
                group.parts.last().is_some_and(|last| sent_at.duration_since(last.message.at) <= MAX_COMMENT_INTERVAL)
            });
            if let Some(previous) = self.submitted_groups.remove(&key) {
                share_mention(previous, &mut parts, bot);
            }
            let Some(message) = merge_group(&parts) else { continue };
            if message.scope.room().is_some() && parts.len() <= MAX_RETAINED_PARTS {
                let lacks_mention = !is_addressed_to_bot(&message, bot) && requires_mention(&message);
                self.submitted_groups.insert(key, SubmittedGroup { parts, lacks_mention });
            }
            updates[index] = Some(message.into());
        }
        updates.into_iter().flatten().collect()
    }
}

/// Handles `parts` that arrived too late to be merged with `previous`, so that one mention is enough for both.
fn share_mention(previous: SubmittedGroup, parts: &mut Vec<Part>, bot: &BotIdentity) {
    let first = &mut parts[0];
    let has_late_forward = if previous.lacks_mention {
        previous.parts.iter().all(|part| part.info.is_forward)
    } else {
        first.info.is_forward
    };
    let max_interval = if has_late_forward { MAX_COMMENT_INTERVAL } else { MAX_PART_INTERVAL };
    if !first.continues_group(&previous.parts, max_interval, bot) {
        return;
    }
    // A reply may be a verdict or an answer. Merged with a forward, it would no longer count as the sender's own text.
    let may_be_control_text = first.message.quote.is_some() || starts_with_control_text(&first.message.text, bot);
    if !previous.lacks_mention {
        first.message.mentions_bot = true;
    } else if !(has_late_forward && may_be_control_text) {
        parts.splice(..0, previous.parts);
    }
}

fn is_addressed_to_bot(message: &Message, bot: &BotIdentity) -> bool {
    let quoted_author = message.quote.as_ref().and_then(|quote| quote.author.as_ref());
    message.mentions_bot || quoted_author.is_some_and(|author| author.id == bot.id)
}

fn merge_group(group: &[Part]) -> Option<Message> {
    let (forwards, own_parts): (Vec<&Part>, Vec<&Part>) = group.iter().partition(|part| part.info.is_forward);
    let origin = forwards.first().and_then(|part| part.message.forwarded.clone());
    let has_one_origin = forwards.iter().all(|part| part.message.forwarded == origin);
    let (forwarded_text, own_text) = (join_forwards(&forwards, has_one_origin), join_own_parts(&own_parts));
    let text = if forwards.is_empty() || own_text.is_empty() {
        forwarded_text + &own_text
    } else {
        Message::format_commented_forward(&forwarded_text, &own_text)
    };
    let merged = group.iter().map(|part| part.message.clone()).reduce(|mut merged, part| {
        // A group that is redelivered with more parts is not a duplicate.
        merged.key = format!("{}+{}", merged.key, part.id);
        merged.mentions_bot |= part.mentions_bot;
        merged.mentions_others |= part.mentions_others;
        merged.attachments.extend(part.attachments);
        Message { quote: merged.quote.or(part.quote), ..merged }
    })?;
    let forwarded = if has_one_origin { origin.or(merged.forwarded) } else { Some(String::new()) };
    Some(Message { text, forwarded, ..merged })
}

fn join_forwards(parts: &[&Part], has_one_origin: bool) -> String {
    let format_part = |Part { message, .. }: &Part| match &message.forwarded {
        Some(origin) if !has_one_origin => format!("[Forwarded {origin}:] {}", message.text),
        _ => message.text.clone(),
    };
    parts.iter().copied().map(format_part).filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// A part of the maximum length was cut inside a word, so nothing separates it from the next one.
fn join_own_parts(parts: &[&Part]) -> String {
    let (mut text, mut separator) = (String::new(), "");
    for Part { message, info } in parts.iter().copied().filter(|part| !part.message.text.is_empty()) {
        text.extend([separator, &message.text]);
        separator = if info.text_length >= MAX_TEXT_LENGTH && !text.ends_with('`') { "" } else { "\n" };
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;
    use sluice_core::model::time::Timestamp;

    use super::*;
    use crate::update::{RawUpdate, translate_updates};

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn merge_parts_delivers_each_message_at_most_once_and_loses_no_mention(
            messages in prop::collection::vec((1..3u32, "text|long|forward|album", any::<bool>(), 0..7i64), 1..12),
            page_size in 1..5usize,
        ) {
            let (bot, mut date) = (crate::make_test_identity(), 1);
            let make_update = |(id, (sender, kind, mentions_bot, delay)): (usize, &(u32, String, bool, i64))| {
                date += delay / 2;
                let padding = "x".repeat(if kind == "long" { MIN_SPLIT_LENGTH } else { 0 });
                let message = json!({
                    "message_id": id, "date": date, "from": { "id": sender }, "chat": { "id": -1 },
                    "text": format!("@bot <{sender}:{id}>{padding}"),
                    "entities": mentions_bot.then(|| json!([{ "type": "mention", "offset": 0, "length": 4 }])),
                    "forward_origin": (kind == "forward").then(|| json!({})),
                    "media_group_id": (kind == "album").then_some("1"),
                });
                RawUpdate::parse(&json!({ "update_id": id, "message": message }).to_string()).unwrap()
            };
            let raw_updates: Vec<_> = messages.iter().enumerate().map(make_update).collect();
            let (mut merger, mut delivered) = (PartMerger::default(), Vec::new());
            for page in raw_updates.chunks(page_size) {
                for update in merger.merge_parts(translate_updates(page, &bot, Timestamp(0)).0, &bot, |_| true) {
                    let Update::Message(message) = update else { panic!("expected a message: {update:?}") };
                    delivered.extend(message.mentions_bot.then_some(message));
                }
            }
            for (id, (sender, _, mentions_bot, _)) in messages.iter().enumerate() {
                let marker = format!("<{sender}:{id}>");
                let carriers: Vec<_> = delivered.iter().filter(|message| message.text.contains(&marker)).collect();
                prop_assert!((usize::from(*mentions_bot)..=1).contains(&carriers.len()));
                prop_assert!(carriers.iter().all(|message| message.from.id == sender.to_string()));
            }
        }
    }
}
