//! The server's side of the `sluice/host` extension: passes the host's requests to the channel runtime, and records
//! each turn's start and end as the status of its event.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use sluice_types::extension::{EndReason, HostRequest, RequestBody, StartedResponse, TurnEvent};
use sluice_types::text::sanitize_line;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{oneshot, watch};

use crate::channel::ChannelRuntime;
use crate::delivery::turn_slots::TurnSlots;
use crate::mcp::extension::HostResponder;
use crate::model::health::{Health, HealthComponent};
use crate::model::ids::EventId;
use crate::server::runtime_state::{RuntimeState, wait_until_ready};
use crate::store::QueueStore;
use crate::store::error::StoreError;
use crate::store::events::host_turns::{HostTurn, StartOutcome};
use crate::sys::backoff::Backoff;

const MAX_REASON_LENGTH: usize = 500;
const SESSION_EXITED: &str = "the session exited during the turn";

/// Runs the requests of each chat in arrival order, and those of different chats concurrently.
pub(super) struct HostRequestDispatcher {
    handler: Arc<RequestHandler>,
    /// Each receiver resolves when the chat's next request may start.
    latest_requests: HashMap<Option<String>, oneshot::Receiver<()>>,
}

impl HostRequestDispatcher {
    pub fn new(runtime_state: watch::Receiver<RuntimeState>, turn_slots: TurnSlots, health: Health) -> Self {
        let handler = Arc::new(RequestHandler { runtime_state, turn_slots, health });
        Self { handler, latest_requests: HashMap::new() }
    }

    pub fn dispatch_request(&mut self, request: HostRequest, mut responder: HostResponder) {
        self.latest_requests.retain(|_, completed| completed.try_recv() == Err(TryRecvError::Empty));
        let (handler, (completion, completed)) = (self.handler.clone(), oneshot::channel());
        let previous_request = self.latest_requests.insert(request.chat_id.clone(), completed);
        tokio::spawn(async move {
            if let Some(completed) = previous_request {
                let _ = completed.await;
            }
            if let RequestBody::Event(event) = &request.body {
                let response = handler.handle_event(&request, event).await;
                drop(completion);
                return responder.send_response(Ok(response));
            }
            let (runtime, _) = wait_until_ready(&handler.runtime_state).await;
            // A prompt stays open for minutes, so the chat's next request does not wait for it.
            drop(completion);
            tokio::select! {
                result = runtime.handle_host_request(request) => responder.send_response(result),
                () = responder.wait_until_cancelled() => {}
            }
        });
    }
}

struct RequestHandler {
    runtime_state: watch::Receiver<RuntimeState>,
    turn_slots: TurnSlots,
    health: Health,
}

impl RequestHandler {
    /// Retries until the store accepts the change, because the host does not repeat a report.
    async fn handle_event(&self, request: &HostRequest, event: &TurnEvent) -> Value {
        let mut backoff = Backoff::for_local_errors();
        loop {
            let (runtime, store) = wait_until_ready(&self.runtime_state).await;
            let result = match event {
                TurnEvent::Started => self.start_turn(&*runtime, &store, request).await,
                TurnEvent::Ended { reason, .. } => {
                    self.end_turn(&*runtime, &store, request, reason).await.map(|()| json!({}))
                }
                _ => {
                    self.record_agent_running();
                    forward_report(&*runtime, request).await;
                    return json!({});
                }
            };
            self.health.track(HealthComponent::Turns, &result);
            if let Ok(response) = result {
                return response;
            }
            backoff.sleep().await;
        }
    }

    /// `started` is no evidence of this, because the host can find out later that the agent's program is missing.
    fn record_agent_running(&self) {
        self.health.clear(HealthComponent::Agent);
        self.turn_slots.reset_backoff();
    }

    async fn start_turn(
        &self,
        runtime: &dyn ChannelRuntime,
        store: &QueueStore,
        request: &HostRequest,
    ) -> Result<Value> {
        let turn = to_host_turn(request);
        let (event, outcome) = (turn.event, store.host_turns().start_turn(turn).await?);
        match outcome {
            StartOutcome::Started => forward_report(runtime, request).await,
            StartOutcome::Duplicate => {}
            StartOutcome::Discarded => event.into_iter().for_each(|event| self.turn_slots.release_slot(event)),
        }
        Ok(json!(StartedResponse { is_discarded: outcome == StartOutcome::Discarded }))
    }

