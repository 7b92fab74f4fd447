//! Renders rich text and buttons as Block Kit.
//!
//! Styles become `rich_text` elements instead of Markdown. Slack parses no markup in those elements, so nothing needs
//! escaping, even in code, and no text can become a mention.

use std::ops::Range;

use reqwest::Url;
use slack_morphism::prelude::*;
use sluice_core::chat::markdown::{Span, find_url};
use sluice_core::chat::{AdapterError, Button, RichText, Style};

use crate::markup;

/// Slack's recommended message length, and the maximum `text` of `chat.update`.
pub const MAX_TEXT_LENGTH: usize = 4_000;
/// Slack rejects blocks of about 13,000 characters, by an undocumented measure. The margin is for buttons.
const MAX_BLOCK_BYTES: usize = 8_000;
const MAX_BUTTONS_PER_BLOCK: usize = 25;

pub fn render_message(rich_text: &RichText, buttons: &[Button]) -> Result<SlackMessageContent, AdapterError> {
    let text_block = render_text_block(rich_text)
        .ok_or_else(|| AdapterError::Rejected("the text exceeds the limits of one Slack message".into()))?;
    let render_button = |(index, Button { label, data }): (usize, &Button)| {
        let label = SlackBlockPlainText::new(if label.trim().is_empty() { "…".into() } else { label.clone() });
        let button = SlackBlockButtonElement::new(label.with_emoji(false).into());
        SlackActionBlockElement::Button(button.with_action_id(index.to_string().into()).with_value(data.clone()))
    };
    let render_row = |row: &[Button]| {
        SlackBlock::Actions(SlackActionsBlock::new(row.iter().enumerate().map(render_button).collect()))
    };
    let blocks = std::iter::once(text_block).chain(buttons.chunks(MAX_BUTTONS_PER_BLOCK).map(render_row));
    Ok(SlackMessageContent::new().with_text(render_fallback(rich_text)).with_blocks(blocks.collect()))
}

/// Returns `None` if `rich_text` exceeds the limits of one message.
pub fn render_text_block(rich_text: &RichText) -> Option<SlackBlock> {
    if rich_text.text.chars().nth(MAX_TEXT_LENGTH).is_some() {
        return None;
    }
    let block = SlackBlock::RichText(SlackRichTextBlock::new(render_paragraphs(rich_text)));
    (serde_json::to_vec(&block).ok()?.len() <= MAX_BLOCK_BYTES).then_some(block)
}

/// Slack uses this plain text for notifications and in the history.
fn render_fallback(rich_text: &RichText) -> String {
    let mut fallback = markup::escape_text(&rich_text.to_plain().text);
    if fallback.len() > MAX_TEXT_LENGTH {
        fallback.truncate(fallback.floor_char_boundary(MAX_TEXT_LENGTH - "…".len()));
        fallback
            .truncate(fallback.rfind('&').filter(|&index| !fallback[index..].contains(';')).unwrap_or(fallback.len()));
        fallback.push('…');
    }
    fallback
}

/// Splits `range` at every boundary of `spans`. Returns each segment with its styles, outermost first.
fn split_at_spans<'a>(spans: &[&'a Span], range: Range<usize>) -> Vec<(Range<usize>, Vec<&'a Style>)> {
    let boundaries =
        spans.iter().flat_map(|span| [span.range.start, span.range.end]).filter(|offset| range.contains(offset));
    let mut boundaries: Vec<usize> = boundaries.chain([range.start, range.end]).collect();
    boundaries.sort_unstable();
    boundaries.dedup();
    let get_styles =
        |offset| spans.iter().filter(|span| span.range.contains(&offset)).map(|span| &span.style).collect();
    boundaries.windows(2).map(|pair| (pair[0]..pair[1], get_styles(pair[0]))).collect()
}

/// Slack's paragraphs cannot be nested, so a code block splits a quote.
fn render_paragraphs(rich_text: &RichText) -> Vec<SlackRichTextElement> {
    let (block_spans, inline_spans): (Vec<_>, Vec<_>) =
        rich_text.spans.iter().partition(|span| matches!(span.style, Style::Block(_) | Style::Table(_) | Style::Quote));
    let render_paragraph = |(mut range, styles): (Range<usize>, Vec<&Style>)| {
        if let Some(language) = styles.last().and_then(|style| style.get_block_language()) {
            let code = SlackRichTextInlineElement::Text(SlackRichTextText::new(rich_text.text[range].into()));
            let language = Some(language.to_owned()).filter(|language| !language.is_empty());
            return Some(SlackRichTextElement::Preformatted(
                SlackRichTextPreformatted::new(vec![code]).opt_language(language),
            ));
        }
        // A paragraph boundary already implies a line break.
        range.start += usize::from(range.start > 0 && rich_text.text[range.clone()].starts_with('\n'));
        range.end -= usize::from(rich_text.text[range.clone()].ends_with('\n'));
        let elements = split_at_spans(&inline_spans, range)
            .into_iter()
            .flat_map(|(range, styles)| render_inline_elements(&rich_text.text[range], &styles));
        let elements = Some(elements.collect::<Vec<_>>()).filter(|elements| !elements.is_empty())?;
        Some(match styles.last() {
            Some(_) => SlackRichTextElement::Quote(SlackRichTextQuote::new(elements)),
            None => SlackRichTextElement::Section(SlackRichTextSection::new(elements)),
        })
    };
    split_at_spans(&block_spans, 0..rich_text.text.len()).into_iter().filter_map(render_paragraph).collect()
}

