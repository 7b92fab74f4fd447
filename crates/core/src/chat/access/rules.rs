//! A chat platform's `access.json`, in the format of the official plugins.

use std::sync::OnceLock;

use clap::ValueEnum;
use indexmap::{IndexMap, IndexSet};
use regex::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::model::text::deserialize_id;
use crate::model::time::Timestamp;
use crate::state::keys::KeySchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Access {
    #[serde(deserialize_with = "deserialize_enum")]
    pub dm_policy: Policy,
    /// The paired senders.
    #[serde(deserialize_with = "deserialize_nullable")]
    pub allow_from: IndexSet<Id>,
    #[serde(deserialize_with = "deserialize_nullable")]
    pub groups: IndexMap<Id, Room>,
    #[serde(deserialize_with = "deserialize_nullable")]
    pub pending: IndexMap<String, PendingPairing>,
    /// Restricts who may approve. By default, every paired sender may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approvers: Option<IndexSet<Id>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mention_patterns: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ack_reaction: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "deserialize_optional_enum")]
    pub reply_to_mode: Option<ReplyToMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text_chunk_limit: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "deserialize_optional_enum")]
    pub chunk_mode: Option<ChunkMode>,
    /// Additional directories that `reply` may send files from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_roots: Option<Vec<String>>,
    /// Whether a running turn has a status message.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "deserialize_switch")]
    pub progress: Option<Switch>,
    /// The display names that senders had when they were paired. Never used for authorization.
    #[serde(skip_serializing_if = "IndexMap::is_empty", deserialize_with = "deserialize_nullable")]
    pub sender_names: IndexMap<Id, String>,
    /// When `access` allowed each sender or room. Backfill starts there, even if no receiver was running.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub admitted_at: IndexMap<Id, Timestamp>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
    #[serde(skip)]
    patterns: OnceLock<Vec<Regex>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Room {
    /// Defaults to true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_mention: Option<bool>,
    /// An empty list allows the paired senders, not every member.
    #[serde(deserialize_with = "deserialize_nullable")]
    pub allow_from: IndexSet<Id>,
    /// The room's previous ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved_from: Option<Id>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PendingPairing {
    pub sender_id: Id,
    pub chat_id: Id,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    pub replies: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(flatten)]
    pub(super) unknown: Map<String, Value>,
}

/// An ID, written in JSON as a string or a number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct Id(pub String);

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_id(deserializer).map(|id| Self(id.trim().to_owned()))
    }
}

impl std::borrow::Borrow<str> for Id {
    fn borrow(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Reply to an unpaired sender's direct message with a pairing code
    #[default]
    Pairing,
    /// Ignore unpaired senders
    Allowlist,
    /// Reject all messages, including those in rooms
    Disabled,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "camelCase")]
pub enum Setting {
    /// Who may answer permission prompts: comma-separated IDs, or `[]` for nobody
    Approvers,
    /// Regular expressions that count as a mention: one, or a JSON array
    MentionPatterns,
    /// The emoji that marks a message as delivered to a session
    AckReaction,
    /// Which parts of a reply quote the message: off, first or all
    ReplyToMode,
    /// The maximum number of characters in one message
    TextChunkLimit,
    /// Where long text is split: newline or length
    ChunkMode,
    /// Additional directories that files may be sent from: one, or a JSON array
    FileRoots,
    /// Whether a running turn has a status message: on or off
    Progress,
}

/// Which parts of a reply quote the message in `reply_to`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ReplyToMode {
    Off,
    #[default]
    First,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ChunkMode {
    Length,
    Newline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Switch {
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

/// Also accepts a JSON boolean.
fn deserialize_switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Switch>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Bool(is_on) => Ok(Some(if is_on { Switch::On } else { Switch::Off })),
        value => deserialize_optional_enum(value).map_err(|_| D::Error::custom("expected on or off")),
    }
}

fn deserialize_nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn deserialize_enum<'de, D: Deserializer<'de>, T: Default + ValueEnum>(deserializer: D) -> Result<T, D::Error> {
    deserialize_optional_enum(deserializer).map(Option::unwrap_or_default)
}

