//! The scripted agent's side of Claude Code's stream-json protocol.

use serde_json::{Value, json};

use super::script::{Decision, Incoming, OPTIONS, Protocol, QUESTION, TurnError, TurnResult};
use super::session::{COMMANDS, MODELS, Session, get_home_path, get_text};

pub struct Claude {
    session: Session,
    mcp_server: Value,
    call_count: u32,
    /// The ID of the control request that has no response yet.
    pending_request: Option<String>,
}

impl Claude {
    /// Like Claude Code, it exits if it must resume an unknown session or create a known one.
    pub fn new(mut session: Session, arguments: &str) -> Self {
        let get_value = |flag: &str| arguments.split(' ').skip_while(|word| *word != flag).nth(1).map(String::from);
        assert_eq!(get_value("--permission-prompt-tool").as_deref(), Some("stdio"));
        session.id = get_value("--resume").or(get_value("--session-id")).unwrap();
        session.mode = get_value("--permission-mode").unwrap_or(session.mode);
        if get_value("--resume").is_some() != session.read_history().is_some() {
            let (reason, errors) = ("resume_target_not_found", ["No conversation found"]);
            session.send_frame(
                json!({ "type": "result", "is_error": true, "errors": errors, "startup_failure_reason": reason }),
            );
            std::process::exit(1);
        }
        Self { session, mcp_server: Value::Null, call_count: 0, pending_request: None }
    }

    fn answer_control_request(&mut self, request: &Value) -> Value {
        match request["subtype"].as_str().unwrap() {
            "initialize" => {
                self.session.system_prompt = get_text(&request["appendSystemPrompt"]);
                self.mcp_server = request["sdkMcpServers"][0].clone();
                let token_source = if get_home_path("logged-out").exists() { "none" } else { "claude.ai" };
                return json!({
                    "commands": COMMANDS.map(|name| json!({ "name": name })),
                    "models": MODELS.map(|name| json!({ "value": name })),
                    "account": { "apiProvider": "firstParty", "tokenSource": token_source },
                    "claude_code_version": "2.1.361",
                });
            }
            "get_context_usage" => return json!({ "totalTokens": 1200, "maxTokens": 200_000 }),
            "set_model" => self.session.model = get_text(&request["model"]),
            "set_permission_mode" => self.session.mode = get_text(&request["mode"]),
            subtype => assert_eq!(subtype, "interrupt"),
        }
        json!({})
    }

    fn send_control_request(&mut self, request: Value) -> TurnResult<Value> {
        let id = fastrand::u64(..).to_string();
        self.session.send_frame(json!({ "type": "control_request", "request_id": id, "request": request }));
        self.pending_request = Some(id);
        let response = self.wait_for_response();
        if let Some(id) = self.pending_request.take() {
            self.session.send_frame(json!({ "type": "control_cancel_request", "request_id": id }));
        }
        response
    }

    fn send_block(&mut self, role: &str, block: Value) {
        self.session.send_frame(
            json!({ "type": role, "message": { "role": role, "content": [block] }, "parent_tool_use_id": null }),
        );
    }
}

impl Protocol for Claude {
    fn get_session(&mut self) -> &mut Session {
        &mut self.session
    }

    fn handle_frame(&mut self, mut frame: Value) -> Incoming {
        match frame["type"].as_str().unwrap() {
            "user" => {
                let Session { id, model, mode, .. } = &self.session;
                let init = json!({ "type": "system", "subtype": "init", "session_id": id, "model": model, "permissionMode": mode });
                self.session.send_frame(init);
                let (text, images) = frame["message"]["content"].as_array().unwrap().split_last().unwrap();
                let details = format!("images={} verbatim={}", images.len(), frame["client_composed"] == true);
                Incoming::Prompt(get_text(&text["text"]), details)
            }
            "control_request" => {
                let response = self.answer_control_request(&frame["request"]);
                let response = json!({ "subtype": "success", "request_id": frame["request_id"], "response": response });
                self.session.send_frame(json!({ "type": "control_response", "response": response }));
                if frame["request"]["subtype"] == "interrupt" { Incoming::Cancel } else { Incoming::Handled }
            }
            _ => match self.pending_request.take_if(|id| frame["response"]["request_id"] == **id) {
                Some(_) => Incoming::Response(frame["response"]["response"].take()),
                None => Incoming::Handled,
            },
        }
    }

    fn send_text(&mut self, text: &str) {
        let event = json!({ "type": "content_block_delta", "delta": { "type": "text_delta", "text": text } });
        self.session.send_frame(json!({ "type": "stream_event", "event": event, "parent_tool_use_id": null }));
    }

    fn start_tool(&mut self, name: &str, input: &Value) {
        self.call_count += 1;
        self.send_block(
            "assistant",
            json!({ "type": "tool_use", "id": self.call_count.to_string(), "name": name, "input": input }),
        );
    }

    fn finish_tool(&mut self, is_error: bool) {
        self.send_block(
            "user",
            json!({ "type": "tool_result", "tool_use_id": self.call_count.to_string(), "is_error": is_error }),
        );
    }

    fn request_approval(&mut self, name: &str, input: &Value) -> TurnResult<Decision> {
        let mut request = json!({ "subtype": "can_use_tool", "tool_name": name, "input": input, "description": input["description"] });
        if let Some(program) = input["command"].as_str().and_then(|command| command.split(' ').next()) {
            let rules = json!([{ "toolName": name, "ruleContent": format!("{program}:*") }]);
            request["permission_suggestions"] = json!([{ "type": "addRules", "behavior": "allow", "rules": rules }]);
        }
        let response = self.send_control_request(request)?;
        assert!(response["updatedPermissions"].is_null(), "the host must not change the agent's permissions");
        let is_allowed = response["behavior"] == "allow" && response["updatedInput"] == *input;
        Ok(if is_allowed { Ok(()) } else { Err(get_text(&response["message"])) })
    }

    fn ask_question(&mut self) -> TurnResult<Option<String>> {
        let options = OPTIONS.map(|label| json!({ "label": label, "description": "" }));
        let input = json!({ "questions": [{ "question": QUESTION, "options": options, "multiSelect": false }] });
        let response = self.send_control_request(
            json!({ "subtype": "can_use_tool", "tool_name": "AskUserQuestion", "input": input }),
        )?;
        Ok(response["updatedInput"]["answers"][QUESTION].as_str().map(String::from))
    }

    fn send_mcp_request(&mut self, request: Value) -> TurnResult<Value> {
        let request = json!({ "subtype": "mcp_message", "server_name": self.mcp_server, "message": request });
        Ok(self.send_control_request(request)?["mcp_response"].take())
    }

    fn end_turn(&mut self, result: TurnResult<String>) {
        let (subtype, terminal_reason, text) = match result {
            Ok(text) => ("success", "completed", Some(text)),
            Err(TurnError::Failed(error)) => ("success", "api_error", Some(error)),
            Err(TurnError::Cancelled) => ("error_during_execution", "aborted_tools", None),
        };
        let is_error = terminal_reason != "completed";
        self.session.send_frame(
            json!({ "type": "result", "subtype": subtype, "is_error": is_error, "terminal_reason": terminal_reason, "result": text }),
        );
    }

    fn send_unprompted_text(&mut self, text: &str) {
        self.send_text(text);
        let origin = json!({ "kind": "task-notification" });
        self.session.send_frame(
            json!({ "type": "result", "subtype": "success", "is_error": false, "result": text, "origin": origin }),
        );
    }
}
