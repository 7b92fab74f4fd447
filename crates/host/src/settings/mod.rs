//! The settings files. Each scope has its own type, with only the keys that the scope supports.

mod file;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::os;
use crate::transcript::print_status;
use file::Object;

const SHARED_SETTINGS_PATH: &str = ".sluice/settings.json";
const LOCAL_SETTINGS_PATH: &str = ".sluice/settings.local.json";

#[derive(Default)]
pub struct Settings {
    /// The restrictions of every file apply. The system's file is last.
    pub managed: Vec<ManagedSettings>,
    pub user: UserSettings,
    projects: Vec<ProjectSettings>,
    config: McpConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ManagedSettings {
    pub channels_enabled: Option<bool>,
    pub allowed_channel_servers: Option<Vec<String>>,
    mcp_servers: Servers,
    permissions: Object<Permissions>,
    #[serde(flatten)]
    unknown_keys: UnknownKeys,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UserSettings {
    pub channels_enabled: Option<bool>,
    pub channels: Vec<String>,
    /// The directories that `/project` can select, by name.
    pub projects: BTreeMap<String, PathBuf>,
    mcp_servers: Servers,
    permissions: Object<Permissions>,
    #[serde(flatten)]
    unknown_keys: UnknownKeys,
}

/// These files come with a cloned repository, so they can only add deny rules.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ProjectSettings {
    permissions: Object<Permissions>,
    #[serde(flatten)]
    unknown_keys: UnknownKeys,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct McpConfig {
    mcp_servers: Servers,
    #[serde(flatten)]
    unknown_keys: UnknownKeys,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Permissions {
    deny: Vec<String>,
}

/// The keys that this scope does not support.
type UnknownKeys = BTreeMap<String, IgnoredAny>;
type Servers = BTreeMap<String, Object<ServerDefinition>>;

/// An entry of `mcpServers`. Its `env` may contain secrets, so it has no `Debug`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ServerDefinition {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub url: Option<IgnoredAny>,
}

impl Settings {
    pub fn load(
        project_directory: &Path,
        mcp_config: Option<&Path>,
        additional_managed: Option<&Path>,
    ) -> Result<Self> {
        let mut settings = Self::default();
        settings.managed.extend(additional_managed.map(file::read_json).transpose()?);
        settings.managed.push(file::read_json_if_present(os::MANAGED_SETTINGS_PATH.as_ref())?);
        settings.config = mcp_config.map(file::read_json).transpose()?.unwrap_or_default();

        // With a relative home directory, the project's file would be read as the user's.
        let home = std::env::home_dir().filter(|home| home.is_absolute());
        if let Some(home) = &home {
            settings.user = file::read_json_if_present(&home.join(SHARED_SETTINGS_PATH))?;
        }
        for (name, directory) in &mut settings.user.projects {
            if let (Some(home), Ok(suffix)) = (&home, directory.strip_prefix("~")) {
                *directory = home.join(suffix);
            }
            ensure!(directory.is_absolute(), "projects.{name} in ~/{SHARED_SETTINGS_PATH} must be an absolute path");
            *directory = directory.canonicalize().unwrap_or_else(|_| directory.clone());
        }
        for managed in &settings.managed {
            let hint = "the supported keys are channelsEnabled, allowedChannelServers, mcpServers and permissions";
            report_unknown_keys(&managed.unknown_keys, "managed settings", hint);
        }
        let hint = "the supported keys are channelsEnabled, channels, projects, mcpServers and permissions";
        report_unknown_keys(&settings.user.unknown_keys, "user settings", hint);
        report_unknown_keys(&settings.config.unknown_keys, "--mcp-config", "the only supported key is mcpServers");

        let is_home_directory =
            home.and_then(|home| home.canonicalize().ok()).is_some_and(|home| home == project_directory);
        for name in (!is_home_directory).then_some(SHARED_SETTINGS_PATH).into_iter().chain([LOCAL_SETTINGS_PATH]) {
            let project: ProjectSettings = file::read_json_if_present(&project_directory.join(name))?;
            report_unknown_keys(&project.unknown_keys, name, "project settings support only permissions.deny");
            settings.projects.push(project);
        }
        Ok(settings)
    }

    pub fn list_deny_rules(&self) -> impl Iterator<Item = &String> {
        let managed = self.managed.iter().map(|managed| &managed.permissions);
        let projects = self.projects.iter().map(|project| &project.permissions);
        managed.chain([&self.user.permissions]).chain(projects).flat_map(|Object(permissions)| &permissions.deny)
    }

    /// For definitions with the same name, the precedence is managed settings, `--mcp-config`, user settings.
    pub fn into_servers(self) -> BTreeMap<String, ServerDefinition> {
        let managed = self.managed.into_iter().map(|managed| managed.mcp_servers);
        let mut servers = BTreeMap::new();
        for file in [self.user.mcp_servers, self.config.mcp_servers].into_iter().chain(managed) {
            servers.extend(file.into_iter().map(|(name, Object(definition))| (name, definition)));
        }
        servers
    }
}

/// Without a warning, a restriction that is misspelled or in the wrong file would appear to be enforced.
fn report_unknown_keys(unknown_keys: &UnknownKeys, file: &str, hint: &str) {
    unknown_keys
        .keys()
        .filter(|key| *key != "$schema")
        .for_each(|key| print_status!("Ignored \"{key}\" in {file}: {hint}"));
}
