//! Hides from the Markdown parser the punctuation that is literal text, as in paths, globs, identifiers and formulas.
//!
//! CommonMark would remove characters from `C:\a\.b`, `__init__.py` and `2*3*4`. Each such character is replaced by a
//! placeholder before parsing and restored afterwards. The round trip is the identity, so code needs no special case.

use crate::chat::markdown::url::{is_wide, measure_url};

const MASKED_CHARACTERS: [char; 9] = ['\\', '&', '<', '>', '+', '(', '*', '_', '~'];
/// Unicode noncharacters, which are reserved for a program's internal use. The parser treats them as letters.
const PLACEHOLDERS: [char; 9] =
    ['\u{fdd0}', '\u{fdd1}', '\u{fdd2}', '\u{fdd3}', '\u{fdd4}', '\u{fdd5}', '\u{fdd6}', '\u{fdd7}', '\u{fdd8}'];
/// Inserted between a delimiter and punctuation that it styles, which CommonMark rejects in `**結果：**成功`.
const FILLER: char = '\u{fdd9}';
/// Bounds each lookahead, which keeps the cost linear.
const MAX_LOOKAHEAD: usize = 256;
/// A `*` after one of these declares a pointer.
const C_TYPES: [&str; 7] = ["char", "int", "void", "float", "double", "bool", "const"];

fn translate_character(character: char, from: &[char], to: &[char]) -> char {
    from.iter().position(|&candidate| candidate == character).map_or(character, |index| to[index])
}

/// Checks for the first UTF-8 byte of the placeholders and of the filler, which is much faster than decoding.
fn may_contain_placeholder(text: &str) -> bool {
    text.as_bytes().contains(&0xef)
}

/// Restores the characters that [`mask_literals`] replaced.
pub fn unmask_literals(text: &str) -> String {
    if !may_contain_placeholder(text) {
        return text.into();
    }
    text.chars().filter(|&c| c != FILLER).map(|c| translate_character(c, &PLACEHOLDERS, &MASKED_CHARACTERS)).collect()
}

pub fn mask_literals(markdown: &str) -> String {
    let markdown = markdown.replace(|c| (PLACEHOLDERS[0]..=FILLER).contains(&c), "\u{fffd}");
    let mut output = String::with_capacity(markdown.len());
    // Compilers underline source code with tildes, so only pairs of exactly three are code fences.
    let has_tilde_fences = markdown.lines().filter(|line| is_tilde_fence(line)).count().is_multiple_of(2);
    for line in markdown.split_inclusive('\n') {
        mask_line(line, has_tilde_fences && is_tilde_fence(line), &mut output);
    }
    output
}

fn is_tilde_fence(line: &str) -> bool {
    line.trim_start_matches([' ', '>']).strip_prefix("~~~").is_some_and(|info| !info.contains(['~', '^']))
}

fn mask_line(line: &str, is_fence: bool, output: &mut String) {
    let indent_length = line.len() - line.trim_start().len();
    let (is_table_row, is_rule) = (line[indent_length..].starts_with('|'), line.trim() == "* * *");
    // Whether the last `[` follows an expression, as in `handlers[name](event)`.
    let (mut offset, mut is_subscript) = (0, false);
    // The end of the last bare URL, and the delimiter that opened the current word.
    let (mut url_end, mut word_opener) = (0, None);
    while let Some(character) = line[offset..].chars().next() {
        // Letters and digits change no state, except for the `h` that may start a URL.
        let plain_length =
            line[offset..].bytes().take_while(|&byte| byte.is_ascii_alphanumeric() && byte != b'h').count();
        if plain_length > 0 {
            output.push_str(&line[offset..offset + plain_length]);
            offset += plain_length;
            continue;
        }
        if offset >= url_end && is_web_url(&line[offset..]) {
            url_end = offset + measure_url(&line[offset..]);
        }
        let is_delimiter = matches!(character, '*' | '_' | '~');
        let prefix = &line[..offset];
        let suffix = if is_delimiter {
            line[offset..].trim_start_matches(character)
        } else {
            &line[offset + character.len_utf8()..]
        };
        let token = &line[offset..line.len() - suffix.len()];
        let suffix = &suffix[..suffix.floor_char_boundary(MAX_LOOKAHEAD)];
        let run = DelimiterRun { prefix, token, suffix };
        let can_open = is_delimiter && offset >= url_end && run.can_open();
        // A suffix may follow a bold word, as in `**API**s`.
        let can_close =
            is_delimiter && (run.can_close() || (run.is_strong() && word_opener == Some(token) && !can_open));
        if is_delimiter || character.is_whitespace() || "/\\".contains(character) {
            word_opener = (can_open && !can_close).then_some(token);
        }
        let is_literal = match character {
            '\\' => !(is_table_row && suffix.starts_with('|')),
            '&' => true,
            '<' => !(is_web_url(suffix) || prefix.ends_with("](")),
            // A Python prompt, a comparison or a redirection, and a line of a diff.
            '>' => offset == indent_length && suffix.starts_with(|c: char| !c.is_whitespace()),
            '+' => offset == indent_length,
            '(' => prefix.ends_with(']') && !is_link_target(suffix, is_subscript),
            '~' => !(can_open || can_close || is_fence),
            _ => is_delimiter && !(can_open || can_close || is_rule || run.is_block_marker()),
        };
        if character == '[' && !prefix.ends_with(']') {
            is_subscript = prefix.ends_with(|c: char| c.is_ascii_alphanumeric() || c == ')');
        }
        let needs_filler = |c: char| character != '_' && !c.is_alphanumeric() && !"*_~".contains(c);
        output.extend((can_close && prefix.ends_with(needs_filler)).then_some(FILLER));
        if is_literal {
            output.extend(token.chars().map(|c| translate_character(c, &MASKED_CHARACTERS, &PLACEHOLDERS)));
        } else {
            output.push_str(token);
        }
        output.extend((can_open && suffix.starts_with(needs_filler)).then_some(FILLER));
        offset += token.len();
    }
}

