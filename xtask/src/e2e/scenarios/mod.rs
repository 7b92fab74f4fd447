//! The scenarios. Each module tests one subject, and returns its scenarios from `list_scenarios`.

mod alert_to_chat;
mod claude_per_chat;
mod codebuddy_alertmanager;
mod codebuddy_chat;
mod diagnostics;
mod gitea;
mod hooks;
mod host;
mod host_claude;
mod mentions;
mod permission_rules;
mod plugins;
mod tls_proxy;
mod web;

use super::scenario::Scenario;

pub fn list_scenarios() -> Vec<Scenario> {
    let modules = [
        plugins::list_scenarios(),
        permission_rules::list_scenarios(),
        hooks::list_scenarios(),
        host::list_scenarios(),
        host_claude::list_scenarios(),
        claude_per_chat::list_scenarios(),
        mentions::list_scenarios(),
        codebuddy_alertmanager::list_scenarios(),
        alert_to_chat::list_scenarios(),
        gitea::list_scenarios(),
        codebuddy_chat::list_scenarios(),
        diagnostics::list_scenarios(),
        tls_proxy::list_scenarios(),
        web::list_scenarios(),
    ];
    modules.into_iter().flatten().collect()
}
