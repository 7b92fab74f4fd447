//! The scripted agent's side of ACP version 1.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::script::{Decision, Incoming, OPTIONS, Protocol, QUESTION, TurnError, TurnResult};
use super::session::{COMMANDS, MODELS, Session, get_home_path, get_text};

const MODES: [&str; 5] = ["auto", "default", "acceptEdits", "plan", "bypassPermissions"];

pub struct Acp {
    session: Session,
    mcp_server: Value,
    prompt_id: Value,
    call_count: u32,
    request_count: u32,
}

impl Acp {
    pub fn new(session: Session) -> Self {
        Self { session, mcp_server: Value::Null, prompt_id: Value::Null, call_count: 0, request_count: 0 }
    }

    /// An error is a code and a message.
    fn answer_request(&mut self, method: &str, params: &Value) -> Result<Value, (i32, &'static str)> {
        match method {
            "initialize" => {
                let capabilities = json!({ "loadSession": true, "promptCapabilities": { "image": true } });
                return Ok(json!({ "protocolVersion": 1, "agentCapabilities": capabilities }));
            }
            _ if get_home_path("logged-out").exists() => return Err((-32000, "Authentication required")),
            "session/new" => self.session.id = format!("session-{:016x}", fastrand::u64(..)),
            "session/load" => {
                self.session.id = get_text(&params["sessionId"]);
                let history = self.session.read_history().ok_or((-32002, "Session not found"))?;
                history.iter().for_each(|text| self.send_text(&format!("replayed: {text}")));
            }
            "session/set_mode" => self.session.mode = get_text(&params["modeId"]),
            "session/set_config_option" => self.session.model = get_text(&params["value"]),
            _ => return Err((-32601, "Method not found")),
        }
        if let Some(servers) = params.get("mcpServers") {
            self.mcp_server = servers[0].clone();
            let commands = COMMANDS.map(|name| json!({ "name": name, "description": "" }));
            self.send_update(json!({ "sessionUpdate": "available_commands_update", "availableCommands": commands }));
        }
        Ok(json!({
            "sessionId": self.session.id,
            "modes": { "currentModeId": self.session.mode, "availableModes": MODES.map(|id| json!({ "id": id, "name": id })) },
            "configOptions": [{
                "id": "model", "name": "Model", "category": "model", "type": "select", "currentValue": self.session.model,
                "options": MODELS.map(|name| json!({ "value": name, "name": name })),
            }],
        }))
    }

    fn send_response(&mut self, id: Value, result: Result<Value, (i32, &str)>) {
        self.session.send_frame(match result {
            Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
            Err((code, message)) => {
                json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
            }
        });
    }

    fn send_update(&mut self, update: Value) {
        let params = json!({ "sessionId": self.session.id, "update": update });
        self.session.send_frame(json!({ "jsonrpc": "2.0", "method": "session/update", "params": params }));
    }

    fn send_request(&mut self, method: &str, mut params: Value) -> TurnResult<Value> {
        self.request_count += 1;
        params["sessionId"] = self.session.id.clone().into();
        self.session
            .send_frame(json!({ "jsonrpc": "2.0", "id": self.request_count, "method": method, "params": params }));
        self.wait_for_response()
    }
}

impl Protocol for Acp {
    fn get_session(&mut self) -> &mut Session {
        &mut self.session
    }

    fn handle_frame(&mut self, mut frame: Value) -> Incoming {
        match frame["method"].as_str() {
            None if frame["id"] == self.request_count => return Incoming::Response(frame["result"].take()),
            Some("session/cancel") => return Incoming::Cancel,
            Some("session/prompt") => {
                self.prompt_id = frame["id"].clone();
                let (text, images) = frame["params"]["prompt"].as_array().unwrap().split_first().unwrap();
                return Incoming::Prompt(get_text(&text["text"]), format!("images={}", images.len()));
            }
            Some(method) if !frame["id"].is_null() => {
                let result = self.answer_request(method, &frame["params"]);
                self.send_response(frame["id"].clone(), result);
            }
            _ => {}
        }
        Incoming::Handled
    }

    fn send_text(&mut self, text: &str) {
        self.send_update(
            json!({ "sessionUpdate": "agent_message_chunk", "content": { "type": "text", "text": text } }),
        );
    }

    fn start_tool(&mut self, name: &str, input: &Value) {
        self.call_count += 1;
        let kind = match name {
            "Bash" => "execute",
            "Read" => "read",
            "ExitPlanMode" => "switch_mode",
            _ => "other",
        };
        let locations = Vec::from_iter(input.get("file_path").map(|path| json!({ "path": path })));
        self.send_update(json!({
            "sessionUpdate": "tool_call", "toolCallId": self.call_count.to_string(), "name": name, "kind": kind,
            "title": input["command"].as_str().unwrap_or(name), "status": "in_progress", "rawInput": input, "locations": locations,
        }));
    }

    fn finish_tool(&mut self, is_error: bool) {
        let status = if is_error { "failed" } else { "completed" };
        self.send_update(
            json!({ "sessionUpdate": "tool_call_update", "toolCallId": self.call_count.to_string(), "status": status }),
        );
    }

    /// Like Codex, it sends only the call's ID. Like Gemini CLI, it lists the permanent option first.
    fn request_approval(&mut self, _: &str, _: &Value) -> TurnResult<Decision> {
        let kinds = ["allow_always", "allow_once", "reject_once"];
        let options = kinds.map(|kind| json!({ "optionId": format!("option-{kind}"), "name": kind, "kind": kind }));
        let params = json!({ "toolCall": { "toolCallId": self.call_count.to_string() }, "options": options });
        match self.send_request("session/request_permission", params)?["outcome"]["optionId"].as_str() {
            Some("option-allow_once") => Ok(Ok(())),
            Some("option-reject_once") => Ok(Err("rejected".into())),
            Some(option) => Err(TurnError::Failed(format!("the host selected {option}"))),
            None => Err(TurnError::Cancelled),
        }
    }

    fn ask_question(&mut self) -> TurnResult<Option<String>> {
        let schema = json!({ "type": "object", "properties": { "color": { "type": "string", "title": QUESTION, "enum": OPTIONS } } });
        let response = self.send_request(
            "elicitation/create",
            json!({ "mode": "form", "message": QUESTION, "requestedSchema": schema }),
        )?;
        Ok(response["content"]["color"].as_str().map(String::from))
    }

    fn send_mcp_request(&mut self, request: Value) -> TurnResult<Value> {
        let list_items = |key: &str| self.mcp_server[key].as_array().unwrap().iter();
        let mut command = Command::new(get_text(&self.mcp_server["command"]));
        command.args(list_items("args").map(get_text));
        command.envs(list_items("env").map(|variable| (get_text(&variable["name"]), get_text(&variable["value"]))));
        let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(server.stdin.as_ref().unwrap(), "{request}").unwrap();
        let response = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        server.wait().unwrap();
        Ok(response.parse().unwrap())
    }

    fn end_turn(&mut self, result: TurnResult<String>) {
        self.send_update(json!({ "sessionUpdate": "usage_update", "used": 1200, "size": 200_000 }));
        let result = match &result {
            Ok(_) => Ok(json!({ "stopReason": "end_turn" })),
            Err(TurnError::Cancelled) => Ok(json!({ "stopReason": "cancelled" })),
            Err(TurnError::Failed(error)) => Err((-32603, &**error)),
        };
        self.send_response(self.prompt_id.clone(), result);
    }

    fn send_unprompted_text(&mut self, text: &str) {
        text.split_inclusive(' ').for_each(|word| self.send_text(word));
    }
}
