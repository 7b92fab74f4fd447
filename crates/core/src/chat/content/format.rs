//! Formats an authorized message as an event.

use std::fmt::Write;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sluice_types::text::sanitize_line;

use crate::chat::access::rules::Access;
use crate::chat::model::address::ChatScope;
use crate::chat::model::message::{Attachment, Message, MessageKind, Quote, UserKind};
use crate::chat::model::profile::BotIdentity;
use crate::event::inbound::{EventOptions, InboundEvent, Priority};
use crate::model::meta::Meta;
use crate::model::routing::RouteTarget;
use crate::store::records::StoredEvent;

const MAX_QUOTE_BYTES: usize = 4_000;
pub const ATTACHMENT_KEY_PREFIX: &str = "attachment_";

/// Attachments, each with the ID of its message.
pub type Attachments = Vec<(String, Attachment)>;

/// The first message of a thread, or the error that prevented reading it.
pub type ThreadRoot = Result<Quote, String>;

/// The data that is stored with a chat event for the tools and for delivery.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EventExtra {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attachments: Attachments,
    /// Detects an edit that changed nothing. A reaction has no fingerprint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
}

impl EventExtra {
    pub fn from_event(event: &StoredEvent) -> Self {
        Self::from_json(event.extra.as_deref())
    }

    fn from_json(json: Option<&str>) -> Self {
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
}

pub fn compute_fingerprint(message: &Message) -> String {
    let files = message.attachments.iter().map(|file| format!("\0{}{:?}", file.kind, file.size));
    hex::encode(&files.fold(Sha256::new_with_prefix(&message.text), Digest::chain_update).finalize()[..8])
}

/// Returns the text of `message` with its annotations and quote, and the attachments of both.
pub fn format_content(message: &Message, access: &Access, bot: &BotIdentity) -> (String, Attachments) {
    format_with_thread_root(message, None, access, bot)
}

fn format_with_thread_root(
    message: &Message,
    thread_root: Option<&ThreadRoot>,
    access: &Access,
    bot: &BotIdentity,
) -> (String, Attachments) {
    let trust = QuoteTrust { access, bot, scope: &message.scope };
    let mut text = match message.kind {
        MessageKind::Reaction => {
            format!("[Reacted with {} to message {}]", sanitize_line(&message.text, 100), message.id)
        }
        MessageKind::Edit => format!("[Edited message {}; it now says:]\n{}", message.id, message.text),
        MessageKind::New => message.text.clone(),
    };
    if let Some(source) = &message.forwarded {
        let source = sanitize_line(source, 80);
        let separator = if source.is_empty() { "" } else { " " };
        text = format!("[Forwarded{separator}{source}; not the sender's own words:]\n{text}");
    }
    let mut attachments: Vec<_> = message.attachments.iter().map(|file| (message.id.clone(), file.clone())).collect();
    if text.trim().is_empty() {
        text = attachments.first().map(|(_, file)| format!("({})", file.kind)).unwrap_or_default();
    }
    if let Some(quote) = &message.quote {
        write_quote(&mut text, &mut attachments, "In reply to", quote, &trust);
    }
    match thread_root {
        Some(Ok(quote)) => write_quote(&mut text, &mut attachments, "The thread starts with", quote, &trust),
        Some(Err(error)) => text += &format!("\n\n[The thread's first message could not be read: {error}]"),
        None => {}
    }
    if attachments.len() > 1 {
        text.push_str("\n\n[Attachments:");
        for (_, Attachment { id, kind, name, .. }) in &attachments {
            let name = name.as_ref().map(|name| format!(" {:?}", sanitize_line(name, 60))).unwrap_or_default();
            let _ = write!(text, "\n- {kind}{name}, file_id {id}");
        }
        text.push(']');
    }
    (text, attachments)
}

/// Decides whose text may be quoted in a chat.
struct QuoteTrust<'a> {
    access: &'a Access,
    bot: &'a BotIdentity,
    scope: &'a ChatScope,
}

