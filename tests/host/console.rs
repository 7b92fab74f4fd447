//! The console agent.

use serde_json::json;

use super::{Host, ScriptedServer, create_env, make_message, make_ping};
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn typed_line_replies_to_current_message() {
    let env = create_env();
    let frames = [
        make_message("a", "one"),
        make_message("b", "two"),
        make_ping("both"),
        make_message("c", "three"),
        make_message("d", "four"),
        make_ping("all"),
    ];
    let server = ScriptedServer::register(&env, frames);
    let mut host = Host::start(&env, &["--channels", "deploys"]);
    host.wait_for_output("until the current turn ends").await;
    assert_not_contains(&host.wait_for_output("\none\n").await, "two");
    for (line, expected) in [("hello\r", "\ntwo\n"), ("", "\nthree\n"), ("//etc is full", "\nfour\n")] {
        host.type_line(line).await;
        host.wait_for_output(expected).await;
    }
    drop(host.child.stdin.take());
    assert_contains(&host.wait_for_exit().await, "Stdin is closed");
    assert_eq!(server.list_received_frames(), ["a: hello", "pong both", "c: /etc is full"]);
}

#[tokio::test]
async fn console_calls_any_tool_and_reports_invalid_commands() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [""; 0]);
    let mut host = Host::start(&env, &[]);
    for (line, expected) in [
        (r#"/call deploys rollback {"to": "v 1"}"#, "> done"),
        ("/call  deploys  status", "> done\n> done"),
        ("/call deploys", "error: expected /call SERVER TOOL [JSON]"),
        ("/call deploys status [1]", "error: the arguments must be a JSON object"),
        ("/call nobody status", "error: server 'nobody' not found"),
        ("/tols", "error: unknown command /tols"),
        ("hello", "error: no message to reply to"),
        ("/help", "/call SERVER TOOL [JSON]   call a tool"),
    ] {
        host.type_line(line).await;
        host.wait_for_output(expected).await;
    }
    host.type_line("/quit").await;
    host.wait_for_output("Not listening to 'deploys': the server is not listed in --channels").await;
    assert_not_contains(&host.wait_for_exit().await, "Stdin is closed");
    assert_eq!(server.list_received_frames(), [r#"rollback {"to":"v 1"}"#, "status {}"]);
}

#[tokio::test]
async fn failed_reply_leaves_turn_open() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_message("a", "one"), make_ping("after")]);
    server.set_capabilities(json!({ "experimental": { "claude/channel": {} } }));
    let mut host = Host::start(&env, &["--channels", "deploys"]);
    host.wait_for_output("</channel>").await;
    host.type_line("hello").await;
    host.wait_for_output("failed to send the reply (an empty line ends the turn): the channel is one-way").await;
    host.type_line("/call deploys status").await;
    host.type_line("").await;
    assert_eq!(server.wait_for_frames(2).await, ["status {}", "pong after"]);
    host.stop().await;
}
