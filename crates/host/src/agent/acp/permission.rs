//! Answers `session/request_permission`.

use agent_client_protocol::v1::schema::{
    ContentBlock, PermissionOptionKind, RequestPermissionRequest, ToolCall, ToolCallContent, ToolCallStatus,
    ToolCallUpdate, ToolCallUpdateFields, ToolKind,
};
use serde_json::{Map, Value, json};
use sluice_types::extension::{ApprovalRequest, ApprovalResponse, RequestBody};

use super::state::{SessionState, get_tool_name};

/// An option that the agent would remember is never selected, because it may change the mode or write a settings file.
pub async fn answer_permission_request(state: &SessionState, request: RequestPermissionRequest) -> Value {
    let call = state.update_tool_call(request.tool_call, true);
    let response = match reads_event_files(state, &call) {
        true => Some(ApprovalResponse { is_allowed: true, grants_rule: false, reason: None }),
        false => state.reporter.send_request(build_request(&call)).await,
    };
    // Not every agent updates the status after a decision.
    let set_status = |status: ToolCallStatus| {
        let update = ToolCallUpdate::new(call.tool_call_id.clone(), ToolCallUpdateFields::new().status(status));
        state.update_tool_call(update, false);
    };
    let kind = response.map(|response| {
        if response.is_allowed {
            set_status(ToolCallStatus::InProgress);
            return PermissionOptionKind::AllowOnce;
        }
        set_status(ToolCallStatus::Failed);
        let denial =
            response.reason.map(|reason| format!("Your {} request was denied: {reason}", get_tool_name(&call)));
        state.turn.lock().denials.extend(denial);
        PermissionOptionKind::RejectOnce
    });
    match request.options.iter().find(|option| Some(option.kind) == kind) {
        Some(option) => json!({ "outcome": { "outcome": "selected", "optionId": option.option_id } }),
        None => json!({ "outcome": { "outcome": "cancelled" } }),
    }
}

fn reads_event_files(state: &SessionState, call: &ToolCall) -> bool {
    let Some(channel) = &state.options.channel else { return false };
    let has_only_event_files = call.locations.iter().all(|location| channel.is_event_file(&location.path));
    call.kind == ToolKind::Read && !call.locations.is_empty() && has_only_event_files
}

/// A grant covers later calls with equal input, so `input` has everything that the agent sent about the call.
fn build_request(call: &ToolCall) -> RequestBody {
    let mut input = match call.raw_input.clone() {
        Some(Value::Object(fields)) => fields,
        other => other.into_iter().map(|value| ("input".into(), value)).collect(),
    };
    let (mut texts, mut diffs) = (Vec::new(), Vec::new());
    for content in &call.content {
        match content {
            ToolCallContent::Content(content) if let ContentBlock::Text(text) = &content.content => {
                texts.push(&*text.text)
            }
            ToolCallContent::Diff(diff) => diffs.push(Map::from_iter([
                ("file_path".into(), json!(diff.path)),
                ("old_string".into(), json!(diff.old_text.as_deref().unwrap_or_default())),
                ("new_string".into(), json!(diff.new_text)),
            ])),
            _ => {}
        }
    }
    let text = texts.join("\n");
    if call.kind == ToolKind::SwitchMode {
        return RequestBody::Plan(
            input.get("plan").and_then(Value::as_str).unwrap_or(&format!("{}\n\n{text}", call.title)).into(),
        );
    }
    let mut details = Map::new();
    match &mut diffs[..] {
        [diff] => details.append(diff),
        [_, ..] => drop(details.insert("changes".into(), json!(diffs))),
        [] if call.kind == ToolKind::Execute && input.contains_key("command") => {}
        // Gemini CLI sends no input: the title is the command, and the text names its directory.
        [] => {
            let title_key = if call.kind == ToolKind::Execute && input.is_empty() { "command" } else { "title" };
            let paths: Vec<_> = call.locations.iter().map(|location| &location.path).collect();
            details.insert(title_key.into(), json!(call.title));
            // Without its input, a call must not match the grant of another.
            let is_input_unknown = call.raw_input.is_none() && call.kind != ToolKind::Execute;
            details.extend(is_input_unknown.then(|| ("call_id".into(), json!(call.tool_call_id))));
            details.extend((!text.is_empty()).then(|| ("details".into(), json!(text))));
            details.extend((!paths.is_empty()).then(|| ("paths".into(), json!(paths))));
        }
    }
    for (key, value) in details {
        let key =
            if input.get(&key).is_some_and(|existing| *existing != value) { format!("reported_{key}") } else { key };
        input.insert(key, value);
    }
    let description = input.get("description").and_then(Value::as_str).unwrap_or_default().into();
    RequestBody::Approval(ApprovalRequest {
        tool_name: get_tool_name(call),
        description,
        input: input.into(),
        offered_rule: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_request_derives_input_from_title_and_diff() {
        let diff = json!({ "type": "diff", "path": "/p/a", "oldText": "x", "newText": "y" });
        for (mut call, expected_input) in [
            (json!({ "title": "deploy" }), json!({ "title": "deploy", "call_id": "1" })),
            (json!({ "kind": "execute", "title": "ls -l" }), json!({ "command": "ls -l" })),
            (
                json!({ "kind": "execute", "title": "ls", "rawInput": { "command": "ls; rm a" } }),
                json!({ "command": "ls; rm a" }),
            ),
            (
                json!({ "title": "deploy", "rawInput": { "title": "v2" } }),
                json!({ "title": "v2", "reported_title": "deploy" }),
            ),
            (
                json!({ "kind": "edit", "title": "a", "content": [diff] }),
                json!({ "file_path": "/p/a", "old_string": "x", "new_string": "y" }),
            ),
        ] {
            call["toolCallId"] = "1".into();
            let RequestBody::Approval(request) = build_request(&serde_json::from_value(call).unwrap()) else {
                panic!()
            };
            assert_eq!(request.input, expected_input);
        }
    }
}
