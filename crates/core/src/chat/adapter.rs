//! The traits between core and a chat platform. An adapter only translates: core does the authorization, retries,
//! rate limiting and splitting.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::BoxFuture;

use crate::chat::access::authorize::{AuthorizedAttachment, AuthorizedChat, SenderRole};
use crate::chat::http::clock::PlatformClock;
use crate::chat::markdown::RichText;
use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::model::button::Button;
use crate::chat::model::error::AdapterError;
use crate::chat::model::history::{HistoryPage, HistoryQuery};
use crate::chat::model::message::{Message, Update};
use crate::chat::model::profile::{BotIdentity, Profile};
use crate::chat::transfer::download::Download;
use crate::chat::transfer::upload::Upload;
use crate::model::health::Diagnostic;
use crate::model::time::Timestamp;
use crate::state::StateDir;
use crate::state::env::Env;

/// The static part of a chat platform: its properties, command line and constructor.
pub trait Platform: 'static {
    const PROFILE: Profile;
    /// Additional flags of `serve` and `listen`, or [`NoFlags`]. `setup`, `doctor` and `status` use the default value.
    type Flags: clap::Args + Clone + Default + Send + Sync + 'static;
    /// Additional subcommands, or [`NoCommand`].
    type Command: clap::Subcommand;

    /// Must not use the network. Every credential of [`Self::PROFILE`] is set in `env`.
    fn create_adapter(flags: &Self::Flags, state: &StateDir, env: &Env) -> Result<Arc<dyn Adapter>>;

    fn run_command(command: Self::Command, state: StateDir) -> impl Future<Output = Result<()>>;

    /// For a platform that stores login sessions itself: ends those of senders who are no longer paired. Core calls it
    /// before and after each `access` command that changes the rules, whether or not a receiver runs.
    fn sync_login_sessions(_state: &StateDir) -> impl Future<Output = Result<()>> {
        async { Ok(()) }
    }
}

#[derive(Clone, Default, clap::Args)]
pub struct NoFlags {}

#[derive(clap::Subcommand)]
pub enum NoCommand {}

/// A client of a chat platform, for one set of credentials. Each method makes one attempt; core retries.
#[async_trait]
pub trait Adapter: Send + Sync {
    /// Identifies the bot account and names its queue. Must not use the network or reveal a secret.
    fn get_account_id(&self) -> String;

    fn clock(&self) -> &PlatformClock;

    /// Whether `text` fits in one message once rendered. Core splits a text until every part fits.
    fn fits(&self, text: &RichText) -> bool;

    /// Whether [`Action::Stream`] works in `address`. Otherwise core shows a partial answer by editing a message.
    fn supports_streaming(&self, _address: &ChatAddress) -> bool {
        false
    }

    /// Verifies the credentials with the platform.
    async fn get_identity(&self) -> Result<BotIdentity, AdapterError>;

    /// Runs one connection until it fails. Core reconnects with backoff.
    async fn listen(&self, sink: &dyn UpdateSink) -> Result<Infallible, AdapterError>;

    /// Core needs the scope of `address` to authorize sending to it.
    async fn get_chat_scope(&self, address: &ChatAddress) -> Result<ChatScope, AdapterError>;

    async fn open_direct_chat(&self, user_id: &str) -> Result<ChatAddress, AdapterError>;

