//! `GET /events`: replies and prompts as server-sent events. Each subscriber reads the store independently.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::json;
use sluice_core::Context;
use sluice_core::model::ids::PublishedEventId;
use sluice_core::model::time::Timestamp;
use sluice_core::store::published_events::PublishedEvent;
use sluice_core::store::{Changes, error};
use sluice_types::escape::escape_attribute;
use tokio::sync::OwnedSemaphorePermit;

use super::approval::PROMPT_EVENT_NAME;
use super::connections::{Connection, ConnectionPin};
use super::state::AppState;
use crate::auth::senders::Sender;
use crate::rejection::{Rejection, close_connection};

/// The audience is fixed at publication, so that a sender can't read the reply by claiming its chat later. A second
/// text with the same `dedup_key` is not published.
pub async fn publish_text(
    context: &Context,
    kind: &'static str,
    chat_id: &str,
    text: &str,
    dedup_key: Option<String>,
) -> error::Result<()> {
    let claim = context.store.chats().get_claim(escape_attribute(chat_id).into_owned()).await?;
    let (audience, chat_id) = claim.map_or((None, chat_id.to_owned()), |claim| (Some(claim.owner), claim.label));
    let data = json!({ "chat_id": chat_id, "text": text, "ts": Timestamp::now().to_string() }).to_string();
    context.store.published_events().publish_event(context.limits, audience, kind, data, dedup_key).await
}

pub async fn handle_request(State(app): State<Arc<AppState>>, head: Parts) -> Response {
    match Subscriber::new(app, head).await {
        Ok(subscriber) => {
            // An ID without data sets the resume position, even if the client disconnects before the first reply.
            let initial_event = Event::default().comment("connected").id(subscriber.last_id.to_string());
            let published =
                stream::unfold(subscriber, async |mut subscriber| Some((subscriber.next_event().await?, subscriber)));
            let events = stream::iter([initial_event]).chain(published).map(Ok::<_, Infallible>);
            Sse::new(events).keep_alive(KeepAlive::new()).into_response()
        }
        Err(rejection) => close_connection(rejection),
    }
}

struct Subscriber {
    app: Arc<AppState>,
    headers: HeaderMap,
    sender: Sender,
    changes: Changes,
    last_id: PublishedEventId,
    page: VecDeque<PublishedEvent>,
    _permits: [OwnedSemaphorePermit; 2],
    _pin: Option<ConnectionPin>,
}

impl Subscriber {
    async fn new(app: Arc<AppState>, head: Parts) -> Result<Self, Rejection> {
        let (headers, connection) = (head.headers, head.extensions.get::<Connection>());
        let sender = app.authenticate_request(&headers).await?;
        let permits = app.subscriber_limiter.try_acquire(sender.name());
        let permits = permits.map_err(|rejection| app.log_rejection(sender.origin(), rejection))?;
        let pin = connection.map(Connection::pin);
        app.authorize_sender(&sender).await?;
        let store = &app.context.store;
        let changes = store.subscribe_to_changes();
        let newest_id = store.published_events().get_last_id().await;
        let newest_id = newest_id.map_err(|_| Rejection::unavailable("failed to read the store"))?;
        let last_id = match headers.get("last-event-id").filter(|id| !id.is_empty()) {
            None => newest_id,
            Some(id) => match id.to_str().ok().and_then(|id| id.trim().parse().ok()).map(PublishedEventId) {
                // An ID that was never assigned is from an earlier store, so every stored event is new.
                Some(id) if id > newest_id => PublishedEventId::default(),
                Some(id) => id,
                None => return Err(Rejection::bad_request("Last-Event-ID is not a valid event ID")),
            },
        };
        Ok(Self { app, headers, sender, changes, last_id, page: VecDeque::new(), _permits: permits, _pin: pin })
    }

    /// `None` ends the stream: the credential is no longer valid, or the store failed and the client should resume.
    async fn next_event(&mut self) -> Option<Event> {
        loop {
            let sender = self.app.authenticate_request(&self.headers).await.ok();
            let sender = sender.filter(|sender| sender.is_same_instance(&self.sender))?;
            while let Some(event) = self.page.pop_front() {
                self.last_id = event.id;
                let is_prompt = event.kind == PROMPT_EVENT_NAME;
                if (is_prompt && sender.is_approver) || (!is_prompt && sender.can_read_reply(event.audience.as_deref()))
                {
                    return Some(Event::default().event(event.kind).id(event.id.to_string()).data(event.data));
                }
            }
            self.page = self.app.context.store.published_events().get_page(self.last_id).await.ok()?.into();
            if self.page.is_empty() {
                self.changes.changed().await;
            }
        }
    }
}
