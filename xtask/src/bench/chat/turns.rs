//! What a turn adds to each tool call: the progress hooks, and an approval.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use sluice_fakes::{Platform, UserMessage};
use sluice_host::event::render_tag;
use sluice_host::mcp::ServerMessage;
use tokio::time::sleep;

use super::fixture::{FIRST_USER, Fixture, wait_for_message};
use crate::bench::input::generate_words;
use crate::bench::process::measure_repeatedly;
use crate::bench::table::{Column, format_distribution, format_median};
use crate::bench::target::{Target, run_with_timeout};

const TOOL_CALL_COUNT: u64 = 300;
/// Each prompt is edited after its verdict, and Discord allows five edits in a row.
const APPROVAL_COUNT: u64 = 5;

pub async fn measure_turns<P: Platform>(sluice: &Target, column: &mut Column) -> Result<()> {
    let mut fixture = Fixture::<P>::start(sluice, 1).await?;
    let samples = measure_repeatedly(APPROVAL_COUNT, async |index| measure_approval(&mut fixture, index).await).await?;
    column.set_cell("Permission request to prompt", format_median(samples.iter().map(|it| it.0)));
    column.set_cell("Click to verdict", format_median(samples.iter().map(|it| it.1)));
    column.set_result("The hooks of one tool call, with progress shown", measure_hooks(&mut fixture).await);
    fixture.session.kill_server().await
}

/// Returns the time until the platform has the prompt, and the time from the click until the session has the verdict.
async fn measure_approval<P: Platform>(fixture: &mut Fixture<'_, P>, index: u64) -> Result<(Duration, Duration)> {
    let id = format!("abcd{}", char::from(b'a' + index as u8));
    let preview = json!({ "command": generate_words(200, index) }).to_string();
    let request = json!({ "request_id": id, "tool_name": "Bash", "description": "Run", "input_preview": preview });
    sleep(Duration::from_millis(100)).await;
    let start = Instant::now();
    fixture.session.server.notify("notifications/claude/channel/permission_request", request);
    let (prompt, prompt_time) = (wait_for_message(&fixture.fake, &id).await?, start.elapsed());
    let (label, _) = prompt.buttons.iter().find(|(label, _)| label.contains("Allow")).context("no Allow button")?;
    sleep(Duration::from_millis(100)).await;
    let start = Instant::now();
    fixture.fake.click_button(FIRST_USER, &prompt, label);
    loop {
        let message = run_with_timeout("the verdict", fixture.session.server.incoming.recv()).await?;
        if let ServerMessage::Verdict(_) = message.context("the server exited")? {
            return Ok((prompt_time, start.elapsed()));
        }
    }
}

/// Calls the `hook` tool as the plugin's `hooks.json` makes Claude Code do, before and after each tool call.
async fn measure_hooks<P: Platform>(fixture: &mut Fixture<'_, P>) -> Result<String> {
    fixture.fake.send_message(UserMessage::direct::<P>(FIRST_USER, "run the tests"));
    let prompt = render_tag(&fixture.session.receive_event().await?, &format!("plugin:{0}:{0}", P::NAME), None);
    let call_hook = |name: &str, mut input: serde_json::Value| {
        (input["hook_event_name"], input["prompt_id"]) = (name.into(), "1".into());
        fixture.session.call_tool("hook", input)
    };
    call_hook("UserPromptSubmit", json!({ "prompt": prompt })).await?;
    let run_tool = async |index: u64| {
        sleep(Duration::from_millis(5)).await;
        let description = format!("Step {}", generate_words(30, index));
        let input = json!({ "tool_name": "Bash", "tool_use_id": index.to_string(), "description": description });
        let start = Instant::now();
        call_hook("PreToolUse", input).await?;
        call_hook("PostToolBatch", json!({})).await.map(|()| start.elapsed())
    };
    run_tool(TOOL_CALL_COUNT).await?;
    wait_for_message(&fixture.fake, "Step ").await?;
    measure_repeatedly(TOOL_CALL_COUNT, run_tool).await.map(format_distribution)
}
