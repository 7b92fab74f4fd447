//! Renders message markup as Discord's clients display it.

pub type Styles = Vec<(&'static str, String)>;

pub fn render(markup: &str) -> (String, Styles) {
    let mut renderer = Renderer::default();
    renderer.render(markup, true);
    (renderer.text, renderer.styles)
}

#[derive(Default)]
struct Renderer {
    text: String,
    styles: Styles,
}

impl Renderer {
    fn apply_style(&mut self, style: &'static str, fill: impl FnOnce(&mut Self)) {
        let (start, index) = (self.text.len(), self.styles.len());
        fill(self);
        self.styles.insert(index, (style, self.text[start..].to_owned()));
    }

    fn render(&mut self, markup: &str, starts_line: bool) {
        let mut rest = markup;
        while let Some(first) = rest.chars().next() {
            let before = &markup[..markup.len() - rest.len()];
            let at_line_start = if before.is_empty() { starts_line } else { before.ends_with('\n') };
            // Within a line, only punctuation and the `h` of a URL can start markup.
            let is_plain = |c: char| c != 'h' && c != '\n' && !c.is_ascii_punctuation();
            if !at_line_start && is_plain(first) {
                let plain;
                (plain, rest) = rest.split_at(rest.find(|c| !is_plain(c)).unwrap_or(rest.len()));
                self.text += plain;
                continue;
            }
            let after_line = if at_line_start { self.render_line_markup(rest) } else { None };
            rest = after_line.or_else(|| self.render_literal(rest)).or_else(|| self.render_span(rest)).unwrap_or_else(
                || {
                    self.text.push(first);
                    &rest[first.len_utf8()..]
                },
            );
        }
    }

    /// This and the following methods return the remaining input, or `None` if `text` does not start with their markup.
    fn render_line_markup<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        if text.starts_with("> ") {
            let lines: Vec<_> = text.split('\n').map_while(|line| line.strip_prefix("> ")).collect();
            self.apply_style("quote", |renderer| renderer.render(&lines.join("\n"), true));
            return Some(&text[lines.iter().map(|line| line.len() + 3).sum::<usize>() - 1..]);
        }
        let (marker, line) = text.split('\n').next()?.split_once(' ')?;
        match marker {
            "#" | "##" | "###" => self.apply_style("bold", |renderer| renderer.render(line, false)),
            "-#" => self.render(line, false),
            "-" | "*" => self.render(&format!("• {line}"), false),
            _ => return None,
        }
        Some(&text[marker.len() + 1 + line.len()..])
    }

    /// Renders a construct that cannot contain markup.
    fn render_literal<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let is_url = |text: &str| text.starts_with("http://") || text.starts_with("https://");
        let split_enclosed =
            |open: &str, close: &str| text.strip_prefix(open)?.split_once(close).filter(|item| !item.0.is_empty());
        if let Some(escaped) =
            text.strip_prefix('\\').filter(|item| item.starts_with(|c: char| c.is_ascii_punctuation()))
        {
            self.text += &escaped[..1];
            Some(&escaped[1..])
        } else if let Some((code, rest)) = split_enclosed("```", "```") {
            let is_language = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "_+-.#".contains(c));
            let code = code.split_once('\n').filter(|(first, _)| is_language(first)).map_or(code, |(_, code)| code);
            self.apply_style("block", |renderer| renderer.text += code.trim_matches('\n'));
            Some(rest)
        } else if let Some((code, rest)) = split_enclosed("``", "``").or_else(|| split_enclosed("`", "`")) {
            let code = code.strip_prefix(' ').filter(|code| code.starts_with('`')).unwrap_or(code);
            let code = code.strip_suffix(' ').filter(|code| code.ends_with('`')).unwrap_or(code);
            self.apply_style("code", |renderer| renderer.text += code);
            Some(rest)
        } else if let Some((inside, rest)) =
            split_enclosed("<", ">").filter(|item| is_url(item.0) || item.0.starts_with(['@', '#']))
        {
            self.text += if is_url(inside) { inside } else { "(a mention)" };
            Some(rest)
        } else {
            let url = text.split(|c: char| c.is_whitespace() || c == '<').next().filter(|word| is_url(word))?;
            self.text += url;
            Some(&text[url.len()..])
        }
    }

    fn render_span<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        if let Some((label, rest)) = text.strip_prefix('[').and_then(|rest| split_at_delimiter(rest, "]")) {
            let (_, rest) = rest.strip_prefix('(')?.split_once(')').filter(|(url, _)| url.contains("://"))?;
            self.apply_style("link", |renderer| renderer.render(label, false));
            return Some(rest);
        }
        let delimiters = [
            ("**", "bold"),
            ("__", "underline"),
            ("~~", "strike"),
            ("||", "spoiler"),
            ("*", "italic"),
            ("_", "italic"),
        ];
        let (style, (inside, rest)) = delimiters.into_iter().find_map(|(delimiter, style)| {
            Some((style, split_at_delimiter(text.strip_prefix(delimiter)?, delimiter)?))
        })?;
        self.apply_style(style, |renderer| renderer.render(inside, false));
        Some(rest)
    }
}

/// Splits `text` at the first unescaped `delimiter`. In a longer run of delimiters, the last one counts.
fn split_at_delimiter<'a>(text: &'a str, delimiter: &str) -> Option<(&'a str, &'a str)> {
    let mut characters = text.char_indices();
    while let Some((index, c)) = characters.next() {
        if c == '\\' {
            characters.next();
        } else if index > 0 && text[index..].starts_with(delimiter) && !text[index + 1..].starts_with(delimiter) {
            return Some((&text[..index], &text[index + delimiter.len()..]));
        }
    }
    None
}
