//! Gitea and Forgejo. Every text that must be redacted contains `EVIL`.

use serde_json::{Value, json};

use super::authors::{assert_not_redacted, assert_redacted};
use super::provider_client::{compute_hmac, render_with_payload};
use super::{WebhookFixture, expect_accepted, expect_status};
use crate::support::{assert_contains, assert_not_contains};

/// `ann` owns the repository, `bob` is listed and `eve` is not.
const AUTHORS: [&str; 2] = ["--authors", "OWNER,COLLABORATOR,bob"];

fn build_account(login: &str) -> Value {
    let profile = if login == "eve" { "EVIL" } else { "A profile" };
    json!({ "id": login.as_bytes()[0], "login": login, "full_name": profile, "description": profile })
}

fn build_repository() -> Value {
    json!({ "id": 1, "full_name": "ann/app", "html_url": "https://git.example/ann/app", "owner": build_account("ann") })
}

fn build_event(sender: &str, mut parts: Value) -> Value {
    (parts["repository"], parts["sender"]) = (build_repository(), build_account(sender));
    parts
}

fn build_pull_request() -> Value {
    json!({
        "number": 2, "title": "Retry on timeout", "user": build_account("ann"),
        "html_url": "https://git.example/ann/app/pulls/2", "head": { "ref": "retry", "repo": build_repository() },
    })
}

fn build_review(reviewer: &str, verdict: &str, content: &str) -> Value {
    let review = json!({ "type": format!("pull_request_review_{verdict}"), "content": content });
    build_event(reviewer, json!({ "action": "reviewed", "pull_request": build_pull_request(), "review": review }))
}

#[tokio::test]
async fn review_has_its_text_and_the_pull_request_chat_id() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let (gitea, github) =
        (webhook.add_provider("gitea", &AUTHORS).await, webhook.add_provider("github", &AUTHORS).await);
    let opened =
        build_event("ann", json!({ "action": "opened", "pull_request": build_pull_request(), "review": null }));
    let opened = gitea.deliver(&mut session, "pull_request", &opened).await;
    assert_eq!(opened.get("chat_id"), Some("sender:gitea/ann/app#2"));
    for (verdict, status, verb) in [
        ("approved", "approved", "approved"),
        ("rejected", "changes_requested", "requested changes to"),
        ("comment", "commented", "reviewed"),
    ] {
        let body = build_review("bob", verdict, "Please add a test");
        let event = gitea.deliver(&mut session, &format!("pull_request_{verdict}"), &body).await;
        let expected = format!(
            "Gitea ann/app: bob {verb} pull request #2\nTitle: Retry on timeout\nBranch: retry\n\
             https://git.example/ann/app/pulls/2\n> Please add a test"
        );
        assert_eq!((&event.content, event.get("chat_id")), (&expected, opened.get("chat_id")));
        assert_eq!((event.get("event"), event.get("status")), (Some("pull_request_review"), Some(status)));
    }

    let request = github.post("pull_request_rejected", build_review("bob", "rejected", "Also under github"));
    expect_accepted(request.header("X-Gitea-Event", "pull_request_rejected")).await;
    let event = session.receive_event().await;
    assert_not_redacted(&event, &["> Also under github"]);
    assert_eq!(event.get("chat_id"), Some("sender:github/ann/app#2"));
}

#[tokio::test]
async fn unlisted_author_text_and_profile_are_redacted() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let gitea = webhook.add_provider("gitea", &AUTHORS).await;
    let comment = json!({ "body": "EVIL", "user": build_account("eve") });
    let imported = json!({ "number": 3, "title": "EVIL", "user": build_account("ann"), "original_author": "eve" });
    let commits = json!([
        { "id": "a1", "message": "Merge pull request 'EVIL' (#4) from EVIL into main", "author": { "username": "ann" } },
        { "id": "a2", "message": "EVIL", "author": { "username": "eve" } },
        { "id": "a3", "message": "Fix rounding", "author": { "username": "ann" } },
    ]);
    let push = json!({ "ref": "refs/heads/main", "total_commits": 7, "commits": commits, "compare_url": "https://git.example/c" });
    let mut status = build_event("ann", json!({ "state": "failure", "context": "EVIL / x (push) (pull_request)" }));
    status["sender"] = json!({ "id": -2, "login": "gitea-actions" });
    let run = json!({ "id": 5, "event": "pull_request", "conclusion": "failure", "head_branch": "EVIL", "display_title": "EVIL" });
    for (kind, body, expected_parts) in [
        (
            "pull_request_rejected",
            build_review("eve", "rejected", "EVIL"),
            &["eve requested changes", "Retry on timeout"][..],
        ),
        (
            "issue_comment",
            build_event("eve", json!({ "action": "created", "issue": { "number": 1 }, "comment": comment })),
            &["issue #1"],
        ),
        ("issues", build_event("ann", json!({ "action": "opened", "issue": imported })), &["issue #3 opened"]),
        (
            "push",
            build_event("ann", push),
            &["ann pushed 7 commits to branch main", "a3 Fix rounding", "https://git.example/c"],
        ),
        (
            "wiki",
            build_event("eve", json!({ "action": "edited", "page": "EVIL", "comment": "EVIL" })),
            &["edited by eve"],
        ),
        ("status", status, &["failed"]),
        ("workflow_run", build_event("eve", json!({ "action": "completed", "workflow_run": run })), &["failed"]),
    ] {
        assert_redacted(&gitea.deliver(&mut session, kind, &body).await, expected_parts);
    }

    let fork = json!({ "id": 2, "full_name": "eve/EVIL", "description": "EVIL", "owner": build_account("eve"), "parent": build_repository() });
    let body = json!({ "forkee": build_repository(), "repository": fork, "sender": build_account("eve") });
    assert_redacted(&gitea.deliver(&mut session, "fork", &body).await, &["Gitea ann/app: fork by eve"]);
}

