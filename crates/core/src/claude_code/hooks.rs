//! The input of Claude Code's hooks, and the `<channel>` tags in a prompt.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluice_types::extension::TurnEvent;
use sluice_types::summary::summarize_tool_call;
use sluice_types::text::sanitize_line;

/// The arguments in a plugin's `hooks.json`. Claude Code passes each as a string, which is empty if not applicable.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct HookInput {
    pub hook_event_name: String,
    session_id: String,
    /// The ID of the running turn.
    pub prompt_id: String,
    pub prompt: String,
    agent_id: String,
    pub tool_name: String,
    tool_use_id: String,
    /// A field of the tool's input, like `file_path`.
    description: String,
    file_path: String,
    /// Passed only for a question or a plan, by a second `PreToolUse` hook.
    pub tool_input: String,
    background_tasks: String,
    error: String,
    /// Passed only for `StopFailure`, where it is the error that the terminal shows.
    last_assistant_message: String,
}

impl HookInput {
    /// A subagent may outlive its turn, so its hooks do not identify the running turn.
    pub fn is_from_main_agent(&self) -> bool {
        self.agent_id.is_empty()
    }

    /// Returns the main agent's session ID, which `/clear` changes, if this hook passes it.
    pub fn get_session_id(&self) -> Option<&str> {
        Some(&*self.session_id).filter(|id| !id.is_empty() && self.is_from_main_agent())
    }

    pub fn has_background_tasks(&self) -> bool {
        !matches!(&*self.background_tasks, "" | "[]")
    }

    /// Returns the step of a `PreToolUse` hook. A subagent's call, and the `reply` of `channel_name`, are not steps.
    pub fn to_tool_event(&self, channel_name: &str, project_directory: &Path) -> Option<TurnEvent> {
        let is_reply = self.tool_name.ends_with(&format!("_{channel_name}__reply"));
        (self.is_from_main_agent() && self.tool_input.is_empty() && !is_reply).then(|| TurnEvent::ToolStarted {
            call_id: self.tool_use_id.clone(),
            tool_name: self.tool_name.clone(),
            summary: summarize_tool_call(
                &self.tool_name,
                &self.description,
                self.file_path.as_ref(),
                project_directory,
            ),
        })
    }

    /// Describes the error of a `StopFailure` hook.
    pub fn format_failure(&self) -> String {
        let cause = if self.error == "rate_limit" { "a usage or rate limit" } else { "an API error" };
        let (code, details) = (sanitize_line(&self.error, 40), sanitize_line(&self.last_assistant_message, 500));
        format!("The turn ended unfinished, on {cause} ({code}).\n{details}").trim_end().into()
    }
}

/// The decision on a tool call.
pub enum HookDecision {
    /// Holds the tool's updated input.
    Allow(Map<String, Value>),
    Deny(String),
    Stop(String),
}

impl HookDecision {
    pub fn into_output(self) -> Value {
        let (decision, key, value) = match &self {
            Self::Allow(input) => ("allow", "updatedInput", json!(input)),
            // Ending the turn does not by itself prevent the call.
            Self::Deny(reason) | Self::Stop(reason) => ("deny", "permissionDecisionReason", json!(reason)),
        };
        let mut output = json!({ "hookSpecificOutput": { "hookEventName": "PreToolUse", "permissionDecision": decision, key: value } });
        if let Self::Stop(reason) = self {
            (output["continue"], output["stopReason"]) = (false.into(), reason.into());
        }
        output
    }
}

/// A `<channel>` element, from its first attribute on.
#[derive(Clone, Copy)]
pub struct ChannelTag<'a>(&'a str);

/// Returns the tags at the start of `prompt`. A tag that follows other text was typed in the terminal.
pub fn parse_channel_tags(prompt: &str) -> impl Iterator<Item = ChannelTag<'_>> {
    prompt.split("</channel>").map_while(|element| element.trim_start().strip_prefix("<channel ")).map(ChannelTag)
}

impl<'a> ChannelTag<'a> {
    pub fn is_from_channel(self, channel_name: &str) -> bool {
        // The source of a plugin's server is `plugin:PLUGIN:SERVER`.
        self.get_attribute("source").and_then(|source| source.rsplit(':').next()) == Some(channel_name)
    }

    /// The value is not unescaped.
    pub fn get_attribute(self, name: &str) -> Option<&'a str> {
        let mut input = self.0;
        loop {
            let (key, suffix) = input.trim_start().split_once("=\"").filter(|(key, _)| !key.contains('>'))?;
            let value;
            (value, input) = suffix.split_once('"')?;
            if key == name {
                return Some(value);
            }
        }
    }
}
