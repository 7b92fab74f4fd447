//! The names and the syntax of chat commands. No I/O.

/// A command, as `help` and a platform's native menu list it.
#[derive(Clone, Copy, Debug)]
pub struct CommandInfo {
    /// Lower-case ASCII letters, without a prefix.
    pub name: &'static str,
    /// At most 100 characters.
    pub description: &'static str,
}

pub const COMMANDS: &[CommandInfo] = &[
    CommandInfo { name: "status", description: "Show the sessions and the queue" },
    CommandInfo { name: "stop", description: "End the running turn" },
    CommandInfo { name: "sessions", description: "Choose a session" },
    CommandInfo { name: "use", description: "Bind this chat to the project of the session NAME" },
    CommandInfo { name: "unbind", description: "Remove this chat's binding" },
    CommandInfo { name: "permissions", description: "List and revoke what is allowed for a session" },
    CommandInfo { name: "new", description: "Start a new conversation (sluice-host)" },
    CommandInfo { name: "compact", description: "Summarize the conversation to free context (sluice-host)" },
    CommandInfo { name: "model", description: "Show or select the model (sluice-host)" },
    CommandInfo { name: "mode", description: "Show or select the permission mode (sluice-host)" },
    CommandInfo { name: "resume", description: "Return to an earlier conversation (sluice-host)" },
    CommandInfo { name: "project", description: "Show or select the project (sluice-host)" },
    CommandInfo { name: "help", description: "List the commands" },
];

const MAX_NAME_LENGTH: usize = 64;

#[derive(Debug, PartialEq, Eq)]
pub enum ChatCommand {
    Help,
    Status,
    Sessions,
    Use(String),
    Unbind,
    ListGrants,
    /// `None` revokes all grants.
    RevokeGrants(Option<i64>),
    /// A command that the chat's session executes.
    Forward {
        name: String,
        arguments: String,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum ParsedText<'a> {
    Command(ChatCommand),
    /// Text that starts with this unknown command name. The agent may have such a command.
    AgentCommand(&'a str),
    Text,
}

/// The whole of `text` must be the command: `/status of the build?` goes to the model.
pub fn parse_command(text: &str) -> ParsedText<'_> {
    let Some(text) = text.strip_prefix(['/', '!']) else { return ParsedText::Text };
    let (name, arguments) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let (lowercase_name, arguments) = (name.to_ascii_lowercase(), arguments.trim());
    let is_name = !arguments.contains('\n') && arguments.chars().count() <= MAX_NAME_LENGTH;
    let forward = |name: &str| ChatCommand::Forward { name: name.into(), arguments: arguments.into() };
    ParsedText::Command(match (&*lowercase_name, arguments) {
        ("start" | "help", "") => ChatCommand::Help,
        ("status", "") => ChatCommand::Status,
        ("sessions" | "use", "") => ChatCommand::Sessions,
        ("use", _) if is_name => ChatCommand::Use(arguments.into()),
        ("unbind", "") => ChatCommand::Unbind,
        ("permissions", _) if is_name => parse_revocation(arguments).unwrap_or(ChatCommand::ListGrants),
        ("new" | "clear", "") => forward("new"),
        (name @ ("stop" | "continue"), "") | (name @ "compact", _) => forward(name),
        (name @ ("model" | "mode" | "resume" | "project"), _) if is_name => forward(name),
        // An agent's command of the same name would bypass Sluice's own.
        ("start" | "clear" | "continue", _) => return ParsedText::Text,
        _ if COMMANDS.iter().any(|command| command.name == lowercase_name) => return ParsedText::Text,
        // The skills of a channel's plugin show and change its access rules, so a chat must not run them.
        _ if matches!(lowercase_name.rsplit_once(':'), Some((_, "access" | "configure"))) => return ParsedText::Text,
        _ if is_agent_command_name(name) => return ParsedText::AgentCommand(name),
        _ => return ParsedText::Text,
    })
}

fn parse_revocation(arguments: &str) -> Option<ChatCommand> {
    match arguments.to_ascii_lowercase().strip_prefix("revoke")?.trim() {
        "all" => Some(ChatCommand::RevokeGrants(None)),
        id => Some(ChatCommand::RevokeGrants(Some(id.parse().ok()?))),
    }
}

fn is_agent_command_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LENGTH
        && name.starts_with(|character: char| character.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-:.".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_command_accepts_every_listed_command() {
        for CommandInfo { name, description } in COMMANDS {
            assert!(matches!(parse_command(&format!("/{name}")), ParsedText::Command(_)), "{name}");
            assert!(description.len() <= 100, "{name}");
        }
    }

    #[test]
    fn parse_command_returns_text_for_access_skills() {
        for text in ["/telegram:access set approvers 2", "!Slack:ACCESS allow U2", "/webhook:configure"] {
            assert_eq!(parse_command(text), ParsedText::Text, "{text}");
        }
    }

    #[test]
    fn parse_command_separates_agent_commands_from_text() {
        assert_eq!(parse_command("/Plugin:review-pr 12"), ParsedText::AgentCommand("Plugin:review-pr"));
        for text in ["/status of the build?", "/clear the cache", "/etc/hosts is wrong", "!!!", "/", "/ x"] {
            assert_eq!(parse_command(text), ParsedText::Text, "{text}");
        }
    }
}
