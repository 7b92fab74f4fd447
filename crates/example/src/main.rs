//! A channel for a fictional service that has plain-text direct chats and three methods: `me`, `poll` and `send`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sluice_core::chat::http::{self, Http};
use sluice_core::chat::{
    Action, Adapter, AdapterError, AuthorizedAttachment, AuthorizedChat, BotIdentity, Chat, ChatAddress, ChatScope,
    Credential, Download, Message, NoCommand, NoFlags, Platform, PlatformClock, Profile, RichText, Update, UpdateSink,
    User, UserKind,
};
use sluice_core::model::time::Timestamp;
use sluice_core::state::StateDir;
use sluice_core::state::env::Env;

struct Example {
    http: Http,
    base_url: reqwest::Url,
    token: SecretString,
}

#[derive(Deserialize)]
struct ServiceMessage {
    id: u64,
    from: String,
    at: Timestamp,
    text: String,
}

impl Example {
    /// Makes one attempt. The `AdapterError` variant tells core whether to retry.
    async fn call_method<T: DeserializeOwned>(&self, method: &str, body: Value) -> Result<T, AdapterError> {
        let request = self.http.get_client().await?.post(format!("{}{method}", self.base_url));
        let response = self.http.send(request.bearer_auth(self.token.expose_secret()).json(&body)).await?;
        if response.status() == 401 {
            return Err(AdapterError::Fatal("the service rejected EXAMPLE_TOKEN".into()));
        }
        // serde's error would quote the response, which may contain an unauthorized sender's text.
        serde_json::from_str(&http::read_json_text(http::check_success_status(response)?).await?)
            .map_err(|_| AdapterError::Indeterminate(format!("unexpected response to {method}")))
    }
}

fn translate_message(ServiceMessage { id, from, at, text }: ServiceMessage) -> Update {
    let sender = User { id: from.clone(), name: String::new(), kind: UserKind::Human };
    Message::new(id.to_string(), ChatAddress::new(&*from), ChatScope::Direct(from), sender, at, text).into()
}

impl Platform for Example {
    const PROFILE: Profile = Profile {
        name: "example",
        title: "Example",
        about: "Connects paired Example users to a Claude Code session",
        examples: "",
        credentials: &[Credential { variable: "EXAMPLE_TOKEN", source: "Ask the service's administrator for one." }],
        is_id: |id| id.parse::<u64>().is_ok(),
        command_prefix: '/',
        max_text_length: 1000,
        max_upload_bytes: 0,
        max_download_bytes: 0,
        supports_markdown_v2: false,
        supports_quotes: true,
        send_interval: (Duration::from_secs(1), Duration::from_secs(1)),
        edit_interval: (Duration::from_secs(1), Duration::from_secs(1)),
        typing_interval: Duration::from_secs(5),
    };

    type Flags = NoFlags;
    type Command = NoCommand;

    fn create_adapter(_: &NoFlags, _: &StateDir, env: &Env) -> Result<Arc<dyn Adapter>> {
        let token = env.get_secret("EXAMPLE_TOKEN").context("EXAMPLE_TOKEN is not set")?;
        let base_url = http::get_api_url(env, "EXAMPLE_API_URL", "https://chat.example")?;
        Ok(Arc::new(Self { http: Http::new(env)?, base_url, token }))
    }

    async fn run_command(command: NoCommand, _: StateDir) -> Result<()> {
        match command {}
    }
}

#[async_trait]
impl Adapter for Example {
    fn get_account_id(&self) -> String {
        self.base_url.host_str().unwrap_or_default().into()
    }

    fn clock(&self) -> &PlatformClock {
        self.http.clock()
    }

    fn fits(&self, text: &RichText) -> bool {
        text.to_plain().text.chars().count() <= Self::PROFILE.max_text_length
    }

    async fn get_identity(&self) -> Result<BotIdentity, AdapterError> {
        let (id, handle) = self.call_method("me", json!({})).await?;
        Ok(BotIdentity { id, handle, link: self.base_url.origin().ascii_serialization() })
    }

    async fn listen(&self, sink: &dyn UpdateSink) -> Result<Infallible, AdapterError> {
        let mut acknowledged_id = 0;
        sink.mark_connected().await;
        loop {
            // The service deletes the messages up to `acknowledged_id`, so it advances only after `submit` commits.
            let body = json!({ "acknowledged_id": acknowledged_id });
            let messages: Vec<ServiceMessage> = self.call_method("poll", body).await?;
            let last_id = messages.last().map(|message| message.id);
            sink.submit(messages.into_iter().map(translate_message).collect()).await?;
            acknowledged_id = last_id.unwrap_or(acknowledged_id);
        }
    }

    async fn get_chat_scope(&self, address: &ChatAddress) -> Result<ChatScope, AdapterError> {
        Ok(ChatScope::Direct(address.chat.clone()))
    }

    async fn open_direct_chat(&self, user_id: &str) -> Result<ChatAddress, AdapterError> {
        Ok(ChatAddress::new(user_id))
    }

    async fn execute_action(&self, chat: &AuthorizedChat, action: &Action<'_>) -> Result<Option<String>, AdapterError> {
        // The service has no buttons, so an approver types the verdict.
        let Action::Send { text, .. } = action else {
            return Err(AdapterError::Rejected("Example supports only text messages".into()));
        };
        let body = json!({ "to": chat.address().chat, "text": text.to_plain().text });
        Ok(Some(self.call_method::<u64>("send", body).await?.to_string()))
    }

    async fn download_attachment(&self, _: &AuthorizedAttachment, _: &mut Download) -> Result<(), AdapterError> {
        Err(AdapterError::Rejected("Example does not support attachments".into()))
    }
}

fn main() {
    sluice_core::run::<Chat<Example>>()
}