#[tokio::test]
async fn forgejo_run_is_summarized_and_matches_workflow_run_filter() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let gitea = webhook.add_provider("gitea", &["--events", "workflow_run:failure,pull_request_approved"]).await;
    let run = json!({
        "id": 9, "index_in_repo": 4, "workflow_id": "ci.yml", "title": "Fix rounding", "status": "failure",
        "prettyref": "main", "commit_sha": "0123456789abcdef", "trigger_event": "push", "event_payload": "EVIL",
        "trigger_user": build_account("ann"), "repository": build_repository(),
        "html_url": "https://git.example/ann/app/actions/runs/4",
    });
    let body = json!({ "action": "failure", "run": run }).to_string();
    let signature = hex::encode(compute_hmac(gitea.secret.as_bytes(), &body));
    let request =
        gitea.post_unsigned().header("X-Forgejo-Signature", signature).header("X-Forgejo-Event", "action_run_failure");
    expect_accepted(request.body(body)).await;
    let event = session.receive_event().await;
    assert_not_redacted(
        &event,
        &["ann/app: workflow ci.yml #4 failed", "Commit: 0123456789ab Fix rounding", "/runs/4"],
    );
    assert_not_contains(&render_with_payload(&event), "EVIL");
    assert_eq!(event.get("chat_id"), Some("sender:gitea/ann/app/runs/9"));

    let rejected = expect_accepted(gitea.post("pull_request_rejected", build_review("ann", "rejected", ""))).await;
    assert_contains(rejected["filtered"].as_str().unwrap(), "pull_request_review:changes_requested");
    gitea.deliver(&mut session, "pull_request_approved", &build_review("ann", "approved", "")).await;
}

#[tokio::test]
async fn forgejo_job_has_its_own_status_and_is_excluded_until_finished() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let gitea = webhook.add_provider("gitea", &[]).await;
    let build_job = |status: &str, trigger: &str, name: &str| {
        let run = json!({
            "id": 9, "workflow_id": "ci.yml", "status": "running", "trigger_event": trigger,
            "trigger_user": build_account("ann"), "repository": build_repository(),
        });
        json!({ "job": { "id": name.len(), "name": name, "status": status }, "run": run })
    };
    let running = expect_accepted(gitea.post("workflow_job_running", build_job("running", "push", "rounding"))).await;
    assert_contains(running["filtered"].as_str().unwrap(), "workflow_job:running");
    let failed = gitea.deliver(&mut session, "workflow_job_failure", &build_job("failure", "push", "rounding")).await;
    assert_contains(&failed.content, "ann/app: job rounding of workflow ci.yml failed");
    let fork_job = build_job("failure", "pull_request", "EVIL");
    let event = gitea.deliver(&mut session, "workflow_job_failure", &fork_job).await;
    assert_not_contains(&render_with_payload(&event), "EVIL");
}

#[tokio::test]
async fn filter_matches_subscription_names() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let gitea = webhook.add_provider("gitea", &["--events", "pull_request_sync"]).await;
    let build_change = |action| build_event("ann", json!({ "action": action, "pull_request": build_pull_request() }));
    assert!(expect_accepted(gitea.post("pull_request", build_change("opened"))).await["filtered"].is_string());
    gitea.deliver(&mut session, "pull_request", &build_change("synchronized")).await;
    let gitlab = webhook.add_provider("gitlab", &["--events", "build:failed"]).await;
    let job = json!({ "object_kind": "build", "build_status": "failed" });
    assert_eq!(gitlab.deliver(&mut session, "Job Hook", &job).await.get("event"), Some("job"));
}

#[tokio::test]
async fn form_signature_covers_the_payload_field() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let gitea = webhook.add_provider("gitea", &[]).await;
    let payload = build_review("ann", "comment", "1+1 & 100%").to_string();
    let signature = hex::encode(compute_hmac(gitea.secret.as_bytes(), &payload));
    let post =
        |payload: &str| gitea.post_unsigned().header("X-Gitea-Signature", &signature).form(&[("payload", payload)]);
    expect_status(401, post(&payload.replace("100", "99"))).await;
    expect_accepted(post(&payload)).await;
    assert_contains(&session.receive_text().await, "> 1+1 & 100%");
}
