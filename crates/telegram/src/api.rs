//! Bot API requests and error classification.
//!
//! teloxide provides the request types and core's HTTP client sends them. teloxide's client sleeps for ten seconds
//! after a 5xx response, and its response types drop fields that are newer than the library.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::multipart::Form;
use reqwest::{RequestBuilder, Response, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sluice_core::chat::AdapterError::{
    self, ChatMigrated, Fatal, Indeterminate, InvalidFormatting, Rejected, Transient,
};
use sluice_core::chat::http::{self, Http};
use sluice_core::state::env::Env;
use sluice_types::text::sanitize_line;
use teloxide::payloads::GetFile;
use teloxide::requests::Payload;

pub const TOKEN_VARIABLE: &str = "TELEGRAM_BOT_TOKEN";
pub const POLLING_CONFLICT_MESSAGE: &str = "another program is polling this bot, such as the official plugin or Sluice \
    on another machine, and receives some of its messages. Stop that program, or use a separate bot for each";
pub const WEBHOOK_CONFLICT_MESSAGE: &str = "the bot has a webhook registered, so Telegram sends its messages there";

pub struct Api {
    pub http: Http,
    base_url: Url,
    token: SecretString,
}

/// A failed request.
pub struct ApiError {
    /// Set for the failures that a caller handles itself.
    pub code: Option<ErrorCode>,
    error: AdapterError,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ErrorCode {
    /// A `getUpdates` request from another program terminated this one.
    PollingConflict,
    MessageNotModified,
}

impl From<ApiError> for AdapterError {
    fn from(api_error: ApiError) -> Self {
        api_error.error
    }
}

impl From<AdapterError> for ApiError {
    fn from(error: AdapterError) -> Self {
        Self { code: None, error }
    }
}

#[derive(Deserialize)]
struct ResponseBody<T> {
    result: Option<T>,
    error_code: Option<u16>,
    description: Option<String>,
    parameters: Option<ResponseParameters>,
}

#[derive(Default, Deserialize)]
struct ResponseParameters {
    retry_after: Option<f64>,
    migrate_to_chat_id: Option<i64>,
}

impl Api {
    pub fn new(env: &Env) -> Result<Self> {
        // The token becomes part of the URL path, and `status` prints the bot ID that precedes its colon.
        let is_valid_token = |token: &SecretString| {
            token.expose_secret().split_once(':').is_some_and(|(bot_id, secret)| {
                bot_id.parse::<u64>().is_ok()
                    && !secret.is_empty()
                    && secret.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
            })
        };
        let token = env.get_secret(TOKEN_VARIABLE).filter(is_valid_token);
        let token = token.with_context(|| format!("{TOKEN_VARIABLE} is not a bot token: expected 123456789:AAH…"))?;
        let base_url = http::get_api_url(env, "TELEGRAM_API_URL", "https://api.telegram.org")?;
        Ok(Self { http: Http::new(env)?, base_url, token })
    }

    pub fn bot_id(&self) -> &str {
        self.token.expose_secret().split(':').next().unwrap_or_default()
    }

    pub async fn call<T: DeserializeOwned>(&self, payload: &(impl Payload + Serialize)) -> Result<T, ApiError> {
        self.call_with_timeout(payload, http::REQUEST_TIMEOUT).await
    }

    pub async fn call_with_timeout<T: DeserializeOwned, P: Payload + Serialize>(
        &self,
        payload: &P,
        timeout: Duration,
    ) -> Result<T, ApiError> {
        // teloxide names a method `GetMe`; the Bot API documentation names it `getMe`.
        let (initial, suffix) = P::NAME.split_at(1);
        let request = self.build_request(&(initial.to_ascii_lowercase() + suffix)).await?;
        self.send_request(request.json(payload).timeout(timeout)).await
    }

    pub async fn upload_file<T: DeserializeOwned>(&self, method: &str, form: Form) -> Result<T, AdapterError> {
        let request = self.build_request(method).await?;
        Ok(self.send_request(request.multipart(form).timeout(http::TRANSFER_TIMEOUT)).await?)
    }

    pub async fn download_file(&self, file_id: &str) -> Result<Response, AdapterError> {
        #[derive(Deserialize)]
        struct File {
            file_path: Option<String>,
        }
        let File { file_path } = self.call(&GetFile::new(file_id.to_owned().into())).await?;
        let path = file_path.ok_or_else(|| Rejected("Telegram no longer has the file".into()))?;
        let url = format!("{}file/bot{}/{path}", self.base_url, self.token.expose_secret());
        let response = self.http.send(self.http.get_client().await?.get(url).timeout(http::TRANSFER_TIMEOUT)).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let description = status.canonical_reason().unwrap_or_default();
        Err(self.classify_error(status.as_u16(), description, ResponseParameters::default()).into())
    }

    async fn build_request(&self, method: &str) -> Result<RequestBuilder, AdapterError> {
        Ok(self.http.get_client().await?.post(format!("{}bot{}/{method}", self.base_url, self.token.expose_secret())))
    }

    async fn send_request<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, ApiError> {
        let response = self.http.send(request).await?;
        let status = response.status();
        match serde_json::from_str(&http::read_json_text(response).await?) {
            Ok(ResponseBody { result: Some(result), .. }) => Ok(result),
            Ok(ResponseBody { error_code, description: Some(description), parameters, .. }) => Err(self
                .classify_error(error_code.unwrap_or(status.as_u16()), &description, parameters.unwrap_or_default())),
            // The body may be a proxy's error page that quotes the URL, so the error omits it.
            _ if status == 429 => Err(http::make_rate_limit_error(None).into()),
            _ if status == 502 || status == 503 => Err(Transient(format!("Telegram returned HTTP {status}")).into()),
            _ => Err(Indeterminate(format!("unexpected response from the Bot API: HTTP {status}")).into()),
        }
    }

    /// The Bot API distinguishes errors with the same `status` only by `description`. No other function inspects it.
    fn classify_error(&self, status: u16, description: &str, parameters: ResponseParameters) -> ApiError {
        let description = sanitize_line(&description.replace(self.token.expose_secret(), "…"), 300);
        let lowercase_description = description.to_ascii_lowercase();
        let has_text = |text: &str| lowercase_description.contains(text);
        let error = match (status, parameters.migrate_to_chat_id) {
            (_, Some(new_chat_id)) => ChatMigrated(new_chat_id.to_string()),
            (429, _) => http::make_rate_limit_error(parameters.retry_after),
            (401, _) => Fatal(format!(
                "Telegram rejected {TOKEN_VARIABLE} (401 Unauthorized). Send /token to @BotFather and save the new token"
            )),
            (409, _) if has_text("webhook") => Rejected(format!(
                "{WEBHOOK_CONFLICT_MESSAGE}. If the webhook is unused, remove it with the Bot API method deleteWebhook"
            )),
            (409, _) => {
                let error = Transient(POLLING_CONFLICT_MESSAGE.into());
                return ApiError { code: Some(ErrorCode::PollingConflict), error };
            }
            (400, _) if has_text("entit") || has_text("url") => InvalidFormatting(description),
            (502 | 503, _) => Transient(format!("Telegram returned HTTP {status}: {description}")),
            (500.., _) => Indeterminate(format!("Telegram returned HTTP {status}: {description}")),
            _ if has_text("message is not modified") => {
                return ApiError { code: Some(ErrorCode::MessageNotModified), error: Rejected(description) };
            }
            _ if has_text("reaction_invalid") => {
                Rejected("Telegram accepts only a fixed set of reactions, such as 👍 👎 👀 👌 🤔 🔥 🎉 ✍".into())
            }
            _ => Rejected(description),
        };
        error.into()
    }
}
