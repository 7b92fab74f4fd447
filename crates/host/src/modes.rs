//! Which of an agent's modes ask for permission. A mode that is not listed here is assumed not to.

use anyhow::{Result, bail};

use crate::cli::PermissionMode;

/// The IDs that Claude Code, Gemini CLI, Codex and OpenCode use, in order of preference.
const ASKING_MODES: [&str; 5] = ["default", "manual", "ask", "read-only", "build"];
const ACCEPT_EDITS_MODES: [&str; 2] = ["acceptEdits", "autoEdit"];
const PLAN_MODES: [&str; 2] = ["plan", "read-only"];

/// Whether a chat command may select `mode`. In each of these modes, commands still need approval.
pub fn is_selectable_mode(mode: &str) -> bool {
    [&ASKING_MODES[..], &ACCEPT_EDITS_MODES, &PLAN_MODES].concat().contains(&mode)
}

/// Returns the mode in which sessions start, or `None` if the agent offers no modes.
pub fn select_initial_mode(
    offered_modes: &[&str],
    permission_mode: PermissionMode,
    agent_mode: Option<&str>,
) -> Result<Option<String>> {
    let candidates: &[&str] = match (&agent_mode, permission_mode) {
        (Some(mode), _) => std::slice::from_ref(mode),
        (None, PermissionMode::Default | PermissionMode::BypassPermissions) if offered_modes.is_empty() => {
            return Ok(None);
        }
        (None, PermissionMode::Default | PermissionMode::BypassPermissions) => &ASKING_MODES,
        (None, PermissionMode::AcceptEdits) => &ACCEPT_EDITS_MODES,
        (None, PermissionMode::Plan) => &PLAN_MODES,
        (None, PermissionMode::Auto) => &["auto"],
        (None, PermissionMode::DontAsk) => &["dontAsk"],
    };
    match candidates.iter().find(|mode| offered_modes.contains(mode)) {
        Some(mode) => Ok(Some((*mode).into())),
        None if offered_modes.is_empty() => bail!("the agent has no modes. Remove --permission-mode and --agent-mode"),
        None => bail!(
            "the agent has no mode named {}. Pass --agent-mode with one that asks for permission: {}",
            candidates.join(" or "),
            offered_modes.join(", ")
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn select_initial_mode_never_falls_back_to_unknown_mode() {
        let select = |offered: &[&str], mode| select_initial_mode(offered, PermissionMode::Default, mode).ok();
        assert_eq!(select(&["agent", "read-only"], None), Some(Some("read-only".into())));
        assert_eq!(select(&[], None), Some(None));
        assert_eq!(select(&["careful", "fast"], None), None);
        assert_eq!(select(&["careful", "fast"], Some("careful")), Some(Some("careful".into())));
    }
}
