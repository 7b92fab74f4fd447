//! Parses the gateway's dispatch events.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serenity::model::prelude::{InteractionType, Timestamp, UserId};

use crate::api::Api;
use crate::commands::format_invocation;
use crate::interaction::PendingInteraction;
use crate::model;

/// Much longer than Discord retains a session's events.
const MAX_EDIT_AGE: Duration = Duration::from_hours(1);

pub enum Event {
    /// A session has started, or a resumed session has replayed all its events.
    Connected,
    Message(Box<model::Message>),
    Edit(Box<model::Message>, Timestamp),
    Reaction(Box<model::Reaction>),
    ButtonClick(Box<PendingInteraction>),
    /// An application command, and its text.
    Command(Box<PendingInteraction>, String),
    /// The author and the reason.
    Ignored(Option<UserId>, &'static str),
}

impl Event {
    /// Returns `None` for other event types and for the bot's own events. Acknowledges an interaction immediately,
    /// regardless of the events queued before it.
    pub fn parse(name: &str, data: &str, api: &Arc<Api>) -> Option<Self> {
        #[derive(Deserialize)]
        struct MessageUpdate {
            edited_timestamp: Option<Timestamp>,
        }
        let event = match name {
            "MESSAGE_CREATE" => serde_json::from_str(data).map(Self::Message),
            "MESSAGE_UPDATE" => {
                // A pin or a link preview also causes this event, with the time of the message's last edit, if any.
                let edited_at = serde_json::from_str::<MessageUpdate>(data).ok()?.edited_timestamp?;
                serde_json::from_str(data).map(|message: Box<model::Message>| {
                    if api.http.clock().now().duration_since(model::to_timestamp(edited_at)) > MAX_EDIT_AGE {
                        Self::Ignored(Some(message.author.id), "a pin or a link preview on a message edited long ago")
                    } else {
                        Self::Edit(message, edited_at)
                    }
                })
            }
            "MESSAGE_REACTION_ADD" => serde_json::from_str(data).map(Self::Reaction),
            "INTERACTION_CREATE" => serde_json::from_str(data).map(|payload| Self::from_interaction(payload, api)),
            _ => return None,
        };
        let event = event.unwrap_or(Self::Ignored(None, "a malformed event"));
        Some(event).filter(|event| event.author_id() != Some(api.bot_id))
    }

    fn from_interaction(interaction: model::Interaction, api: &Arc<Api>) -> Self {
        match (interaction.user(), format_invocation(&interaction.data)) {
            (Some(user), _) if interaction.kind == InteractionType::Component => {
                Self::ButtonClick(Box::new(PendingInteraction::acknowledge(api, user.into(), interaction)))
            }
            (Some(user), Some(text)) if interaction.kind == InteractionType::Command => {
                Self::Command(Box::new(PendingInteraction::acknowledge(api, user.into(), interaction)), text)
            }
            (user, _) => Self::Ignored(user.map(|user| user.id), "an application command that Sluice does not define"),
        }
    }

    pub fn author_id(&self) -> Option<UserId> {
        match self {
            Self::Message(message) | Self::Edit(message, _) => Some(message.author.id),
            Self::Reaction(reaction) => Some(reaction.user_id),
            Self::ButtonClick(pending) | Self::Command(pending, _) => pending.interaction.user().map(|user| user.id),
            Self::Ignored(author_id, _) => *author_id,
            Self::Connected => None,
        }
    }
}
