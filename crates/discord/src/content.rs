//! Extracts the text and attachments of a message body: its content, embeds, components, stickers and poll.

use std::collections::HashMap;

use reqwest::Url;
use serde_json::Value;
use serenity::model::prelude::MessageFlags;
use sluice_core::chat::Attachment;
use sluice_core::chat::markdown::find_url;
use sluice_core::model::text::format_count;

use crate::model::{self, Body};

/// Separators and the layout components, which have no content of their own.
const LAYOUT_COMPONENT_TYPES: [u64; 5] = [1, 9, 12, 14, 17];
const BUTTON_COMPONENT_TYPE: u64 = 2;
/// Discord builds the previews of these hosts itself, with `fields` and without a `provider`.
const X_HOSTS: [&str; 3] = ["x.com", "twitter.com", "t.co"];

/// Only a bot can create an embed. The embeds of a human's message are link previews, whose text is a third party's.
pub fn extract_lines(body: &Body, may_be_from_bot: bool) -> Vec<String> {
    let mut lines = vec![resolve_mentions(body)];
    if may_be_from_bot {
        let (previews, embeds): (Vec<_>, Vec<_>) =
            body.embeds.iter().partition(|embed| is_link_preview(embed, &body.content));
        lines.extend(embeds.into_iter().flat_map(format_embed));
        let preview_count = format_count(previews.len() as u64, "link preview");
        lines.extend((!previews.is_empty()).then(|| format!("({preview_count} left out)")));
    }
    lines.extend(list_components(body).into_iter().map(format_component));
    let descriptions =
        body.attachments.iter().filter_map(|file| Some((get_file_name(file), file.description.as_ref()?)));
    lines.extend(descriptions.map(|(name, description)| format!("(description of {name}) {description}")));
    let sticker_names = body.sticker_items.iter().filter_map(|sticker| sticker["name"].as_str());
    lines.extend(sticker_names.map(|name| format!("(sticker {name})")));
    lines.extend(body.poll["question"]["text"].as_str().map(|question| format!("(poll) {question}")));
    let poll_options = iterate_array(&body.poll["answers"]).filter_map(|option| option["poll_media"]["text"].as_str());
    lines.extend(poll_options.map(|text| format!("- {text}")));
    lines.extend(body.activity.is_object().then(|| "(an invitation to an activity)".to_owned()));
    lines.extend(body.shared_client_theme.is_object().then(|| "(a client theme)".to_owned()));
    lines
}

/// Any page can give its preview the type `rich`. A bot cannot set `provider` or `video`, and a page cannot set
/// `fields`. An embed with none of those counts as a preview if it has the URL of a link in `content`.
fn is_link_preview(embed: &Value, content: &str) -> bool {
    if embed["type"] != "rich" || embed["provider"].is_object() || embed["video"].is_object() {
        return true;
    }
    let Some(page) = embed["url"].as_str().and_then(normalize_page_url) else { return false };
    let is_linked = iterate_previewed_urls(content).filter_map(normalize_page_url).any(|linked| linked == page);
    is_linked && (page == X_HOSTS[0] || embed["fields"][0].is_null())
}

/// Yields each link in `content` both up to its likely end and up to the next space. `<URL>` gets no preview.
fn iterate_previewed_urls(content: &str) -> impl Iterator<Item = &str> {
    let mut remaining = content;
    let links = std::iter::from_fn(move || {
        let (prefix, url, suffix) = find_url(remaining)?;
        let word = remaining[prefix.len()..].split(char::is_whitespace).next()?;
        remaining = suffix;
        Some((!prefix.ends_with('<')).then_some([url, word]))
    });
    links.flatten().flatten()
}

/// Returns the host and the path. All of X is one page, because Discord rewrites its URLs.
fn normalize_page_url(url: &str) -> Option<String> {
    let url = Url::parse(url).ok()?;
    let host = url.host_str()?.trim_start_matches("www.").trim_start_matches("mobile.");
    Some(if X_HOSTS.contains(&host) { X_HOSTS[0].into() } else { [host, url.path().trim_end_matches('/')].concat() })
}

fn format_embed(embed: &Value) -> Vec<String> {
    let get_text = |path: &str| embed.pointer(path)?.as_str().map(str::to_owned);
    let heading = ["/author/name", "/author/url", "/title", "/url", "/description"].into_iter().filter_map(get_text);
    let fields = iterate_array(&embed["fields"])
        .map(|field| ["name", "value"].map(|key| field[key].as_str().unwrap_or_default()).join(": "));
    let media = ["image", "thumbnail", "video"]
        .into_iter()
        .filter_map(|kind| Some(format!("({kind}) {}", embed[kind]["url"].as_str()?)));
    heading.chain(fields).chain(media).chain(["/footer/text", "/timestamp"].into_iter().filter_map(get_text)).collect()
}

/// Lists the components and their items in display order.
fn list_components(body: &Body) -> Vec<&Value> {
    let (mut components, mut pending) = (Vec::new(), Vec::from_iter(iterate_array(&body.components).rev()));
    while let Some(component) = pending.pop() {
        components.push(component);
        pending.extend(component.get("accessory"));
        for key in ["components", "items", "groups", "options"] {
            pending.extend(iterate_array(&component[key]).rev());
        }
    }
    components
}

fn get_media(component: &Value) -> &Value {
    component.get("media").unwrap_or(&component["file"])
}

