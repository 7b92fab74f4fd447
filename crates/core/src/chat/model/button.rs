//! Buttons, and the actions that their data encodes.

use std::fmt;

use sluice_types::text::sanitize_line;

use crate::model::ids::{EventId, ProcessId, PromptId};
use crate::model::permission::Behavior;
use crate::model::routing::Session;

pub const MAX_BUTTONS: usize = 24;

#[derive(Clone, Debug)]
pub struct Button {
    /// Untrusted text of at most 60 characters.
    pub label: String,
    /// At most 64 bytes. The adapter returns it unchanged in a `ButtonClick`.
    pub data: String,
}

impl Button {
    pub(in crate::chat) fn new(label: impl Into<String>, action: &ButtonAction) -> Self {
        Self { label: label.into(), data: action.to_string() }
    }
}

/// The response to show for a click, or the reason why the click was rejected.
pub type ClickOutcome = Result<String, &'static str>;

pub const UNKNOWN_BUTTON: &str = "unrecognized button data";

/// The string form is a button's data. It must not change, because messages that were already sent carry it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ButtonAction {
    /// Routes the chat to a session and, if `bind` is set, binds it to that session's project.
    SelectSession {
        session_id: ProcessId,
        bind: bool,
    },
    /// Queues the unconfirmed events in this range again.
    Resend {
        first: EventId,
        last: EventId,
    },
    Answer {
        prompt_id: PromptId,
        input: QuestionInput,
    },
    /// `prompt_id` prevents an old button from answering a later prompt with the same `request_id`.
    Verdict {
        behavior: Behavior,
        request_id: String,
        prompt_id: PromptId,
    },
    /// Allows the call, and later ones like it in the same session.
    Grant {
        request_id: String,
        prompt_id: PromptId,
    },
    /// Stops the turn `turn_key` of a session.
    Stop {
        session_id: ProcessId,
        turn_key: String,
    },
    /// Runs a chat command as if the user had typed it.
    Command {
        name: String,
        arguments: String,
    },
}

/// Selecting and deselecting are separate inputs, so that a click that is delivered twice is idempotent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuestionInput {
    Select(usize),
    Deselect(usize),
    Submit,
}

impl ButtonAction {
    pub fn parse(data: &str) -> Option<Self> {
        Some(match data.split(':').collect::<Vec<_>>()[..] {
            [verb @ ("use" | "move"), id] => {
                Self::SelectSession { session_id: ProcessId(id.parse().ok()?), bind: verb == "use" }
            }
            ["again", first, last] => {
                Self::Resend { first: EventId(first.parse().ok()?), last: EventId(last.parse().ok()?) }
            }
            ["q", id, input] => {
                let input = match input.split_at_checked(1)? {
                    ("+", index) => QuestionInput::Select(index.parse().ok()?),
                    ("-", index) => QuestionInput::Deselect(index.parse().ok()?),
                    ("=", "") => QuestionInput::Submit,
                    _ => return None,
                };
                Self::Answer { prompt_id: PromptId(id.parse().ok()?), input }
            }
            [verb @ ("allow" | "deny"), request_id, id] => Self::Verdict {
                behavior: if verb == "allow" { Behavior::Allow } else { Behavior::Deny },
                request_id: request_id.into(),
                prompt_id: PromptId(id.parse().ok()?),
            },
            ["grant", request_id, id] => {
                Self::Grant { request_id: request_id.into(), prompt_id: PromptId(id.parse().ok()?) }
            }
            ["stop", id, turn_key] => Self::Stop { session_id: ProcessId(id.parse().ok()?), turn_key: turn_key.into() },
            ["c", name, ref arguments @ ..] => Self::Command { name: name.into(), arguments: arguments.join(":") },
            _ => return None,
        })
    }
}

impl fmt::Display for ButtonAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SelectSession { session_id, bind } => {
                write!(f, "{}:{session_id}", if *bind { "use" } else { "move" })
            }
            Self::Resend { first, last } => write!(f, "again:{first}:{last}"),
            Self::Answer { prompt_id, input: QuestionInput::Select(index) } => write!(f, "q:{prompt_id}:+{index}"),
            Self::Answer { prompt_id, input: QuestionInput::Deselect(index) } => write!(f, "q:{prompt_id}:-{index}"),
            Self::Answer { prompt_id, input: QuestionInput::Submit } => write!(f, "q:{prompt_id}:="),
            Self::Verdict { behavior, request_id, prompt_id } => {
                write!(f, "{}:{request_id}:{prompt_id}", if *behavior == Behavior::Allow { "allow" } else { "deny" })
            }
            Self::Grant { request_id, prompt_id } => write!(f, "grant:{request_id}:{prompt_id}"),
            Self::Stop { session_id, turn_key } => write!(f, "stop:{session_id}:{turn_key}"),
            Self::Command { name, arguments } => write!(f, "c:{name}:{arguments}"),
        }
    }
}

pub fn make_session_buttons(sessions: &[Session], bind: bool) -> Vec<Button> {
    let make_button = |session: &Session| {
        Button::new(sanitize_line(&session.name, 59), &ButtonAction::SelectSession { session_id: session.id, bind })
    };
    sessions.iter().take(MAX_BUTTONS).map(make_button).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn button_data_round_trips_and_malformed_data_is_rejected() {
        let prompt_data = ["q:3:+0", "q:3:-1", "q:3:=", "allow:abcde:4", "deny:abcde:4", "grant:abcde:4"];
        let other_data = ["use:7", "move:-7", "again:1:2", "stop:-7:0a1b", "c:continue:", "c:model:a:b"];
        for data in prompt_data.into_iter().chain(other_data) {
            assert_eq!(ButtonAction::parse(data).map(|action| action.to_string()).as_deref(), Some(data));
        }
        for data in ["", "use", "again:1", "q:3:", "q:3:é", "allow:abcde", "maybe:abcde:4"] {
            assert_eq!(ButtonAction::parse(data), None, "{data}");
        }
    }
}
