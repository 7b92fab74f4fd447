//! Whether a session gets events depends on how Claude Code was launched.

use std::fs;

use serde_json::json;

use super::WebhookFixture;
use crate::support::{Session, assert_contains};

const FLAG: &str = "--dangerously-load-development-channels";

/// Asserts that `status` shows `reason`, and that an event stays queued for the next session.
async fn assert_event_stays_queued(webhook: &WebhookFixture, mut session: Session, reason: &str) {
    assert_contains(&webhook.wait_for_status("Claude Code would discard them").await, reason);
    webhook.wait_until_listening().await;
    webhook.post_text("kept").await;
    webhook.wait_for_status("1 with no session to go to").await;
    assert_eq!(webhook.start_session().await.receive_text().await, "kept");
    assert_eq!(session.drain_messages().await, []);
}

async fn assert_event_is_delivered(webhook: &WebhookFixture, mut session: Session) {
    webhook.wait_until_listening().await;
    webhook.post_text("delivered").await;
    assert_eq!(session.receive_text().await, "delivered");
}

#[tokio::test]
async fn disabling_variable_keeps_events_queued() {
    for (name, value) in [("DISABLE_TELEMETRY", "0"), ("DO_NOT_TRACK", "1"), ("CLAUDE_CODE_USE_BEDROCK", "true")] {
        let webhook = WebhookFixture::new(&[]);
        let builder = webhook.build_session().with_claude_parent(&[FLAG, "server:webhook"]);
        assert_event_stays_queued(&webhook, builder.env(name, value).initialize().await, &format!("{name} is set"))
            .await;
    }
}

#[tokio::test]
async fn disabling_variable_in_claude_settings_keeps_events_queued() {
    let webhook = WebhookFixture::new(&[]);
    webhook.write_claude_settings(json!({ "env": { "DISABLE_GROWTHBOOK": 1 } }));
    let session = webhook.build_session().with_claude_parent(&[FLAG, "server:webhook"]).initialize().await;
    assert_event_stays_queued(&webhook, session, "DISABLE_GROWTHBOOK is set").await;
}

#[tokio::test]
async fn disabling_variable_is_ignored_by_other_hosts_and_by_override() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.set_env("DISABLE_TELEMETRY", "1");
    assert_event_is_delivered(&webhook, webhook.build_session().initialize().await).await;

    let mut webhook = WebhookFixture::new(&[]);
    webhook.set_env("DISABLE_TELEMETRY", "1");
    let builder = webhook.build_session().with_claude_parent(&[FLAG, "server:webhook"]);
    assert_event_is_delivered(&webhook, builder.env("SLUICE_CHANNEL", "on").initialize().await).await;
}

#[tokio::test]
async fn flag_must_name_server_as_in_mcp_configuration() {
    for (path, entry) in [
        ("project/.mcp.json", "server:other"),
        ("project/.mcp.json", "server:hooks"),
        ("home/.claude.json", "server:other"),
        ("project/extra.json", "server:other"),
    ] {
        let webhook = WebhookFixture::new(&[]);
        let servers = json!({
            "hooks": { "command": "sluice-webhook", "args": webhook.flags },
            "other": { "command": "sluice-webhook", "args": ["--listen-port", "1"] },
        });
        webhook.ensure_directory("home");
        let builder = webhook.build_session().with_claude_parent(&["--mcp-config", "extra.json", FLAG, entry]);
        fs::write(webhook.root().join(path), json!({ "mcpServers": servers }).to_string()).unwrap();
        let session = builder.initialize().await;
        if entry == "server:hooks" {
            assert_event_is_delivered(&webhook, session).await;
        } else {
            assert_event_stays_queued(&webhook, session, "this channel needs server:hooks").await;
        }
    }
}

#[tokio::test]
async fn background_session_uses_flags_of_its_job() {
    let webhook = WebhookFixture::new(&[]);
    let start_job = async |name: &str, flags: &[&str]| {
        let job_directory = webhook.ensure_directory(name);
        fs::write(job_directory.join("state.json"), json!({ "respawnFlags": flags }).to_string()).unwrap();
        let builder = webhook.build_session().with_claude_parent(&["bg-spare", "--bg-spare", "claim.sock"]);
        builder.env("CLAUDE_JOB_DIR", job_directory.to_str().unwrap()).initialize().await
    };
    let _without_flag = start_job("plain", &["--model", "small"]).await;
    webhook.wait_for_status("Standing by").await;
    assert_event_is_delivered(&webhook, start_job("channel", &[FLAG, "server:webhook"]).await).await;
}