fn render_inline_elements(text: &str, styles: &[&Style]) -> Vec<SlackRichTextInlineElement> {
    let (mut style, mut link_url) = (SlackRichTextStyle::new(), None);
    for span_style in styles {
        match span_style {
            Style::Bold | Style::Heading(_) => style.bold = Some(true),
            Style::Italic => style.italic = Some(true),
            Style::Strike => style.strike = Some(true),
            Style::Code => style.code = Some(true),
            Style::Link(url) => link_url = Some(&**url),
            Style::Block(_) | Style::Table(_) | Style::Quote | Style::Native => {}
        }
    }
    let detects_urls = link_url.is_none() && style.code.is_none();
    let style = Some(style).filter(|style| *style != SlackRichTextStyle::new());
    let (mut elements, mut remaining) = (Vec::new(), text);
    let mut push_element = |text: &str, link_url: Option<&str>| match link_url {
        _ if text.is_empty() => {}
        Some(url) => {
            let link = SlackRichTextLink::new(SlackRelaxedUrl(url.into())).opt_text((text != url).then(|| text.into()));
            elements.push(SlackRichTextInlineElement::Link(link.opt_style(style.clone())));
        }
        None => elements
            .push(SlackRichTextInlineElement::Text(SlackRichTextText::new(text.into()).opt_style(style.clone()))),
    };
    // Slack does not detect URLs in `rich_text` elements.
    while detects_urls && let Some((prefix, url, suffix)) = find_url(remaining) {
        push_element(prefix, None);
        push_element(url, Url::parse(url).ok().as_ref().map(Url::as_str));
        remaining = suffix;
    }
    push_element(remaining, link_url);
    elements
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn render_json(rich_text: &RichText) -> Vec<Value> {
        render_paragraphs(rich_text).iter().map(|paragraph| json!(paragraph)).collect()
    }

    #[test]
    fn code_block_splits_quote() {
        let make_elements = |text: &str| json!([{ "type": "text", "text": text }]);
        assert_eq!(
            render_json(&RichText::from_markdown("> a\n> ```sh\n> b\n> ```\n# c")),
            [
                json!({ "type": "rich_text_quote", "elements": make_elements("a\n") }),
                json!({ "type": "rich_text_preformatted", "elements": make_elements("b"), "language": "sh" }),
                json!({ "type": "rich_text_section", "elements": [make_elements("\n")[0], { "type": "text", "text": "c", "style": { "bold": true } }] }),
            ]
        );
    }

    #[test]
    fn plain_url_renders_as_link() {
        let url = "https://a.example/ü";
        let link = json!({ "type": "link", "url": "https://a.example/%C3%BC", "text": url });
        assert_eq!(render_json(&RichText::literal(url))[0]["elements"], json!([link]));
    }

    #[test]
    fn render_fallback_does_not_truncate_inside_entity() {
        assert!(render_fallback(&RichText::literal("<".repeat(MAX_TEXT_LENGTH))).ends_with("&lt;…"));
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn render_paragraphs_preserves_text_without_empty_elements(
            markdown in r"(word|é|<!here>|https://a\.example| |\n|\n\n|\*\*|\*|`|\n```\n|\n- |\n> |\n# |\[a\]\(https://a\.example\)){0,60}",
        ) {
            let rich_text = RichText::from_markdown(&markdown);
            let mut rendered_text = String::new();
            for paragraph in render_json(&rich_text) {
                prop_assert!(paragraph["elements"][0].is_object());
                for element in paragraph["elements"].as_array().unwrap() {
                    let text = element["text"].as_str().or(element["url"].as_str()).unwrap();
                    prop_assert!(!text.is_empty());
                    rendered_text += text;
                }
            }
            prop_assert_eq!(rendered_text.replace('\n', ""), rich_text.text.replace('\n', ""));
        }
    }
}
