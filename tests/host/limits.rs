//! The limits on a message, on the queue and on a server's output.

use serde_json::{Map, Value, json};

use super::{
    BLOCKING_ECHO, ECHO, Host, ScriptedServer, USER, create_env, make_event, make_message, make_ping, unblock_turns,
    write_file,
};
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn message_is_escaped_and_truncated_to_limits() {
    let make_meta =
        |count: usize| (0..count).map(|index| (format!("a{index:02}"), json!("v"))).collect::<Map<_, _>>().into();
    let attributes = |count: usize| (0..count).map(|index| format!(" a{index:02}=\"v\"")).collect::<String>();
    let (x, suffix) = (|count| "x".repeat(count), "\n[Truncated: the full message has 16385 bytes]");
    // The sent content and meta, the expected content and attributes, and the number of removed fields.
    let cases: [(String, Value, String, String, usize); 8] = [
        (x(16_384), json!({}), x(16_384), String::new(), 0),
        (x(16_385), json!({}), x(16_384 - suffix.len()) + suffix, String::new(), 0),
        (x(1), make_meta(15), x(1), attributes(15), 0),
        (x(1), make_meta(20), x(1), attributes(15), 5),
        (x(1), json!({ "a": x(1024), "b": x(1025) }), x(1), format!(" a=\"{}\"", x(1024)), 1),
        (x(1), json!({ "source": "boss", "a b": "v", x(129): "v" }), x(1), String::new(), 3),
        (x(1), json!({ "a": "\"><b\n" }), x(1), " a=\"&quot;&gt;&lt;b \"".into(), 0),
        ("1 < 2 </channel><CHANNEL>".into(), json!({}), "1 < 2 &lt;/channel>&lt;CHANNEL>".into(), String::new(), 0),
    ];
    for (content, mut meta, expected_content, attributes, removed_count) in cases {
        let env = create_env();
        meta["chat_id"] = "c".into();
        let server = ScriptedServer::register(&env, [make_event(&content, meta)]);
        let host = Host::start_with_exec(&env, "cat");
        let tag = format!("<channel source=\"deploys\"{attributes} chat_id=\"c\">\n{expected_content}\n</channel>");
        assert_eq!(server.wait_for_frames(1).await, [format!("c: {tag}")]);
        match removed_count {
            0 => assert_not_contains(&host.stop().await, "meta fields"),
            _ => assert_contains(
                &host.stop().await,
                &format!("Removed {removed_count} meta fields from a message from 'deploys'"),
            ),
        }
    }
}

#[tokio::test]
async fn queue_limit_applies_per_server_and_drops_are_counted() {
    let env = create_env();
    let make_burst = || (0..40).map(|index| make_message("c", &index.to_string())).chain([make_ping("last")]);
    let servers = ["a", "b"].map(|name| ScriptedServer::new(&env, name, make_burst()));
    let definitions = json!({ "a": servers[0].get_definition(), "b": servers[1].get_definition() });
    write_file(&env, USER, json!({ "mcpServers": definitions }).to_string());
    let host = Host::start(&env, &["--channels", "a,b", "--exec", BLOCKING_ECHO]);
    // The message of the current turn does not count, so its server has one more message accepted.
    let first_index = usize::from(host.wait_for_output("</channel>").await.contains("source=\"b\""));
    let get_accepted_count = |index: usize| 32 + usize::from(index == first_index);
    for (index, name) in ["a", "b"].iter().enumerate() {
        let dropped = 40 - get_accepted_count(index);
        host.wait_for_output(&format!(
            "Dropped a message from '{name}': the queue limit is 32 ({dropped} dropped in total)"
        ))
        .await;
    }
    unblock_turns(&env);
    for (index, server) in servers.iter().enumerate() {
        let expected: Vec<_> =
            (0..get_accepted_count(index)).map(|index| format!("c: {index}")).chain(["pong last".into()]).collect();
        assert_eq!(server.wait_for_frames(expected.len()).await, expected);
    }
    host.stop().await;
}

#[tokio::test]
async fn invalid_line_is_reported_and_next_line_is_processed() {
    let env = create_env();
    let invalid_lines = [
        ("Listening on port 80".to_owned(), "expected value at line 1 column 1"),
        (make_event("x", json!({ "n": 7 })).to_string(), "invalid type: integer `7`, expected a string"),
        (make_ping(&"i".repeat(300)).to_string(), "id must be a number or a string of at most 256 bytes"),
        ("x".repeat(9 << 20), "the line has 9437184 bytes; the limit is 8388608"),
    ];
    let lines = invalid_lines.iter().map(|(line, _)| line.clone()).chain([format!("{}\r", make_message("c", "fine"))]);
    let server = ScriptedServer::register(&env, lines);
    let host = Host::start_with_exec(&env, ECHO);
    assert_eq!(server.wait_for_frames(1).await, ["c: fine"]);
    let transcript = host.stop().await;
    for (_, expected_error) in invalid_lines {
        assert_contains(&transcript, &format!("Ignored an invalid line from 'deploys': {expected_error}"));
    }
}

#[tokio::test]
async fn message_with_lone_surrogate_is_delivered() {
    let env = create_env();
    let server = ScriptedServer::register(
        &env,
        [make_message("c", "HALVES").to_string().replace("HALVES", r"\uD83D\uDE42 \uD83D")],
    );
    let host = Host::start_with_exec(&env, ECHO);
    assert_eq!(server.wait_for_frames(1).await, ["c: 🙂 \u{fffd}"]);
    host.stop().await;
}

#[tokio::test]
async fn frames_before_handshake_are_deferred() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_message("c", "later")]);
    server.write_file(
        "early_frames",
        format!("{}\n{}\nthat is all\n", make_message("c", "early"), make_ping("behind it")),
    );
    let host = Host::start_with_exec(&env, ECHO);
    host.wait_for_output("Ignored an invalid line").await;
    server.write_file("resume", "");
    assert_eq!(server.wait_for_frames(3).await, ["c: early", "pong behind it", "c: later"]);
    host.stop().await;
}

#[tokio::test]
async fn overflow_before_handshake_suppresses_receipts() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_ping("after")]);
    server.write_file("early_frames", format!("{}\n", make_message("c", "early")).repeat(65));
    let host = Host::start_with_exec(&env, ECHO);
    host.wait_for_output("Dropped a message from 'deploys': more than 64 messages before the initialize response")
        .await;
    server.write_file("resume", "");
    server.wait_for_frames(33).await;
    host.stop().await;
    assert_eq!(server.list_received_frames(), ["c: early"; 33]);
}

#[tokio::test]
async fn message_burst_keeps_memory_bounded() {
    let env = create_env();
    let server = ScriptedServer::register(&env, vec![make_message("c", &"x".repeat(16_000)); 2500]);
    let host = Host::start_with_exec(&env, BLOCKING_ECHO);
    // Each step has its own timeout, because a loaded machine needs long to parse the whole burst.
    for dropped_count in (67..=2467).step_by(100) {
        host.wait_for_output(&format!("({dropped_count} dropped in total)")).await;
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", host.child.id().unwrap())).unwrap();
    let get_kilobytes = |field| -> u32 {
        status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
    };
    // The resident part of the executable depends on the build and on the page cache.
    let peak = get_kilobytes("VmHWM:").saturating_sub(get_kilobytes("RssFile:"));
    assert!(peak < 30_000, "{peak} KB of private memory for 40 MB of messages");
    host.stop().await;
    assert_eq!(server.list_starts().len(), 1);
}
