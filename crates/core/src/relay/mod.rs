//! The source side of the relay, which shows the turns of a channel without chats, such as the webhook, in a chat.
//!
//! Each side writes to the other's store and reads only its own. This side writes requests. The chat platform's receiver
//! (`chat::relay`) processes them as it would a host's, and writes back responses and the users' replies.

mod client;
mod target;

pub use client::ChatRelay;
pub use target::ReplyTarget;

pub use crate::model::relay::{ChatReply, RelayOrigin, ReplyFile};
