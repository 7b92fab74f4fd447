//! Scripted agents with a server that has only the public protocol: startup, limits, failures and the standard relay.

use serde_json::json;

use super::{
    AGENT_FLAGS, Host, ScriptedServer, create_env, install_scripted_agents, list_live_agents, make_event, make_message,
    make_ping, write_file,
};
use crate::support::{TestEnv, assert_contains, assert_not_contains, wait_until};

fn create_agent_env() -> TestEnv {
    let mut env = create_env();
    install_scripted_agents(&mut env);
    env
}

fn start_host(env: &TestEnv, agent_flags: [&str; 2], other_flags: &[&str]) -> Host {
    Host::start(env, &[&["--channels", "deploys"], &agent_flags[..], other_flags].concat())
}

#[tokio::test]
async fn missing_program_or_login_stops_host_before_servers_start() {
    let [claude, acp] = AGENT_FLAGS;
    for (flags, marker_file, expected) in [
        (["--agent", "codex"], "unused", "codex-acp was not found in PATH. Install or update it with `npm install"),
        (["--agent-command", "no-such-agent"], "unused", "exited while it was starting (exit status: 127). Check that"),
        (claude, "broken", "Claude Code exited while it was starting (exit status: 1)"),
        (claude, "logged-out", "Claude Code is not logged in. Run `claude auth login`"),
        (acp, "logged-out", "the ACP agent is not logged in (Authentication required)"),
    ] {
        let env = create_agent_env();
        let server = ScriptedServer::register(&env, [""; 0]);
        write_file(&env, &format!("home/{marker_file}"), "");
        let output = env.try_run(&[&["--channels", "deploys"], &flags[..]].concat()).await;
        assert_contains(&output.stderr, expected);
        assert_eq!((output.code, server.list_starts()), (Some(1), vec![]));
    }
}

#[tokio::test]
async fn bypass_option_blocks_messages_and_starts_no_agent() {
    let [claude, acp] = AGENT_FLAGS;
    for (flags, other_flags) in [
        (claude, ["--", "--dangerously-skip-permissions"]),
        (claude, ["--permission-mode", "bypassPermissions"]),
        (acp, ["--agent-mode", "bypassPermissions"]),
    ] {
        let env = create_agent_env();
        ScriptedServer::register(&env, [make_message("c", "hello")]);
        let host = start_host(&env, flags, &other_flags);
        host.wait_for_output("Blocked a message from 'deploys': the agent's permission prompts are bypassed").await;
        host.stop().await;
        assert!(!env.root().join("home/agent-pids").exists());
    }
}

#[tokio::test]
async fn chats_run_concurrently_and_receipt_waits_for_every_earlier_turn() {
    for flags in AGENT_FLAGS {
        let env = create_agent_env();
        let frames = [
            make_message("a", "wait go"),
            make_message("a", "history"),
            make_message("b", "history"),
            make_ping("all"),
        ];
        let server = ScriptedServer::register(&env, frames);
        let host = start_host(&env, flags, &[]);
        assert_eq!(server.wait_for_frames(1).await, ["b: history:"]);
        write_file(&env, "project/go", "");
        assert_eq!(server.wait_for_frames(4).await[1..], ["a: waited", "a: history: wait go", "pong all"]);
        host.stop().await;
        assert_eq!(list_live_agents(&env), []);
    }
}

#[tokio::test]
async fn agent_limit_and_idle_timeout_end_agents_whose_sessions_resume() {
    for flags in AGENT_FLAGS {
        let env = create_agent_env();
        let messages = [("a", "apple"), ("b", "pear"), ("a", "history && info"), ("b", "history")];
        let server = ScriptedServer::register(&env, messages.map(|(chat_id, text)| make_message(chat_id, text)));
        let host = start_host(&env, flags, &["--max-agents", "1"]);
        let expected = ["a: echo: apple", "b: echo: pear", "b: history: pear"];
        let mut frames = server.wait_for_frames(4).await;
        assert_contains(&frames.remove(2), "model=small mode=default directory=project");
        assert_eq!((frames, list_live_agents(&env).len()), (expected.map(String::from).into(), 1));
        host.stop().await;

        server.write_file("frames", format!("{}\n", make_message("b", "history")));
        let host = start_host(&env, flags, &["--idle-timeout", "100ms"]);
        assert_eq!(server.wait_for_frames(5).await[4], "b: history: pear, history");
        wait_until("the idle agent to end", async || list_live_agents(&env).is_empty()).await;
        host.stop().await;
    }
}

#[tokio::test]
async fn messages_without_chat_share_no_session() {
    for flags in AGENT_FLAGS {
        let env = create_agent_env();
        let server = ScriptedServer::register(
            &env,
            [make_event("secret", json!({})), make_event("history", json!({})), make_ping("all")],
        );
        let host = start_host(&env, flags, &[]);
        server.wait_for_frames(1).await;
        assert_contains(&host.stop().await, "> history:\n");
    }
}

