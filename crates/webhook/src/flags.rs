//! The flags of `serve` and `listen`, and the variables that apply where a flag is absent.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use sluice_core::model::text::parse_listen_host;
use sluice_core::state::env::Env;

pub const PLATFORM_NAME: &str = "webhook";
const DEFAULT_PORT: u16 = 8788;

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Flags {
    /// The address to listen on [default: WEBHOOK_LISTEN_HOST, or 127.0.0.1]
    #[arg(long, value_name = "HOST", value_parser = parse_listen_host)]
    listen_host: Option<IpAddr>,
    /// The port to listen on [default: WEBHOOK_LISTEN_PORT, or 8788]
    #[arg(long, value_name = "PORT")]
    listen_port: Option<u16>,
    /// Give the model a `reply` tool, whose replies are published on GET /events [default: WEBHOOK_ENABLE_REPLY]
    #[arg(long)]
    enable_reply: bool,
    /// Allow scripts on this machine to post without a token [default: WEBHOOK_NO_AUTH]
    #[arg(long)]
    no_auth: bool,
    /// Merge the waiting events of one alert group or CI task [default: WEBHOOK_COALESCE, or on]
    #[arg(long, value_name = "on|off", value_parser = Toggle::parse)]
    coalesce: Option<Toggle>,
}

/// Each value is from its flag, else from the environment or `.env`, else the default.
#[derive(Clone, Copy)]
pub struct Settings {
    pub listen_host: IpAddr,
    pub listen_port: u16,
    pub enable_reply: bool,
    pub no_auth: bool,
    pub coalesce: Toggle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Toggle {
    On,
    Off,
}

impl Toggle {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match &*text.to_ascii_lowercase() {
            "on" | "true" | "yes" | "1" => Ok(Self::On),
            "off" | "false" | "no" | "0" => Ok(Self::Off),
            _ => Err("expected on or off"),
        }
    }
}

impl Flags {
    pub fn resolve_settings(&self, env: &Env) -> Result<Settings> {
        let listen_host = self.listen_host.or(env.get_parsed("WEBHOOK_LISTEN_HOST", parse_listen_host)?);
        let parse_port = |text: &str| text.parse().map_err(|_| "expected a port number, such as 8788");
        let settings = Settings {
            listen_host: listen_host.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            listen_port: self
                .listen_port
                .or(env.get_parsed("WEBHOOK_LISTEN_PORT", parse_port)?)
                .unwrap_or(DEFAULT_PORT),
            enable_reply: self.is_reply_enabled(env)?,
            no_auth: self.no_auth || env.get_parsed("WEBHOOK_NO_AUTH", Toggle::parse)? == Some(Toggle::On),
            coalesce: self.coalesce.or(env.get_parsed("WEBHOOK_COALESCE", Toggle::parse)?).unwrap_or(Toggle::On),
        };
        check_no_auth(settings.no_auth, settings.listen_host)
            .map_err(|error| anyhow!("{error}. Check WEBHOOK_NO_AUTH and WEBHOOK_LISTEN_HOST"))?;
        Ok(settings)
    }

    pub fn is_reply_enabled(&self, env: &Env) -> Result<bool> {
        Ok(self.enable_reply || env.get_parsed("WEBHOOK_ENABLE_REPLY", Toggle::parse)? == Some(Toggle::On))
    }

    /// Checks the flags alone, since an error in `.env` must not end a server.
    pub fn validate(&self) -> Result<(), String> {
        self.listen_host.map_or(Ok(()), |listen_host| check_no_auth(self.no_auth, listen_host))
    }
}

fn check_no_auth(no_auth: bool, listen_host: IpAddr) -> Result<(), String> {
    if no_auth && !listen_host.to_canonical().is_loopback() {
        return Err(format!("--no-auth requires a loopback --listen-host: on {listen_host} anyone could post"));
    }
    Ok(())
}
