//! Slack's Events API, slash commands, interactions and outgoing webhooks. Each payload has one author, and is
//! delivered only if that user is on the author list.

use std::borrow::Cow;

use serde_json::Value;
use sluice_core::event::inbound::Priority;
use sluice_core::model::origin::{RejectionCode, RejectionReason};

use super::event_type::EventType;
use super::{Summary, SummaryOutcome, prepend};
use crate::authors::Authors;
use crate::payload::Payload;
use crate::payload::fields::Fields;
use crate::payload::redact::{ARRAY_ITEM, TrustRules, is_in_list, redact};

/// The message subtypes that contain authored text.
const TEXT_SUBTYPES: [&str; 5] = ["file_share", "thread_broadcast", "me_message", "message_changed", "bot_message"];

pub fn summarize(authors: &Authors, payload: &mut Payload) -> SummaryOutcome {
    let body = &payload.value;
    if body.at("type") == "url_verification" {
        return SummaryOutcome::Challenge(body.text("challenge").unwrap_or_default().into());
    }
    let user_paths = "event.message.user|event.message.bot_id|event.user|event.user.id|event.user_id|event.bot_id|\
                 event.previous_message.user|user.id|user_id";
    let Some(user) = body.text(user_paths).map(Cow::into_owned) else {
        return SummaryOutcome::UnlistedAuthor { reason: "filtered: the payload has no Slack user".into(), user: None };
    };
    if !authors.has_name(&user) {
        let message = "the Slack user is not on this sender's author list; `access set NAME --authors ID,ID` sets it";
        let reason = RejectionReason::new(RejectionCode::AuthorNotAllowed, message);
        return SummaryOutcome::UnlistedAuthor { reason, user: Some(user).filter(|id| is_user_id(id)) };
    }
    // Slack reports a link's preview as an edit.
    let is_unchanged =
        body.has("event.message") && body.at("event.message.text") == body.at("event.previous_message.text");
    payload.replace_value(redact(body, &Trust(authors)));

    let body = &payload.value;
    let mut summary = match body.at("event") {
        event if event.is_one_of("type", &["message", "app_mention"]) => summarize_message(event, is_unchanged),
        event if event.is_object() => summarize_other_event(event),
        _ if body.has("user_id") => summarize_form(body),
        _ => summarize_interaction(body),
    };
    summary.dedup_keys.extend(prepend("event:", body.text("event_id")));
    summary.add_attribute("user", body.text("user_name|user.username"));
    if !user.starts_with('B') && !body.has("event.bot_id") {
        summary.priority = Priority::Person;
    }
    summary.add_attribute("user_id", Some(user));
    SummaryOutcome::Event(Box::new(summary))
}

fn is_user_id(id: &str) -> bool {
    id.len() <= 24 && id.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
}

/// Tokens and response URLs are credentials, so they are never trusted.
struct Trust<'a>(&'a Authors);

impl TrustRules for Trust<'_> {
    fn is_trusted(&self, path: &[&str], part: &Value, parent_trusted: bool) -> bool {
        let is_listed = || part.text("user|bot_id").is_some_and(|user| self.0.has_name(&user));
        match path {
            ["event" | "message"] | ["event", "message" | "previous_message" | "root"] => is_listed(),
            [key] => is_in_list(key, "text command trigger_word user_name channel_name team_domain actions state"),
            ["view", "state"] => true,
            [.., "files", ARRAY_ITEM] => parent_trusted && is_listed(),
            [.., "files", ARRAY_ITEM, key] => {
                parent_trusted && is_in_list(key, "name title mimetype filetype permalink")
            }
            // Link previews are attachments too, but the author didn't choose to forward them.
            [.., "attachments", ARRAY_ITEM] => parent_trusted && part.is_set("is_share"),
            ["event" | "message", key] | ["event", "message" | "previous_message" | "root", key] => {
                parent_trusted && is_in_list(key, "text blocks files attachments reaction")
            }
            _ => parent_trusted,
        }
    }
}

