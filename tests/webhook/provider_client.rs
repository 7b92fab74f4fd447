//! Signs and posts requests as each provider does, with code that is independent of the verifier.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::RequestBuilder;
use serde_json::Value;
use sha2::Sha256;
use sluice_host::event::Event;

use super::{WebhookFixture, send_request};
use crate::support::Session;

pub const SCHEMES: [&str; 9] =
    ["github", "gitlab", "gitea", "alertmanager", "grafana", "sentry", "pagerduty", "slack", "standard"];

/// A sender that is named after its scheme.
pub struct ProviderClient<'a> {
    webhook: &'a WebhookFixture,
    pub scheme: &'static str,
    pub secret: String,
}

impl WebhookFixture {
    pub async fn add_provider(&self, scheme: &'static str, rules: &[&str]) -> ProviderClient<'_> {
        let secret = self.run(&[&["access", "add", scheme, "--scheme", scheme], rules].concat()).await;
        ProviderClient { webhook: self, scheme, secret }
    }
}

impl ProviderClient<'_> {
    pub fn with_secret(&self, secret: &str) -> Self {
        Self { secret: secret.into(), ..*self }
    }

    pub fn post_unsigned(&self) -> RequestBuilder {
        self.webhook.post_unauthenticated(&format!("/hook/{}", self.scheme))
    }

    pub fn post(&self, kind: &str, body: impl ToString) -> RequestBuilder {
        self.post_with_id(&fastrand::u64(..).to_string(), get_unix_time(), kind, &body.to_string())
    }

    pub fn post_with_id(&self, id: &str, time: u64, kind: &str, body: &str) -> RequestBuilder {
        let hex = |preamble: &str| hex::encode(compute_hmac(self.secret.as_bytes(), &format!("{preamble}{body}")));
        let request = self.post_unsigned().body(body.to_owned());
        match self.scheme {
            "github" => request
                .header("X-Hub-Signature-256", format!("sha256={}", hex("")))
                .header("X-GitHub-Event", kind)
                .header("X-GitHub-Delivery", id),
            "gitlab" => request.header("X-Gitlab-Token", &self.secret).header("Idempotency-Key", id),
            "gitea" => request
                .header("X-Gitea-Signature", hex(""))
                .header("X-Gitea-Event", kind)
                .header("X-Gitea-Delivery", id),
            "alertmanager" => request.basic_auth("alertmanager", Some(&self.secret)),
            "grafana" => request
                .header("X-Grafana-Alerting-Signature", hex(&format!("{time}:")))
                .header("X-Grafana-Alerting-Timestamp", time),
            "sentry" => request
                .header("Sentry-Hook-Signature", hex(""))
                .header("Sentry-Hook-Resource", kind)
                .header("Request-ID", id),
            "pagerduty" => {
                request.header("X-PagerDuty-Signature", format!("v1=00,v1={}", hex(""))).header("X-Webhook-Id", id)
            }
            "slack" => request
                .header("X-Slack-Signature", format!("v0={}", hex(&format!("v0:{time}:"))))
                .header("X-Slack-Request-Timestamp", time),
            _ => self.post_standard_webhook("webhook", id, time, body),
        }
    }

    /// `header_prefix` is `webhook` or `svix`.
    pub fn post_standard_webhook(&self, header_prefix: &str, id: &str, time: u64, body: &str) -> RequestBuilder {
        let key = BASE64_STANDARD.decode(self.secret.strip_prefix("whsec_").unwrap()).unwrap();
        let signature = BASE64_STANDARD.encode(compute_hmac(&key, &format!("{id}.{time}.{body}")));
        self.post_unsigned()
            .header(format!("{header_prefix}-id"), id)
            .header(format!("{header_prefix}-timestamp"), time)
            .header(format!("{header_prefix}-signature"), format!("v1,AAAA v1a,AAAA v1,{signature}"))
            .body(body.to_owned())
    }

    /// Posts `body`, and returns the event that it must produce.
    pub async fn deliver(&self, session: &mut Session, kind: &str, body: &Value) -> Event {
        let (status, text) = send_request(self.post(kind, body)).await;
        let response: Value = serde_json::from_str(&text).unwrap();
        let is_new_event = status == 200 && response["event_id"].is_string() && response["duplicate"].is_null();
        // On a busy machine the response deadline can pass first. The event is stored nevertheless.
        assert!(is_new_event || response["error"] == "the event is not stored yet", "{status}: {response}");
        session.receive_event().await
    }
}

pub fn compute_hmac(key: &[u8], text: &str) -> Vec<u8> {
    Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(text).finalize().into_bytes().to_vec()
}

pub fn get_unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

pub fn read_payload_file(event: &Event) -> String {
    fs::read_to_string(&event.meta["payload_path"]).unwrap()
}

/// Everything that the model can read of `event`.
pub fn render_with_payload(event: &Event) -> String {
    sluice_host::event::render_tag(event, "webhook", None) + &read_payload_file(event)
}
