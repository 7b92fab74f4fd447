//! Scripted agents that speak Claude Code's stream-json protocol and ACP. `script.rs` lists what a message can ask.
//!
//! An agent is the current program, started again by a shell script that [`install_agents`] writes. Files in `HOME`
//! control it: it is not logged in if `logged-out` exists, and it exits at once if `broken` does.

mod acp;
mod claude;
mod script;
mod session;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use session::{Session, get_home_path};

const KIND_VARIABLE: &str = "SCRIPTED_AGENT";
const ARGUMENTS_VARIABLE: &str = "SCRIPTED_AGENT_ARGUMENTS";

/// Writes the programs `claude`, `acp-agent` and `demo-agent` into `directory`. Each starts the current program with
/// `entry_arguments`, which must make it call [`serve_if_requested`].
pub fn install_agents(directory: &Path, entry_arguments: &[&str]) {
    fs::create_dir_all(directory).unwrap();
    let (executable, arguments) = (std::env::current_exe().unwrap(), entry_arguments.join(" "));
    let executable = executable.to_str().unwrap().replace('\'', r"'\''");
    for name in ["claude", "acp-agent", "demo-agent"] {
        // The protocol moves to descriptor 3, because a test harness prints to stdout.
        let script = format!(
            "#!/bin/sh\n{KIND_VARIABLE}={name} {ARGUMENTS_VARIABLE}=\"$*\" exec '{executable}' {arguments} 3>&1 >/dev/null\n"
        );
        // Another process writes the file: a descriptor that a concurrent fork inherited would make it fail to execute.
        let mut command = Command::new("sh");
        command.args(["-c", r#"printf %s "$1" >"$2" && chmod +x "$2""#, "sh", &script]).arg(directory.join(name));
        assert!(command.stdin(Stdio::null()).status().unwrap().success(), "failed to write {name}");
    }
}

/// In a process that one of the installed programs started, runs that agent and exits. Otherwise it returns.
pub fn serve_if_requested() {
    let Ok(kind) = std::env::var(KIND_VARIABLE) else { return };
    if get_home_path("broken").exists() {
        std::process::exit(1);
    }
    fs::create_dir_all(get_home_path("")).unwrap();
    let mut pid_log = File::options().create(true).append(true).open(get_home_path("agent-pids")).unwrap();
    pid_log.write_all(format!("{}\n", std::process::id()).as_bytes()).unwrap();
    let session = Session::connect();
    match &*kind {
        "claude" => {
            script::serve_prompts(claude::Claude::new(session, &std::env::var(ARGUMENTS_VARIABLE).unwrap()), false)
        }
        _ => script::serve_prompts(acp::Acp::new(session), kind == "demo-agent"),
    }
}
