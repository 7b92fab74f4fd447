//! The address and the scope of a chat.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A chat with an optional thread. Its string form is the `chat_id`: `CHAT` or `CHAT:THREAD`, with `%` and `:`
/// percent-encoded in `CHAT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChatAddress {
    /// Message IDs are unique within a chat.
    pub chat: String,
    pub thread: Option<String>,
}

impl ChatAddress {
    pub fn new(chat: impl Into<String>) -> Self {
        Self { chat: chat.into(), thread: None }
    }

    pub fn parse(chat_id: &str) -> Self {
        let mut parts = chat_id.trim().splitn(2, ':');
        let chat = parts.next().unwrap_or_default().replace("%3A", ":").replace("%25", "%");
        Self { chat, thread: parts.next().map(str::to_owned) }
    }

    pub(in crate::chat) fn without_thread(&self) -> Self {
        Self::new(&*self.chat)
    }
}

impl fmt::Display for ChatAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.chat.replace('%', "%25").replace(':', "%3A"))?;
        self.thread.iter().try_for_each(|thread| write!(f, ":{thread}"))
    }
}

/// Selects the access rules that apply to a chat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChatScope {
    /// The direct chat between the bot and the user with this ID.
    Direct(String),
    /// The room with this ID, or one of its threads.
    Room(String),
}

impl ChatScope {
    pub fn room(&self) -> Option<&str> {
        match self {
            Self::Direct(_) => None,
            Self::Room(room_id) => Some(room_id),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn chat_id_round_trips_ids_that_contain_the_separator(
            chat in "(%|:|3A|25|!room){1,8}",
            thread in prop::option::of("(%|:|3A|7){1,4}"),
        ) {
            let address = ChatAddress { chat, thread };
            prop_assert_eq!(ChatAddress::parse(&address.to_string()), address);
        }
    }
}
