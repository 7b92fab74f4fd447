//! Renders [`RichText`] in a platform's Markdown dialect.

use std::iter::Peekable;
use std::ops::Range;

use crate::chat::markdown::rich_text::{RichText, Span, Style};

/// A platform's syntax, and the escaping that prevents text from being parsed as markup or as a mention.
pub trait Dialect {
    /// Deeper headings are rendered in bold.
    const MAX_HEADING_LEVEL: u8;
    /// `text` may start anywhere in a line and may contain several lines.
    fn escape_text(text: &str) -> String;
    /// Inline code, with its delimiters.
    fn render_code(code: &str) -> String;
    /// A code block, with its fences.
    fn render_block(language: &str, code: &str) -> String;
    /// `label` is already rendered; `plain_label` is the same text without markup.
    fn render_link(label: &str, plain_label: &str, url: &str) -> String;
}

impl RichText {
    pub fn to_markdown<D: Dialect>(&self) -> String {
        self.render_range::<D>(0..self.text.len(), &mut self.spans.iter().peekable())
    }

    /// Recurses once for each kind of style at most.
    fn render_range<'a, D: Dialect>(
        &self,
        range: Range<usize>,
        spans: &mut Peekable<impl Iterator<Item = &'a Span>>,
    ) -> String {
        let (mut output, mut offset) = (String::new(), range.start);
        while let Some(span) = spans.next_if(|span| span.range.start < range.end) {
            output += &D::escape_text(&self.text[offset..span.range.start]);
            let plain_text = &self.text[span.range.clone()];
            let mut render_inner = || self.render_range::<D>(span.range.clone(), spans);
            output += &match &span.style {
                Style::Bold => enclose("**", &render_inner()),
                Style::Italic => enclose("*", &render_inner()),
                Style::Strike => enclose("~~", &render_inner()),
                Style::Code => D::render_code(plain_text),
                Style::Block(language) => D::render_block(language, plain_text),
                Style::Table(_) => D::render_block("", plain_text),
                Style::Link(url) => D::render_link(&render_inner(), plain_text, url),
                Style::Quote => format!("> {}", render_inner().replace('\n', "\n> ")),
                Style::Heading(level) if *level <= D::MAX_HEADING_LEVEL => {
                    format!("{} {}", "#".repeat((*level).into()), render_inner())
                }
                Style::Heading(_) => enclose("**", &render_inner()),
                Style::Native => render_inner(),
            };
            offset = span.range.end;
        }
        output + &D::escape_text(&self.text[offset..range.end])
    }
}

/// A delimiter must touch the text that it styles, and splitting may have left whitespace at either end.
fn enclose(delimiter: &str, inner: &str) -> String {
    let trimmed = inner.trim();
    match inner.split_once(trimmed) {
        Some((before, after)) if !trimmed.is_empty() => [before, delimiter, trimmed, delimiter, after].concat(),
        _ => inner.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Plain;

    impl Dialect for Plain {
        const MAX_HEADING_LEVEL: u8 = 1;

        fn escape_text(text: &str) -> String {
            text.replace('*', "\\*")
        }

        fn render_code(code: &str) -> String {
            format!("`{code}`")
        }

        fn render_block(language: &str, code: &str) -> String {
            format!("```{language}\n{code}\n```")
        }

        fn render_link(label: &str, _: &str, url: &str) -> String {
            format!("[{label}]({url})")
        }
    }

    #[test]
    fn nested_styles_round_trip() {
        let markdown = "# A\n\n> **b *c* `*`** 2 * 3\n> [~~d~~](https://a.example/)\n\n```sh\n*\n```";
        assert_eq!(RichText::from_markdown(markdown).to_markdown::<Plain>(), markdown.replace(" * ", " \\* "));
        assert_eq!(RichText::from_markdown("## A\n**b c**").slice(0..5).to_markdown::<Plain>(), "**A**\n\n**b** ");
    }
}
