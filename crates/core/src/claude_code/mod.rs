//! Claude Code's launch flags, settings, permission rules and plugins.

pub mod hooks;
pub mod launch;
mod mcp_config;
pub mod permission_rules;
pub mod plugin;
pub mod session_file;
pub mod settings;

use crate::claude_code::launch::DEVELOPMENT_FLAG;

pub fn format_launch_command(platform: &str) -> String {
    format!("claude {DEVELOPMENT_FLAG} plugin:{}", plugin::format_id(platform))
}
