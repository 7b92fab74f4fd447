//! `doctor`'s checks of Claude Code, the state directory and the sessions, and its fixes for rejected requests.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::{TOKEN, WebhookFixture};
use crate::support::{assert_contains, assert_not_contains};

async fn create_healthy_fixture() -> WebhookFixture {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.install_on_path();
    webhook.run(&["setup", "--yes"]).await;
    webhook.write_claude_settings(json!({ "enabledPlugins": { "webhook@sluice": true } }));
    webhook
}

#[tokio::test]
async fn healthy_channel_has_no_fixes_and_color_needs_terminal() {
    let webhook = create_healthy_fixture().await;
    let _session = webhook.start_session().await;
    let report = webhook.run_doctor(0).await;
    assert_not_contains(&report, "fix:");
    assert_not_contains(&report, TOKEN);
    assert_contains(&webhook.spawn_in_terminal(&["doctor"]).wait_for_exit_code(0).await, "\x1b[32mok");
}

#[tokio::test]
async fn doctor_json_lists_each_check_and_keeps_exit_code() {
    let output = WebhookFixture::new(&[]).try_run(&["doctor", "--json"]).await;
    let report: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((output.code, &report["errors"], &report["program"]), (Some(1), &json!(1), &json!("sluice-webhook")));
    let checks = report["checks"].as_array().unwrap();
    assert_eq!((&checks[0]["section"], &checks[0]["status"]), (&json!("Channel"), &json!("ok")));
    let error = checks.iter().find(|check| check["status"] == "error").unwrap();
    assert_contains(error["message"].as_str().unwrap(), "is not on PATH");
    assert_contains(error["fix"].as_str().unwrap(), "to PATH");
}

#[tokio::test]
async fn doctor_creates_no_files() {
    let webhook = WebhookFixture::new(&[]);
    let report = webhook.run_doctor(1).await;
    assert_contains(&report, "sluice-webhook is not on PATH");
    assert_contains(&report, "webhook@sluice is not installed");
    assert!(!webhook.state_directory.exists());
}

#[tokio::test]
async fn doctor_warns_about_other_binary_on_path() {
    let webhook = create_healthy_fixture().await;
    let found = webhook.ensure_directory("bin").join("sluice-webhook");
    fs::rename(found.with_file_name("claude"), found).unwrap();
    assert_contains(&webhook.run_doctor(0).await, "which is not this program");
}

#[tokio::test]
async fn suggested_chmod_fixes_shared_file_errors() {
    let mut webhook = create_healthy_fixture().await;
    let state = webhook.ensure_directory("home/my state");
    webhook.set_env("WEBHOOK_STATE_DIR", state.display());
    fs::write(state.join(".env"), "").unwrap();
    fs::set_permissions(state.join(".env"), Permissions::from_mode(0o640)).unwrap();
    fs::set_permissions(&state, Permissions::from_mode(0o755)).unwrap();
    let report = webhook.run_doctor(2).await;
    assert_not_contains(&report, &webhook.ensure_directory("home").display().to_string());
    for fix in report.lines().filter_map(|line| line.trim().strip_prefix("fix: chmod")) {
        let mut shell = webhook.build_command_for("/bin/sh".as_ref());
        assert!(shell.args(["-c", &format!("/bin/chmod {fix}")]).status().await.unwrap().success());
    }
    webhook.run_doctor(0).await;
}

#[tokio::test]
async fn doctor_interprets_variables_like_claude_code() {
    let mut webhook = create_healthy_fixture().await;
    for (variable, value, error_count) in [
        ("DISABLE_TELEMETRY", "0", 1),
        ("DISABLE_TELEMETRY", "", 0),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "false", 1),
        ("DO_NOT_TRACK", "1", 1),
        ("DO_NOT_TRACK", "0", 0),
        ("DISABLE_GROWTHBOOK", "True", 1),
        ("CLAUDE_CODE_USE_BEDROCK", "1", 1),
        ("CLAUDE_CODE_USE_VERTEX", "1", 1),
        ("CLAUDE_CODE_USE_FOUNDRY", "1", 1),
    ] {
        webhook.set_env(variable, value);
        assert_eq!(webhook.run_doctor(error_count).await.contains(variable), error_count > 0);
        webhook.env.remove(variable);
    }
    webhook.write_claude_settings(
        json!({ "env": { "DO_NOT_TRACK": 1, "ANTHROPIC_API_KEY": sluice_fakes::SECRET_MARKER } }),
    );
    assert_contains(&webhook.run_doctor(1).await, "Remove it from `env` in ~/.claude/settings.json");
    fs::write(
        webhook.ensure_directory("project/.claude").join("settings.local.json"),
        r#"{"env":{"DO_NOT_TRACK":""}}"#,
    )
    .unwrap();
    webhook.run_doctor(0).await;
}

