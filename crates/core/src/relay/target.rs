//! The chat that a sender's turns are shown in.

use std::fmt;
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// Written as `PLATFORM:CHAT_ID`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ReplyTarget {
    /// Lower-case ASCII letters and digits, because it becomes part of a program name and a path.
    pub platform: String,
    pub chat_id: String,
}

impl ReplyTarget {
    /// Checks that the platform's access rules admit the chat, and resolves a paired user's ID to their direct chat.
    /// Only the platform's own binary can do either, so this runs it and blocks.
    pub fn verify(&self) -> Result<Self> {
        let name = format!("sluice-{}", self.platform);
        let own_directory = std::env::current_exe()?.parent().map(ToOwned::to_owned);
        let program = which::which_in(&name, own_directory, ".").or_else(|_| which::which(&name));
        let program = program.ok().with_context(|| format!("failed to check {self}: {name} is not installed"))?;
        let output = Command::new(program)
            .args(["send", "--check", &format!("--chat-id={}", self.chat_id)])
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("failed to run {name}"))?;
        let error = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{self} can't receive replies: {}",
            error.trim().trim_start_matches("error: ")
        );
        Ok(Self { platform: self.platform.clone(), chat_id: String::from_utf8_lossy(&output.stdout).trim().into() })
    }
}

impl FromStr for ReplyTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (platform, chat_id) = text.split_once(':').unwrap_or_default();
        let (platform, chat_id) = (platform.trim().to_ascii_lowercase(), chat_id.trim().to_owned());
        if platform.is_empty() || chat_id.is_empty() || !platform.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(format!("invalid reply target {text:?}: expected PLATFORM:CHAT_ID, such as telegram:12345"));
        }
        Ok(Self { platform, chat_id })
    }
}

impl fmt::Display for ReplyTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.platform, self.chat_id)
    }
}

impl TryFrom<String> for ReplyTarget {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ReplyTarget> for String {
    fn from(target: ReplyTarget) -> Self {
        target.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_keeps_the_thread_and_rejects_paths_as_platforms() {
        assert_eq!(" Slack: C1:17.5 ".parse::<ReplyTarget>().map(String::from).as_deref(), Ok("slack:C1:17.5"));
        for text in ["", "telegram", "telegram:", ":1", "../telegram:1"] {
            assert!(text.parse::<ReplyTarget>().is_err(), "{text}");
        }
    }
}
