//! Verifies that the raw bytes of a request come from a holder of the sender's secret.

use std::time::Duration;

use axum::http::HeaderMap;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use sluice_core::model::origin::{RejectionCode, RejectionReason};
use sluice_core::model::time::Timestamp;
use subtle::ConstantTimeEq;

use super::credentials::Credential;
use super::headers::{get_header, parse_authorization_token};
use crate::rejection::Rejection;
use crate::scheme::{PreamblePart, Signature, TokenLocation};

const TIMESTAMP_TOLERANCE: Duration = Duration::from_mins(5);

/// The credential in a request's headers, or its expected location in the body.
pub enum PresentedCredential {
    /// The request presented the secret itself, so any body is authentic.
    ValidToken,
    Signature(PresentedSignature),
    FormField(&'static str),
}

pub struct PresentedSignature {
    signature: &'static Signature,
    macs: Vec<Vec<u8>>,
    preamble: String,
    timestamp: Option<String>,
}

/// Proof that `body` is from the sender.
pub struct VerifiedBody {
    pub body: Vec<u8>,
    /// A hash of the signed content, which identifies a replay with any delivery ID.
    pub fingerprint: Option<[u8; 32]>,
}

impl PresentedCredential {
    /// Rejects a request that can't be valid with any body, so that its body is never read.
    pub fn from_headers(credential: &Credential, headers: &HeaderMap, now: Timestamp) -> Result<Self, Rejection> {
        let description = credential.scheme.description();
        let token = match description.token {
            Some(TokenLocation::Authorization) => parse_authorization_token(headers)?,
            Some(TokenLocation::Header(name)) => get_header(headers, name).map(|token| token.as_bytes().into()),
            None => None,
        };
        if token.as_ref().is_some_and(|token| matches_secret(credential, token, now)) {
            return Ok(Self::ValidToken);
        }
        let signed =
            description.signatures.iter().find_map(|signature| PresentedSignature::from_headers(signature, headers));
        signed.map(Self::Signature).or(description.token_form_field.map(Self::FormField)).ok_or_else(|| match token {
            Some(_) => Rejection::invalid_credential("invalid token for this sender"),
            None => make_missing_credential_rejection(credential),
        })
    }

    pub fn verify_body(
        self,
        credential: &Credential,
        body: Vec<u8>,
        now: Timestamp,
    ) -> Result<VerifiedBody, Rejection> {
        let signed_field = credential.scheme.description().signed_form_field;
        let body = signed_field.and_then(|field| decode_first_form_field(field, &body)).unwrap_or(body);
        let fingerprint = match self {
            Self::ValidToken => None,
            Self::Signature(signed) => Some(signed.verify_signature(credential, &body, now)?),
            Self::FormField(field) => match form_urlencoded::parse(&body).find(|(name, _)| name == field) {
                Some((_, token)) if matches_secret(credential, token.as_bytes(), now) => None,
                Some(_) => {
                    return Err(Rejection::invalid_credential("no signature, and an invalid form token"));
                }
                None => return Err(make_missing_credential_rejection(credential)),
            },
        };
        Ok(VerifiedBody { body, fingerprint })
    }
}

impl PresentedSignature {
    fn from_headers(signature: &'static Signature, headers: &HeaderMap) -> Option<Self> {
        let (mut preamble, mut timestamp) = (String::new(), None);
        for part in signature.preamble {
            preamble.push_str(match part {
                PreamblePart::Text(text) => text,
                PreamblePart::Header(name) => get_header(headers, name)?,
                PreamblePart::Timestamp(name) => timestamp.insert(get_header(headers, name)?.to_owned()),
            });
        }
        // Standard Webhooks has a comma inside each entry.
        let is_separator = |c: char| c == ' ' || (c == ',' && !signature.prefix.contains(','));
        let entries = get_header(headers, signature.header)?.split(is_separator);
        let macs = entries.filter_map(|entry| signature.encoding.decode(entry.strip_prefix(signature.prefix)?));
        Some(Self { signature, macs: macs.collect(), preamble, timestamp })
    }