    async fn end_turn(
        &self,
        runtime: &dyn ChannelRuntime,
        store: &QueueStore,
        request: &HostRequest,
        reason: &EndReason,
    ) -> Result<()> {
        let (turn, turns) = (to_host_turn(request), store.host_turns());
        if turns.has_ended(turn.turn_id.clone()).await? {
            return Ok(());
        }
        // The answer is stored before the event's status says so.
        let channel_error = forward_turn_end(runtime, request.clone()).await?;
        let (event, failure_reason) = (turn.event, describe_failure(reason, channel_error));
        if let (EndReason::NotStarted(_), Some(failure_reason)) = (reason, &failure_reason) {
            self.health.report(HealthComponent::Agent, format_args!("events stay queued: {failure_reason}"));
            turns.requeue_event(turn, failure_reason.clone()).await?;
            if let Some(event) = event {
                self.turn_slots.release_slot_after_backoff(event);
            }
            return Ok(());
        }
        self.record_agent_running();
        turns.end_turn(turn, failure_reason).await?;
        if let Some(event) = event {
            self.turn_slots.release_slot(event);
        }
        Ok(())
    }
}

fn to_host_turn(request: &HostRequest) -> HostTurn {
    HostTurn {
        turn_id: request.turn_id.clone(),
        agent_session: request.session_id.clone(),
        chat: request.chat_id.clone(),
        event: request.event_id.as_deref().and_then(|id| id.parse().ok()).map(EventId),
    }
}

/// For a report that only changes what the chat displays.
async fn forward_report(runtime: &dyn ChannelRuntime, request: &HostRequest) {
    if let Err(error) = runtime.handle_host_request(request.clone()).await {
        tracing::warn!("failed to show the progress of a turn: {error:#}");
    }
}

/// Fails if the store does, because a retry can then succeed. Any other error of the channel is the returned value.
async fn forward_turn_end(runtime: &dyn ChannelRuntime, request: HostRequest) -> Result<Option<anyhow::Error>> {
    match runtime.handle_host_request(request).await {
        Err(error) if error.chain().any(|cause| cause.is::<StoreError>()) => Err(error),
        result => Ok(result.err().inspect(|error| tracing::warn!("failed to send the result of a turn: {error:#}"))),
    }
}

/// Returns `None` if the turn answered its event.
fn describe_failure(reason: &EndReason, channel_error: Option<anyhow::Error>) -> Option<String> {
    let description = match reason {
        EndReason::Completed => format!("failed to send the answer: {:#}", channel_error?),
        EndReason::Cancelled => "stopped by a user".into(),
        EndReason::Failed(message) => message.clone(),
        EndReason::Interrupted(message) => format!("interrupted: {message}"),
        EndReason::NotStarted(message) => format!("no agent could start: {message}"),
    };
    Some(sanitize_line(&description, MAX_REASON_LENGTH))
}

/// In the receiver: ends each turn whose session has exited. Its event fails, and is not delivered again.
pub(super) async fn end_orphaned_turns(runtime: &dyn ChannelRuntime, store: &QueueStore) -> Infallible {
    let (mut changes, mut backoff) = (store.subscribe_to_changes(), Backoff::for_local_errors());
    loop {
        let end_turns = async {
            for turn in store.host_turns().list_orphaned_turns().await? {
                let reason = EndReason::Interrupted(SESSION_EXITED.into());
                let failure_reason = describe_failure(&reason, None).unwrap_or_default();
                let request = HostRequest {
                    turn_id: turn.turn_id.clone(),
                    session_id: turn.agent_session.clone(),
                    chat_id: turn.chat.clone(),
                    event_id: turn.event.map(|id| id.to_string()),
                    body: RequestBody::Event(TurnEvent::Ended { reason, text: String::new() }),
                };
                forward_turn_end(runtime, request).await?;
                store.host_turns().remove_orphaned_turn(turn, failure_reason).await?;
            }
            anyhow::Ok(())
        };
        match end_turns.await {
            Ok(()) => changes.changed().await,
            Err(_) => backoff.sleep().await,
        }
    }
}