    /// Returns the message ID if `action` created a message, and the stream ID for [`Action::Stream`].
    async fn execute_action(&self, chat: &AuthorizedChat, action: &Action<'_>) -> Result<Option<String>, AdapterError>;

    /// Returns the IDs that [`Self::execute_action`] may have returned for `action` within the last `age`, had its
    /// response arrived. Core then does not repeat `action`. The default suits a platform that ignores a repeated nonce.
    /// Returns [`AdapterError::Rejected`] if the platform cannot tell.
    async fn find_sent_messages(
        &self,
        _chat: &AuthorizedChat,
        _action: &Action<'_>,
        _age: Duration,
    ) -> Result<Vec<String>, AdapterError> {
        Ok(Vec::new())
    }

    async fn download_attachment(
        &self,
        file: &AuthorizedAttachment,
        download: &mut Download,
    ) -> Result<(), AdapterError>;

    /// Returns messages oldest first, before authorization, or `None` if the platform has no history for bots.
    async fn fetch_history(
        &self,
        _chat: &AuthorizedChat,
        _query: HistoryQuery<'_>,
    ) -> Result<Option<HistoryPage>, AdapterError> {
        Ok(None)
    }

    /// For the recent messages that were sent after `oldest`, returns an edit for each edited one, and the reactions to
    /// those of the bot. The time of a reaction is that of its message. Core removes what it has already received.
    async fn fetch_revisions(&self, _chat: &AuthorizedChat, _oldest: Timestamp) -> Result<Vec<Message>, AdapterError> {
        Ok(Vec::new())
    }

    /// Returns the first message of the thread `chat`, before authorization, or `None` if there is none.
    async fn fetch_thread_root(&self, _chat: &AuthorizedChat) -> Result<Option<Message>, AdapterError> {
        Ok(None)
    }

    /// For `doctor`: finds bot settings on the platform that cause message loss. Must not disturb a running receiver.
    async fn run_diagnostics(&self) -> Result<Vec<Diagnostic>, AdapterError> {
        Ok(Vec::new())
    }
}

/// The destination of the updates of one connection, and an adapter's only access to core.
#[async_trait]
pub trait UpdateSink: Send + Sync {
    fn identity(&self) -> &BotIdentity;

    /// Whether `update` is a message from an authorized sender. Only for skipping work: `submit` authorizes again.
    fn is_authorized(&self, update: &Update) -> bool;

    /// Whether a message with `text` must mention the bot or reply to it: its room requires that, and no pattern matches.
    fn requires_mention(&self, scope: &ChatScope, text: &str) -> bool;

    /// Returns `None` if `sender_id` is not paired.
    fn get_role(&self, sender_id: &str) -> Result<Option<SenderRole>, AdapterError>;

    /// Reports whether another program's connection receives a share of the updates. While it does, core reads the
    /// history before it advances a cursor, and periodically. Call it before [`Self::backfill_history`].
    fn set_connection_shared(&self, is_shared: bool);

    /// Reports to `status` that the connection is established.
    async fn mark_connected(&self);

    /// Reports a problem that causes message loss although the connection works. `None` clears it.
    fn set_warning(&self, problem: Option<&str>);

    /// Reads a small value that is stored for this bot account and shared with later receivers.
    async fn load_state(&self, key: &str) -> Result<Option<String>, AdapterError>;

    async fn save_state(&self, key: &str, value: String) -> Result<(), AdapterError>;

    /// Processes live updates in order, idempotently. Acknowledge them to the platform only after `Ok`, which holds a
    /// short response for each button click.
    async fn submit(&self, updates: Vec<Update>) -> Result<Vec<String>, AdapterError>;

    /// Reads missed messages of every authorized chat through [`Adapter::fetch_history`]. Call it when a connection
    /// opens that may have missed messages, before the first `submit`, and poll the future alongside the connection.
    fn backfill_history(&self) -> BoxFuture<'_, Result<(), AdapterError>>;
}

/// Each `text` satisfies [`Adapter::fits`]. `nonce` is the same for every attempt to send one message.
pub enum Action<'a> {
    Send {
        text: &'a RichText,
        reply_to: Option<&'a str>,
        buttons: &'a [Button],
        nonce: &'a str,
    },
    Upload {
        file: &'a Upload,
        reply_to: Option<&'a str>,
        nonce: &'a str,
    },
    /// Replaces the text and the buttons.
    Edit {
        message_id: &'a str,
        text: &'a RichText,
        buttons: &'a [Button],
    },
    /// Shows a temporary preview of an answer that is being written. Core repeats it at least every 20 seconds.
    Stream {
        /// `None` starts a stream.
        stream_id: Option<&'a str>,
        /// The whole text so far, of any length. It is only ever appended to.
        markdown: &'a str,
        /// The byte length of `markdown` in the stream's last successful action.
        shown_length: usize,
        /// The user whose message is being answered.
        user_id: &'a str,
    },
    /// Removes the preview. Succeeds if it has already been removed.
    EndStream {
        stream_id: &'a str,
    },
    React {
        message_id: &'a str,
        emoji: &'a str,
    },
    /// Shows or hides the indicator that the session is working on a message.
    Typing {
        message_id: &'a str,
        is_active: bool,
    },
}