fn deserialize_optional_enum<'de, D: Deserializer<'de>, T: ValueEnum>(deserializer: D) -> Result<Option<T>, D::Error> {
    Option::<String>::deserialize(deserializer)?.map(|name| parse_enum(&name).map_err(D::Error::custom)).transpose()
}

/// Parses a variant name, ignoring letter case.
pub(super) fn parse_enum<T: ValueEnum>(name: &str) -> Result<T, String> {
    T::from_str(name.trim(), true).map_err(|_| {
        format!("expected one of {}", T::value_variants().iter().map(format_enum).collect::<Vec<_>>().join(", "))
    })
}

pub(super) fn format_enum(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub(super) fn compile_pattern(source: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(source).case_insensitive(true).build()
}

impl KeySchema for Access {
    const KNOWN_KEYS: &[(&[&str], &[&str])] = &[
        (
            &[],
            &[
                "dmPolicy",
                "allowFrom",
                "groups",
                "pending",
                "approvers",
                "mentionPatterns",
                "ackReaction",
                "replyToMode",
                "textChunkLimit",
                "chunkMode",
                "fileRoots",
                "progress",
                "senderNames",
                "admittedAt",
            ],
        ),
        (&["groups", "*"], &["requireMention", "allowFrom", "movedFrom"]),
    ];
}

impl Access {
    /// Finds an enabled room by its current or previous ID, and returns it with its current ID.
    pub fn find_room(&self, id: &str) -> Option<(&str, &Room)> {
        let find_moved =
            || self.groups.iter().find(|(_, room)| room.moved_from.as_ref().is_some_and(|old| old.0 == id));
        self.groups.get_key_value(id).or_else(find_moved).map(|(id, room)| (&*id.0, room))
    }

    pub fn list_approvers(&self) -> impl Iterator<Item = &str> {
        self.allow_from.iter().map(|id| &*id.0).filter(|id| self.is_approver(id))
    }

    pub fn is_approver(&self, id: &str) -> bool {
        self.dm_policy != Policy::Disabled
            && self.allow_from.contains(id)
            && self.approvers.as_ref().is_none_or(|approvers| approvers.contains(id))
    }

    pub fn shows_progress(&self) -> bool {
        self.progress != Some(Switch::Off)
    }

    pub fn get_name(&self, id: &str) -> Option<&str> {
        self.sender_names.get(id).map(String::as_str)
    }

    /// Returns the values of `access set` that differ from their defaults, except the approvers.
    pub(super) fn list_settings(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut values)) = serde_json::to_value(self) else { return Map::new() };
        let keys: Vec<_> = Setting::value_variants().iter().skip(1).map(format_enum).collect();
        values.retain(|key, _| keys.contains(key));
        values
    }

    pub fn matches_mention(&self, text: &str) -> bool {
        let compile =
            || self.mention_patterns.iter().flatten().filter_map(|source| compile_pattern(source).ok()).collect();
        self.patterns.get_or_init(compile).iter().any(|pattern| pattern.is_match(text))
    }

    /// Describes the entries that have no effect because they are invalid.
    pub fn list_validation_errors(&self, is_id: fn(&str) -> bool) -> Vec<String> {
        let patterns = self.mention_patterns.iter().flatten().filter(|source| compile_pattern(source).is_err());
        let listed =
            self.groups.values().flat_map(|room| &room.allow_from).chain(&self.allow_from).chain(self.groups.keys());
        let patterns = patterns.map(|source| {
            format!("mentionPatterns: {source:?} is ignored: invalid regular expression, or unsupported look-around")
        });
        patterns
            .chain(
                listed
                    .filter(|id| !is_id(&id.0))
                    .map(|id| format!("access.json lists {:?}, which is not a valid ID and matches no sender", id.0)),
            )
            .collect()
    }

    pub(super) fn migrate_room(&mut self, from: &str, to: &str) {
        if let Some(room) = self.groups.shift_remove(from) {
            self.groups.entry(Id(to.into())).or_insert(room).moved_from = Some(Id(from.into()));
        }
    }
}
