//! Checks for conditions that prevent Claude Code from starting this channel or listening to it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::claude_code::settings::Settings;
use crate::claude_code::{launch, plugin};
use crate::cli::channel_setup::format_binary_name;
use crate::model::health::Diagnostic;
use crate::terminal::report::DiagnosticReport;

pub fn check_claude_code(platform: &str, report: &mut DiagnosticReport) {
    let (binary, mut settings) = (format_binary_name(platform), Vec::<Settings>::new());
    report.add_check(format!("{binary} is on PATH"), check_path(&binary));
    for file in Settings::load_all() {
        match file {
            Ok(file) => settings.push(file),
            Err(error) => report.add_diagnostic(Diagnostic::error(
                format!("{error:#}"),
                "Fix the file: Claude Code can't read it either",
            )),
        }
    }
    report.add_check(
        format!("The plugin {} is enabled", plugin::format_id(platform)),
        check_plugins(platform, &binary, &settings),
    );
    report.add_check(
        "No variable turns channels off",
        launch::find_disabling_variables(&settings).into_iter().map(|variable| {
            Diagnostic::error(
                format!("{} is set, which {}", variable.name, variable.effect),
                format!("Remove it from {}, or use sluice-host, which works with it", variable.source),
            )
        }),
    );
    if let Some((file, value)) = settings.iter().rev().find_map(|file| Some((file, file.get("disableAllHooks")?)))
        && *value == true
    {
        report.add_diagnostic(Diagnostic::warning(
            format!("Hooks are off, so /{platform}:access and the plugin's other hooks do not work"),
            format!("Remove disableAllHooks from {}, or use `{binary} access`", file.path.display()),
        ));
    }
}

fn check_path(binary: &str) -> Option<Diagnostic> {
    let executable = std::env::current_exe().unwrap_or_default();
    let directory = executable.parent().unwrap_or(Path::new(".")).display();
    match which::which(binary) {
        Err(_) => Some(Diagnostic::error(
            format!("{binary} is not on PATH, so Claude Code can't start it"),
            format!("Add {directory} to PATH, in the shell that launches Claude Code"),
        )),
        Ok(found) => (fs::canonicalize(&found).ok() != fs::canonicalize(&executable).ok()).then(|| {
            Diagnostic::warning(
                format!("Claude Code would start {}, which is not this program", found.display()),
                format!("Remove that one, or put {directory} before it in PATH"),
            )
        }),
    }
}

fn check_plugins(platform: &str, binary: &str, settings: &[Settings]) -> Vec<Diagnostic> {
    let (id, setup) = (plugin::format_id(platform), format!("{binary} setup"));
    let mut enabled: BTreeMap<&str, bool> = settings.iter().flat_map(|file| file.find_plugins(platform)).collect();
    let own_diagnostic = match enabled.remove(&*id) {
        Some(true) => plugin::is_stale(platform)
            .then(|| Diagnostic::warning(format!("The plugin {id} is from another version of Sluice"), setup)),
        Some(false) => {
            Some(Diagnostic::warning(format!("The plugin {id} is disabled"), format!("claude plugin enable {id}")))
        }
        None => Some(Diagnostic::warning(format!("The plugin {id} is not installed"), setup)),
    };
    let conflicts = enabled.into_iter().filter(|&(_, is_enabled)| is_enabled).map(|(other_id, _)| {
        Diagnostic::error(
            format!("The plugin {other_id} is enabled. It has the same name as {id}, and only one of them works"),
            format!("claude plugin disable {}", shlex::try_quote(other_id).unwrap_or_default()),
        )
    });
    own_diagnostic.into_iter().chain(conflicts).collect()
}
