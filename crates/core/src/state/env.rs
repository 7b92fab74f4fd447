//! Settings: the process environment first, then the state directory's `.env`.
//!
//! `.env` is parsed here, not by dotenvy, which expands `$` in a secret and quotes the secret in its errors.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Context, Result, anyhow};
use secrecy::SecretString;

use crate::state::{StateDir, read_text, write_atomically};

/// Contains secrets, so it does not implement `Debug`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Env {
    saved: BTreeMap<String, String>,
}

impl Env {
    pub fn load(state: &StateDir) -> Result<Self> {
        let path = state.env_file();
        let text = read_text(&path)?.unwrap_or_default();
        Self::parse(&text).map_err(|(line, error)| anyhow!("{}, line {line}: {error}", path.display()))
    }

    /// The error contains a line number and a description, but none of the line's text.
    pub fn parse(text: &str) -> Result<Self, (usize, &'static str)> {
        let mut saved = BTreeMap::new();
        for (index, line) in split_lines(text).enumerate() {
            if let Some((key, value)) = parse_assignment(line).map_err(|error| (index + 1, error))? {
                saved.insert(key.to_ascii_uppercase(), value.to_owned());
            }
        }
        Ok(Self { saved })
    }

    /// An empty value is treated as unset.
    pub fn get(&self, key: &str) -> Option<String> {
        Self::get_exported(key).or_else(|| self.get_saved(key))
    }

    /// Returns the value in the process environment.
    pub fn get_exported(key: &str) -> Option<String> {
        trim_non_empty(&std::env::var(key).ok()?)
    }

    /// Returns the value in `.env`.
    pub fn get_saved(&self, key: &str) -> Option<String> {
        trim_non_empty(self.saved.get(key)?)
    }

    pub fn get_secret(&self, key: &str) -> Option<SecretString> {
        self.get(key).map(SecretString::from)
    }

    /// Parses the value of `key`, which must not be a secret: the error quotes it.
    pub fn get_parsed<T, E: Display>(&self, key: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>> {
        self.get(key).map(|value| parse(&value).map_err(|error| anyhow!("{key}={value:?}: {error}"))).transpose()
    }

    /// Sets `key` in memory only.
    pub fn with_value(mut self, key: &str, value: &str) -> Self {
        self.saved.insert(key.to_owned(), value.to_owned());
        self
    }

    /// Saves a setting in `.env`, and preserves the other lines.
    pub fn save(state: &StateDir, key: &str, value: &str) -> Result<()> {
        let _guard = state.lock_for_edit()?;
        write_assignment(state, key, value)
    }

    /// Loads the settings, first generating and saving `key` if it is unset. Concurrent processes get the same value.
    pub fn load_with_default(state: &StateDir, key: &str, generate: impl FnOnce() -> String) -> Result<Self> {
        let env = Self::load(state)?;
        if env.get(key).is_some() {
            return Ok(env);
        }
        let _guard = state.lock_for_edit()?;
        if Self::load(state)?.get(key).is_none() {
            write_assignment(state, key, &generate())?;
        }
        Self::load(state)
    }
}

/// Splits at LF, CRLF and CR.
fn split_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.split('\r'))
}

fn trim_non_empty(value: &str) -> Option<String> {
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn write_assignment(state: &StateDir, key: &str, value: &str) -> Result<()> {
    let path = state.env_file();
    let old_text = read_text(&path)?.unwrap_or_default();
    let sets_key = |line: &str| matches!(parse_assignment(line), Ok(Some((name, _))) if name.eq_ignore_ascii_case(key));
    let other_lines: String =
        split_lines(&old_text).filter(|line| !sets_key(line)).flat_map(|line| [line, "\n"]).collect();
    let line = format_assignment(key, value).with_context(|| {
        format!(
            "failed to save {key} in {}: its value contains a line break, or every kind of quote before a `#`",
            path.display()
        )
    })?;
    write_atomically(&path, &format!("{other_lines}{line}\n"))
}

/// Returns a line that parses to `value`, quoted only if necessary, or `None` if no such line exists.
fn format_assignment(key: &str, value: &str) -> Option<String> {
    let quoted_lines = QUOTES.iter().map(|(open, close)| format!("{key}={open}{value}{close}"));
    let mut candidates = std::iter::once(format!("{key}={value}")).chain(quoted_lines);
    candidates.find(|line| !line.contains(['\n', '\r']) && parse_assignment(line) == Ok(Some((key, value))))
}

/// Parses `KEY=value`, with optional `export`, spaces, quotes and a comment. Nothing is expanded.
fn parse_assignment(line: &str) -> Result<Option<(&str, &str)>, &'static str> {
    let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let (key, value) = line.split_once('=').ok_or("expected KEY=value")?;
    let key = key.strip_prefix("export ").unwrap_or(key).trim();
    if key.is_empty() || key.contains(char::is_whitespace) {
        return Err("expected KEY=value, with no space in KEY");
    }
    let quoted = value.trim_start();
    let value = match QUOTES.iter().find_map(|&(open, close)| Some((quoted.strip_prefix(open)?, close))) {
        Some((rest, close)) => {
            let is_last = |&(index, quote): &(usize, &str)| is_blank_or_comment(&rest[index + quote.len()..]);
            let (end, _) =
                rest.match_indices(close).find(is_last).ok_or("expected a closing quote at the end of the value")?;
            &rest[..end]
        }
        None => strip_comment(value),
    };
    Ok(Some((key, value)))
}

