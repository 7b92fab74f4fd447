//! Lenient payload access: a field that is missing, null, blank or of another type is absent.

use std::borrow::Cow;

use serde_json::Value;

/// A field may be read once for each item of a long array, so the cost of a read must not depend on its length.
const MAX_PADDING: usize = 256;
const MAX_DIGITS: usize = 20;

/// A path is a sequence of keys separated by dots. The empty path is the value itself.
pub trait Fields {
    fn at(&self, path: &str) -> &Value;

    /// Returns the first string or number at `paths`, which are separated by `|`.
    fn text(&self, paths: &str) -> Option<Cow<'_, str>> {
        paths.split('|').find_map(|path| match self.at(path) {
            Value::String(text) => Some(trim_padding(text)).filter(|text| !text.is_empty()).map(Cow::from),
            Value::Number(number) => Some(number.to_string().into()),
            _ => None,
        })
    }

    fn id(&self, path: &str) -> Option<u64> {
        self.text(path).filter(|text| text.len() <= MAX_DIGITS)?.parse().ok()
    }

    fn has(&self, path: &str) -> bool {
        !self.at(path).is_null()
    }

    fn is_set(&self, path: &str) -> bool {
        self.at(path) == true
    }

    fn is_one_of(&self, paths: &str, candidates: &[&str]) -> bool {
        self.text(paths).is_some_and(|text| candidates.contains(&&*text))
    }

    fn items(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    /// An object's members that are strings, numbers or booleans.
    fn scalars(&self, path: &str) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
        self.at(path).as_object().into_iter().flatten().filter_map(|(key, value)| {
            Some((&**key, value.text("").or_else(|| value.as_bool().map(|flag| flag.to_string().into()))?))
        })
    }
}

impl Fields for Value {
    fn at(&self, path: &str) -> &Value {
        path.split_terminator('.').fold(self, |value, key| &value[key])
    }
}

/// Removes up to [`MAX_PADDING`] bytes of whitespace from each end.
fn trim_padding(text: &str) -> &str {
    let head = &text[..text.floor_char_boundary(MAX_PADDING)];
    let text = &text[head.len() - head.trim_start().len()..];
    let tail = text.ceil_char_boundary(text.len().saturating_sub(MAX_PADDING));
    &text[..tail + text[tail..].trim_end().len()]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn text_and_id_read_bounded_length() {
        let padding = " ".repeat(MAX_PADDING);
        assert_eq!(json!(format!("{padding} a {padding}")).text("").unwrap(), " a ");
        assert_eq!(json!(format!("{}1", "0".repeat(MAX_DIGITS))).id(""), None);
        assert_eq!(json!(u64::MAX).id(""), Some(u64::MAX));
    }

    proptest! {
        #![proptest_config(crate::proptest_config::make_seeded_config())]

        #[test]
        fn trim_padding_matches_trim_for_short_padding(text in "[ \n\u{3000}]{0,40}(é[ é🙂]{0,200}é)?[ \n\u{3000}]{0,40}") {
            prop_assert_eq!(trim_padding(&text), text.trim());
        }
    }
}
