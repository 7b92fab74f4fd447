//! CodeBuddy Code, a third-party channel host whose channels work offline.

use anyhow::Result;
use serde_json::json;

use crate::e2e::mock_model::{API_KEY, ModelRequest};
use crate::e2e::sandbox::Sandbox;
use crate::e2e::terminal;

const MODEL_ID: &str = "mock-model";

/// Starts an interactive session with `sluice-CHANNEL SERVER_ARGUMENTS` as a channel, and waits until it receives.
pub async fn start_session(sandbox: &mut Sandbox, channel: &str, server_arguments: &[&str]) -> Result<()> {
    let base_url = format!("{}/v1", sandbox.model.base_url);
    let model = json!({ "id": MODEL_ID, "url": format!("{base_url}/chat/completions"), "apiKey": API_KEY, "supportsToolCall": true });
    sandbox.write_file("home/.codebuddy/models.json", json!({ "models": [model] }))?;
    // The hook is the one in `docs/access.md`.
    let settings = json!({
        "channelsEnabled": true,
        "trustedDirectories": [sandbox.get_path("project")],
        "hooks": { "SessionStart": [{ "hooks": [{ "type": "command", "command": format!("exec sluice-{channel} hook") }] }] },
        "permissions": { "allow": ["DeferExecuteTool", format_reply_tool_name(channel)] },
    });
    sandbox.write_file("home/.codebuddy/settings.json", settings)?;
    let server = json!({ "command": format!("sluice-{channel}"), "args": server_arguments });
    // A file in the project would open a dialog that asks whether to trust it.
    sandbox.write_file("mcp.json", json!({ "mcpServers": { channel: server } }))?;
    sandbox.set_env("CODEBUDDY_API_KEY", API_KEY);
    sandbox.set_env("CODEBUDDY_BASE_URL", base_url);
    sandbox.set_env("DISABLE_TELEMETRY", "1");
    sandbox.set_env("DISABLE_AUTOUPDATER", "1");
    let command = format!("codebuddy --model {MODEL_ID} --mcp-config ../mcp.json --channels server:{channel}");
    terminal::start_session(sandbox, &command).await?;
    sandbox.wait_for_status(channel, "Receiving").await.map(drop)
}

/// Responds to `request` with a call of the channel's `reply` tool. CodeBuddy defers MCP tools.
pub fn respond_with_reply(request: ModelRequest, channel: &str, chat_id: &str, text: &str) {
    let arguments =
        json!({ "toolName": format_reply_tool_name(channel), "params": { "chat_id": chat_id, "text": text } });
    request.respond_with_tool_call("DeferExecuteTool", arguments);
}

fn format_reply_tool_name(channel: &str) -> String {
    format!("mcp__{channel}__reply")
}
