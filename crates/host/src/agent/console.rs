//! The console agent: a typed line is the reply to the current message, and `/call` calls any tool.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use sluice_types::extension::EndReason;

use crate::agent::interface::{Agent, AgentSession, SessionOptions, SessionReporter};
use crate::agent::prompt::Prompt;
use crate::lines::{Line, LineReader};
use crate::servers::Servers;
use crate::tools::ChannelTools;
use crate::transcript::{self, print_status};

const MAX_LINE_BYTES: usize = 1 << 20;
const HELP: &str = "\
TEXT                       reply to the message and end its turn; write a leading / as //
an empty line              end the turn without a reply
/tools                     list the tools of every server
/call SERVER TOOL [JSON]   call a tool
/quit                      stop the host (also Ctrl-D)";

/// Clones share the terminal, which serves one turn at a time.
#[derive(Clone, Default)]
pub struct ConsoleAgent(Arc<Mutex<ConsoleState>>);

#[derive(Default)]
struct ConsoleState {
    current_turn: Option<ConsoleTurn>,
    instructed_servers: HashSet<String>,
}

#[derive(Clone)]
struct ConsoleTurn {
    channel: Arc<ChannelTools>,
    reporter: SessionReporter,
}

struct ConsoleSession {
    console: ConsoleAgent,
    turn: ConsoleTurn,
}

#[async_trait]
impl Agent for ConsoleAgent {
    fn get_name(&self) -> &str {
        "the console"
    }

    fn has_history(&self) -> bool {
        false
    }

    async fn start_session(&self, options: SessionOptions, reporter: SessionReporter) -> Result<Box<dyn AgentSession>> {
        let turn = ConsoleTurn { channel: options.channel.context("the console needs a channel")?, reporter };
        Ok(Box::new(ConsoleSession { console: self.clone(), turn }))
    }
}

#[async_trait]
impl AgentSession for ConsoleSession {
    /// The transcript already shows the prompt.
    fn send_prompt(&mut self, _: Prompt) {
        let (mut state, server) = (self.console.0.lock(), &self.turn.channel.server);
        if let Some(instructions) = &server.instructions
            && state.instructed_servers.insert(server.name.clone())
        {
            print_status!("Instructions from '{}':", server.name);
            transcript::print_quoted(instructions);
        }
        state.current_turn = Some(self.turn.clone());
    }

    fn cancel_turn(&mut self) {
        self.console.end_turn(EndReason::Cancelled, "");
    }
}

impl ConsoleAgent {
    /// Returns at the end of input or on `/quit`.
    pub async fn read_input(&self, servers: &Servers) {
        print_status!(
            "You are the agent: type a reply to each message, or an empty line to skip it. /help lists commands"
        );
        let mut lines = LineReader::new(tokio::io::stdin(), MAX_LINE_BYTES);
        while let Some(line) = lines.read_line().await {
            match self.handle_line(servers, &line).await {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => return,
                Err(error) => print_status!("error: {error:#}"),
            }
        }
        print_status!("Stdin is closed. Use --agent or --exec to run without a console");
    }

    async fn handle_line(&self, servers: &Servers, line: &Line) -> Result<ControlFlow<()>> {
        let line = line.to_str()?.trim_end();
        match split_first_word(line) {
            ("/quit", _) => return Ok(ControlFlow::Break(())),
            ("/help", _) => transcript::print_text(HELP),
            ("/tools", _) => print_tools(servers).await,
            ("/call", operands) => call_tool(servers, operands).await?,
            (word, _) if word.starts_with('/') && !word.starts_with("//") => bail!("unknown command {word}. Try /help"),
            ("", _) => self.end_turn(EndReason::Completed, ""),
            _ => {
                let turn = self.0.lock().current_turn.clone();
                let channel = turn.context("no message to reply to. Use /call to send to any chat")?.channel;
                let result = servers.check_reply(&channel.server, channel.chat_id.as_deref());
                result.context("failed to send the reply (an empty line ends the turn)")?;
                self.end_turn(EndReason::Completed, line.strip_prefix('/').unwrap_or(line));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn end_turn(&self, reason: EndReason, text: &str) {
        if let Some(turn) = self.0.lock().current_turn.take() {
            turn.reporter.end_turn(reason, text.into());
        }
    }
}

async fn call_tool(servers: &Servers, operands: &str) -> Result<()> {
    let (server, remainder) = split_first_word(operands);
    let (tool, json) = split_first_word(remainder);
    let arguments: Map<String, Value> = match (tool, json) {
        ("", _) => bail!("expected /call SERVER TOOL [JSON]"),
        (_, "") => Map::new(),
        _ => serde_json::from_str(json).context("the arguments must be a JSON object")?,
    };
    transcript::print_quoted(&servers.call_tool(server, tool, arguments.into()).await?);
    Ok(())
}

async fn print_tools(servers: &Servers) {
    for server in servers.list_connected_servers() {
        let tools = servers.list_tools(&server).await;
        let tools = tools.inspect_err(|error| print_status!("Failed to list the tools of '{server}': {error:#}"));
        for tool in tools.unwrap_or_default() {
            let [name, description] = ["name", "description"].map(|key| tool[key].as_str().unwrap_or_default());
            let properties = tool["inputSchema"]["properties"].as_object();
            let arguments: Vec<_> = properties.into_iter().flat_map(Map::keys).map(String::as_str).collect();
            print_status!("{server} {name} ({}): {description}", arguments.join(", "));
        }
    }
}

fn split_first_word(text: &str) -> (&str, &str) {
    let (word, remainder) = text.trim_start().split_once(char::is_whitespace).unwrap_or((text.trim_start(), ""));
    (word, remainder.trim_start())
}
