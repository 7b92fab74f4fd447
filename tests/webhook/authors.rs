//! A signature authenticates the platform, not the author. Every text that must be redacted contains `EVIL`.

use serde_json::{Value, json};
use sluice_host::event::Event;

use super::provider_client::render_with_payload;
use super::{WebhookFixture, expect_status};
use crate::support::{assert_contains, assert_not_contains};

#[track_caller]
pub fn assert_redacted(event: &Event, expected_parts: &[&str]) {
    assert_not_contains(&render_with_payload(event), "EVIL");
    assert_eq!(event.get("left_out"), Some("true"), "{}", event.content);
    assert_contains(&event.content, "Some text was left out");
    expected_parts.iter().for_each(|part| assert_contains(&event.content, part));
}

#[track_caller]
pub fn assert_not_redacted(event: &Event, expected_parts: &[&str]) {
    assert_eq!(event.get("left_out"), None, "{}", event.content);
    expected_parts.iter().for_each(|part| assert_contains(&event.content, part));
}

fn build_repository() -> Value {
    json!({ "id": 1, "full_name": "acme/app", "owner": { "login": "acme" }, "private": false })
}

fn build_fork() -> Value {
    json!({ "id": 2, "full_name": "eve/EVIL", "html_url": "https://hub.example/eve/EVIL", "owner": { "login": "eve" } })
}

/// An event that the maintainer `ann` triggered.
fn build_github_event(action: &str, mut parts: Value) -> Value {
    (parts["action"], parts["repository"], parts["sender"]) =
        (json!(action), build_repository(), json!({ "login": "ann" }));
    parts
}

fn build_authored_text(login: &str, role: &str, text: &str) -> Value {
    json!({
        "number": 7, "title": text, "body": text, "a_future_field": text, "author_association": role,
        "user": { "login": login }, "html_url": "https://hub.example/acme/app/issues/7",
    })
}

#[tokio::test]
async fn github_text_is_redacted_by_its_own_author() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let provider = webhook.add_provider("github", &[]).await;
    let (by_eve, by_ann) =
        (build_authored_text("eve", "CONTRIBUTOR", "EVIL"), build_authored_text("ann", "MEMBER", "please look"));
    let mut pull = by_eve.clone();
    pull["head"] = json!({ "ref": "EVIL", "label": "eve:EVIL", "sha": "abc123", "repo": build_fork() });
    pull["base"] = json!({ "ref": "trunk" });
    let mut on_diff = by_ann.clone();
    (on_diff["diff_hunk"], on_diff["path"]) = (json!("EVIL"), json!("EVIL"));
    let mut by_ann_from_fork = by_ann.clone();
    by_ann_from_fork["head"] = pull["head"].clone();
    let commits = json!([
        { "id": "a1", "message": "EVIL", "added": ["EVIL"], "author": { "username": "eve", "name": "EVIL" } },
        { "id": "a2", "message": "Merge pull request #7 from eve/EVIL\n\nEVIL", "author": { "username": "ann" } },
        { "id": "a3", "message": "my own fix", "author": { "username": "ann" } },
    ]);
    for (kind, action, parts, expected_parts) in [
        (
            "issues",
            "labeled",
            json!({ "issue": by_eve }),
            &["issue #7 labeled by ann", "eve (contributor)", "/issues/7"][..],
        ),
        ("issues", "edited", json!({ "issue": by_eve, "changes": { "body": { "from": "EVIL" } } }), &["edited"]),
        ("issues", "edited", json!({ "issue": build_authored_text("bob", "MEMBER", "EVIL") }), &["edited by ann"]),
        ("issue_comment", "created", json!({ "issue": by_eve, "comment": by_ann }), &["> please look"]),
        ("issue_comment", "created", json!({ "issue": by_ann, "comment": by_eve }), &["Title: please look"]),
        ("pull_request", "opened", json!({ "pull_request": pull }), &["Into: trunk", "Commit: abc123"]),
        ("pull_request", "opened", json!({ "pull_request": by_ann_from_fork }), &["> please look"]),
        (
            "pull_request_review_comment",
            "created",
            json!({ "pull_request": pull, "comment": on_diff }),
            &["> please look"],
        ),
        ("push", "", json!({ "ref": "refs/heads/trunk", "commits": commits }), &["branch trunk", "a3 my own fix"]),
        ("fork", "", json!({ "forkee": build_fork() }), &["fork by ann"]),
        ("a_future_event", "made", json!({ "thing": { "words": "EVIL", "EVIL words": 1 } }), &["a_future_event made"]),
        // The header is not signed, so a wrong event type must not disable redaction.
        ("release", "opened", json!({ "issue": by_eve, "release": { "body": "[left out]" } }), &["release"]),
    ] {
        assert_redacted(
            &provider.deliver(&mut session, kind, &build_github_event(action, parts)).await,
            expected_parts,
        );
    }

    webhook.run(&["access", "set", "github", "--authors", "owner,Eve"]).await;
    let event = provider
        .deliver(&mut session, "pull_request", &build_github_event("reopened", json!({ "pull_request": pull })))
        .await;
    assert_not_redacted(&event, &["Branch: EVIL", "> EVIL"]);
    let by_member = build_github_event("opened", json!({ "issue": build_authored_text("bob", "MEMBER", "EVIL") }));
    assert_redacted(&provider.deliver(&mut session, "issues", &by_member).await, &[]);
}