/// Uploaded media becomes an attachment. Media on another site is only named, because the sender chooses its URL.
fn format_component(component: &Value) -> String {
    let (media, kind) = (get_media(component), component["type"].as_u64());
    let fields = ["content", "label", "placeholder", "description", "url"].map(|key| &component[key]);
    let external_url = media.get("url").filter(|_| !media["attachment_id"].is_string());
    let text = fields.into_iter().chain(external_url).filter_map(Value::as_str).collect::<Vec<_>>().join(" ");
    let has_children = ["items", "groups", "options"].iter().any(|key| component[key].is_array());
    match kind {
        _ if media.is_object() && text.is_empty() => text,
        _ if media.is_object() => format!("(media) {text}"),
        Some(BUTTON_COMPONENT_TYPE) => format!("(button) {text}"),
        Some(kind) if text.is_empty() && !has_children && !LAYOUT_COMPONENT_TYPES.contains(&kind) => {
            format!("(a component of type {kind}, which Sluice can't read)")
        }
        _ => text,
    }
}

/// Yields nothing if `value` is not an array.
fn iterate_array(value: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Replaces `<@ID>` with `@name` in one pass, so that a name is never parsed as a mention.
fn resolve_mentions(body: &Body) -> String {
    let names: HashMap<_, _> = body.mentions.iter().map(|user| (user.id.to_string(), &*user.username)).collect();
    let mut segments = body.content.split("<@");
    let mut text = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        let mention = segment.strip_prefix('!').unwrap_or(segment).split_once('>');
        text.extend(
            mention.and_then(|(id, suffix)| Some(["@", names.get(id)?, suffix])).unwrap_or(["<@", segment, ""]),
        );
    }
    text
}

/// Discord removes non-ASCII characters from `filename`, and keeps the original name without its extension in `title`.
pub fn get_file_name(file: &model::Attachment) -> String {
    match (&file.title, file.filename.rsplit_once('.')) {
        (Some(title), Some((_, extension))) if !title.ends_with(&format!(".{extension}")) => {
            format!("{title}.{extension}")
        }
        (title, _) => title.as_ref().unwrap_or(&file.filename).clone(),
    }
}

pub fn extract_attachments(body: &Body) -> Vec<Attachment> {
    let is_voice = body.flags.contains(MessageFlags::IS_VOICE_MESSAGE);
    let translate_file = |file: &model::Attachment| Attachment {
        id: file.id.to_string(),
        kind: if is_voice { "voice" } else { Attachment::infer_kind(file.content_type.as_deref()) }.into(),
        name: Some(get_file_name(file)),
        mime: file.content_type.clone(),
        size: Some(file.size),
        source: Some(file.url.clone()),
    };
    let mut attachments: Vec<_> = body.attachments.iter().map(translate_file).collect();
    for attachment in list_components(body).into_iter().filter_map(translate_media) {
        if attachments.iter().all(|other| other.id != attachment.id) {
            attachments.push(attachment);
        }
    }
    attachments
}

fn translate_media(component: &Value) -> Option<Attachment> {
    let media = get_media(component);
    let (id, url, mime) = (media["attachment_id"].as_str()?, media["url"].as_str()?, media["content_type"].as_str());
    let name = component["name"].as_str().or_else(|| url.split('?').next()?.rsplit('/').next());
    Some(Attachment {
        id: id.into(),
        kind: Attachment::infer_kind(mime).into(),
        name: name.map(str::to_owned),
        mime: mime.map(str::to_owned),
        size: component.get("file").and(component["size"].as_u64()),
        source: Some(url.into()),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::arbitrary_json::generate_object;

    const KEYS: &str = "components items options accessory media file url attachment_id content label name fields \
        value provider title description question answers poll_media text";

    #[test]
    fn resolve_mentions_does_not_expand_names() {
        let mentions = json!([{ "id": "1", "username": "<@2>" }, { "id": "2", "username": "bo" }]);
        let body = json!({ "content": "<@1> <@!2>> <@<@2> <@3> <@&2> <@2", "mentions": mentions });
        assert_eq!(resolve_mentions(&serde_json::from_value(body).unwrap()), "@<@2> @bo> <@@bo <@3> <@&2> <@2");
    }

    #[test]
    fn is_link_preview_compares_links_and_fields() {
        let fields = json!([{ "name": "Job", "value": "test" }]);
        for (content, mut embed, expected) in [
            ("https://a.example/", json!({ "url": "https://a.example/1" }), false),
            ("https://a.example/1", json!({ "url": "https://a.example/1", "fields": fields }), false),
            ("[log](<https://a.example/1>)", json!({ "url": "https://a.example/1" }), false),
            ("posted", json!({ "url": "https://x.com/a/status/1" }), false),
            ("[log](http://www.a.example/1/?b=2).", json!({ "url": "https://a.example/1" }), true),
            ("https://a.example/文", json!({ "url": "https://a.example/%E6%96%87" }), true),
            ("https://x.com/i/status/1", json!({ "url": "https://twitter.com/a/status/1", "fields": fields }), true),
            ("https://b.example/", json!({ "url": "https://a.example/", "provider": { "name": "A" } }), true),
        ] {
            embed["type"] = "rich".into();
            assert_eq!(is_link_preview(&embed, content), expected, "{content} {embed}");
        }
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn extract_lines_keeps_content_and_omits_embeds_of_humans(
            content in "(https://a\\.example|<|>|<@1>|/|文| |a){0,8}",
            [embed, component, poll] in prop::array::uniform3(generate_object(KEYS, "rich link https://a.example")),
        ) {
            let make_body = |embeds| Body { content: content.clone(), embeds, components: json!([component]), poll: poll.clone(), ..Body::default() };
            let body = make_body(vec![embed]);
            prop_assert_eq!(&extract_lines(&body, true)[0], &content);
            prop_assert_eq!(extract_lines(&body, false), extract_lines(&make_body(Vec::new()), true));
            prop_assert!(extract_attachments(&body).iter().all(|attachment| attachment.source.is_some()));
        }
    }
}
