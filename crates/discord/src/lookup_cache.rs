//! Cached lookups of what gateway events omit: a thread's room, a direct chat's user, and the bot's role and permissions.
//!
//! Each is fetched on first use. Only the permissions ever change.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::json;
use serenity::model::prelude::{ChannelId, ChannelType, GuildId, MessageId, RoleId, UserId};
use sluice_core::chat::{AdapterError, BotIdentity, Cache, ChatAddress, ChatScope};
use tokio::sync::OnceCell;

use crate::api::{Api, Route};
use crate::{application, model, permissions};

/// serenity has no variant for this type.
const MEDIA_FORUM: ChannelType = ChannelType::Unknown(16);
const PERMISSIONS_TTL: Duration = Duration::from_secs(60);

/// A `Forum` is a room whose messages are all in threads. A thread `is_own` if the bot created it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelKind {
    Direct(UserId),
    Room { guild_id: GuildId, room_id: ChannelId },
    Forum { guild_id: GuildId, room_id: ChannelId },
    Thread { guild_id: GuildId, room_id: ChannelId, is_own: bool },
}

impl ChannelKind {
    fn from_channel(channel: &model::Channel, bot_id: UserId) -> Option<Self> {
        Some(match (channel.kind, channel.guild_id) {
            (ChannelType::Private, _) => Self::Direct(channel.recipients.first()?.id),
            (ChannelType::Forum | MEDIA_FORUM, guild_id) => Self::Forum { guild_id: guild_id?, room_id: channel.id },
            (kind, guild_id) if is_thread(kind) => Self::Thread {
                guild_id: guild_id?,
                room_id: channel.parent_id?,
                is_own: channel.owner_id == Some(bot_id),
            },
            (_, guild_id) => Self::Room { guild_id: guild_id?, room_id: channel.id },
        })
    }

    /// The bot's own thread shares the address of the mention at which it starts. Any other channel has its own ID.
    pub fn to_address(self, channel_id: ChannelId) -> ChatAddress {
        match self {
            Self::Thread { room_id, is_own: true, .. } => {
                ChatAddress { chat: room_id.to_string(), thread: Some(channel_id.to_string()) }
            }
            _ => ChatAddress::new(channel_id.to_string()),
        }
    }

    pub fn to_scope(self) -> ChatScope {
        match self {
            Self::Direct(user_id) => ChatScope::Direct(user_id.to_string()),
            Self::Room { room_id, .. } | Self::Forum { room_id, .. } | Self::Thread { room_id, .. } => {
                ChatScope::Room(room_id.to_string())
            }
        }
    }

    pub fn guild_id(self) -> Option<GuildId> {
        match self {
            Self::Direct(_) => None,
            Self::Room { guild_id, .. } | Self::Forum { guild_id, .. } | Self::Thread { guild_id, .. } => {
                Some(guild_id)
            }
        }
    }
}

pub fn is_thread(kind: ChannelType) -> bool {
    matches!(kind, ChannelType::NewsThread | ChannelType::PublicThread | ChannelType::PrivateThread)
}

pub struct LookupCache {
    api: Arc<Api>,
    identity: OnceCell<BotIdentity>,
    channel_kinds: Cache<ChannelId, ChannelKind>,
    direct_chats: Cache<UserId, ChannelId>,
    is_bot_role: Cache<RoleId, bool>,
    /// Whether the bot may create threads in each channel, and when that was checked.
    thread_permissions: Cache<ChannelId, (bool, Instant)>,
    /// Each thread's newest message when it was listed. Newer messages arrive through the current connection.
    thread_listings: Cache<ChannelId, MessageId>,
    /// The last known `last_message_id` of each channel. That message may have been deleted.
    last_message_ids: Cache<ChannelId, MessageId>,
}

impl LookupCache {
    pub fn new(api: Arc<Api>) -> Self {
        Self {
            api,
            identity: OnceCell::new(),
            channel_kinds: Cache::default(),
            direct_chats: Cache::default(),
            is_bot_role: Cache::default(),
            thread_permissions: Cache::default(),
            thread_listings: Cache::default(),
            last_message_ids: Cache::default(),
        }
    }

    pub fn bot_id(&self) -> UserId {
        self.api.bot_id
    }

    pub async fn get_identity(&self) -> Result<&BotIdentity, AdapterError> {
        self.identity.get_or_try_init(|| application::fetch_identity(&self.api)).await
    }

    pub async fn get_channel_kind(&self, channel_id: ChannelId) -> Result<ChannelKind, AdapterError> {
        match self.channel_kinds.get(&channel_id) {
            Some(kind) => Ok(kind),
            None => self.cache_channel(&self.fetch_channel(channel_id).await?),
        }
    }

