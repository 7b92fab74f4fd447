//! Dispatches a tool call to its implementation.

use anyhow::{Result, bail};

use crate::chat::tools::history::HistoryTools;
use crate::chat::tools::reply::ReplyTools;
use crate::model::tool::ToolCall;

pub struct ToolHandler {
    pub replies: ReplyTools,
    pub history: HistoryTools,
}

impl ToolHandler {
    pub async fn call_tool(&self, call: ToolCall) -> Result<String> {
        let project_directory = call.project_directory.clone();
        match &*call.name {
            "reply" => self.replies.send_reply(call.parse_arguments()?, project_directory).await,
            "react" => self.replies.add_reaction(call.parse_arguments()?).await,
            "edit_message" => self.replies.edit_message(call.parse_arguments()?).await,
            "download_attachment" => self.history.download_attachments(call.parse_arguments()?).await,
            "fetch_messages" => self.history.fetch_messages(call.parse_arguments()?).await,
            name => bail!("unknown tool {name:?}"),
        }
    }
}
