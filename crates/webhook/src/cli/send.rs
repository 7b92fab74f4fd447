//! `sluice-webhook send`: posts to the receiver of this state directory, using its stored address and token.

use std::io::{self, IsTerminal, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::body::{Body, to_bytes};
use axum::http::{Request, header};
use encoding_rs::UTF_8;
use hyper_util::rt::TokioIo;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value, json};
use sluice_core::print_line;
use sluice_core::state::StateDir;
use sluice_core::state::env::Env;
use sluice_core::store::Store;
use tokio::net::TcpStream;

use crate::auth::senders::TOKEN_VARIABLE;
use crate::body::{MAX_BODY_BYTES, SMALL_BODY_BYTES};
use crate::payload::fields::Fields;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct SendArgs {
    /// The text to send [default: standard input]
    text: Vec<String>,
    /// The session that receives the event
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// The chat that the event belongs to
    #[arg(long, value_name = "ID")]
    chat_id: Option<String>,
    /// An attribute for the event. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    meta: Vec<(String, String)>,
    /// The port of the receiver, if several are running
    #[arg(long, value_name = "PORT")]
    listen_port: Option<u16>,
}

fn parse_key_value(pair: &str) -> Result<(String, String), &'static str> {
    pair.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

/// Prints the event ID.
pub async fn run_command(args: SendArgs, state: &StateDir) -> Result<()> {
    let text = if args.text.is_empty() || args.text == ["-"] { read_stdin()? } else { args.text.join(" ") };
    ensure!(!text.trim().is_empty(), "the text to send is empty");
    let address = find_receiver_address(state, args.listen_port).await?;
    let token = Env::load(state)?.get_secret(TOKEN_VARIABLE).with_context(|| {
        format!("{TOKEN_VARIABLE} is neither set nor in {}. Set it to the receiver's token", state.env_file().display())
    })?;
    let meta: Map<_, _> = args.meta.into_iter().map(|(key, value)| (key, value.into())).collect();
    let body = json!({ "text": text, "chat_id": args.chat_id, "meta": meta }).to_string();
    ensure!(body.len() <= MAX_BODY_BYTES, "the text exceeds 25 MB. Send its end, as with `tail -c 1000000`");
    let query =
        args.session.map(|name| form_urlencoded::Serializer::new(String::new()).append_pair("session", &name).finish());
    let path = query.map_or("/".into(), |query| format!("/?{query}"));

    let response = tokio::time::timeout(REQUEST_TIMEOUT, post_json(address, &path, &token, body)).await;
    let response =
        response.map_err(anyhow::Error::from).flatten().with_context(|| format!("failed to post to {address}"))?;
    match response.text("event_id") {
        Some(id) => print_line!("{id}"),
        None => bail!("{address} rejected the request: {}", response.text("error").unwrap_or_default()),
    }
    Ok(())
}

fn read_stdin() -> Result<String> {
    ensure!(
        !io::stdin().is_terminal(),
        "pass the text as an argument or on standard input: `make 2>&1 | sluice-webhook send`"
    );
    let mut bytes = Vec::new();
    io::stdin().take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut bytes).context("failed to read standard input")?;
    Ok(UTF_8.decode(&bytes).0.into_owned())
}

/// Returns only an address that a running Sluice process has bound, so that no other program receives the token.
async fn find_receiver_address(state: &StateDir, port: Option<u16>) -> Result<SocketAddr> {
    let processes = match Store::open_existing(state).await? {
        Some(store) => store.processes().list_running().await?,
        None => Vec::new(),
    };
    let addresses = processes.iter().filter_map(|process| process.listen_address);
    let addresses: Vec<SocketAddr> =
        addresses.filter(|address| port.is_none_or(|port| port == address.port())).collect();
    match addresses[..] {
        [address] => Ok(SocketAddr::new(to_connectable_address(address.ip()), address.port())),
        [] => bail!(
            "no receiver is running{} for {}. Start a session or `sluice-webhook listen`; `status` lists the running processes",
            port.map(|port| format!(" on port {port}")).unwrap_or_default(),
            state.path().display()
        ),
        _ => {
            let ports: Vec<_> = addresses.iter().map(|address| address.port().to_string()).collect();
            bail!("there are receivers on ports {}. Choose one with --listen-port", ports.join(", "))
        }
    }
}

fn to_connectable_address(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

async fn post_json(address: SocketAddr, path: &str, token: &SecretString, body: String) -> Result<Value> {
    let request = Request::post(path)
        .header(header::HOST, address.to_string())
        .header(header::AUTHORIZATION, format!("Bearer {}", token.expose_secret()).into_bytes())
        .header(header::CONTENT_TYPE, "application/json")
        .body(Body::from(body))?;
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut client, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let response = client.send_request(request).await?;
    Ok(serde_json::from_slice(&to_bytes(Body::new(response.into_body()), SMALL_BODY_BYTES).await?)?)
}
