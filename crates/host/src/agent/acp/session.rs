//! The prompts and settings of an open ACP session.

use std::sync::Arc;

use agent_client_protocol::Agent;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    CancelNotification, ContentBlock, ImageContent, PromptRequest, SessionConfigValueId, SessionId,
    SetSessionConfigOptionRequest, SetSessionModeRequest, StopReason,
};
use anyhow::{Result, anyhow, bail};
use async_trait::async_trait;
use sluice_types::escape::escape_mentions;
use sluice_types::extension::EndReason;

use super::connection::{format_error, is_disconnection};
use super::state::{Phase, SessionState};
use super::tool_bridge::ToolBridge;
use crate::agent::interface::{AgentEvent, AgentSession, Setting};
use crate::agent::launch::AgentProcess;
use crate::agent::prompt::Prompt;

/// Without a limit, an agent that repeats a call which nobody can approve would never end its turn.
const MAX_FOLLOW_UP_PROMPTS: usize = 2;

pub struct AcpSession {
    pub connection: ConnectionTo<Agent>,
    pub state: Arc<SessionState>,
    pub session_id: SessionId,
    /// For the first message, if the agent takes no system prompt.
    pub instructions: Option<String>,
    pub accepts_images: bool,
    pub process: AgentProcess,
    pub _bridge: Option<ToolBridge>,
}

#[async_trait]
impl AgentSession for AcpSession {
    fn send_prompt(&mut self, prompt: Prompt) {
        let source = self.state.options.channel.as_ref().map_or("", |channel| &channel.server.name);
        let instructions = self.instructions.take_if(|_| matches!(prompt, Prompt::Event { .. }));
        // The agent may be Claude Code behind an adapter, which expands `@PATH`.
        let text = escape_mentions(&prompt.render_text(source, instructions.as_deref())).into_owned();
        let images = prompt.get_images().iter().filter(|_| self.accepts_images);
        let images = images.map(|image| ContentBlock::Image(ImageContent::new(&*image.base64_data, image.media_type)));
        let request = PromptRequest::new(self.session_id.clone(), [text.into()].into_iter().chain(images).collect());
        let unreported_text = self.state.reset_turn(Phase::Prompted).text;
        self.state.reporter.send_event(AgentEvent::Message(unreported_text));
        tokio::spawn(run_turn(self.connection.clone(), self.state.clone(), request));
    }

    fn cancel_turn(&mut self) {
        self.state.turn.lock().is_cancelled = true;
        let _ = self.connection.send_notification(CancelNotification::new(self.session_id.clone()));
    }

    async fn apply_setting(&self, setting: Setting, value: &str) -> Result<()> {
        let (session_id, to_error) = (self.session_id.clone(), |error| anyhow!(format_error(&error)));
        match (self.state.get_config_id(setting), setting) {
            (Some(config_id), _) => {
                let value = SessionConfigValueId::from(value.to_owned());
                let request = SetSessionConfigOptionRequest::new(session_id, config_id, value);
                let response = self.connection.send_request(request).block_task().await.map_err(to_error)?;
                self.state.set_config_options(response.config_options);
            }
            (None, Setting::Mode) => {
                let request = SetSessionModeRequest::new(session_id, value.to_owned());
                self.connection.send_request(request).block_task().await.map_err(to_error)?;
                self.state.reporter.info.send_modify(|info| info.mode.current = Some(value.into()));
            }
            (None, Setting::Model) => bail!("the agent offers no choice of model"),
        }
        Ok(())
    }

    async fn close(self: Box<Self>) {
        let _ = self.process.close().await;
    }
}

/// ACP has no field for the reason of a denial, so a further prompt of the same turn carries it.
async fn run_turn(connection: ConnectionTo<Agent>, state: Arc<SessionState>, mut request: PromptRequest) {
    let (session_id, mut follow_ups) = (request.session_id.clone(), 0..MAX_FOLLOW_UP_PROMPTS);
    let mut answer = String::new();
    loop {
        let is_cancelled = state.turn.lock().is_cancelled;
        let result = match is_cancelled {
            true => Ok(StopReason::Cancelled),
            false => connection.send_request(request).block_task().await.map(|response| response.stop_reason),
        };
        let turn = state.reset_turn(Phase::Idle);
        if result.is_ok() || turn.is_cancelled {
            answer = [answer.trim_end(), &turn.text].join("\n\n").trim_matches('\n').into();
        }
        if result.is_ok() && !turn.is_cancelled && !turn.denials.is_empty() && follow_ups.next().is_some() {
            state.reset_turn(Phase::Prompted);
            let text = escape_mentions(&turn.denials.join("\n")).into_owned();
            request = PromptRequest::new(session_id.clone(), vec![text.into()]);
            continue;
        }
        let reason = match result {
            Err(error) if is_disconnection(&error) => return,
            _ if turn.is_cancelled => EndReason::Cancelled,
            Ok(StopReason::Cancelled) => EndReason::Cancelled,
            Ok(StopReason::MaxTokens) => EndReason::Failed("the answer reached the model's token limit".into()),
            Ok(StopReason::MaxTurnRequests) => EndReason::Failed("the turn reached the agent's request limit".into()),
            Ok(StopReason::Refusal) => EndReason::Failed("the model refused to continue".into()),
            Ok(_) => EndReason::Completed,
            // Codex sends the cause as text, which may contain a credential, so it must be part of the error.
            Err(error) => EndReason::Failed(format!("{} {}", format_error(&error), turn.text)),
        };
        return state.reporter.end_turn(reason, answer);
    }
}
