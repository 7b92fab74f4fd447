//! The size limit of a parsed frame.

/// Counts the array elements and object members in `json` without parsing it. An empty array or object counts as one.
pub(super) fn count_elements(json: &str) -> usize {
    let (mut bytes, mut is_in_string, mut element_count) = (json.bytes(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b',' | b'[' | b'{' if !is_in_string => element_count += 1,
            _ => {}
        }
    }
    element_count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn count_elements_ignores_string_content(texts in prop::collection::vec(r#"[,\[{"\\a]{0,8}"#, 1..8)) {
            prop_assert_eq!(count_elements(&serde_json::json!({ "texts": texts }).to_string()), texts.len() + 1);
        }
    }
}
