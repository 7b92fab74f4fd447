//! Parses JSON-RPC 2.0 frames.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

pub const MAX_FRAME_BYTES: usize = 8 << 20;
const MAX_ID_BYTES: usize = 256;

/// A request has `id` and `method`, a notification only `method`, and a response only `id`.
#[derive(Deserialize)]
pub struct Frame<'a> {
    pub id: Option<Value>,
    pub method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

impl<'a> Frame<'a> {
    pub fn parse(line: &'a str) -> Result<Self> {
        let frame: Self = serde_json::from_str(line)?;
        let is_valid = |id: &Value| id.is_number() || id.as_str().is_some_and(|id| id.len() <= MAX_ID_BYTES);
        ensure!(
            frame.id.as_ref().is_none_or(is_valid),
            "id must be a number or a string of at most {MAX_ID_BYTES} bytes"
        );
        Ok(frame)
    }

    pub fn parse_params<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.params.map_or("null", RawValue::get))
    }
}

/// Returns the `result` of the `response` to a `method` request, or its `error`.
pub fn extract_result(method: &str, mut response: Value) -> Result<Value> {
    if let Some(error) = response.get("error") {
        bail!("the server returned an error for {method}: {error}");
    }
    response.get_mut("result").map(Value::take).with_context(|| format!("the response to {method} has no result"))
}
