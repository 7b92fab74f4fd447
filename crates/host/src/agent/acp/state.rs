//! Translates an ACP agent's session updates into agent events, and collects its answer.

use std::collections::HashMap;
use std::mem;
use std::path::Path;
use std::time::Duration;

use agent_client_protocol::v1::schema::{
    ContentBlock, SessionConfigId, SessionConfigKind, SessionConfigOption, SessionConfigOptionCategory,
    SessionConfigSelectOptions, SessionModeState, SessionUpdate, ToolCall, ToolCallStatus, ToolCallUpdate, ToolKind,
};
use parking_lot::Mutex;
use sluice_types::extension::TurnEvent;
use sluice_types::summary::summarize_tool_call;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::agent::interface::{AgentEvent, SessionOptions, SessionReporter, Setting, SettingState};
use crate::limits::MAX_ANSWER_BYTES;

/// ACP marks the end of neither unprompted text nor replayed history, so a pause of this length does.
const QUIET_PERIOD: Duration = Duration::from_millis(500);

pub struct SessionState {
    pub options: SessionOptions,
    pub reporter: SessionReporter,
    pub turn: Mutex<TurnState>,
    config_ids: Mutex<Vec<(Setting, SessionConfigId)>>,
    text_received: Notify,
}

#[derive(Default)]
pub struct TurnState {
    pub phase: Phase,
    /// The agent's last message.
    pub text: String,
    pub is_cancelled: bool,
    /// The denials whose reasons the agent has not received.
    pub denials: Vec<String>,
    /// Whether a tool call followed `text`, so that more text starts a new message.
    is_text_complete: bool,
    /// The unfinished calls, each with whether its start was reported.
    tool_calls: HashMap<String, (ToolCall, bool)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    /// No prompt has been sent, so any text is history that the agent replays.
    #[default]
    Opening,
    Prompted,
    Idle,
}

impl SessionState {
    pub fn new(options: SessionOptions, reporter: SessionReporter) -> Self {
        Self { options, reporter, turn: Mutex::default(), config_ids: Mutex::default(), text_received: Notify::new() }
    }

    /// Enters `phase`, and returns the previous state. Codex lets a command outlive its turn, so those are kept.
    pub fn reset_turn(&self, phase: Phase) -> TurnState {
        let mut turn = self.turn.lock();
        let mut tool_calls = mem::take(&mut turn.tool_calls);
        tool_calls.retain(|_, (call, _)| turn.phase != Phase::Opening && is_running_command(call));
        self.reporter.info.send_modify(|info| info.has_background_tasks = !tool_calls.is_empty());
        mem::replace(&mut *turn, TurnState { phase, tool_calls, ..TurnState::default() })
    }

    pub fn handle_update(&self, update: SessionUpdate) {
        let info = &self.reporter.info;
        match update {
            SessionUpdate::AgentMessageChunk(chunk) => {
                if let ContentBlock::Text(content) = chunk.content {
                    self.append_text(content.text);
                }
            }
            SessionUpdate::ToolCall(call) => drop(self.update_tool_call(call.into(), false)),
            SessionUpdate::ToolCallUpdate(update) => drop(self.update_tool_call(update, false)),
            SessionUpdate::AvailableCommandsUpdate(update) => {
                self.add_commands(update.available_commands.into_iter().map(|command| command.name).collect());
            }
            SessionUpdate::CurrentModeUpdate(update) => {
                info.send_modify(|info| info.mode.current = Some(update.current_mode_id.to_string()));
            }
            SessionUpdate::ConfigOptionUpdate(update) => self.set_config_options(update.config_options),
            SessionUpdate::UsageUpdate(usage) => {
                info.send_modify(|info| info.context_usage = Some((usage.used, usage.size)))
            }
            // Any other update, such as a thought, still shows that the agent is not hung.
            _ => info.send_modify(|_| {}),
        }
    }

    fn append_text(&self, text: String) {
        let mut turn = self.turn.lock();
        if turn.phase == Phase::Opening {
            return self.reporter.info.send_modify(|_| {});
        }
        if turn.phase == Phase::Prompted && !text.trim().is_empty() && mem::take(&mut turn.is_text_complete) {
            turn.text.clear();
        }
        if turn.text.len() <= MAX_ANSWER_BYTES {
            turn.text.push_str(&text);
        }
        match turn.phase {
            Phase::Idle => self.text_received.notify_one(),
            _ => self.reporter.send_turn_event(TurnEvent::TextDelta { text }),
        }
    }

