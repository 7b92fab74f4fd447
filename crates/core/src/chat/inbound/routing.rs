//! Routes a message that refers to an earlier one.

use crate::chat::model::address::ChatAddress;
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::{Message, MessageKind, Quote, User, UserKind};
use crate::chat::model::profile::BotIdentity;
use crate::model::routing::RouteTarget;
use crate::store::QueueStore;

pub struct RouteResolver {
    pub store: QueueStore,
    pub supports_quotes: bool,
}

impl RouteResolver {
    /// A reply or reaction to a session's message goes to that session. An edit of a user's message, a reaction to it
    /// or a thread under it goes where that message went.
    pub async fn resolve_route(&self, message: &mut Message, bot: &BotIdentity) -> Result<RouteTarget, AdapterError> {
        let received_messages = self.store.received_messages();
        let quoted_id = message.quote.as_ref().and_then(|quote| quote.id.clone());
        // The candidates: the ID of a sent message, and the `chat_id` and ID of a received message.
        let (sent_id, received) = match message.kind {
            MessageKind::Reaction => {
                (Some(message.id.clone()), Some((message.address.to_string(), message.id.clone())))
            }
            MessageKind::Edit => (quoted_id, Some((message.address.to_string(), message.id.clone()))),
            // Without quotes, a thread's first message is a reply to the thread's root.
            MessageKind::New if !self.supports_quotes && message.in_thread => {
                let is_first = received_messages.get_last_status(message.address.to_string()).await?.is_none();
                let root_id = message.address.thread.clone().filter(|_| is_first);
                (root_id.clone(), root_id.map(|id| (message.address.without_thread().to_string(), id)))
            }
            MessageKind::New => (quoted_id, None),
        };
        let mut target = None;
        if let Some(sent_id) = sent_id {
            target = self.resolve_reply(message, sent_id, bot).await?;
        }
        if let Some((chat_id, message_id)) = received.filter(|_| target.is_none() || message.kind == MessageKind::Edit)
        {
            target = received_messages.find_message_route(chat_id, message_id).await?.or(target);
        }
        if let Some(RouteTarget::Project { keeps_binding, .. }) = &mut target {
            *keeps_binding = message.kind != MessageKind::New;
        }
        Ok(target.unwrap_or(RouteTarget::Chat))
    }

    /// Finds the session that sent the message `sent_id`, and fills in what the platform omitted from `message`.
    async fn resolve_reply(
        &self,
        message: &mut Message,
        sent_id: String,
        bot: &BotIdentity,
    ) -> Result<Option<RouteTarget>, AdapterError> {
        let sent = self.store.sent_messages().find_message(message.address.chat.clone(), sent_id.clone()).await?;
        let Some(sent) = sent else { return Ok(None) };
        if message.kind == MessageKind::Reaction {
            // A platform may omit the thread of a reaction.
            message.address = ChatAddress::parse(&sent.chat_address);
        }
        if message.quote.as_ref().is_none_or(|quote| quote.author.is_none()) {
            let author = Some(User { id: bot.id.clone(), name: bot.handle.clone(), kind: UserKind::Bot });
            message.quote = Some(Quote { id: Some(sent_id), author, text: sent.text, attachments: Vec::new() });
        }
        Ok(Some(RouteTarget::project(&sent.project, Some(sent.session))))
    }
}
