//! Sluice's plugins. The binary embeds their files, and unpacks them as a local marketplace for Claude Code.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, DirEntry, include_dir};
use sluice_types::text::sanitize_line;
use tokio::process::Command;

use crate::state::{get_claude_config_dir, write_atomically};
use crate::sys::os;

static PLUGINS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../plugins");
const MARKETPLACE: &str = include_str!("../../../../.claude-plugin/marketplace.json");

pub fn format_id(platform: &str) -> String {
    format!("{platform}@sluice")
}

fn get_marketplace_directory() -> Result<PathBuf> {
    let config = get_claude_config_dir().context("home directory not found: set CLAUDE_CONFIG_DIR")?;
    Ok(std::path::absolute(config.join("channels").join("sluice-marketplace"))?)
}

/// The path in the marketplace and the content of each file under `directory`.
fn list_files(directory: &'static Dir) -> Vec<(PathBuf, &'static [u8])> {
    let list_entry = |entry: &'static DirEntry| match entry {
        DirEntry::Dir(directory) => list_files(directory),
        DirEntry::File(file) => vec![(Path::new("plugins").join(file.path()), file.contents())],
    };
    directory.entries().iter().flat_map(list_entry).collect()
}

/// Returns the marketplace's directory.
pub fn unpack_marketplace() -> Result<PathBuf> {
    let root = get_marketplace_directory()?;
    for (path, content) in
        list_files(&PLUGINS).into_iter().chain([(".claude-plugin/marketplace.json".into(), MARKETPLACE.as_bytes())])
    {
        let path = root.join(path);
        let directory = path.parent().unwrap_or(&root);
        os::create_private_dir(directory).with_context(|| format!("failed to create {}", directory.display()))?;
        write_atomically(&path, str::from_utf8(content)?)?;
    }
    Ok(root)
}

/// Whether another version of Sluice unpacked this plugin.
pub fn is_stale(platform: &str) -> bool {
    get_marketplace_directory().ok().filter(|root| root.exists()).zip(PLUGINS.get_dir(platform)).is_some_and(
        |(root, plugin)| {
            list_files(plugin)
                .into_iter()
                .any(|(path, content)| fs::read(root.join(path)).ok().as_deref() != Some(content))
        },
    )
}

/// Runs `claude plugin …`.
pub async fn run_plugin_command(claude: &Path, arguments: &[&str], operand: impl AsRef<OsStr>) -> Result<()> {
    let mut command = Command::new(claude);
    command.arg("plugin").args(arguments).arg(operand).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.with_context(|| format!("failed to run {}", claude.display()))?;
    let message = sanitize_line(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim(), 1000);
    ensure!(output.status.success(), "`claude plugin {}` failed: {message}", arguments.join(" "));
    Ok(())
}