    /// Merges `update` with the earlier updates of its call, and returns the result.
    pub fn update_tool_call(&self, update: ToolCallUpdate, is_awaiting_approval: bool) -> ToolCall {
        let (call_id, mut turn) = (update.tool_call_id.to_string(), self.turn.lock());
        let earlier = turn.tool_calls.remove(&call_id);
        // An update that follows the end of a call has no title, and must not start another step.
        let is_late_update = earlier.is_none() && update.fields.title.is_none() && !is_awaiting_approval;
        turn.is_text_complete |= earlier.is_none() && !is_late_update;
        let (mut call, mut is_reported) =
            earlier.unwrap_or_else(|| (ToolCall::new(update.tool_call_id, ""), is_late_update));
        call.update(update.fields);
        let (tool_name, summary) = (get_tool_name(&call), self.summarize_call(&call));
        // The input of a pending call may still be incomplete.
        let has_started = is_awaiting_approval || summary.is_some() || call.status != ToolCallStatus::Pending;
        if has_started && !mem::replace(&mut is_reported, true) {
            self.reporter.send_turn_event(TurnEvent::ToolStarted { call_id: call_id.clone(), tool_name, summary });
        }
        if matches!(call.status, ToolCallStatus::Completed | ToolCallStatus::Failed) {
            let is_error = call.status == ToolCallStatus::Failed;
            self.reporter.send_turn_event(TurnEvent::ToolFinished { call_id, is_error });
        } else {
            turn.tool_calls.insert(call_id, (call.clone(), is_reported));
        }
        let has_command =
            turn.phase != Phase::Opening && turn.tool_calls.values().any(|(it, _)| is_running_command(it));
        self.reporter.info.send_modify(|info| info.has_background_tasks = has_command);
        call
    }

    /// The title is not used, because it is often the command line.
    fn summarize_call(&self, call: &ToolCall) -> Option<String> {
        let input = call.raw_input.as_ref().filter(|_| call.kind == ToolKind::Execute);
        let description = input.and_then(|input| input["description"].as_str()).unwrap_or_default();
        let path =
            call.locations.first().filter(|_| call.kind != ToolKind::Execute).map_or(Path::new(""), |it| &it.path);
        summarize_tool_call("", description, path, &self.options.project_directory)
    }

    pub fn add_commands(&self, names: Vec<String>) {
        self.reporter.info.send_modify(|info| {
            let commands = info.commands.get_or_insert_default();
            commands.extend(names);
            commands.sort();
            commands.dedup();
        });
    }

    pub fn set_modes(&self, modes: SessionModeState) {
        let values = modes.available_modes.iter().map(|mode| mode.id.to_string()).collect();
        let state = SettingState { current: Some(modes.current_mode_id.to_string()), values };
        self.reporter.info.send_modify(|info| info.mode = state);
    }

    pub fn set_config_options(&self, options: Vec<SessionConfigOption>) {
        let mut config_ids = Vec::new();
        for option in options {
            let (setting, select) = match (option.category, option.kind) {
                (Some(SessionConfigOptionCategory::Model), SessionConfigKind::Select(it)) => (Setting::Model, it),
                (Some(SessionConfigOptionCategory::Mode), SessionConfigKind::Select(it)) => (Setting::Mode, it),
                _ => continue,
            };
            if config_ids.iter().any(|(earlier, _)| *earlier == setting) {
                continue;
            }
            let choices = match select.options {
                SessionConfigSelectOptions::Ungrouped(choices) => choices,
                SessionConfigSelectOptions::Grouped(groups) => groups.into_iter().flat_map(|it| it.options).collect(),
                _ => Vec::new(),
            };
            let values = choices.iter().map(|choice| choice.value.to_string()).collect();
            let state = SettingState { current: Some(select.current_value.to_string()), values };
            self.reporter.info.send_modify(|info| *info.get_setting_mut(setting) = state);
            config_ids.push((setting, option.id));
        }
        *self.config_ids.lock() = config_ids;
    }

    pub fn get_config_id(&self, setting: Setting) -> Option<SessionConfigId> {
        self.config_ids.lock().iter().find(|(it, _)| *it == setting).map(|(_, id)| id.clone())
    }

    /// Gemini CLI keeps replaying history after its response to `session/load`.
    pub async fn wait_for_replay(&self) {
        let mut updates = self.reporter.info.subscribe();
        while timeout(QUIET_PERIOD, updates.changed()).await.is_ok() {}
    }

    /// Reports the text that the agent sends between turns. Never returns.
    pub async fn report_unprompted_text(&self) {
        loop {
            self.text_received.notified().await;
            while timeout(QUIET_PERIOD, self.text_received.notified()).await.is_ok() {}
            let mut turn = self.turn.lock();
            if turn.phase == Phase::Idle {
                self.reporter.send_event(AgentEvent::Message(mem::take(&mut turn.text)));
            }
        }
    }
}

fn is_running_command(call: &ToolCall) -> bool {
    call.kind == ToolKind::Execute && call.status == ToolCallStatus::InProgress
}

/// Returns the name that Claude Code has for this kind of tool, so that prompts look the same for every agent.
pub fn get_tool_name(call: &ToolCall) -> String {
    let name = match call.kind {
        ToolKind::Read => "Read",
        ToolKind::Edit => "Edit",
        ToolKind::Delete => "Delete",
        ToolKind::Move => "Move",
        ToolKind::Search => "Search",
        ToolKind::Execute => "Bash",
        ToolKind::Fetch => "Fetch",
        _ => call.name.as_deref().unwrap_or("Tool"),
    };
    name.into()
}
