//! Declarative descriptions of how each provider authenticates and identifies a delivery. `auth::verify` applies them.

use std::fmt;

use PreamblePart::{Header, Text, Timestamp};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use sluice_core::sys::random;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    /// A script with a bearer token, whose text is delivered unchanged
    #[default]
    Bearer,
    Github,
    Gitlab,
    /// Gitea and Forgejo
    #[value(alias = "forgejo")]
    #[serde(alias = "forgejo")]
    Gitea,
    Alertmanager,
    Grafana,
    Sentry,
    Pagerduty,
    /// The Events API, slash commands and outgoing webhooks
    Slack,
    /// Standard Webhooks and Svix
    Standard,
}

pub struct SchemeDescription {
    /// Where a request may present the secret itself. Checked first, since it needs no body.
    pub token: Option<TokenLocation>,
    /// The first signature whose headers are all present must be valid.
    pub signatures: &'static [Signature],
    /// The form field that contains the secret in an unsigned request.
    pub token_form_field: Option<&'static str>,
    /// If the body is a form that starts with this field, the signature covers only the decoded value of the field.
    pub signed_form_field: Option<&'static str>,
    /// Headers that identify a delivery and are unchanged in a retry.
    pub delivery_id_headers: &'static [&'static str],
    /// Headers that contain the event type.
    pub event_type_headers: &'static [&'static str],
}

