//! The Slack adapter, which uses Socket Mode and the Web API.
//!
//! Inbound: `socket` → `receive` → `event` → `message` → `content` → `markup`, and `history` for missed messages.
//! Outbound: `send` → `blocks` or `stream`. Every request goes through `api`.

mod api;
mod blocks;
mod content;
mod emoji;
mod event;
mod history;
mod id;
mod lookup_cache;
mod manifest;
mod markup;
mod message;
mod receive;
mod send;
mod socket;
mod stream;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use sluice_core::chat::{
    Action, Adapter, AdapterError, AuthorizedAttachment, AuthorizedChat, BotIdentity, ChatAddress, ChatScope,
    Credential, Download, HistoryPage, HistoryQuery, Message, NoFlags, Platform, PlatformClock, Profile, RichText,
    UpdateSink, http,
};
use sluice_core::model::time::Timestamp;
use sluice_core::state::StateDir;
use sluice_core::state::env::Env;
use sluice_core::{Diagnostic, print_line};

use crate::api::Api;
use crate::lookup_cache::LookupCache;
use crate::receive::Receiver;

pub struct Slack {
    api: Arc<Api>,
    lookups: LookupCache,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the manifest from which Slack creates the app
    Manifest {
        /// The name of the app and its bot
        #[arg(long, default_value = "Claude Code", value_parser = manifest::parse_app_name)]
        name: String,
    },
}

impl Platform for Slack {
    const PROFILE: Profile = Profile {
        name: "slack",
        title: "Slack",
        about: "Connects paired Slack users to a Claude Code session",
        examples: "\
Examples:
  sluice-slack manifest                       print the app manifest for https://api.slack.com/apps
  sluice-slack setup                          save the tokens, pair a sender and install the plugin
  sluice-slack doctor                         diagnose why messages do not arrive
  sluice-slack access pair k7m2xq             allow the sender who received this pairing code
  sluice-slack access group add C0123456789   enable a channel for the paired senders
  sluice-slack log                            list received and rejected messages",
        credentials: &[
            Credential {
                variable: api::BOT_TOKEN_VARIABLE,
                source: "Create an app from `sluice-slack manifest` at https://api.slack.com/apps, install it, and \
                         copy its Bot User OAuth Token (xoxb-…).",
            },
            Credential {
                variable: api::APP_TOKEN_VARIABLE,
                source: "Under the app's Basic Information, generate an App-Level Token (xapp-…) with the scope \
                         connections:write.",
            },
        ],
        is_id: |text| id::is_user_id(text) || id::is_room_id(text),
        // Slack's clients intercept messages that start with a slash.
        command_prefix: '!',
        max_text_length: blocks::MAX_TEXT_LENGTH,
        max_upload_bytes: 1 << 30,
        max_download_bytes: 100 << 20,
        supports_markdown_v2: false,
        supports_quotes: false,
        send_interval: (Duration::from_secs(1), Duration::from_secs(1)),
        // `chat.update` allows 50 requests per minute, for all chats together.
        edit_interval: (Duration::from_secs(2), Duration::from_secs(2)),
        // The typing indicator is a reaction, which does not expire.
        typing_interval: Duration::from_secs(300),
    };

    type Flags = NoFlags;
    type Command = Command;

    fn create_adapter(_: &NoFlags, _: &StateDir, env: &Env) -> Result<Arc<dyn Adapter>> {
        let api = Arc::new(Api::new(env)?);
        Ok(Arc::new(Self { lookups: LookupCache::new(api.clone()), api }))
    }

    async fn run_command(Command::Manifest { name }: Command, _: StateDir) -> Result<()> {
        print_line!("{}", serde_json::to_string_pretty(&manifest::build_manifest(&name))?);
        Ok(())
    }
}

#[async_trait]
impl Adapter for Slack {
    /// Slack distributes events across an app's sockets, so there is one receiver for each app.
    fn get_account_id(&self) -> String {
        self.api.app_id().to_owned()
    }

    fn clock(&self) -> &PlatformClock {
        self.api.http.clock()
    }

    fn fits(&self, text: &RichText) -> bool {
        blocks::render_text_block(text).is_some()
    }

    fn supports_streaming(&self, address: &ChatAddress) -> bool {
        address.thread.is_some()
    }

    async fn get_identity(&self) -> Result<BotIdentity, AdapterError> {
        self.lookups.get_identity().await.cloned()
    }

    async fn listen(&self, sink: &dyn UpdateSink) -> Result<Infallible, AdapterError> {
        Receiver::new(&self.api, &self.lookups, sink).run().await
    }

    async fn get_chat_scope(&self, address: &ChatAddress) -> Result<ChatScope, AdapterError> {
        address.thread.as_deref().map(id::parse_message_id).transpose()?;
        match &*address.chat {
            chat_id if id::is_room_id(chat_id) => Ok(ChatScope::Room(chat_id.to_owned())),
            chat_id if id::is_direct_chat_id(chat_id) => {
                self.lookups.get_direct_chat_user(chat_id).await.map(ChatScope::Direct)
            }
            chat_id => Err(AdapterError::Rejected(format!("{chat_id:?} is not a Slack conversation ID"))),
        }
    }

    async fn open_direct_chat(&self, user_id: &str) -> Result<ChatAddress, AdapterError> {
        self.lookups.open_direct_chat(user_id).await.map(ChatAddress::new)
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
        let url = match &file.attachment().source {
            Some(url) => url.clone(),
            None => message::fetch_file_url(&self.api, &file.attachment().id).await?,
        };
        http::save_response(self.api.download_file(&url).await?, output).await
    }

    async fn fetch_history(
        &self,
        chat: &AuthorizedChat,
        query: HistoryQuery<'_>,
    ) -> Result<Option<HistoryPage>, AdapterError> {
        history::fetch_history(&self.api, &self.lookups, chat, query).await.map(Some)
    }

    async fn fetch_revisions(&self, chat: &AuthorizedChat, oldest: Timestamp) -> Result<Vec<Message>, AdapterError> {
        history::fetch_revisions(&self.api, &self.lookups, chat.address(), oldest).await
    }

    async fn fetch_thread_root(&self, chat: &AuthorizedChat) -> Result<Option<Message>, AdapterError> {
        let Some(root_id) = &chat.address().thread else { return Ok(None) };
        let page = history::fetch_history(&self.api, &self.lookups, chat, HistoryQuery::One(root_id)).await?;
        Ok(page.messages.into_iter().find(|message| message.id == *root_id))
    }

    async fn run_diagnostics(&self) -> Result<Vec<Diagnostic>, AdapterError> {
        manifest::run_diagnostics(&self.api).await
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
