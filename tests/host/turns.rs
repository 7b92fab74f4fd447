//! `--exec`: the command's input and output, its failures, and server restarts.

use std::collections::HashSet;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::{
    BLOCKING_ECHO, ECHO, Host, ScriptedServer, create_env, make_event, make_message, make_ping, parse_pid, read_turns,
    unblock_turns, wait_for_process_exit, wait_for_turns,
};
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn turns_run_in_order_and_ping_response_follows_earlier_turns() {
    let env = create_env();
    let frames = [
        make_ping("probe"),
        make_message("a", "one"),
        make_message("b", "two"),
        make_ping("first"),
        make_message("a", "three"),
        make_ping("second"),
    ];
    let server = ScriptedServer::register(&env, frames);
    let host = Host::start_with_exec(&env, BLOCKING_ECHO);
    wait_for_turns(&env, 1).await;
    assert_eq!(server.wait_for_frames(1).await, ["pong probe"]);
    assert_not_contains(&host.wait_for_output("until the current turn ends").await, "two");
    unblock_turns(&env);
    assert_eq!(server.wait_for_frames(6).await[1..], ["a: one", "b: two", "pong first", "a: three", "pong second"]);
    host.stop().await;
}

#[tokio::test]
async fn chat_uuid_is_unique_and_stable_across_restarts() {
    let env = create_env();
    let make_event_without_chat = || make_event("", json!({}));
    let server = ScriptedServer::register(
        &env,
        [
            make_message("a", ""),
            make_message("b", ""),
            make_message("a", ""),
            make_event_without_chat(),
            make_event_without_chat(),
        ],
    );
    for run in 1..=2 {
        let agent = r#"echo "$SLUICE_CHAT_UUID" >>turns; echo "$SLUICE_SERVER $SLUICE_CHAT_ID $SLUICE_CHANNEL""#;
        let host = Host::start_with_exec(&env, agent);
        wait_for_turns(&env, 5 * run).await;
        assert_contains(&host.stop().await, "No reply was sent: the message has no chat_id");
    }
    assert_eq!(server.list_received_frames()[..2], ["a: deploys a off", "b: deploys b off"]);
    let uuids = read_turns(&env);
    assert_eq!(uuids[0].split('-').map(str::len).collect::<Vec<_>>(), [8, 4, 4, 4, 12]);
    assert_eq!((&uuids[0], &uuids[..3]), (&uuids[2], &uuids[5..8]));
    assert_eq!(uuids.iter().collect::<HashSet<_>>().len(), 2 + 4);
}

#[tokio::test]
async fn untrusted_text_is_not_interpreted_by_shell_or_terminal() {
    let env = create_env();
    let text = "$(touch ran) `touch ran` '; touch ran; ' \x1b[2J\u{202e}";
    let chat = format!("{text}\0\n");
    let server = ScriptedServer::register(&env, [make_message(&chat, text)]);
    let agent = r#"sed -n 2p; printf '%s' "$SLUICE_CHAT_ID" >&2; tr '\0' ' ' </proc/$$/cmdline >arguments"#;
    let host = Host::start_with_exec(&env, agent);
    assert_eq!(server.wait_for_frames(1).await, [format!("{chat}: {text}")]);
    host.wait_for_output("[agent] $(touch ran)").await;
    assert!(!host.stop().await.contains(['\x1b', '\u{202e}', '\0']));
    assert!(!env.root().join("project/ran").exists());
    assert_not_contains(&std::fs::read_to_string(env.root().join("project/arguments")).unwrap(), "touch");
}

#[tokio::test]
async fn command_failure_is_reported_to_chat_and_next_turn_runs() {
    let env = create_env();
    let agent = r#"case $SLUICE_CHAT_ID in
        fails) echo secret; echo secret >&2; exit 7 ;;
        missing) read -r tag; no-such-agent ;;
        floods) yes ;;
        silent) ;;
        detaches) (until [ -e go ] || [ ! -e "$PWD" ]; do sleep 0.02; done) & echo started ;;
        binary) printf 'caf\351' ;;
    esac"#;
    let chats = ["fails", "missing", "floods", "silent", "detaches", "binary"];
    let server = ScriptedServer::register(&env, chats.map(|chat| make_message(chat, "hello")));
    let host = Host::start_with_exec(&env, agent);
    let expected = [
        "fails: The agent failed: the command failed (exit status: 7).",
        "missing: The agent failed: the command failed (exit status: 127).",
        "floods: The agent failed: the command's output exceeds 256 KB.",
        "detaches: started",
        "binary: caf\u{fffd}",
    ];
    assert_eq!(server.wait_for_frames(5).await, expected);
    unblock_turns(&env);
    let transcript = host.stop().await;
    for expected in ["> secret", "[agent] secret", "No reply was sent: the answer is empty"] {
        assert_contains(&transcript, expected);
    }
}

#[tokio::test]
async fn timeout_kills_process_group() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_message("slow", ""), make_message("quick", "")]);
    let agent = r#"[ "$SLUICE_CHAT_ID" = quick ] && exec echo hi; trap '' TERM; sleep 100 & echo $! >>turns; wait"#;
    let host = Host::start(&env, &["--channels", "deploys", "--timeout", "8s", "--exec", agent]);
    let expected = ["slow: The agent failed: the command timed out after 8s.", "quick: hi"];
    assert_eq!(server.wait_for_frames(2).await, expected);
    wait_for_process_exit(parse_pid(&read_turns(&env)[0])).await;
    host.stop().await;
}

#[tokio::test]
async fn shutdown_terminates_command_and_servers_without_receipt() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_message("c", ""), make_ping("after")]);
    let host = Host::start_with_exec(&env, "sleep 100 & echo $! >>turns; wait");
    wait_for_turns(&env, 1).await;
    host.send_signal(Signal::INT);
    host.wait_for_exit().await;
    wait_for_process_exit(parse_pid(&read_turns(&env)[0])).await;
    wait_for_process_exit(server.list_starts()[0].0).await;
    assert_eq!(server.list_received_frames(), [""; 0]);
}

#[tokio::test]
async fn crashing_server_restarts_with_backoff_and_final_message_is_delivered() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_message("c", "final message")]);
    server.set_capabilities(json!({ "experimental": { "claude/channel": {} } }));
    server.write_file("crash", "");
    let host = Host::start_with_exec(&env, ECHO);
    for delay in ["250ms", "500ms", "1s"] {
        host.wait_for_output(&format!("'deploys' stopped (exit status: 3). Restarting in {delay}\n")).await;
    }
    host.wait_for_output("> final message\n").await;
    host.wait_for_output("No reply was sent: the channel is one-way").await;
    host.stop().await;
}

#[tokio::test]
async fn reply_is_sent_to_restarted_server() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_message("a", "one"), make_message("b", "two")]);
    let host = Host::start_with_exec(&env, BLOCKING_ECHO);
    host.wait_for_output("until the current turn ends").await;
    server.write_file("frames", "");
    kill_process(server.list_starts()[0].0, Signal::KILL).unwrap();
    host.wait_for_output("'deploys' stopped").await;
    unblock_turns(&env);
    assert_eq!(server.wait_for_frames(2).await, ["a: one", "b: two"]);
    host.stop().await;
}
