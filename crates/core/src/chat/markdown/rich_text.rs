//! Styled text, independent of any platform's markup.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Plain text with style spans. Lists and tables are already laid out in the text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RichText {
    pub text: String,
    /// Non-empty, properly nested and sorted by start, the outer span first. No style is nested in itself, and code
    /// contains no spans.
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// Byte offsets into the text.
    pub range: Range<usize>,
    pub style: Style,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Style {
    Bold,
    Italic,
    Strike,
    Code,
    /// A code block and its language, which is empty or one ASCII word.
    Block(String),
    /// The rows of a table, header first. A row omits its trailing empty cells. The text is the table's fixed-width
    /// layout, which a platform without tables shows as a code block.
    Table(Vec<Vec<String>>),
    /// A percent-encoded `http` or `https` URL.
    Link(String),
    Quote,
    Heading(u8),
    /// The text is in the platform's native markup and is sent unchanged.
    Native,
}

impl Style {
    /// Returns the language if the text is shown as a code block.
    pub fn get_block_language(&self) -> Option<&str> {
        match self {
            Self::Block(language) => Some(language),
            Self::Table(_) => Some(""),
            _ => None,
        }
    }
}

impl RichText {
    pub fn literal(text: impl Into<String>) -> Self {
        Self { text: text.into(), spans: Vec::new() }
    }

    pub fn styled(text: impl Into<String>, style: Style) -> Self {
        let text = text.into();
        Self { spans: (!text.is_empty()).then_some(Span { range: 0..text.len(), style }).into_iter().collect(), text }
    }

    /// Appends `separator` and `other`.
    pub fn join(mut self, separator: &str, other: Self) -> Self {
        self.text.push_str(separator);
        let offset = self.text.len();
        self.text.push_str(&other.text);
        self.spans.extend(
            other
                .spans
                .into_iter()
                .map(|Span { range, style }| Span { range: range.start + offset..range.end + offset, style }),
        );
        self
    }

    /// Returns `range` of the text, with the overlapping spans clipped to it. A clipped table becomes a code block.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let overlapping = self
            .spans
            .iter()
            .take_while(|span| span.range.start < range.end)
            .filter(|span| span.range.end > range.start);
        let clip = |at: usize| at.clamp(range.start, range.end) - range.start;
        let spans = overlapping.map(|span| {
            let range = clip(span.range.start)..clip(span.range.end);
            let is_partial_table = matches!(span.style, Style::Table(_)) && range.len() < span.range.len();
            Span { range, style: if is_partial_table { Style::Block(String::new()) } else { span.style.clone() } }
        });
        Self { spans: spans.filter(|span| !span.range.is_empty()).collect(), text: self.text[range].to_owned() }
    }

    /// Removes the styles and writes each link's URL after its text.
    pub fn to_plain(&self) -> Self {
        Self::literal(self.expand_links(|_| true).text)
    }

    /// Replaces each link whose URL satisfies `should_expand` by its text and the URL. Other styles are kept.
    pub fn expand_links(&self, should_expand: impl Fn(&str) -> bool) -> Self {
        let (mut text, mut copied_length, mut spans) = (String::new(), 0, Vec::new());
        // For each URL, its offset in the original text and the total length that has been inserted up to its end.
        let mut insertions = Vec::new();
        for span in &self.spans {
            match &span.style {
                Style::Link(url) if should_expand(url) => {
                    if self.text[span.range.clone()] != **url {
                        text.extend([&self.text[copied_length..span.range.end], " (", url, ")"]);
                        copied_length = span.range.end;
                        insertions.push((copied_length, text.len() - copied_length));
                    }
                }
                _ => spans.push(span.clone()),
            }
        }
        let shift = |offset: usize| {
            let count = insertions.partition_point(|&(insertion_offset, _)| insertion_offset <= offset);
            offset + insertions[..count].last().map_or(0, |&(_, length)| length)
        };
        for span in &mut spans {
            span.range = shift(span.range.start)..shift(span.range.end);
        }
        Self { text: text + &self.text[copied_length..], spans }
    }
}
