//! Every published sample of every sender.

use std::fs;

use serde_json::Value;

use super::provider_client::{SCHEMES, read_payload_file};
use super::signatures::check_signature_vector;
use super::{WebhookFixture, expect_status};
use crate::support::{assert_contains, assert_not_contains, get_samples_directory};

const SLACK_USERS: &str = "U00FAKEUSER1,U00FAKEUSER2,U08REALUSER1,U0ADXQT6CRW,U111,U234,U2CERLKJA,U12345678";
/// Substrings of the names of samples that produce no event: noise, bots, duplicate mentions and Socket Mode frames.
const DROPPED: &str = "ping queued in_progress requested check_run.created build-event installation socket. .bot own-bot \
    message_deleted message.mention-pair";
const EXPECTED: [(&str, &[&str]); 11] = [
    ("pull_request_review_rejected", &["bob requested changes to pull request #2", "/pulls/2"]),
    (
        "workflow_job.completed.failure",
        &["Hello-World", "linters", "CodeQL", "format-check", "main", "3484a3f", "/runs/"],
    ),
    ("dependabot_alert", &["semver", "CVE-2022-25883", "7.5.2"]),
    ("issue_comment.created", &["issue #1", "You are totally right"]),
    ("merge-request-event", &["merge request !1"]),
    ("v4-firing-small", &["firing", "high_memory_load", "severity=warning", "23.28%"]),
    ("old-resolved", &["resolved (8 alerts)", "node_down"]),
    ("unified", &["Memory (copy)", "High memory usage"]),
    ("metric_alert", &["resolved", "Too many errors"]),
    ("v3-incident", &["A little bump in the road", "API Service", "P1"]),
    ("legacy-outgoing", &["this is an outgoing test"]),
];

#[tokio::test]
#[ignore = "needs the public sample payloads"]
async fn every_sample_gives_short_summary_or_logged_reason() {
    let samples = get_samples_directory();
    let mut checked = 0;
    for scheme in SCHEMES.into_iter().filter(|&scheme| scheme != "standard") {
        let webhook = WebhookFixture::new(&["--coalesce", "off"]);
        let mut session = webhook.start_session().await;
        let provider =
            webhook.add_provider(scheme, if scheme == "slack" { &["--authors", SLACK_USERS] } else { &[] }).await;
        let mut paths: Vec<_> =
            fs::read_dir(samples.join(scheme)).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_none_or(|extension| extension != "headers"));
        paths.sort();
        let mut rejection_count = 0;
        for path in paths {
            let name = path.file_name().unwrap().to_str().unwrap();
            let response =
                expect_status(200, provider.post(name.split('.').next().unwrap(), fs::read_to_string(&path).unwrap()))
                    .await;
            if name.starts_with("url_verification") {
                assert_contains(&response, "challenge");
            } else if DROPPED.split(' ').any(|part| name.contains(part)) {
                rejection_count += 1;
            } else {
                let event = session.receive_event().await;
                assert!((30..2_500).contains(&event.content.len()), "{name}: {}", event.content);
                assert!(event.get("event").is_some_and(|kind| kind != "unknown") && event.get("full_path").is_none());
                assert_not_contains(&event.content, "{\"");
                assert!(serde_json::from_str::<Value>(&read_payload_file(&event)).unwrap().is_object());
                for (_, parts) in EXPECTED.iter().filter(|(start, _)| name.starts_with(start)) {
                    parts.iter().for_each(|part| assert_contains(&event.content, part));
                    checked += 1;
                }
            }
        }
        let count_rejections = async || -> u64 {
            let log = webhook.get_log().await;
            log.iter().filter(|entry| entry["state"] == "dropped").map(|entry| entry["count"].as_u64().unwrap()).sum()
        };
        crate::support::wait_until("every drop to be logged", async || count_rejections().await == rejection_count)
            .await;
    }
    assert_eq!(checked, EXPECTED.len());
}

#[tokio::test]
#[ignore = "needs the public sample payloads"]
async fn slack_and_pagerduty_test_vectors_verify() {
    let samples = get_samples_directory();
    let slack = [
        ("X-Slack-Request-Timestamp", "1531420618"),
        ("X-Slack-Signature", "v0=a2114d57b48eac39b9ad189dd8316235a7b4a8d21a10bd27519666489c69b503"),
    ];
    let body = fs::read(samples.join("slack/slash-command.signed.form")).unwrap();
    check_signature_vector("slack", "8f742231b10e8888abcd99yyyzzz85a5", &slack, &body, (401, "stale")).await;
    let pagerduty = [("X-PagerDuty-Signature", "v1=0c0b9495b893a39e70d1fea2fe11fbe0a825f88b9f67846f6cc07dd2bc5476cd")];
    let body = fs::read(samples.join("pagerduty/v3-incident.priority_updated.signed.json")).unwrap();
    let secret = "lDQHScfUeXUKaQRNF+8XIiDKZ7XX3itBAYzwU0TARw8lJqRnkKl2iB1anSb0Z+IK";
    check_signature_vector("pagerduty", secret, &pagerduty, &body, (200, "event_id")).await;
}
