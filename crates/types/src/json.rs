//! Parsing of untrusted JSON with serde_json.

use std::borrow::Cow;

/// Replaces each unpaired surrogate escape with `\ufffd`. Byte offsets do not change.
///
/// JavaScript and Python emit one for a string that was truncated inside an emoji. JSON allows it; serde_json does not.
pub fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    let parse_escape = |index: usize| u16::from_str_radix(json.get(index..index + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut output, mut escape_end) = (Cow::from(json), 0);
    for index in memchr::memchr_iter(b'\\', json.as_bytes()) {
        if index < escape_end {
            continue;
        }
        escape_end = index + 2;
        match parse_escape(index) {
            Some(0xd800..=0xdbff) if matches!(parse_escape(index + 6), Some(0xdc00..=0xdfff)) => {
                escape_end = index + 12;
            }
            Some(0xd800..=0xdfff) => output.to_mut().replace_range(index + 2..index + 6, "fffd"),
            _ => {}
        }
    }
    output
}

/// The message of `error` without the string value that serde quotes, which may be a secret.
pub fn format_redacted_error(error: &serde_json::Error) -> String {
    let message = error.to_string();
    match message.split_once(" \"").zip(message.rsplit_once('"')) {
        Some(((prefix, _), (_, suffix))) => format!("{prefix}{suffix}"),
        None => message,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;

    #[test]
    fn format_redacted_error_omits_string_value() {
        let error = serde_json::from_str::<bool>(r#""a \"secret\" b""#).unwrap_err();
        assert_eq!(format_redacted_error(&error), "invalid type: string, expected a boolean at line 1 column 16");
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn replace_lone_surrogates_matches_lossy_utf16_decoding(
            code_units in prop::collection::vec(select(&[0xd7ff_u16, 0xd800, 0xdbff, 0xdc00, 0xdfff, 0xe000]), 0..8),
            prefix_length in any::<Index>(),
        ) {
            let escapes: String = code_units.iter().map(|code_unit| format!(r"\u{code_unit:04x}")).collect();
            let json = format!(r#""\\ud800{escapes}""#);
            let prefix = &json[..prefix_length.index(json.len())];
            prop_assert_eq!(replace_lone_surrogates(prefix).len(), prefix.len());
            let expected = format!(r"\ud800{}", String::from_utf16_lossy(&code_units));
            prop_assert_eq!(serde_json::from_str::<String>(&replace_lone_surrogates(&json)).unwrap(), expected);
        }
    }
}
