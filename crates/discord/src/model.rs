//! The fields of Discord's API objects that the adapter reads, in serenity's field types.
//!
//! serenity's full models fail to deserialize if any field is unexpected, such as an avatar hash or a new component
//! type, which would lose the message.

use std::num::NonZeroU64;

use serde::Deserialize;
use serde_json::Value;
use serenity::model::prelude::{
    ApplicationId, AttachmentId, ChannelId, ChannelType, GuildId, InteractionType, MessageFlags, MessageId,
    MessageType, Permissions, ReactionType, RoleId, UserId, WebhookId,
};
use sluice_core::chat::{self, AdapterError, UserKind};
use sluice_core::model::time::Timestamp;

/// The start of 2015. The high bits of an ID are its creation time in milliseconds since then.
const EPOCH: Timestamp = Timestamp(1_420_070_400_000);
const TIMESTAMP_SHIFT: u32 = 22;

/// Accepts only the canonical form: Discord reads `007` as `7`, but the authorizer compares strings.
pub fn parse_id<T: From<u64>>(text: &str, kind: &str) -> Result<T, AdapterError> {
    let number = text.parse::<NonZeroU64>().ok().filter(|number| number.to_string() == text);
    number
        .map(|id| id.get().into())
        .ok_or_else(|| AdapterError::Rejected(format!("{text:?} is not a Discord {kind} ID")))
}

/// Returns the greatest possible ID of an object created before `time`.
pub fn get_last_id_before(time: Timestamp) -> u64 {
    let millis = u64::try_from(time.duration_since(EPOCH).as_millis()).unwrap_or(u64::MAX);
    millis.saturating_mul(1 << TIMESTAMP_SHIFT).saturating_sub(1)
}

pub fn to_timestamp(timestamp: serenity::model::Timestamp) -> Timestamp {
    Timestamp(timestamp.unix_timestamp() * 1000 + i64::from(timestamp.millisecond()))
}

#[derive(Deserialize)]
pub struct User {
    pub id: UserId,
    #[serde(default)]
    pub username: String,
    #[serde(default)]
    pub bot: bool,
    #[serde(default)]
    pub system: bool,
}

impl From<&User> for chat::User {
    fn from(user: &User) -> Self {
        let kind = match user {
            User { system: true, .. } => UserKind::SharedIdentity,
            User { bot: true, .. } => UserKind::Bot,
            _ => UserKind::Human,
        };
        Self { id: user.id.to_string(), name: user.username.clone(), kind }
    }
}

#[derive(Deserialize)]
pub struct Member {
    pub user: User,
}

#[derive(Deserialize)]
pub struct Channel {
    pub id: ChannelId,
    #[serde(rename = "type")]
    pub kind: ChannelType,
    pub name: Option<String>,
    pub guild_id: Option<GuildId>,
    /// The channel of a thread, or the category of a channel.
    pub parent_id: Option<ChannelId>,
    pub last_message_id: Option<MessageId>,
    #[serde(default)]
    pub recipients: Vec<User>,
    /// The creator of a thread.
    pub owner_id: Option<UserId>,
    #[serde(default)]
    pub permission_overwrites: Vec<Overwrite>,
}

#[derive(Deserialize)]
pub struct Overwrite {
    /// The ID of a role or of a user.
    pub id: RoleId,
    pub allow: Permissions,
    pub deny: Permissions,
}

#[derive(Deserialize)]
pub struct Role {
    pub id: RoleId,
    #[serde(default)]
    pub permissions: Permissions,
    #[serde(default)]
    pub tags: Value,
}

#[derive(Deserialize)]
pub struct Message {
    pub id: MessageId,
    pub channel_id: ChannelId,
    /// Only gateway events have `guild_id` and `channel_type`.
    pub guild_id: Option<GuildId>,
    pub channel_type: Option<ChannelType>,
    pub author: User,
    pub webhook_id: Option<WebhookId>,
    #[serde(rename = "type")]
    pub kind: MessageType,
    pub timestamp: serenity::model::Timestamp,
    pub edited_timestamp: Option<serenity::model::Timestamp>,
    /// Only the history has this field.
    #[serde(default)]
    pub reactions: Vec<Value>,
    pub message_reference: Option<Reference>,
    pub referenced_message: Option<Box<Message>>,
    #[serde(default)]
    pub message_snapshots: Vec<Snapshot>,
    #[serde(flatten)]
    pub body: Body,
}

impl Message {
    /// Discord generates the notices of pins, joins and new threads with a user as their author.
    pub fn is_system_message(&self) -> bool {
        use MessageType::{ChatInputCommand, ContextMenuCommand, InlineReply, Regular};
        !matches!(self.kind, Regular | InlineReply | ChatInputCommand | ContextMenuCommand)
    }

    /// Yields the message's own body, then those of the messages that it forwards.
    pub fn iter_bodies(&self) -> impl Iterator<Item = &Body> {
        [&self.body].into_iter().chain(self.message_snapshots.iter().map(|snapshot| &snapshot.message))
    }
}

#[derive(Deserialize)]
pub struct Reference {
    pub message_id: Option<MessageId>,
}

#[derive(Deserialize)]
pub struct Snapshot {
    pub message: Body,
}

/// The fields that a message and a forwarded snapshot have in common.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Body {
    pub content: String,
    pub flags: MessageFlags,
    pub mentions: Vec<User>,
    pub mention_roles: Vec<RoleId>,
    pub attachments: Vec<Attachment>,
    pub embeds: Vec<Value>,
    pub components: Value,
    pub sticker_items: Vec<Value>,
    pub poll: Value,
    pub activity: Value,
    pub shared_client_theme: Value,
}

#[derive(Deserialize)]
pub struct Attachment {
    pub id: AttachmentId,
    pub filename: String,
    pub title: Option<String>,
    pub description: Option<String>,
    pub content_type: Option<String>,
    pub size: u64,
    pub url: String,
}

#[derive(Deserialize)]
pub struct Reaction {
    pub user_id: UserId,
    pub channel_id: ChannelId,
    pub guild_id: Option<GuildId>,
    pub message_id: MessageId,
    pub message_author_id: Option<UserId>,
    pub member: Option<Member>,
    pub emoji: ReactionType,
}

#[derive(Deserialize)]
pub struct Interaction {
    pub id: String,
    pub application_id: Option<ApplicationId>,
    /// A secret: it authorizes sending messages as the bot for 15 minutes.
    pub token: String,
    #[serde(rename = "type")]
    pub kind: InteractionType,
    pub channel_id: Option<String>,
    pub guild_id: Option<GuildId>,
    pub member: Option<Member>,
    pub user: Option<User>,
    #[serde(default)]
    pub data: Value,
}

impl Interaction {
    pub fn user(&self) -> Option<&User> {
        self.member.as_ref().map(|member| &member.user).or(self.user.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn get_last_id_before_uses_discord_epoch() {
        // The example from Discord's API reference.
        let (id, created_at) = (175_928_847_299_117_063, Timestamp(1_462_015_105_796));
        assert!(get_last_id_before(created_at) < id && id <= get_last_id_before(Timestamp(created_at.0 + 1)));
        assert_eq!([Timestamp(0), Timestamp(i64::MAX)].map(get_last_id_before), [0, u64::MAX - 1]);
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn parse_id_accepts_only_canonical_form(text in "[+0 ]?[0-9]{0,21}[/: ]?") {
            prop_assert!(parse_id::<ChannelId>(&text, "channel").ok().is_none_or(|id| id.to_string() == text));
        }
    }
}
