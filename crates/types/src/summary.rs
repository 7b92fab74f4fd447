//! The summary of a tool call that a chat may see.

use std::path::{Component, Path};

/// Returns `file_path` relative to `project_directory` if it is inside, else `description`. Either may be empty.
pub fn summarize_tool_call(
    tool_name: &str,
    description: &str,
    file_path: &Path,
    project_directory: &Path,
) -> Option<String> {
    // The fields of an MCP tool can mean anything: a `description` may be the body of a document.
    if tool_name.starts_with("mcp__") {
        return None;
    }
    let path = file_path.strip_prefix(project_directory).ok();
    let path =
        path.filter(|path| path.file_name().is_some() && !path.components().any(|it| it == Component::ParentDir));
    Some(path.map_or_else(|| description.into(), |path| path.display().to_string())).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summarize_tool_call_shows_only_paths_inside_project() {
        for (tool_name, description, path, expected) in [
            ("Read", "", "/p/src/a.rs", Some("src/a.rs")),
            ("Read", "", "/p/../secret", None),
            ("Read", "", "/private/a", None),
            ("Bash", "List files", "/p", Some("List files")),
            ("mcp__docs__create", "The whole document", "", None),
        ] {
            assert_eq!(summarize_tool_call(tool_name, description, path.as_ref(), "/p".as_ref()).as_deref(), expected);
        }
    }
}
