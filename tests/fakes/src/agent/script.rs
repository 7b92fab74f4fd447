//! What a scripted agent does with a message. Steps are separated by ` && `, and the last one gives the answer.
//!
//! | Step | Effect | Answer |
//! |---|---|---|
//! | `run COMMAND` | Asks for approval and runs it. | `ran: OUTPUT` or `denied: REASON` |
//! | `wait FILE` | Creates `FILE.started`, and blocks until `FILE` exists. | `waited` |
//! | `pause MILLISECONDS` | Sleeps. | |
//! | `read ATTRIBUTE` | Asks to read the file that the attribute names. | `read: TEXT` or `denied: REASON` |
//! | `ask`, `plan` | Asks a question, or for the approval of a plan. | `chose: X`, `plan approved`, `plan rejected: REASON` |
//! | `fail TEXT`, `crash`, `hang` | Fails the turn, exits, or stops responding. | |
//! | `later FILE` | Says `background done` once `FILE` exists. | `started` |
//! | `call TOOL JSON`, `tools` | Calls or lists the channel's tools. | The result |
//! | `history`, `info`, `prompt` | Describes the session or the prompt. | |
//! | Any other text | Is streamed back. | `echo: TEXT` |

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use super::session::{Session, get_text};

pub const QUESTION: &str = "Which color?";
pub const OPTIONS: [&str; 2] = ["Red", "Blue"];
pub const PLAN: &str = "1. Test";
/// An ACP client sends the reason for a denial in a further prompt, after this text.
const DENIAL_MARKER: &str = " request was denied: ";

pub enum Incoming {
    /// The prompt's text, and a description of its other parts.
    Prompt(String, String),
    Response(Value),
    Cancel,
    Handled,
}

pub enum TurnError {
    Cancelled,
    Failed(String),
}

pub type TurnResult<T> = Result<T, TurnError>;
/// An error contains the reason for the denial.
pub type Decision = Result<(), String>;

pub trait Protocol {
    fn get_session(&mut self) -> &mut Session;
    fn handle_frame(&mut self, frame: Value) -> Incoming;
    fn send_text(&mut self, text: &str);
    fn start_tool(&mut self, name: &str, input: &Value);
    fn finish_tool(&mut self, is_error: bool);
    /// Asks about the tool that started last.
    fn request_approval(&mut self, name: &str, input: &Value) -> TurnResult<Decision>;
    fn ask_question(&mut self) -> TurnResult<Option<String>>;
    fn send_mcp_request(&mut self, request: Value) -> TurnResult<Value>;
    fn end_turn(&mut self, result: TurnResult<String>);
    fn send_unprompted_text(&mut self, text: &str);

    fn poll_response(&mut self) -> TurnResult<Option<Value>> {
        match self.get_session().poll_frame().map(|frame| self.handle_frame(frame)) {
            Some(Incoming::Prompt(..)) => Err(TurnError::Failed("a second prompt arrived during the turn".into())),
            Some(Incoming::Cancel) => Err(TurnError::Cancelled),
            Some(Incoming::Response(response)) => Ok(Some(response)),
            Some(Incoming::Handled) | None => Ok(None),
        }
    }

    fn wait_for_response(&mut self) -> TurnResult<Value> {
        loop {
            if let Some(response) = self.poll_response()? {
                return Ok(response);
            }
        }
    }
}

struct ScriptRunner<P> {
    protocol: P,
    prompt: String,
    prompt_details: String,
    background_trigger: Option<PathBuf>,
    last_denial: &'static str,
}

pub fn serve_prompts(protocol: impl Protocol, is_demo: bool) -> ! {
    let (prompt, prompt_details, background_trigger, last_denial) = Default::default();
    let mut runner = ScriptRunner { protocol, prompt, prompt_details, background_trigger, last_denial };
    loop {
        if runner.background_trigger.take_if(|path| path.exists()).is_some() {
            runner.protocol.send_unprompted_text("background done");
        }
        let Some(frame) = runner.protocol.get_session().poll_frame() else { continue };
        if let Incoming::Prompt(prompt, details) = runner.protocol.handle_frame(frame) {
            (runner.prompt, runner.prompt_details) = (prompt, details);
            let result =
                if is_demo && runner.prompt.starts_with('<') { runner.run_demo() } else { runner.run_script() };
            runner.protocol.end_turn(result);
        }
    }
}

impl<P: Protocol> ScriptRunner<P> {
    fn run_script(&mut self) -> TurnResult<String> {
        let content = self.prompt.strip_suffix("\n</channel>").and_then(|tag| Some(tag.split_once('\n')?.1));
        let (is_message, content) = (content.is_some(), content.unwrap_or(&self.prompt).to_owned());
        let history = self.protocol.get_session().read_history().unwrap_or_default();
        self.protocol.get_session().write_history(&[&history[..], std::slice::from_ref(&content)].concat());
        let mut answer = String::new();
        match content.split_once(' ').unwrap_or((&content, "")) {
            _ if is_message => {
                for step in content.split(" && ") {
                    answer = self.run_step(step, &history)?;
                    self.stream_text(&answer, Duration::ZERO);
                }
                return Ok(answer);
            }
            ("/compact", _) => self.protocol.get_session().write_history(&["summary".into()]),
            ("/review", arguments) => answer = format!("reviewed: {arguments}"),
            _ if let Some((_, reason)) = content.split_once(DENIAL_MARKER) => {
                answer = format!("{}: {reason}", self.last_denial)
            }
            _ => answer = format!("echo: {content}"),
        }
        self.stream_text(&answer, Duration::ZERO);
        Ok(answer)
    }

