//! The permission rules that `setup` adds to Claude Code's settings.

use std::path::Path;

use crate::state::StateDir;
use crate::sys::os;

/// Without these, every reply and every photo requires approval.
pub fn list_allow_rules(platform: &str, state: &StateDir) -> Vec<String> {
    vec![
        format!("mcp__plugin_{platform}_{platform}__reply"),
        format!("Read({}/**)", format_path_pattern(&state.inbox())),
    ]
}

/// The commands and files that a prompt injection could use to change the allowlist, read a token or send a file.
pub fn list_deny_rules(platform: &str, state: &StateDir) -> Vec<String> {
    let commands =
        ["access", "setup", "hook", "open", "send"].map(|command| format!("Bash(*sluice-{platform} {command}*)"));
    let files = [state.env_file(), state.access_file()]
        .into_iter()
        .flat_map(|file| ["Read", "Edit"].map(|tool| format!("{tool}({})", format_path_pattern(&file))));
    commands.into_iter().chain(files).collect()
}

/// A gitignore pattern that matches only `path`. With one leading slash, it would be relative to the settings file.
fn format_path_pattern(path: &Path) -> String {
    let path = os::to_posix_path(path);
    let escaped = path.chars().flat_map(|c| r"\*?[]".contains(c).then_some('\\').into_iter().chain([c]));
    std::iter::once('/').chain(escaped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_path_pattern_escapes_wildcards() {
        assert_eq!(format_path_pattern(Path::new("/home/[old] me/*")), r"//home/\[old\] me/\*");
    }
}
