//! Decides which servers may deliver messages and which tools may be called. It performs no I/O.

use std::collections::BTreeSet;

use crate::settings::Settings;

pub struct Policy {
    /// The scope of the settings file that disables channels.
    disabled_by: Option<&'static str>,
    channels: BTreeSet<String>,
    /// A server must be in every list.
    allowlists: Vec<Vec<String>>,
    deny_rules: Vec<String>,
    bypass_option: Option<&'static str>,
}

/// Why a server's messages start no turn, in the order of the checks.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("channels are disabled in {0} settings")]
    ChannelsDisabled(&'static str),
    #[error("the server is not listed in --channels")]
    NotListed,
    #[error("the server is not in allowedChannelServers of managed settings")]
    NotAllowed,
    #[error("the server did not declare the claude/channel capability")]
    MissingCapability,
    #[error("denied by rule {0} in permissions.deny")]
    Denied(String),
    #[error("the agent's permission prompts are bypassed ({0})")]
    PromptsBypassed(&'static str),
}

impl Policy {
    pub fn new(channels: &[String], settings: &Settings, bypass_option: Option<&'static str>) -> Self {
        let managed = settings.managed.iter().map(|managed| ("managed", managed.channels_enabled));
        let mut scopes = managed.chain([("user", settings.user.channels_enabled)]);
        Self {
            disabled_by: scopes.find(|&(_, is_enabled)| is_enabled == Some(false)).map(|(scope, _)| scope),
            channels: channels.iter().chain(&settings.user.channels).cloned().collect(),
            allowlists: settings.managed.iter().filter_map(|managed| managed.allowed_channel_servers.clone()).collect(),
            deny_rules: settings.list_deny_rules().cloned().collect(),
            bypass_option,
        }
    }

    /// The servers in `--channels` and in the user's `channels` setting.
    pub fn channels(&self) -> &BTreeSet<String> {
        &self.channels
    }

    /// Checks that the messages of `server` may start a turn.
    pub fn check_channel(&self, server: &str, has_channel_capability: bool) -> Result<(), PolicyError> {
        Err(if let Some(scope) = self.disabled_by {
            PolicyError::ChannelsDisabled(scope)
        } else if !self.channels.contains(server) {
            PolicyError::NotListed
        } else if !self.allowlists.iter().all(|allowlist| allowlist.iter().any(|name| name == server)) {
            PolicyError::NotAllowed
        } else if !has_channel_capability {
            PolicyError::MissingCapability
        } else if let Err(error) = self.check_tool_call(server, "") {
            error
        } else if let Some(option) = self.bypass_option {
            PolicyError::PromptsBypassed(option)
        } else {
            return Ok(());
        })
    }

    /// An empty `tool` matches only the rules that deny every tool of `server`.
    pub fn check_tool_call(&self, server: &str, tool: &str) -> Result<(), PolicyError> {
        let names = [format!("mcp__{server}"), format!("mcp__{server}__{tool}")];
        let rule = self.deny_rules.iter().find(|rule| names.iter().any(|name| matches_pattern(rule.trim(), name)));
        rule.map_or(Ok(()), |rule| Err(PolicyError::Denied(rule.clone())))
    }
}

/// A `*` in `pattern` matches any substring.
fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((prefix, remainder)) = pattern.split_once('*') else { return pattern == name };
    let (infixes, suffix) = remainder.rsplit_once('*').unwrap_or(("", remainder));
    let middle = name.strip_prefix(prefix).and_then(|name| name.strip_suffix(suffix));
    middle.and_then(|name| infixes.split('*').try_fold(name, |name, infix| Some(name.split_once(infix)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn matches_by_backtracking(pattern: &str, name: &str) -> bool {
        match pattern.strip_prefix('*') {
            Some(pattern) => (0..=name.len()).any(|index| matches_by_backtracking(pattern, &name[index..])),
            None if pattern.is_empty() || name.is_empty() => pattern == name,
            None => pattern[..1] == name[..1] && matches_by_backtracking(&pattern[1..], &name[1..]),
        }
    }

    #[test]
    fn additional_managed_settings_cannot_override_system_settings() {
        let permissive = json!({
            "channelsEnabled": true,
            "allowedChannelServers": ["ci"],
            "mcpServers": { "ci": { "command": "additional" } },
        });
        let create_settings = |system| {
            let mut settings = Settings::default();
            settings.managed.extend([permissive.clone(), system].map(|file| serde_json::from_value(file).unwrap()));
            settings
        };
        for (system, expected) in [
            (json!({}), Ok(())),
            (json!({ "channelsEnabled": false }), Err(PolicyError::ChannelsDisabled("managed"))),
            (json!({ "allowedChannelServers": [] }), Err(PolicyError::NotAllowed)),
        ] {
            assert_eq!(Policy::new(&["ci".into()], &create_settings(system), None).check_channel("ci", true), expected);
        }
        let servers = create_settings(json!({ "mcpServers": { "ci": { "command": "system" } } })).into_servers();
        assert_eq!(servers["ci"].command.as_deref(), Some("system"));
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn matches_pattern_agrees_with_backtracking(pattern in "[ab*]{0,6}", name in "[ab]{0,6}") {
            prop_assert_eq!(matches_pattern(&pattern, &name), matches_by_backtracking(&pattern, &name));
        }
    }
}
