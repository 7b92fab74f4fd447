//! The properties of a platform and of a bot account.

use std::time::Duration;

pub struct Profile {
    /// Lower case, as in `telegram`.
    pub name: &'static str,
    /// The display name, as in `Telegram`.
    pub title: &'static str,
    pub about: &'static str,
    pub examples: &'static str,
    pub credentials: &'static [Credential],
    /// Whether a string has the syntax of a user or room ID, as opposed to a name.
    pub is_id: fn(&str) -> bool,
    /// The chat command prefix that the platform's clients pass through. Core accepts both `/` and `!`.
    pub command_prefix: char,
    /// The maximum number of characters in a message, in addition to `Adapter::fits`.
    pub max_text_length: usize,
    pub max_upload_bytes: u64,
    pub max_download_bytes: u64,
    /// Whether `format: "markdownv2"` is the platform's native markup. Otherwise it is parsed as Markdown.
    pub supports_markdown_v2: bool,
    /// Whether a message can quote another. Otherwise a reply goes to the thread that has the message's ID.
    pub supports_quotes: bool,
    /// The sustained interval between messages to a direct chat, and to a room.
    pub send_interval: (Duration, Duration),
    /// The minimum interval between edits or stream updates in a direct chat, and in a room.
    pub edit_interval: (Duration, Duration),
    /// How often the typing indicator must be renewed.
    pub typing_interval: Duration,
}

pub struct Credential {
    pub variable: &'static str,
    /// A sentence that says where to obtain the value.
    pub source: &'static str,
}

#[derive(Clone, Debug)]
pub struct BotIdentity {
    pub id: String,
    /// Without the `@`, as the adapter writes a mention of the bot in message text.
    pub handle: String,
    /// The URL at which a user can message or invite the bot.
    pub link: String,
}
