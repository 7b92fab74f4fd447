//! The authorized senders: `WEBHOOK_TOKEN`, the named senders in `access.json` and, with `--no-auth`, local scripts.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};
use sluice_core::event::authorize::Authorizer;
use sluice_core::model::origin::{Origin, RejectionCode, RejectionReason};
use sluice_core::model::text::parse_listen_host;
use sluice_core::model::time::Timestamp;
use sluice_core::relay::ReplyTarget;
use sluice_core::state::StateDir;
use sluice_core::state::access_file::{JsonFile, LoadResult};
use sluice_core::state::env::Env;
use sluice_core::store::{Store, error};
use sluice_core::{Context, Health};
use subtle::ConstantTimeEq;
use tokio::sync::OnceCell;

use super::credentials::{AccessFile, Credential, DEFAULT_SENDER, LOCAL_SENDER, Policy, is_reserved_name};
use super::headers::parse_authorization_token;
use super::verify::VerifiedBody;
use crate::rejection::Rejection;
use crate::scheme::Scheme;

pub const TOKEN_VARIABLE: &str = "WEBHOOK_TOKEN";
/// A chat ID that starts with this belongs to the sender whose name follows.
pub const SENDER_CHAT_PREFIX: &str = "sender:";

/// Loads the settings, and generates `WEBHOOK_TOKEN` if it is not set.
pub fn load_settings(state: &StateDir) -> Result<Env> {
    Env::load_with_default(state, TOKEN_VARIABLE, || Scheme::Bearer.generate_secret())
}

/// Releases the stored rows of each sender that `file` no longer has.
pub async fn release_removed_senders(store: &Store, state: &StateDir, file: &AccessFile) -> error::Result<()> {
    let state = state.clone();
    let reload = move || {
        let file = state.access_file().exists().then(|| JsonFile::<AccessFile>::new(&state).read())?;
        file.ok().map(|file| file.get_sender_ids())
    };
    store.senders().reconcile(file.get_sender_ids(), reload).await
}

/// Proof that a request was authenticated as this sender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sender {
    name: Arc<str>,
    /// `None` for a reserved name.
    instance_id: Option<Arc<str>>,
    /// The sender may read and answer permission prompts.
    pub is_approver: bool,
    /// The sender has `--reply-to`.
    pub has_reply_target: bool,
}

impl Sender {
    fn from_reserved_name(name: &str) -> Self {
        Self { name: name.into(), instance_id: None, is_approver: false, has_reply_target: false }
    }

    fn from_credential(name: &str, credential: &Credential) -> Self {
        let instance_id = Some(credential.get_instance_id().into());
        Self {
            name: name.into(),
            instance_id,
            is_approver: credential.is_approver(),
            has_reply_target: credential.reply_to.is_some(),
        }
    }

    pub fn from_verified_body(name: &str, credential: &Credential, _: &VerifiedBody) -> Self {
        Self::from_credential(name, credential)
    }

    pub fn is_same_instance(&self, other: &Self) -> bool {
        self.name == other.name && self.instance_id == other.instance_id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn get_default_chat_id(&self) -> String {
        format!("{SENDER_CHAT_PREFIX}{}", self.owner())
    }

    /// Returns a deduplication key for `id` that can't collide with another sender's.
    pub fn make_dedup_key(&self, id: impl AsRef<[u8]>) -> String {
        format!("{}:{}", self.name, hex::encode(&Sha256::digest(id)[..16]))
    }

    /// The owner name for this sender's chats. Local scripts and the default token both belong to the user.
    pub fn owner(&self) -> &str {
        if self.name() == LOCAL_SENDER { DEFAULT_SENDER } else { self.name() }
    }

    pub fn origin(&self) -> Origin {
        Origin { sender: self.name().to_owned(), room: None }
    }

    /// The origin of a stored event. Its `room` is the instance ID, so authorization withholds the event once another
    /// sender has the name.
    pub fn get_event_origin(&self) -> Origin {
        Origin { room: self.instance_id.as_deref().map(str::to_owned), ..self.origin() }
    }

    /// Whether this sender may read a reply in a chat of `owner`, which is `None` for an unclaimed chat.
    pub fn can_read_reply(&self, owner: Option<&str>) -> bool {
        self.name() == DEFAULT_SENDER || owner.unwrap_or(DEFAULT_SENDER) == self.owner()
    }
}

type TokenDigest = [u8; 32];

struct BearerToken {
    digest: TokenDigest,
    sender: Sender,
    /// The expiry time of a token that was rotated.
    expires_at: Option<Timestamp>,
}

pub struct Senders {
    file: Arc<AccessFile>,
    /// Keyed by a hash prefix, so lookup timing reveals no token. The full digest is compared in constant time.
    tokens: HashMap<[u8; 8], BearerToken>,
    /// Set once the store has been reconciled with `file`.
    reconciled: OnceCell<()>,
}

impl Senders {
    /// Only a bearer sender's secret is a token, so no other sender can post to `/` or read `/events`.
    fn new(file: Arc<AccessFile>, default_token: &SecretString) -> Self {
        let bearers =
            file.senders.iter().filter(|(name, entry)| !is_reserved_name(name) && entry.scheme == Scheme::Bearer);
        let named = bearers.flat_map(|(name, credential)| {
            let sender = Sender::from_credential(name, credential);
            credential.list_secrets().map(move |(token, expires_at)| (sender.clone(), token, expires_at))
        });
        let default = (Sender::from_reserved_name(DEFAULT_SENDER), default_token.expose_secret(), None);
        let tokens = named.chain([default]).map(|(sender, token, expires_at)| {
            let (index, digest) = hash_token(token.as_bytes());
            (index, BearerToken { digest, sender, expires_at })
        });
        Self { tokens: tokens.collect(), file, reconciled: OnceCell::new() }
    }

