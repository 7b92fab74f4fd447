//! A round trip of each chat binary over TLS and an HTTP CONNECT proxy.
//!
//! The binary connects through Tinyproxy to nginx, which terminates TLS in front of the platform's fake.

use anyhow::{Context, Result, ensure};
use sluice_fakes::Platform;
use sluice_fakes::discord::Discord;
use sluice_fakes::slack::Slack;
use sluice_fakes::telegram::Telegram;

use crate::e2e::assertions::{ensure_contains, wait_for_port, wait_for_text};
use crate::e2e::chat_bot::{ChatBot, OWNER};
use crate::e2e::programs::{NGINX, TINYPROXY};
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

const PROXY_PORT: u16 = 3128;
const TLS_PORT: u16 = 8443;
/// The source address of the proxy's connections. nginx rejects all other clients.
const PROXY_SOURCE_ADDRESS: &str = "127.0.0.2";

pub fn list_scenarios() -> Vec<Scenario> {
    vec![build_scenario::<Telegram>(false), build_scenario::<Discord>(true), build_scenario::<Slack>(true)]
}

fn build_scenario<P: Platform>(uses_websocket: bool) -> Scenario {
    let name = format!("tls_proxy::{}_completes_round_trip", P::NAME);
    Scenario::new(name, &[NGINX, TINYPROXY], async move |sandbox| check_round_trip::<P>(sandbox, uses_websocket).await)
}

async fn check_round_trip<P: Platform>(sandbox: &mut Sandbox, uses_websocket: bool) -> Result<()> {
    let bot = ChatBot::<P>::configure(sandbox, &[OWNER]).await?;
    let (url_variable, fake_url) = bot.fake.get_env().pop().context("the fake has no API URL")?;
    let fake_address = fake_url.split('/').nth(2).with_context(|| format!("no host in {fake_url}"))?;
    create_certificates(sandbox).await?;
    start_nginx(sandbox, fake_address).await?;
    start_proxy(sandbox).await?;
    let tls_origin = format!("https://localhost:{TLS_PORT}");
    sandbox.set_env(url_variable, fake_url.replace(&format!("http://{fake_address}"), &tls_origin));
    sandbox.set_env("HTTPS_PROXY", format!("http://user:password@127.0.0.1:{PROXY_PORT}"));

    // The binary must reject the certificate until its CA is trusted.
    sandbox.set_env("SSL_CERT_FILE", sandbox.get_path("project/other-ca.pem").display().to_string());
    let mut listener = sandbox.spawn(&format!("sluice-{}", P::NAME), &["listen"])?;
    sandbox.wait_for_status(P::NAME, "certificate has an unknown issuer").await?;
    listener.kill().await?;
    let access_log = sandbox.read_log("nginx-access")?;
    ensure!(access_log.is_empty(), "requests were sent to an untrusted server:\n{access_log}");

    sandbox.set_env("SSL_CERT_FILE", sandbox.get_path("project/ca.pem").display().to_string());
    sandbox
        .spawn("sluice-host", &["--channels", P::NAME, "--exec", "grep -o 'request-[0-9]*' | sed s/request/reply/"])?;
    sandbox.wait_for_status(P::NAME, "Receiving").await?;
    bot.send_direct_message(OWNER, "request-42");
    bot.wait_for_message(OWNER, "reply-42").await?;
    ensure_contains(&sandbox.read_log("tinyproxy")?, &format!("CONNECT localhost:{TLS_PORT}"))?;
    if uses_websocket {
        // nginx logs a WebSocket connection when it closes.
        let status: serde_json::Value =
            serde_json::from_str(&sandbox.run(&format!("sluice-{}", P::NAME), &["status", "--json"]).await?)?;
        sandbox.run("sh", &["-c", &format!("kill {}", status["queues"][0]["receiver"])]).await?;
        wait_for_text(&format!("{PROXY_SOURCE_ADDRESS} 101"), async || sandbox.read_log("nginx-access")).await?;
    }
    Ok(())
}

/// Creates `server.pem` for `localhost`, its issuer `ca.pem`, and the unrelated `other-ca.pem`.
async fn create_certificates(sandbox: &Sandbox) -> Result<()> {
    let server_options =
        "-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    for (name, options) in [("ca", ""), ("other-ca", ""), ("server", server_options)] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1 -subj /CN={name} \
             -keyout {name}.key -out {name}.pem {options}"
        );
        sandbox.run("openssl", &arguments.split_whitespace().collect::<Vec<_>>()).await?;
    }
    Ok(())
}

/// The fakes return `ws:` URLs of their own address, which nginx rewrites to `wss:` URLs of its address.
async fn start_nginx(sandbox: &Sandbox, fake_address: &str) -> Result<()> {
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path tmp/{it};"));
    let config = format!(
        "daemon off; master_process off; user root root; pid nginx.pid;
        events {{}}
        http {{
            {temp_paths}
            log_format short '$remote_addr $status $request_method';
            access_log logs/nginx-access.log short;
            server {{
                listen 127.0.0.1:{TLS_PORT} ssl;
                ssl_certificate project/server.pem;
                ssl_certificate_key project/server.key;
                allow {PROXY_SOURCE_ADDRESS};
                deny all;
                location / {{
                    proxy_pass http://{fake_address};
                    proxy_http_version 1.1;
                    proxy_read_timeout 1h;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Connection $http_connection;
                    sub_filter_types application/json;
                    sub_filter ws://{fake_address} wss://localhost:{TLS_PORT};
                }}
            }}
        }}",
        temp_paths = temp_paths.concat(),
    );
    let config_path = sandbox.write_file("nginx.conf", config)?;
    sandbox.spawn("nginx", &["-e", "stderr", "-p", &sandbox.get_path("").to_string_lossy(), "-c", &config_path])?;
    wait_for_port(TLS_PORT).await
}

async fn start_proxy(sandbox: &Sandbox) -> Result<()> {
    let config = format!(
        "Listen 127.0.0.1\nPort {PROXY_PORT}\nBind {PROXY_SOURCE_ADDRESS}\nConnectPort {TLS_PORT}\n\
         BasicAuth user password\nLogLevel Connect\nTimeout 3600\n"
    );
    sandbox.spawn("tinyproxy", &["-d", "-c", &sandbox.write_file("tinyproxy.conf", config)?])?;
    wait_for_port(PROXY_PORT).await
}
