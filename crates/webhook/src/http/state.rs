//! The state that all handlers share, and the steps that they have in common.

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::Response;
use serde::Serialize;
use sluice_core::channel::sink::EventSink;
use sluice_core::event::inbound::{InboundEvent, SubmitError, SubmitOutcome};
use sluice_core::model::origin::{Origin, RejectedEvent};
use sluice_core::{Context, HealthComponent};
use tokio::sync::Semaphore;

use super::connections::SubscriberLimiter;
use crate::auth::senders::{Sender, SenderCache, Senders};
use crate::body::{BodyProcessor, MemoryLimiter};
use crate::flags::Settings;
use crate::rejection::{Rejection, close_connection, make_json_response};
use crate::translate::Translator;

const MAX_PENDING_DELIVERIES: usize = 512;

pub struct AppState {
    pub settings: Settings,
    pub context: Context,
    senders: Arc<SenderCache>,
    pub sink: EventSink,
    /// For the bodies of requests that presented a valid token.
    pub authenticated_memory: MemoryLimiter,
    /// For bodies whose signature is not verified yet, so that they can't exhaust `authenticated_memory`.
    pub unverified_memory: MemoryLimiter,
    pub body_processor: BodyProcessor,
    pub translator: Translator,
    pub subscriber_limiter: SubscriberLimiter,
    /// Limits the verified deliveries that wait for the store, including those whose response was already sent.
    pub delivery_permits: Arc<Semaphore>,
    /// A parsed payload is several times larger than its body, so a large one takes four permits.
    pub translation_permits: Semaphore,
}

#[derive(Serialize)]
struct AcceptedResponse {
    ok: bool,
    event_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    chat_id: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    duplicate: bool,
}

impl AppState {
    pub fn new(
        settings: Settings,
        context: Context,
        senders: Arc<SenderCache>,
        sink: EventSink,
        connection_limit: usize,
    ) -> Self {
        Self {
            translator: Translator::new(context.clone(), settings.coalesce),
            subscriber_limiter: SubscriberLimiter::new(connection_limit / 2),
            settings,
            context,
            senders,
            sink,
            authenticated_memory: MemoryLimiter::new(),
            unverified_memory: MemoryLimiter::new(),
            body_processor: BodyProcessor::new(),
            delivery_permits: Arc::new(Semaphore::new(MAX_PENDING_DELIVERIES)),
            translation_permits: Semaphore::new(16),
        }
    }

    pub async fn load_senders(&self) -> Result<Arc<Senders>, Rejection> {
        self.senders.load_senders_after_save().await.map_err(|_| Rejection::unavailable("failed to read access.json"))
    }

    pub async fn authenticate_request(&self, headers: &HeaderMap) -> Result<Sender, Rejection> {
        let senders = self.load_senders().await?;
        let sender = senders.authenticate_request(headers, self.settings.no_auth)?;
        senders.check_origin(&sender.origin())?;
        Ok(sender)
    }

    /// Checks that `sender` is still configured, and that no earlier sender's rows remain under any name.
    pub async fn authorize_sender(&self, sender: &Sender) -> Result<(), Rejection> {
        let senders = self.load_senders().await?;
        senders.check_origin(&sender.get_event_origin())?;
        senders.reconcile_store(&self.context).await.map_err(|error| {
            self.context.health.report(HealthComponent::Intake, error);
            Rejection::storage_failure()
        })
    }

    pub fn log_rejection(&self, origin: Origin, rejection: Rejection) -> Rejection {
        self.sink.record_rejection(RejectedEvent { origin, name: None, reason: rejection.reason.clone() });
        rejection
    }

    /// Rejects an unauthenticated request. `sender_path` is its path, if that belongs to a configured sender.
    pub fn reject_request(&self, sender_path: Option<String>, rejection: Rejection) -> Response {
        close_connection(self.log_rejection(Origin { sender: "unknown".into(), room: sender_path }, rejection))
    }

    /// Stores `event`, and builds the response that acknowledges it.
    pub async fn submit_event(&self, sender: &Sender, event: InboundEvent) -> Result<Response, Rejection> {
        let chat_id = event.options.claim.as_ref().map(|claim| claim.label.clone());
        let outcomes = self.sink.submit(vec![event], Vec::new(), Vec::new()).await.map_err(|error| match error {
            SubmitError::Full => Rejection::unavailable(error.to_string()),
            SubmitError::Storage(_) => Rejection::storage_failure(),
        })?;
        let (event_id, duplicate) = match outcomes.into_iter().next() {
            Some(SubmitOutcome::Queued(event_id)) => (event_id, false),
            Some(SubmitOutcome::Duplicate(event_id)) => {
                let reason = "duplicate of an accepted request".into();
                self.sink.record_rejection(RejectedEvent { origin: sender.origin(), name: None, reason });
                (event_id, true)
            }
            Some(SubmitOutcome::Rejected(reason)) => return Err(Rejection::forbidden(reason)),
            Some(SubmitOutcome::ChatOwnerMismatch) | None => return Err(Rejection::chat_owner_mismatch()),
        };
        let body = AcceptedResponse { ok: true, event_id: event_id.to_string(), chat_id, duplicate };
        Ok(make_json_response(serde_json::to_string(&body).unwrap_or_default()))
    }
}
