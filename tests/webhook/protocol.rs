//! MCP on stdio: the handshake, invalid frames, standby and shutdown.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};
use sluice_host::mcp::ClientInfo;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::{TOKEN, WebhookFixture};
use crate::support::{assert_contains, assert_not_contains, run_with_timeout};

fn build_initialize_request(version: &str) -> Value {
    let client = json!({ "name": "claude-code", "title": "Claude Code", "version": "2.1.358" });
    let capabilities = json!({ "roots": { "listChanged": true }, "elicitation": { "form": {}, "url": {} } });
    json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize",
            "params": { "protocolVersion": version, "capabilities": capabilities, "clientInfo": client } })
}

/// Pipes `input` in, and returns the first `count` responses with the server's stderr. Every line must be JSON-RPC.
async fn exchange_messages(webhook: &WebhookFixture, input: &[u8], count: usize) -> (Vec<Value>, String) {
    let mut command = webhook.build_command();
    let mut child = command
        .args(&webhook.flags)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.as_mut().unwrap().write_all(input).await.unwrap();
    let (mut lines, mut responses) = (BufReader::new(child.stdout.take().unwrap()).lines(), Vec::new());
    while responses.len() < count {
        let frame: Value =
            serde_json::from_str(&run_with_timeout("a response", lines.next_line()).await.unwrap().unwrap()).unwrap();
        assert_eq!(frame["jsonrpc"], "2.0");
        responses.extend(frame.get("method").is_none().then_some(frame));
    }
    let output = run_with_timeout("the exit", child.wait_with_output()).await.unwrap();
    assert!(output.status.success());
    (responses, String::from_utf8(output.stderr).unwrap())
}

#[tokio::test]
async fn claude_code_startup_negotiates_revision_with_channels() {
    let webhook = WebhookFixture::new(&["--enable-reply", "--debug-protocol"]);
    let discover = json!({ "jsonrpc": "2.0", "id": "server-discover-probe-1", "method": "server/discover", "params": { "_meta": {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientInfo": { "name": "claude-code", "version": "2.1.358" },
        "io.modelcontextprotocol/clientCapabilities": { "roots": { "listChanged": true } },
    } } });
    let remaining_frames = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}
{"method":"tools/list","jsonrpc":"2.0","id":1}"#;
    let (responses, stderr) = exchange_messages(
        &webhook,
        format!("{discover}\n{}\n{remaining_frames}\n", build_initialize_request("2025-11-25")).as_bytes(),
        3,
    )
    .await;

    assert_eq!(
        (&responses[0]["id"], &responses[0]["error"]["code"]),
        (&json!("server-discover-probe-1"), &json!(-32022))
    );
    let server_info = &responses[1]["result"];
    assert_eq!(server_info["protocolVersion"], "2025-11-25");
    assert_eq!(
        server_info["capabilities"],
        json!({ "experimental": { "claude/channel": {}, "sluice/host": {} }, "tools": {} })
    );
    assert!((1..2048).contains(&server_info["instructions"].as_str().unwrap().len()));
    let reply = &responses[2]["result"]["tools"][0];
    assert_eq!((&reply["name"], &reply["_meta"]["anthropic/alwaysLoad"]), (&json!("reply"), &json!(true)));

    assert_contains(&stderr, r#"<-- {"method":"tools/list""#);
    assert_contains(&stderr, r#"--> {"jsonrpc":"2.0","id":1,"#);
    assert_not_contains(&stderr, TOKEN);
}

#[tokio::test]
async fn initialize_never_negotiates_revision_without_channels() {
    for (requested, negotiated) in [("2026-07-28", "2025-11-25"), ("2024-11-05", "2024-11-05")] {
        let (responses, _) = exchange_messages(
            &WebhookFixture::new(&[]),
            format!("{}\n", build_initialize_request(requested)).as_bytes(),
            1,
        )
        .await;
        assert_eq!(responses[0]["result"]["protocolVersion"], negotiated);
    }
}

#[tokio::test]
async fn invalid_frames_get_errors_and_server_continues() {
    let mut invalid_frames = b"not json\n\xff\xfe\n\n[1]\n42\n".to_vec();
    invalid_frames.extend(br#"{"jsonrpc":"2.0","id":77,"result":{}}"#.iter().chain(b"\n"));
    invalid_frames.extend(br#"{"jsonrpc":"2.0","id":8,"method":5}"#.iter().chain(b"\n"));
    let mut input = [
        &invalid_frames[..],
        format!("\u{feff}{}\r\n", build_initialize_request("2025-11-25")).as_bytes(),
        &invalid_frames,
    ]
    .concat();
    input.extend([b'x'; 1 << 20].repeat(33));
    input.extend(b"\n{\"jsonrpc\":\"2.0\",\"id\":9,\"method\":\"nonsense\"}\n{\"jsonrpc\":\"2.0\",\"id\":10,\"method\":\"ping\"}\n");

    let (responses, _) = exchange_messages(&WebhookFixture::new(&[]), &input, 14).await;
    let count_errors = |code: i32| responses.iter().filter(|response| response["error"]["code"] == code).count();
    assert_eq!((count_errors(-32700), count_errors(-32600), count_errors(-32601)), (4, 7, 1));
    assert!(responses.contains(&json!({ "jsonrpc": "2.0", "id": 10, "result": {} })));
}

#[tokio::test]
async fn frame_with_too_many_elements_is_refused_without_being_parsed() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let session = webhook.start_session().await;
    let initial_kilobytes = session.read_proc_status_field("VmHWM");
    let arguments = json!({ "chat_id": "c", "text": "t", "numbers": vec![0; 1_500_000] });
    let error = session.server.call_tool("reply", arguments).await.unwrap_err();
    assert_contains(&error.to_string(), "more than 65536 array elements");
    assert!(session.read_proc_status_field("VmHWM") - initial_kilobytes < 30_000);
    assert_eq!(session.call_tool("reply", json!({ "chat_id": "c", "text": "0,".repeat(70_000) })).await, "ok");
}

#[tokio::test]
async fn serve_flags_are_read_from_env_file_unless_given() {
    let webhook = WebhookFixture::new(&["--instructions", "From the flag."]);
    webhook.write_state_file(".env", "WEBHOOK_CHANNEL_NAME=alerts\nWEBHOOK_INSTRUCTIONS=From the file.\n");
    let session = webhook.start_session().await;
    assert_eq!(session.initialize_result["serverInfo"]["name"], "alerts");
    assert_eq!(session.initialize_result["instructions"], "From the flag.");
    webhook.write_state_file(".env", "WEBHOOK_MAX_WAITING=0\n");
    webhook.wait_for_status("invalid WEBHOOK_MAX_WAITING").await;
}

#[tokio::test]
async fn tool_call_with_lone_surrogate_is_accepted() {
    let call = r#"{"jsonrpc":"2.0","id":9,"method":"tools/call","params":{"name":"reply","arguments":{"chat_id":"c","text":"cut \ud83d"}}}"#;
    let input = format!("{}\n{call}\n", build_initialize_request("2025-11-25"));
    let (responses, _) = exchange_messages(&WebhookFixture::new(&["--enable-reply"]), input.as_bytes(), 2).await;
    assert_eq!(responses[1]["result"]["content"][0]["text"], "ok");
}

#[tokio::test]
async fn reply_tool_requires_enable_reply() {
    let session = WebhookFixture::new(&["--instructions", "Be brief."]).build_session().initialize().await;
    assert_eq!(session.initialize_result["instructions"], "Be brief.");
    assert_eq!(session.initialize_result["capabilities"].get("tools"), None);
    let webhook = WebhookFixture::new(&[]);
    assert_contains(
        &webhook.start_session().await.call_failing_tool("reply", json!({ "chat_id": "a", "text": "b" })).await,
        "--enable-reply",
    );
}

#[tokio::test]
async fn stop_signals_exit_cleanly_while_host_is_stalled() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let webhook = WebhookFixture::new(&[]);
        let mut session = webhook.start_session().await;
        session.server.set_read_enabled(false);
        for _ in 0..40 {
            webhook.post_text(&"x".repeat(15_000)).await;
        }
        session.send_signal(signal);
        assert_eq!(session.wait_for_exit().await.code(), Some(0));
    }
}

