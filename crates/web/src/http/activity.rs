//! What core's store knows: the delivery state of a browser's messages, and the approvers' activity view.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluice_core::chat::SenderRole;
use sluice_core::model::ids::EventId;
use sluice_core::store::events::history::EventSelection;
use sluice_core::store::log::{EntryKind, LogEntry, LogFilter};

use crate::http::app::App;
use crate::http::error::{HttpError, HttpResult};
use crate::http::session::PairedBrowser;

const MAX_STATES: u32 = 500;
const MAX_ACTIVITY_ENTRIES: u32 = 100;

/// Proof that a request comes from an approver. Holds the sender ID.
pub struct Approver(String);

impl FromRequestParts<Arc<App>> for Approver {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> HttpResult<Self> {
        match PairedBrowser::from_request_parts(parts, app).await? {
            PairedBrowser { user, role: SenderRole::Approver } => Ok(Self(user.id)),
            _ => Err(HttpError::new(StatusCode::FORBIDDEN, "Only approvers can use the activity view")),
        }
    }
}

#[derive(Deserialize)]
pub struct StatesQuery {
    conversation: String,
}

/// Responds with the event state of each recent message, by its ID.
pub async fn list_states(
    State(app): State<Arc<App>>,
    browser: PairedBrowser,
    Query(query): Query<StatesQuery>,
) -> HttpResult<Json<Map<String, Value>>> {
    let filter = LogFilter { chat: Some(browser.get_address(&query.conversation).to_string()), ..LogFilter::default() };
    let entries = app.store.log().list_entries(filter, MAX_STATES).await?.into_iter();
    let events = entries.filter(|entry| matches!(entry.kind, EntryKind::Event));
    Ok(Json(events.filter_map(|event| Some((event.message_id?, event.state.into()))).collect()))
}

pub async fn get_activity(State(app): State<Arc<App>>, _: Approver) -> HttpResult<Json<Value>> {
    let processes = app.store.processes().list_running().await?;
    let sessions = processes.iter().map(|process| {
        json!({ "name": process.name, "project": process.project, "role": process.role, "reason": process.reason.message })
    });
    let problems = processes.iter().flat_map(|process| &process.problems).map(|problem| &problem.message);
    let queues = app.store.processes().list_queues().await?;
    let queued_filter = LogFilter { states: vec!["queued".into()], ..LogFilter::default() };
    let queued = app.store.log().list_entries(queued_filter, MAX_ACTIVITY_ENTRIES).await?;
    let entries = app.store.log().list_entries(LogFilter::default(), MAX_ACTIVITY_ENTRIES).await?;
    Ok(Json(json!({
        "sessions": sessions.collect::<Vec<_>>(),
        "problems": problems.collect::<Vec<_>>(),
        "pending_count": queues.iter().map(|queue| queue.pending_count).sum::<u64>(),
        "queued": queued.into_iter().map(convert_entry).collect::<Vec<_>>(),
        "entries": entries.into_iter().rev().map(convert_entry).collect::<Vec<_>>(),
    })))
}

fn convert_entry(entry: LogEntry) -> Value {
    json!({
        "at": entry.at,
        "state": entry.state,
        "sender": entry.name.unwrap_or(entry.sender),
        "text": entry.reason.into_iter().chain(entry.text).collect::<Vec<_>>().join(": "),
        "event_id": entry.event_id.filter(|_| matches!(entry.kind, EntryKind::Event)),
    })
}

#[derive(Deserialize)]
pub struct EventRequest {
    event_id: EventId,
}

pub async fn replay_event(
    State(app): State<Arc<App>>,
    Approver(sender_id): Approver,
    Json(EventRequest { event_id }): Json<EventRequest>,
) -> HttpResult<Json<()>> {
    let previous_status = app.store.history().replay_event(event_id, sender_id).await?;
    previous_status
        .map(|_| Json(()))
        .ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, format!("Event {event_id} not found")))
}

pub async fn discard_event(
    State(app): State<Arc<App>>,
    Approver(sender_id): Approver,
    Json(EventRequest { event_id }): Json<EventRequest>,
) -> HttpResult<Json<()>> {
    let discarded = app.store.history().discard_events(EventSelection::Ids(vec![event_id]), sender_id).await?;
    discarded
        .first()
        .map(|_| Json(()))
        .ok_or_else(|| HttpError::new(StatusCode::CONFLICT, format!("Event {event_id} is not queued")))
}
