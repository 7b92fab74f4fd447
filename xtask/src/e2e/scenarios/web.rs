//! The web chat in Chromium, through `sluice-host` and Claude Code. `web.mjs` drives the page.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::e2e::agents::claude_code;
use crate::e2e::assertions::ensure_contains;
use crate::e2e::programs::{CLAUDE_CODE, PLAYWRIGHT};
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

const REPORT: &str = "The test failed because `round` **truncates** half cents. The fix:\n\n```diff\n\
    -    (amount * 100.0).trunc() / 100.0\n+    (amount * 100.0).round() / 100.0\n```\n\n\
    | Suite | Before | After |\n|---|---|---|\n| invoice | 1 failed | 42 passed |\n| export | 17 passed | 17 passed |";
const MARKUP: &str = "<img src=x onerror=alert(1)> ![remote](http://127.0.0.1:1/pixel.png)";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![Scenario::new("web::page_runs_claude_code_session", &[CLAUDE_CODE, PLAYWRIGHT], check_page)]
}

async fn check_page(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    sandbox.spawn("sluice-host", &["--channels", "web", "--agent", "claude"])?;
    sandbox.wait_for_status("web", "Receiving").await?;
    let script = sandbox.write_file("web.mjs", include_str!("web.mjs"))?;
    let mut browser = sandbox.build_command("node", &[&script]);
    browser.arg(sandbox.get_path("bin/playwright-core").canonicalize()?);
    browser.args(std::env::var_os("SLUICE_E2E_SCREENSHOTS"));
    let output = tokio::select! {
        output = browser.output() => output?,
        result = respond_as_model(sandbox) => return result,
    };
    print!("{}", String::from_utf8_lossy(&output.stdout));
    ensure!(output.status.success(), "web.mjs failed: {}", String::from_utf8_lossy(&output.stderr));
    ensure_contains(&std::fs::read_to_string(sandbox.get_path("project/result.txt"))?, "passed")
}

async fn respond_as_model(sandbox: &Sandbox) -> Result<()> {
    loop {
        // The script has long steps in which it sends no message.
        let Ok(request) = sandbox.model.receive_request().await else { continue };
        let messages = request.get_new_messages();
        let call = |command: &str| json!({ "command": command, "description": "Run the invoice tests" });
        if messages.contains("Why does CI fail") {
            request.respond_with_tool_call("Bash", call("echo passed > result.txt"));
        } else if messages.contains("Run forever") {
            request.respond_with_tool_call("Bash", call("touch started && tail -f /dev/null"));
        } else if messages.contains("Explain this") && messages.contains("In reply to your message") {
            request.respond_with_text("The quote arrived");
        } else if messages.contains("Show markup") {
            request.respond_with_text(MARKUP);
        } else if messages.contains("Written offline") {
            request.respond_with_text("Received after reconnecting");
        } else {
            request.respond_with_text(REPORT);
        }
    }
}
