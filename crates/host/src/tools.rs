//! The MCP server through which an agent uses the tools of its conversation's channel.
//!
//! The agent's final answer is the reply, so `reply` is replaced by tools for files and for other chats.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sluice_types::event::{Event, PATH_KEY_PREFIXES};
use sluice_types::extension::PROJECT_DIRECTORY_KEY;

use crate::servers::{REPLY_TOOL, Server, Servers};

const SEND_FILES_TOOL: &str = "send_files";
const SEND_MESSAGE_TOOL: &str = "send_message";
const READ_FILE_TOOL: &str = "read_event_file";
/// A server with the extension returns one path on each line from this tool.
const DOWNLOAD_TOOL: &str = "download_attachment";
const MAX_EVENT_FILES: usize = 256;
const MAX_READ_BYTES: usize = 40_000;

pub struct ChannelTools {
    servers: Arc<Servers>,
    pub server: Arc<Server>,
    pub chat_id: Option<String>,
    project_directory: PathBuf,
    /// The files of this session's events, which the agent may read without approval.
    event_files: Mutex<VecDeque<PathBuf>>,
}

impl ChannelTools {
    pub fn new(
        servers: Arc<Servers>,
        server: Arc<Server>,
        chat_id: Option<String>,
        project_directory: PathBuf,
    ) -> Self {
        Self { servers, server, chat_id, project_directory, event_files: Mutex::default() }
    }

    pub fn add_event_files(&self, event: &Event) {
        let is_path_key = |key: &str| PATH_KEY_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        event.meta.iter().filter(|(key, _)| is_path_key(key)).for_each(|(_, path)| self.add_event_file(path));
    }

    /// Any other server might take the path from a sender.
    fn add_event_file(&self, path: &str) {
        if self.server.has_extension && Path::new(path).is_absolute() {
            let mut files = self.event_files.lock();
            files.push_front(path.into());
            files.truncate(MAX_EVENT_FILES);
        }
    }

    pub fn is_event_file(&self, path: &Path) -> bool {
        self.event_files.lock().iter().any(|file| file == path)
    }

    /// Returns the response to the JSON-RPC `message`, or `None` for a notification.
    pub async fn handle_message(&self, message: &Value) -> Option<Value> {
        let (id, params) = (message.get("id")?, &message["params"]);
        let format_error = |code: i32, text: String| json!({ "code": code, "message": text });
        let result = match message["method"].as_str()? {
            "initialize" => Ok(json!({
                "protocolVersion": "2025-06-18",
                "capabilities": { "tools": {} },
                "serverInfo": { "name": self.server.name, "version": env!("CARGO_PKG_VERSION") },
            })),
            "ping" => Ok(json!({})),
            "tools/list" => match self.list_tools().await {
                Ok(tools) => Ok(json!({ "tools": tools })),
                Err(error) => Err(format_error(-32603, format!("{error:#}"))),
            },
            "tools/call" => {
                let result = self.call_tool(params["name"].as_str().unwrap_or_default(), &params["arguments"]).await;
                let is_error = result.is_err();
                let text = result.unwrap_or_else(|error| format!("{error:#}"));
                Ok(json!({ "content": [{ "type": "text", "text": text }], "isError": is_error }))
            }
            _ => Err(format_error(-32601, "Method not found".into())),
        };
        Some(match result {
            Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
            Err(error) => json!({ "jsonrpc": "2.0", "id": id, "error": error }),
        })
    }

