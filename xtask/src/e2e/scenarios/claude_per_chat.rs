//! A round trip from the Telegram fake through `sluice-host` and `contrib/claude-per-chat` to `claude -p`.

use anyhow::{Result, ensure};
use sluice_fakes::telegram::Telegram;

use crate::cargo;
use crate::e2e::agents::claude_code;
use crate::e2e::assertions::ensure_contains;
use crate::e2e::chat_bot::{ChatBot, OWNER, SECOND_USER};
use crate::e2e::programs::CLAUDE_CODE;
use crate::e2e::sandbox::{Sandbox, quote_path};
use crate::e2e::scenario::Scenario;

pub fn list_scenarios() -> Vec<Scenario> {
    vec![Scenario::new("claude_per_chat::separates_conversations", &[CLAUDE_CODE], check_conversations)]
}

async fn check_conversations(sandbox: &mut Sandbox) -> Result<()> {
    claude_code::configure(sandbox)?;
    let (bot, _) = ChatBot::<Telegram>::run_setup(sandbox, &[OWNER, SECOND_USER]).await?;
    let script = quote_path(&cargo::get_workspace_root().join("contrib/claude-per-chat"))?;
    sandbox.spawn("sluice-host", &["--channels", "telegram", "--exec", &script])?;
    sandbox.wait_for_status("telegram", "Receiving").await?;
    let turns = [(OWNER, "owner-message-1"), (SECOND_USER, "second-user-message"), (OWNER, "owner-message-2")];
    for (index, (user, text)) in turns.into_iter().enumerate() {
        bot.send_direct_message(user, text);
        let request = sandbox.model.receive_request().await?;
        ensure_contains(&request.get_new_messages(), r#"<channel source=\"telegram\""#)?;
        for &(author, earlier_text) in &turns[..=index] {
            let (actual, expected) = (request.get_conversation().contains(earlier_text), author == user);
            ensure!(
                actual == expected,
                "conversation of {text} contains {earlier_text}: {actual}, expected {expected}"
            );
        }
        request.respond_with_text(&format!("Reply to {text}"));
        bot.wait_for_message(user, &format!("Reply to {text}")).await?;
    }
    Ok(())
}
