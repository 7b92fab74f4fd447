//! A tool call that needs approval: its prompt text, and the grant that an approver may give for it. No I/O.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};
use sluice_types::text::sanitize_line;

use crate::chat::markdown::{RichText, Style};
use crate::chat::model::button::{Button, ButtonAction};
use crate::chat::prompts::context::PromptContext;
use crate::chat::prompts::preview::{Fields, escape_line, format_field, format_preview};
use crate::model::ids::PromptId;
use crate::model::permission::Behavior;
use crate::store::grants::GrantKey;

/// What a host writes in place of omitted text. Different inputs can have the same preview if it contains one.
const OMISSION_MARKERS: [&str; 5] = ["[REDACTED]", "⋯", "…", "\u{fffd}", "(value unserializable)"];
/// These let a shell command do more than its first program does, so a rule for that program does not describe it.
const SHELL_OPERATORS: [char; 10] = [';', '&', '|', '<', '>', '`', '$', '(', '\n', '\r'];
const MAX_SUMMARY_CHARACTERS: usize = 3_500;

pub struct ToolRequest {
    pub tool_name: String,
    pub description: String,
    /// Usually a JSON object.
    pub input: String,
    /// Whether `input` is the host's preview, which may be incomplete.
    pub is_preview: bool,
    pub offered_rule: Option<String>,
}

/// Stored with the prompt, because any process may receive the verdict.
#[derive(Default, Serialize, Deserialize)]
pub struct PermissionDetail {
    /// The tool and its input on one line, for the audit log.
    pub summary: String,
    /// Whether the verdict goes through the standard permission relay, which has no field for a reason.
    pub uses_standard_relay: bool,
    pub chat_id: Option<String>,
    pub offer: Option<GrantOffer>,
}

#[derive(Serialize, Deserialize)]
pub struct GrantOffer {
    pub key: GrantKey,
    /// The agent's rule. `None` if the grant covers only an identical input.
    pub rule: Option<String>,
}

impl ToolRequest {
    pub fn make_detail(&self, context: &PromptContext) -> PermissionDetail {
        let fields = Fields::parse(&self.input);
        let command = fields.as_ref().and_then(|fields| fields.find_string("command")).map(|(_, command)| command);
        let is_complete = !self.is_preview
            || (fields.is_some() && !OMISSION_MARKERS.iter().any(|marker| self.input.contains(marker)));
        let is_compound = command.as_ref().is_some_and(|command| command.contains(SHELL_OPERATORS));
        let rule = self.offered_rule.clone().filter(|rule| !is_compound && !rule.trim().is_empty());
        let scope = json!([self.tool_name, rule, rule.is_none().then_some(&self.input)]);
        let key = GrantKey {
            conversation: context.conversation.clone(),
            agent_session: context.agent_session.clone(),
            scope: hex::encode(Sha256::digest(scope.to_string())),
        };
        let summary = format!("{}: {}", self.tool_name, command.as_ref().unwrap_or(&self.input));
        PermissionDetail {
            summary: sanitize_line(&summary, MAX_SUMMARY_CHARACTERS),
            uses_standard_relay: false,
            chat_id: context.chat.as_ref().map(ToString::to_string),
            offer: (is_complete && !context.agent_session.is_empty()).then_some(GrantOffer { key, rule }),
        }
    }

    /// `requester` holds the sentences that name the session and who started the turn.
    pub fn format_prompt(&self, request_id: &str, requester: &str, detail: &PermissionDetail) -> RichText {
        let title = RichText::styled(format!("Permission: {}", escape_line(&self.tool_name)), Style::Bold);
        let offer = detail.offer.as_ref().map(|offer| match &offer.rule {
            Some(rule) => format_field("\"Allow for this session\" covers every call that matches", rule),
            None => RichText::literal("\"Allow for this session\" covers only calls with exactly this input."),
        });
        let hint = format!("Or answer \"yes {request_id}\", \"no {request_id}\" or \"no {request_id} REASON\".");
        ((!requester.is_empty()).then_some(RichText::literal(requester)).into_iter())
            .chain(format_preview(&self.description, &self.input))
            .chain(offer)
            .chain([RichText::literal(hint)])
            .fold(title, |text, paragraph| text.join("\n", paragraph))
    }
}

impl PermissionDetail {
    pub fn make_buttons(&self, prompt_id: PromptId, request_id: &str) -> Vec<Button> {
        let verdicts = [("Allow", Behavior::Allow), ("Deny", Behavior::Deny)].map(|(label, behavior)| {
            Button::new(label, &ButtonAction::Verdict { behavior, request_id: request_id.into(), prompt_id })
        });
        let grant = ButtonAction::Grant { request_id: request_id.into(), prompt_id };
        verdicts.into_iter().chain(self.offer.as_ref().map(|_| Button::new("Allow for this session", &grant))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_scope(tool_name: &str, command: &str, offered_rule: Option<&str>) -> String {
        let request = ToolRequest {
            tool_name: tool_name.into(),
            description: String::new(),
            input: json!({ "command": command }).to_string(),
            is_preview: false,
            offered_rule: offered_rule.map(Into::into),
        };
        request
            .make_detail(&PromptContext { agent_session: "1".into(), ..PromptContext::default() })
            .offer
            .unwrap()
            .key
            .scope
    }

    #[test]
    fn rule_grant_excludes_other_tools_other_rules_and_compound_commands() {
        let rule = Some("Bash(cargo test:*)");
        let granted = get_scope("Bash", "cargo test", rule);
        assert_eq!(get_scope("Bash", "cargo test -p core", rule), granted);
        assert_ne!(get_scope("Other", "cargo test", rule), granted);
        assert_ne!(get_scope("Bash", "cargo test", Some("Bash(cargo:*)")), granted);
        for suffix in ["; rm x", " && rm x", " | sh", " > x", " $(rm x)", " `rm x`", "\nrm x"] {
            assert_ne!(get_scope("Bash", &format!("cargo test{suffix}"), rule), granted, "{suffix}");
        }
    }
}