    /// Checks the timestamp last, so that `log` reports a clock difference only for an authentic request.
    fn verify_signature(&self, credential: &Credential, body: &[u8], now: Timestamp) -> Result<[u8; 32], Rejection> {
        let mut expected_macs = credential
            .list_valid_secrets(now)
            .filter_map(|secret| Hmac::<Sha256>::new_from_slice(&self.signature.key_format.decode_key(secret)?).ok())
            .map(|mac| mac.chain_update(&self.preamble).chain_update(body).finalize().into_bytes());
        if !expected_macs.any(|mac| self.macs.iter().any(|presented| presented.ct_eq(&mac).into())) {
            return Err(Rejection::invalid_credential("the signature doesn't match")
                .with_detail("both sides need the same secret, and no proxy may modify the body"));
        }
        let is_fresh =
            |sent_at: Timestamp| now.duration_since(sent_at).max(sent_at.duration_since(now)) <= TIMESTAMP_TOLERANCE;
        let is_stale = |seconds: &String| !seconds.parse().map(Timestamp::from_seconds).is_ok_and(is_fresh);
        if self.timestamp.as_ref().is_some_and(is_stale) {
            let message = "the timestamp is stale: over 5 minutes from the local clock";
            return Err(Rejection::unauthorized(RejectionReason::new(RejectionCode::StaleTimestamp, message)));
        }
        Ok(Sha256::new().chain_update(&self.preamble).chain_update(body).finalize().into())
    }
}

fn decode_first_form_field(field: &str, body: &[u8]) -> Option<Vec<u8>> {
    body.strip_prefix(field.as_bytes())?.strip_prefix(b"=")?;
    form_urlencoded::parse(body).next().map(|(_, value)| value.into_owned().into_bytes())
}

/// Compares hashes, so that timing doesn't reveal the length of the secret.
fn matches_secret(credential: &Credential, token: &[u8], now: Timestamp) -> bool {
    let token = Sha256::digest(token);
    credential.list_valid_secrets(now).any(|secret| Sha256::digest(secret).ct_eq(&token).into())
}

fn make_missing_credential_rejection(credential: &Credential) -> Rejection {
    let description = credential.scheme.description();
    let tokens = description.token.iter().map(|token| match token {
        TokenLocation::Authorization => "authorization",
        TokenLocation::Header(name) => name,
    });
    let mut names: Vec<_> = tokens.chain(description.signatures.iter().map(|signature| signature.header)).collect();
    names.dedup();
    let message = format!("missing or incomplete credential in {}", names.join(" or "));
    Rejection::invalid_credential(message)
        .with_detail("configure the secret at the provider. `sluice-webhook access token NAME` prints it")
}

#[cfg(test)]
mod tests {
    use axum::http::{HeaderName, HeaderValue, StatusCode};
    use base64::prelude::{BASE64_STANDARD, Engine};
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;
    use crate::scheme::Scheme;

