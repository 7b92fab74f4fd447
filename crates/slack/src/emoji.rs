//! Converts between Unicode emoji and the names by which Slack identifies reactions.

/// Scanned on each use. A static map would add pointer relocations to every process start.
const TABLE: &str = include_str!("emoji.txt");
/// Slack numbers the skin tones from 2.
const SKIN_TONES: [char; 5] = ['🏻', '🏼', '🏽', '🏾', '🏿'];
const SKIN_TONE_SEPARATOR: &str = "::skin-tone-";

/// Yields each emoji with its names.
fn iter_table() -> impl Iterator<Item = (&'static str, std::str::Split<'static, char>)> {
    TABLE.lines().skip(1).filter_map(|line| line.split_once(' ')).map(|(emoji, names)| (emoji, names.split(' ')))
}

/// Removes skin tones and the variation selector, which only some keyboards add.
fn strip_modifiers(emoji: &str) -> impl Iterator<Item = char> {
    emoji.chars().filter(|c| *c != '\u{fe0f}' && !SKIN_TONES.contains(c))
}

/// `input` is a Unicode emoji, or a standard or custom emoji name with optional colons.
pub fn get_emoji_name(input: &str) -> Option<String> {
    let name = input.trim_matches(':');
    let standard_name = iter_table()
        .find(|(emoji, _)| strip_modifiers(emoji).eq(strip_modifiers(input)))
        .and_then(|(_, mut names)| names.next());
    match standard_name {
        Some(name) => Some(match SKIN_TONES.iter().position(|&tone| input.contains(tone)) {
            Some(tone) => format!("{name}{SKIN_TONE_SEPARATOR}{}", tone + 2),
            None => name.to_owned(),
        }),
        None => (!name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-+':".contains(c)))
            .then(|| name.to_lowercase()),
    }
}

/// Returns the Unicode emoji without its skin tone, or `:name:` for a custom emoji.
pub fn format_emoji(name: &str) -> String {
    let name = name.split_once(SKIN_TONE_SEPARATOR).map_or(name, |(name, _)| name);
    iter_table()
        .find_map(|(emoji, mut names)| names.any(|alias| alias == name).then(|| emoji.to_owned()))
        .unwrap_or_else(|| format!(":{name}:"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn get_emoji_name_accepts_emoji_and_names() {
        let input = ["👍", "🤔", "❤", "❤️", "👍🏽", "🇩🇪", "#️⃣", ":Party-Parrot:", "wave::skin-tone-2"];
        let expected = [
            "+1",
            "thinking_face",
            "heart",
            "heart",
            "+1::skin-tone-4",
            "de",
            "hash",
            "party-parrot",
            "wave::skin-tone-2",
        ];
        assert_eq!(input.map(|emoji| get_emoji_name(emoji).unwrap()), expected);
        assert_eq!(["", "::", "two words", "👍👍", "\u{fe0f}"].map(get_emoji_name), [const { None }; 5]);
    }

    #[test]
    fn format_emoji_resolves_standard_names() {
        assert_eq!(["thumbsup", "+1::skin-tone-3", "shipit"].map(format_emoji), ["👍", "👍", ":shipit:"]);
    }
}
