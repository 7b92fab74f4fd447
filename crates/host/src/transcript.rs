//! Terminal output. Any of it may contain untrusted text, so control characters are replaced.

use std::io::{self, Write};

use sluice_types::text::{is_control_or_bidi, sanitize_line};
use tokio::io::AsyncRead;

use crate::lines::LineReader;

const MAX_LINE_LENGTH: usize = 2000;

/// Formats and prints one status line of the host.
macro_rules! print_status {
    ($($arguments:tt)*) => { $crate::transcript::print_line(&format!($($arguments)*)) };
}
pub(crate) use print_status;

pub fn print_line(text: &str) {
    print_text(&sanitize_line(text, MAX_LINE_LENGTH));
}

/// Ignores write errors, so that turns continue after stdout has closed.
pub fn print_text(text: &str) {
    let is_unsafe = |character| is_control_or_bidi(character) && !matches!(character, '\n' | '\t');
    let _ = writeln!(io::stdout(), "{}", text.replace(is_unsafe, " "));
}

/// Prefixes each line, so that the output of a command or tool cannot imitate a message or a status line.
pub fn print_quoted(text: &str) {
    text.lines().for_each(|line| print_text(&format!("> {line}")));
}

pub fn print_to_stderr(text: &str) {
    let _ = writeln!(io::stderr(), "{}", sanitize_line(text, MAX_LINE_LENGTH));
}

/// Copies each line of a child's `stderr` to the host's stderr, prefixed with `name`.
pub async fn forward_stderr(name: String, stderr: impl AsyncRead + Unpin) {
    let mut lines = LineReader::new(stderr, MAX_LINE_LENGTH);
    while let Some(line) = lines.read_line().await {
        print_to_stderr(&format!("[{name}] {}", String::from_utf8_lossy(&line.prefix)));
    }
}
