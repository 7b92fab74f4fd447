//! The tool definitions. The doc comment of each field is its description for the model.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::chat::access::rules::Id;
use crate::model::tool::Tool;

pub fn list_tools(platform_title: &str) -> Vec<Tool> {
    vec![
        Tool::new::<ReplyArguments>(
            "reply",
            format!(
                "Send a message on {platform_title}. Write ordinary Markdown and escape nothing; long text is split for you."
            ),
        ),
        Tool::new::<ReactArguments>("react", format!("React to a {platform_title} message with an emoji.")),
        Tool::new::<EditArguments>(
            "edit_message",
            "Replace the text of a message that you sent, as for progress. An edit notifies nobody, so send a new reply \
             when you are done.",
        ),
        Tool::new::<DownloadArguments>(
            "download_attachment",
            "Download one attachment by its file_id, or all of a message's by chat_id and message_id. Returns a local \
             path for each.",
        ),
        Tool::new::<FetchArguments>(
            "fetch_messages",
            "Read a chat's recent messages, oldest first. Those of senders who are not allowed are left out.",
        ),
    ]
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TextFormat {
    #[default]
    Markdown,
    Text,
    #[serde(alias = "MarkdownV2")]
    MarkdownV2,
}

#[derive(Deserialize, JsonSchema)]
pub struct ReplyArguments {
    /// The event's chat_id, unchanged
    pub chat_id: Id,
    /// Markdown
    #[serde(default)]
    #[schemars(!default)]
    pub text: String,
    /// Default: markdown. `text` is sent unchanged
    pub format: Option<TextFormat>,
    /// A message_id to quote. Omit it when answering the latest message
    pub reply_to: Option<Id>,
    /// Paths of files to attach, from the project or the inbox, or created in the temporary directory during this session
    pub files: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct ReactArguments {
    /// The event's chat_id, unchanged
    pub chat_id: Id,
    /// A message's ID
    pub message_id: Id,
    pub emoji: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct EditArguments {
    /// The event's chat_id, unchanged
    pub chat_id: Id,
    /// A message's ID
    pub message_id: Id,
    /// Markdown
    pub text: String,
    /// Default: markdown. `text` is sent unchanged
    pub format: Option<TextFormat>,
}

#[derive(Deserialize, JsonSchema)]
pub struct DownloadArguments {
    /// An event's attachment_file_id
    pub file_id: Option<Id>,
    /// The event's chat_id, unchanged
    pub chat_id: Option<Id>,
    /// A message's ID
    pub message_id: Option<Id>,
}

#[derive(Deserialize, JsonSchema)]
pub struct FetchArguments {
    /// The event's chat_id, unchanged
    pub chat_id: Option<Id>,
    /// Another name for chat_id
    pub channel: Option<Id>,
    /// Default: 20. At most 100
    pub limit: Option<usize>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reply_schema_requires_text_and_declares_ids_as_strings() {
        let schema = &list_tools("Test")[0].input_schema;
        assert_eq!(schema["required"], json!(["chat_id", "text"]));
        assert_eq!(schema["properties"]["reply_to"]["type"], "string");
        assert_eq!(schema["properties"]["format"]["enum"], json!(["markdown", "text", "markdownv2"]));
    }
}
