//! The flags of `serve` and `listen` that every binary has.

use std::num::NonZeroU16;

use anyhow::{Context as _, anyhow};
use sluice_types::escape::escape_attribute;

use crate::state::env::Env;

#[derive(Default, clap::Args)]
pub(crate) struct ServeOptions {
    /// The channel name [default: the platform name]
    #[arg(long, value_name = "NAME", value_parser = parse_channel_name)]
    pub channel_name: Option<String>,
    /// The session name [default: the name of the project directory]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub session_name: Option<String>,
    /// Replace the built-in instructions for the model
    #[arg(long, value_name = "TEXT")]
    pub instructions: Option<String>,
    /// For a host that keeps at most N pending messages: combine further events into digests
    #[arg(long, value_name = "N")]
    pub max_waiting: Option<NonZeroU16>,
    /// Log every JSON-RPC frame to stderr
    #[arg(long)]
    pub debug_protocol: bool,
}

impl ServeOptions {
    /// Reads the flags that can be set in `.env`. The environment is not read, because other programs use variables
    /// such as `SLACK_CHANNEL_NAME`.
    pub fn from_settings(env: &Env, platform: &str) -> anyhow::Result<Self> {
        let [channel_name, instructions, max_waiting] =
            ["CHANNEL_NAME", "INSTRUCTIONS", "MAX_WAITING"].map(|name| format!("{}_{name}", platform.to_uppercase()));
        let parse_name = |name: String| parse_channel_name(&name).map_err(|error| anyhow!(error));
        Ok(Self {
            channel_name: (env.get_saved(&channel_name).map(parse_name).transpose())
                .with_context(|| format!("invalid {channel_name} in .env"))?,
            instructions: env.get_saved(&instructions),
            max_waiting: (env.get_saved(&max_waiting).map(|limit| limit.parse()).transpose())
                .with_context(|| format!("invalid {max_waiting} in .env: expected a number from 1 to 65535"))?,
            ..Self::default()
        })
    }

    pub fn with_defaults(self, defaults: Self) -> Self {
        Self {
            channel_name: self.channel_name.or(defaults.channel_name),
            instructions: self.instructions.or(defaults.instructions),
            max_waiting: self.max_waiting.or(defaults.max_waiting),
            ..self
        }
    }
}

fn parse_channel_name(name: &str) -> Result<String, &'static str> {
    let is_valid = escape_attribute(name) == name && (1..=64).contains(&name.trim().len());
    is_valid
        .then(|| name.trim().to_owned())
        .ok_or("expected 1 to 64 bytes, without quotes, angle brackets or control characters")
}
