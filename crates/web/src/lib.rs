//! The web chat: an adapter whose platform is its own page. Each browser is a sender with one direct chat, and each
//! conversation is a thread of that chat.

mod database;
mod http;
mod login;
mod model;
mod settings;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use sluice_core::Diagnostic;
use sluice_core::chat::{
    Action, Adapter, AdapterError, AuthorizedAttachment, AuthorizedChat, BotIdentity, ChatAddress, ChatScope, Download,
    Platform, PlatformClock, Profile, RichText, UpdateSink,
};
use sluice_core::state::StateDir;
use sluice_core::state::env::Env;
use tokio::io::AsyncReadExt;

use crate::database::connection::Database;
use crate::database::messages::{MessageChange, NewMessage};
use crate::http::app::Settings;
use crate::model::{File, MAX_TEXT_LENGTH, convert_buttons, convert_text};
use crate::settings::{BOT_ID, Flags, is_key, parse_allowed_hosts};

pub struct Web {
    settings: Settings,
    database: Database,
    clock: PlatformClock,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a one-time link that pairs a browser, and open it
    Open {
        /// Only print the link
        #[arg(long)]
        no_browser: bool,
    },
}

impl Platform for Web {
    const PROFILE: Profile = settings::PROFILE;
    type Flags = Flags;
    type Command = Command;

    fn create_adapter(flags: &Flags, state: &StateDir, env: &Env) -> Result<Arc<dyn Adapter>> {
        let settings = Settings {
            state: state.clone(),
            address: flags.resolve_address(env)?,
            allowed_hosts: parse_allowed_hosts(env)?,
            banner: env.get("WEB_BANNER"),
        };
        Ok(Arc::new(Self { settings, database: Database::new(state), clock: PlatformClock::default() }))
    }

    async fn run_command(Command::Open { no_browser }: Command, state: StateDir) -> Result<()> {
        login::open_login_link(&state, !no_browser).await
    }

    async fn sync_login_sessions(state: &StateDir) -> Result<()> {
        let database = Database::new(state);
        if database.exists() { database.sync_browsers().await } else { Ok(()) }
    }
}

/// Every database operation is idempotent, so core may repeat it.
fn make_transient_error(error: anyhow::Error) -> AdapterError {
    AdapterError::Transient(format!("{error:#}"))
}

impl Web {
    async fn update_message(
        &self,
        chat: &AuthorizedChat,
        id: &str,
        change: MessageChange,
    ) -> Result<Option<String>, AdapterError> {
        let is_updated = self.database.update_message(chat.address().chat.clone(), id.to_owned(), change).await;
        match is_updated.map_err(make_transient_error)? {
            true => Ok(None),
            false => Err(AdapterError::Rejected(format!("message {id:?} not found"))),
        }
    }
}

#[async_trait]
impl Adapter for Web {
    fn get_account_id(&self) -> String {
        "local".into()
    }

    fn clock(&self) -> &PlatformClock {
        &self.clock
    }

    fn fits(&self, text: &RichText) -> bool {
        text.text.chars().count() <= MAX_TEXT_LENGTH
    }

    async fn get_identity(&self) -> Result<BotIdentity, AdapterError> {
        Ok(BotIdentity { id: BOT_ID.into(), handle: BOT_ID.into(), link: format!("http://{}/", self.settings.address) })
    }

    async fn listen(&self, sink: &dyn UpdateSink) -> Result<Infallible, AdapterError> {
        http::serve(self.settings.clone(), self.database.clone(), sink).await.map_err(make_transient_error)
    }

    async fn get_chat_scope(&self, address: &ChatAddress) -> Result<ChatScope, AdapterError> {
        match is_key(&address.chat) && address.thread.as_deref().is_none_or(is_key) {
            true => Ok(ChatScope::Direct(address.chat.clone())),
            false => Err(AdapterError::Rejected("chat not found".into())),
        }
    }

    async fn open_direct_chat(&self, user_id: &str) -> Result<ChatAddress, AdapterError> {
        Ok(ChatAddress::new(user_id))
    }

    async fn execute_action(&self, chat: &AuthorizedChat, action: &Action<'_>) -> Result<Option<String>, AdapterError> {
        let (nonce, reply_to, text, buttons, files) = match *action {
            Action::Send { text, reply_to, buttons, nonce } => {
                (nonce, reply_to, convert_text(text), buttons, Vec::new())
            }
            Action::Upload { file, reply_to, nonce } => {
                let mut content = Vec::new();
                let result = file.open_reader()?.read_to_end(&mut content).await;
                result.map_err(|error| AdapterError::Rejected(format!("failed to read {}: {error}", file.name)))?;
                let file = File { name: file.name.clone(), content: content.into() };
                (nonce, reply_to, convert_text(&RichText::default()), &[][..], vec![file])
            }
            Action::Edit { message_id, text, buttons } => {
                let change = MessageChange::Content { text: convert_text(text), buttons: convert_buttons(buttons) };
                return self.update_message(chat, message_id, change).await;
            }
            Action::Stream { .. } | Action::EndStream { .. } => {
                return Err(AdapterError::Rejected("the web chat streams by edits".into()));
            }
            Action::React { message_id, emoji } => {
                return self.update_message(chat, message_id, MessageChange::Reaction(emoji.to_owned())).await;
            }
            Action::Typing { message_id, is_active } => {
                return self.update_message(chat, message_id, MessageChange::IsWorking(is_active)).await;
            }
        };
        let message = NewMessage {
            address: chat.address().clone(),
            is_inbound: false,
            dedup_key: nonce.to_owned(),
            at: self.clock.now(),
            text,
            buttons: convert_buttons(buttons),
            files,
            reply_to: reply_to.and_then(|id| id.parse().ok()),
        };
        Ok(Some(self.database.insert_message(message).await.map_err(make_transient_error)?.id.to_string()))
    }

    async fn run_diagnostics(&self) -> Result<Vec<Diagnostic>, AdapterError> {
        let has_browser = self.database.has_paired_browser().await.map_err(make_transient_error)?;
        let suggestion = "Start the channel, then run `sluice-web open`";
        Ok(Vec::from_iter((!has_browser).then(|| Diagnostic::warning("No browser has logged in", suggestion))))
    }

    async fn download_attachment(
        &self,
        file: &AuthorizedAttachment,
        download: &mut Download,
    ) -> Result<(), AdapterError> {
        let stored = self.database.get_file(file.address().chat.clone(), file.attachment().id.clone()).await;
        let stored =
            stored.map_err(make_transient_error)?.ok_or_else(|| AdapterError::Rejected("file not found".into()))?;
        download.save(None, futures_util::stream::iter([Ok(stored.content)])).await
    }
}
