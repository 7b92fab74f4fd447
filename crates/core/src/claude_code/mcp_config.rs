//! Finds this server in Claude Code's MCP configuration. The protocol does not tell a server its configured name.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::state::{get_path_variable, get_project_dir, read_text};

/// The names of the servers that may be this process, or none if no entry certainly is. `flag_values` are the
/// values of `--mcp-config`: paths or JSON.
pub(super) fn find_server_names(flag_values: &[&str]) -> Vec<String> {
    let own_command: Vec<_> = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect();
    let configs = load_configs(flag_values);
    let servers = configs.iter().filter_map(|config| config["mcpServers"].as_object()).flatten();
    let (mut names, mut is_identified) = (Vec::new(), false);
    for (name, server) in servers {
        let comparison = compare_server(server, &own_command);
        is_identified |= comparison == Comparison::Same;
        names.extend((comparison != Comparison::Different).then(|| name.clone()));
    }
    if is_identified { names } else { Vec::new() }
}

/// The objects that can have `mcpServers`: those of the command line, the user, and the project with its parents.
fn load_configs(flag_values: &[&str]) -> Vec<Value> {
    let read_json = |path: PathBuf| serde_json::from_str::<Value>(&read_text(&path).ok()??).ok();
    let project = get_project_dir();
    let mut configs: Vec<_> = project.ancestors().filter_map(|path| read_json(path.join(".mcp.json"))).collect();
    let user_directory = get_path_variable("CLAUDE_CONFIG_DIR").or_else(std::env::home_dir);
    if let Some(user_config) = user_directory.and_then(|path| read_json(path.join(".claude.json"))) {
        configs.extend(project.ancestors().map(|path| user_config["projects"][&*path.to_string_lossy()].clone()));
        configs.push(user_config);
    }
    for value in flag_values {
        configs.extend(serde_json::from_str(value).ok().or_else(|| read_json(project.join(value))));
    }
    configs
}

#[derive(Debug, PartialEq, Eq)]
enum Comparison {
    Same,
    /// The entry has variables, or mentions this program in the arguments of a launcher.
    Unknown,
    Different,
}

fn compare_server(server: &Value, own_command: &[String]) -> Comparison {
    let (Some(program), Some((own_program, own_arguments))) = (server["command"].as_str(), own_command.split_first())
    else {
        return Comparison::Different;
    };
    let own_name = Path::new(own_program).file_stem().unwrap_or_default();
    let arguments: Vec<_> = server["args"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let has_variable = program.contains("${") || arguments.iter().any(|argument| argument.contains("${"));
    let is_own_program = Path::new(program).file_stem() == Some(own_name);
    if is_own_program && arguments == own_arguments {
        Comparison::Same
    } else if (is_own_program && has_variable)
        || program.contains("${")
        || arguments.iter().any(|argument| argument.contains(&*own_name.to_string_lossy()))
    {
        Comparison::Unknown
    } else {
        Comparison::Different
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn compare_server_matches_program_name_and_arguments() {
        let own_command = ["/bin/sluice-chat", "--port", "1"].map(String::from);
        for (server, expected) in [
            (json!({ "command": "sluice-chat", "args": ["--port", "1"] }), Comparison::Same),
            (json!({ "command": "sluice-chat", "args": ["--port", "2"] }), Comparison::Different),
            (json!({ "command": "sluice-chat", "args": ["--port", "${PORT}"] }), Comparison::Unknown),
            (json!({ "command": "sh", "args": ["-c", "exec sluice-chat --port 1"] }), Comparison::Unknown),
            (json!({ "command": "node", "args": ["other.js"] }), Comparison::Different),
            (json!({ "type": "http", "url": "http://localhost" }), Comparison::Different),
        ] {
            assert_eq!(compare_server(&server, &own_command), expected, "{server}");
        }
    }
}
