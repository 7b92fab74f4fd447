//! Single, authorized attempts of an action, and the settings that shape a message.

use std::fmt::Display;
use std::sync::Arc;

use crate::chat::access::authorize::AuthorizedChat;
use crate::chat::access::rules::{ChunkMode, ReplyToMode};
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::{Action, Adapter};
use crate::chat::markdown::{RichText, SplitOptions, Style, split};
use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::model::error::AdapterError;
use crate::chat::model::profile::Profile;
use crate::model::ids::RelayOriginId;
use crate::state::StateDir;
use crate::state::access_file::wait_for_save;
use crate::store::QueueStore;

pub(super) struct ActionExecutor {
    pub profile: &'static Profile,
    pub adapter: Arc<dyn Adapter>,
    pub access: Arc<AccessSource>,
    pub state: StateDir,
    pub store: QueueStore,
}

impl ActionExecutor {
    pub async fn authorize_chat(&self, address: &ChatAddress) -> Result<AuthorizedChat, AdapterError> {
        let scope = self.adapter.get_chat_scope(address).await.map_err(|error| match error {
            AdapterError::Rejected(reason) => make_authorization_error(address, reason),
            error => error,
        })?;
        self.check_rules(address, scope).await
    }

    async fn check_rules(&self, address: &ChatAddress, scope: ChatScope) -> Result<AuthorizedChat, AdapterError> {
        wait_for_save(&self.state).await;
        let result = self.access.get_rules()?.authorize_chat(address.clone(), scope);
        result.map_err(|reason| make_authorization_error(address, reason))
    }

    /// Authorizes again, because `chat` may predate a long delay. Follows a migrated room.
    pub async fn execute_action(
        &self,
        chat: &AuthorizedChat,
        action: &Action<'_>,
    ) -> Result<Option<String>, AdapterError> {
        let execute = async || {
            self.adapter.execute_action(&self.check_rules(chat.address(), chat.scope().clone()).await?, action).await
        };
        match execute().await {
            Err(AdapterError::ChatMigrated(new_id)) => {
                self.access.migrate_room(&self.store, chat.address().chat.clone(), new_id).await?;
                execute().await
            }
            result => result,
        }
    }

    /// Splits `text` into parts that each leave `reserved_length` characters free.
    pub fn split_text<'a>(&'a self, text: &'a RichText, reserved_length: usize) -> impl Iterator<Item = RichText> + 'a {
        let access = self.access.get_rules().unwrap_or_default();
        let platform_limit = self.profile.max_text_length - reserved_length;
        let options = SplitOptions {
            max_length: access.text_chunk_limit.map_or(platform_limit, |limit| limit.clamp(1, platform_limit)),
            split_anywhere: access.chunk_mode == Some(ChunkMode::Length),
        };
        let placeholder = RichText::styled("x".repeat(reserved_length), Style::Italic);
        split(text, options, move |part| {
            self.adapter.fits(part)
                && (reserved_length == 0 || self.adapter.fits(&part.clone().join("\n\n", placeholder.clone())))
        })
    }

    pub fn should_quote(&self, part_index: usize) -> bool {
        match self.access.get_rules().ok().and_then(|access| access.reply_to_mode).unwrap_or_default() {
            ReplyToMode::Off => false,
            // Without quotes, `reply_to` selects a thread, and all parts of a reply belong in it.
            ReplyToMode::First => part_index == 0 || !self.profile.supports_quotes,
            ReplyToMode::All => true,
        }
    }

    /// Returns the ID of the message that starts the thread of `origin` in `chat`, if one was sent.
    pub async fn find_thread_root(
        &self,
        chat: &AuthorizedChat,
        origin: Option<RelayOriginId>,
    ) -> Result<Option<String>, AdapterError> {
        let Some(id) = origin else { return Ok(None) };
        let origin = self.store.relay_origins().find_origin(id).await?;
        Ok(origin
            .filter(|origin| origin.chat_address == chat.address().to_string())
            .and_then(|origin| origin.root_message))
    }
}

fn make_authorization_error(address: &ChatAddress, reason: impl Display) -> AdapterError {
    AdapterError::Rejected(format!("sending to chat {:?} is not allowed: {reason}", address.to_string()))
}
