//! Flags in `.env`, and the validation and listing of a sender's rules.

use serde_json::{Value, json};

use super::provider_client::get_unix_time;
use super::{WebhookFixture, expect_accepted, expect_status};
use crate::support::{assert_contains, assert_not_contains, find_free_port};

#[tokio::test]
async fn env_file_sets_flags_and_applies_without_restart() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.flags.clear();
    let format_settings = |port: u16| {
        format!(
            "WEBHOOK_LISTEN_HOST=localhost\r\nWEBHOOK_LISTEN_PORT=\"{port}\"\r\nWEBHOOK_ENABLE_REPLY=True\r\nWEBHOOK_NO_AUTH=1"
        )
    };
    webhook.write_state_file(".env", format_settings(webhook.port));
    let mut session = webhook.start_session().await;
    let tools = session.server.request("tools/list", json!({})).await.unwrap();
    assert_eq!(tools["tools"][0]["name"], "reply");
    expect_accepted(webhook.post_unauthenticated("/").body("first port")).await;
    assert_eq!(session.receive_event().await.get("chat_id"), Some("sender:default"));
    webhook.wait_until_queue_empty().await;

    webhook.port = find_free_port();
    webhook.write_state_file(".env", format_settings(webhook.port));
    webhook.wait_until_listening().await;
    webhook.post_text("second port").await;
    assert_eq!(session.receive_text().await, "second port");
}

#[tokio::test]
async fn flag_overrides_env_file_and_invalid_value_is_reported() {
    let webhook = WebhookFixture::new(&[]);
    webhook.write_state_file(".env", format!("WEBHOOK_LISTEN_PORT={}", find_free_port()));
    let _listener = webhook.start_listener().await;
    webhook.write_state_file(".env", "WEBHOOK_LISTEN_PORT=http");
    webhook.wait_for_status("WEBHOOK_LISTEN_PORT=\"http\": expected a port number").await;
    webhook.write_state_file(".env", "");
    webhook.wait_until_listening().await;
}

#[tokio::test]
async fn no_auth_with_public_host_in_env_file_is_an_error() {
    let webhook = WebhookFixture::new(&[]);
    webhook.write_state_file(".env", "WEBHOOK_NO_AUTH=yes\nWEBHOOK_LISTEN_HOST=0.0.0.0");
    assert_contains(&webhook.try_run(&["doctor"]).await.stdout, "--no-auth requires a loopback");
}

#[tokio::test]
async fn filter_term_that_cannot_match_is_refused_with_suggestion() {
    let webhook = WebhookFixture::new(&[]);
    for (scheme, events, expected) in [
        ("alertmanager", "fireing", r#"Did you mean "firing"?"#),
        ("grafana", "firing:critcal", r#"Did you mean "critical"?"#),
        ("alertmanager", "firing:resolved", r#"Did you mean "firing,resolved"?"#),
        ("github", "push,-pull_requests", r#"Did you mean "pull_request"?"#),
        ("github", "push:failure", "a push event has no action, status or severity"),
        ("gitlab", "workflow_run", "The event types are: access_token"),
        ("gitea", "pull_request:synchronize", r#"Did you mean "synchronized"?"#),
        ("pagerduty", "incident.trigered", r#"Did you mean "triggered"?"#),
        ("sentry", "level=fatal", "is not a field"),
    ] {
        let output = webhook.try_run(&["access", "add", "a", "--scheme", scheme, "--events", events]).await;
        assert_eq!(output.code, Some(1), "{events}");
        assert_contains(&output.stderr, expected);
    }
    for (scheme, events) in [
        ("alertmanager", "firing:p1,severity=pager"),
        ("github", "repository_dispatch:deploy,workflow_run.completed:timed_out:failure,event=a_future_type"),
        ("standard", "invoice.paid"),
        ("pagerduty", "incident.responder.added,incident:triggered:high"),
        ("slack", "slash_command:deploy"),
    ] {
        webhook.add_provider(scheme, &["--events", events]).await;
    }

    let file = webhook.read_state_file("access.json").replace("firing:p1", "fireing");
    webhook.write_state_file("access.json", file);
    assert_contains(&webhook.try_run(&["doctor"]).await.stdout, r#"Did you mean "firing"?"#);
}

#[tokio::test]
async fn filter_accepts_documented_event_types_and_actions() {
    let webhook = WebhookFixture::new(&[]);
    for (scheme, events) in [
        ("github", "sub_issues.sub_issue_added,organization:member_added,repository_vulnerability_alert:create:high"),
        ("gitlab", "project_create,subgroup_destroy,user_add_to_group,gitlab_subscription_member_approvals:deny"),
        ("sentry", "activity_alert,preprod_artifact.size_analysis_completed,pr_created"),
        ("pagerduty", "incident.incident_type.changed,incident.role.assigned,incident.task"),
        ("slack", "slash_command:call"),
        ("gitea", "pull_request_review:pull_request_approved,workflow_run:action_run_failure"),
        ("gitea", "issue_label,pull_request_sync,workflow_run:running,workflow_job_failure:job_completed"),
        ("gitlab", "deployment:approved,deployment:rejected,build:failed,expiring_access_token,confidential_note"),
    ] {
        webhook.add_provider(scheme, &["--events", events]).await;
        webhook.run(&["access", "remove", scheme]).await;
    }
}

#[tokio::test]
async fn doctor_suggests_clock_synchronization_for_stale_timestamp() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let grafana = webhook.add_provider("grafana", &[]).await;
    expect_status(401, grafana.post_with_id("1", get_unix_time() - 900, "", "{}")).await;
    expect_status(415, grafana.post("", "{}").header("Content-Encoding", "br")).await;
    webhook.wait_for_log("must use gzip").await;
    let report = webhook.try_run(&["doctor"]).await.stdout;
    assert_contains(&report, "Synchronize the clocks");
    assert_not_contains(&report, "the secret");
}

#[tokio::test]
async fn access_list_prints_rules_without_secrets() {
    let webhook = WebhookFixture::new(&[]);
    let github = webhook.add_provider("github", &["--events", "push", "--coalesce", "off"]).await;
    assert_eq!(webhook.run(&["access", "list"]).await, webhook.run(&["access"]).await);
    let output = webhook.run(&["access", "list", "--json"]).await;
    let list: Value = serde_json::from_str(&output).unwrap();
    assert_eq!((&list["policy"], &list["senders"][0]["name"]), (&json!("allowlist"), &json!("default")));
    let expected = json!({
        "name": "github", "scheme": "github", "path": "/hook/github", "events": ["push"],
        "authors": ["OWNER", "MEMBER", "COLLABORATOR"], "approver": false, "reply_to": null, "coalesce": "off",
        "previous_secret_valid_until": null,
    });
    assert_eq!(list["senders"][1], expected);
    assert_not_contains(&webhook.wait_for_log("Added sender github").await, &github.secret);
}
