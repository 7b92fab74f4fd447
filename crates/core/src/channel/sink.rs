//! The only entry point for inbound events: authorizes and truncates them, then commits them in batches.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use crate::channel::context::Context;
use crate::event::authorize::{AuthorizedEvent, Authorizer};
use crate::event::inbound::{Cursor, InboundEvent, SubmitError, SubmitOutcome};
use crate::event::truncate::EventDraft;
use crate::model::health::HealthComponent;
use crate::model::origin::RejectedEvent;
use crate::store::events::insert::{NewEvent, Submission};

type Responder = oneshot::Sender<Result<Vec<SubmitOutcome>, SubmitError>>;
type GetAuthorizer = dyn Fn() -> anyhow::Result<Arc<dyn Authorizer>> + Send + Sync;

#[derive(Clone)]
pub struct EventSink {
    context: Arc<Context>,
    get_authorizer: Arc<GetAuthorizer>,
    submissions: mpsc::UnboundedSender<(Submission, Responder)>,
    rejections: mpsc::Sender<RejectedEvent>,
}

impl EventSink {
    /// Returns the sink and the future that writes its input to the store.
    pub(crate) fn new(
        context: Context,
        get_authorizer: Arc<GetAuthorizer>,
    ) -> (Self, impl Future<Output = Infallible>) {
        // Each entry has a waiting caller, so the number of callers bounds this channel.
        let (submissions, submission_receiver) = mpsc::unbounded_channel();
        let (rejections, rejection_receiver) = mpsc::channel(1024);
        let context = Arc::new(context);
        (Self { context: context.clone(), get_authorizer, submissions, rejections }, async move {
            tokio::join!(
                commit_submissions(&context, submission_receiver),
                commit_rejections(&context, rejection_receiver)
            );
            std::future::pending().await
        })
    }

    /// Authorizes and deduplicates `events`, then commits them in one transaction with `rejections` and `cursors`.
    /// Returns one outcome for each event. Acknowledge the events to the platform only after `Ok`.
    pub async fn submit(
        &self,
        events: Vec<InboundEvent>,
        rejections: Vec<RejectedEvent>,
        cursors: Vec<Cursor>,
    ) -> Result<Vec<SubmitOutcome>, SubmitError> {
        let authorizer = (self.get_authorizer)().map_err(|error| SubmitError::Storage(format!("{error:#}")))?;
        let mut checked_events = Vec::with_capacity(events.len());
        for event in events {
            checked_events.push(match AuthorizedEvent::try_new(&*authorizer, event) {
                Ok(event) => Ok(self.truncate_event(event).await?),
                Err((origin, reason)) => Err(RejectedEvent { origin, name: None, reason }),
            });
        }
        let (responder, response) = oneshot::channel();
        let _ = self.submissions.send((Submission { events: checked_events, rejections, cursors }, responder));
        response.await.unwrap_or_else(|_| Err(SubmitError::Storage("the receiver is stopping".into())))
    }

    async fn truncate_event(&self, event: AuthorizedEvent) -> Result<NewEvent, SubmitError> {
        let InboundEvent { origin, content, meta, mut options } = event.into_inner();
        let state = &self.context.state;
        let truncated = EventDraft { content, meta, reserved_field_count: options.count_reserved_fields() }
            .truncate_to_limits(state)
            .await
            .map_err(|error| SubmitError::Storage(format!("failed to write to {}: {error}", state.inbox().display())))
            .inspect_err(|error| self.context.health.report(HealthComponent::Intake, error))?;
        options.files.extend(truncated.file);
        Ok(NewEvent { origin, content: truncated.content, meta: truncated.meta, options })
    }

    /// Records `rejection` asynchronously. Any number of rejections costs at most five writes per second.
    pub fn record_rejection(&self, rejection: RejectedEvent) {
        let _ = self.rejections.try_send(rejection);
    }
}

async fn commit_submissions(context: &Context, mut receiver: mpsc::UnboundedReceiver<(Submission, Responder)>) {
    let mut batch = Vec::new();
    while receiver.recv_many(&mut batch, 512).await > 0 {
        let (submissions, responders): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
        let results = match context.store.inbound().insert_submissions(context.limits, submissions).await {
            Ok(results) => results,
            Err(error) => vec![Err(SubmitError::Storage(error.to_string())); responders.len()],
        };
        if let Some(last_result) = results.last() {
            context.health.track(HealthComponent::Intake, last_result);
        }
        for (responder, result) in responders.into_iter().zip(results) {
            let _ = responder.send(result);
        }
    }
}

async fn commit_rejections(context: &Context, mut receiver: mpsc::Receiver<RejectedEvent>) {
    let mut batch = Vec::new();
    while receiver.recv_many(&mut batch, usize::MAX).await > 0 {
        // The senders already have their responses, and the next submission reports a store error.
        let _ = context.store.inbound().record_rejections(std::mem::take(&mut batch)).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
