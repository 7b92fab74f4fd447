//! Runs the example's executable against a fake service.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};
use sluice_core::model::time::Timestamp;
use sluice_host::mcp::{ClientInfo, ServerMessage, ServerProcess};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::mpsc;

#[test]
fn adapter_guide_contains_example_source() {
    assert!(include_str!("../../../docs/adapters.md").contains(include_str!("../src/main.rs")));
}

/// Serves one message from user 66 and one from user 1. Returns the base URL and the bodies of the `send` requests.
async fn start_service() -> (String, mpsc::UnboundedReceiver<Value>) {
    let (sender, sent_messages) = mpsc::unbounded_channel();
    let poll = async |Json(poll): Json<Value>| {
        if poll["acknowledged_id"] == 2 {
            std::future::pending::<()>().await;
        }
        let make_message = |id, from, text| json!({ "id": id, "from": from, "at": Timestamp::now(), "text": text });
        Json([make_message(1, "66", "unpaired"), make_message(2, "1", "hello")])
    };
    let send = async move |Json(message): Json<Value>| Json(sender.send(message).map(|()| 3).unwrap());
    let router =
        Router::new().route("/me", post(Json(["9", "bot"]))).route("/poll", post(poll)).route("/send", post(send));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base_url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    (base_url, sent_messages)
}

/// Returns the example's executable. Cargo gives a test the paths of binaries only, so this reads its build messages.
fn build_example() -> String {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    // These variables describe the test's package. Build scripts that depend on them would rerun.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    let output =
        cargo.args(["build", "--workspace", "--example", "sluice-example", "--message-format=json"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    messages.filter_map(|message| message["executable"].as_str().map(str::to_owned)).last().unwrap()
}

#[tokio::test]
async fn example_relays_paired_sender_and_sends_code_to_unpaired_sender() {
    let ((base_url, mut sent_messages), state) = (start_service().await, tempfile::tempdir().unwrap());
    std::fs::write(state.path().join("access.json"), r#"{ "dmPolicy": "pairing", "allowFrom": ["1"] }"#).unwrap();
    let mut command = Command::new(build_example());
    command.env_clear().env("HOME", state.path()).env("EXAMPLE_STATE_DIR", state.path()).kill_on_drop(true);
    command.env("EXAMPLE_TOKEN", "secret").env("EXAMPLE_API_URL", base_url);
    let mut server = ServerProcess::spawn(command).unwrap();
    let conversation = async {
        server.initialize_connection(&ClientInfo::new("test-host")).await.unwrap();
        let Some(ServerMessage::Event(event)) = server.incoming.recv().await else { panic!("expected an event") };
        assert_eq!((&*event.content, event.get("chat_id")), ("hello", Some("1")));
        let mut receive_text = async |user_id: &str| loop {
            let message = sent_messages.recv().await.unwrap();
            if message["to"] == user_id {
                return message["text"].as_str().unwrap().to_owned();
            }
        };
        assert!(receive_text("66").await.contains("/example:access pair"));

        let send_reply =
            |chat| server.call_tool("reply", json!({ "chat_id": chat, "text": "**hi** [a](https://a.example/)" }));
        assert!(send_reply("66").await.unwrap().is_error);
        assert_eq!(send_reply("1").await.unwrap().text, "sent (id: 3)");
        // A notice that no session was open may precede the reply.
        while receive_text("1").await != "hi a (https://a.example/)" {}
    };
    tokio::time::timeout(Duration::from_secs(30), conversation).await.unwrap();
}