    pub async fn fetch_channel(&self, channel_id: ChannelId) -> Result<model::Channel, AdapterError> {
        self.api.get(Route::get("channels/{}").with(channel_id)).await
    }

    pub fn cache_channel(&self, channel: &model::Channel) -> Result<ChannelKind, AdapterError> {
        let kind = ChannelKind::from_channel(channel, self.api.bot_id).ok_or_else(|| {
            AdapterError::Rejected(format!("channel {} is of a type that bots cannot use", channel.id))
        })?;
        if let Some(message_id) = channel.last_message_id {
            self.last_message_ids.put(channel.id, message_id);
        }
        self.channel_kinds.put(channel.id, kind);
        Ok(kind)
    }

    pub async fn open_direct_chat(&self, user_id: UserId) -> Result<ChannelId, AdapterError> {
        if let Some(channel_id) = self.direct_chats.get(&user_id) {
            return Ok(channel_id);
        }
        let body = json!({ "recipient_id": user_id });
        let channel = self.api.call(Route::post("users/@me/channels"), |post| post.json(&body)).await?;
        self.cache_channel(&channel)?;
        self.direct_chats.put(user_id, channel.id);
        Ok(channel.id)
    }

    /// Finds the bot's managed role in `role_ids`. That role has the bot's name, so users mention it by mistake.
    pub async fn find_bot_role(&self, guild_id: GuildId, role_ids: &[RoleId]) -> Result<Option<RoleId>, AdapterError> {
        if role_ids.iter().all(|id| self.is_bot_role.get(id).is_some()) {
            return Ok(role_ids.iter().copied().find(|id| self.is_bot_role.get(id) == Some(true)));
        }
        let roles: Vec<model::Role> = self.api.get(Route::get("guilds/{}/roles").with(guild_id)).await?;
        let bot_role = roles.iter().find(|role| role.tags["bot_id"] == self.api.bot_id.to_string()).map(|role| role.id);
        for &id in role_ids {
            self.is_bot_role.put(id, Some(id) == bot_role);
        }
        Ok(bot_role.filter(|id| role_ids.contains(id)))
    }

    /// Returns `false` if the lookup fails, so that the mention is still answered.
    pub async fn can_create_thread(&self, guild_id: GuildId, room_id: ChannelId) -> bool {
        if let Some((is_allowed, checked_at)) = self.thread_permissions.get(&room_id)
            && checked_at.elapsed() < PERMISSIONS_TTL
        {
            return is_allowed;
        }
        let result = permissions::check_thread_permissions(&self.api, guild_id, room_id).await;
        result
            .inspect(|&is_allowed| self.thread_permissions.put(room_id, (is_allowed, Instant::now())))
            .unwrap_or(false)
    }

    /// Lists the unarchived threads of `room_id` that may have a message after `after_id`.
    pub async fn list_updated_threads(
        &self,
        guild_id: GuildId,
        room_id: ChannelId,
        after_id: u64,
    ) -> Result<Vec<ChatAddress>, AdapterError> {
        #[derive(Deserialize)]
        struct ActiveThreads {
            threads: Vec<model::Channel>,
        }
        let ActiveThreads { mut threads } = self.api.get(Route::get("guilds/{}/threads/active").with(guild_id)).await?;
        threads.retain(|thread| thread.parent_id == Some(room_id));
        threads.sort_by_key(|thread| thread.id);
        let mut addresses = Vec::new();
        for thread in &threads {
            let kind = ChannelKind::Thread { guild_id, room_id, is_own: thread.owner_id == Some(self.api.bot_id) };
            self.channel_kinds.put(thread.id, kind);
            if let Some(message_id) = thread.last_message_id {
                self.thread_listings.put(thread.id, message_id);
                self.last_message_ids.put(thread.id, message_id);
            }
            addresses.extend((!self.is_thread_up_to_date(thread.id, after_id)).then(|| kind.to_address(thread.id)));
        }
        Ok(addresses)
    }

    /// Whether a listing showed that the thread has no message after `after_id`.
    pub fn is_thread_up_to_date(&self, thread_id: ChannelId, after_id: u64) -> bool {
        self.thread_listings.get(&thread_id).is_some_and(|message_id| message_id.get() <= after_id)
    }

    pub fn has_seen_message_after(&self, channel_id: ChannelId, after_id: u64) -> bool {
        self.last_message_ids.get(&channel_id).is_some_and(|message_id| message_id.get() > after_id)
    }

    /// A listing does not cover the messages that were sent between two connections.
    pub fn clear_thread_listings(&self) {
        self.thread_listings.clear();
    }
}
