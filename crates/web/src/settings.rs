//! The platform's profile, flags and variables.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use sluice_core::chat::Profile;
use sluice_core::model::text::parse_listen_host;
use sluice_core::state::env::Env;

use crate::model::{MAX_FILE_BYTES, MAX_TEXT_LENGTH};

pub const ALLOWED_HOSTS_VARIABLE: &str = "WEB_ALLOWED_HOSTS";
/// The author of every outbound message.
pub const BOT_ID: &str = "sluice";
/// Answers are streamed by edits, and each edit is synced to disk.
const EDIT_INTERVAL: Duration = Duration::from_millis(150);

pub const PROFILE: Profile = Profile {
    name: "web",
    title: "the web chat",
    about: "Serves a chat page from which paired browsers talk to an agent session",
    examples: "\
Examples:
  sluice-host --channels web --agent claude
  sluice-web open
  sluice-web access pair CODE",
    credentials: &[],
    is_id: is_key,
    command_prefix: '/',
    max_text_length: MAX_TEXT_LENGTH,
    max_upload_bytes: MAX_FILE_BYTES,
    max_download_bytes: MAX_FILE_BYTES,
    supports_markdown_v2: false,
    supports_quotes: true,
    send_interval: (Duration::ZERO, Duration::ZERO),
    edit_interval: (EDIT_INTERVAL, EDIT_INTERVAL),
    typing_interval: Duration::from_mins(1),
};

/// Sender IDs, conversation IDs and deduplication keys are all 16 lower-case hexadecimal digits.
pub fn is_key(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8787);

#[derive(Clone, Default, clap::Args)]
pub struct Flags {
    /// The address to listen on [default: WEB_LISTEN_HOST, or 127.0.0.1]
    #[arg(long, value_name = "IP", value_parser = parse_listen_host)]
    listen_host: Option<IpAddr>,
    /// The port to listen on [default: WEB_LISTEN_PORT, or 8787]
    #[arg(long, value_name = "PORT")]
    listen_port: Option<u16>,
}

impl Flags {
    /// A flag overrides its variable.
    pub fn resolve_address(&self, env: &Env) -> Result<SocketAddr> {
        let host = self.listen_host.or(env.get_parsed("WEB_LISTEN_HOST", parse_listen_host)?);
        let port = self.listen_port.or(env.get_parsed("WEB_LISTEN_PORT", str::parse)?);
        Ok(SocketAddr::new(host.unwrap_or(DEFAULT_ADDRESS.ip()), port.unwrap_or(DEFAULT_ADDRESS.port())))
    }
}

/// The lower-case host names of tunnels. An entry may be written as a URL.
pub fn parse_allowed_hosts(env: &Env) -> Result<Vec<String>> {
    let parse_entry = |entry: &str| {
        let host = entry.split_once("://").map_or(entry, |(_, rest)| rest).split([':', '/']).next().unwrap_or_default();
        let is_name =
            !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        ensure!(
            is_name,
            "invalid entry {entry:?} in {ALLOWED_HOSTS_VARIABLE}: expected a host name, without wildcards"
        );
        Ok(host.to_ascii_lowercase())
    };
    let list = env.get(ALLOWED_HOSTS_VARIABLE).unwrap_or_default();
    list.split([',', ' ']).filter(|entry| !entry.is_empty()).map(parse_entry).collect()
}
