//! The model's output, before and after it is encoded for an API.

use serde_json::Value;

pub enum Completion {
    Text(String),
    ToolCall { name: String, arguments: Value },
}

pub enum ResponseBody {
    Json(Value),
    EventStream(String),
}