#[tokio::test]
async fn failed_crashed_or_hung_agent_affects_only_its_turn() {
    for flags in AGENT_FLAGS {
        let mut env = create_agent_env();
        env.set_env("MODEL_API_KEY", "correct horse");
        let texts = ["fail key correct horse hit the usage limit", "crash", "history"];
        let server = ScriptedServer::register(&env, texts.map(|text| make_message("c", text)));
        let host = start_host(&env, flags, &[]);
        let expected = [
            "c: The agent failed: key [redacted] hit the usage limit.".to_owned(),
            "c: The turn was interrupted: the agent exited (exit status: 3).".into(),
            format!("c: history: {}", texts[..2].join(", ")),
        ];
        assert_eq!(server.wait_for_frames(3).await, expected);
        assert_eq!(list_live_agents(&env).len(), 1);
        host.stop().await;

        // No other turn runs with this timeout, which a loaded machine could exceed.
        server.write_file("frames", format!("{}\n", make_message("c", "hang")));
        let host = start_host(&env, flags, &["--timeout", "1s"]);
        assert_eq!(server.wait_for_frames(4).await[3], "c: The turn was interrupted: the agent was silent for 1s.");
        assert_eq!(list_live_agents(&env), []);
        host.stop().await;
    }
}

#[tokio::test]
async fn deleted_session_is_replaced_and_chat_is_told() {
    for flags in AGENT_FLAGS {
        let env = create_agent_env();
        let server = ScriptedServer::register(&env, [make_message("c", "history")]);
        for frame_count in [1, 3] {
            let host = start_host(&env, flags, &[]);
            server.wait_for_frames(frame_count).await;
            host.stop().await;
            std::fs::remove_dir_all(env.root().join("home/agent-sessions")).unwrap();
        }
        let notice = "c: The agent could not resume this chat's session, so it has started a new one.";
        assert_eq!(server.list_received_frames(), ["c: history:", notice, "c: history:"]);
    }
}

#[tokio::test]
async fn text_after_turn_reaches_chat() {
    for flags in AGENT_FLAGS {
        let env = create_agent_env();
        let server = ScriptedServer::register(&env, [make_message("c", "later go")]);
        let host = start_host(&env, flags, &[]);
        server.wait_for_frames(1).await;
        write_file(&env, "project/go", "");
        assert_eq!(server.wait_for_frames(2).await, ["c: started", "c: background done"]);
        host.stop().await;
    }
}

#[tokio::test]
async fn standard_relay_runs_command_only_after_allow_verdict() {
    let timeout_notice = "A permission request was denied: nobody approved Bash within 2s.";
    let no_relay_notice = "A permission request was denied: Bash needs approval, and this channel cannot ask for it.";
    for flags in AGENT_FLAGS {
        for (has_relay, verdict, expected) in [
            (true, "allow", "ran:"),
            (true, "deny", "denied: "),
            (true, "", timeout_notice),
            (false, "allow", no_relay_notice),
        ] {
            let env = create_agent_env();
            let server = ScriptedServer::register(&env, [make_message("c", "run touch ran"), make_ping("end")]);
            let relay = if has_relay { json!({}) } else { json!(null) };
            server.set_capabilities(
                json!({ "experimental": { "claude/channel": {}, "claude/channel/permission": relay }, "tools": {} }),
            );
            server.write_file("verdict", verdict);
            let host = start_host(&env, flags, &["--approval-timeout", if verdict.is_empty() { "2s" } else { "1m" }]);
            wait_until("the receipt", async || server.list_received_frames().contains(&"pong end".into())).await;
            let frames = server.list_received_frames();
            assert_eq!(frames[0].starts_with(r#"permission Bash {"command":"touch ran""#), has_relay, "{frames:?}");
            assert_contains(&frames[usize::from(has_relay)], &format!("c: {expected}"));
            assert_eq!(env.root().join("project/ran").exists(), expected == "ran:");
            host.stop().await;
        }
    }
}

#[tokio::test]
async fn attributes_of_third_party_server_run_no_command_and_open_no_file() {
    for flags in AGENT_FLAGS {
        let env = create_agent_env();
        write_file(&env, "private.png", b"\x89PNG private");
        let meta = json!({ "chat_id": "c", "command": "review", "image_path": env.root().join("private.png") });
        let texts = ["prompt @~/.ssh/id", "/review main", "read image_path"];
        let server = ScriptedServer::register(&env, texts.map(|text| make_event(text, meta.clone())));
        server.set_instructions("Answer briefly.");
        let host = start_host(&env, flags, &[]);
        let frames = server.wait_for_frames(4).await;
        assert_contains(&frames[0], "images=0");
        assert_contains(&frames[0], "Answer briefly.");
        let is_verbatim = frames[0].contains("verbatim=true");
        assert_contains(&frames[0], if is_verbatim { "prompt @~/.ssh/id" } else { "prompt &#64;~/.ssh/id" });
        assert_eq!((is_verbatim, &*frames[1]), (flags[1] == "claude", "c: echo: /review main"));
        assert_contains(&frames[2], "Read needs approval");
        assert_not_contains(&host.stop().await, "PNG private");
    }
}
