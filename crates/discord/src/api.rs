//! REST API requests and error classification.
//!
//! serenity's builders create the request bodies and core's HTTP client sends them. serenity's client cannot use
//! another base URL without losing its rate limiter.

use std::fmt::Display;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use reqwest::header::{self, HeaderValue};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serenity::model::id::{ChannelId, MessageId, UserId};
use sluice_core::chat::AdapterError;
use sluice_core::chat::http::{self, Http};
use sluice_core::state::env::Env;
use sluice_types::text::sanitize_line;

use crate::model::{Message, parse_id};
use crate::rate_limiter::{BucketKey, RateLimiter};

pub const TOKEN_VARIABLE: &str = "DISCORD_BOT_TOKEN";
pub const API_VERSION: u8 = 10;
/// Discord blocks requests whose user agent does not have this format.
pub const USER_AGENT: &str = concat!("DiscordBot (sluice-discord, ", env!("CARGO_PKG_VERSION"), ")");

pub struct Api {
    pub http: Http,
    pub base_url: Url,
    pub bot_id: UserId,
    token: SecretString,
    rate_limiter: RateLimiter,
}

/// An HTTP method, and a path with `{}` for each argument.
pub struct Route {
    method: Method,
    path: &'static str,
    arguments: Vec<String>,
}

impl Route {
    pub fn new(method: Method, path: &'static str) -> Self {
        Self { method, path, arguments: Vec::new() }
    }

    pub fn get(path: &'static str) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn post(path: &'static str) -> Self {
        Self::new(Method::POST, path)
    }

