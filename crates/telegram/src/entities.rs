//! Renders rich text as Telegram entities, which need no escaping.

use std::ops::Range;

use reqwest::Url;
use sluice_core::chat::markdown::{Span, find_url};
use sluice_core::chat::{RichText, Style};
use teloxide::types::{MessageEntity, MessageEntityKind};

/// In UTF-16 code units, as Telegram's clients count. The server counts code points, of which there are never more.
pub const MAX_TEXT_LENGTH: usize = 4096;
/// Telegram silently ignores further entities.
const MAX_ENTITIES: usize = 100;

/// Returns the text and its entities, or `None` if they exceed the limits of one message.
pub fn render_text(rich_text: &RichText) -> Option<(String, Vec<MessageEntity>)> {
    let mut rich_text = rich_text.expand_links(|url| parse_link_url(url).is_none());
    delimit_bare_urls(&mut rich_text);
    render_entities(&rich_text).map(|entities| (rich_text.text, entities))
}

/// Telegram rejects the whole message if a link's host has no dot, as in `http://localhost:3000`.
fn parse_link_url(url: &str) -> Option<Url> {
    Url::parse(url).ok().filter(|url| url.host_str().is_some_and(|host| host.contains('.')))
}

/// Telegram's own URL detection includes adjacent CJK text, so such a URL becomes an explicit link.
fn delimit_bare_urls(RichText { text, spans }: &mut RichText) {
    let mut remaining = &**text;
    while let Some((_, url, suffix)) = find_url(remaining) {
        remaining = suffix;
        let range = text.len() - suffix.len() - url.len()..text.len() - suffix.len();
        let allows_link = |span: &Span| {
            let is_disjoint = span.range.end <= range.start || range.end <= span.range.start;
            let is_emphasis =
                matches!(span.style, Style::Bold | Style::Italic | Style::Strike | Style::Quote | Style::Heading(_));
            is_disjoint || (is_emphasis && span.range.start <= range.start && range.end <= span.range.end)
        };
        let has_adjacent_text = suffix.chars().take_while(|c| !c.is_whitespace()).take(4).any(|c| !c.is_ascii());
        if has_adjacent_text
            && spans.iter().all(allows_link)
            && let Some(url) = parse_link_url(url)
        {
            let index = spans.partition_point(|span| span.range.start <= range.start);
            spans.insert(index, Span { range, style: Style::Link(url.into()) });
        }
    }
}

fn render_entities(rich_text: &RichText) -> Option<Vec<MessageEntity>> {
    let RichText { text, spans } = rich_text;
    // Each character has one leading byte, and a four-byte character is two code units.
    let count_units = |range: Range<usize>| -> usize {
        text.as_bytes()[range].iter().map(|&byte| usize::from(byte & 0xc0 != 0x80) + usize::from(byte >= 0xf0)).sum()
    };
    if spans.len() > 4 * MAX_ENTITIES || count_units(0..text.len()) > MAX_TEXT_LENGTH {
        return None;
    }
    let is_in_link = |code: &Span| {
        spans.iter().any(|link| matches!(link.style, Style::Link(_)) && link.range.contains(&code.range.start))
    };
    // Code entities cannot be nested. A link takes precedence over code, and code over emphasis.
    let code_spans: Vec<&Span> = spans.iter().filter(|span| span.style == Style::Code && !is_in_link(span)).collect();
    let exclude_code = |range: &Range<usize>| {
        let nested_code = code_spans.iter().filter(|code| range.contains(&code.range.start));
        let boundaries: Vec<usize> = [range.start]
            .into_iter()
            .chain(nested_code.flat_map(|code| [code.range.start, code.range.end]))
            .chain([range.end])
            .collect();
        boundaries.as_chunks().0.iter().map(|&[start, end]| start..end).collect()
    };
    let (mut entities, mut byte_offset, mut unit_offset) = (Vec::new(), 0, 0);
    for span in spans {
        // Spans are sorted by start, so the offset is computed incrementally.
        unit_offset += count_units(std::mem::replace(&mut byte_offset, span.range.start)..byte_offset);
        let full_range = vec![span.range.clone()];
        let (kind, ranges) = match &span.style {
            Style::Bold | Style::Heading(_) => (MessageEntityKind::Bold, exclude_code(&span.range)),
            Style::Italic => (MessageEntityKind::Italic, exclude_code(&span.range)),
            Style::Strike => (MessageEntityKind::Strikethrough, exclude_code(&span.range)),
            Style::Code if !is_in_link(span) => (MessageEntityKind::Code, full_range),
            Style::Block(language) => {
                (MessageEntityKind::Pre { language: (!language.is_empty()).then(|| language.clone()) }, full_range)
            }
            Style::Table(_) => (MessageEntityKind::Pre { language: None }, full_range),
            Style::Link(url) => (MessageEntityKind::TextLink { url: url.parse().ok()? }, full_range),
            Style::Quote => (MessageEntityKind::Blockquote, full_range),
            Style::Code | Style::Native => continue,
        };
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let offset = unit_offset + count_units(byte_offset..range.start);
            entities.push(MessageEntity::new(kind.clone(), offset, count_units(range)));
        }
    }
    entities.sort_by_key(|entity| (entity.offset, std::cmp::Reverse(entity.length)));
    (entities.len() <= MAX_ENTITIES).then_some(entities)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sluice_core::chat::markdown::{SplitOptions, split};

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn render_entities_aligns_to_characters_and_nests_without_overlapping_code(
            markdown in r"(x|é|🙂| |\n\n|\*\*|\*|~~|`|`🙂`|\n```\n|\n- |\n> |\n# |\[|\]\(https://a\.example\)){0,80}",
            max_length in 8..300usize,
        ) {
            use MessageEntityKind::{Blockquote, Code, Pre};
            let fits = |part: &RichText| render_entities(part).is_some();
            for part in split(&RichText::from_markdown(&markdown), SplitOptions { max_length, split_anywhere: false }, fits) {
                let (code_units, entities): (Vec<u16>, _) = (part.text.encode_utf16().collect(), render_entities(&part).unwrap());
                for (index, entity) in entities.iter().enumerate() {
                    let end = entity.offset + entity.length;
                    prop_assert!(entity.length > 0 && code_units.get(entity.offset..end).is_some_and(|units| String::from_utf16(units).is_ok()));
                    for inner in entities[index + 1..].iter().take_while(|inner| inner.offset < end) {
                        let kinds = [&entity.kind, &inner.kind];
                        prop_assert!(inner.offset + inner.length <= end);
                        let has_code = kinds.iter().any(|kind| matches!(kind, Code | Pre { .. }));
                        prop_assert!(!has_code || kinds.contains(&&Blockquote));
                    }
                }
            }
        }
    }
}
