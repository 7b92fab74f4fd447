//! The response to `initialize`, tool definitions and tool calls.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub struct ServerInfo {
    pub instructions: String,
    pub tools: Vec<Tool>,
    /// Must be false unless the senders of verdicts are authenticated.
    pub relays_permissions: bool,
}

pub struct Tool {
    pub name: &'static str,
    pub description: String,
    pub input_schema: Map<String, Value>,
}

impl Tool {
    /// Derives the input schema from `Arguments`. The doc comment of each field becomes its description.
    pub fn new<Arguments: JsonSchema>(name: &'static str, description: impl Into<String>) -> Self {
        let mut settings = SchemaSettings::draft2020_12().with_transform(RecursiveTransform(simplify_schema));
        (settings.inline_subschemas, settings.meta_schema) = (true, None);
        let mut schema = settings.into_generator().into_root_schema_for::<Arguments>();
        schema.remove("description");
        Self { name, description: description.into(), input_schema: std::mem::take(schema.ensure_object()) }
    }
}

/// Removes annotations that a model does not need, and the `null` of each `Option`: some model APIs reject type lists.
fn simplify_schema(schema: &mut Schema) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, _| !matches!(&**keyword, "title" | "default" | "format"));
    if let Some(Value::Array(values)) = keywords.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(types)) = keywords.get("type")
        && let [name, null] = &types[..]
        && null == "null"
    {
        let name = name.clone();
        keywords.insert("type".into(), name);
    }
}

pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
    /// Whether the call has a tool use ID. Claude Code adds one to the model's calls, but not to calls from hooks.
    pub is_from_model: bool,
    /// The project of the calling conversation, as a host with the `sluice/host` extension states it.
    pub project_directory: Option<PathBuf>,
}

impl ToolCall {
    /// The tool that Claude Code's hooks call. `tools/list` omits it.
    pub const HOOK: &str = "hook";

    pub fn is_from_hook(&self) -> bool {
        self.name == Self::HOOK && !self.is_from_model
    }

    pub fn parse_arguments<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_value(self.arguments.into()).map_err(|error| anyhow!("invalid arguments: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    #[expect(dead_code)]
    fn input_schema_is_inline_and_has_no_null_types() {
        #[derive(JsonSchema)]
        enum Format {
            Text,
        }
        /// Not part of the schema.
        #[derive(JsonSchema)]
        struct Arguments {
            /// The title
            title: String,
            files: Option<Vec<String>>,
            format: Option<Format>,
        }
        let properties = json!({
            "title": { "type": "string", "description": "The title" },
            "files": { "type": "array", "items": { "type": "string" } },
            "format": { "type": "string", "enum": ["Text"] },
        });
        let expected = json!({ "type": "object", "properties": properties, "required": ["title"] });
        assert_eq!(Value::from(Tool::new::<Arguments>("reply", "").input_schema), expected);
    }
}
