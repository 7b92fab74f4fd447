//! Splits long text into messages. The platform only decides whether a part fits.

use unicode_segmentation::GraphemeCursor;

use crate::chat::markdown::rich_text::RichText;

#[derive(Clone, Copy, Debug)]
pub struct SplitOptions {
    /// The maximum number of characters in a part.
    pub max_length: usize,
    /// Fills each part, instead of ending it at a paragraph, line or word boundary.
    pub split_anywhere: bool,
}

/// Splits `rich` into parts that satisfy `fits`. Only whitespace at a split point is removed.
pub fn split(
    rich: &RichText,
    options: SplitOptions,
    fits: impl Fn(&RichText) -> bool,
) -> impl Iterator<Item = RichText> {
    let text = rich.text.trim_end();
    let mut start = 0;
    std::iter::from_fn(move || {
        // Skips blank lines, but keeps the indentation of the first non-blank line.
        let text_offset = text[start..].find(|c: char| !c.is_whitespace())?;
        let last_newline = text[start..start + text_offset].rfind('\n');
        let line_offset = last_newline.map_or(if start == 0 { 0 } else { text_offset }, |index| index + 1);
        start += if text_offset - line_offset < options.max_length / 2 { line_offset } else { text_offset };
        let remaining = &text[start..];
        let try_length = |length: usize| {
            let part = rich.slice(start..start + remaining[..length].trim_end().len());
            (!part.text.is_empty() && fits(&part)).then_some(part)
        };
        let limit = remaining.char_indices().nth(options.max_length.max(1)).map_or(remaining.len(), |(index, _)| index);
        let max_length = match try_length(limit) {
            Some(part) if limit == remaining.len() => {
                start = text.len();
                return Some(part);
            }
            Some(_) => limit,
            None => {
                // Markup usually adds little, so one of the last two split points fits, and no search is needed.
                let fits_length = |length| try_length(length).is_some();
                let find_previous = |end: &usize| {
                    let length = remaining.floor_char_boundary(end.checked_sub(1)?);
                    Some(find_split_point(remaining, length, options.split_anywhere))
                };
                let mut split_points = std::iter::successors(find_previous(&limit), find_previous).take(2);
                (split_points.find(|&length| fits_length(length)))
                    .unwrap_or_else(|| find_max_length(remaining, limit, fits_length))
            }
        };
        let lengths = [find_split_point(remaining, max_length, options.split_anywhere), max_length];
        let (length, part) =
            lengths.into_iter().find_map(|length| Some((length, try_length(length)?))).or_else(|| {
                // Not even one character fits with its styles, so it is sent unstyled.
                let length = remaining.ceil_char_boundary(remaining.len() - remaining.trim_start().len() + 1);
                let part = RichText::literal(remaining[..length].trim_start());
                fits(&part).then_some((length, part))
            })?;
        start += length;
        Some(part)
    })
}

/// Binary search for the greatest length below `high` that `fits`. Returns zero if there is none.
fn find_max_length(text: &str, mut high: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    loop {
        let middle = text.ceil_char_boundary((low + high).div_ceil(2));
        let middle = if middle < high { middle } else { text.floor_char_boundary(high.saturating_sub(1)) };
        if middle <= low {
            return low;
        }
        *(if fits(middle) { &mut low } else { &mut high }) = middle;
    }
}