    /// Must succeed before a request reads or writes rows that are keyed by a sender's name.
    pub async fn reconcile_store(&self, context: &Context) -> error::Result<()> {
        let release = || release_removed_senders(&context.store, &context.state, &self.file);
        self.reconciled.get_or_try_init(release).await.copied()
    }

    /// The sender at `/hook/NAME`.
    pub fn find_named_sender(&self, name: &str) -> Option<(String, Arc<Credential>)> {
        let found = self.file.find_sender(name).filter(|(name, _)| !is_reserved_name(name));
        found.map(|(name, credential)| (name.clone(), credential.clone()))
    }

    pub fn has_reply_targets(&self) -> bool {
        self.file.has_reply_targets()
    }

    /// The chat that gets the answers to the events of `origin`, while that sender is authorized.
    pub fn get_reply_target(&self, origin: &Origin) -> Option<ReplyTarget> {
        self.authorize(origin).ok().and(self.file.senders.get(&origin.sender)?.reply_to.clone())
    }

    pub fn check_origin(&self, origin: &Origin) -> Result<(), Rejection> {
        self.authorize(origin).map_err(Rejection::forbidden)
    }

    /// Identifies the sender from `headers`. Doesn't check the policy.
    pub fn authenticate_request(&self, headers: &HeaderMap, no_auth: bool) -> Result<Sender, Rejection> {
        if !headers.contains_key(header::AUTHORIZATION) {
            let make_rejection = || Rejection::invalid_token("missing credential");
            return if no_auth { authenticate_local_request(headers) } else { Err(make_rejection()) };
        }
        let (index, digest) = hash_token(&parse_authorization_token(headers)?.unwrap_or_default());
        let entry = self.tokens.get(&index).filter(|entry| entry.digest.ct_eq(&digest).into());
        let entry = entry.filter(|entry| entry.expires_at.is_none_or(|expires_at| Timestamp::now() < expires_at));
        entry.map(|entry| entry.sender.clone()).ok_or_else(|| Rejection::invalid_token("unknown credential"))
    }
}

/// Rebuilds [`Senders`] when `access.json` changes.
pub struct SenderCache {
    file: JsonFile<AccessFile>,
    default_token: SecretString,
    health: Health,
    senders: Mutex<Option<Arc<Senders>>>,
}

impl SenderCache {
    pub fn new(context: &Context, default_token: SecretString) -> Self {
        let (file, health) = (JsonFile::new(&context.state), context.health.clone());
        Self { file, default_token, health, senders: Mutex::default() }
    }

    pub fn load_senders(&self) -> Result<Arc<Senders>> {
        self.update_cache(self.file.load_cached())
    }

    /// Waits for a save of `access.json` that is in progress.
    pub async fn load_senders_after_save(&self) -> Result<Arc<Senders>> {
        self.update_cache(self.file.load_after_save().await)
    }

    fn update_cache(&self, result: LoadResult<AccessFile>) -> Result<Arc<Senders>> {
        let file = result.into_last_valid(&self.health)?;
        let mut cached = self.senders.lock();
        cached.take_if(|senders| !Arc::ptr_eq(&senders.file, &file));
        Ok(cached.get_or_insert_with(|| Arc::new(Senders::new(file, &self.default_token))).clone())
    }

    pub fn has_approver(&self) -> bool {
        self.file.load_cached().last_valid.is_some_and(|file| file.has_approver())
    }
}

impl Authorizer for Senders {
    fn authorize(&self, origin: &Origin) -> Result<(), RejectionReason> {
        let is_same_instance =
            |credential: &Arc<Credential>| origin.room.as_ref().is_none_or(|id| *id == credential.get_instance_id());
        match self.file.policy {
            Policy::Disabled => Err(RejectionReason::new(
                RejectionCode::PolicyDisabled,
                "the policy is disabled; `sluice-webhook access policy allowlist` enables requests",
            )),
            Policy::Allowlist
                if is_reserved_name(&origin.sender)
                    || self.file.senders.get(&origin.sender).is_some_and(is_same_instance) =>
            {
                Ok(())
            }
            Policy::Allowlist => Err(RejectionReason::SENDER_REMOVED),
        }
    }
}

fn hash_token(token: &[u8]) -> ([u8; 8], TokenDigest) {
    let digest: TokenDigest = Sha256::digest(token).into();
    (std::array::from_fn(|offset| digest[offset]), digest)
}

/// Browsers and tunnels also connect from loopback, so only `headers` distinguish them from a script.
fn authenticate_local_request(headers: &HeaderMap) -> Result<Sender, Rejection> {
    let is_local =
        |host: &Authority| parse_listen_host(host.host()).is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback());
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let cause = if headers.contains_key(header::ORIGIN) {
        "the Origin header indicates a web page"
    } else if headers.keys().any(|name| is_forwarding_header(name.as_str())) {
        "a forwarding header indicates a proxy or tunnel"
    } else if !host.is_some_and(|host| is_local(&host)) {
        "the Host header is not localhost or a loopback address"
    } else {
        return Ok(Sender::from_reserved_name(LOCAL_SENDER));
    };
    let message = format!("this request needs a token even with --no-auth: {cause}");
    Err(Rejection::forbidden(RejectionReason::new(RejectionCode::TokenRequired, message)))
}

/// Header names vary by proxy, as in `X-Original-Forwarded-For` and `Fly-Client-IP`.
fn is_forwarding_header(header: &str) -> bool {
    ["via", "cdn-loop"].contains(&header)
        || ["cf-", "tailscale-", "ngrok-"].iter().any(|prefix| header.starts_with(prefix))
        || ["forwarded", "real-ip", "client-ip", "connecting-ip"].iter().any(|part| header.contains(part))
}