fn build_run_event(id: u64, source: Value, trigger: &str, text: &str, title: &str) -> Value {
    let run = json!({
        "id": id, "check_suite_id": id, "conclusion": "failure", "event": trigger, "head_repository": source,
        "name": title, "display_title": title, "head_branch": text, "path": text, "head_sha": "abc123",
        "head_commit": { "message": text, "author": { "name": text } }, "actor": { "login": "ann" },
        "pull_requests": [{ "url": "https://api.example/eve/EVIL/pulls/1", "base": { "ref": "EVIL", "repo": { "id": 2 } } }],
    });
    build_github_event("completed", json!({ "workflow_run": run, "workflow": { "name": text } }))
}

fn build_job_event(run: u64, text: &str, workflow: &str) -> Value {
    let steps = json!([
        { "number": 1, "name": text, "conclusion": "failure" },
        { "number": 2, "name": "Run cargo test", "conclusion": "failure" },
    ]);
    let job = json!({
        "run_id": run, "conclusion": "failure", "name": text, "workflow_name": workflow, "head_branch": text,
        "labels": [text], "steps": steps,
    });
    build_github_event("completed", json!({ "workflow_job": job }))
}

#[tokio::test]
async fn ci_run_from_fork_is_redacted() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let provider = webhook.add_provider("github", &[]).await;
    let mut deliver = async |kind, body: Value| provider.deliver(&mut session, kind, &body).await;
    let check = json!({ "check_run": {
        "name": "EVIL", "conclusion": "failure", "output": { "summary": "EVIL" },
        "check_suite": { "id": 1, "head_branch": "EVIL" },
    }});
    assert_redacted(
        &deliver("workflow_job", build_job_event(1, "EVIL", "EVIL")).await,
        &["(step 1), Run cargo test (step 2)"],
    );
    assert_redacted(
        &deliver("workflow_run", build_run_event(1, build_fork(), "pull_request", "EVIL", "EVIL")).await,
        &["failed", "abc123"],
    );
    assert_redacted(&deliver("check_run", build_github_event("completed", check)).await, &["failed"]);

    // A job is trusted once its run is known to be from the repository itself.
    let own =
        deliver("workflow_run", build_run_event(2, build_repository(), "push", "nightly import", "a title")).await;
    assert_not_redacted(&own, &["workflow nightly import failed"]);
    assert_not_contains(&render_with_payload(&own), "EVIL");
    assert_not_redacted(
        &deliver("workflow_job", build_job_event(2, "import orders", "a title")).await,
        &["import orders (step 1)"],
    );

    // An issue starts a run of the repository's own code, under the issue's title.
    assert_not_contains(
        &render_with_payload(
            &deliver("workflow_run", build_run_event(3, build_repository(), "issues", "triage", "EVIL")).await,
        ),
        "EVIL",
    );
    assert_redacted(&deliver("workflow_job", build_job_event(3, "triage", "EVIL")).await, &["job triage"]);

    // A fork's run is not trusted just because a listed account triggered it.
    webhook.run(&["access", "set", "github", "--authors", "ann"]).await;
    assert_redacted(&deliver("workflow_job", build_job_event(1, "EVIL too", "EVIL")).await, &[]);
    assert_redacted(&deliver("workflow_job", build_job_event(4, "EVIL", "EVIL")).await, &[]);
}

