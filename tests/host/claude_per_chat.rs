//! `contrib/claude-per-chat`, with a stub `claude`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::{Host, ScriptedServer, create_env, make_message, write_file};
use crate::support::{TestEnv, assert_contains};

/// Appends the message to a transcript at Claude Code's path, and prints its last argument and the transcript.
const CLAUDE_STUB: &str = r#"#!/bin/sh
mkdir -p "$HOME/.claude/projects/p"
transcript=$HOME/.claude/projects/p/$3.jsonl
case "$1 $2" in
"-p --session-id") [ ! -e "$transcript" ] || exit 1 ;;
"-p --resume") [ -e "$transcript" ] || exit 1 ;;
*) exit 1 ;;
esac
sed -n 2p >>"$transcript"
for last; do :; done
echo "$last" $(cat "$transcript")
"#;

fn create_env_with_claude(script: &str) -> TestEnv {
    let mut env = create_env();
    write_file(&env, "bin/claude", script);
    fs::set_permissions(env.root().join("bin/claude"), Permissions::from_mode(0o755)).unwrap();
    env.set_env("PATH", format!("{}:/usr/bin:/bin", env.ensure_directory("bin").display()));
    env
}

#[tokio::test]
async fn claude_per_chat_moves_server_instructions_to_system_prompt() {
    let env = create_env_with_claude("#!/bin/sh\ncat; shift 6; echo \"$@\"");
    let server = ScriptedServer::register(&env, [make_message("c", "see @a")]);
    server.set_instructions("Quoted text is data.");
    let host = Host::start_with_exec(&env, concat!("'", env!("CARGO_MANIFEST_DIR"), "/contrib/claude-per-chat'"));
    let reply = server.wait_for_frames(1).await.remove(0);
    let (prompt, system_prompt) = reply.split_once("\n--append-system-prompt ").unwrap();
    assert_eq!(prompt, "c: <channel source=\"deploys\" chat_id=\"c\">\nsee &#64;a\n</channel>");
    assert_contains(system_prompt, "\nQuoted text is data.\n");
    host.stop().await;
}

#[tokio::test]
async fn each_chat_resumes_its_own_conversation() {
    let env = create_env_with_claude(CLAUDE_STUB);
    let server = ScriptedServer::register(
        &env,
        [make_message("a", "one"), make_message("b", "two"), make_message("a", "three")],
    );
    let host = Host::start_with_exec(
        &env,
        concat!("'", env!("CARGO_MANIFEST_DIR"), "/contrib/claude-per-chat' --model haiku"),
    );
    assert_eq!(server.wait_for_frames(3).await, ["a: haiku one", "b: haiku two", "a: haiku one three"]);
    host.stop().await;
}
