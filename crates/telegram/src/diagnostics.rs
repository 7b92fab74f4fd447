//! Checks for `doctor`. None calls `getUpdates`, which would terminate the receiver's poll. A polling conflict is
//! detected by the receiver itself, or from the PID file of the official plugin.

use std::path::Path;

use serde::Deserialize;
use sluice_core::chat::AdapterError;
use sluice_core::state::read_text;
use sluice_core::sys::os;
use sluice_core::{Diagnostic, HealthComponent};
use teloxide::payloads::{GetMe, GetWebhookInfo};

use crate::api::{Api, WEBHOOK_CONFLICT_MESSAGE};

pub async fn run_diagnostics(api: &Api, plugin_pid_file: &Path) -> Result<Vec<Diagnostic>, AdapterError> {
    #[derive(Deserialize)]
    struct WebhookInfo {
        url: String,
    }
    #[derive(Deserialize)]
    struct Bot {
        #[serde(default)]
        can_read_all_group_messages: bool,
    }
    let webhook: WebhookInfo = api.call(&GetWebhookInfo::new()).await?;
    let bot: Bot = api.call(&GetMe::new()).await?;
    // The webhook URL often contains a secret, so it is not printed.
    let webhook_conflict = (!webhook.url.is_empty()).then(|| {
        Diagnostic::error(
            WEBHOOK_CONFLICT_MESSAGE,
            "If the webhook is unused, open https://api.telegram.org/botTOKEN/deleteWebhook, with the bot token as TOKEN",
        )
        .with_code(HealthComponent::Receiving)
    });
    let privacy_mode = (!bot.can_read_all_group_messages).then(|| {
        Diagnostic::warning(
            "Privacy mode is on: in a group where it is not an admin, the bot reliably receives only commands and replies to its messages",
            "For groups, send /setprivacy to @BotFather and choose Disable, then remove the bot from each group and add it again",
        )
    });
    let polling_conflict = find_official_plugin(plugin_pid_file).map(|pid| {
        Diagnostic::error(
            format!("The official plugin is polling this bot (process {pid}) and receives some of its messages"),
            "Exit the Claude Code session that started the plugin, or stop that process if the session has exited",
        )
    });
    Ok([webhook_conflict, polling_conflict, privacy_mode].into_iter().flatten().collect())
}

/// Also checks the command line: `pid_file` remains after a crash, and the PID may have been reused.
fn find_official_plugin(pid_file: &Path) -> Option<u32> {
    let pid = read_text(pid_file).ok()??.trim().parse().ok()?;
    os::get_process_info(pid)?.command.iter().any(|argument| argument.ends_with("server.ts")).then_some(pid)
}
