//! What happens after delivery: the agent's answers, progress and prompts go to `/events` and to the `--reply-to` chat.

pub mod chat_replies;
pub mod destination;
pub mod hooks;
pub mod host;
pub mod stop_requests;
