//! Detects an agent that runs without permission prompts, which would let a message trigger any action.

use crate::cli::PermissionMode;

const BYPASS_MODE: &str = "bypassPermissions";
/// The flags and modes with which coding agents disable their prompts.
const BYPASS_OPTIONS: [&str; 11] = [
    BYPASS_MODE,
    "--dangerously-skip-permissions",
    "--dangerously-bypass-approvals-and-sandbox",
    "--dangerously-allow-all",
    "--allow-all-tools",
    "--trust-all-tools",
    "--yes-always",
    "--yolo",
    "--approval-mode yolo",
    "--agent-mode yolo",
    "--agent-mode agent-full-access",
];

/// Returns the flag or mode that bypasses prompts. Quotes are ignored, so it is also found inside `sh -c` or `ssh`.
pub fn find_bypass_option(mode: PermissionMode, command: Option<&str>) -> Option<&'static str> {
    if mode == PermissionMode::BypassPermissions {
        return Some(BYPASS_MODE);
    }
    let unquoted = command?.replace(['"', '\'', '\\'], "");
    let words: Vec<_> = unquoted
        .split(|character: char| !character.is_alphanumeric() && character != '-')
        .filter(|word| !word.is_empty())
        .collect();
    let normalized = format!(" {} ", words.join(" "));
    BYPASS_OPTIONS.into_iter().find(|option| normalized.contains(&format!(" {option} ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_bypass_option_ignores_quoting() {
        for (command, expected) in [
            ("claude -p --dangerously-skip-permissions", true),
            ("claude -p --permission-mode=bypassPermissions", true),
            ("claude -p --permission-mode 'bypass'Permissions", true),
            (r#"claude -p --settings '{"permissions":{"defaultMode":"bypassPermissions"}}'"#, true),
            ("sh -c \"agent --yolo;true\"", true),
            ("agent --approval-mode=yolo", true),
            ("claude -p --permission-mode plan", false),
            ("claude -p --allow-dangerously-skip-permissions", false),
            ("yolo/agent --yolo-model", false),
        ] {
            assert_eq!(find_bypass_option(PermissionMode::Default, Some(command)).is_some(), expected, "{command}");
        }
    }
}