pub enum TokenLocation {
    /// A bearer token or a Basic password.
    Authorization,
    Header(&'static str),
}

/// An HMAC-SHA256 of `preamble` and then the raw body.
pub struct Signature {
    /// May contain several signatures, separated by commas or spaces, during a secret rotation.
    pub header: &'static str,
    pub prefix: &'static str,
    pub encoding: SignatureEncoding,
    pub key_format: KeyFormat,
    pub preamble: &'static [PreamblePart],
}

pub enum SignatureEncoding {
    Hex,
    Base64,
}

pub enum KeyFormat {
    /// The bytes of the secret.
    Verbatim,
    /// The Base64 that follows `whsec_`, decoded.
    Whsec,
}

pub enum PreamblePart {
    Text(&'static str),
    Header(&'static str),
    /// A header with the time of sending, in Unix seconds.
    Timestamp(&'static str),
}

const fn make_hex_signature(
    header: &'static str,
    prefix: &'static str,
    preamble: &'static [PreamblePart],
) -> Signature {
    Signature { header, prefix, encoding: SignatureEncoding::Hex, key_format: KeyFormat::Verbatim, preamble }
}

const fn make_whsec_signature(header: &'static str, preamble: &'static [PreamblePart]) -> Signature {
    Signature { header, prefix: "v1,", encoding: SignatureEncoding::Base64, key_format: KeyFormat::Whsec, preamble }
}

const WEBHOOK_SIGNATURE: Signature = make_whsec_signature(
    "webhook-signature",
    &[Header("webhook-id"), Text("."), Timestamp("webhook-timestamp"), Text(".")],
);
const EMPTY: SchemeDescription = SchemeDescription {
    token: None,
    signatures: &[],
    token_form_field: None,
    signed_form_field: None,
    delivery_id_headers: &[],
    event_type_headers: &[],
};

const BEARER: SchemeDescription =
    SchemeDescription { token: Some(TokenLocation::Authorization), delivery_id_headers: &["idempotency-key"], ..EMPTY };
const GITHUB: SchemeDescription = SchemeDescription {
    signatures: &[make_hex_signature("x-hub-signature-256", "sha256=", &[])],
    delivery_id_headers: &["x-github-delivery"],
    event_type_headers: &["x-github-event"],
    ..EMPTY
};
const GITEA: SchemeDescription = SchemeDescription {
    signatures: &[
        make_hex_signature("x-gitea-signature", "", &[]),
        make_hex_signature("x-forgejo-signature", "", &[]),
        make_hex_signature("x-hub-signature-256", "sha256=", &[]),
    ],
    signed_form_field: Some("payload"),
    delivery_id_headers: &["x-gitea-delivery", "x-forgejo-delivery"],
    event_type_headers: &["x-gitea-event", "x-forgejo-event"],
    ..EMPTY
};
const GITLAB: SchemeDescription = SchemeDescription {
    token: Some(TokenLocation::Header("x-gitlab-token")),
    signatures: &[WEBHOOK_SIGNATURE],
    delivery_id_headers: &["idempotency-key", "webhook-id"],
    ..EMPTY
};
const GRAFANA: SchemeDescription = SchemeDescription {
    token: Some(TokenLocation::Authorization),
    signatures: &[
        make_hex_signature("x-grafana-alerting-signature", "", &[Timestamp("x-grafana-alerting-timestamp"), Text(":")]),
        make_hex_signature("x-grafana-alerting-signature", "", &[]),
    ],
    ..EMPTY
};
const SENTRY: SchemeDescription = SchemeDescription {
    signatures: &[make_hex_signature("sentry-hook-signature", "", &[])],
    delivery_id_headers: &["request-id"],
    event_type_headers: &["sentry-hook-resource"],
    ..EMPTY
};
const PAGERDUTY: SchemeDescription = SchemeDescription {
    signatures: &[make_hex_signature("x-pagerduty-signature", "v1=", &[])],
    delivery_id_headers: &["x-webhook-id"],
    ..EMPTY
};
const SLACK: SchemeDescription = SchemeDescription {
    signatures: &[make_hex_signature(
        "x-slack-signature",
        "v0=",
        &[Text("v0:"), Timestamp("x-slack-request-timestamp"), Text(":")],
    )],
    token_form_field: Some("token"),
    ..EMPTY
};
const STANDARD: SchemeDescription = SchemeDescription {
    signatures: &[
        WEBHOOK_SIGNATURE,
        make_whsec_signature("svix-signature", &[Header("svix-id"), Text("."), Timestamp("svix-timestamp"), Text(".")]),
    ],
    delivery_id_headers: &["webhook-id", "svix-id"],
    ..EMPTY
};

impl Scheme {
    pub fn description(self) -> &'static SchemeDescription {
        match self {
            Self::Bearer | Self::Alertmanager => &BEARER,
            Self::Github => &GITHUB,
            Self::Gitlab => &GITLAB,
            Self::Gitea => &GITEA,
            Self::Grafana => &GRAFANA,
            Self::Sentry => &SENTRY,
            Self::Pagerduty => &PAGERDUTY,
            Self::Slack => &SLACK,
            Self::Standard => &STANDARD,
        }
    }

    /// Whether payloads contain third-party text, so that the sender has an author list.
    pub fn has_authors(self) -> bool {
        matches!(self, Self::Github | Self::Gitlab | Self::Gitea | Self::Slack)
    }

    pub fn generate_secret(self) -> String {
        match self {
            // GitLab accepts this format as both its secret token and its signing token.
            Self::Standard | Self::Gitlab => {
                format!("whsec_{}", BASE64_STANDARD.encode(random::generate_bytes::<32>()))
            }
            _ => random::generate_hex::<24>(),
        }
    }

    /// Returns why no request could be verified with `secret`, if it is invalid.
    pub fn get_secret_error(self, secret: &str) -> Option<&'static str> {
        if secret.is_empty() {
            Some("the secret is empty")
        } else if secret.contains(char::is_control) {
            Some("the secret must be one line of text")
        } else if self == Self::Standard && KeyFormat::Whsec.decode_key(secret).is_none() {
            Some("a Standard Webhooks secret must be `whsec_` followed by Base64")
        } else {
            None
        }
    }
}

impl KeyFormat {
    pub fn decode_key(&self, secret: &str) -> Option<Vec<u8>> {
        match self {
            Self::Verbatim => Some(secret.into()),
            Self::Whsec => SignatureEncoding::Base64.decode(secret.strip_prefix("whsec_").unwrap_or(secret)),
        }
        .filter(|key| !key.is_empty())
    }
}

impl SignatureEncoding {
    pub fn decode(&self, text: &str) -> Option<Vec<u8>> {
        match self {
            Self::Hex => hex::decode(text).ok(),
            Self::Base64 => BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok(),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}
