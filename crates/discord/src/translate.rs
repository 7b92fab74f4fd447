//! Translates Discord messages and reactions into core's.

use serenity::model::prelude::{MessageFlags, MessageType, UserId};
use sluice_core::chat::{AdapterError, Attachment, COMMANDS, Message, MessageKind, Quote, User, UserKind};
use sluice_core::model::time::Timestamp;

use crate::api::ignore_rejection;
use crate::content::{extract_attachments, extract_lines};
use crate::lookup_cache::{ChannelKind, LookupCache};
use crate::model;

/// Replaces text that Discord omitted, so that the message is not mistaken for an empty one.
const WITHHELD_TEXT: &str =
    "(Discord withheld this text: without the Message Content intent it shows only direct mentions)";
const UNREADABLE_TEXT: &str = "(a message of a kind that Sluice can't read)";

pub async fn translate_message(
    message: &model::Message,
    kind: ChannelKind,
    lookups: &LookupCache,
) -> Result<Message, AdapterError> {
    let bot_role = match kind.guild_id() {
        Some(guild_id) => {
            ignore_rejection(lookups.find_bot_role(guild_id, &message.body.mention_roles).await)?.flatten()
        }
        None => None,
    };
    let mut text = extract_text(message, kind);
    if let Some(role_id) = bot_role {
        text = text.replace(&format!("<@&{role_id}>"), &format!("@{}", lookups.get_identity().await?.handle));
    }
    // A forum post has the same ID as its thread, and the thread's name is the post's title.
    if message.id.get() == message.channel_id.get()
        && let Some(title) =
            ignore_rejection(lookups.fetch_channel(message.channel_id).await.map(|thread| thread.name))?.flatten()
    {
        text = format!("{title}\n\n{text}");
    }
    let (mut address, sent_at) = (kind.to_address(message.channel_id), model::to_timestamp(message.timestamp));
    // `mentions` also lists the author of a quoted message, so only the content shows a typed mention.
    let is_typed =
        |id: UserId| [format!("<@{id}>"), format!("<@!{id}>")].iter().any(|tag| message.body.content.contains(tag));
    let replies_to_bot = message.referenced_message.as_ref().is_some_and(|quoted| quoted.author.id == lookups.bot_id());
    if let ChannelKind::Room { guild_id, room_id } = kind
        && (bot_role.is_some() || is_typed(lookups.bot_id()))
        && !(replies_to_bot || is_command(&message.body.content))
        && lookups.can_create_thread(guild_id, room_id).await
    {
        address.thread = Some(message.id.to_string());
    }
    Ok(Message {
        mentions_bot: bot_role.is_some() || message.body.mentions.iter().any(|user| user.id == lookups.bot_id()),
        mentions_others: message.body.mentions.iter().any(|user| user.id != lookups.bot_id() && is_typed(user.id))
            || message.body.mention_roles.iter().any(|&id| Some(id) != bot_role),
        in_thread: matches!(kind, ChannelKind::Thread { .. }),
        forwarded: (!message.message_snapshots.is_empty()).then(String::new),
        quote: (message.kind == MessageType::InlineReply).then(|| extract_quote(message, kind)),
        attachments: list_attachments(message),
        ..Message::new(message.id.to_string(), address, kind.to_scope(), get_author(message), sent_at, text)
    })
}

/// Whether `content` is a mention followed by one of Sluice's commands, which applies to the channel itself.
fn is_command(content: &str) -> bool {
    let name = content.split_whitespace().nth(1).and_then(|word| word.strip_prefix(['!', '/']));
    content.starts_with("<@")
        && COMMANDS.iter().any(|command| name.is_some_and(|name| name.eq_ignore_ascii_case(command.name)))
}

fn get_author(message: &model::Message) -> User {
    let author = User::from(&message.author);
    let is_relayed = message.webhook_id.is_some() || message.body.flags.contains(MessageFlags::IS_CROSSPOST);
    User { kind: if is_relayed { UserKind::SharedIdentity } else { author.kind }, ..author }
}

pub fn mark_as_edit(message: Message, edited_at: serenity::model::Timestamp) -> Message {
    let key = format!("{}/edit/{}", message.key, edited_at.unix_timestamp_nanos());
    Message { key, kind: MessageKind::Edit, at: model::to_timestamp(edited_at), ..message }
}

/// A reaction has no ID and no timestamp, so `event_key` distinguishes it from a later, identical reaction.
pub fn translate_reaction(
    reaction: &model::Reaction,
    kind: ChannelKind,
    bot_id: UserId,
    event_key: &str,
    now: Timestamp,
) -> Message {
    let user = match &reaction.member {
        Some(member) => User::from(&member.user),
        // In a direct chat the event has only the user ID.
        None => User { id: reaction.user_id.to_string(), name: String::new(), kind: UserKind::Human },
    };
    let (id, address) = (reaction.message_id.to_string(), kind.to_address(reaction.channel_id));
    let message = Message::new(id, address, kind.to_scope(), user, now, reaction.emoji.to_string());
    Message {
        key: format!("{}/reaction/{event_key}", message.key),
        kind: MessageKind::Reaction,
        mentions_bot: reaction.message_author_id == Some(bot_id),
        ..message
    }
}

fn extract_quote(reply: &model::Message, kind: ChannelKind) -> Quote {
    let id = reply.message_reference.as_ref().and_then(|reference| reference.message_id).map(|id| id.to_string());
    let Some(quoted) = reply.referenced_message.as_deref() else { return Quote { id, ..Quote::default() } };
    let label = if quoted.message_snapshots.is_empty() { "" } else { "[Forwarded; not their own words:]\n" };
    let text = format!("{label}{}", extract_text(quoted, kind));
    Quote { id, author: Some(get_author(quoted)), text, attachments: list_attachments(quoted) }
}

pub fn extract_text(message: &model::Message, kind: ChannelKind) -> String {
    let mut lines = extract_lines(&message.body, message.author.bot);
    lines.extend(message.message_snapshots.iter().flat_map(|snapshot| extract_lines(&snapshot.message, true)));
    lines.retain(|line| !line.is_empty());
    let has_no_media = |body: &model::Body| extract_attachments(body).is_empty() && body.embeds.is_empty();
    if lines.is_empty() && message.iter_bodies().all(has_no_media) {
        return if kind.guild_id().is_some() { WITHHELD_TEXT } else { UNREADABLE_TEXT }.into();
    }
    lines.join("\n")
}

pub fn list_attachments(message: &model::Message) -> Vec<Attachment> {
    message.iter_bodies().flat_map(extract_attachments).collect()
}
