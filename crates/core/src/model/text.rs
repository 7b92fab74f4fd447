//! Deserialization of IDs, and formatting of counts.

use serde::de::{Deserialize, Deserializer, Error};
use serde_json::Value;

/// For `#[serde(deserialize_with)]`. Users and models write an ID either as a string or as an integer.
pub fn deserialize_id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(id) => Ok(id),
        Value::Number(id) if !id.is_f64() => Ok(id.to_string()),
        _ => Err(D::Error::custom("expected an ID as a string or an integer")),
    }
}

/// `1 event`, `2 events`.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Parses the value of `--listen-host`: an IP address, with or without brackets, or `localhost`.
pub fn parse_listen_host(host: &str) -> Result<std::net::IpAddr, &'static str> {
    if host.eq_ignore_ascii_case("localhost") {
        return Ok(std::net::Ipv4Addr::LOCALHOST.into());
    }
    host.trim_start_matches('[').trim_end_matches(']').parse().map_err(|_| "expected an IP address or localhost")
}
