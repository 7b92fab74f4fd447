//! Finds bare URLs in text.

use unicode_width::UnicodeWidthChar;

/// Whether `character` is Chinese, Japanese, Korean or an emoji. Such text may follow a word without a space.
pub(super) fn is_wide(character: char) -> bool {
    character.width() == Some(2)
}

/// Splits `text` into the prefix, the first bare URL without trailing punctuation, and the suffix.
pub fn find_url(text: &str) -> Option<(&str, &str, &str)> {
    text.match_indices("http").find_map(|(start, _)| {
        let suffix = text[start..].strip_prefix("https://").or_else(|| text[start..].strip_prefix("http://"))?;
        let trimmed = trim_punctuation(&suffix[..measure_url(suffix)]);
        let end = text.len() - suffix.len() + trimmed.len();
        (!trimmed.is_empty()).then(|| (&text[..start], &text[start..end], &text[end..]))
    })
}

/// Removes trailing punctuation, and the closing brackets that `url` does not open.
fn trim_punctuation(mut url: &str) -> &str {
    let count_unopened = |open, close| url.matches(close).count().saturating_sub(url.matches(open).count());
    let (mut parenthesis_count, mut bracket_count) = (count_unopened('(', ')'), count_unopened('[', ']'));
    loop {
        match url.chars().next_back() {
            Some(')') if parenthesis_count > 0 => parenthesis_count -= 1,
            Some(']') if bracket_count > 0 => bracket_count -= 1,
            Some('.' | ',' | ':' | ';' | '!' | '?' | '\'' | '*') => {}
            _ => return url,
        }
        url = &url[..url.len() - 1];
    }
}

/// Returns the byte length of the URL at the start of `text`. CJK text belongs to it only as a parameter, a fragment,
/// an article's title, or a path segment after which the path continues.
pub(super) fn measure_url(text: &str) -> usize {
    let is_narrow_character =
        |c: char| (c.is_alphanumeric() && !is_wide(c)) || (c.is_ascii_graphic() && !"<>\"`|\\".contains(c));
    let mut remaining = text;
    loop {
        remaining = remaining.trim_start_matches(is_narrow_character);
        let url = &text[..text.len() - remaining.len()];
        let suffix = remaining.trim_start_matches(|c: char| c.is_alphanumeric() && is_wide(c));
        let has_extension =
            suffix.strip_prefix('.').is_some_and(|text| text.starts_with(|c: char| c.is_ascii_alphabetic()));
        let is_segment = url.ends_with(['/', '_', '-']) && (suffix.starts_with('/') || has_extension);
        if suffix.len() == remaining.len() || !(is_segment || url.ends_with(['=', '#']) || url.ends_with("/wiki/")) {
            return url.len();
        }
        remaining = suffix;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn find_url_excludes_trailing_punctuation_and_cjk_text() {
        for (text, url) in [
            ("See https://a.example/x_(y), then", Some("https://a.example/x_(y)")),
            ("(http://b.example/?u=http://c).", Some("http://b.example/?u=http://c")),
            ("“https://a.example/München”", Some("https://a.example/München")),
            ("https://a.example/web/*/b", Some("https://a.example/web/*/b")),
            ("见https://a.example/docs了解详情", Some("https://a.example/docs")),
            ("https://a.example/を参照。", Some("https://a.example/")),
            ("https://a.example에서", Some("https://a.example")),
            ("https://a.example/文档/報告.pdf，谢谢", Some("https://a.example/文档/報告.pdf")),
            ("https://a.example/wiki/東京。", Some("https://a.example/wiki/東京")),
            ("[(see https://a.example/x_(y)).]", Some("https://a.example/x_(y)")),
            ("https://a.example/?a[]=1&b[]", Some("https://a.example/?a[]=1&b[]")),
            ("https:// httpd", None),
        ] {
            assert_eq!(find_url(text).map(|(_, url, _)| url), url);
        }
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn find_url_partitions_text_and_is_idempotent(text in r"(https?://|[a/.=#()\[\]*é結， ]){0,20}") {
            if let Some((prefix, url, suffix)) = find_url(&text) {
                prop_assert_eq!([prefix, url, suffix].concat(), &*text);
                prop_assert_eq!(find_url(url), Some(("", url, "")));
            }
        }
    }
}
