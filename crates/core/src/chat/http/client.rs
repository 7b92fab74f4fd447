//! The HTTP client.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::header::HeaderMap;
use reqwest::redirect::{Action, Attempt, Policy};
use reqwest::{Client, NoProxy, Proxy, RequestBuilder, Response, StatusCode, Url, header};
use tokio::sync::OnceCell;

use crate::chat::http::clock::PlatformClock;
use crate::chat::http::tls::{UNKNOWN_ISSUER_ADVICE, is_unknown_issuer, list_certificate_files, load_certificates};
use crate::chat::model::error::AdapterError;
use crate::model::time::Timestamp;
use crate::state::env::Env;

/// The default total timeout of a request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The total timeout of an upload or a download.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 5;

/// Returns the URL in `variable`, or `default`, with a trailing slash.
pub fn get_api_url(env: &Env, variable: &str, default: &str) -> Result<Url> {
    let text = env.get(variable).unwrap_or_else(|| default.to_owned());
    Url::parse(&format!("{}/", text.trim_end_matches('/')))
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()))
        .with_context(|| format!("{variable} must be a URL such as {default}"))
}

/// Builds its client on first use, because loading the root certificates would delay startup.
pub struct Http {
    client: OnceCell<Client>,
    proxies: Vec<Proxy>,
    certificate_files: Vec<PathBuf>,
    clock: PlatformClock,
}

impl Http {
    pub fn new(env: &Env) -> Result<Self> {
        // Read through `env`, so that the proxy variables also work in `.env`.
        let get_setting = |name: &str| env.get(&name.to_ascii_lowercase()).or_else(|| env.get(name));
        let exceptions = get_setting("NO_PROXY").and_then(|hosts| NoProxy::from_string(&hosts));
        let mut proxies = Vec::new();
        // The first match is used. Like Claude Code, an `https` request falls back to `HTTP_PROXY`.
        for (name, make_proxy) in [
            ("HTTPS_PROXY", Proxy::https as fn(String) -> _),
            ("HTTP_PROXY", Proxy::http),
            ("ALL_PROXY", Proxy::all),
            ("HTTP_PROXY", Proxy::https),
        ] {
            // The original error is discarded because it may quote a password.
            let proxy = get_setting(name).map(make_proxy).transpose();
            let proxy = proxy.map_err(|_| anyhow!("{name} is not a valid proxy URL"))?;
            proxies.extend(proxy.map(|proxy| proxy.no_proxy(exceptions.clone())));
        }
        let certificate_files = list_certificate_files(env);
        Ok(Self { client: OnceCell::new(), proxies, certificate_files, clock: PlatformClock::default() })
    }

    pub fn clock(&self) -> &PlatformClock {
        &self.clock
    }

    pub async fn get_client(&self) -> Result<&Client, AdapterError> {
        let build_client = async || {
            // An error means that a provider is already installed.
            #[expect(deprecated, reason = "ring has no post-quantum key exchange; aws-lc-rs is a much larger C build")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let builder = Client::builder()
                .http1_only()
                .timeout(REQUEST_TIMEOUT)
                .connect_timeout(Duration::from_secs(10))
                // A request on a pooled connection that was silently dropped has an indeterminate result.
                .pool_idle_timeout(Duration::from_secs(30))
                .referer(false)
                .redirect(Policy::custom(check_redirect))
                .no_proxy();
            let builder = self.proxies.iter().cloned().fold(builder, reqwest::ClientBuilder::proxy);
            let paths = self.certificate_files.clone();
            let build = move || builder.tls_certs_merge(paths.iter().flat_map(|path| load_certificates(path))).build();
            tokio::task::spawn_blocking(build)
                .await
                .map_err(|error| AdapterError::Transient(error.to_string()))?
                .map_err(|error| AdapterError::Rejected(format!("failed to set up TLS: {}", format_root_cause(error))))
        };
        self.client.get_or_try_init(build_client).await
    }

    /// Sends `request` and updates the clock from an API response. Any HTTP status is `Ok`.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, AdapterError> {
        let request_time = Timestamp::now();
        let response = request.send().await?;
        let date = response
            .headers()
            .get(header::DATE)
            .filter(|_| is_fresh_api_response(response.status(), response.headers()));
        if let Some(date) = date.and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok()) {
            self.clock.update_offset(request_time, date.into());
        }
        Ok(response)
    }
}

/// Excludes the responses whose `Date` is not the platform's current time: a proxy's error or login page, and a cached
/// response.
fn is_fresh_api_response(status: StatusCode, headers: &HeaderMap) -> bool {
    let is_json =
        headers.get(header::CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    status.is_success() && is_json && !headers.contains_key(header::AGE)
}

/// Follows redirects only from the original origin. reqwest removes the token only from the request that changes
/// hosts, and would send it with a further redirect on the new host.
fn check_redirect(redirect: Attempt) -> Action {
    let visited = redirect.previous();
    let is_original_origin = visited.first().map(Url::origin) == visited.last().map(Url::origin);
    if is_original_origin && visited.len() <= MAX_REDIRECTS { redirect.follow() } else { redirect.stop() }
}

impl From<reqwest::Error> for AdapterError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() {
            Self::Rejected(format_root_cause(error))
        } else if is_unknown_issuer(&error) {
            Self::Transient(format!("the platform's TLS certificate has an unknown issuer. {UNKNOWN_ISSUER_ADVICE}"))
        } else if error.is_connect() {
            Self::Transient(format!("failed to connect to the platform: {}", format_root_cause(error)))
        } else {
            Self::Indeterminate(format!("no response from the platform: {}", format_root_cause(error)))
        }
    }
}

/// Omits the URL, which may contain the token.
fn format_root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    std::iter::successors(Some(&error as &dyn Error), |&error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fresh_successful_json_responses_set_the_clock() {
        for (status, content_type, is_cached, expected) in [
            (StatusCode::OK, "application/json; charset=utf-8", false, true),
            (StatusCode::OK, "application/json", true, false),
            (StatusCode::OK, "text/html", false, false),
            (StatusCode::BAD_GATEWAY, "application/json", false, false),
        ] {
            let mut headers = HeaderMap::from_iter([(header::CONTENT_TYPE, content_type.parse().unwrap())]);
            headers.extend(is_cached.then(|| (header::AGE, header::HeaderValue::from(3600))));
            assert_eq!(is_fresh_api_response(status, &headers), expected, "{status} {content_type} {is_cached}");
        }
    }
}
