//! Streamed responses of the OpenAI Responses API.

use serde_json::{Value, json};

use super::completion::{Completion, ResponseBody};

pub fn encode_response(completion: Completion, _: &Value, request_number: usize) -> ResponseBody {
    let (id, mut events) = (format!("item_{request_number}"), Vec::new());
    let item = match completion {
        Completion::Text(text) => {
            let mut item = json!({ "type": "message", "id": id, "role": "assistant", "content": [] });
            events.push(json!({ "type": "response.output_item.added", "output_index": 0, "item": item }));
            events.push(
                json!({ "type": "response.output_text.delta", "item_id": id, "content_index": 0, "delta": text }),
            );
            item["content"] = json!([{ "type": "output_text", "text": text }]);
            item
        }
        // A tool in a namespace is written `NAMESPACE.NAME`.
        Completion::ToolCall { name, arguments } => {
            let (namespace, name) =
                name.split_once('.').map_or((None, &*name), |(namespace, name)| (Some(namespace), name));
            let arguments = arguments.to_string();
            json!({ "type": "function_call", "id": id, "call_id": id, "namespace": namespace, "name": name, "arguments": arguments })
        }
    };
    let usage = json!({ "input_tokens": 1, "output_tokens": 1, "total_tokens": 2 });
    events.push(json!({ "type": "response.output_item.done", "output_index": 0, "item": item }));
    events.push(
        json!({ "type": "response.completed", "response": { "id": format!("resp_{request_number}"), "usage": usage } }),
    );
    ResponseBody::EventStream(events.iter().map(|event| format!("data: {event}\n\n")).collect())
}
