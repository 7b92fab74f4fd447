//! The Telegram adapter, which uses the Bot API.
//!
//! Inbound: `poll` → `update` → `content` → `formatting`, then `merge`. Outbound: `send` → `entities`. Every request goes through `api`.

mod api;
mod commands;
mod content;
mod diagnostics;
mod entities;
mod formatting;
mod mentions;
mod merge;
mod poll;
mod send;
mod update;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::Deserialize;
use sluice_core::Diagnostic;
use sluice_core::chat::{
    Action, Adapter, AdapterError, AuthorizedAttachment, AuthorizedChat, BotIdentity, ChatAddress, ChatScope,
    Credential, Download, NoCommand, NoFlags, Platform, PlatformClock, Profile, RichText, UpdateSink, http,
};
use sluice_core::state::StateDir;
use sluice_core::state::env::Env;
use teloxide::payloads::GetMe;

use crate::api::Api;
use crate::poll::ConflictTracker;

pub struct Telegram {
    api: Api,
    conflicts: ConflictTracker,
    /// Written by the official plugin, which shares the state directory.
    plugin_pid_file: PathBuf,
}

impl Platform for Telegram {
    const PROFILE: Profile = Profile {
        name: "telegram",
        title: "Telegram",
        about: "Connects paired Telegram users to a Claude Code session",
        examples: "\
Examples:
  sluice-telegram setup                       save the token, pair a sender and install the plugin
  sluice-telegram doctor                      diagnose why messages do not arrive
  sluice-telegram access pair k7m2xq          allow the sender who received this pairing code
  sluice-telegram access group add -1001234   enable a group for the paired senders
  sluice-telegram log                         list received and rejected messages",
        credentials: &[Credential {
            variable: api::TOKEN_VARIABLE,
            source: "Send /newbot to https://t.me/BotFather to get one.",
        }],
        is_id: |id| id.parse::<i64>().is_ok_and(|number| number.to_string() == id),
        command_prefix: '/',
        max_text_length: entities::MAX_TEXT_LENGTH,
        max_upload_bytes: 50 << 20,
        max_download_bytes: 20 << 20,
        supports_markdown_v2: true,
        supports_quotes: true,
        send_interval: (Duration::from_secs(1), Duration::from_secs(3)),
        edit_interval: (Duration::from_millis(1100), Duration::from_millis(3100)),
        typing_interval: Duration::from_secs(4),
    };

    type Flags = NoFlags;
    type Command = NoCommand;

    fn create_adapter(_: &NoFlags, state: &StateDir, env: &Env) -> Result<Arc<dyn Adapter>> {
        let plugin_pid_file = state.path().join("bot.pid");
        Ok(Arc::new(Self { api: Api::new(env)?, conflicts: ConflictTracker::default(), plugin_pid_file }))
    }

    async fn run_command(command: NoCommand, _: StateDir) -> Result<()> {
        match command {}
    }
}

#[async_trait]
impl Adapter for Telegram {
    fn get_account_id(&self) -> String {
        self.api.bot_id().to_owned()
    }

    fn clock(&self) -> &PlatformClock {
        self.api.http.clock()
    }

    fn fits(&self, text: &RichText) -> bool {
        // The length check bounds the cost of `disable_mentions`.
        text.text.chars().nth(entities::MAX_TEXT_LENGTH).is_none()
            && entities::render_text(&mentions::disable_mentions(text)).is_some()
    }

    /// Drafts exist only in private chats.
    fn supports_streaming(&self, address: &ChatAddress) -> bool {
        !address.chat.starts_with('-')
    }

    async fn get_identity(&self) -> Result<BotIdentity, AdapterError> {
        #[derive(Deserialize)]
        struct Bot {
            id: i64,
            username: String,
        }
        let Bot { id, username } = self.api.call(&GetMe::new()).await?;
        Ok(BotIdentity { id: id.to_string(), link: format!("https://t.me/{username}"), handle: username })
    }

    async fn listen(&self, sink: &dyn UpdateSink) -> Result<Infallible, AdapterError> {
        tokio::select! {
            result = poll::poll_updates(&self.api, &self.conflicts, sink) => result,
            never = commands::register_commands(&self.api) => match never {},
        }
    }

    /// The ID of a private chat is its user's ID. Every other chat has a negative ID.
    async fn get_chat_scope(&self, address: &ChatAddress) -> Result<ChatScope, AdapterError> {
        let chat_id = address.chat.clone();
        Ok(if chat_id.starts_with('-') { ChatScope::Room(chat_id) } else { ChatScope::Direct(chat_id) })
    }

    async fn open_direct_chat(&self, user_id: &str) -> Result<ChatAddress, AdapterError> {
        // A room ID on the sender allowlist must not cause permission prompts to be sent to that room.
        if user_id.starts_with('-') {
            return Err(AdapterError::Rejected(format!("{user_id} is a room ID, not a user ID")));
        }
        Ok(ChatAddress::new(user_id))
    }

    async fn execute_action(&self, chat: &AuthorizedChat, action: &Action<'_>) -> Result<Option<String>, AdapterError> {
        send::execute_action(&self.api, chat.address(), action).await
    }

    async fn find_sent_messages(
        &self,
        _: &AuthorizedChat,
        _: &Action<'_>,
        _: Duration,
    ) -> Result<Vec<String>, AdapterError> {
        Err(AdapterError::Rejected("Telegram has no nonce, and a bot cannot read a chat's history".into()))
    }

    async fn download_attachment(
        &self,
        file: &AuthorizedAttachment,
        output: &mut Download,
    ) -> Result<(), AdapterError> {
        http::save_response(self.api.download_file(&file.attachment().id).await?, output).await
    }

    async fn run_diagnostics(&self) -> Result<Vec<Diagnostic>, AdapterError> {
        diagnostics::run_diagnostics(&self.api, &self.plugin_pid_file).await
    }
}

/// Makes property tests deterministic.
#[cfg(test)]
fn create_proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[cfg(test)]
#[path = "../../../tests/support/arbitrary_json.rs"]
mod arbitrary_json;

#[cfg(test)]
fn make_test_identity() -> sluice_core::chat::BotIdentity {
    sluice_core::chat::BotIdentity { id: "9".into(), handle: "bot".into(), link: String::new() }
}
