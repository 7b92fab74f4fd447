//! The content of `access.json`: the policy, and each named sender's secret and rules. Secrets have no `Debug`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sluice_core::model::time::Timestamp;
use sluice_core::relay::ReplyTarget;
use sluice_core::state::keys::KeySchema;
use sluice_core::store::senders::SenderIds;

use crate::authors::Authors;
use crate::filter::Filter;
use crate::flags::Toggle;
use crate::scheme::Scheme;
use crate::summary::hash_to_hex;

/// The sender that authenticates with `WEBHOOK_TOKEN`.
pub const DEFAULT_SENDER: &str = "default";
/// A local script that `--no-auth` allows.
pub const LOCAL_SENDER: &str = "local";
const RESERVED_NAMES: [&str; 2] = [DEFAULT_SENDER, LOCAL_SENDER];

pub fn is_reserved_name(name: &str) -> bool {
    RESERVED_NAMES.contains(&name)
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AccessFile {
    pub policy: Policy,
    pub senders: BTreeMap<String, Arc<Credential>>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl KeySchema for AccessFile {
    const KNOWN_KEYS: &[(&[&str], &[&str])] = &[
        (&[], &["policy", "senders"]),
        (
            &["senders", "*"],
            &["scheme", "secret", "previous", "events", "authors", "approver", "reply_to", "coalesce", "instance_id"],
        ),
        (&["senders", "*", "previous"], &["secret", "until"]),
    ];
}

impl AccessFile {
    /// Finds `name` in any letter case, and returns it in the file's spelling.
    pub fn find_sender(&self, name: &str) -> Option<(&String, &Arc<Credential>)> {
        let find_ignoring_case = || self.senders.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        self.senders.get_key_value(name).or_else(find_ignoring_case)
    }

    /// The instance ID of every sender. A reserved name is always present, with a constant ID.
    pub fn get_sender_ids(&self) -> SenderIds {
        let named = self.senders.iter().map(|(name, credential)| (name.clone(), credential.get_instance_id()));
        named.chain(RESERVED_NAMES.map(|name| (name.to_owned(), String::new()))).collect()
    }

    pub fn has_approver(&self) -> bool {
        self.senders.values().any(|credential| credential.is_approver())
    }

    pub fn has_reply_targets(&self) -> bool {
        self.senders.values().any(|credential| credential.reply_to.is_some())
    }

    /// Returns an error for each sender whose secret can never verify a request.
    pub fn list_secret_errors(&self) -> impl Iterator<Item = String> {
        self.senders.iter().filter_map(|(name, credential)| {
            let error = credential.scheme.get_secret_error(credential.secret.trim())?;
            Some(format!("sender {name:?} in access.json: {error}. `access rotate` replaces it"))
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Accept requests that have a valid credential
    #[default]
    Allowlist,
    /// Reject all requests, including those that read replies
    Disabled,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(expecting = "a sender: an object with a `secret`")]
pub struct Credential {
    #[serde(default)]
    pub scheme: Scheme,
    pub secret: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<PreviousSecret>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub events: Option<Filter>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authors: Option<Authors>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub approver: bool,
    /// The chat that gets the agent's answers, progress and prompts for this sender's events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<ReplyTarget>,
    /// Overrides the server's `--coalesce`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coalesce: Option<Toggle>,
    /// Distinguishes this sender from an earlier one with the same name. Unchanged when `secret` is rotated.
    #[serde(skip_serializing_if = "Option::is_none")]
    instance_id: Option<String>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// The secret from before a rotation, which remains valid until `until`.
#[derive(Clone, Serialize, Deserialize)]
pub struct PreviousSecret {
    pub secret: String,
    pub until: Timestamp,
}

impl Credential {
    pub fn new(scheme: Scheme, secret: String) -> Self {
        let instance_id = Some(sluice_core::sys::random::generate_hex::<8>());
        Self {
            scheme,
            secret,
            previous: None,
            events: None,
            authors: None,
            approver: false,
            reply_to: None,
            coalesce: None,
            instance_id,
            unknown: Map::new(),
        }
    }

    /// An entry with no `instance_id` is identified by its secret.
    pub fn get_instance_id(&self) -> String {
        self.instance_id.clone().unwrap_or_else(|| hash_to_hex(format!("instance_id {}", self.secret.trim())))
    }

    /// Returns the old secret. The instance id stays the same.
    pub fn replace_secret(&mut self, secret: String) -> String {
        self.instance_id = Some(self.get_instance_id());
        std::mem::replace(&mut self.secret, secret)
    }

    /// Each secret and its expiry time.
    pub fn list_secrets(&self) -> impl Iterator<Item = (&str, Option<Timestamp>)> {
        let previous = self.previous.iter().map(|old| (old.secret.trim(), Some(old.until)));
        previous.chain([(self.secret.trim(), None)]).filter(|(secret, _)| !secret.is_empty())
    }

    /// The secrets that are valid at `now`.
    pub fn list_valid_secrets(&self, now: Timestamp) -> impl Iterator<Item = &str> {
        self.list_secrets().filter(move |(_, until)| until.is_none_or(|until| now < until)).map(|(secret, _)| secret)
    }

    pub fn is_approver(&self) -> bool {
        self.approver && self.scheme == Scheme::Bearer
    }

    pub fn authors(&self) -> Authors {
        self.authors.clone().unwrap_or_else(|| Authors::default_for(self.scheme))
    }
}
