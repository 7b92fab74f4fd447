//! A push, a comment, a review and a fork from Gitea, through `sluice-webhook` to a command under `sluice-host`.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::codebuddy_alertmanager::{WEBHOOK_PORT, run_access_command};
use crate::e2e::assertions::{ensure_contains, ensure_not_contains, wait_for_port, wait_for_text};
use crate::e2e::programs::GITEA;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

const GITEA_PORT: u16 = 3000;
const PASSWORD: &str = "made-up-for-the-test";
const REPOSITORY_PATH: &str = "repos/owner/app";
/// Every text of the account `unlisted` contains this.
const UNTRUSTED_TEXT: &str = "untrusted-text";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![Scenario::new("gitea::push_comment_and_review_are_summarized", &[GITEA], check_events)]
}

async fn check_events(sandbox: &mut Sandbox) -> Result<()> {
    let authors = "OWNER,COLLABORATOR,reviewer";
    let secret = run_access_command(sandbox, &["add", "git", "--scheme", "gitea", "--authors", authors]).await?;
    sandbox.write_file("logs/events.log", "")?;
    sandbox.spawn("sluice-host", &["--channels", "webhook", "--exec", "cat >>../logs/events.log"])?;
    wait_for_port(WEBHOOK_PORT).await?;
    start_gitea(sandbox).await?;
    let sandbox = &*sandbox;
    let post = async |user, path: &str, body| {
        call_api(sandbox, user, "POST", &format!("{REPOSITORY_PATH}/{path}"), body).await
    };
    let wait_for_event = async |expected| wait_for_text(expected, async || sandbox.read_log("events")).await;

    let repository = json!({ "name": "app", "auto_init": true, "default_branch": "main" });
    call_api(sandbox, "owner", "POST", "user/repos", repository).await?;
    let url = format!("http://127.0.0.1:{WEBHOOK_PORT}/hook/git");
    // Each content type has its own rule for signatures.
    for (content_type, events) in
        [("json", json!(["pull_request", "issue_comment"])), ("form", json!(["push", "fork"]))]
    {
        let config = json!({ "url": url, "content_type": content_type, "secret": secret });
        post("owner", "hooks", json!({ "type": "gitea", "active": true, "events": events, "config": config })).await?;
    }

    post("owner", "branches", json!({ "new_branch_name": "retry" })).await?;
    post(
        "owner",
        "contents/retry.txt",
        json!({ "branch": "retry", "content": "Mw==", "message": "Retry three times" }),
    )
    .await?;
    ensure_contains(
        &wait_for_event("Retry three times").await?,
        "Gitea owner/app: owner pushed 1 commit to branch retry",
    )?;

    post("owner", "pulls", json!({ "head": "retry", "base": "main", "title": "Retry on timeout" })).await?;
    post("reviewer", "issues/1/comments", json!({ "body": "Why three?" })).await?;
    ensure_contains(&wait_for_event("> Why three?").await?, "comment on pull request #1 created by reviewer")?;
    post("reviewer", "pulls/1/reviews", json!({ "event": "REQUEST_CHANGES", "body": "Please add a test" })).await?;
    let events = wait_for_event("> Please add a test").await?;
    let (_, review) = events.rsplit_once("<channel ").unwrap_or_default();
    for expected in [r#"chat_id="sender:git/owner/app#1""#, "reviewer requested changes to pull request #1", "/pulls/1"]
    {
        ensure_contains(review, expected)?;
    }

    let profile = json!({ "full_name": UNTRUSTED_TEXT, "description": UNTRUSTED_TEXT });
    call_api(sandbox, "unlisted", "PATCH", "user/settings", profile).await?;
    post("unlisted", "issues/1/comments", json!({ "body": UNTRUSTED_TEXT })).await?;
    wait_for_event("created by unlisted").await?;
    post("unlisted", "pulls/1/reviews", json!({ "event": "COMMENT", "body": UNTRUSTED_TEXT })).await?;
    wait_for_event("unlisted reviewed pull request #1").await?;
    post("unlisted", "forks", json!({ "name": UNTRUSTED_TEXT })).await?;
    ensure_not_contains(&wait_for_event("Gitea owner/app: fork by unlisted").await?, UNTRUSTED_TEXT)?;
    for entry in fs::read_dir(sandbox.get_path("home/.claude/channels/webhook/inbox"))? {
        ensure_not_contains(&fs::read_to_string(entry?.path())?, UNTRUSTED_TEXT)?;
    }
    Ok(())
}

async fn start_gitea(sandbox: &Sandbox) -> Result<()> {
    let config = format!(
        "WORK_PATH = {}\n[server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {GITEA_PORT}\nDISABLE_SSH = true\n\
         [database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\n[webhook]\nALLOWED_HOST_LIST = loopback\n\
         [cron.update_checker]\nENABLED = false\n",
        sandbox.get_path("gitea").display()
    );
    let config_path = sandbox.write_file("gitea/app.ini", config)?;
    // Gitea does not run as root, which is the scenario's user.
    let gitea = ["--user", "--map-user=65534", "--map-group=65534", "gitea", "--config", &config_path];
    sandbox.run("unshare", &[&gitea[..], &["migrate"]].concat()).await?;
    for user in ["owner", "reviewer", "unlisted"] {
        let options = ["--username", user, "--email", &format!("{user}@example.test"), "--password", PASSWORD];
        let command = ["admin", "user", "create", "--must-change-password=false"];
        sandbox.run("unshare", &[&gitea[..], &command, &options].concat()).await?;
    }
    sandbox.spawn("unshare", &[&gitea[..], &["web"]].concat())?;
    wait_for_port(GITEA_PORT).await
}

async fn call_api(sandbox: &Sandbox, user: &str, method: &str, path: &str, body: Value) -> Result<()> {
    let (credentials, url) = (format!("{user}:{PASSWORD}"), format!("http://127.0.0.1:{GITEA_PORT}/api/v1/{path}"));
    let arguments =
        ["-sS", "--fail-with-body", "-X", method, "--user", &credentials, "--json", &body.to_string(), &url];
    sandbox.run("curl", &arguments).await.map(drop)
}