#[tokio::test]
async fn server_exits_when_stdout_closes() {
    let webhook = WebhookFixture::new(&[]);
    let mut child = webhook
        .build_command()
        .args(&webhook.flags)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let _stdin = child.stdin.take();
    webhook.wait_until_listening().await;
    drop(child.stdout.take());
    assert!(run_with_timeout("the exit", child.wait()).await.unwrap().success());
}

#[tokio::test]
async fn server_without_host_warns_and_queues_events() {
    let webhook = WebhookFixture::new(&[]);
    let mut child =
        webhook.build_command().args(&webhook.flags).stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines();
    assert_contains(&stderr.next_line().await.unwrap().unwrap(), "No host is attached");
    webhook.wait_until_listening().await;
    webhook.post_text("kept").await;
    assert_eq!(webhook.start_session().await.receive_text().await, "kept");
}

#[tokio::test]
async fn late_handshake_receives_earlier_events() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.build_session().spawn();
    webhook.wait_until_listening().await;
    webhook.post_text("early").await;
    assert_eq!(session.drain_messages().await, []);
    session.server.initialize_connection(&ClientInfo::new("slow")).await.unwrap();
    assert_eq!(session.receive_text().await, "early");
}

#[tokio::test]
async fn claude_session_without_channel_flag_is_on_standby() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut idle = webhook.build_session().with_claude_parent(&["--resume"]).initialize().await;
    assert_contains(
        &webhook.wait_for_status("Standing by").await,
        "--dangerously-load-development-channels server:webhook",
    );
    assert!(webhook.get("/healthz").send().await.is_err());
    assert_eq!(idle.call_tool("reply", json!({ "chat_id": "a", "text": "b" })).await, "ok");

    let mut listening = webhook
        .build_session()
        .with_claude_parent(&["--dangerously-load-development-channels", "server:hooks"])
        .initialize()
        .await;
    webhook.wait_for_status("server:hooks, which may be this server").await;
    webhook.wait_until_listening().await;
    webhook.post_text("for the one that listens").await;
    assert_eq!(listening.receive_text().await, "for the one that listens");
    assert_eq!(idle.drain_messages().await, []);
}

#[tokio::test]
async fn sluice_channel_overrides_launch_detection() {
    let webhook = WebhookFixture::new(&[]);
    let _off = webhook.build_session().env("SLUICE_CHANNEL", "off").start().await;
    assert_contains(&webhook.wait_for_status("SLUICE_CHANNEL is off").await, "Standing by");
    let mut on = webhook.build_session().with_claude_parent(&["-p"]).env("SLUICE_CHANNEL", "ON").initialize().await;
    webhook.wait_until_listening().await;
    webhook.post_text("forced").await;
    assert_eq!(on.receive_text().await, "forced");
}