#[tokio::test]
async fn doctor_reports_claude_code_variables_as_errors_only_for_claude_code() {
    let mut webhook = create_healthy_fixture().await;
    webhook.set_env("DISABLE_TELEMETRY", "1");
    let session = webhook.build_session().client("sluice-host").start().await;
    assert_contains(&webhook.run_doctor(0).await, "The most recent host is sluice-host");
    session.close().await;
    assert_contains(&webhook.run_doctor(0).await, "warning: DISABLE_TELEMETRY");
    let _session = webhook.build_session().client("claude-code").env("SLUICE_CHANNEL", "on").start().await;
    assert_contains(&webhook.run_doctor(1).await, "error:   DISABLE_TELEMETRY");
}

#[tokio::test]
async fn status_does_not_report_server_name_as_host_name() {
    let webhook = WebhookFixture::new(&[]);
    let _session = webhook.build_session().client("webhook").start().await;
    webhook.wait_for_status("the host is an unidentified MCP client").await;

    let mut launch = webhook.build_session().with_claude_parent(&[]).client("alerts");
    launch.command.arg0("codebuddy");
    let _codebuddy_session = launch.initialize().await;
    webhook.wait_for_status("the host is CodeBuddy Code").await;
}

#[tokio::test]
async fn doctor_checks_claude_code_settings() {
    let webhook = create_healthy_fixture().await;
    for (settings, error_count, expected) in [
        (
            r#"{"enabledPlugins":{"webhook@other":true,"webhook@sluice":true}}"#,
            1,
            "claude plugin disable webhook@other",
        ),
        (
            r#"{"enabledPlugins":{"webhook@other":false,"webhook@sluice":false}}"#,
            0,
            "claude plugin enable webhook@sluice",
        ),
        (r#"{"enabledPlugins":{"webhook@a; b":true}}"#, 1, "claude plugin disable 'webhook@a; b'"),
        (r#"{"disableAllHooks":true}"#, 0, "Hooks are off"),
        (r#"{"enabledPlugins":"#, 1, "failed to parse ~/.claude/settings.json"),
    ] {
        webhook.write_claude_settings(settings);
        assert_contains(&webhook.run_doctor(error_count).await, expected);
    }
}

#[tokio::test]
async fn doctor_warns_about_plugin_version_until_setup_updates_it() {
    let webhook = create_healthy_fixture().await;
    fs::write(
        webhook.ensure_directory("home/.claude/channels/sluice-marketplace/plugins/webhook/hooks").join("hooks.json"),
        "{}",
    )
    .unwrap();
    assert_contains(&webhook.run_doctor(0).await, "another version");
    webhook.run(&["setup", "--yes"]).await;
    assert_not_contains(&webhook.run_doctor(0).await, "another version");
}

#[tokio::test]
async fn standby_is_error_while_no_session_listens() {
    let webhook = create_healthy_fixture().await;
    let _standby_session = webhook.build_session().with_claude_parent(&[]).initialize().await;
    webhook.wait_for_status("Standing by").await;
    assert_contains(
        &webhook.run_doctor(1).await,
        "fix: Launch it as `claude --dangerously-load-development-channels plugin:webhook@sluice`",
    );
    let _listening = webhook.start_session().await;
    assert_contains(&webhook.run_doctor(0).await, "stands by");
}

#[tokio::test]
async fn doctor_counts_pending_events_without_showing_them() {
    let webhook = create_healthy_fixture().await;
    let _listener = webhook.start_listener().await;
    webhook.post_text("private words").await;
    let report = webhook.run_doctor(0).await;
    assert_contains(&report, &format!("1 event waiting in webhook:{}, 1 with no session", webhook.port));
    assert_not_contains(&report, "private words");
}

#[tokio::test]
async fn occupied_port_and_invalid_access_rules_are_errors() {
    let webhook = create_healthy_fixture().await;
    let occupied_port = std::net::TcpListener::bind(("127.0.0.1", webhook.port)).unwrap();
    let listener = webhook.spawn_listener();
    webhook.wait_for_status("failed to listen").await;
    assert_contains(&webhook.run_doctor(1).await, "--listen-port");
    listener.kill().await;
    drop(occupied_port);
    webhook.run(&["access", "policy", "disabled"]).await;
    assert_contains(&webhook.run_doctor(1).await, "fix: sluice-webhook access policy allowlist");
    fs::write(webhook.state_directory.join("access.json"), "{").unwrap();
    let report = webhook.run_doctor(1).await;
    assert_contains(&report, &format!("failed to parse {}", webhook.state_directory.join("access.json").display()));
}

#[tokio::test]
async fn doctor_suggests_fix_for_each_rejection() {
    let webhook = create_healthy_fixture().await;
    webhook.run(&["access", "add", "gh", "--scheme", "github"]).await;
    let _listener = webhook.start_listener().await;
    for (path, reason, fix) in [
        ("/", "missing credential", "`sluice-webhook access token` prints"),
        ("/hook/gh", "/hook/gh", "`sluice-webhook access token gh` prints"),
        ("/hook/other", "no sender has this path", "access add NAME"),
    ] {
        assert_eq!(webhook.post_unauthenticated(path).body("{}").send().await.unwrap().status(), 401);
        webhook.wait_for_log(reason).await;
        crate::support::wait_until(fix, async || webhook.run_doctor(0).await.contains(fix)).await;
    }
}
