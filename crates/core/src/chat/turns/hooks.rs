//! Handles Claude Code's hooks, which let a chat follow a turn, answer its questions and stop it.
//!
//! A hook blocks its session, so only a question waits. All other work runs in the background.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluice_types::escape::escape_channel_tags;
use sluice_types::extension::Question;
use tokio::time::Instant;

use crate::chat::model::address::ChatAddress;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::prompts::request::{PromptSender, QuestionRequest};
use crate::chat::turns::host::format_plan_rejection;
use crate::chat::turns::progress::state::PromptKind;
use crate::chat::turns::tracker::{TurnEnd, TurnTracker};
use crate::chat::turns::trigger::TurnTrigger;
use crate::claude_code::hooks::{HookDecision, HookInput};
use crate::model::process::Role;
use crate::model::time::format_duration;
use crate::model::tool::ToolCall;

/// Claude Code cancels a hook after ten minutes.
pub const MAX_ANSWER_TIMEOUT: Duration = Duration::from_secs(590);

pub struct HookHandler {
    pub tracker: Arc<TurnTracker>,
    pub prompts: Arc<PromptSender>,
    pub sender: Arc<MessageSender>,
    pub platform_title: &'static str,
    pub channel_name: String,
    pub project_directory: PathBuf,
    pub role: Role,
    pub answer_timeout: Duration,
}

impl HookHandler {
    /// Returns the hook's output. An empty output has no effect.
    pub async fn handle_hook(&self, call: ToolCall) -> Result<String> {
        // A host with the extension runs no hooks, and forwards its agent's calls without the model's marker.
        let is_from_hook = call.is_from_hook() && !self.prompts.host.supports_extension();
        ensure!(is_from_hook, "this tool is for Claude Code's hooks, not for the model");
        if self.role != Role::Session {
            return Ok(String::new());
        }
        let hook: HookInput = call.parse_arguments()?;
        let is_main_agent = hook.is_from_main_agent();
        if let Some(session_id) = hook.get_session_id() {
            self.tracker.set_agent_session(session_id);
        }
        if is_main_agent && hook.hook_event_name != "UserPromptSubmit" {
            self.tracker.enter_turn(&hook.prompt_id);
        }
        let has_background_tasks = hook.has_background_tasks();
        let mut output = None;
        match &*hook.hook_event_name {
            "UserPromptSubmit" => {
                self.tracker.submit_prompt(&hook.prompt_id, TurnTrigger::parse(&hook.prompt, &self.channel_name));
            }
            "PreToolUse" => output = self.handle_pre_tool_use(&hook).await.map(HookDecision::into_output),
            _ if !is_main_agent => {}
            "PostToolBatch" => self.tracker.finish_tool_batch(),
            "Stop" => {
                output = self.take_reply_reminder();
                if output.is_none() {
                    self.tracker.end_turn(TurnEnd::Completed, has_background_tasks);
                }
            }
            "StopFailure" => self.tracker.end_turn(TurnEnd::Failed(hook.format_failure()), has_background_tasks),
            "Interrupt" => self.tracker.end_turn(TurnEnd::Interrupted, has_background_tasks),
            _ => {}
        }
        Ok(output.map(|output| output.to_string()).unwrap_or_default())
    }

    async fn handle_pre_tool_use(&self, hook: &HookInput) -> Option<HookDecision> {
        tokio::select! {
            biased;
            () = self.tracker.wait_for_stop_request() => {}
            decision = async {
                if let Some(event) = hook.to_tool_event(&self.channel_name, &self.project_directory) {
                    self.tracker.report_event(event);
                }
                self.ask_in_chat(hook).await
            } => return decision,
        }
        if hook.is_from_main_agent() {
            self.tracker.confirm_stop(&hook.tool_name);
        }
        Some(HookDecision::Stop(format!("The user stopped this turn from {}.", self.platform_title)))
    }

    /// Forwards a question or a plan to the turn's chat. `None` leaves the decision to the terminal.
    async fn ask_in_chat(&self, hook: &HookInput) -> Option<HookDecision> {
        let address = self.tracker.get_origin_chat().filter(|_| !hook.tool_input.is_empty())?;
        let deadline = Instant::now() + self.answer_timeout;
        let (subject, result) = match &*hook.tool_name {
            "AskUserQuestion" => ("question", self.forward_questions(&address, &hook.tool_input, deadline).await),
            "ExitPlanMode" => ("plan", self.forward_plan(&address, &hook.tool_input, deadline).await),
            _ => return None,
        };
        let reason = match result {
            Ok(Some(decision)) => return Some(decision),
            Ok(None) => format!("no answer came within {}", format_duration(self.answer_timeout)),
            Err(error) => format!("it could not be shown here ({error:#})"),
        };
        self.sender
            .send_session_notice([address], &format!("The session's {subject} now waits in the terminal: {reason}."));
        None
    }

    async fn forward_questions(
        &self,
        address: &ChatAddress,
        tool_input: &str,
        deadline: Instant,
    ) -> Result<Option<HookDecision>> {
        let mut input = parse_tool_input(tool_input)?;
        let _pending = self.tracker.show_pending_prompt(PromptKind::Question);
        let requests = Vec::<QuestionRequest>::deserialize(input.get("questions").unwrap_or_default())
            .context("invalid tool input")?;
        let questions: Vec<Question> = requests.into_iter().map(Into::into).collect();
        let Some(answers) = self.prompts.ask_questions(address, &questions, deadline).await? else { return Ok(None) };
        let answers = answers.iter().map(|answer| Value::from(escape_channel_tags(&answer.to_text())));
        input.insert("answers".into(), questions.into_iter().map(|question| question.question).zip(answers).collect());
        Ok(Some(HookDecision::Allow(input)))
    }

    async fn forward_plan(
        &self,
        address: &ChatAddress,
        tool_input: &str,
        deadline: Instant,
    ) -> Result<Option<HookDecision>> {
        let input = parse_tool_input(tool_input)?;
        let plan = input.get("plan").and_then(Value::as_str).unwrap_or_default();
        let _pending = self.tracker.show_pending_prompt(PromptKind::Approval);
        let review = self.prompts.request_plan_review(address, plan, deadline).await?;
        Ok(review.map(|review| format_plan_rejection(review).map_or(HookDecision::Allow(input), HookDecision::Deny)))
    }

    fn take_reply_reminder(&self) -> Option<Value> {
        let chat_ids: Vec<_> = self.tracker.take_reminders().iter().map(|address| format!("\"{address}\"")).collect();
        let reason = format!(
            "Nothing was sent to {}, and the sender can't see this terminal. Send your answer with the `reply` tool, to chat_id {}.",
            self.platform_title,
            chat_ids.join(" and "),
        );
        (!chat_ids.is_empty()).then(|| json!({ "decision": "block", "reason": reason }))
    }
}

fn parse_tool_input(json: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(json).context("invalid tool input")
}
