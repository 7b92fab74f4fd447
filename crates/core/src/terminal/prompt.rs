//! Interactive prompts and spinners. Both write to stderr.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish};

use crate::terminal::style::{BOLD, DIM};

pub struct Prompter {
    pub(crate) is_interactive: bool,
}

impl Prompter {
    /// False under `--yes`.
    pub fn is_interactive(&self) -> bool {
        self.is_interactive
    }

    /// With `--yes`, returns `default` without prompting.
    pub async fn confirm(&self, question: &str, default: bool) -> Result<bool> {
        let choices = if default { "[Y/n]" } else { "[y/N]" };
        if !self.is_interactive {
            return Ok(default);
        }
        loop {
            match &*self.read_line(&format!("{question} {DIM}{choices}{DIM:#}")).await?.to_lowercase() {
                "y" | "yes" => return Ok(true),
                "n" | "no" => return Ok(false),
                "" => return Ok(default),
                _ => {}
            }
        }
    }

    pub async fn read_line(&self, question: &str) -> Result<String> {
        print_question(question)?;
        let line = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
        Ok(line.ok_or(Interrupted)?.context("failed to read the answer")?.trim().to_owned())
    }

    /// Reads a line with echo disabled.
    pub fn read_secret(&self, question: &str) -> Result<String> {
        print_question(question)?;
        console::Term::stderr().read_secure_line().context("failed to read from the terminal")
    }
}

fn print_question(question: &str) -> io::Result<()> {
    write!(anstream::stderr(), "{BOLD}?{BOLD:#} {question} ")
}

/// Shows a spinner until the result is dropped, if stderr is a terminal.
pub(crate) fn start_spinner(message: impl Into<String>) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message.into()).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// The user pressed Ctrl-C, and incomplete changes were rolled back.
#[derive(Debug, thiserror::Error)]
#[error("interrupted. Run the command again to continue")]
pub(crate) struct Interrupted;
