//! The demo: the host with the web chat and the webhook. A sample CI failure is answered into the chat.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::cargo::Binaries;
use crate::http;

const SAMPLE_FAILURE: &str = "CI failed on main: invoice::rounds_half_up expected 10.01, got 10.00";
const SCRIPTED_BANNER: &str = "Demo: this agent is a script, not a model. It gives the same answer to every message.";
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const UNATTENDED_TIMEOUT: Duration = Duration::from_mins(3);

#[derive(clap::Args)]
pub struct Options {
    /// A real agent, such as `claude`, instead of the scripted one
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
}

/// The binaries, with temporary state directories.
struct Demo {
    binaries: Binaries,
    directory: PathBuf,
    web_port: u16,
    webhook_port: u16,
}

pub async fn run(options: Options) -> Result<()> {
    let is_interactive = std::io::stdin().is_terminal();
    ensure!(
        is_interactive || options.agent.is_none(),
        "--agent needs a terminal: without one, every prompt is approved"
    );
    let directory = tempfile::tempdir()?;
    let demo = Demo {
        binaries: Binaries::build_for_tests()?,
        directory: directory.path().to_owned(),
        web_port: http::find_free_port()?,
        webhook_port: http::find_free_port()?,
    };
    let mut host = demo.build_command("host")?;
    host.args(["--channels", "web,webhook"]).stdout(Stdio::null()).stdin(Stdio::null());
    match &options.agent {
        Some(agent) => host.args(["--agent", agent]),
        None => {
            sluice_fakes::agent::install_agents(&demo.directory, &[]);
            let agent = shlex::try_quote(&demo.directory.join("demo-agent").to_string_lossy())?.into_owned();
            host.args(["--agent-command", &agent]).env("WEB_BANNER", SCRIPTED_BANNER).env("HOME", &demo.directory);
            host.current_dir(&demo.directory)
        }
    };
    let mut host = host.spawn()?;
    let session = async {
        match is_interactive {
            true => demo.run_interactively().await,
            false => timeout(UNATTENDED_TIMEOUT, demo.run_unattended()).await.context("the demo timed out")?,
        }
    };
    tokio::select! {
        result = session => result,
        status = host.wait() => anyhow::bail!("sluice-host exited early with {}", status?),
        result = tokio::signal::ctrl_c() => Ok(result?),
    }
}

impl Demo {
    fn build_command(&self, feature: &str) -> Result<Command> {
        let mut command = Command::new(self.binaries.get_path(feature)?);
        command.env("WEB_STATE_DIR", self.directory.join("web")).env("WEB_LISTEN_PORT", self.web_port.to_string());
        command.env("WEBHOOK_STATE_DIR", self.directory.join("webhook")).env_remove("WEBHOOK_TOKEN");
        command.env("WEBHOOK_LISTEN_PORT", self.webhook_port.to_string()).env("SLUICE_LOG", "warn").kill_on_drop(true);
        Ok(command)
    }

    async fn read_output(&self, feature: &str, arguments: &[&str]) -> Result<String> {
        let output = self.build_command(feature)?.args(arguments).output().await?;
        ensure!(output.status.success(), "sluice-{feature} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    async fn wait_until_listening(&self) -> Result<()> {
        for port in [self.web_port, self.webhook_port] {
            http::Connection::open(port).await?;
        }
        Ok(())
    }

    async fn run_interactively(&self) -> Result<()> {
        self.wait_until_listening().await?;
        println!("Open this link to log in. Ctrl-C ends the demo.\n");
        self.build_command("web")?.arg("open").status().await?;
        let sender_id = loop {
            if let Some(sender_id) = read_first_sender(&self.directory.join("web/access.json")) {
                break sender_id;
            }
            sleep(POLL_INTERVAL).await;
        };
        let token = self.post_sample_failure(&sender_id).await?;
        let port = self.webhook_port;
        println!(
            "\nTo post another event:\n  curl -H 'Authorization: Bearer {token}' -d 'Deploy finished' http://127.0.0.1:{port}/"
        );
        std::future::pending().await
    }

    /// Does what a user would do on the page, and clicks the first button of each prompt.
    async fn run_unattended(&self) -> Result<()> {
        self.wait_until_listening().await?;
        let link = self.read_output("web", &["open"]).await?;
        println!("Login link: {link}\nStandard input is not a terminal, so the demo logs in and runs once.");
        let (origin, login_code) = link.split_once("/#login=").context("unexpected login link")?;
        let client = http::create_client()?;
        let post =
            |path: &str, body: Value| client.post(format!("{origin}/api/{path}")).header("Origin", origin).json(&body);
        let response = post("session", json!({ "login_code": login_code })).send().await?.error_for_status()?;
        let cookie = response.headers().get("set-cookie").context("no session cookie")?.clone();
        let session: Value = response.json().await?;
        self.post_sample_failure(session["sender_id"].as_str().context("the login failed")?).await?;
        let mut clicked_ids = Vec::new();
        loop {
            let is_answered = self.read_output("webhook", &["log", "--state", "answered"]).await?.contains("CI failed");
            let request = client.get(format!("{origin}/api/messages?conversation=")).header("Cookie", &cookie);
            let messages: Vec<Value> = request.send().await?.error_for_status()?.json().await?;
            // A progress message has one button, which stops the turn.
            for message in messages.iter().filter(|message| message["buttons"][1].is_object()) {
                if !clicked_ids.contains(&message["id"]) {
                    clicked_ids.push(message["id"].clone());
                    println!("Clicking {} in message {}", message["buttons"][0]["label"], message["id"]);
                    let click = json!({ "key": message["id"].to_string(), "message_id": message["id"], "data": message["buttons"][0]["data"] });
                    post("clicks", click).header("Cookie", &cookie).send().await?.error_for_status()?;
                }
            }
            if is_answered {
                ensure!(
                    clicked_ids.len() == 2,
                    "expected an approval and a question, got {} prompts",
                    clicked_ids.len()
                );
                println!("The agent answered the sample CI failure.");
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns the token of a webhook sender whose answers go to the browser `sender_id`.
    async fn post_sample_failure(&self, sender_id: &str) -> Result<String> {
        let token =
            self.read_output("webhook", &["access", "add", "ci", "--reply-to", &format!("web:{sender_id}")]).await?;
        let request =
            http::create_client()?.post(format!("http://127.0.0.1:{}/", self.webhook_port)).bearer_auth(&token);
        request.json(&json!({ "text": SAMPLE_FAILURE, "chat_id": "run-4217" })).send().await?.error_for_status()?;
        println!("Posted to the webhook: {SAMPLE_FAILURE}");
        Ok(token)
    }
}

fn read_first_sender(access_file: &Path) -> Option<String> {
    let access: Value = serde_json::from_slice(&std::fs::read(access_file).ok()?).ok()?;
    access["allowFrom"][0].as_str().map(str::to_owned)
}
