//! Responses of the Gemini API.

use serde_json::{Value, json};

use super::completion::{Completion, ResponseBody};

/// Gemini CLI streams exactly the requests that have tools.
pub fn encode_response(completion: Completion, request: &Value, _: usize) -> ResponseBody {
    let part = match completion {
        Completion::Text(text) => json!({ "text": text }),
        Completion::ToolCall { name, arguments } => json!({ "functionCall": { "name": name, "args": arguments } }),
    };
    let response = json!({
        "candidates": [{ "content": { "role": "model", "parts": [part] }, "finishReason": "STOP" }],
        "usageMetadata": { "promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2 },
    });
    match request["tools"][0].is_null() {
        true => ResponseBody::Json(response),
        false => ResponseBody::EventStream(format!("data: {response}\n\n")),
    }
}