fn summarize_message(event: &Value, is_unchanged: bool) -> Summary {
    let message = event.get("message").unwrap_or(event);
    let has_text = !event.has("subtype") || event.is_one_of("subtype", &TEXT_SUBTYPES);
    let event_type =
        EventType::new(event.text("type")).with_action(event.text("subtype")).with_noise(!has_text || is_unchanged);
    let noun = if event.has("message") { Some("edited message".into()) } else { event.text("subtype") };
    let origin = format_origin(message.text("user|bot_id"), event.text("channel"));
    let mut summary = Summary::new(event_type, join_words!["Slack", noun.or(Some("message".into())), origin]);
    add_message_text(&mut summary, message.text("text"));
    summary.add_list("Files", message.items("files").iter().filter_map(|file| file.text("name")));
    for attachment in message.items("attachments").iter().take(5) {
        summary.add_line(if attachment.is_set("is_share") { "Forwarded:" } else { "Attached:" });
        summary.add_quote(attachment.text("text|fallback").as_deref().map(unescape));
    }
    summary.thread = format_thread(event.text("channel"), message.text("thread_ts|ts"));
    // A mention is delivered twice, as `message` and as `app_mention`, with different event IDs.
    let key = |ts| join_words!["message", event.text("channel"), Some(ts), message.text("edited.ts")];
    summary.dedup_keys.extend(message.text("ts").map(key));
    summary
}

fn summarize_other_event(event: &Value) -> Summary {
    let channel = event.text("channel|channel.id|channel_id|item.channel");
    let event_type = EventType::new(event.text("type")).with_noise(event.at("type") == "app_home_opened");
    let origin = format_origin(event.text("user|user.id|user_id"), channel.clone());
    let mut summary = Summary::new(event_type, join_words!["Slack", event.text("type"), origin]);
    summary.add_detail("Reaction", event.text("reaction"));
    summary.add_detail("Message", event.text("item.ts"));
    summary.thread = format_thread(channel, event.text("item.ts"));
    summary
}

/// A slash command or an outgoing webhook.
fn summarize_form(form: &Value) -> Summary {
    let command = form.text("command");
    let event_type = EventType::new(Some(if command.is_some() { "slash_command" } else { "outgoing_webhook" }))
        .with_action(command.as_deref().map(|command| command.trim_start_matches('/')));
    let origin = format_origin(form.text("user_name|user_id"), prepend("#", form.text("channel_name")).map(Cow::from));
    let mut summary = Summary::new(event_type, join_words!["Slack", command.or(Some("message".into())), origin]);
    add_message_text(&mut summary, form.text("text"));
    summary.thread = format_thread(form.text("channel_id"), form.text("thread_ts"));
    let key = |ts| join_words!["message", form.text("channel_id"), Some(ts)];
    summary.dedup_keys.extend(form.text("timestamp").map(key));
    summary
}

/// A button, a menu, a shortcut or a submitted form.
fn summarize_interaction(body: &Value) -> Summary {
    let channel = body.text("channel.id|container.channel_id");
    let origin = format_origin(body.text("user.username|user.id"), channel.clone());
    let headline = join_words!["Slack", body.text("type"), body.text("callback_id|view.callback_id"), origin];
    let mut summary = Summary::new(EventType::new(body.text("type")), headline);
    let format_input = |name: Option<&str>, input: &Value| {
        let value = input.text("value|selected_option.value|selected_date|selected_user|selected_channel");
        join_words![name, input.text("text.text").map(|label| format!("({label})")), prepend("= ", value)]
    };
    let format_action = |action: &Value| format_input(action.text("action_id|name").as_deref(), action);
    summary.add_bullets(body.items("actions").iter().map(format_action));
    let blocks = body.at("view.state.values").as_object().into_iter().flatten();
    let inputs = blocks.filter_map(|(_, block)| block.as_object()).flatten();
    summary.add_bullets(inputs.map(|(name, input)| format_input(Some(name), input)));
    summary.thread = format_thread(channel, body.text("container.thread_ts|container.message_ts|message.ts"));
    summary
}

/// A listed author's text is the content of the event, so it is neither quoted nor truncated.
fn add_message_text(summary: &mut Summary, text: Option<Cow<str>>) {
    summary.lines.extend(text.as_deref().map(unescape));
}

fn format_origin(user: Option<Cow<str>>, channel: Option<Cow<str>>) -> String {
    join_words![prepend("from ", user), prepend("in ", channel)]
}

fn unescape(text: &str) -> String {
    text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

fn format_thread(channel: Option<Cow<str>>, ts: Option<Cow<str>>) -> Option<String> {
    Some(channel?.into_owned() + &prepend(":", ts).unwrap_or_default())
}
