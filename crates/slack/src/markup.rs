//! Parses the markup of a message's `text`: `<…>` tags for mentions and links, and three HTML entities.

use crate::id::Names;

enum Token<'a> {
    Text(&'a str),
    Tag { target: &'a str, label: Option<&'a str> },
}

/// A literal `<` arrives as an entity, so tags are parsed before the text is unescaped.
fn tokenize_markup(mut remaining: &str) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        if let Some((tag, suffix)) = remaining.strip_prefix('<').and_then(|tag| tag.split_once('>')) {
            remaining = suffix;
            let (target, label) = tag.split_once('|').unwrap_or((tag, ""));
            return Some(Token::Tag { target, label: Some(label).filter(|label| !label.is_empty()) });
        }
        let text;
        (text, remaining) =
            remaining.split_at(remaining.find('<').filter(|&index| index > 0).unwrap_or(remaining.len()));
        (!text.is_empty()).then_some(Token::Text(text))
    })
}

/// Yields the IDs of the users that `text` mentions.
pub fn find_mentions(text: &str) -> impl Iterator<Item = &str> {
    tokenize_markup(text).filter_map(|token| match token {
        Token::Tag { target, .. } => target.strip_prefix('@'),
        Token::Text(_) => None,
    })
}

/// Yields the IDs of the mentioned users, and of the channels that `text` links without their names.
pub fn find_unnamed_ids(text: &str) -> impl Iterator<Item = &str> {
    let channel_ids = tokenize_markup(text).filter_map(|token| match token {
        Token::Tag { target, label: None } => target.strip_prefix('#'),
        _ => None,
    });
    find_mentions(text).chain(channel_ids)
}

pub fn to_plain_text(text: &str, names: &Names) -> String {
    let format_token = |token| match token {
        Token::Text(text) => unescape(text),
        Token::Tag { target, label } => match (target.split_at_checked(1), label) {
            (Some((sigil @ ("@" | "#"), id)), _) => {
                format!("{sigil}{}", names.get(id).cloned().unwrap_or_else(|| unescape(label.unwrap_or(id))))
            }
            // A user group or a date.
            (Some(("!", _)), Some(label)) => unescape(label),
            (Some(("!", audience)), None) => format!("@{}", audience.trim_start_matches("subteam^")),
            (_, None) => unescape(target),
            // Slack turns any text that resembles a URL into a link, such as `main.rs`.
            (_, Some(label)) if is_autolink(target, label) => unescape(label),
            (_, Some(label)) => unescape(&format!("{label} ({target})")),
        },
    };
    tokenize_markup(text).map(format_token).collect()
}

fn is_autolink(target: &str, label: &str) -> bool {
    target.strip_suffix(label).is_some_and(|scheme| ["", "http://", "https://", "mailto:", "tel:"].contains(&scheme))
}

fn unescape(text: &str) -> String {
    text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

/// Prevents Slack from parsing mentions and links in `text`.
pub fn escape_text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn to_plain_text_converts_every_tag_type() {
        let names = Names::from([("U1".into(), "R&amp;D".into())]);
        for (markup, expected) in [
            ("<@U1> <@U2> <@U3|bob>", "@R&amp;D @U2 @bob"),
            ("<#C1|general> <#C2|> <#C3>", "#general #C2 #C3"),
            ("<!here> <!subteam^S1|@ops> <!subteam^S2> <!date^1^{date}|1 Jan>", "@here @ops @S2 1 Jan"),
            ("<https://a.example/?x=1&amp;y=2> <http://main.rs|main.rs>", "https://a.example/?x=1&y=2 main.rs"),
            (
                "<https://not-a.example|a.example> <mailto:a@b.example|a@b.example>",
                "a.example (https://not-a.example) a@b.example",
            ),
            ("&amp;lt; &lt;@U1&gt; <é> <> <open", "&lt; <@U1> é  <open"),
        ] {
            assert_eq!(to_plain_text(markup, &names), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn escaped_text_round_trips_without_mentions(input in "(<|>|&|amp;|lt;|@U1|!here|\\||é|a| |\n){0,40}") {
            let markup = escape_text(&input);
            prop_assert_eq!(find_mentions(&markup).count(), 0);
            prop_assert_eq!(to_plain_text(&markup, &Names::new()), &*input);
            // The output size is also bounded for unescaped input.
            prop_assert!(to_plain_text(&input, &Names::new()).len() <= 2 * input.len());
        }
    }
}