    pub fn with(mut self, argument: impl Display) -> Self {
        self.arguments.push(argument.to_string());
        self
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorBody {
    code: u32,
    message: String,
    retry_after: Option<f64>,
    global: bool,
}

impl Api {
    pub fn new(env: &Env) -> Result<Self> {
        let (token, bot_id) = env.get_secret(TOKEN_VARIABLE).as_ref().and_then(parse_token).with_context(|| {
            format!(
                "{TOKEN_VARIABLE} is not a bot token: expected three parts separated by dots. The token is on the \
                 application's Bot page, and is neither the client secret nor the public key"
            )
        })?;
        let base_url = http::get_api_url(env, "DISCORD_API_URL", "https://discord.com")?;
        let base_url = base_url.join(&format!("api/v{API_VERSION}"))?;
        Ok(Self { http: Http::new(env)?, base_url, bot_id, token, rate_limiter: RateLimiter::default() })
    }

    pub fn token(&self) -> &str {
        self.token.expose_secret()
    }

    pub async fn get<T: DeserializeOwned>(&self, route: Route) -> Result<T, AdapterError> {
        self.call(route, |request| request).await
    }

    pub async fn fetch_message(&self, channel_id: ChannelId, id: &str) -> Result<Message, AdapterError> {
        self.get(Route::get("channels/{}/messages/{}").with(channel_id).with(parse_id::<MessageId>(id, "message")?))
            .await
    }

    /// Makes one attempt, within the rate limits. `configure` adds the query or the body.
    pub async fn call<T: DeserializeOwned>(
        &self,
        route: Route,
        configure: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<T, AdapterError> {
        let mut authorization =
            HeaderValue::try_from(format!("Bot {}", self.token())).map_err(|_| make_token_error())?;
        authorization.set_sensitive(true);
        let request = configure(self.build_request(&route).await?.header(header::AUTHORIZATION, authorization));
        // The first argument is a channel or guild ID, and each has separate limits.
        let resource = route.arguments.into_iter().next().unwrap_or_default();
        let key = BucketKey { route: format!("{} {}", route.method, route.path), resource };
        let permit = self.rate_limiter.acquire_permit(key).await?;
        let response = self.http.send(request).await?;
        permit.record_headers(response.headers());
        let (status, retry_after) = (response.status(), http::parse_seconds_header(response.headers(), "retry-after"));
        let body = http::read_json_text(response).await?;
        if status.is_success() {
            // serde's error would quote the response, which may contain an unauthorized sender's text.
            return serde_json::from_str(if body.is_empty() { "null" } else { &body })
                .map_err(|_| AdapterError::Indeterminate(format!("unexpected response to {}", route.path)));
        }
        let mut body: ErrorBody = serde_json::from_str(&body).unwrap_or_default();
        body.retry_after = body.retry_after.or(retry_after);
        let error = self.classify_error(status, &body);
        if let AdapterError::RateLimited(delay) = error {
            permit.block_requests(delay, body.global);
        }
        Err(error)
    }

    /// `route` contains the interaction's own token, so the bot's token and rate limits do not apply.
    pub async fn respond_to_interaction(&self, route: Route, body: &impl Serialize) -> Result<(), AdapterError> {
        Ok(self.http.send(self.build_request(&route).await?.json(body)).await?.error_for_status().map(drop)?)
    }

    async fn build_request(&self, route: &Route) -> Result<RequestBuilder, AdapterError> {
        let (mut url, mut arguments) = (self.base_url.clone(), route.arguments.iter());
        let segments = route.path.split('/').map(|segment| match segment {
            "{}" => arguments.next().map_or(segment, String::as_str),
            literal => literal,
        });
        if let Ok(mut path) = url.path_segments_mut() {
            path.extend(segments);
        }
        Ok(self.http.get_client().await?.request(route.method.clone(), url).header(header::USER_AGENT, USER_AGENT))
    }

    fn classify_error(&self, status: StatusCode, body: &ErrorBody) -> AdapterError {
        let message = sanitize_line(&body.message.replace(self.token(), "…"), 200);
        let description = match &*message {
            "" => format!("unexpected response from the Discord API: HTTP {status}"),
            message => format!("Discord returned HTTP {}: {message}", status.as_u16()),
        };
        let suggestion = match (status.as_u16(), body.code) {
            (429, _) => return http::make_rate_limit_error(body.retry_after),
            // Direct chats are being opened too fast. Discord gives no retry delay for this error.
            (_, 40003) => return http::make_rate_limit_error(Some(5.0)),
            (401, _) => return make_token_error(),
            (502 | 503, _) => return AdapterError::Transient(description),
            (500.., _) => return AdapterError::Indeterminate(description),
            (413, _) | (_, 40005) => "The file exceeds Discord's upload limit for this chat",
            (_, 10014) => "Use a Unicode emoji, or a custom emoji as <:name:id>",
            (_, 50001) => "Invite the bot to the server and allow it to view the channel",
            (_, 50013) => "Give the bot's role that permission in the channel",
            (_, 50007 | 50278) => {
                "The user must share a server with the bot and allow direct messages from its members"
            }
            _ => return AdapterError::Rejected(description),
        };
        AdapterError::Rejected(format!("{description}. {suggestion}"))
    }
}

/// Converts the rejection of an optional request to `None`.
pub fn ignore_rejection<T>(result: Result<T, AdapterError>) -> Result<Option<T>, AdapterError> {
    if matches!(result, Err(AdapterError::Rejected(_))) { Ok(None) } else { result.map(Some) }
}

pub fn make_token_error() -> AdapterError {
    AdapterError::Fatal(format!(
        "Discord rejected {TOKEN_VARIABLE}. In the developer portal, choose Reset Token on the Bot page and save the new token"
    ))
}

/// Returns the token without an optional `Bot ` prefix, and the bot ID that its first part encodes in base64.
fn parse_token(value: &SecretString) -> Option<(SecretString, UserId)> {
    let value = value.expose_secret().trim();
    let token = value.strip_prefix("Bot ").unwrap_or(value).trim_start();
    let is_valid_part = |part: &&str| {
        !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    };
    let parts: Vec<&str> = token.split('.').collect();
    if parts.len() != 3 || !parts.iter().all(is_valid_part) {
        return None;
    }
    let bot_id = String::from_utf8(BASE64_STANDARD_NO_PAD.decode(parts[0]).ok()?).ok()?;
    Some((token.into(), parse_id(&bot_id, "bot").ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn parse_token_returns_bot_id_and_rejects_malformed_tokens(id in 1u64.., prefix in "( |Bot |Bot  )?", suffix in r"\.[a-z_-]{6}\.[A-Z0-9]{38}") {
            let token = BASE64_STANDARD_NO_PAD.encode(id.to_string()) + &suffix;
            let (parsed_token, bot_id) = parse_token(&format!("{prefix}{token} ").into()).unwrap();
            prop_assert_eq!((parsed_token.expose_secret(), bot_id.get()), (&*token, id));
            for malformed in [format!("{token}.a"), format!("{token}\na"), token.replace('.', ""), format!("YQ{suffix}")] {
                prop_assert!(parse_token(&malformed.into()).is_none());
            }
        }
    }
}
