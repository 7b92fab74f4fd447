//! The JSON that the page receives. `assets/types.d.ts` declares the same types.

use std::iter::Peekable;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluice_core::chat::markdown::{Span, find_url};
use sluice_core::chat::{Button, RichText, Style};

/// The total size of one message's files, in either direction.
pub const MAX_FILE_BYTES: u64 = 25 << 20;
pub const MAX_TEXT_LENGTH: usize = 200_000;

#[derive(Serialize)]
pub struct StoredMessage {
    pub id: i64,
    /// Increases within a chat whenever one of its messages is added or changed.
    pub revision: i64,
    /// The thread. The empty string is the main conversation.
    pub conversation: String,
    /// The browser's deduplication key, or `None` for an outbound message.
    pub client_key: Option<String>,
    pub at: i64,
    pub text: Value,
    pub buttons: Value,
    pub files: Vec<StoredFile>,
    pub quote: Option<StoredQuote>,
    pub reaction: Option<String>,
    pub is_working: bool,
}

/// The message that another one replies to.
#[derive(Serialize)]
pub struct StoredQuote {
    pub id: i64,
    pub excerpt: String,
}

#[derive(Serialize, Deserialize)]
pub struct StoredFile {
    pub id: String,
    pub name: String,
    pub size: u64,
    pub image_type: Option<String>,
}

#[derive(Serialize)]
pub struct Conversation {
    pub id: String,
    pub title: String,
}

pub struct File {
    pub name: String,
    pub content: bytes::Bytes,
}

impl File {
    /// The media type of a raster image, by its signature. Only these are served inline: SVG and HTML can run scripts.
    pub fn detect_image_type(&self) -> Option<&'static str> {
        match &*self.content {
            [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
            [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
            [b'G', b'I', b'F', b'8', ..] => Some("image/gif"),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
            _ => None,
        }
    }
}

pub fn convert_buttons(buttons: &[Button]) -> Value {
    buttons.iter().map(|Button { label, data }| json!({ "label": label, "data": data })).collect()
}

/// Converts `text` to a tree of `TextNode`s, from which the page creates elements without parsing any markup.
pub fn convert_text(text: &RichText) -> Value {
    convert_range(&text.text, 0..text.text.len(), &mut text.spans.iter().peekable(), true)
}

/// Appends the unstyled `text` to `nodes`, with each URL in it as a link if `links_urls`.
fn append_text(nodes: &mut Vec<Value>, mut text: &str, links_urls: bool) {
    while links_urls && let Some((prefix, url, suffix)) = find_url(text) {
        nodes.extend([prefix.into(), json!({ "style": "link", "url": url, "children": [url] })]);
        text = suffix;
    }
    nodes.push(text.into());
}

/// Returns the text of a result of [`convert_text`], without its styles.
pub fn flatten_text(node: &Value) -> String {
    let join_items = |list: &Value, separator, flatten: &dyn Fn(&Value) -> String| {
        list.as_array().into_iter().flatten().map(flatten).collect::<Vec<_>>().join(separator)
    };
    match (node, node["style"].as_str()) {
        (Value::String(text), _) => text.clone(),
        (_, None) => join_items(node, "", &flatten_text),
        (_, Some("block")) => flatten_text(&node["code"]) + "\n",
        (_, Some("table")) => join_items(&node["rows"], "", &|row| join_items(row, " | ", &flatten_text) + "\n"),
        (_, Some("quote" | "heading")) => flatten_text(&node["children"]) + "\n",
        (_, Some(_)) => flatten_text(&node["children"]),
    }
}

/// The recursion is bounded, because no style is nested in itself.
fn convert_range<'a>(
    text: &str,
    range: Range<usize>,
    spans: &mut Peekable<impl Iterator<Item = &'a Span>>,
    links_urls: bool,
) -> Value {
    let (mut nodes, mut offset) = (Vec::<Value>::new(), range.start);
    while let Some(span) = spans.next_if(|span| span.range.start < range.end) {
        let is_block = matches!(span.style, Style::Block(_) | Style::Table(_) | Style::Quote | Style::Heading(_));
        append_text(&mut nodes, &text[offset.min(span.range.start)..span.range.start], links_urls);
        let is_verbatim = matches!(span.style, Style::Link(_) | Style::Code | Style::Native | Style::Block(_));
        let children = convert_range(text, span.range.clone(), spans, links_urls && !is_verbatim);
        let wrap = |style: &str| json!({ "style": style, "children": children });
        nodes.push(match &span.style {
            Style::Bold => wrap("bold"),
            Style::Italic => wrap("italic"),
            Style::Strike => wrap("strike"),
            Style::Code | Style::Native => wrap("code"),
            Style::Quote => wrap("quote"),
            Style::Heading(_) => wrap("heading"),
            Style::Link(url) => json!({ "style": "link", "url": url, "children": children }),
            Style::Block(language) => {
                json!({ "style": "block", "language": language, "code": text[span.range.clone()] })
            }
            Style::Table(rows) => json!({ "style": "table", "rows": rows }),
        });
        // A block element ends its own line.
        offset = span.range.end + usize::from(is_block && text[span.range.end..range.end].starts_with('\n'));
    }
    append_text(&mut nodes, &text[offset..range.end], links_urls);
    nodes.retain(|node| node != "");
    nodes.into()
}