/// TextEdit replaces typed quotes with typographic ones.
const QUOTES: [(char, char); 4] = [('\'', '\''), ('"', '"'), ('“', '”'), ('‘', '’')];

/// Called after each quote, so it scans only the leading whitespace to keep parsing linear.
fn is_blank_or_comment(text: &str) -> bool {
    let rest = text.trim_start();
    rest.is_empty() || (rest.starts_with('#') && rest.len() < text.len())
}

fn strip_comment(text: &str) -> &str {
    let comment = text.match_indices('#').find(|&(index, _)| text[..index].ends_with(char::is_whitespace));
    text[..comment.map_or(text.len(), |(index, _)| index)].trim()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn parse_accepts_every_line_terminator() {
        for end in ["\n", "\r\n", "\r"] {
            let env = Env::parse(&format!("A=1{end}B=2{end}")).unwrap();
            assert_eq!([env.get_saved("A"), env.get_saved("B")], [Some("1".into()), Some("2".into())]);
        }
    }

    fn parse_sample_value(text: &str) -> Option<String> {
        Env::parse(text).unwrap().get("SAMPLE_KEY")
    }

    #[test]
    fn parse_returns_same_value_for_common_syntax_variants() {
        for text in [
            "SAMPLE_KEY=ab$cd#e",
            "SAMPLE_KEY=\"ab$cd#e\"\r\n",
            "# note\r\n\r\n  export SAMPLE_KEY = 'ab$cd#e'  # mine\r\n",
            "sample_key=ab$cd#e # it's mine",
            "SAMPLE_KEY=“ab$cd#e”",
            "SAMPLE_KEY=old\nSAMPLE_KEY=ab$cd#e\t",
        ] {
            assert_eq!(parse_sample_value(text).as_deref(), Some("ab$cd#e"), "{text:?}");
        }
    }

    #[test]
    fn get_returns_none_for_empty_value() {
        for text in ["SAMPLE_KEY=", "SAMPLE_KEY=\"\"", "SAMPLE_KEY= # later"] {
            assert_eq!(parse_sample_value(text), None, "{text:?}");
        }
    }

    #[test]
    fn parse_error_contains_line_number() {
        assert_eq!(Env::parse("A=1\n123:secret\n").err(), Some((2, "expected KEY=value")));
        assert_eq!(Env::parse("A=\"secret").err().map(|(line, _)| line), Some(1));
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn comment_detection_after_quote_matches_unquoted_values(text in "[ \t#\"a]{0,6}") {
            prop_assert_eq!(is_blank_or_comment(&text), strip_comment(&text).is_empty());
        }

        #[test]
        fn formatted_value_round_trips(secret in r#"([ \t#"'“”‘$=\\aé\u{feff}]| #|" #|' #|export ){1,12}"#) {
            // `”` and `’` together could terminate every kind of quote, so the pattern has only the first.
            let line = format_assignment("SAMPLE_KEY", &secret).unwrap();
            prop_assert_eq!(parse_sample_value(&format!("A=1\n{line}\nB=2\n")), trim_non_empty(&secret));
        }

        #[test]
        fn parse_preserves_quoted_value(secret in "[!#-~][ !#-~é]{0,30}[!#-~]") {
            prop_assert_eq!(parse_sample_value(&format!("SAMPLE_KEY=\"{secret}\" # \"note\"")), Some(secret));
        }

        #[test]
        fn arbitrary_text_is_parsed_or_gives_number_of_invalid_line(text in "(export |[aé=# \t\r\n\"'“”\u{feff}]){0,24}") {
            if let Err((line_number, _)) = Env::parse(&text) {
                prop_assert!(Env::parse(split_lines(&text).nth(line_number - 1).unwrap()).is_err());
            }
        }
    }
}
