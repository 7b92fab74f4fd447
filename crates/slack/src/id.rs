//! Slack IDs. The first letter gives the type of object. A message's ID is its timestamp, as in `1700000000.000100`.

use std::collections::HashMap;

use slack_morphism::SlackTs;
use sluice_core::chat::AdapterError;
use sluice_core::model::time::Timestamp;

/// Display names by user ID or channel ID.
pub type Names = HashMap<String, String>;

fn is_id(text: &str, prefixes: &[char]) -> bool {
    // A short uppercase string without digits is a name, not an ID.
    text.starts_with(prefixes)
        && text.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
        && (text.len() >= 9 || text.bytes().any(|byte| byte.is_ascii_digit()))
}

pub fn is_user_id(text: &str) -> bool {
    is_id(text, &['U', 'W'])
}

/// A public or private channel, or a group chat.
pub fn is_room_id(text: &str) -> bool {
    is_id(text, &['C', 'G'])
}

pub fn is_direct_chat_id(text: &str) -> bool {
    is_id(text, &['D'])
}

/// A message ID. Its order is chronological.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Ts {
    micros: u64,
}

impl Ts {
    pub fn to_timestamp(self) -> Timestamp {
        Timestamp((self.micros / 1000).cast_signed())
    }
}

impl TryFrom<String> for Ts {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let micros = text.replacen('.', "", 1).parse().ok();
        // Only the canonical form is accepted, because Slack and the store compare IDs as strings.
        micros.map(|micros| Self { micros }).filter(|ts| ts.to_string() == text).ok_or("expected a timestamp")
    }
}

impl From<Timestamp> for Ts {
    fn from(time: Timestamp) -> Self {
        Self { micros: u64::try_from(time.0).unwrap_or(0).saturating_mul(1000) }
    }
}

impl From<Ts> for SlackTs {
    fn from(ts: Ts) -> Self {
        Self(ts.to_string())
    }
}

impl std::fmt::Display for Ts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:06}", self.micros / 1_000_000, self.micros % 1_000_000)
    }
}

pub fn parse_message_id(id: &str) -> Result<Ts, AdapterError> {
    Ts::try_from(id.to_owned()).map_err(|_| {
        AdapterError::Rejected(format!(
            "{id:?} is not a Slack message ID: expected a timestamp such as 1700000000.000100"
        ))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn id_checks_reject_names_and_lists() {
        assert!(is_user_id("U0ADXQT6CRW") && is_user_id("WDQKJHXTB") && is_room_id("G012AB3CD"));
        assert!(!is_user_id("ULRIKE") && !is_user_id("U1,U2") && !is_room_id("#general") && !is_room_id("D0ACX51K95H"));
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn parse_message_id_accepts_only_canonical_form(seconds in 0..9_999_999_999u64, micros in 0..1_000_000u64, other in "[+0-9.]{0,24}") {
            let text = format!("{seconds}.{micros:06}");
            let ts = parse_message_id(&text).unwrap();
            prop_assert_eq!((ts.to_string(), ts.to_timestamp().0 as u64), (text, seconds * 1000 + micros / 1000));
            prop_assert!(parse_message_id(&other).map_or(true, |ts| ts.to_string() == other));
        }
    }
}
