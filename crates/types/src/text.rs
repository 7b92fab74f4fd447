//! Control and invisible characters in untrusted text.

/// Whether `character` moves the cursor, starts an escape sequence or reorders the surrounding text.
pub fn is_control_or_bidi(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether `character` may have no visible glyph. Includes line feed and tab, but not spaces.
pub fn is_invisible(character: char) -> bool {
    is_control_or_bidi(character)
        || matches!(
            u32::from(character),
            // Unicode's Default_Ignorable_Code_Point.
            0xad | 0x34f | 0x61c | 0x115f..=0x1160 | 0x17b4..=0x17b5 | 0x180b..=0x180f | 0x200b..=0x200f
                | 0x2060..=0x206f | 0x3164 | 0xfe00..=0xfe0f | 0xfeff | 0xffa0 | 0xfff0..=0xfff8 | 0x1bca0..=0x1bca3
                | 0x1d173..=0x1d17a | 0xe0000..=0xe0fff
                // The remaining format characters (general category Cf).
                | 0x600..=0x605 | 0x6dd | 0x70f | 0x890..=0x891 | 0x8e2 | 0xfff9..=0xfffb | 0x110bd | 0x110cd
                | 0x13430..=0x1343f
                // Symbols with a blank glyph: the empty Braille pattern and the null notehead.
                | 0x2800 | 0x1d159
        )
}

/// Replaces control and bidi characters with spaces, and truncates to `max_chars` characters plus an ellipsis.
pub fn sanitize_line(text: &str, max_chars: usize) -> String {
    let mut characters = text.chars().map(|character| if is_control_or_bidi(character) { ' ' } else { character });
    let mut line: String = characters.by_ref().take(max_chars).collect();
    line.extend(characters.next().map(|_| '…'));
    line
}

#[cfg(test)]
mod tests {
    use icu_properties::props::{DefaultIgnorableCodePoint, GeneralCategory};
    use icu_properties::{CodePointMapData, CodePointSetData};

    use super::*;

    #[test]
    fn is_invisible_matches_unicode_character_database() {
        use GeneralCategory::{Control, Format, LineSeparator, ParagraphSeparator};
        let ignorable = CodePointSetData::new::<DefaultIgnorableCodePoint>();
        let categories = CodePointMapData::<GeneralCategory>::new();
        for character in char::MIN..=char::MAX {
            let expected = ignorable.contains(character)
                || matches!(categories.get(character), Control | Format | LineSeparator | ParagraphSeparator)
                || matches!(character, '\u{2800}' | '\u{1d159}');
            assert_eq!(is_invisible(character), expected, "{}", character.escape_unicode());
        }
    }

    #[test]
    fn sanitize_line_replaces_control_characters_and_truncates() {
        assert_eq!(sanitize_line("a\x1b[2J\nb\u{202e}c\u{9b}", 20), "a [2J b c ");
        assert_eq!(sanitize_line("héllo", 2), "hé…");
    }
}
