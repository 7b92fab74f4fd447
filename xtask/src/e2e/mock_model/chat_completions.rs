//! Responses of the OpenAI Chat Completions API.

use serde_json::{Value, json};

use super::completion::{Completion, ResponseBody};

pub fn encode_response(completion: Completion, request: &Value, request_number: usize) -> ResponseBody {
    let (finish_reason, message) = match completion {
        Completion::Text(text) => ("stop", json!({ "role": "assistant", "content": text })),
        Completion::ToolCall { name, arguments } => {
            let function = json!({ "name": name, "arguments": arguments.to_string() });
            let call =
                json!({ "index": 0, "id": format!("call_{request_number}"), "type": "function", "function": function });
            ("tool_calls", json!({ "role": "assistant", "tool_calls": [call] }))
        }
    };
    let build_object = |object_type: &str, choice: Value| {
        json!({
            "id": format!("chatcmpl-{request_number}"), "object": object_type, "created": 1, "model": request["model"],
            "choices": [choice], "usage": { "prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2 },
        })
    };
    if request["stream"] != true {
        let choice = json!({ "index": 0, "message": message, "finish_reason": finish_reason });
        return ResponseBody::Json(build_object("chat.completion", choice));
    }
    let choices = [
        json!({ "index": 0, "delta": message, "finish_reason": null }),
        json!({ "index": 0, "delta": {}, "finish_reason": finish_reason }),
    ];
    let events = choices.map(|choice| format!("data: {}\n\n", build_object("chat.completion.chunk", choice)));
    ResponseBody::EventStream(events.concat() + "data: [DONE]\n\n")
}
