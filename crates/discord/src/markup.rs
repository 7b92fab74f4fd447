//! Renders rich text in Discord's Markdown dialect.

use sluice_core::chat::markdown::{Dialect, find_url};
use sluice_core::chat::{AdapterError, RichText};

/// In UTF-16 code units. Discord does not document its unit, and no other character count is greater.
pub const MAX_TEXT_LENGTH: usize = 2000;
/// Backticks cannot be escaped inside code, so this splits a sequence of them that would end the code.
const ZERO_WIDTH_SPACE: char = '\u{200b}';

pub fn render_markup(text: &RichText) -> Result<String, AdapterError> {
    let markup = Some(text.to_markdown::<Markup>()).filter(|markup| markup.encode_utf16().count() <= MAX_TEXT_LENGTH);
    markup.ok_or_else(|| AdapterError::Rejected(format!("the text exceeds {MAX_TEXT_LENGTH} characters")))
}

struct Markup;

impl Dialect for Markup {
    const MAX_HEADING_LEVEL: u8 = 3;

    fn escape_text(text: &str) -> String {
        let (mut output, mut remaining) = (String::new(), text);
        // A backslash would become part of a URL. A URL in angle brackets needs no escaping.
        while let Some((prefix, url, suffix)) = find_url(remaining) {
            output.extend([&*escape_markup(prefix), "<", url, ">"]);
            remaining = suffix;
        }
        output + &escape_markup(remaining)
    }

    fn render_code(code: &str) -> String {
        if !code.contains('`') {
            return format!("`{code}`");
        }
        let get_padding = |has_backtick: bool| if has_backtick { " " } else { "" };
        let [left, right] = [code.starts_with('`'), code.ends_with('`')].map(get_padding);
        format!("``{left}{}{right}``", split_backtick_runs(code, 1))
    }

    fn render_block(language: &str, code: &str) -> String {
        format!("```{language}\n{}\n```", split_backtick_runs(code, 2))
    }

    fn render_link(label: &str, plain_label: &str, url: &str) -> String {
        // Discord does not render a masked link whose label resembles a URL or contains brackets or newlines.
        if plain_label == url {
            format!("<{url}>")
        } else if plain_label.contains("://") || plain_label.contains(['[', ']', '\n']) {
            format!("{label} (<{url}>)")
        } else {
            format!("[{label}](<{}>)", url.replace('(', "%28").replace(')', "%29"))
        }
    }
}

fn escape_markup(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    // Whether the line so far is blank, and whether it is a number that could start a list item.
    let (mut is_blank, mut is_number) = (true, false);
    for character in text.chars() {
        let starts_block = (is_blank && matches!(character, '#' | '>' | '-')) || (is_number && character == '.');
        if starts_block || matches!(character, '\\' | '*' | '_' | '~' | '`' | '|' | '[' | ']' | '<') {
            escaped.push('\\');
        }
        escaped.push(character);
        is_number = character.is_ascii_digit() && (is_blank || is_number);
        is_blank = character == '\n' || (is_blank && character.is_whitespace());
    }
    escaped
}

fn split_backtick_runs(code: &str, max_length: usize) -> String {
    let (mut output, mut run_length) = (String::with_capacity(code.len()), 0);
    for character in code.chars() {
        run_length = if character == '`' { run_length + 1 } else { 0 };
        if run_length > max_length {
            output.push(ZERO_WIDTH_SPACE);
            run_length = 1;
        }
        output.push(character);
    }
    output
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn render_markup_converts_markdown_to_discord_dialect() {
        for (markdown, expected) in [
            ("**a** _b_ a_b <@1> ||c||", r"**a** *b* a\_b \<@1> \|\|c\|\|"),
            ("### a\n#### b", "### a\n\n**b**"),
            ("(see https://a.example/a_b).", "(see <https://a.example/a_b>)."),
            ("https://a.example/a_(b), <https://a.example/>", "<https://a.example/a_(b)>, <https://a.example/>"),
            ("[a](https://a.example/(b))", "[a](<https://a.example/%28b%29>)"),
            ("[https://a.example/](https://b.example/)", "<https://a.example/> (<https://b.example/>)"),
            ("``` `a`` b ```", "`` `a`\u{200b}` b``"),
            ("````md\n```\n````", "```md\n``\u{200b}`\n```"),
        ] {
            assert_eq!(render_markup(&RichText::from_markdown(markdown)).unwrap(), expected);
        }
        assert_eq!(render_markup(&RichText::literal("-# a-b\n 12. 3.4")).unwrap(), "\\-# a-b\n 12\\. 3.4");
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn render_block_prevents_early_closing_fence(code in "[`a\n]{1,30}") {
            let block = Markup::render_block("", &code);
            prop_assert_eq!(block.matches("```").count(), 2);
            prop_assert_eq!(block.replace(ZERO_WIDTH_SPACE, ""), format!("```\n{code}\n```"));
        }
    }
}