/// Whether `character` is Chinese, Japanese, Korean, Thai, Lao, Burmese or Khmer.
fn is_unspaced(character: char) -> bool {
    is_wide(character) || matches!(character, '\u{e00}'..='\u{eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}')
}

fn is_identifier_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn get_last_identifier(text: &str) -> &str {
    let text = &text[text.ceil_char_boundary(text.len().saturating_sub(MAX_LOOKAHEAD))..];
    &text[text.trim_end_matches(is_identifier_character).len()..]
}

fn is_web_url(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://")
}

/// Whether `text`, which follows `](`, is a URL or a path, as opposed to arguments or a group in a regular expression.
fn is_link_target(text: &str, is_subscript: bool) -> bool {
    let target = text.trim_start_matches('<').split([')', ' ']).next().unwrap_or_default();
    let is_path = target.contains(['/', '.', ':', '#']) && !target.contains(['\\', '|', '[', '*', '+', '^', '$']);
    is_web_url(target) || (is_path && !is_subscript)
}

/// A sequence of one of `*`, `_` and `~`, with the text around it on its line.
struct DelimiterRun<'a> {
    prefix: &'a str,
    token: &'a str,
    suffix: &'a str,
}

impl DelimiterRun<'_> {
    /// Whether this is a list marker or a rule. The fields of a cron schedule are neither.
    fn is_block_marker(&self) -> bool {
        let is_isolated = [self.prefix.chars().next_back(), self.suffix.chars().next()]
            .into_iter()
            .all(|neighbor| neighbor.is_none_or(char::is_whitespace));
        let is_schedule = self.suffix.starts_with(" * ") || self.suffix.starts_with(" */");
        is_isolated && !is_schedule
    }

    fn is_emphasis_token(&self) -> bool {
        matches!(self.token, "*" | "**" | "***" | "_" | "__" | "___" | "~~")
    }

    /// These delimiters are rare in code, so they are recognized in more contexts.
    fn is_strong(&self) -> bool {
        matches!(self.token, "**" | "***" | "~~")
    }

    /// Any character of a script without spaces is a boundary. An underscore still joins words.
    fn is_word_boundary(&self, c: char) -> bool {
        let is_separator = !c.is_alphanumeric() || (is_unspaced(c) && !self.token.starts_with('_'));
        c.is_whitespace() || (!c.is_ascii() && is_separator)
    }

    fn can_open(&self) -> bool {
        let Self { prefix, suffix, .. } = *self;
        let follows_boundary =
            prefix.chars().next_back().is_none_or(|c| self.is_word_boundary(c) || "([{\"'*_~>|".contains(c))
                || (self.is_strong() && (prefix.ends_with([':', '-', '=', ',', '!', '?']) || prefix.ends_with("**/")));
        let excluded = if self.is_strong() { ",;:)]}" } else { ",;:)]}./\\_-=~" };
        let precedes_text = suffix.starts_with(|c: char| !c.is_whitespace() && !excluded.contains(c));
        // `**/a/**` and `**/*.rs` are globs, but `**/etc/hosts**` is a bold path.
        let is_glob = suffix.starts_with('/')
            && suffix
                .split_whitespace()
                .next()
                .and_then(|word| word.split_once('*'))
                .is_none_or(|(path, _)| path.ends_with('/'));
        self.is_emphasis_token()
            && follows_boundary
            && precedes_text
            && !(is_glob || self.is_quoted() || self.starts_expression())
    }

    /// Whether this starts a string that ends before the next delimiter, as in `"*"` or `'*foo'`.
    fn is_quoted(&self) -> bool {
        let quote = self.prefix.chars().next_back().filter(|c| "\"'".contains(*c));
        let content = self.suffix.split(self.token).next().unwrap_or_default();
        quote.is_some_and(|quote| {
            content.match_indices(quote).any(|(index, _)| !content[index + 1..].starts_with(char::is_alphabetic))
        })
    }

    /// Whether this starts an identifier, a file name, a glob, a pointer's name or an unpacked argument.
    fn starts_expression(&self) -> bool {
        let Self { prefix, token, suffix } = *self;
        let (name, remainder) = suffix.split_at(suffix.find(|c| !is_identifier_character(c)).unwrap_or(suffix.len()));
        match token {
            "__" => name.ends_with("__"),
            "_" => {
                let has_extension =
                    remainder.strip_prefix('.').is_some_and(|text| text.starts_with(char::is_alphanumeric));
                let is_list_item = prefix.ends_with(", ") && remainder.starts_with(',') && !name.ends_with('_');
                let is_unclosed = suffix.split_once('_').is_some_and(|(text, _)| text.ends_with(' '));
                has_extension
                    || is_list_item
                    || is_unclosed
                    || name.trim_end_matches('_').contains('_')
                    || remainder.starts_with('/')
            }
            "*" | "**" | "***" if !remainder.starts_with('*') => {
                let is_last_argument = remainder.starts_with(')') && (prefix.ends_with('(') || prefix.ends_with(", "));
                is_last_argument
                    || (token == "*" && prefix.ends_with('(') && remainder.starts_with(','))
                    || name == "kwargs"
                    || (!name.is_empty() && self.follows_c_type())
            }
            "*" => remainder.strip_prefix("*.").is_some_and(|text| text.starts_with(char::is_alphanumeric)),
            _ => false,
        }
    }

    fn follows_c_type(&self) -> bool {
        let Some(prefix) = self.prefix.strip_suffix(' ') else { return false };
        let word = get_last_identifier(prefix);
        C_TYPES.contains(&word) || word.ends_with("_t")
    }

    fn can_close(&self) -> bool {
        let Self { prefix, suffix, .. } = *self;
        let excluded = if self.is_strong() { "([{" } else { "([{/\\_-=" };
        let follows_text = prefix.ends_with(|c: char| !c.is_whitespace() && !excluded.contains(c));
        let precedes_boundary = if self.is_strong() {
            prefix.ends_with(':') || !suffix.starts_with(|c: char| c.is_alphanumeric() && !is_unspaced(c))
        } else {
            let remainder = suffix.trim_start_matches(|c| ".,;:!?)]}\"*_~|".contains(c));
            suffix.starts_with("](")
                || remainder.chars().next().is_none_or(|c| self.is_word_boundary(c) || "'-".contains(c))
        };
        let is_path_segment = prefix.ends_with(['/', '\\']) && suffix.starts_with(['/', '\\']);
        let is_identifier = self.token == "_" && get_last_identifier(prefix).trim_start_matches('_').contains('_');
        let is_quoted = ['"', '\''].iter().any(|&quote| prefix.ends_with(quote) && suffix.starts_with(quote));
        self.is_emphasis_token()
            && follows_text
            && precedes_boundary
            && !(is_path_segment || is_identifier || is_quoted)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::chat::markdown::{RichText, Style};

    const LITERALS: &[&str] = &[
        r"C:\work\.cache\_out\a.txt",
        r"\\nas\share",
        r"C:\src\**\*.rs",
        r"^\d+\.\d+\(a\|b\)$",
        r"¯\_(ツ)_/¯",
        r"[0-9](\.[0-9]+)",
        "pkg/__init__.py",
        "https://a.example/pkg/__init__.py?a=1&copy;=_b_",
        "__name__ == '__main__'",
        "self._a_.b_c",
        "_layout_.tsx",
        "报告_最终_版.pdf",
        "2*3*4",
        "x**2 + y**2",
        "(a+b)*(c+d)*e",
        "f(*args, **kwargs)",
        "count(*), sum(*)",
        "*.rs, *_test.go, *test*.py",
        "src/**/*.rs, **/node_modules/**, lib/**",
        "匹配*.rs和*.py文件",
        ".*a.*b",
        "/* note */",
        "~/a ~/b HEAD~1..HEAD~2 ~5",
        "&amp; &lt; &#35;",
        "Vec<std::string::String>",
        "Ann <ann@a.example>",
        "handlers[name](a.b)",
        "[](){}",
        "void f(int *a, char* b)",
        "char **argv, int** x",
        "_start_time and end_time_",
        "_id, _rev, type_, class_",
        "_site/_x_",
        r#""*" or '*', "*foo" and "bar*""#,
        "https://a.example/(_b_)",
    ];

    fn list_styled_texts(markdown: &str) -> (String, Vec<String>) {
        let RichText { text, spans } = RichText::from_markdown(markdown);
        let styled_texts = spans.iter().map(|span| text[span.range.clone()].to_owned()).collect();
        (text, styled_texts)
    }

    #[test]
    fn literal_text_is_unchanged() {
        for text in LITERALS.iter().chain(&[
            "* * * * * run",
            "*/5 * * * *",
            ">>> 1",
            "+ added",
            "make \\\nall",
            ">log 2>&1",
            "~~~~~~ error",
            "f()\n~~~\nnext",
            "def f():\n    return 1",
            "3. a\n1. b",
            "007) a",
        ]) {
            assert_eq!(RichText::from_markdown(text), RichText::literal(*text));
        }
    }

    #[test]
    fn emphasis_is_recognized_beside_punctuation_and_cjk_text() {
        for (markdown, text, styled_texts) in [
            ("**结果：**测试通过", "结果：测试通过", &["结果："][..]),
            ("这是**“重点”**内容，*注意*", "这是“重点”内容，注意", &["“重点”", "注意"]),
            ("**(선택)**입니다", "(선택)입니다", &["(선택)"]),
            ("**API**s, x=**5**, '*it's*'", "APIs, x=5, 'it's'", &["API", "5", "it's"]),
            ("ไทย**หนา**ไทย", "ไทยหนาไทย", &["หนา"]),
            ("~~~sh\na\n~~~", "a", &["a"]),
            ("**Note:**text", "Note:text", &["Note:"]),
            ("**read**/**write**, (*a*), _b c_.", "read/write, (a), b c.", &["read", "write", "a", "b c"]),
            ("**/etc/hosts** **src/** **.env**", "/etc/hosts src/ .env", &["/etc/hosts", "src/", ".env"]),
            ("**__init__.py** __a b__ *Done.*", "__init__.py a b Done.", &["__init__.py", "a b", "Done."]),
            ("***a*** **_b_** **`c`**", "a b c", &["a", "a", "b", "b", "c", "c"]),
            ("[*a*](https://a.example/__b__)", "a", &["a", "a"]),
            ("* a\n* **b**\n\n* * *", "• a\n• b\n\n———", &["b"]),
        ] {
            let (actual_text, actual_styled_texts) = list_styled_texts(markdown);
            assert_eq!(
                (&*actual_text, Vec::from_iter(actual_styled_texts.iter().map(String::as_str))),
                (text, styled_texts.to_vec())
            );
        }
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn unmask_literals_reverses_mask_literals(text in r"[a結 \n*_~\\&<>+|\[\]():/.]{0,40}") {
            prop_assert_eq!(unmask_literals(&mask_literals(&text)), text);
        }

        #[test]
        fn only_intended_markup_is_removed(
            parts in prop::collection::vec((prop::sample::select(LITERALS), prop::sample::select(&["**", "*", "_", "~~", "`"][..]), "[a-z]{1,4}( 結果)?"), 1..5),
        ) {
            let join_parts = |has_markup: bool| {
                let format_part = |(literal, delimiter, word): &(&str, &str, String)| {
                    let delimiter = if has_markup { *delimiter } else { "" };
                    format!("{literal} {delimiter}{word}{delimiter}")
                };
                parts.iter().map(format_part).collect::<Vec<_>>().join(" ")
            };
            let words = parts.iter().map(|(_, _, word)| word.clone()).collect();
            prop_assert_eq!(list_styled_texts(&join_parts(true)), (join_parts(false), words));
        }

        #[test]
        fn code_is_unchanged(code in r"a[a結 *_~\\&<>+\[\]():/.]{0,30}a") {
            prop_assert_eq!(RichText::from_markdown(&format!("`{code}`")), RichText::styled(&*code, Style::Code));
        }
    }
}
