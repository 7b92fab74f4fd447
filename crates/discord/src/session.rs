//! A gateway session, which outlives connections and processes: when to resume one, and when to start a new one.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serenity::model::gateway::{GatewayIntents, SessionStartLimit};
use sluice_core::chat::AdapterError;

use crate::api::make_token_error;

/// Discord accepts one Identify from a bot in this interval.
pub const IDENTIFY_INTERVAL: Duration = Duration::from_secs(5);
/// These session starts are never used, because exhausting the daily limit resets the token.
const RESERVED_SESSION_STARTS: u64 = 20;
const MAX_RESUME_ATTEMPTS: u8 = 3;

const BASE_INTENTS: GatewayIntents = GatewayIntents::GUILDS
    .union(GatewayIntents::GUILD_MESSAGES)
    .union(GatewayIntents::GUILD_MESSAGE_REACTIONS)
    .union(GatewayIntents::DIRECT_MESSAGES)
    .union(GatewayIntents::DIRECT_MESSAGE_REACTIONS);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    #[serde(rename = "resume_at")]
    pub resume_url: String,
    /// A resume replays the events after this sequence number.
    pub sequence: u64,
    #[serde(rename = "terms")]
    pub parameters: SessionParameters,
}

/// A session is resumed only with the parameters that it was started with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionParameters {
    #[serde(rename = "api")]
    pub api_origin: String,
    pub intents: GatewayIntents,
}

#[derive(Debug)]
pub struct Disconnect {
    pub error: AdapterError,
    pub is_resumable: bool,
}

impl From<AdapterError> for Disconnect {
    fn from(error: AdapterError) -> Self {
        Self { error, is_resumable: true }
    }
}

/// The failures of this process's previous connections.
#[derive(Default)]
pub struct ReconnectState {
    resume_attempts: AtomicU8,
    is_content_intent_rejected: AtomicBool,
}

impl ReconnectState {
    /// Includes Message Content if it is enabled in the developer portal, unless the gateway has rejected it since.
    pub fn select_intents(&self, has_content_intent: bool) -> GatewayIntents {
        let was_rejected = self.is_content_intent_rejected.fetch_and(has_content_intent, Ordering::Relaxed);
        if has_content_intent && !was_rejected { BASE_INTENTS | GatewayIntents::MESSAGE_CONTENT } else { BASE_INTENTS }
    }

    /// Counts a resume attempt. Returns `false` after `MAX_RESUME_ATTEMPTS` consecutive failures.
    pub fn try_resume(&self) -> bool {
        let increment = |attempts| (attempts < MAX_RESUME_ATTEMPTS).then_some(attempts + 1);
        self.resume_attempts.try_update(Ordering::Relaxed, Ordering::Relaxed, increment).is_ok()
    }

    pub fn reset_resume_attempts(&self) {
        self.resume_attempts.store(0, Ordering::Relaxed);
    }

    /// Classifies the close `code` of a connection that requested `intents`.
    pub fn handle_close(&self, code: Option<u16>, intents: GatewayIntents) -> Disconnect {
        use AdapterError::{Fatal, RateLimited, Transient};
        let Some(code) = code else { return Transient("Discord closed the connection with no code".into()).into() };
        let prefix = format!("Discord closed the connection with code {code}");
        let error = match code {
            4003 | 4007 | 4009 => Transient(format!("{prefix}: the session cannot be resumed")),
            4004 => make_token_error(),
            4008 => return RateLimited(IDENTIFY_INTERVAL).into(),
            4010 | 4011 => Fatal(format!(
                "{prefix}: the bot is in too many servers for one connection. In the developer portal, create a \
                 separate application for Sluice, and switch off Public Bot on its Bot page"
            )),
            4012 | 4013 => Fatal(format!("{prefix}: the API version or the intents are not supported. Update Sluice")),
            4014 if intents.contains(GatewayIntents::MESSAGE_CONTENT) => {
                self.is_content_intent_rejected.store(true, Ordering::Relaxed);
                Transient(format!(
                    "{prefix}, so the bot continues without the Message Content intent. To use the intent, enable it \
                     on the Bot page of the developer portal"
                ))
            }
            4014 => Fatal(format!(
                "{prefix}: the bot's intents are not allowed. In the developer portal, check Privileged Gateway \
                 Intents on the Bot page, then restart Sluice"
            )),
            _ => return Transient(prefix).into(),
        };
        Disconnect { error, is_resumable: false }
    }
}

/// Once half of the daily session starts are used, spreads the remainder over the time until `limit` resets. Discord
/// keeps the count, so it includes crashed processes and other programs that use the token.
pub fn get_identify_delay(limit: &SessionStartLimit) -> Option<Duration> {
    let interval_count = limit.remaining.saturating_sub(RESERVED_SESSION_STARTS) + 1;
    (limit.remaining < limit.total / 2).then(|| Duration::from_millis(limit.reset_after / interval_count))
}

pub fn can_identify(limit: &SessionStartLimit) -> bool {
    limit.remaining > RESERVED_SESSION_STARTS
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn crash_loop_keeps_reserved_session_starts_and_bounds_delay() {
        let (mut remaining, mut reset_after, mut max_delay) = (1000, Duration::from_hours(24), Duration::ZERO);
        while !reset_after.is_zero() {
            let limit = json!({ "total": 1000, "remaining": remaining, "reset_after": reset_after.as_millis() as u64, "max_concurrency": 1 });
            let limit = serde_json::from_value(limit).unwrap();
            let delay = get_identify_delay(&limit).unwrap_or_default();
            reset_after = reset_after.saturating_sub(delay + Duration::from_millis(1));
            max_delay = max_delay.max(delay);
            remaining -= u64::from(can_identify(&limit));
        }
        assert_eq!(remaining, RESERVED_SESSION_STARTS);
        assert!(max_delay < Duration::from_secs(200), "{max_delay:?}");
    }

    #[test]
    fn session_round_trips_format_1_json() {
        let parameters = json!({ "api": "https://a.example", "intents": BASE_INTENTS });
        let stored = json!({ "id": "a", "resume_at": "wss://a.example", "sequence": 7, "terms": parameters });
        assert_eq!(json!(serde_json::from_value::<Session>(stored.clone()).unwrap()), stored);
    }
}
