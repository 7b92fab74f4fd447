//! Prints diagnostics in a form that is safe to paste into a bug report.

use std::fmt::Display;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use serde::Serialize;
use sluice_types::text::sanitize_line;

use crate::model::health::{Diagnostic, Problem};
use crate::print_line;
use crate::terminal::style::{BOLD, DIM, ERROR, SUCCESS, WARNING};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    AllChecks,
    FailedChecks,
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum CheckStatus {
    Ok,
    Warning,
    Error,
}

/// The field names are keys of `doctor --json`.
#[derive(Serialize)]
pub(crate) struct Check {
    section: &'static str,
    status: CheckStatus,
    message: String,
    fix: Option<String>,
}

pub struct DiagnosticReport {
    output: Output,
    downgrades_errors: bool,
    section: &'static str,
    diagnostics: Vec<Diagnostic>,
    checks: Vec<Check>,
}

impl DiagnosticReport {
    pub(crate) fn new() -> Self {
        let (diagnostics, checks) = Default::default();
        Self { output: Output::AllChecks, downgrades_errors: false, section: "", diagnostics, checks }
    }

    /// For `setup`, which prints only errors and warnings.
    pub(crate) fn without_passes() -> Self {
        Self { output: Output::FailedChecks, ..Self::new() }
    }

    /// For `doctor --json`, which prints the result of [`Self::get_checks`].
    pub(crate) fn without_output() -> Self {
        Self { output: Output::Nothing, ..Self::new() }
    }

    pub(crate) fn get_checks(&self) -> &[Check] {
        &self.checks
    }

    pub(crate) fn add_heading(&mut self, heading: &'static str) {
        self.section = heading;
        if self.output != Output::Nothing {
            print_line!("\n{BOLD}{heading}{BOLD:#}");
        }
    }

    pub fn add_pass(&mut self, message: impl Display) {
        if self.output != Output::FailedChecks {
            self.record_check(CheckStatus::Ok, &message.to_string(), "");
        }
    }

    fn record_check(&mut self, status: CheckStatus, message: &str, suggestion: &str) {
        let (message, fix) =
            (sanitize_message(message), (!suggestion.is_empty()).then(|| sanitize_message(suggestion)));
        if self.output != Output::Nothing {
            let (style, label) = match status {
                CheckStatus::Ok => (SUCCESS, "ok:"),
                CheckStatus::Warning => (WARNING, "warning:"),
                CheckStatus::Error => (ERROR, "error:"),
            };
            print_line!("  {style}{label:<8}{style:#} {message}");
            fix.iter().for_each(|fix| print_line!("           {DIM}fix:{DIM:#} {fix}"));
        }
        self.checks.push(Check { section: self.section, status, message, fix });
    }

    /// Runs `checks`, and reports their errors as warnings.
    pub(crate) fn report_as_warnings(&mut self, checks: impl FnOnce(&mut Self)) {
        self.downgrades_errors = true;
        checks(self);
        self.downgrades_errors = false;
    }

    pub fn add_diagnostic(&mut self, mut diagnostic: Diagnostic) {
        diagnostic.is_error &= !self.downgrades_errors;
        let status = if diagnostic.is_error { CheckStatus::Error } else { CheckStatus::Warning };
        self.record_check(status, &diagnostic.message, &diagnostic.suggestion);
        self.diagnostics.push(diagnostic);
    }

    /// Prints `diagnostics`, or `pass_message` if there are none.
    pub fn add_check(&mut self, pass_message: impl Display, diagnostics: impl IntoIterator<Item = Diagnostic>) {
        let previous_count = self.diagnostics.len();
        diagnostics.into_iter().for_each(|diagnostic| self.add_diagnostic(diagnostic));
        if self.diagnostics.len() == previous_count {
            self.add_pass(pass_message);
        }
    }

    /// Prints `problem` as an error, unless an error with its code or an identical error was already printed.
    pub(crate) fn add_problem(&mut self, Problem { code, message }: &Problem) {
        if !self.iterate_errors().any(|error| error.code == Some(*code) || error.message == *message) {
            // The message includes the suggested fix. With no code, this hides no problem of another process.
            self.add_diagnostic(Diagnostic::error(message, ""));
        }
    }

    pub(crate) fn iterate_errors(&self) -> impl Iterator<Item = &Diagnostic> {
        self.diagnostics.iter().filter(|diagnostic| diagnostic.is_error)
    }
}

fn get_home_directory() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.parent().is_some())
}

/// Returns one line, with `~` for the home directory, whose path contains the user name.
fn sanitize_message(message: &str) -> String {
    let line = sanitize_line(message, 1000);
    let Some(home) = get_home_directory() else { return line };
    [MAIN_SEPARATOR, ' ']
        .iter()
        .fold(line, |line, suffix| line.replace(&format!("{}{suffix}", home.display()), &format!("~{suffix}")))
}

/// Quotes `path` for a suggested command. The `~` stays outside the quotes, so that a shell expands it.
pub(crate) fn quote_shell_path(path: &Path) -> String {
    let relative_path = get_home_directory().and_then(|home| path.strip_prefix(home).ok());
    let (prefix, path) = relative_path.map_or(("", path), |relative_path| ("~/", relative_path));
    format!("{prefix}{}", shlex::try_quote(&path.to_string_lossy()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::health::HealthComponent::{Access, Options, Receiving};

    #[test]
    fn add_problem_skips_only_reported_codes_and_identical_errors() {
        let mut report = DiagnosticReport::without_passes();
        report.add_diagnostic(Diagnostic::error("a", "").with_code(Receiving));
        report.add_diagnostic(Diagnostic::warning("b", "").with_code(Access));
        for (code, message) in [(Receiving, "c"), (Access, "d"), (Options, "e"), (Options, "e"), (Options, "f")] {
            report.add_problem(&Problem::new(code, message));
        }
        assert_eq!(report.iterate_errors().map(|error| &*error.message).collect::<Vec<_>>(), ["a", "d", "e", "f"]);
    }
}
