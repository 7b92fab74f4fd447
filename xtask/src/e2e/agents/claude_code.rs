//! Claude Code. Offline, it has no channels.

use anyhow::Result;
use serde_json::json;

use crate::e2e::mock_model::API_KEY;
use crate::e2e::sandbox::Sandbox;

pub fn configure(sandbox: &mut Sandbox) -> Result<()> {
    // The answers to the first-run dialogs. A key is identified by its last 20 characters, the length of `API_KEY`.
    let project = sandbox.get_path("project").display().to_string();
    let config = json!({
        "projects": { project: { "hasTrustDialogAccepted": true } },
        "customApiKeyResponses": { "approved": [API_KEY], "rejected": [] },
    });
    sandbox.write_file("home/.claude/.claude.json", config)?;
    sandbox.set_env("CLAUDE_CONFIG_DIR", sandbox.get_path("home/.claude").display().to_string());
    sandbox.set_env("ANTHROPIC_BASE_URL", sandbox.model.base_url.clone());
    sandbox.set_env("ANTHROPIC_API_KEY", API_KEY);
    sandbox.set_env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    sandbox.set_env("CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL", "1");
    // Skips onboarding.
    sandbox.set_env("IS_DEMO", "1");
    Ok(())
}
