//! Responses of the Anthropic Messages API.

use serde_json::{Value, json};

use super::completion::{Completion, ResponseBody};

pub fn encode_response(completion: Completion, request: &Value, request_number: usize) -> ResponseBody {
    let (stop_reason, block) = match completion {
        Completion::Text(text) => ("end_turn", json!({ "type": "text", "text": text })),
        Completion::ToolCall { name, arguments } => {
            let id = format!("toolu_{request_number}");
            ("tool_use", json!({ "type": "tool_use", "id": id, "name": name, "input": arguments }))
        }
    };
    let message = json!({
        "type": "message", "id": format!("msg_{request_number}"), "role": "assistant", "model": request["model"],
        "stop_reason": stop_reason, "stop_sequence": null,
        "usage": { "input_tokens": 1, "output_tokens": 1 }, "content": [block],
    });
    if request["stream"] == true {
        ResponseBody::EventStream(encode_events(message))
    } else {
        ResponseBody::Json(message)
    }
}

/// Encodes a `message` with one content block. The block starts empty, and one delta carries its content.
fn encode_events(mut message: Value) -> String {
    let mut block = std::mem::replace(&mut message["content"], json!([]))[0].take();
    let delta = if block["type"] == "text" {
        json!({ "type": "text_delta", "text": std::mem::replace(&mut block["text"], json!("")) })
    } else {
        let input = std::mem::replace(&mut block["input"], json!({}));
        json!({ "type": "input_json_delta", "partial_json": input.to_string() })
    };
    let message_delta = json!({ "delta": { "stop_reason": message["stop_reason"].take() }, "usage": message["usage"] });
    let events = [
        ("message_start", json!({ "message": message })),
        ("content_block_start", json!({ "index": 0, "content_block": block })),
        ("content_block_delta", json!({ "index": 0, "delta": delta })),
        ("content_block_stop", json!({ "index": 0 })),
        ("message_delta", message_delta),
        ("message_stop", json!({})),
    ];
    let encode_event = |(event_type, mut data): (&str, Value)| {
        data["type"] = event_type.into();
        format!("event: {event_type}\ndata: {data}\n\n")
    };
    events.map(encode_event).concat()
}
