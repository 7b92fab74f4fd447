//! The five policy checks, the block on bypassed prompts, and their status lines.

use serde_json::{Value, json};

use super::{
    Host, LOCAL, MANAGED, MANAGED_ARGUMENT, PROJECT, ScriptedServer, USER, create_env, make_message, make_ping,
    read_turns, write_file,
};
use crate::support::{assert_contains, assert_not_contains};

const CHANNEL: &str = "--channels deploys";

enum Outcome {
    Turn,
    Dropped(&'static str),
    Blocked(&'static str),
}

/// Each case has flags, settings by file, and the expected outcome. The key `capabilities` sets the server's
/// capabilities, and `agent` adds arguments to the agent's command.
fn list_cases() -> Vec<(&'static str, Value, Outcome)> {
    use Outcome::*;
    let deny = |rule: &str| json!({ "permissions": { "deny": ["Bash(rm *)", rule] } });
    let (on, off) = (json!({ "channelsEnabled": true }), json!({ "channelsEnabled": false }));
    let (listing, unlisted) = (json!({ "channels": ["deploys"] }), "the server is not listed in --channels");
    let allow = |names: &[&str]| json!({ "allowedChannelServers": names });
    let not_allowed = "the server is not in allowedChannelServers of managed settings";
    let denied = "denied by rule mcp__deploys in permissions.deny";
    vec![
        (CHANNEL, json!({}), Turn),
        // 1. Channels are enabled.
        (CHANNEL, json!({ USER: off, MANAGED: on, LOCAL: on }), Dropped("channels are disabled in user settings")),
        (CHANNEL, json!({ MANAGED: off, USER: on }), Dropped("channels are disabled in managed settings")),
        (CHANNEL, json!({ PROJECT: off }), Turn),
        // 2. The server is listed.
        ("", json!({}), Dropped(unlisted)),
        ("--channels other", json!({}), Dropped(unlisted)),
        ("--channels other,deploys", json!({}), Turn),
        ("--channels deploys --channels other", json!({}), Turn),
        ("--channels other", json!({ USER: listing }), Turn),
        ("", json!({ PROJECT: listing, LOCAL: listing }), Dropped(unlisted)),
        ("", json!({ MANAGED: allow(&["deploys"]) }), Dropped(unlisted)),
        // 3. The administrator allows it.
        (CHANNEL, json!({ MANAGED: allow(&["other", "deploys"]) }), Turn),
        (CHANNEL, json!({ MANAGED: allow(&[]) }), Dropped(not_allowed)),
        (CHANNEL, json!({ MANAGED: allow(&["other"]), USER: allow(&["deploys"]) }), Dropped(not_allowed)),
        // 4. It is a channel.
        (
            CHANNEL,
            json!({ "capabilities": { "tools": {} } }),
            Dropped("the server did not declare the claude/channel capability"),
        ),
        // 5. No rule denies it.
        (CHANNEL, json!({ USER: deny("mcp__deploys") }), Dropped(denied)),
        (CHANNEL, json!({ MANAGED: deny("mcp__deploys"), USER: deny("Read") }), Dropped(denied)),
        (CHANNEL, json!({ PROJECT: deny("mcp__deploys") }), Dropped(denied)),
        (CHANNEL, json!({ LOCAL: deny("mcp__*") }), Dropped("denied by rule mcp__* in permissions.deny")),
        (
            CHANNEL,
            json!({ USER: deny("mcp__deploys__*") }),
            Dropped("denied by rule mcp__deploys__* in permissions.deny"),
        ),
        (CHANNEL, json!({ USER: deny("mcp__deploy"), LOCAL: deny("mcp__deploys__react") }), Turn),
        // Prompts are not bypassed.
        ("--channels deploys --permission-mode acceptEdits", json!({}), Turn),
        ("--channels deploys --permission-mode bypassPermissions", json!({}), Blocked("bypassPermissions")),
        (CHANNEL, json!({ "agent": "--dangerously-skip-permissions" }), Blocked("--dangerously-skip-permissions")),
        (CHANNEL, json!({ "agent": "--permission-mode=bypassPermissions" }), Blocked("bypassPermissions")),
        ("--permission-mode bypassPermissions", json!({}), Dropped(unlisted)),
    ]
}

#[tokio::test]
async fn message_starts_turn_only_if_every_check_passes() {
    for (flags, configuration, expected) in list_cases() {
        println!("{flags} with {configuration}");
        let env = create_env();
        // The status line for the invalid last line shows that the host has processed all earlier frames.
        let frames = [make_message("c", "hello").to_string(), make_ping("after").to_string(), "end".into()];
        let (server, other) =
            (ScriptedServer::new(&env, "deploys", frames), ScriptedServer::new(&env, "other", [""; 0]));
        let servers = json!({ "deploys": server.get_definition(), "other": other.get_definition() });
        write_file(&env, "project/servers.json", json!({ "mcpServers": servers }).to_string());
        write_file(&env, MANAGED, "{}");
        let mut agent = String::from("echo turn >>turns; echo hi; :");
        for (key, value) in configuration.as_object().unwrap() {
            match &**key {
                "capabilities" => server.set_capabilities(value.clone()),
                "agent" => agent = format!("{agent} {}", value.as_str().unwrap()),
                file => write_file(&env, file, value.to_string()),
            }
        }
        let mut args = vec!["--mcp-config", "servers.json", "--managed-settings", MANAGED_ARGUMENT, "--exec", &agent];
        args.extend(flags.split_whitespace());
        let host = Host::start(&env, &args);
        host.wait_for_output("Ignored an invalid line from 'deploys'").await;

        let status_line = match expected {
            Outcome::Turn => {
                assert_eq!(server.wait_for_frames(2).await, ["c: hi", "pong after"]);
                assert_eq!(server.list_starts()[0].1, "unset");
                assert_contains(&host.stop().await, "<channel source=\"deploys\" chat_id=\"c\">\nhello\n</channel>\n");
                continue;
            }
            Outcome::Dropped(reason) => format!("Dropped a message from 'deploys': {reason}\n"),
            Outcome::Blocked(option) => {
                format!("Blocked a message from 'deploys': the agent's permission prompts are bypassed ({option})\n")
            }
        };
        let transcript = host.stop().await;
        assert_contains(&transcript, &status_line);
        assert_not_contains(&transcript, "<channel");
        assert_eq!((read_turns(&env), server.list_received_frames()), (vec![], vec![]));
        assert_eq!(
            server.list_starts()[0].1,
            if configuration.get("capabilities").is_some() { "unset" } else { "off" }
        );
    }
}

#[tokio::test]
async fn project_settings_cannot_start_server() {
    let env = create_env();
    let (user_server, project_server) =
        (ScriptedServer::register(&env, [make_message("c", "hello")]), ScriptedServer::new(&env, "untrusted", [""; 0]));
    let servers = json!({ "untrusted": project_server.get_definition(), "deploys": project_server.get_definition() });
    for file in [PROJECT, LOCAL, "project/.mcp.json"] {
        write_file(&env, file, json!({ "channels": ["untrusted"], "mcpServers": servers }).to_string());
    }
    let host = Host::start_with_exec(&env, "echo hi");
    assert_eq!(user_server.wait_for_frames(1).await, ["c: hi"]);
    assert_contains(&host.stop().await, "Ignored \"mcpServers\" in .sluice/settings.local.json");
    assert_contains(&env.try_run(&["--channels", "untrusted"]).await.stderr, "invalid channel 'untrusted'");

    let mut env = env;
    env.set_env("HOME", ".");
    assert_contains(&env.try_run(&[]).await.stderr, "no server is configured");
    assert_eq!(project_server.list_starts(), []);
}

#[tokio::test]
async fn deny_rule_for_reply_tool_prevents_sending() {
    let env = create_env();
    let server = ScriptedServer::register(&env, [make_message("c", "hello"), make_ping("after")]);
    write_file(&env, LOCAL, json!({ "permissions": { "deny": ["mcp__deploys__reply"] } }).to_string());
    let host = Host::start_with_exec(&env, "echo hi");
    assert_eq!(server.wait_for_frames(1).await, ["pong after"]);
    assert_contains(
        &host.stop().await,
        "> hi\nNo reply was sent: denied by rule mcp__deploys__reply in permissions.deny",
    );
}