#[tokio::test]
async fn run_ownership_survives_a_restart_and_an_unknown_run_fails_closed() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let provider = webhook.add_provider("github", &["--authors", "ann"]).await;
    provider
        .deliver(&mut session, "workflow_run", &build_run_event(1, build_fork(), "pull_request", "EVIL", "EVIL"))
        .await;
    provider
        .deliver(&mut session, "workflow_run", &build_run_event(2, build_repository(), "push", "nightly", "nightly"))
        .await;
    webhook.wait_until_queue_empty().await;
    session.kill().await;

    let mut session = webhook.start_session().await;
    let mut deliver = async |body: Value| provider.deliver(&mut session, "workflow_job", &body).await;
    assert_redacted(&deliver(build_job_event(1, "EVIL", "EVIL")).await, &[]);
    assert_not_redacted(&deliver(build_job_event(2, "import orders", "nightly")).await, &["job import orders"]);
    let mut unknown = build_job_event(3, "EVIL", "EVIL");
    unknown["repository"]["private"] = json!(true);
    assert_redacted(&deliver(unknown).await, &[]);

    // A stored result is valid only for the author list that it was computed from.
    webhook.run(&["access", "set", "github", "--authors", "bob"]).await;
    assert_redacted(&deliver(build_job_event(2, "EVIL", "EVIL")).await, &[]);

    // A new sender with the same name doesn't inherit it.
    webhook.run(&["access", "remove", "github"]).await;
    let provider = webhook.add_provider("github", &["--authors", "ann"]).await;
    assert_redacted(&provider.deliver(&mut session, "workflow_job", &build_job_event(2, "EVIL", "EVIL")).await, &[]);
}

