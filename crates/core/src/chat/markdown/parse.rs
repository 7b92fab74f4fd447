//! Parses a model's Markdown into [`RichText`].

use std::mem::discriminant;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use reqwest::Url;

use crate::chat::markdown::literal::{mask_literals, unmask_literals};
use crate::chat::markdown::rich_text::{RichText, Span, Style};
use crate::chat::markdown::table::{format_table, read_table};

/// A limit on list indentation, which keeps the output size proportional to the input size.
const MAX_INDENT: usize = 8;
/// A longer URL is written as plain text, which can be split across messages.
const MAX_URL_LENGTH: usize = 900;

impl RichText {
    /// Parses Markdown in which nothing is escaped, so that backslashes and code-like punctuation are literal text.
    pub fn from_markdown(markdown: &str) -> Self {
        Self::parse_markdown(markdown, mask_literals)
    }

    /// Parses CommonMark, in which a backslash escapes punctuation.
    pub fn from_escaped_markdown(markdown: &str) -> Self {
        Self::parse_markdown(markdown, str::to_owned)
    }

    fn parse_markdown(markdown: &str, preprocess: fn(&str) -> String) -> Self {
        // The parser treats a lone `\r` as a line ending only in some contexts, and can then skip a whole line.
        let markdown = &*preprocess(&markdown.replace("\r\n", "\n").replace('\r', "\n"));
        let mut builder = Builder::default();
        let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
        let (mut events, mut consumed) = (Parser::new_ext(markdown, options).into_offset_iter(), 0);
        while let Some((event, range)) = events.next() {
            // A list or a quote is not consumed until its end, because a definition may be between its blocks.
            let (before, after) = match event {
                Event::Start(Tag::List(_) | Tag::Item | Tag::BlockQuote(_)) => (range.start, range.start),
                Event::End(_) => (range.end, range.end),
                _ => (range.start, range.end),
            };
            builder.push_definitions(markdown.get(consumed..before).unwrap_or_default());
            consumed = consumed.max(after);
            match event {
                Event::Start(Tag::Table(alignments)) => {
                    builder.push_newlines(2);
                    let rows = read_table(markdown, &mut events);
                    builder.push_styled(&format_table(&rows, &alignments), Style::Table(rows));
                }
                Event::Start(Tag::Item) => {
                    builder.start_item(&markdown[range]);
                    builder.open_span(None);
                }
                // CommonMark removes the indentation of a paragraph's lines, which matters in code and stack traces.
                Event::SoftBreak | Event::HardBreak
                    if builder.lists.is_empty() && !builder.is_inside(&Style::Quote) =>
                {
                    let next_line = &markdown[range.end..];
                    builder.push("\n");
                    builder.push(&next_line[..next_line.len() - next_line.trim_start_matches([' ', '\t']).len()]);
                }
                event => builder.handle_event(event),
            }
        }
        builder.push_definitions(&markdown[consumed..]);
        let mut rich = builder.rich;
        rich.spans.retain(|span| !span.range.is_empty());
        rich
    }
}

#[derive(Default)]
struct Builder {
    rich: RichText,
    /// For each open tag, the index of the span that it started.
    open_tags: Vec<Option<usize>>,
    /// The indexes of the open spans.
    open_spans: Vec<usize>,
    /// For each open list, its item count while every item has the number 1, which requests automatic numbering.
    lists: Vec<Option<u64>>,
    /// For each open link that cannot be clickable, its target and the offset of its text.
    targets: Vec<Option<(String, usize)>>,
    /// Nothing has followed a list item's marker or a quote's start yet.
    is_at_block_start: bool,
    after_definition: bool,
}

