//! Prevents a reply from notifying users. Telegram turns each `@name` into a mention, except inside code.

use sluice_core::chat::markdown::Span;
use sluice_core::chat::{RichText, Style};

/// Styles each `@name` as code. The text is unchanged, so that it can be copied.
pub fn disable_mentions(rich_text: &RichText) -> RichText {
    let (text, mut spans) = (&rich_text.text, rich_text.spans.clone());
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || c == '_';
    for (start, _) in text.match_indices('@') {
        let name_length = text[start + 1..].chars().take_while(|&c| is_name_character(c)).count();
        let prefix = text[..start].rsplit(char::is_whitespace).next().unwrap_or_default();
        // Telegram detects a URL such as `example.com/@name` first, and code would remove that link.
        let is_in_url = prefix.split_once('.').is_some_and(|(_, suffix)| suffix.contains('/'));
        let is_literal = |span: &Span| {
            span.range.contains(&start)
                && matches!(span.style, Style::Code | Style::Block(_) | Style::Table(_) | Style::Native)
        };
        let follows_word = prefix.ends_with(|c: char| c.is_alphanumeric() || c == '_');
        if name_length < 2 || follows_word || is_in_url || spans.iter().any(is_literal) {
            continue;
        }
        // Code contains no spans. Telegram also ignores a mention of which only a part is code.
        let boundaries = spans.iter().flat_map(|span| [span.range.start, span.range.end]);
        let end = boundaries.filter(|&offset| offset > start).fold(start + 1 + name_length, usize::min);
        spans.insert(
            spans.partition_point(|span| span.range.start <= start),
            Span { range: start..end, style: Style::Code },
        );
    }
    RichText { text: text.clone(), spans }
}
