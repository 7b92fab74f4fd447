//! Responds to a button click or a command: with an acknowledgement within three seconds, and later with the result.

use std::sync::Arc;

use serenity::builder::{
    CreateAllowedMentions, CreateInteractionResponse, CreateInteractionResponseFollowup,
    CreateInteractionResponseMessage,
};
use serenity::model::prelude::InteractionType;
use sluice_core::chat::{AdapterError, RichText, User};
use tokio::sync::oneshot;

use crate::api::{Api, Route};
use crate::{markup, model};

pub struct PendingInteraction {
    pub user: User,
    pub interaction: model::Interaction,
    result_sender: oneshot::Sender<String>,
}

impl PendingInteraction {
    /// The acknowledgement reports no result, so it may precede the commit.
    pub fn acknowledge(api: &Arc<Api>, user: User, interaction: model::Interaction) -> Self {
        let (result_sender, result_receiver) = oneshot::channel();
        let model::Interaction { id, application_id, token, .. } = &interaction;
        let callback = Route::post("interactions/{}/{}/callback").with(id).with(token);
        let follow_up =
            Route::post("webhooks/{}/{}").with(application_id.map_or(api.bot_id.get(), Into::into)).with(token);
        let acknowledgement = match interaction.kind {
            InteractionType::Component => CreateInteractionResponse::Acknowledge,
            _ => CreateInteractionResponse::Defer(CreateInteractionResponseMessage::new().ephemeral(true)),
        };
        let api = api.clone();
        tokio::spawn(async move {
            // The interaction is processed even if this fails.
            if let Err(error) = send_responses(&api, callback, acknowledgement, follow_up, result_receiver).await {
                tracing::debug!("Failed to respond to an interaction: {error}");
            }
        });
        Self { user, interaction, result_sender }
    }

    /// Shows `text` only to the interaction's user.
    pub fn send_result(self, text: String) {
        let _ = self.result_sender.send(text);
    }
}

async fn send_responses(
    api: &Api,
    callback: Route,
    acknowledgement: CreateInteractionResponse,
    follow_up: Route,
    result_receiver: oneshot::Receiver<String>,
) -> Result<(), AdapterError> {
    api.respond_to_interaction(callback, &acknowledgement).await?;
    let text = result_receiver.await.ok().filter(|text| !text.is_empty());
    let Some(text) = text.and_then(|text| markup::render_markup(&RichText::literal(text)).ok()) else { return Ok(()) };
    let message = CreateInteractionResponseFollowup::new().content(text).ephemeral(true);
    api.respond_to_interaction(follow_up, &message.allowed_mentions(CreateAllowedMentions::new())).await
}
