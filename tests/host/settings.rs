//! Settings files: encodings, precedence and startup errors.

use serde_json::json;

use super::{
    ECHO, Host, LOCAL, MANAGED, MANAGED_ARGUMENT, PROJECT, ScriptedServer, USER, create_env, make_message, write_file,
};
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn settings_load_from_utf8_and_utf16_with_bom_and_crlf() {
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for encode in encodings {
        let env = create_env();
        let server = ScriptedServer::new(&env, "déploys", [make_message("c", "hello")]);
        let settings =
            json!({ "theme": 1, "channels": ["déploys"], "mcpServers": { "déploys": server.get_definition() } });
        write_file(&env, USER, encode(&format!("\u{feff}{settings:#}\n").replace('\n', "\r\n")));
        write_file(&env, LOCAL, encode("\u{feff}\r\n"));
        let host = Host::start(&env, &["--exec", ECHO]);
        assert_eq!(server.wait_for_frames(1).await, ["c: hello"]);
        host.stop().await;
    }
}

#[tokio::test]
async fn invalid_settings_fail_with_file_line_and_column() {
    let oversized = vec![b' '; 2 << 20];
    let cases: [(&str, &[u8], &str); 9] = [
        (USER, b"{\r\n  \"channels\": [],\r\n}", "trailing comma at line 3 column 1"),
        (USER, b"{\n\"channelsEnabled\": \"false\"}", "invalid type: string, expected a boolean at line 2 column 26"),
        (USER, b"{\n \"a\": \"caf\xe9\"}", "invalid UTF-8 at line 2 column 11"),
        (USER, &oversized, "the file is larger than 1 MB"),
        (PROJECT, b"{ // why\n}", "key must be a string at line 1 column 3"),
        (LOCAL, br#"{"permissions": []}"#, "invalid type: sequence, expected an object at line 1 column"),
        (MANAGED, b"[]", "invalid type: sequence, expected an object at line 1 column"),
        (MANAGED, br#"{"allowedChannelServers": "a"}"#, "invalid type: string, expected a sequence at line 1"),
        ("project/servers.json", br#"{"mcpServers": {"a": {"env": "KEY=secret"}}}"#, "invalid type: string, expected"),
    ];
    for (file, content, expected_error) in cases {
        let env = create_env();
        let server = ScriptedServer::register(&env, [""; 0]);
        write_file(&env, MANAGED, "{}");
        write_file(&env, "project/servers.json", "{}");
        write_file(&env, file, content);
        let output = env.try_run(&["--mcp-config", "servers.json", "--managed-settings", MANAGED_ARGUMENT]).await;
        assert_eq!((output.code, server.list_starts()), (Some(1), vec![]));
        assert_contains(&output.stderr, "error: failed to parse ");
        assert_contains(&output.stderr, &format!("{}: {expected_error}", file.trim_start_matches("project/")));
        assert_not_contains(&output.stderr, "secret");
    }
}

#[tokio::test]
async fn unsupported_settings_key_is_reported() {
    let env = create_env();
    write_file(&env, USER, r#"{"$schema": "", "allowedChannelServers": []}"#);
    write_file(&env, MANAGED, r#"{"channelsenabled": false}"#);
    write_file(&env, "project/servers.json", r#"{"servers": {}}"#);
    let stdout = env.try_run(&["--mcp-config", "servers.json", "--managed-settings", MANAGED_ARGUMENT]).await.stdout;
    assert_contains(&stdout, r#"Ignored "allowedChannelServers" in user settings"#);
    assert_contains(
        &stdout,
        r#"Ignored "channelsenabled" in managed settings: the supported keys are channelsEnabled"#,
    );
    assert_contains(&stdout, r#"Ignored "servers" in --mcp-config"#);
    assert_not_contains(&stdout, "$schema");
}

#[tokio::test]
async fn startup_failure_reports_cause() {
    let env = create_env();
    let servers = json!({ "missing": { "command": "no-such-server" }, "remote": { "type": "http", "url": "unused" } });
    write_file(&env, "project/servers.json", json!({ "mcpServers": servers }).to_string());
    for (args, expected_error) in [
        ("", "no server is configured. Specify one"),
        (
            "--channels telegrm",
            "invalid channel 'telegrm': not a built-in server (webhook, telegram, discord, slack, web)",
        ),
        ("--channels a,,b", "must not be blank"),
        ("--mcp-config absent.json", "failed to read absent.json"),
        ("--managed-settings absent.json", "failed to read absent.json"),
        ("--mcp-config servers.json --channels missing", "'missing': failed to start no-such-server"),
        ("--mcp-config servers.json --channels remote", "only stdio servers are supported"),
        ("--exec cat --timeout 0s", "expected a positive duration such as 90s or 10m"),
        ("--exec cat --agent claude", "cannot be used with"),
        ("--permission-mode bypass", "possible values"),
    ] {
        let output = env.try_run(&args.split_whitespace().collect::<Vec<_>>()).await;
        assert_ne!(output.code, Some(0), "{args}");
        assert_contains(&output.stderr, expected_error);
    }
    env.ensure_directory(PROJECT);
    assert_contains(&env.try_run(&[]).await.stderr, "settings.json: not a regular file");
}

#[tokio::test]
async fn server_definition_precedence_is_managed_then_config_then_user() {
    let env = create_env();
    let user_server = ScriptedServer::register(&env, [""; 0]);
    let mut args = vec!["--channels", "deploys", "--exec", ECHO];
    for (flag, file) in [("--mcp-config", "config.json"), ("--managed-settings", "managed.json")] {
        let server = ScriptedServer::new(&env, flag, [make_message("c", file)]);
        let servers = json!({ "deploys": server.get_definition(), "missing": { "command": "no-such-server" } });
        write_file(&env, &format!("project/{file}"), json!({ "mcpServers": servers }).to_string());
        args.extend([flag, file]);
        let host = Host::start(&env, &args);
        assert_eq!(server.wait_for_frames(1).await, [format!("c: {file}")]);
        assert_contains(&host.stop().await, "Skipped 'missing': failed to start no-such-server");
    }
    assert_eq!(user_server.list_starts(), []);
}
