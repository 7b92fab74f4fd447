//! Simulates Claude Code for `setup` and `doctor`. `cargo xtask e2e` tests the real program.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::Value;

use super::test_env::TestEnv;

impl TestEnv {
    /// Sets `PATH` to a directory with the binary and a `claude` stub that records its arguments.
    pub fn install_on_path(&mut self) {
        let bin_directory = self.ensure_directory("bin");
        symlink(&self.binary, bin_directory.join(self.binary.file_name().unwrap())).unwrap();
        symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/claude.sh"), bin_directory.join("claude")).unwrap();
        self.set_env("PATH", bin_directory.display());
    }

    pub fn read_claude_calls(&self) -> Vec<String> {
        let calls = fs::read_to_string(self.ensure_directory("home").join("claude-calls")).unwrap_or_default();
        calls.lines().map(str::to_owned).collect()
    }

    pub fn get_claude_settings_path(&self) -> PathBuf {
        self.ensure_directory("home/.claude").join("settings.json")
    }

    pub fn read_claude_settings(&self) -> Value {
        serde_json::from_slice(&fs::read(self.get_claude_settings_path()).unwrap()).unwrap()
    }

    pub fn write_claude_settings(&self, settings: impl ToString) {
        fs::write(self.get_claude_settings_path(), settings.to_string()).unwrap();
    }

    /// Runs `doctor`, asserts that it reports `expected_error_count` errors, and returns its output.
    pub async fn run_doctor(&self, expected_error_count: usize) -> String {
        let output = self.try_run(&["doctor"]).await;
        let error_count = output.stdout.lines().filter(|line| line.starts_with("  error")).count();
        assert_eq!(
            (error_count, output.code),
            (expected_error_count, Some((expected_error_count > 0).into())),
            "{}{}",
            output.stdout,
            output.stderr
        );
        let report = output.stdout + &output.stderr;
        assert!(!report.contains('\x1b') && !report.contains(sluice_fakes::SECRET_MARKER), "{report}");
        report
    }

    /// Runs `command` through the `UserPromptExpansion` hook, and returns the text shown to the user.
    pub async fn run_slash_command(&self, command: &str, arguments: &str) -> String {
        let input = serde_json::json!({ "hook_event_name": "UserPromptExpansion", "command_name": command, "command_args": arguments });
        let response: Value =
            serde_json::from_str(&self.run_with_input(&["hook"], input.to_string()).await.stdout).unwrap();
        assert_eq!(response["decision"], "block");
        response["reason"].as_str().unwrap().to_owned()
    }
}