    fn run_step(&mut self, step: &str, history: &[String]) -> TurnResult<String> {
        Ok(match step.split_once(' ').unwrap_or((step, "")) {
            ("run", command) => {
                let input = json!({ "command": command, "description": "Run a command" });
                self.use_tool("Bash", input, "denied", |runner| Ok(format!("ran: {}", runner.run_command(command)?)))?
            }
            ("read", attribute) => {
                let path =
                    self.prompt.split_once(&format!(" {attribute}=\"")).and_then(|(_, rest)| rest.split('"').next());
                let path = path.unwrap_or(attribute).to_owned();
                let read_file =
                    |_: &mut Self| Ok(format!("read: {}", std::fs::read_to_string(&path).unwrap_or_default()));
                self.use_tool("Read", json!({ "file_path": path }), "denied", read_file)?
            }
            ("plan", "") => {
                self.use_tool("ExitPlanMode", json!({ "plan": PLAN }), "plan rejected", |_| Ok("plan approved".into()))?
            }
            ("wait", path) => {
                self.protocol.start_tool("Wait", &json!({ "description": "Wait for a file" }));
                std::fs::write(format!("{path}.started"), "").unwrap();
                while !Path::new(path).exists() {
                    self.protocol.poll_response()?;
                }
                self.protocol.finish_tool(false);
                "waited".into()
            }
            ("pause", milliseconds) => {
                std::thread::sleep(Duration::from_millis(milliseconds.parse().unwrap()));
                String::new()
            }
            ("ask", "") => format!("chose: {}", self.protocol.ask_question()?.as_deref().unwrap_or("nothing")),
            ("fail", error) => return Err(TurnError::Failed(error.into())),
            ("crash", "") => std::process::exit(3),
            ("hang", "") => loop {
                self.protocol.get_session().poll_frame();
            },
            ("later", path) => {
                self.background_trigger = Some(path.into());
                "started".into()
            }
            ("call", call) => {
                let (name, arguments) = call.split_once(' ').unwrap();
                let params = json!({ "name": name, "arguments": arguments.parse::<Value>().unwrap() });
                get_text(&self.send_mcp_request("tools/call", params)?["content"][0]["text"])
            }
            ("tools", "") => {
                let result = self.send_mcp_request("tools/list", json!({}))?;
                let names: Vec<_> =
                    result["tools"].as_array().unwrap().iter().map(|tool| get_text(&tool["name"])).collect();
                format!("tools: {}", names.join(" "))
            }
            ("history", "") => format!("history: {}", history.join(", ")).trim_end().into(),
            ("info", "") => {
                let (session, directory) = (self.protocol.get_session(), std::env::current_dir().unwrap());
                format!(
                    "model={} mode={} directory={}",
                    session.model,
                    session.mode,
                    directory.file_name().unwrap().display()
                )
            }
            ("prompt", _) => {
                [&*self.prompt_details, &self.protocol.get_session().system_prompt, &self.prompt].join("\n")
            }
            _ => format!("echo: {step}"),
        })
    }

    fn use_tool(
        &mut self,
        name: &str,
        input: Value,
        denial: &'static str,
        run_tool: impl FnOnce(&mut Self) -> TurnResult<String>,
    ) -> TurnResult<String> {
        self.protocol.start_tool(name, &input);
        let is_automatic = matches!(&*self.protocol.get_session().mode, "auto" | "bypassPermissions");
        let decision = if is_automatic { Ok(()) } else { self.protocol.request_approval(name, &input)? };
        self.last_denial = denial;
        let answer = match &decision {
            Ok(()) => run_tool(self)?,
            Err(reason) => format!("{denial}: {reason}"),
        };
        self.protocol.finish_tool(decision.is_err());
        Ok(answer)
    }

    /// A cancellation kills the command.
    fn run_command(&mut self, command: &str) -> TurnResult<String> {
        let mut child =
            Command::new("sh").args(["-c", command]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            if let Err(error) = self.protocol.poll_response() {
                let _ = child.kill().and_then(|()| child.wait());
                return Err(error);
            }
        }
        Ok(String::from_utf8_lossy(&child.wait_with_output().unwrap().stdout).trim().into())
    }

    fn send_mcp_request(&mut self, method: &str, params: Value) -> TurnResult<Value> {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        Ok(self.protocol.send_mcp_request(request)?["result"].take())
    }

    fn stream_text(&mut self, text: &str, delay: Duration) {
        for word in text.split_inclusive(' ') {
            self.protocol.send_text(word);
            std::thread::sleep(delay);
        }
    }

    /// The command is fixed, and the message is ignored.
    fn run_demo(&mut self) -> TurnResult<String> {
        const WORD_DELAY: Duration = Duration::from_millis(120);
        let introduction = "I am a scripted agent, so every message gets this tour. My text streams in as I write it. \
                            Next I ask for your approval of a command, and then I ask you a question.";
        self.stream_text(introduction, WORD_DELAY);
        let (output, choice) = (self.run_step("run date", &[])?, self.protocol.ask_question()?);
        let output =
            output.strip_prefix("ran: ").map_or("You denied `date`".into(), |date| format!("`date` printed `{date}`"));
        let answer = format!("{output}, and you chose **{}**.", choice.as_deref().unwrap_or("nothing"));
        self.stream_text(&answer, WORD_DELAY);
        Ok(answer)
    }
}
