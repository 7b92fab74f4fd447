//! Resolves server names to commands.

use std::collections::{BTreeMap, BTreeSet};
use std::env::consts::EXE_SUFFIX;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use crate::settings::ServerDefinition;
use crate::transcript::print_status;

/// Sluice's servers, each with the flag that enables its `reply` tool.
const BUILT_IN_SERVERS: [(&str, Option<&str>); 5] =
    [("webhook", Some("--enable-reply")), ("telegram", None), ("discord", None), ("slack", None), ("web", None)];

pub struct ServerCommand {
    pub path: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
}

/// Resolves every server in `channels` or `definitions`. A server that is only defined runs for its tools.
pub fn resolve_servers(
    channels: &BTreeSet<String>,
    mut definitions: BTreeMap<String, ServerDefinition>,
) -> Result<BTreeMap<String, ServerCommand>> {
    for name in channels {
        definitions.entry(name.clone()).or_default();
    }
    let mut commands = BTreeMap::new();
    for (name, definition) in definitions {
        match resolve_command(&name, definition) {
            Ok(command) => drop(commands.insert(name, command)),
            Err(error) if channels.contains(&name) => bail!("invalid channel '{name}': {error}"),
            Err(error) => print_status!("Skipped '{name}': {error}"),
        }
    }
    ensure!(!commands.is_empty(), "no server is configured. Specify one, for example --channels webhook");
    Ok(commands)
}

fn resolve_command(name: &str, definition: ServerDefinition) -> Result<ServerCommand> {
    let ServerDefinition { command, mut args, env, url } = definition;
    let path = match (command, BUILT_IN_SERVERS.iter().find(|(built_in_name, _)| *built_in_name == name)) {
        (Some(command), _) => command.into(),
        (None, _) if url.is_some() => bail!("the definition has a url, but only stdio servers are supported"),
        (None, Some((_, reply_flag))) => {
            args.extend(reply_flag.filter(|flag| !args.iter().any(|arg| arg == flag)).map(String::from));
            let file_name = format!("sluice-{name}{EXE_SUFFIX}");
            let sibling_path = std::env::current_exe().ok().map(|host_path| host_path.with_file_name(&file_name));
            sibling_path.filter(|path| path.is_file()).unwrap_or_else(|| file_name.into())
        }
        (None, None) => bail!(
            "not a built-in server ({}), and mcpServers in --mcp-config or ~/.sluice/settings.json defines no command \
             for it",
            BUILT_IN_SERVERS.map(|(name, _)| name).join(", ")
        ),
    };
    Ok(ServerCommand { path, args, env })
}
