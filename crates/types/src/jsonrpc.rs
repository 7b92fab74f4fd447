//! Encodes JSON-RPC 2.0 frames, one on each line.

use serde::Serialize;
use serde_json::{Value, json};

pub const PARSE_ERROR: i32 = -32700;
pub const INVALID_REQUEST: i32 = -32600;
pub const METHOD_NOT_FOUND: i32 = -32601;
pub const INVALID_PARAMS: i32 = -32602;
pub const INTERNAL_ERROR: i32 = -32603;

/// Appends a request to `frames`, or a notification if `id` is `None`. The keys of `params` must be strings.
pub fn append_request(frames: &mut Vec<u8>, id: Option<Value>, method: &str, params: &impl Serialize) {
    #[derive(Serialize)]
    struct Frame<'a, T> {
        jsonrpc: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<Value>,
        method: &'a str,
        params: T,
    }
    serde_json::to_writer(&mut *frames, &Frame { jsonrpc: "2.0", id, method, params })
        .expect("params has only string keys");
    frames.push(b'\n');
}

/// Like [`append_request`], for a single frame.
pub fn encode_request(id: Option<Value>, method: &str, params: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    append_request(&mut frame, id, method, params);
    frame
}

pub fn encode_result(id: &Value, result: &Value) -> Vec<u8> {
    format!("{}\n", json!({ "jsonrpc": "2.0", "id": id, "result": result })).into()
}

pub fn encode_error(id: &Value, code: i32, message: &str) -> Vec<u8> {
    format!("{}\n", json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })).into()
}
