//! The sandbox's tmux session, which provides a terminal for an interactive program.

use anyhow::Result;

use super::assertions::wait_for_text;
use super::sandbox::Sandbox;

pub async fn start_session(sandbox: &Sandbox, shell_command: &str) -> Result<()> {
    // `remain-on-exit` keeps the output of a program that fails at startup.
    let config = sandbox.write_file("tmux.conf", "set -g remain-on-exit on\nset -g default-shell /bin/sh\n")?;
    sandbox.run("tmux", &["-f", &config, "new-session", "-d", "-x", "160", "-y", "50", shell_command]).await.map(drop)
}

pub async fn capture_screen(sandbox: &Sandbox) -> Result<String> {
    sandbox.run("tmux", &["capture-pane", "-p"]).await
}

pub async fn wait_for_screen_text(sandbox: &Sandbox, expected: &str) -> Result<()> {
    wait_for_text(expected, async || capture_screen(sandbox).await).await.map(drop)
}

/// Types `line`, waits until the screen contains `expected_echo`, and presses Enter.
pub async fn submit_line(sandbox: &Sandbox, line: &str, expected_echo: &str) -> Result<()> {
    sandbox.run("tmux", &["send-keys", "-l", line]).await?;
    wait_for_screen_text(sandbox, expected_echo).await?;
    sandbox.run("tmux", &["send-keys", "Enter"]).await.map(drop)
}
