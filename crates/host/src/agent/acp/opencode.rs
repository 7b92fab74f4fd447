//! OpenCode asks for nothing by default, in any of its modes, so a variable sets its rules. Other agents ignore it.

use serde_json::{Map, Value};

pub const PERMISSION_VARIABLE: &str = "OPENCODE_PERMISSION";
const GUARDED_TOOLS: [&str; 3] = ["bash", "edit", "webfetch"];

/// Returns `user_rules`, a JSON object, changed so that each guarded tool asks unless those rules deny it.
pub fn add_ask_rules(user_rules: &str) -> String {
    let mut rules: Map<String, Value> = serde_json::from_str(user_rules).unwrap_or_default();
    let default_action = if rules.get("*").is_some_and(|action| *action == "deny") { "deny" } else { "ask" };
    for tool in GUARDED_TOOLS {
        // The last matching rule applies, so the tool moves to the end.
        let rule = match rules.shift_remove(tool) {
            Some(Value::Object(patterns)) => {
                let mut guarded_patterns = Map::new();
                guarded_patterns.insert("*".into(), default_action.into());
                guarded_patterns.extend(patterns.into_iter().filter(|(_, action)| *action == "deny"));
                Value::Object(guarded_patterns)
            }
            Some(action) => Value::from(if action == "deny" { "deny" } else { "ask" }),
            None => Value::from(default_action),
        };
        rules.insert(tool.into(), rule);
    }
    Value::Object(rules).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn add_ask_rules_overrides_allow_and_keeps_deny() {
        for (user_rules, expected) in [
            ("", r#"{"bash":"ask","edit":"ask","webfetch":"ask"}"#),
            (r#"{"*":"deny"}"#, r#"{"*":"deny","bash":"deny","edit":"deny","webfetch":"deny"}"#),
            (
                r#"{"bash":{"rm *":"deny","ls":"allow"},"edit":"deny","*":"allow"}"#,
                r#"{"*":"allow","bash":{"*":"ask","rm *":"deny"},"edit":"deny","webfetch":"ask"}"#,
            ),
        ] {
            assert_eq!(add_ask_rules(user_rules), expected);
        }
    }
}
