//! The Discord adapter, which uses the gateway and the REST API.
//!
//! Inbound: `gateway` → `event` → `receive` → `translate` → `content`, and `history` for missed messages. Outbound:
//! `send` → `threads` and `markup`. Every REST request goes through `api` and `rate_limiter`.

mod api;
mod application;
mod attachment;
mod commands;
mod content;
mod event;
mod gateway;
mod history;
mod interaction;
mod lookup_cache;
mod markup;
mod model;
mod permissions;
mod rate_limiter;
mod receive;
mod send;
mod session;
mod threads;
mod translate;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use sluice_core::Diagnostic;
use sluice_core::chat::{
    Action, Adapter, AdapterError, AuthorizedAttachment, AuthorizedChat, BotIdentity, ChatAddress, ChatScope,
    Credential, Download, HistoryPage, HistoryQuery, Message, NoCommand, NoFlags, Platform, PlatformClock, Profile,
    RichText, UpdateSink, http,
};
use sluice_core::model::time::Timestamp;
use sluice_core::state::StateDir;
use sluice_core::state::env::Env;

use crate::api::Api;
use crate::lookup_cache::LookupCache;
use crate::model::parse_id;
use crate::receive::Receiver;
use crate::session::ReconnectState;

pub struct Discord {
    api: Arc<Api>,
    lookups: LookupCache,
    reconnect_state: ReconnectState,
}

impl Platform for Discord {
    const PROFILE: Profile = Profile {
        name: "discord",
        title: "Discord",
        about: "Connects paired Discord users to a Claude Code session",
        examples: "\
Examples:
  sluice-discord setup                                  save the token, pair a sender and install the plugin
  sluice-discord doctor                                 diagnose why messages do not arrive
  sluice-discord access pair k7m2xq                     allow the sender who received this pairing code
  sluice-discord access group add 846209781206941736    enable a channel for the paired senders
  sluice-discord log                                    list received and rejected messages",
        credentials: &[Credential {
            variable: api::TOKEN_VARIABLE,
            source: "Create an application at https://discord.com/developers/applications, and choose Reset Token on its Bot page.",
        }],
        is_id: |id| parse_id::<u64>(id, "").is_ok(),
        command_prefix: '!',
        max_text_length: markup::MAX_TEXT_LENGTH,
        max_upload_bytes: 20 << 20,
        max_download_bytes: 50 << 20,
        supports_markdown_v2: false,
        supports_quotes: true,
        send_interval: (Duration::from_secs(1), Duration::from_secs(1)),
        edit_interval: (Duration::from_millis(1500), Duration::from_millis(1500)),
        typing_interval: Duration::from_secs(8),
    };

    type Flags = NoFlags;
    type Command = NoCommand;

    fn create_adapter(_: &NoFlags, _: &StateDir, env: &Env) -> Result<Arc<dyn Adapter>> {
        let api = Arc::new(Api::new(env)?);
        Ok(Arc::new(Self { lookups: LookupCache::new(api.clone()), api, reconnect_state: ReconnectState::default() }))
    }

    async fn run_command(command: NoCommand, _: StateDir) -> Result<()> {
        match command {}
    }
}

#[async_trait]
impl Adapter for Discord {
    fn get_account_id(&self) -> String {
        self.api.bot_id.to_string()
    }

    fn clock(&self) -> &PlatformClock {
        self.api.http.clock()
    }

    fn fits(&self, text: &RichText) -> bool {
        markup::render_markup(text).is_ok()
    }

    async fn get_identity(&self) -> Result<BotIdentity, AdapterError> {
        self.lookups.get_identity().await.cloned()
    }

    async fn listen(&self, sink: &dyn UpdateSink) -> Result<Infallible, AdapterError> {
        Receiver { api: &self.api, lookups: &self.lookups, reconnect_state: &self.reconnect_state, sink }.run().await
    }

    async fn get_chat_scope(&self, address: &ChatAddress) -> Result<ChatScope, AdapterError> {
        Ok(self.lookups.get_channel_kind(threads::resolve_channel(&self.lookups, address).await?).await?.to_scope())
    }

    async fn open_direct_chat(&self, user_id: &str) -> Result<ChatAddress, AdapterError> {
        Ok(ChatAddress::new(self.lookups.open_direct_chat(parse_id(user_id, "user")?).await?.to_string()))
    }

    async fn execute_action(&self, chat: &AuthorizedChat, action: &Action<'_>) -> Result<Option<String>, AdapterError> {
        send::execute_action(&self.api, &self.lookups, chat.address(), action).await
    }

    async fn find_sent_messages(
        &self,
        chat: &AuthorizedChat,
        action: &Action<'_>,
        age: Duration,
    ) -> Result<Vec<String>, AdapterError> {
        history::find_sent_messages(&self.api, &self.lookups, chat.address(), action, age).await
    }

    async fn download_attachment(
        &self,
        file: &AuthorizedAttachment,
        output: &mut Download,
    ) -> Result<(), AdapterError> {
        http::save_response(attachment::request_attachment(&self.api, &self.lookups, file).await?, output).await
    }

    async fn fetch_history(
        &self,
        chat: &AuthorizedChat,
        query: HistoryQuery<'_>,
    ) -> Result<Option<HistoryPage>, AdapterError> {
        history::fetch_history(&self.api, &self.lookups, chat.address(), query).await.map(Some)
    }

    async fn fetch_revisions(&self, chat: &AuthorizedChat, oldest: Timestamp) -> Result<Vec<Message>, AdapterError> {
        history::fetch_revisions(&self.api, &self.lookups, chat.address(), oldest).await
    }

    async fn fetch_thread_root(&self, chat: &AuthorizedChat) -> Result<Option<Message>, AdapterError> {
        history::fetch_thread_root(&self.api, &self.lookups, chat.address()).await
    }

    async fn run_diagnostics(&self) -> Result<Vec<Diagnostic>, AdapterError> {
        application::run_diagnostics(&self.api).await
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
