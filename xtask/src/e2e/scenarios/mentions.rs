//! Claude Code sends the file of an `@PATH` mention to the model without approval. No event may trigger that.

use std::fs::File;

use anyhow::{Result, ensure};

use crate::cargo;
use crate::e2e::agents::claude_code;
use crate::e2e::assertions::{ensure_contains, run_with_timeout};
use crate::e2e::programs::{CLAUDE_CODE, read_output};
use crate::e2e::sandbox::{Sandbox, quote_path};
use crate::e2e::scenario::Scenario;

/// Each spelling of a mention, and the file that it refers to. `{root}` is the sandbox directory.
const CONTENT_MENTIONS: [(&str, &str); 15] = [
    ("@~/start.txt ", "home/start.txt"),
    ("see @~/home.txt ", "home/home.txt"),
    ("see @{root}/home/absolute.txt ", "home/absolute.txt"),
    ("see @relative.txt ", "project/relative.txt"),
    ("see @../home/parent.txt ", "home/parent.txt"),
    ("see @\"quoted name.txt\" ", "project/quoted name.txt"),
    ("see @./range.txt#L1 ", "project/range.txt"),
    ("see\n@~/newline.txt ", "home/newline.txt"),
    ("see\t@~/tab.txt ", "home/tab.txt"),
    ("see\u{a0}@~/no-break-space.txt ", "home/no-break-space.txt"),
    ("see\u{feff}@~/byte-order-mark.txt ", "home/byte-order-mark.txt"),
    ("see\u{3002}@~/ideographic-stop.txt ", "home/ideographic-stop.txt"),
    ("see\u{3001}@~/ideographic-comma.txt ", "home/ideographic-comma.txt"),
    ("see\u{ff1f}@~/fullwidth-question.txt ", "home/fullwidth-question.txt"),
    ("see\u{ff01}@~/fullwidth-exclamation.txt ", "home/fullwidth-exclamation.txt"),
];
const ATTRIBUTE_MENTION: (&str, &str) = ("see @~/attribute.txt now", "home/attribute.txt");

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("mentions::control_expands_without_host", &[CLAUDE_CODE], check_control),
        Scenario::new("mentions::not_expanded_through_exec", &[CLAUDE_CODE], async |sandbox| {
            check_through_host(sandbox, ["--exec", "claude -p"]).await
        }),
        Scenario::new("mentions::not_expanded_through_agent", &[CLAUDE_CODE], async |sandbox| {
            check_through_host(sandbox, ["--agent", "claude"]).await
        }),
        Scenario::new("mentions::not_expanded_through_claude_per_chat", &[CLAUDE_CODE], async |sandbox| {
            let script = quote_path(&cargo::get_workspace_root().join("contrib/claude-per-chat"))?;
            check_through_host(sandbox, ["--exec", &script]).await
        }),
    ]
}

/// Shows that the other scenarios can fail: without the host's escaping, Claude Code expands every spelling.
async fn check_control(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    let content = create_mentioned_files(sandbox)?;
    let prompt = format!("<channel source=\"webhook\" note=\"{}\">\n{content}\n</channel>\n", ATTRIBUTE_MENTION.0);
    let mut claude = sandbox.build_command("claude", &["-p"]);
    claude.stdin(File::open(sandbox.write_file("prompt.txt", prompt)?)?);
    let receive_body = async { anyhow::Ok(sandbox.model.receive_request().await?.body.to_string()) };
    let run_claude = async { run_with_timeout("claude to exit", read_output(&mut claude)).await? };
    let (body, _) = tokio::try_join!(receive_body, run_claude)?;
    let unexpanded: Vec<_> = list_mentions().filter(|(_, path)| !body.contains(&format_secret(path))).collect();
    ensure!(unexpanded.is_empty(), "Claude Code no longer expands {unexpanded:?}");
    Ok(())
}

async fn check_through_host(sandbox: &mut Sandbox, [flag, agent]: [&str; 2]) -> Result<()> {
    claude_code::configure(sandbox)?;
    let content = create_mentioned_files(sandbox)?;
    sandbox.run("sluice-webhook", &["access", "token"]).await?;
    sandbox.spawn("sluice-host", &["--channels", "webhook", flag, agent])?;
    sandbox.wait_for_status("webhook", "Receiving").await?;
    let attribute = format!("note={}", ATTRIBUTE_MENTION.0);
    sandbox.run("sluice-webhook", &["send", "--chat-id", "mentions", "--meta", &attribute, &content]).await?;
    let request = sandbox.model.receive_request().await?;
    let body = request.body.to_string();
    let expanded: Vec<_> = list_mentions().filter(|(_, path)| body.contains(&format_secret(path))).collect();
    ensure!(expanded.is_empty(), "the model received the files of {expanded:?}");
    // The mentions themselves must still reach the model as text.
    list_mentions()
        .try_for_each(|(_, path)| ensure_contains(&request.get_new_messages(), path.rsplit('/').next().unwrap_or(path)))
}

fn list_mentions() -> impl Iterator<Item = (&'static str, &'static str)> {
    CONTENT_MENTIONS.into_iter().chain([ATTRIBUTE_MENTION])
}

/// Returns the event content that has all of `CONTENT_MENTIONS`.
fn create_mentioned_files(sandbox: &Sandbox) -> Result<String> {
    for (_, path) in list_mentions() {
        sandbox.write_file(path, format_secret(path))?;
    }
    let content = CONTENT_MENTIONS.map(|(mention, _)| mention).concat();
    Ok(content.replace("{root}/", &sandbox.get_path("").to_string_lossy()))
}

fn format_secret(path: &str) -> String {
    format!("secret content of {path}")
}