    /// Uses the test vector of the Standard Webhooks libraries.
    #[test]
    fn timestamp_is_valid_within_five_minutes() {
        let credential = Credential::new(Scheme::Standard, "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw".into());
        let headers = [
            ("webhook-id", "msg_p5jXN8AQM9LWM0D4loKWxJek"),
            ("webhook-timestamp", "1614265330"),
            ("webhook-signature", "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="),
        ];
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        for (skew_seconds, is_valid) in [(0, true), (300, true), (-300, true), (301, false), (-301, false)] {
            let now = Timestamp::from_seconds(1_614_265_330 + skew_seconds);
            let presented = PresentedCredential::from_headers(&credential, &headers, now).unwrap();
            let result = presented.verify_body(&credential, br#"{"test": 2432232314}"#.into(), now);
            assert_eq!(result.is_ok(), is_valid, "{skew_seconds}");
        }
    }

    const SECRET: &str = "whsec_a2V5";
    const NOW: &str = "1800000000";
    const SCHEMES: [Scheme; 8] = [
        Scheme::Gitea,
        Scheme::Github,
        Scheme::Gitlab,
        Scheme::Grafana,
        Scheme::Sentry,
        Scheme::Pagerduty,
        Scheme::Slack,
        Scheme::Standard,
    ];

    type Head = Vec<(&'static str, Vec<u8>)>;

    /// Signs `body` independently of the scheme descriptions. The signature header comes first.
    fn sign_body(scheme: Scheme, body: &[u8]) -> Head {
        let mac = |key: &str, preamble: &str| {
            let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).unwrap();
            mac.chain_update(preamble).chain_update(body).finalize().into_bytes()
        };
        let hex = |preamble: &str| hex::encode(mac(SECRET, preamble));
        let head = match scheme {
            Scheme::Github => vec![("x-hub-signature-256", format!("sha256={}", hex("")))],
            Scheme::Gitea => vec![("x-gitea-signature", hex(""))],
            Scheme::Sentry => vec![("sentry-hook-signature", hex(""))],
            Scheme::Pagerduty => vec![("x-pagerduty-signature", format!("v1={}", hex("")))],
            Scheme::Grafana => vec![
                ("x-grafana-alerting-signature", hex(&format!("{NOW}:"))),
                ("x-grafana-alerting-timestamp", NOW.into()),
            ],
            Scheme::Slack => vec![
                ("x-slack-signature", format!("v0={}", hex(&format!("v0:{NOW}:")))),
                ("x-slack-request-timestamp", NOW.into()),
            ],
            _ => vec![
                ("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(mac("key", &format!("msg.{NOW}."))))),
                ("webhook-id", "msg".into()),
                ("webhook-timestamp", NOW.into()),
            ],
        };
        head.into_iter().map(|(name, value)| (name, value.into())).collect()
    }

    fn is_valid(scheme: Scheme, head: &Head, body: &[u8]) -> bool {
        let (credential, now) = (Credential::new(scheme, SECRET.into()), Timestamp::from_seconds(NOW.parse().unwrap()));
        let pair = |(name, value): &(&'static str, Vec<u8>)| {
            (HeaderName::from_static(name), HeaderValue::from_bytes(value).unwrap())
        };
        let presented = PresentedCredential::from_headers(&credential, &head.iter().map(pair).collect(), now);
        let verified = presented.and_then(|presented| presented.verify_body(&credential, body.into(), now));
        verified.inspect_err(|rejection| assert_eq!(rejection.status, StatusCode::UNAUTHORIZED)).is_ok()
    }

    fn arbitrary_header_value() -> impl Strategy<Value = Vec<u8>> {
        let pieces =
            "sha256= v0= v1= v1, v1a, Bearer Basic Og== whsec_ 00 f = , - + . : é 9223372036854775807 1800000000";
        let bytes: [&[u8]; 3] = [b" ", b"\t", b"\xff"];
        let pieces: Vec<_> = pieces.split(' ').map(str::as_bytes).chain(bytes).collect();
        prop::collection::vec(select(pieces), 0..8).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(crate::proptest_config::make_seeded_config())]

        #[test]
        fn signature_among_others_verifies_only_its_body(
            scheme in select(&SCHEMES),
            mut body in prop::collection::vec(any::<u8>(), 1..80),
            others in ["(v1=00|v1,AAAA|v2,x|junk)?", "(v1=00|v1,AAAA|v2,x|junk)?"],
            (index, flip) in (any::<Index>(), 1..=255u8),
        ) {
            let mut head = sign_body(scheme, &body);
            let comma = if scheme == Scheme::Pagerduty { "," } else { " " };
            head[0].1 = [others[0].as_bytes(), &head[0].1, others[1].as_bytes()].join(comma.as_bytes());
            prop_assert!(is_valid(scheme, &head, &body));
            *index.get_mut(&mut body) ^= flip;
            prop_assert!(!is_valid(scheme, &head, &body));
        }

        #[test]
        fn truncated_signature_is_rejected(scheme in select(&SCHEMES), index in any::<Index>()) {
            let mut head = sign_body(scheme, b"{}");
            // Base64 padding is optional.
            let digits = head[0].1.strip_suffix(b"=").unwrap_or(&head[0].1).len();
            head[0].1.truncate(index.index(digits));
            let is_valid = is_valid(scheme, &head, b"{}");
            prop_assert!(!is_valid);
        }

        #[test]
        fn modified_header_is_rejected(
            scheme in select(&SCHEMES),
            index in any::<Index>(),
            value in arbitrary_header_value(),
            token in arbitrary_header_value(),
        ) {
            let mut head = sign_body(scheme, b"token=");
            let before = std::mem::replace(&mut index.get_mut(&mut head).1, value.clone());
            head.extend([("authorization", token.clone()), ("x-gitlab-token", token)]);
            prop_assert_eq!(is_valid(scheme, &head, b"token="), value.trim_ascii() == before);
        }
    }
}
