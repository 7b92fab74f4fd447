//! Parses a verdict that an approver typed. The caller decides which open prompt, if any, it refers to.

use crate::model::permission::Behavior;

const MAX_REQUEST_ID_LENGTH: usize = 24;

/// `yes`, `yes ID`, `no`, `no ID`, `no ID REASON` or `no REASON`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypedVerdict {
    pub behavior: Behavior,
    /// The second word in lower case, if it has the syntax of a request ID.
    pub request_id: Option<String>,
    /// The text after `request_id`.
    pub reason: Option<String>,
    /// All text after the keyword. It is the reason if the message replies to a prompt with another ID.
    pub remainder: Option<String>,
}

pub fn is_valid_request_id(id: &str) -> bool {
    (1..=MAX_REQUEST_ID_LENGTH).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

impl TypedVerdict {
    /// Ignores the capitalization and punctuation that phone keyboards add. An approval with further words is not a
    /// verdict, because those words may be a condition.
    pub fn parse(text: &str) -> Option<Self> {
        let (keyword, remainder) = split_first_word(text.trim());
        let behavior = match &*keyword.to_ascii_lowercase() {
            "y" | "yes" => Behavior::Allow,
            "n" | "no" => Behavior::Deny,
            _ => return None,
        };
        let (word, reason) = remainder.map_or(("", None), split_first_word);
        let request_id = is_valid_request_id(word).then(|| word.to_ascii_lowercase());
        if behavior == Behavior::Allow && remainder.is_some() && (request_id.is_none() || reason.is_some()) {
            return None;
        }
        let reason = reason.filter(|_| request_id.is_some()).map(str::to_owned);
        Some(Self { behavior, request_id, reason, remainder: remainder.map(str::to_owned) })
    }
}

/// Returns the first word without trailing punctuation, and the rest of `text`.
fn split_first_word(text: &str) -> (&str, Option<&str>) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word.trim_end_matches(['.', '!', ',', ':']), Some(rest.trim_start()).filter(|rest| !rest.is_empty()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn parse_separates_id_and_reason_and_rejects_conditional_approval() {
        let parse = |text| TypedVerdict::parse(text).map(|verdict| (verdict.request_id, verdict.reason));
        assert_eq!(parse(" Yes! "), Some((None, None)));
        assert_eq!(parse("No, R2D2: use staging."), Some((Some("r2d2".into()), Some("use staging.".into()))));
        assert_eq!(parse("no не надо"), Some((None, None)));
        for text in ["", "yess abcde", "yes abcde but not prod", "yes abcde?", "yes?", "nothing"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn parse_accepts_every_valid_request_id(
            keyword in "[yYnN]|[yY][eE][sS]|[nN][oO]",
            id in "[a-zA-Z0-9]{1,24}",
            (separator, suffix) in (r",?\s{1,2}", r"[.!]{0,2}\s{0,2}"),
        ) {
            let verdict = TypedVerdict::parse(&format!("{keyword}{separator}{id}{suffix}")).unwrap();
            prop_assert_eq!(verdict.behavior == Behavior::Allow, keyword.starts_with(['y', 'Y']));
            prop_assert_eq!((verdict.request_id, verdict.reason), (Some(id.to_lowercase()), None));
        }
    }
}
