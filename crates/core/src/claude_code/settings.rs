//! One of Claude Code's settings files.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value};

use crate::state::{get_claude_config_dir, get_project_dir, read_text, write_atomically};
use crate::sys::os;

/// Its `env` may contain secrets, so it has no `Debug`.
pub struct Settings {
    pub path: PathBuf,
    content: Map<String, Value>,
}

impl Settings {
    pub fn load_user() -> Result<Self> {
        Self::read(
            get_claude_config_dir().context("home directory not found: set CLAUDE_CONFIG_DIR")?.join("settings.json"),
        )
    }

    /// The user's and the project's settings, in order of increasing precedence.
    pub fn load_all() -> [Result<Self>; 3] {
        let project = get_project_dir().join(".claude");
        [Self::load_user(), Self::read(project.join("settings.json")), Self::read(project.join("settings.local.json"))]
    }

    fn read(path: PathBuf) -> Result<Self> {
        let text = read_text(&path)?.filter(|text| !text.trim().is_empty());
        match serde_json::from_str(text.as_deref().unwrap_or("{}")) {
            Ok(Value::Object(content)) => Ok(Self { path, content }),
            Ok(_) => Err(anyhow!("failed to parse {}: expected a JSON object", path.display())),
            Err(error) => Err(anyhow!("failed to parse {}: {error}", path.display())),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.content.get(key)
    }

    /// A variable that the file sets for every session.
    pub fn get_variable(&self, name: &str) -> Option<String> {
        let value = self.get("env")?.get(name)?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    /// The file's plugins named `name`, as `NAME@MARKETPLACE`, and whether each is enabled.
    pub fn find_plugins(&self, name: &str) -> impl Iterator<Item = (&str, bool)> {
        let plugins = self.get("enabledPlugins").and_then(Value::as_object).into_iter().flatten();
        plugins
            .filter(move |(id, _)| id.split('@').next() == Some(name))
            .map(|(id, enabled)| (&**id, *enabled != false))
    }

    /// Adds a rule to `permissions.allow` or `permissions.deny`. Returns false if it already exists.
    pub fn add_rule(&mut self, list: &str, rule: &str) -> Result<bool> {
        let permissions = self.content.entry("permissions").or_insert(Map::new().into()).as_object_mut();
        let rules = permissions.and_then(|lists| lists.entry(list).or_insert(Value::Array(Vec::new())).as_array_mut());
        let rules = rules
            .with_context(|| format!("failed to update {}: permissions.{list} is not an array", self.path.display()))?;
        let is_new = !rules.iter().any(|existing| existing == rule);
        rules.extend(is_new.then(|| rule.into()));
        Ok(is_new)
    }

    pub fn save(&self) -> Result<()> {
        if let Some(directory) = self.path.parent().filter(|directory| !directory.exists()) {
            os::create_private_dir(directory).with_context(|| format!("failed to create {}", directory.display()))?;
        }
        write_atomically(&self.path, &(serde_json::to_string_pretty(&self.content)? + "\n"))
    }
}
