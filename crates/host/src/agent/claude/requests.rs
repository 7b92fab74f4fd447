//! Answers Claude Code's control requests: approvals, questions, plans, and calls of the channel's tools.

use serde_json::{Value, json};
use sluice_types::extension::{
    ApprovalRequest, ApprovalResponse, Question, QuestionOption, QuestionsResponse, RequestBody,
};

use super::connection::Connection;

/// Returns `None` for an unsupported request.
pub async fn answer_control_request(connection: &Connection, request: &Value) -> Option<Value> {
    match request["subtype"].as_str()? {
        "mcp_message" => {
            let response = connection.options.channel.as_ref()?.handle_message(&request["message"]).await;
            Some(
                json!({ "mcp_response": response.unwrap_or_else(|| json!({ "jsonrpc": "2.0", "id": 0, "result": {} })) }),
            )
        }
        "can_use_tool" => Some(match decide_tool_use(connection, request).await {
            Ok(input) => json!({ "behavior": "allow", "updatedInput": input }),
            Err(message) => json!({ "behavior": "deny", "message": message }),
        }),
        _ => None,
    }
}

/// Returns the input with which the tool may run, or the reason for the denial.
async fn decide_tool_use(connection: &Connection, request: &Value) -> Result<Value, String> {
    let (tool_name, mut input) = (get_string(&request["tool_name"]), request["input"].clone());
    let body = match &*tool_name {
        _ if is_preapproved(connection, request) => return Ok(input),
        "AskUserQuestion" if input.is_object() => {
            let questions = input["questions"].as_array().into_iter().flatten().map(parse_question).collect();
            let response =
                connection.reporter.send_request::<QuestionsResponse>(RequestBody::Questions(questions)).await;
            let answers = response.and_then(|response| response.answers);
            input["answers"] =
                json!(answers.ok_or("The question got no answer. Ask it in your final answer instead.")?);
            return Ok(input);
        }
        "ExitPlanMode" if input["plan"].is_string() => RequestBody::Plan(get_string(&input["plan"])),
        _ => RequestBody::Approval(ApprovalRequest {
            tool_name,
            description: get_string(&request["description"]),
            input: input.clone(),
            offered_rule: find_offered_rule(request),
        }),
    };
    match connection.reporter.send_request(body).await {
        Some(ApprovalResponse { is_allowed: true, .. }) => Ok(input),
        Some(ApprovalResponse { reason: Some(reason), .. }) => Err(reason),
        _ => Err("The user denied this request.".into()),
    }
}

/// Whether the call reads an event's file or uses a tool of one of Sluice's servers, which apply their own rules.
fn is_preapproved(connection: &Connection, request: &Value) -> bool {
    let Some(channel) = connection.options.channel.as_ref().filter(|_| !is_forced_by_rule(request)) else {
        return false;
    };
    match request["tool_name"].as_str().unwrap_or_default() {
        "Read" => request["input"]["file_path"].as_str().is_some_and(|path| channel.is_event_file(path.as_ref())),
        name => channel.server.has_extension && name.starts_with(&format!("mcp__{}__", channel.server.name)),
    }
}

/// Whether the user's settings or hooks demand a prompt for this call.
fn is_forced_by_rule(request: &Value) -> bool {
    request["matched_ask_rule"].is_object() || matches!(request["decision_reason_type"].as_str(), Some("rule" | "hook"))
}

/// Returns the suggested rule only if it alone would allow the call. A grant of it covers later calls that offer it.
fn find_offered_rule(request: &Value) -> Option<String> {
    let [suggestion] = &request["permission_suggestions"].as_array()?[..] else { return None };
    let [rule] = &suggestion["rules"].as_array()?[..] else { return None };
    let has_other_cause = is_forced_by_rule(request)
        || request["blocked_path"].is_string()
        || request["suppress_always_allow_rule"] == true
        || matches!(request["decision_reason_type"].as_str(), Some("safetyCheck" | "sandboxOverride"));
    let is_offered = suggestion["type"] == "addRules" && suggestion["behavior"] == "allow" && !has_other_cause;
    is_offered.then_some(format!("{}({})", rule["toolName"].as_str()?, rule["ruleContent"].as_str()?))
}

fn parse_question(question: &Value) -> Question {
    let parse_option = |option: &Value| QuestionOption {
        label: get_string(&option["label"]),
        description: get_string(&option["description"]),
    };
    Question {
        question: get_string(&question["question"]),
        options: question["options"].as_array().into_iter().flatten().map(parse_option).collect(),
        is_multi_select: question["multiSelect"] == true,
    }
}

fn get_string(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_offered_rule_requires_one_narrow_rule_and_no_other_cause() {
        let suggest = |rules: Value| json!({ "type": "addRules", "behavior": "allow", "rules": rules });
        let rule = json!({ "toolName": "Bash", "ruleContent": "cargo test *" });
        let single = json!({ "permission_suggestions": [suggest(json!([rule]))] });
        assert_eq!(find_offered_rule(&single).as_deref(), Some("Bash(cargo test *)"));
        for request in [
            json!({ "permission_suggestions": [suggest(json!([rule, rule]))] }),
            json!({ "permission_suggestions": [suggest(json!([{ "toolName": "Bash" }]))] }),
            json!({ "permission_suggestions": [suggest(json!([rule])), { "type": "addDirectories" }] }),
            json!({ "permission_suggestions": [suggest(json!([rule]))], "blocked_path": "/etc/hosts" }),
            json!({ "permission_suggestions": [suggest(json!([rule]))], "decision_reason_type": "rule" }),
        ] {
            assert_eq!(find_offered_rule(&request), None, "{request}");
        }
    }
}
