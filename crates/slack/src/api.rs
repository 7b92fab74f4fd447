//! Web API requests and error classification.
//!
//! slack-morphism provides the request types and core's HTTP client sends them. slack-morphism's client supports
//! neither proxies nor timeouts, and its response types lack fields that authorization needs.

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use reqwest::{Response, Url, header};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sluice_core::chat::http::{self, Http};
use sluice_core::chat::{AdapterError, Upload};
use sluice_core::state::env::Env;
use sluice_types::json::format_redacted_error;

pub const BOT_TOKEN_VARIABLE: &str = "SLACK_BOT_TOKEN";
pub const APP_TOKEN_VARIABLE: &str = "SLACK_APP_TOKEN";
pub const REINSTALL_HINT: &str = "under the app's OAuth & Permissions, and reinstall the app";

pub struct Api {
    pub http: Http,
    base_url: Url,
    bot_token: SecretString,
    app_token: SecretString,
    /// The `X-OAuth-Scopes` header of the last response to a request with the bot token.
    granted_scopes: Mutex<Option<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TokenKind {
    Bot,
    App,
}

/// A failed request.
pub struct ApiError {
    /// Slack's error code, or empty if the response had none.
    pub code: String,
    error: AdapterError,
}

impl From<ApiError> for AdapterError {
    fn from(api_error: ApiError) -> Self {
        api_error.error
    }
}

impl From<AdapterError> for ApiError {
    fn from(error: AdapterError) -> Self {
        Self { code: String::new(), error }
    }
}

#[derive(Deserialize)]
pub struct AuthTestResponse {
    pub user_id: String,
    pub user: String,
    pub team_id: String,
    pub bot_id: Option<String>,
}

impl Api {
    pub fn new(env: &Env) -> Result<Self> {
        let get_token = |variable| env.get_secret(variable).with_context(|| format!("{variable} is not set"));
        let (bot_token, app_token) = (get_token(BOT_TOKEN_VARIABLE)?, get_token(APP_TOKEN_VARIABLE)?);
        let has_format = |token: &SecretString, prefix| {
            let token = token.expose_secret();
            token.starts_with(prefix) && token.bytes().all(|byte| byte.is_ascii_graphic())
        };
        ensure!(
            !(has_format(&bot_token, "xapp-") && has_format(&app_token, "xoxb-")),
            "{BOT_TOKEN_VARIABLE} and {APP_TOKEN_VARIABLE} are swapped: the first must start with xoxb-, the second with xapp-"
        );
        ensure!(
            has_format(&bot_token, "xoxb-"),
            "{BOT_TOKEN_VARIABLE} is not a bot token. Copy the Bot User OAuth Token (xoxb-…) from the app's OAuth & Permissions"
        );
        ensure!(
            has_format(&app_token, "xapp-"),
            "{APP_TOKEN_VARIABLE} is not an app-level token. Generate one (xapp-…) under the app's Basic Information"
        );
        let base_url = http::get_api_url(env, "SLACK_API_URL", "https://slack.com/api")?;
        Ok(Self { http: Http::new(env)?, base_url, bot_token, app_token, granted_scopes: Mutex::default() })
    }

    /// An app-level token has the format `xapp-1-APP_ID-…`, with its secret last.
    pub fn app_id(&self) -> &str {
        let mut fields = self.app_token.expose_secret().split('-').skip(2);
        fields.next().filter(|id| id.starts_with('A') && fields.next().is_some()).unwrap_or("app")
    }

    /// Returns `false` until a response has listed the bot token's scopes.
    pub fn lacks_scope(&self, scope: &str) -> bool {
        self.granted_scopes.lock().as_ref().is_some_and(|scopes| scopes.split(',').all(|name| name.trim() != scope))
    }

    pub async fn call<T: DeserializeOwned>(&self, method: &str, request: &impl Serialize) -> Result<T, ApiError> {
        parse_response(self.post_form(TokenKind::Bot, method, encode_form(request)).await?)
    }

    /// Returns a WebSocket URL that is valid for one connection. Open connections are not affected.
    pub async fn fetch_socket_url(&self) -> Result<String, AdapterError> {
        #[derive(Deserialize)]
        struct Connection {
            url: String,
        }
        let Connection { url } =
            parse_response(self.post_form(TokenKind::App, "apps.connections.open", vec![]).await?)?;
        Ok(url)
    }

    async fn post_form(&self, kind: TokenKind, method: &str, form: Vec<(String, String)>) -> Result<Value, ApiError> {
        let token = if kind == TokenKind::Bot { &self.bot_token } else { &self.app_token };
        let request = self.http.get_client().await?.post(format!("{}{method}", self.base_url));
        let response = self.http.send(request.bearer_auth(token.expose_secret()).form(&form)).await?;
        if let Some(scopes) = get_header(&response, "x-oauth-scopes").filter(|_| kind == TokenKind::Bot) {
            *self.granted_scopes.lock() = Some(scopes.to_owned());
        }
        let (status, json) = (response.status(), http::read_json_text(http::check_retryable_status(response)?).await?);
        let body: Value = serde_json::from_str(&json).unwrap_or_default();
        match body["ok"].as_bool() {
            Some(true) => Ok(body),
            Some(false) => {
                let code = get_identifier(&body["error"]).unwrap_or("no error code");
                Err(ApiError { code: code.into(), error: classify_error(kind, code, get_identifier(&body["needed"])) })
            }
            // The body may be a proxy's error page that quotes the request, so the error omits it.
            None => {
                Err(AdapterError::Indeterminate(format!("unexpected response from the Web API: HTTP {status}")).into())
            }
        }
    }

