//! The address and the heading of a relayed conversation.
//!
//! Such a conversation has a virtual address: its target chat, with a suffix on the thread that names the origin and the
//! source's session. Turns and grants are keyed by address, so they stay separate from the chat's own.

use reqwest::Url;
use sluice_types::text::sanitize_line;

use crate::chat::markdown::{RichText, Style};
use crate::chat::model::address::ChatAddress;
use crate::model::ids::{ProcessId, RelayOriginId};
use crate::model::relay::RelayOrigin;

const SEPARATOR: &str = "~relay-";
const MAX_HEADING_LENGTH: usize = 200;
const MAX_LINK_BYTES: usize = 1_000;

pub fn make_virtual_address(target: &ChatAddress, origin: RelayOriginId, session: ProcessId) -> ChatAddress {
    let thread = target.thread.as_deref().unwrap_or_default();
    ChatAddress { chat: target.chat.clone(), thread: Some(format!("{thread}{SEPARATOR}{origin}-{session}")) }
}

pub fn is_relayed(address: &ChatAddress) -> bool {
    split_origin(address).1.is_some()
}

/// Returns the address on the platform, and the origin if `address` is virtual.
pub fn split_origin(address: &ChatAddress) -> (ChatAddress, Option<RelayOriginId>) {
    let parse = || {
        let (thread, suffix) = address.thread.as_ref()?.rsplit_once(SEPARATOR)?;
        let origin = RelayOriginId(suffix.split_once('-')?.0.parse().ok()?);
        let thread = (!thread.is_empty()).then(|| thread.to_owned());
        Some((ChatAddress { chat: address.chat.clone(), thread }, Some(origin)))
    };
    parse().unwrap_or_else(|| (address.clone(), None))
}

/// The link is written out, because the sender chose both it and the heading.
pub(super) fn format_heading(origin: &RelayOrigin) -> RichText {
    let heading = if origin.heading.trim().is_empty() { &origin.sender } else { &origin.heading };
    let heading = RichText::styled(sanitize_line(heading, MAX_HEADING_LENGTH), Style::Bold);
    let url = origin.link.as_deref().and_then(|link| Url::parse(link).ok());
    match url.filter(|url| ["http", "https"].contains(&url.scheme()) && url.as_str().len() <= MAX_LINK_BYTES) {
        Some(url) => heading.join("\n", RichText::from_markdown(&format!("<{url}>"))),
        None => heading,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn virtual_address_round_trips_through_its_chat_id(
            chat in "[-:%0-9]{1,6}",
            thread in prop::option::of("[-.~0-9]{1,6}"),
            origin in 1..i64::MAX,
        ) {
            let target = ChatAddress { chat, thread };
            let chat_id = make_virtual_address(&target, RelayOriginId(origin), ProcessId(7)).to_string();
            prop_assert!(!is_relayed(&target));
            prop_assert_eq!(split_origin(&ChatAddress::parse(&chat_id)), (target, Some(RelayOriginId(origin))));
        }
    }
}
