//! The summaries of each provider's events.

use serde_json::{Value, json};

use super::provider_client::read_payload_file;
use super::{WebhookFixture, expect_accepted};
use crate::support::{assert_contains, assert_not_contains};

#[tokio::test]
async fn failed_job_has_same_summary_as_json_or_form() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let github = webhook.add_provider("github", &[]).await;
    let body = json!({
        "action": "completed",
        "repository": { "id": 1, "full_name": "acme/app", "private": true },
        "workflow_job": {
            "run_id": 9, "name": "orders", "workflow_name": "Nightly", "conclusion": "failure", "head_branch": "a+b",
            "head_sha": "0123456789abcdef", "html_url": "https://hub.example/acme/app/actions/runs/9/job/3",
            "steps": [
                { "number": 1, "name": "Prepare", "conclusion": "success" },
                { "number": 2, "name": "Import 100%", "conclusion": "failure" },
            ],
        },
    });
    let run = json!({ "id": 9, "conclusion": "failure", "event": "push", "head_repository": body["repository"] });
    let run = json!({ "action": "completed", "repository": body["repository"], "workflow_run": run });
    let run_event = github.deliver(&mut session, "workflow_run", &run).await;
    let event = github.deliver(&mut session, "workflow_job", &body).await;
    let expected = "GitHub acme/app: job orders of workflow Nightly failed\nFailed step: Import 100% (step 2)\n\
                    Branch: a+b\nCommit: 0123456789ab\nhttps://hub.example/acme/app/actions/runs/9/job/3";
    assert_eq!(event.content, expected);
    let fields = ["event", "severity", "chat_id", "url"].map(|key| event.get(key).unwrap());
    assert_eq!(fields, ["workflow_job", "error", "sender:github/acme/app/runs/9", expected.lines().last().unwrap()]);
    assert_eq!(serde_json::from_str::<Value>(&read_payload_file(&event)).unwrap(), body);

    let escaped: String = body.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect();
    expect_accepted(github.post("workflow_job", format!("payload={escaped}"))).await;
    assert_eq!(session.receive_text().await, expected);
    assert_eq!(run_event.get("chat_id"), event.get("chat_id"));
}

#[tokio::test]
async fn alert_group_sorts_by_severity_and_keeps_chat() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let alertmanager = webhook.add_provider("alertmanager", &["--coalesce", "off"]).await;
    let build_alert = |status: &str, name: &str, severity: &str| {
        json!({
            "status": status, "labels": { "alertname": name, "severity": severity, "site": "north" },
            "annotations": { "runbook": "r", "summary": format!("{name} is bad") },
        })
    };
    let build_group = |key: &str, status: &str, alerts: Vec<Value>| json!({ "groupKey": key, "status": status, "commonLabels": { "site": "north" }, "alerts": alerts });
    let mut alerts = vec![build_alert("resolved", "Disk", "critical")];
    alerts.extend(vec![build_alert("firing", "Load", "warning"); 200]);
    alerts.push(build_alert("firing", "Down", "critical"));
    let firing = alertmanager.deliver(&mut session, "", &build_group("a", "firing", alerts)).await;
    let start = "Alertmanager firing (202 alerts, 1 resolved): Down, Load, Disk\nLabels: site=north\n\
                 - Down (severity=critical) | summary: Down is bad, runbook: r\n- Load";
    assert!(firing.content.starts_with(start) && firing.content.ends_with("- and 192 more"), "{}", firing.content);
    assert_eq!((firing.get("status"), firing.get("severity")), (Some("firing"), Some("critical")));

    // An identical body is a repeated alert notification, not a duplicate delivery.
    for (key, is_same) in [("a", true), ("a", true), ("b", false)] {
        let next = alertmanager.deliver(&mut session, "", &build_group(key, "resolved", Vec::new())).await;
        assert_eq!(next.get("chat_id") == firing.get("chat_id"), is_same);
    }
}

#[tokio::test]
async fn errors_incidents_and_unknown_events_are_summarized() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let (sentry, pagerduty) = (webhook.add_provider("sentry", &[]).await, webhook.add_provider("pagerduty", &[]).await);
    let standard = webhook.add_provider("standard", &[]).await;
    let frames = json!([
        { "filename": "cart.py", "lineno": 12, "function": "total", "in_app": true },
        { "filename": "decimal.py", "lineno": 80, "in_app": false },
    ]);
    let error = json!({
        "title": "ZeroDivisionError", "level": "fatal", "issue_id": "5", "tags": [["environment", "live"]],
        "exception": { "values": [{ "stacktrace": { "frames": frames } }] },
    });
    let incident = json!({ "id": "Q1", "summary": "Checkout is down" });
    let note =
        json!({ "event_type": "incident.annotated", "data": { "incident": incident, "content": "rolled back" } });
    let invoice = json!({ "amount": 5, "api_key": "in the file", "lines": vec!["x".repeat(99); 999], "id": "in_1" });
    for (provider, kind, body, chat, expected) in [
        (
            &sentry,
            "event_alert",
            json!({ "action": "triggered", "data": { "event": error, "triggered_rule": "Any crash" } }),
            "sender:sentry/issue-5",
            "Sentry event alert triggered: ZeroDivisionError\nRule: Any crash\nEnvironment: live\nAt: cart.py:12 in total",
        ),
        (
            &sentry,
            "issue",
            json!({ "action": "created", "data": { "issue": { "id": "5", "shortId": "SHOP-1", "title": "Boom" } } }),
            "sender:sentry/issue-5",
            "Sentry issue created: SHOP-1 Boom",
        ),
        (
            &sentry,
            "comment",
            json!({ "action": "created", "data": { "issue_id": 5, "comment": "mine" } }),
            "sender:sentry/issue-5",
            "Sentry comment created on issue 5\n> mine",
        ),
        (
            &sentry,
            "novelty",
            json!({ "action": "begun", "data": { "size": 3 } }),
            "sender:sentry",
            "Sentry novelty begun\nsize: 3",
        ),
        (
            &pagerduty,
            "",
            json!({ "event": note }),
            "sender:pagerduty/incident-Q1",
            "PagerDuty incident.annotated: Checkout is down\n> rolled back",
        ),
        (
            &standard,
            "",
            json!({ "type": "invoice.paid", "data": invoice }),
            "sender:standard/in_1",
            "Webhook event invoice.paid\nid: in_1\namount: 5",
        ),
    ] {
        let event = provider.deliver(&mut session, kind, &body).await;
        assert_eq!((&*event.content, event.get("chat_id")), (expected, Some(chat)));
    }

    webhook.run(&["access", "set", "sentry", "--events", "all"]).await;
    let installation = json!({ "data": { "installation": { "code": "grant", "uuid": "u1" } } });
    let file = read_payload_file(&sentry.deliver(&mut session, "installation", &installation).await);
    assert_contains(&file, "u1");
    assert_not_contains(&file, "grant");
}