/// Returns the end of a part of at most `length` bytes. A grapheme is split only if it is longer than `length`.
fn find_split_point(text: &str, length: usize, split_anywhere: bool) -> usize {
    let is_boundary =
        |&index: &usize| GraphemeCursor::new(index, text.len(), true).is_boundary(text, 0).unwrap_or(true);
    // A separator immediately after the end also qualifies, because it is removed.
    let find_last = |separator: &str, min_index: usize| {
        let window = &text[..text.floor_char_boundary(length + separator.len())];
        let is_grapheme = |index: &usize| separator != " " || (is_boundary(index) && is_boundary(&(index + 1)));
        window
            .rfind(separator)
            .filter(|&index| !split_anywhere && index > min_index && index <= length)
            .filter(is_grapheme)
    };
    let separator = find_last("\n\n", length / 2).or_else(|| find_last("\n", length / 4));
    separator.or_else(|| find_last(" ", length / 4)).unwrap_or_else(|| {
        let find_previous = || GraphemeCursor::new(length, text.len(), true).prev_boundary(text, 0).ok().flatten();
        Some(length).filter(is_boundary).or_else(find_previous).filter(|&index| index > 0).unwrap_or(length)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use unicode_segmentation::UnicodeSegmentation;

    use super::*;
    use crate::chat::markdown::rich_text::{Span, Style};

    fn split_text(rich: &RichText, max_length: usize, split_anywhere: bool) -> Vec<String> {
        split(rich, SplitOptions { max_length, split_anywhere }, |_| true).map(|part| part.text).collect()
    }

    #[test]
    fn split_prefers_paragraph_then_line_then_word_boundary() {
        let rich = RichText::literal("one two three\n\nfour\nfive six\n  seven eight nine ten eleven");
        assert_eq!(
            split_text(&rich, 22, false),
            ["one two three", "four\nfive six", "  seven eight nine ten", "eleven"]
        );
        assert_eq!(split_text(&RichText::literal("one two three"), 5, true), ["one t", "wo th", "ree"]);
    }

    #[test]
    fn split_at_paragraph_boundary_needs_no_binary_search() {
        let (rich, call_count) =
            (RichText::literal(format!("{}\n\n", "a".repeat(298)).repeat(12)), std::cell::Cell::new(0));
        let fits = |part: &RichText| {
            call_count.update(|count| count + 1);
            part.text.len() <= 1900
        };
        let parts = split(&rich, SplitOptions { max_length: 2000, split_anywhere: false }, fits);
        assert_eq!(parts.map(|part| part.text.len()).collect::<Vec<_>>(), [1798, 1798]);
        assert_eq!(call_count.get(), 4);
    }

    #[test]
    fn code_block_style_applies_to_every_part() {
        let rich = RichText::from_markdown("```sh\nfirst line\nsecond line\n```");
        let parts: Vec<_> = split(&rich, SplitOptions { max_length: 15, split_anywhere: false }, |_| true).collect();
        assert_eq!(parts, ["first line", "second line"].map(|line| RichText::styled(line, Style::Block("sh".into()))));
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn split_preserves_every_grapheme_and_respects_max_length(
            markdown in r"(word|é|e\u{301}|👨‍👩‍👧|🇩🇪|日本| |  |\n|\n\n|\*\*|\*|`|\n```\n|\n- |\n  - |\n> |\n# |\[a\]\(https://a\.example\)|\|a\|b\|\n\|-\|-\|\n){0,200}",
            max_length in 12..200usize,
            split_anywhere: bool,
        ) {
            let rich = RichText::from_markdown(&markdown);
            let mut open: Vec<&Span> = Vec::new();
            for span in &rich.spans {
                open.retain(|outer| outer.range.end > span.range.start);
                prop_assert!(open.iter().all(|outer| outer.range.start <= span.range.start && span.range.end <= outer.range.end));
                open.push(span);
            }
            // A platform that counts UTF-16 units, and charges for each style.
            let get_size = |part: &RichText| part.text.encode_utf16().count() + part.spans.len().min(3);
            let parts: Vec<RichText> = split(&rich, SplitOptions { max_length, split_anywhere }, |part| get_size(part) <= max_length).collect();
            for part in &parts {
                prop_assert!(get_size(part) <= max_length && !part.text.trim().is_empty());
                prop_assert!(part.spans.iter().all(|span| part.text.get(span.range.clone()).is_some_and(|text| !text.is_empty())));
            }
            let list_graphemes = |text: &str| text.graphemes(true).filter(|cluster| !cluster.trim().is_empty()).map(str::to_owned).collect::<Vec<_>>();
            prop_assert_eq!(parts.iter().flat_map(|part| list_graphemes(&part.text)).collect::<Vec<_>>(), list_graphemes(&rich.text));
        }
    }
}
