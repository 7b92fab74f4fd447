//! Claude Code, through its stream-json protocol. The Agent SDK's types specify the frames.

mod connection;
mod frames;
mod requests;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use serde_json::{Value, json};
use sluice_types::escape::escape_mentions;
use uuid::Uuid;

use crate::agent::interface::{
    Agent, AgentSession, ResumeError, SessionOptions, SessionReporter, Setting, SettingState,
};
use crate::agent::launch::{AgentProcess, AgentProgram};
use crate::agent::prompt::{Prompt, build_instructions};
use connection::Connection;

const PROTOCOL_FLAGS: &str = "-p --input-format stream-json --output-format stream-json --verbose \
                              --include-partial-messages --permission-prompt-tool stdio --strict-mcp-config";
const MODES: [&str; 5] = ["default", "acceptEdits", "plan", "auto", "dontAsk"];
/// The first version that supports `client_composed`.
const VERBATIM_PROMPT_VERSION: [u32; 3] = [2, 1, 248];

pub struct ClaudeAgent(pub AgentProgram);

#[async_trait]
impl Agent for ClaudeAgent {
    fn get_name(&self) -> &str {
        &self.0.name
    }

    async fn start_session(&self, options: SessionOptions, reporter: SessionReporter) -> Result<Box<dyn AgentSession>> {
        let session_id = options.session_id.clone().unwrap_or_else(|| Uuid::new_v4().to_string());
        let session_flag = if options.session_id.is_some() { "--resume" } else { "--session-id" };
        let mut command = self.0.build_command(&options.project_directory);
        // Without the flag, the settings or a resumed session would select the mode.
        command.args(PROTOCOL_FLAGS.split(' ')).args(["--permission-mode", MODES[0], session_flag, &session_id]);
        let mut initialize = json!({ "subtype": "initialize" });
        if let Some(channel) = &options.channel {
            initialize["appendSystemPrompt"] = build_instructions(&channel.server).into();
            initialize["sdkMcpServers"] = json!([channel.server.name]);
        }
        let (connection, outgoing) = Connection::new(options, reporter.clone());
        let process = self.0.spawn(command, reporter.clone(), |stdin, stdout| {
            frames::serve_connection(connection.clone(), outgoing, stdin, stdout)
        })?;
        let response = match connection.send_control_request(initialize).await {
            Some(response) => response?,
            None => {
                let startup_failure = connection.startup_failure.lock().take();
                let Some(failure) = startup_failure else { return Err(self.0.explain_early_exit(process).await) };
                let message = frames::format_error(&failure);
                ensure!(failure["startup_failure_reason"] != "resume_target_not_found", ResumeError(message));
                bail!("{} failed to start: {message}", self.0.name);
            }
        };
        let account = &response["account"];
        let has_no_credential =
            account["tokenSource"] == "none" && account["apiKeySource"].as_str().is_none_or(|it| it == "none");
        let is_logged_out = account["apiProvider"] == "firstParty" && has_no_credential;
        ensure!(!is_logged_out, "{} is not logged in. {}", self.0.name, self.0.login_advice);

        let list_field = |list: &str, field: &str| -> Vec<String> {
            response[list]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|item| Some(item[field].as_str()?.into()))
                .collect()
        };
        reporter.info.send_modify(|info| {
            info.session_id = Some(session_id);
            info.model.values = list_field("models", "value");
            info.mode = SettingState { current: Some(MODES[0].into()), values: MODES.map(String::from).into() };
            info.commands = Some(list_field("commands", "name"));
        });
        let version = response["claude_code_version"].as_str().unwrap_or_default().split('.');
        let has_verbatim_prompts = version.map_while(|part| part.parse::<u32>().ok()).ge(VERBATIM_PROMPT_VERSION);
        Ok(Box::new(ClaudeSession { connection, process, has_verbatim_prompts }))
    }

    fn format_resume_command(&self, session_id: &str) -> Option<String> {
        self.0.format_resume_command(session_id)
    }
}

struct ClaudeSession {
    connection: Arc<Connection>,
    process: AgentProcess,
    has_verbatim_prompts: bool,
}

#[async_trait]
impl AgentSession for ClaudeSession {
    fn send_prompt(&mut self, prompt: Prompt) {
        let source = self.connection.options.channel.as_ref().map_or("", |channel| &channel.server.name);
        let text = prompt.render_text(source, None);
        let escaped = escape_mentions(&text);
        // `client_composed` prevents `@PATH` expansion, but also drops the reminders that start a turn.
        let is_verbatim = self.has_verbatim_prompts && escaped != text;
        let mut content: Vec<Value> = (prompt.get_images().iter())
            .map(|image| json!({ "type": "base64", "media_type": image.media_type, "data": image.base64_data }))
            .map(|source| json!({ "type": "image", "source": source }))
            .collect();
        content.push(json!({ "type": "text", "text": if is_verbatim { &*text } else { &*escaped } }));
        let uuid = Uuid::new_v4().to_string();
        let mut frame = json!({ "type": "user", "uuid": uuid, "message": { "role": "user", "content": content } });
        if is_verbatim {
            frame["client_composed"] = true.into();
        }
        *self.connection.prompt_uuid.lock() = Some(uuid);
        self.connection.send_frame(&frame);
    }

    fn cancel_turn(&mut self) {
        drop(self.connection.send_control_request(json!({ "subtype": "interrupt" })));
    }

    async fn apply_setting(&self, setting: Setting, value: &str) -> Result<()> {
        let request = match setting {
            Setting::Model => json!({ "subtype": "set_model", "model": value }),
            Setting::Mode => json!({ "subtype": "set_permission_mode", "mode": value }),
        };
        let Some(response) = self.connection.send_control_request(request).await else { bail!("the agent exited") };
        response?;
        self.connection.reporter.info.send_modify(|info| info.get_setting_mut(setting).current = Some(value.into()));
        Ok(())
    }

    async fn refresh_context_usage(&self) {
        let request = json!({ "subtype": "get_context_usage", "detail": "summary" });
        if let Some(Ok(usage)) = self.connection.send_control_request(request).await {
            let context_usage = usage["totalTokens"].as_u64().zip(usage["maxTokens"].as_u64());
            self.connection.reporter.info.send_modify(|info| info.context_usage = context_usage);
        }
    }

    async fn close(self: Box<Self>) {
        let _ = self.process.close().await;
    }
}
