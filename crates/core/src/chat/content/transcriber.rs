//! Transcribes voice notes with the user's command.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncReadExt;

use crate::chat::model::profile::Credential;
use crate::state::env::Env;

const COMMAND_VARIABLE: &str = "SLUICE_TRANSCRIBE_COMMAND";
const MAX_TRANSCRIPT_BYTES: u64 = 1 << 20;

pub struct Transcriber {
    command_line: Vec<String>,
    /// Removed from the command's environment.
    credentials: &'static [Credential],
}

impl Transcriber {
    pub fn from_env(env: &Env, credentials: &'static [Credential]) -> Result<Option<Self>> {
        let Some(line) = env.get(COMMAND_VARIABLE) else { return Ok(None) };
        let command_line = shlex::split(&line).with_context(|| format!("{COMMAND_VARIABLE} has an unclosed quote"))?;
        Ok(Some(Self { command_line, credentials }))
    }

    /// Runs the command without a shell. `audio_path` replaces `{}`, or else is the last argument.
    pub async fn transcribe_file(&self, audio_path: &Path) -> Result<String> {
        let (program, arguments) = self.command_line.split_first().context("the command is empty")?;
        let mut command = tokio::process::Command::new(program);
        command.args(arguments.iter().map(|argument| argument.replace("{}", &audio_path.to_string_lossy())));
        command.args(arguments.iter().all(|argument| !argument.contains("{}")).then_some(audio_path));
        for credential in self.credentials {
            command.env_remove(credential.variable);
        }
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child = child.with_context(|| format!("failed to run the program in {COMMAND_VARIABLE}"))?;
        let mut output = Vec::new();
        child.stdout.take().context("stdout is not piped")?.take(MAX_TRANSCRIPT_BYTES).read_to_end(&mut output).await?;
        let status = child.wait().await?;
        ensure!(status.success(), "{COMMAND_VARIABLE} ended with {status}");
        Ok(encoding_rs::UTF_8.decode(&output).0.trim().to_owned())
    }
}
