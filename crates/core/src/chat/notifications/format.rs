//! The text of the notices about messages that are unrouted, expired or unconfirmed.

use std::time::Duration;

use crate::chat::model::button::{Button, ButtonAction, make_session_buttons};
use crate::chat::outbound::message::OutgoingMessage;
use crate::model::text::format_count;
use crate::model::time::format_duration;
use crate::store::events::activity::UnconfirmedEvents;
use crate::store::notifications::{Notice, UnroutedChat};

pub(super) struct NoticeFormatter {
    pub command_prefix: char,
    pub max_age: Duration,
    pub activity_timeout: Duration,
}

impl NoticeFormatter {
    pub fn format_notice(&self, notice: Notice) -> OutgoingMessage {
        match notice {
            Notice::Expired { count } => OutgoingMessage::from_receiver(format!(
                "{} from here expired: no session took it within {}, so it was not run. Send it again if it still applies.",
                format_count(count, "message"),
                format_duration(self.max_age),
            )),
            Notice::Unrouted(chat) => self.format_unrouted(chat),
            Notice::Unconfirmed(UnconfirmedEvents { count, first, last, .. }) => {
                OutgoingMessage::from_receiver(format!(
                    "Unconfirmed: {} from here went to a session that has shown no activity for {}. It may be busy, be \
                 waiting at a dialog, or have its channel off. Nothing is sent again unless you ask.",
                    format_count(count, "message"),
                    format_duration(self.activity_timeout),
                ))
                .with_buttons(vec![Button::new("Send again", &ButtonAction::Resend { first, last })])
            }
        }
    }

    /// Lists the sessions only in a direct chat.
    fn format_unrouted(
        &self,
        UnroutedChat { is_bound, is_direct, mut sessions, reason }: UnroutedChat,
    ) -> OutgoingMessage {
        sessions.retain(|session| !session.is_suspended);
        let text = match (reason, sessions.is_empty()) {
            (None, true) => return OutgoingMessage::from_receiver("No session is open. Your message waits for the next one."),
            (Some(reason), true) => return OutgoingMessage::from_receiver(reason.to_string()),
            (None, false) => {
                "The project that this was for has no session now, so your message waits. Open one there, or choose another"
                    .to_owned()
            }
            (Some(reason), false) => format!("{reason} You can choose another session"),
        };
        if is_direct {
            OutgoingMessage::from_receiver(format!("{text}:")).with_buttons(make_session_buttons(&sessions, is_bound))
        } else {
            OutgoingMessage::from_receiver(format!("{text} with {}use NAME.", self.command_prefix))
        }
    }
}