#[tokio::test]
async fn gitlab_text_is_redacted_by_its_own_author() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let provider = webhook.add_provider("gitlab", &["--authors", "ann,30"]).await;
    let mut deliver = async |kind: &str, mut body: Value| {
        (body["object_kind"], body["user"]) = (json!(kind), json!({ "id": 10, "username": "ann" }));
        provider.deliver(&mut session, "", &body).await
    };
    let build_authored_text = |author: u64, text: &str| {
        json!({
            "iid": 7, "author_id": author, "action": "open", "title": text, "description": text, "note": text,
            "source_branch": text, "target_branch": "trunk", "last_commit": { "id": "abc123", "message": text },
        })
    };
    let changes = json!({ "title": { "previous": "EVIL", "current": "EVIL" } });
    let request =
        deliver("merge_request", json!({ "object_attributes": build_authored_text(20, "EVIL"), "changes": changes }))
            .await;
    assert_redacted(&request, &["merge request !7 opened by ann", "Into: trunk"]);
    let note = deliver("note", json!({ "object_attributes": build_authored_text(10, "please look"), "issue": build_authored_text(20, "EVIL") })).await;
    assert_redacted(&note, &["> please look"]);
    assert_not_redacted(
        &deliver("issue", json!({ "object_attributes": build_authored_text(30, "by id") })).await,
        &["Title: by id"],
    );

    let build_pipeline = |source: u64, text: &str| {
        json!({
            "object_attributes": { "id": 1, "status": "failed", "ref": text, "name": "EVIL", "variables": [{ "value": "EVIL" }] },
            "merge_request": { "title": "EVIL", "source_branch": text, "source_project_id": source, "target_project_id": 1 },
            "commit": { "message": text },
            "builds": [{ "name": text, "stage": "test", "status": "failed" }],
        })
    };
    assert_redacted(&deliver("pipeline", build_pipeline(2, "EVIL")).await, &["pipeline #1 failed", "in stage test"]);
    let own = deliver("pipeline", build_pipeline(1, "importer")).await;
    assert_not_redacted(&own, &["Job importer failed", "Branch: importer"]);
    assert_not_contains(&render_with_payload(&own), "EVIL");
    let title = "Merge branch 'EVIL' into 'trunk'";
    let build_commit =
        |message: &str| json!({ "id": "a1", "title": title, "message": message, "author": { "name": "Ann" } });
    let merge = build_commit(&format!("{title}\n\nEVIL\n\nSee merge request acme/app!7"));
    let commits = json!([
        merge,
        build_commit("EVIL\n\nSee merge request acme/app!8"),
        build_commit("Merge branch 'mine' into trunk")
    ]);
    let push = json!({ "ref": "refs/heads/trunk", "user_name": "Ann", "commits": commits });
    assert_redacted(&deliver("push", push).await, &["a1 Merge branch 'mine' into trunk"]);
    let merged = json!({ "object_attributes": { "id": 2, "status": "failed", "ref": "trunk" }, "commit": merge });
    assert_redacted(&deliver("pipeline", merged).await, &["Branch: trunk"]);
    assert_redacted(&deliver("deployment", json!({ "status": "failed", "commit_title": title })).await, &["failed"]);

    let job = json!({ "ref": "refs/merge-requests/7/head", "build_name": "EVIL", "build_status": "failed", "commit": { "message": "EVIL" } });
    assert_redacted(&deliver("build", job).await, &["refs/merge-requests/7/head"]);
}

#[tokio::test]
async fn slack_is_filtered_by_user_and_gets_expected_responses() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let slack = webhook.add_provider("slack", &["--authors", "U1"]).await;
    let challenge = expect_status(200, slack.post("", json!({ "type": "url_verification", "challenge": "c4" }))).await;
    assert_eq!(challenge, r#"{"challenge":"c4"}"#);
    let event = |id: &str, event: Value| slack.post("", json!({ "token": "EVIL", "event_id": id, "event": event }));

    let edit = json!({ "type": "message", "subtype": "message_changed", "user": "U1", "message": { "user": "U2", "text": "EVIL" } });
    for unlisted_message in [json!({ "type": "message", "user": "U2", "text": "EVIL" }), edit] {
        assert_eq!(expect_status(200, event("E0", unlisted_message)).await, "");
    }
    assert_contains(&expect_status(200, slack.post("", "command=%2Fask&user_id=U2&text=EVIL")).await, "Not forwarded");
    assert_contains(&webhook.wait_for_log("the Slack user is not on this sender's author list").await, "slack (U2)");

    for (id, kind) in [("E1", "message"), ("E2", "app_mention"), ("E1", "message")] {
        let attachments = json!([{ "text": "EVIL" }, { "is_share": true, "text": "passed along" }]);
        let message = json!({
            "type": kind, "user": "U1", "channel": "C1", "ts": "1.2", "text": "a &lt; b",
            "root": { "user": "U2", "text": "EVIL" }, "attachments": attachments,
        });
        assert_eq!(expect_status(200, event(id, message)).await, "");
    }
    let message = session.receive_event().await;
    assert_redacted(&message, &["a < b", "Forwarded:\n> passed along"]);
    assert_eq!((message.get("user_id"), message.get("chat_id")), (Some("U1"), Some("sender:slack/C1:1.2")));

    let command = "token=EVIL&command=%2Fask&user_id=U1&text=ship+it&response_url=https%3A%2F%2FEVIL";
    assert_contains(&expect_status(200, slack.post("", command)).await, "ephemeral");
    assert_not_redacted(&session.receive_event().await, &["Slack /ask from U1\nship it"]);
    assert_not_contains(&webhook.read_all_state(), "EVIL");
}
