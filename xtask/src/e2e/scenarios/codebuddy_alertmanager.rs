//! An alert from Alertmanager through `sluice-webhook` and CodeBuddy Code to the model, with an approval and a reply.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::e2e::agents::codebuddy;
use crate::e2e::assertions::{ensure_contains, run_with_timeout, wait_for_port};
use crate::e2e::programs::{ALERTMANAGER, CODEBUDDY_CODE};
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;
use crate::http::{self, Connection};

pub const WEBHOOK_PORT: u16 = 8788;
const ALERTMANAGER_PORT: u16 = 9093;

pub fn list_scenarios() -> Vec<Scenario> {
    let programs = &[CODEBUDDY_CODE, ALERTMANAGER];
    vec![Scenario::new("codebuddy_alertmanager::alert_gets_approval_and_reply", programs, check_round_trip)]
}

async fn check_round_trip(sandbox: &mut Sandbox) -> Result<()> {
    let owner_token = run_access_command(sandbox, &["token"]).await?;
    let approver_token = run_access_command(sandbox, &["add", "phone", "--approver"]).await?;
    let alertmanager_token = run_access_command(sandbox, &["add", "alerts", "--scheme", "alertmanager"]).await?;
    codebuddy::start_session(sandbox, "webhook", &["--enable-reply"]).await?;
    let (mut replies, mut prompts) =
        (subscribe_to_events(&owner_token).await?, subscribe_to_events(&approver_token).await?);

    start_alertmanager(sandbox, &alertmanager_token).await?;
    fire_alert(sandbox).await?;

    let mut request = sandbox.model.receive_request().await?;
    for (name, expected) in
        [("sender", "alerts"), ("status", "firing"), ("severity", "critical"), ("alert", "DiskFull")]
    {
        let actual = request.get_channel_attribute(name)?;
        ensure!(actual == expected, "attribute {name} is {actual:?}, expected {expected:?}");
    }
    ensure_contains(&request.get_new_messages(), "Volume-at-97-percent")?;
    let chat_id = request.get_channel_attribute("chat_id")?;

    let file = sandbox.get_path("project/approved");
    request.respond_with_tool_call("Bash", json!({ "command": "touch approved", "description": "Create a file" }));
    let prompt = receive_event(&mut prompts, "permission_request").await?;
    ensure_contains(&prompt["input_preview"].to_string(), "touch approved")?;
    ensure!(!file.exists(), "the command ran before it was approved");
    let verdict = format!("yes {}", prompt["request_id"].as_str().context("the prompt has no request_id")?);
    send_request("POST /", &approver_token, &verdict).await?;
    request = sandbox.model.receive_request().await?;
    ensure!(file.exists(), "the approved command did not run: {}", request.get_new_messages());

    codebuddy::respond_with_reply(request, "webhook", &chat_id, "Disk space was freed");
    let reply = receive_event(&mut replies, "reply").await?;
    ensure!(reply["chat_id"] == chat_id && reply["text"] == "Disk space was freed", "unexpected reply: {reply}");
    Ok(())
}

/// Returns the secret that the command prints.
pub async fn run_access_command(sandbox: &Sandbox, arguments: &[&str]) -> Result<String> {
    Ok(sandbox.run("sluice-webhook", &[&["access"], arguments].concat()).await?.trim().to_owned())
}

/// The receiver is the one in `docs/webhook.md`.
pub async fn start_alertmanager(sandbox: &Sandbox, token: &str) -> Result<()> {
    let webhook = json!({
        "url": format!("http://127.0.0.1:{WEBHOOK_PORT}/hook/alerts"),
        "http_config": { "authorization": { "credentials_file": sandbox.write_file("sluice-token", format!("{token}\n"))? } },
    });
    let config = json!({
        "route": { "receiver": "sluice", "group_by": ["alertname"], "group_wait": "0s" },
        "receivers": [{ "name": "sluice", "webhook_configs": [webhook] }],
    });
    // Debian's build reads its templates from /usr/share, so it gets the package's copy in a private mount namespace.
    let data_directory = sandbox.get_path("bin/prometheus-alertmanager").canonicalize()?.with_file_name("../share");
    let arguments = [
        "--mount",
        "sh",
        "-c",
        r#"mount --bind "$0" /usr/share && exec prometheus-alertmanager "$@""#,
        &data_directory.to_string_lossy(),
        &format!("--config.file={}", sandbox.write_file("alertmanager.yml", config)?),
        &format!("--storage.path={}", sandbox.get_path("alertmanager").display()),
        &format!("--web.listen-address=127.0.0.1:{ALERTMANAGER_PORT}"),
        "--cluster.listen-address=",
    ];
    sandbox.spawn("unshare", &arguments)?;
    wait_for_port(ALERTMANAGER_PORT).await
}

pub async fn fire_alert(sandbox: &Sandbox) -> Result<()> {
    let url = format!("--alertmanager.url=http://127.0.0.1:{ALERTMANAGER_PORT}");
    let alert =
        ["alertname=DiskFull", "severity=critical", "instance=db-1", "--annotation=summary=Volume-at-97-percent"];
    sandbox.run("amtool", &[&[&url, "alert", "add"], &alert[..]].concat()).await.map(drop)
}

async fn subscribe_to_events(token: &str) -> Result<Connection> {
    send_request("GET /events", token, "").await
}

async fn send_request(method_and_path: &str, token: &str, body: &str) -> Result<Connection> {
    let request = http::format_request(method_and_path, &format!("Authorization: Bearer {token}\r\n"), body);
    let mut connection = Connection::open(WEBHOOK_PORT).await?;
    let status = run_with_timeout(method_and_path, connection.send_request(&request)).await??;
    ensure!(status == 200, "{method_and_path} returned HTTP {status}");
    Ok(connection)
}

/// Returns the data of the next server-sent event of `event_type`.
async fn receive_event(stream: &mut Connection, event_type: &str) -> Result<Value> {
    let read_data = async {
        while stream.read_line().await?.strip_prefix("event: ") != Some(event_type) {}
        loop {
            if let Some(data) = stream.read_line().await?.strip_prefix("data: ") {
                return Ok(serde_json::from_str(data)?);
            }
        }
    };
    run_with_timeout(&format!("a {event_type} event"), read_data).await?
}
