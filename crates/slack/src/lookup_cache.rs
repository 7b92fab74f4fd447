//! Cached lookups of what events identify only by ID: the bot, user and channel names, and direct chats.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_core::chat::{AdapterError, BotIdentity, Cache};
use sluice_types::text::sanitize_line;
use tokio::sync::OnceCell;

use crate::api::{Api, AuthTestResponse};
use crate::id::{Names, is_room_id, is_user_id};

/// Names are optional, and Slack expects an acknowledgement within three seconds.
const NAME_LOOKUP_TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_CONCURRENT_LOOKUPS: usize = 4;

pub struct LookupCache {
    api: Arc<Api>,
    /// The bot, and the ID of its workspace.
    identity: OnceCell<(BotIdentity, String)>,
    names: Cache<String, String>,
    /// Maps in both directions between a direct chat's ID and its user's ID.
    direct_chats: Cache<String, String>,
}

#[derive(Deserialize)]
struct ConversationResponse {
    channel: Conversation,
}

#[derive(Deserialize)]
struct Conversation {
    id: String,
    user: Option<String>,
}

impl LookupCache {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, identity: OnceCell::new(), names: Cache::default(), direct_chats: Cache::default() }
    }

    pub async fn get_identity(&self) -> Result<&BotIdentity, AdapterError> {
        Ok(&self.get_identity_and_team().await?.0)
    }

    pub async fn get_team_id(&self) -> Result<&str, AdapterError> {
        Ok(&self.get_identity_and_team().await?.1)
    }

    async fn get_identity_and_team(&self) -> Result<&(BotIdentity, String), AdapterError> {
        let fetch_identity = || async {
            let AuthTestResponse { user_id, user, team_id, .. } = self.api.call("auth.test", &()).await?;
            let link = format!("https://slack.com/app_redirect?app={}&team={team_id}", self.api.app_id());
            Ok((BotIdentity { id: user_id, handle: user, link }, team_id))
        };
        self.identity.get_or_try_init(fetch_identity).await
    }

    /// Returns the names of the users and channels in `ids` that are available within `NAME_LOOKUP_TIMEOUT`. The name
    /// of `bot` is its handle, by which core recognizes a mention.
    pub async fn get_names(&self, bot: &BotIdentity, ids: HashSet<String>) -> Names {
        let is_missing =
            |id: &&String| **id != bot.id && (is_user_id(id) || is_room_id(id)) && self.names.get(*id).is_none();
        let missing_ids: Vec<String> = ids.iter().filter(is_missing).cloned().collect();
        let lookups = stream::iter(missing_ids).map(|id| self.cache_name(id));
        let until_rate_limited = lookups
            .buffer_unordered(MAX_CONCURRENT_LOOKUPS)
            .all(|result| async move { !matches!(result, Err(AdapterError::RateLimited(_))) });
        let _ = tokio::time::timeout(NAME_LOOKUP_TIMEOUT, until_rate_limited).await;
        let names = ids.into_iter().filter_map(|id| self.names.get(&id).map(|name| (id, name)));
        names.chain([(bot.id.clone(), bot.handle.clone())]).collect()
    }

    async fn cache_name(&self, id: String) -> Result<(), AdapterError> {
        let (method, key) = if is_user_id(&id) { ("users.info", "user") } else { ("conversations.info", "channel") };
        let response: Value = self.api.call(method, &json!({ key: id })).await?;
        let object = &response[key];
        let candidates = [&object["profile"]["display_name"], &object["profile"]["real_name"], &object["name"]];
        let name = candidates.into_iter().filter_map(Value::as_str).find(|name| !name.trim().is_empty());
        let name = sanitize_line(name.unwrap_or(&id), 80);
        self.names.put(id, name);
        Ok(())
    }

    pub async fn open_direct_chat(&self, user_id: &str) -> Result<String, AdapterError> {
        if !is_user_id(user_id) {
            return Err(AdapterError::Rejected(format!("{user_id:?} is not a Slack user ID")));
        }
        if let Some(chat_id) = self.direct_chats.get(user_id) {
            return Ok(chat_id);
        }
        let ConversationResponse { channel } =
            self.api.call("conversations.open", &json!({ "users": user_id })).await?;
        self.cache_direct_chat(&channel.id, user_id);
        Ok(channel.id)
    }

    pub async fn get_direct_chat_user(&self, chat_id: &str) -> Result<String, AdapterError> {
        if let Some(user_id) = self.direct_chats.get(chat_id) {
            return Ok(user_id);
        }
        let ConversationResponse { channel } =
            self.api.call("conversations.info", &json!({ "channel": chat_id })).await?;
        let user_id = channel
            .user
            .ok_or_else(|| AdapterError::Rejected(format!("{chat_id} is not a direct chat with one user")))?;
        self.cache_direct_chat(chat_id, &user_id);
        Ok(user_id)
    }

    fn cache_direct_chat(&self, chat_id: &str, user_id: &str) {
        self.direct_chats.put(chat_id.into(), user_id.into());
        self.direct_chats.put(user_id.into(), chat_id.into());
    }
}