/// An authorized sender's quote must not introduce an unauthorized author's text.
fn write_quote(output: &mut String, attachments: &mut Attachments, lead: &str, quote: &Quote, trust: &QuoteTrust<'_>) {
    let QuoteTrust { access, bot, scope } = trust;
    let description = match &quote.author {
        Some(author) if author.id == bot.id => "your message".into(),
        Some(author) if access.authorize_user(author, scope).is_ok() || access.is_paired_human(author) => {
            if let Some(id) = &quote.id {
                attachments.extend(quote.attachments.iter().map(|file| (id.clone(), file.clone())));
            }
            format!("a message from {}", author.get_display_name())
        }
        author => {
            let cause = if author.is_some() { "allowed" } else { "known" };
            let _ = write!(output, "\n\n[{lead} a message that is left out, since its author is not {cause}]");
            return;
        }
    };
    let excerpt = &quote.text[..quote.text.floor_char_boundary(MAX_QUOTE_BYTES)];
    let suffix = if excerpt.len() < quote.text.len() { "\n> [truncated]" } else { "" };
    let _ = write!(output, "\n\n[{lead} {description}:]\n> {}{suffix}", excerpt.replace('\n', "\n> "));
}

/// The event expires `max_age` after `message` was sent.
pub fn build_event(
    message: Message,
    thread_root: Option<&ThreadRoot>,
    target: RouteTarget,
    access: &Access,
    bot: &BotIdentity,
    max_age: Duration,
) -> InboundEvent {
    let (content, attachments) = format_with_thread_root(&message, thread_root, access, bot);
    let (chat_id, is_reaction) = (message.address.to_string(), message.kind == MessageKind::Reaction);
    let mut meta = Meta::default();
    meta.set("chat_id", &chat_id);
    meta.set("message_id", &message.id);
    meta.set("user", message.from.get_display_name());
    meta.set("user_id", &message.from.id);
    meta.set("ts", message.at.to_string());
    match message.kind {
        MessageKind::New => {}
        MessageKind::Edit => meta.set("kind", "edit"),
        MessageKind::Reaction => meta.set("kind", "reaction"),
    }
    if message.forwarded.is_some() {
        meta.set("forwarded", "true");
    } else if !is_reaction && let Some(Quote { id: Some(id), .. }) = &message.quote {
        meta.set("reply_to_message_id", id);
    }
    if let Some((_, file)) = attachments.first() {
        let sanitize = |text: &str| sanitize_line(&text.replace(['"', '<', '>'], "_"), 60);
        for (key, value) in [
            ("kind", Some(file.kind.clone())),
            ("file_id", Some(file.id.clone())),
            ("name", file.name.as_deref().map(sanitize)),
            ("mime", file.mime.as_deref().map(sanitize)),
            ("size", file.size.map(|size| size.to_string())),
        ] {
            value.into_iter().for_each(|value| meta.set(format!("{ATTACHMENT_KEY_PREFIX}{key}"), value));
        }
    }
    let extra = EventExtra { attachments, fingerprint: (!is_reaction).then(|| compute_fingerprint(&message)) };
    let options = EventOptions {
        at: message.at,
        parent: Some(message.get_parent_chat_id()).filter(|parent| *parent != chat_id),
        chat: Some(chat_id),
        dedup_keys: vec![message.key],
        expires: Some(message.at.plus(max_age)),
        message: Some(message.id),
        expects_activity: !is_reaction,
        priority: if message.from.kind == UserKind::Human { Priority::Person } else { Priority::Normal },
        extra: serde_json::to_string(&extra).ok(),
        ..EventOptions::new(target)
    };
    InboundEvent { origin: message.from.to_origin(&message.scope), content, meta, options }
}

/// Builds the event of the agent's command `name`. `text` is that of `message` without a leading mention.
pub fn build_command_event(
    message: Message,
    name: &str,
    text: String,
    target: RouteTarget,
    access: &Access,
    bot: &BotIdentity,
    max_age: Duration,
) -> InboundEvent {
    // An edit is compared with the text as it was written.
    let fingerprint = Some(compute_fingerprint(&message));
    let mut event = build_event(Message { text, ..message }, None, target, access, bot, max_age);
    let extra = EventExtra::from_json(event.options.extra.as_deref());
    event.options.extra = serde_json::to_string(&EventExtra { fingerprint, ..extra }).ok();
    event.meta.set("command", name);
    event
}