    /// `url` itself authorizes the upload, so no token is sent.
    pub async fn upload_file(&self, url: &str, file: &Upload) -> Result<(), AdapterError> {
        let request = self.http.get_client().await?.post(url).timeout(http::TRANSFER_TIMEOUT);
        let request = request.header(header::CONTENT_TYPE, "application/octet-stream");
        let request = request.header(header::CONTENT_LENGTH, file.size).body(http::make_upload_body(file)?);
        http::check_success_status(self.http.send(request).await?).map(drop)
    }

    pub async fn download_file(&self, url: &str) -> Result<Response, AdapterError> {
        let url = Url::parse(url).ok().filter(|url| is_trusted_url(url, &self.base_url)).ok_or_else(|| {
            AdapterError::Rejected("the file is hosted outside Slack, and the token is sent only to Slack".into())
        })?;
        // The client removes the token when it follows a redirect to another host.
        let request = self.http.get_client().await?.get(url).bearer_auth(self.bot_token.expose_secret());
        let response = http::check_success_status(self.http.send(request.timeout(http::TRANSFER_TIMEOUT)).await?)?;
        let has_header_prefix =
            |name, prefix| get_header(&response, name).is_some_and(|value| value.to_lowercase().starts_with(prefix));
        if has_header_prefix("content-type", "text/html") && !has_header_prefix("content-disposition", "attachment") {
            return Err(AdapterError::Rejected(format!(
                "Slack sent its login page instead of the file. If the scope files:read is missing, add it {REINSTALL_HINT}"
            )));
        }
        Ok(response)
    }
}

fn is_trusted_url(url: &Url, base_url: &Url) -> bool {
    let is_slack_domain = url.domain().is_some_and(|host| host == "slack.com" || host.ends_with(".slack.com"));
    url.origin() == base_url.origin() || (is_slack_domain && url.scheme() == "https" && url.port().is_none())
}

/// Every method accepts a form whose nested values are JSON, but only some accept a JSON body.
fn encode_form(request: &impl Serialize) -> Vec<(String, String)> {
    let Ok(Value::Object(fields)) = serde_json::to_value(request) else { return Vec::new() };
    let encode_field = |(name, value)| match value {
        Value::Null => None,
        Value::String(text) => Some((name, text)),
        other => Some((name, other.to_string())),
    };
    fields.into_iter().filter_map(encode_field).collect()
}

fn parse_response<T: DeserializeOwned>(body: Value) -> Result<T, ApiError> {
    serde_json::from_value(body).map_err(|error| {
        let cause = format_redacted_error(&error);
        AdapterError::Indeterminate(format!("unexpected response from the Web API: {cause}")).into()
    })
}

/// Returns `value` if it has the syntax of an error code or a scope list. Other text could contain the token.
fn get_identifier(value: &Value) -> Option<&str> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || b"_:,.".contains(&byte);
    value.as_str().filter(|text| text.len() <= 200 && text.bytes().all(is_allowed))
}

fn get_header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn classify_error(kind: TokenKind, code: &str, missing_scope: Option<&str>) -> AdapterError {
    let make_rejection = |message: &str| AdapterError::Rejected(format!("{message} ({code})"));
    match code {
        "missing_scope" if kind == TokenKind::App => AdapterError::Fatal(format!(
            "{APP_TOKEN_VARIABLE} lacks the scope connections:write. Generate a token with it under the app's Basic Information"
        )),
        "missing_scope" => {
            let scope = missing_scope.unwrap_or("for this request");
            make_rejection(&format!("the app lacks the scope {scope}. Add it {REINSTALL_HINT}"))
        }
        "invalid_auth"
        | "not_authed"
        | "token_revoked"
        | "token_expired"
        | "account_inactive"
        | "not_allowed_token_type" => {
            let (variable, suggestion) = match kind {
                TokenKind::Bot => (BOT_TOKEN_VARIABLE, "Reinstall the app, and save its Bot User OAuth Token"),
                TokenKind::App => (APP_TOKEN_VARIABLE, "Generate a new one under the app's Basic Information"),
            };
            AdapterError::Fatal(format!("Slack rejected {variable} ({code}). {suggestion}"))
        }
        "not_in_channel" => make_rejection("the bot is not in that channel. Type /invite there, with the bot's name"),
        "channel_not_found" => make_rejection(
            "conversation not found. If it is a private channel, type /invite there, with the bot's name",
        ),
        "messages_tab_disabled" => {
            make_rejection("direct messages to the app are disabled. Switch on its Messages Tab under App Home")
        }
        "invalid_name" => make_rejection("this workspace has no emoji of that name"),
        "invalid_blocks" | "invalid_blocks_format" | "msg_blocks_too_long" => {
            AdapterError::InvalidFormatting(format!("Slack rejected the formatting ({code})"))
        }
        "ratelimited" | "rate_limited" => http::make_rate_limit_error(None),
        "internal_error" | "fatal_error" | "service_unavailable" | "request_timeout" => {
            AdapterError::Indeterminate(format!("Slack reported a server error ({code})"))
        }
        _ => make_rejection("Slack rejected the request"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_trusted_url_accepts_only_slack_and_configured_origin() {
        let base_url = "http://relay.example:8080/api/".parse().unwrap();
        let is_trusted = |url: &str| is_trusted_url(&url.parse().unwrap(), &base_url);
        assert!(is_trusted("https://files.slack.com/files-pri/T1-F1/a.png"));
        assert!(is_trusted("http://relay.example:8080/files/a"));
        for url in [
            "http://files.slack.com/a",
            "https://files.slack.com:8443/a",
            "https://notslack.com/a",
            "https://files.slack.com.example/a",
            "https://files.slack.com@example.com/a",
            "http://relay.example:8081/a",
        ] {
            assert!(!is_trusted(url), "{url}");
        }
    }
}
