//! Simulates Claude Code's hooks: calls the tools in the plugin's `hooks.json` with the inputs declared there.

use futures_util::future::join_all;
use serde_json::{Map, Value, json};
use sluice_fakes::Platform;
use sluice_host::event::Event;

use super::{Bot, OWNER};
use crate::support::Session;

/// One turn of a session.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub session: &'a Session,
    platform: &'static str,
    id: &'a str,
}

impl<'a> Turn<'a> {
    /// Creates a turn without running its `UserPromptSubmit` hook.
    pub fn new<P: Platform>(session: &'a Session, id: &'a str) -> Self {
        Self::for_plugin(session, P::NAME, id)
    }

    /// Like [`Self::new`], with the hooks of the plugin `platform`.
    pub fn for_plugin(session: &'a Session, platform: &'static str, id: &'a str) -> Self {
        Self { session, platform, id }
    }

    pub async fn start_from_prompt<P: Platform>(session: &'a Session, id: &'a str, prompt: &str) -> Self {
        let turn = Self::new::<P>(session, id);
        assert_eq!(turn.run_hooks("UserPromptSubmit", json!({ "prompt": prompt })).await, Value::Null);
        turn
    }

    pub async fn start_from_event<P: Platform>(session: &'a Session, id: &'a str, event: &Event) -> Self {
        Self::start_from_prompt::<P>(session, id, &format_channel_tag(P::NAME, event)).await
    }

    /// Starts a turn with a direct message from the owner.
    pub async fn start_from_owner<P: Platform>(bot: &Bot<P>, session: &'a mut Session, id: &'a str) -> Self {
        bot.send_direct_message(OWNER, "do it");
        let event = session.receive_event().await;
        Self::start_from_event::<P>(session, id, &event).await
    }

    /// Runs the hooks of `event` concurrently. Returns the first non-empty output, or null.
    pub async fn run_hooks(&self, event: &str, mut fields: Value) -> Value {
        (fields["hook_event_name"], fields["prompt_id"]) = (event.into(), self.id.into());
        let hooks_file = std::fs::read_to_string(format!("plugins/{}/hooks/hooks.json", self.platform)).unwrap();
        let hooks_file: Value = serde_json::from_str(&hooks_file).unwrap();
        let is_match = |group: &&Value| {
            group["matcher"].as_str().is_none_or(|names| names.split('|').any(|name| fields["tool_name"] == name))
        };
        let hooks = hooks_file["hooks"][event]
            .as_array()
            .unwrap()
            .iter()
            .filter(is_match)
            .flat_map(|group| group["hooks"].as_array().unwrap());
        let outputs = join_all(hooks.map(|hook| {
            assert_eq!(hook["server"], format!("plugin:{0}:{0}", self.platform));
            let expand_template = |(key, template): (&String, &Value)| {
                let path = template.as_str().unwrap().trim_matches(['$', '{', '}']);
                let value = match path.split('.').fold(&fields, |value, name| &value[name]) {
                    Value::Null => String::new(),
                    Value::String(text) => text.clone(),
                    other => other.to_string(),
                };
                (key.clone(), value.into())
            };
            let input: Map<_, _> = hook["input"].as_object().unwrap().iter().map(expand_template).collect();
            self.session.call_tool(hook["tool"].as_str().unwrap(), input.into())
        }));
        outputs
            .await
            .iter()
            .find(|output| !output.is_empty())
            .map_or(Value::Null, |output| serde_json::from_str(output).unwrap())
    }

    pub async fn use_tool(&self, tool: &str, input: Value) -> Value {
        self.run_hooks("PreToolUse", json!({ "tool_name": tool, "tool_input": input })).await
    }

    pub async fn run_bash(&self) -> Value {
        self.use_tool("Bash", json!({ "command": "ls" })).await
    }

    pub async fn finish_tool_batch(&self) {
        assert_eq!(self.run_hooks("PostToolBatch", json!({})).await, Value::Null);
    }

    /// Simulates Esc in the terminal.
    pub async fn interrupt(&self) {
        assert_eq!(self.run_hooks("Interrupt", json!({ "reason": "stop" })).await, Value::Null);
    }

    pub async fn end(&self) -> Value {
        self.run_hooks("Stop", json!({ "last_assistant_message": "terminal words", "background_tasks": [] })).await
    }
}

pub fn format_channel_tag(plugin: &str, event: &Event) -> String {
    let attributes: String = event.meta.iter().map(|(key, value)| format!(" {key}=\"{value}\"")).collect();
    format!("<channel source=\"plugin:{plugin}:{plugin}\"{attributes}>\n{}\n</channel>", event.content)
}