    async fn list_tools(&self) -> Result<Vec<Value>> {
        let Server { name, has_tools, has_extension, .. } = &*self.server;
        let mut tools = if *has_tools { self.servers.list_tools(name).await? } else { Vec::new() };
        tools.retain(|tool| {
            self.servers.policy.check_tool_call(name, tool["name"].as_str().unwrap_or_default()).is_ok()
        });
        let string = json!({ "type": "string" });
        if let Some(index) = tools.iter().position(|tool| tool["name"] == REPLY_TOOL) {
            if let Some(files) = tools.remove(index)["inputSchema"]["properties"].get("files") {
                let description = "Send files to this conversation's chat, with an optional caption in `text`.";
                tools.push(define_tool(
                    SEND_FILES_TOOL,
                    description,
                    json!({ "files": files, "text": string }),
                    &["files"],
                ));
            }
            let description = "Send a message to another chat. This conversation's chat gets your final answer.";
            let properties = json!({ "chat_id": string, "text": string });
            tools.push(define_tool(SEND_MESSAGE_TOOL, description, properties, &["chat_id", "text"]));
        }
        if *has_extension {
            let description = "Read a text file that an event or download_attachment names, if you cannot open it \
                               otherwise. `offset` is in bytes.";
            let properties = json!({ "path": string, "offset": { "type": "integer" } });
            tools.push(define_tool(READ_FILE_TOOL, description, properties, &["path"]));
        }
        Ok(tools)
    }

    async fn call_tool(&self, tool: &str, arguments: &Value) -> Result<String> {
        let name = &self.server.name;
        self.servers.policy.check_tool_call(name, tool)?;
        let text = arguments["text"].as_str().unwrap_or_default();
        let (tool, arguments) = match tool {
            REPLY_TOOL => bail!("your final answer is sent as the reply"),
            READ_FILE_TOOL => return self.read_event_file(arguments).await,
            SEND_FILES_TOOL => {
                let paths = arguments["files"].as_array().filter(|paths| !paths.is_empty());
                let paths = paths.and_then(|paths| paths.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
                let resolve_path = |path: &str| match path.starts_with('~') {
                    true => path.to_owned(),
                    false => self.project_directory.join(path).display().to_string(),
                };
                let files: Vec<_> =
                    paths.context("files must be a list of paths")?.into_iter().map(resolve_path).collect();
                let chat_id = self.servers.check_reply(&self.server, self.chat_id.as_deref())?;
                (REPLY_TOOL, json!({ "chat_id": chat_id, "text": text, "files": files }))
            }
            SEND_MESSAGE_TOOL => {
                let chat_id = arguments["chat_id"].as_str().context("chat_id must be a string")?;
                ensure!(self.chat_id.as_deref() != Some(chat_id), "your final answer is sent to this chat");
                (REPLY_TOOL, json!({ "chat_id": chat_id, "text": text }))
            }
            _ => (tool, if arguments.is_null() { json!({}) } else { arguments.clone() }),
        };
        let meta = self.server.has_extension.then(|| json!({ PROJECT_DIRECTORY_KEY: self.project_directory.to_str() }));
        let result = self.servers.call_tool_with_meta(name, tool, arguments, meta).await?;
        if tool == DOWNLOAD_TOOL {
            result.lines().for_each(|path| self.add_event_file(path));
        }
        Ok(result)
    }

    async fn read_event_file(&self, arguments: &Value) -> Result<String> {
        let path = arguments["path"].as_str().context("path must be a string")?;
        ensure!(self.is_event_file(path.as_ref()), "no event of this session names the file {path}");
        let text = tokio::fs::read_to_string(path).await.with_context(|| format!("failed to read {path} as text"))?;
        let offset = arguments["offset"].as_u64().and_then(|offset| usize::try_from(offset).ok()).unwrap_or(0);
        let start = text.floor_char_boundary(offset);
        let end = text.floor_char_boundary(start + MAX_READ_BYTES);
        let suffix = (end < text.len()).then(|| format!("\n[Continue at offset {end} of {}]", text.len()));
        Ok([&text[start..end], &suffix.unwrap_or_default()].concat())
    }
}

fn define_tool(name: &str, description: &str, properties: Value, required: &[&str]) -> Value {
    let schema = json!({ "type": "object", "properties": properties, "required": required });
    json!({ "name": name, "description": description, "inputSchema": schema })
}