impl Builder {
    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Start(tag) => {
                let style = self.start_tag(tag);
                self.open_span(style);
            }
            Event::End(tag) => {
                if matches!(tag, TagEnd::CodeBlock | TagEnd::HtmlBlock)
                    && self.rich.text.ends_with('\n')
                    && !self.is_innermost_span_empty()
                {
                    self.rich.text.pop();
                }
                self.close_span();
                match tag {
                    TagEnd::List(_) => drop(self.lists.pop()),
                    TagEnd::Link | TagEnd::Image => self.push_link_target(),
                    _ => {}
                }
            }
            // HTML is kept as text: no platform renders it, and `Vec<String>` parses as HTML.
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => self.push(&text),
            Event::Code(code) => self.push_styled(&code, Style::Code),
            Event::SoftBreak | Event::HardBreak => self.push("\n"),
            Event::Rule => {
                self.push_newlines(2);
                self.push("———");
            }
            Event::TaskListMarker(done) => {
                self.push(if done { "☑ " } else { "☐ " });
                self.is_at_block_start = true;
            }
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => {}
        }
    }

    fn start_tag(&mut self, tag: Tag) -> Option<Style> {
        let gap = if self.lists.is_empty() { 2 } else { 1 };
        match tag {
            Tag::Strong => return Some(Style::Bold),
            Tag::Emphasis => return Some(Style::Italic),
            Tag::Strikethrough => return Some(Style::Strike),
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                let target = unmask_literals(&dest_url);
                let url = Url::parse(&target)
                    .ok()
                    .filter(|url| ["http", "https"].contains(&url.scheme()) && url.as_str().len() <= MAX_URL_LENGTH);
                // Normalization adds a slash after a bare host.
                let url = url
                    .map(String::from)
                    .map(|url| if url.strip_suffix('/') == Some(&*target) { target.clone() } else { url });
                let link = url.map(Style::Link).filter(|link| !self.is_inside(link));
                self.targets.push(link.is_none().then_some((target, self.rich.text.len())));
                return link;
            }
            // These start on a line of their own even at the start of a list item.
            Tag::CodeBlock(_) | Tag::BlockQuote(_) | Tag::Heading { .. }
                if self.is_at_block_start && !self.is_at_line_start() =>
            {
                self.rich.text.push('\n')
            }
            _ => self.push_newlines(gap),
        }
        match tag {
            Tag::List(_) => self.lists.push(Some(0)),
            Tag::Heading { level, .. } => return Some(Style::Heading(level as u8)),
            Tag::BlockQuote(_) => {
                self.is_at_block_start = true;
                return Some(Style::Quote);
            }
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                let info = unmask_literals(&info);
                let language = info.chars().take_while(|&c| c.is_ascii_alphanumeric() || "+#-_".contains(c)).take(24);
                // An info string with more than a language, such as a file name, is content.
                if info.contains(|c: char| !c.is_ascii_alphanumeric() && !"+#-_,".contains(c)) {
                    self.push(&format!("{info}\n"));
                }
                return Some(Style::Block(language.collect()));
            }
            Tag::CodeBlock(CodeBlockKind::Indented) => return Some(Style::Block(String::new())),
            _ => {}
        }
        None
    }

    /// Keeps the link definitions in `skipped`, source that produced no event. `[ERROR]: timeout` parses as one.
    fn push_definitions(&mut self, skipped: &str) {
        if let Some(start) = skipped.find('[').filter(|_| skipped.contains("]:")) {
            self.push_newlines(if self.lists.is_empty() { 2 } else { 1 });
            self.push(skipped[start..].trim_end());
            self.after_definition = true;
        }
    }

    /// Keeps a written number. CommonMark numbers items consecutively, which would change `404.` after `200.` to `201.`.
    fn format_item_marker(&mut self, item_source: &str) -> String {
        let source = item_source.trim_start();
        let (digits, suffix) = source.split_at(source.find(|c: char| !c.is_ascii_digit()).unwrap_or(source.len()));
        let Some(item_count) = self.lists.last_mut().filter(|_| !digits.is_empty()) else { return "• ".into() };
        *item_count = item_count.filter(|_| digits == "1").map(|count| count + 1);
        let number = item_count.map_or_else(|| digits.to_owned(), |count| count.to_string());
        format!("{number}{} ", if suffix.starts_with(')') { ')' } else { '.' })
    }

    fn start_item(&mut self, item_source: &str) {
        self.is_at_block_start &= self.is_at_line_start();
        self.push_newlines(1);
        self.push(&"  ".repeat(self.lists.len().saturating_sub(1).min(MAX_INDENT)));
        let marker = self.format_item_marker(item_source);
        self.push(&marker);
        self.is_at_block_start = true;
    }

    /// Writes out the target of a link that is not clickable, such as a file path.
    fn push_link_target(&mut self) {
        if let Some((target, start)) = self.targets.pop().flatten()
            && !target.is_empty()
            && self.rich.text.get(start..) != Some(target.trim_start_matches("mailto:"))
        {
            self.push(&format!(" ({target})"));
        }
    }

    fn is_inside(&self, style: &Style) -> bool {
        self.open_spans.iter().any(|&span| discriminant(&self.rich.spans[span].style) == discriminant(style))
    }

    fn is_innermost_span_empty(&self) -> bool {
        self.open_spans.last().is_some_and(|&span| self.rich.spans[span].range.start == self.rich.text.len())
    }

    fn open_span(&mut self, style: Option<Style>) {
        let at = self.rich.text.len();
        let span = style.filter(|style| !self.is_inside(style)).map(|style| {
            self.rich.spans.push(Span { range: at..at, style });
            self.rich.spans.len() - 1
        });
        self.open_spans.extend(span);
        self.open_tags.push(span);
    }

    fn close_span(&mut self) {
        let Some(span) = self.open_tags.pop().flatten() else { return };
        if let Span { range, style: Style::Link(url) } = &self.rich.spans[span]
            && range.start == self.rich.text.len()
        {
            self.push(&url.clone());
        }
        self.open_spans.pop();
        self.rich.spans[span].range.end = self.rich.text.len();
    }

    fn push_styled(&mut self, text: &str, style: Style) {
        if style.get_block_language().is_some() && !self.is_at_line_start() {
            self.rich.text.push('\n');
        }
        self.open_span(Some(style));
        self.push(text);
        self.close_span();
    }

    fn push(&mut self, text: &str) {
        // Text in a tight list item that follows a code block or a quote has no paragraph to set it apart.
        let ends_a_block = |span: &Span| {
            matches!(span.style, Style::Block(_) | Style::Table(_) | Style::Quote | Style::Heading(_))
                && span.range.end == self.rich.text.len()
                && !span.range.is_empty()
        };
        let after_definition = std::mem::take(&mut self.after_definition) && !self.is_at_line_start();
        if (after_definition || self.rich.spans.iter().rev().take(8).any(ends_a_block)) && !text.starts_with('\n') {
            self.rich.text.push('\n');
            for &span in &self.open_spans {
                let start = &mut self.rich.spans[span].range.start;
                *start += usize::from(*start + 1 == self.rich.text.len());
            }
        }
        self.rich.text.push_str(&unmask_literals(text));
        self.is_at_block_start = false;
    }

    fn is_at_line_start(&self) -> bool {
        self.rich.text.is_empty() || self.rich.text.ends_with('\n')
    }

    /// Ensures that the text ends with `newlines` line breaks.
    fn push_newlines(&mut self, newlines: usize) {
        if !self.rich.text.is_empty() && !self.is_at_block_start {
            let present = self.rich.text.bytes().rev().take(newlines).take_while(|&byte| byte == b'\n').count();
            self.rich.text.push_str(&"\n".repeat(newlines - present));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn list_styles(rich: &RichText) -> Vec<(&str, Style)> {
        rich.spans.iter().map(|span| (&rich.text[span.range.clone()], span.style.clone())).collect()
    }

    #[test]
    fn punctuation_and_angle_brackets_need_no_escaping() {
        let rich = RichText::from_markdown("**Done.** See a_b.rs (v1.2)! `Vec<u8>` or Vec<String>\nnext");
        assert_eq!(rich.text, "Done. See a_b.rs (v1.2)! Vec<u8> or Vec<String>\nnext");
        assert_eq!(list_styles(&rich), [("Done.", Style::Bold), ("Vec<u8>", Style::Code)]);
    }

    #[test]
    fn blocks_are_laid_out_as_text() {
        let rich = RichText::from_markdown(
            "# Plan\n3. one\n   - [x] sub\n4. two\n   ```rust,ignore\n   a\n   ```\n   after\n\n> a\n> > b\n\n---\nend",
        );
        assert_eq!(rich.text, "Plan\n\n3. one\n  • ☑ sub\n4. two\na\nafter\n\na\n\nb\n\n———\n\nend");
        assert_eq!(
            list_styles(&rich),
            [("Plan", Style::Heading(1)), ("a", Style::Block("rust".into())), ("a\n\nb", Style::Quote)]
        );
    }

    #[test]
    fn non_http_link_target_is_written_as_text() {
        let rich = RichText::from_markdown(
            "[main](src/main.rs) [x](tg://user?id=1) [docs](https://a.example/ü) ![](https://a.example/p)",
        );
        assert_eq!(rich.text, "main (src/main.rs) x (tg://user?id=1) docs https://a.example/p");
        assert_eq!(list_styles(&rich)[0], ("docs", Style::Link("https://a.example/%C3%BC".into())));
    }

    #[test]
    fn table_is_aligned_by_display_width() {
        let rich = RichText::from_markdown("| name | n |\n|---|--:|\n| 日本 | 10 |\n| `a` | 2 |");
        let rows = [["name", "n"], ["日本", "10"], ["a", "2"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(list_styles(&rich), [("name |  n\n-----+---\n日本 | 10\na    |  2", Style::Table(rows.into()))]);
        assert_eq!(rich.slice(0..4), RichText::styled("name", Style::Block(String::new())));
    }

    #[test]
    fn list_keeps_written_numbers() {
        assert_eq!(RichText::from_markdown("200. a\n404. b").text, "200. a\n404. b");
        assert_eq!(RichText::from_markdown("1. a\n1. b").text, "1. a\n2. b");
    }

    #[test]
    fn expand_links_keeps_other_styles() {
        let rich = RichText::from_markdown("**[a](http://b)** [c](http://d.example) `e`");
        let rich = rich.expand_links(|url| !url.contains('.'));
        let link = Style::Link("http://d.example".into());
        assert_eq!(list_styles(&rich), [("a (http://b)", Style::Bold), ("c", link), ("e", Style::Code)]);
    }

    #[test]
    fn linked_image_in_cell_keeps_both_targets() {
        assert_eq!(RichText::from_markdown("|a|\n|-|\n|[![b](/c)](/d)|").text, "a\n-----------\nb (/c) (/d)");
    }

    #[test]
    fn short_row_is_not_padded_to_table_width() {
        let rich = RichText::from_markdown("|one|two|six|\n|-|-|-|\n|a|\n| |b|");
        assert_eq!(rich.text, "one | two | six\n----+-----+----\na\n    | b");
    }

    #[test]
    fn link_definitions_info_strings_and_surplus_cells_are_kept() {
        for (markdown, text) in [
            (
                "[INFO]: up\n[INFO]: down\n\nso\n\n[1]: https://a.example",
                "[INFO]: up\n[INFO]: down\n\nso\n\n[1]: https://a.example",
            ),
            ("- [TODO]: later\n  *now*\n- next", "• [TODO]: later\nnow\n• next"),
            ("```rust src/main.rs\nfn\n```", "rust src/main.rs\nfn"),
            ("```src/main.rs\nfn\n```", "src/main.rs\nfn"),
            ("|a|\n|-|\n| b || c |", "a\n------\nb || c"),
        ] {
            assert_eq!(RichText::from_markdown(markdown).text, text);
        }
    }

    #[test]
    fn all_line_endings_parse_identically() {
        for markdown in ["a\n```sh\nb\n```\nc", "    a\n    b\n", "[a]: b\n[c]: d"] {
            for end in ["\r", "\r\n"] {
                assert_eq!(RichText::from_markdown(&markdown.replace('\n', end)), RichText::from_markdown(markdown));
            }
        }
        assert_eq!(RichText::from_markdown("\ta\n\rword").text, "a\n\nword");
    }

    #[test]
    fn empty_link_stays_inside_its_quote() {
        let rich = RichText::from_markdown("```\na\n\n\n```\n> [](https://a.example/)x");
        let link = Style::Link("https://a.example/".into());
        assert_eq!(list_styles(&rich)[1..], [("https://a.example/x", Style::Quote), ("https://a.example/", link)]);
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn parsing_preserves_every_word(
            markdown in r"(word| |\n|\n\n|\*\*|_|a~~|`c`|\n```\n|\n```sh word\n|\n- |\n  1\. |\n- \[x\] |\n> |\n# |\n    |\n---\n|<b>|\\|\[ref\]|\n\[(ref|word)\]: |\[a word\]\(to/word\)|\||\n\|a\|b\|\n\|-\|-\|\n){0,60}",
        ) {
            let count_words = |text: &str| text.matches("word").count();
            prop_assert!(count_words(&RichText::from_markdown(&markdown).text) >= count_words(&markdown));
        }
    }
}
