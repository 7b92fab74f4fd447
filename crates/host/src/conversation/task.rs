//! The task of one conversation: takes its work in order, and ends its agent when that is idle.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use sluice_types::event::Event;
use tokio::time::sleep;

use super::state::{Conversation, TurnInput, Work, WorkKind};
use super::turn::TurnOutcome;
use crate::agent::interface::AgentEvent;
use crate::transcript::print_status;

const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

impl Conversation {
    /// Returns on shutdown, or when the conversation has neither work nor an agent.
    pub async fn serve_mailbox(mut self) {
        while let Some(work) = self.wait_for_work().await {
            // The box keeps the state of a turn out of an idle conversation's task.
            Box::pin(self.process_work(work)).await;
        }
        Box::pin(self.close_agent()).await;
    }

    async fn process_work(&mut self, Work { server, kind }: Work) {
        self.server = server;
        match kind {
            WorkKind::Event(event, completion) => {
                if self.process_event(event).await {
                    let _ = completion.send(());
                }
            }
            WorkKind::Command(request, id) => self.handle_command(self.server.clone(), request, id).await,
        }
        if let Some(input) = self.requested_turn.take() {
            self.run_turn(&input, true).await;
        }
    }

    /// Returns false if shutdown interrupted it. The event then gets no receipt, so its server can send it again.
    async fn process_event(&mut self, event: Event) -> bool {
        let (input, shutdown) = (TurnInput::Event(event), self.context.shutdown.clone());
        let delays = ExponentialBuilder::new().with_max_delay(MAX_RETRY_DELAY).without_max_times().build();
        for (attempt, delay) in delays.enumerate() {
            match self.run_turn(&input, attempt == 0).await {
                // A server with the extension retries by itself.
                TurnOutcome::NotStarted if !self.server.has_extension => {
                    if shutdown.run_until_cancelled(sleep(delay)).await.is_none() {
                        break;
                    }
                }
                outcome => return outcome != TurnOutcome::Shutdown,
            }
        }
        false
    }

    /// It does not yield between finding the mailbox empty and returning `None`, so no work is lost.
    async fn wait_for_work(&mut self) -> Option<Work> {
        let context = self.context.clone();
        while !context.shutdown.is_cancelled() {
            if let Some(work) = self.deferred_work.pop_front() {
                return Some(work);
            }
            let Some(agent) = &mut self.agent else { return self.mailbox.try_recv().ok().map(|work| *work) };
            let is_working = agent.has_background_work();
            // An agent with background work ends only if it has timed out and its slot is needed.
            let expiry = async {
                if is_working {
                    sleep(context.idle_timeout).await;
                    context.slots.wait_for_eviction().await;
                } else {
                    let _ = tokio::time::timeout(context.idle_timeout, context.slots.wait_for_eviction()).await;
                }
            };
            tokio::select! {
                biased;
                () = context.shutdown.cancelled() => {}
                event = agent.wait_for_activity() => Box::pin(self.handle_idle_event(event)).await,
                work = self.mailbox.recv() => return work.map(|work| *work),
                () = expiry => Box::pin(self.end_idle_agent(is_working)).await,
            }
        }
        None
    }

    async fn end_idle_agent(&mut self, has_background_work: bool) {
        let reporter = self.create_reporter(None);
        self.close_agent().await;
        print_status!("Ended an idle agent of '{}'", self.server.name);
        if has_background_work {
            let notice = "The agent and its background tasks were ended, because another chat needed an agent.";
            reporter.send_message(notice.into()).await;
        }
    }

    async fn handle_idle_event(&mut self, event: Option<AgentEvent>) {
        let (Some(event), reporter, Some(agent)) = (event, self.create_reporter(None), &mut self.agent) else { return };
        match event {
            AgentEvent::Turn(_) => {}
            AgentEvent::Request(body, responder) => agent.start_request(reporter, body, responder),
            AgentEvent::Message(text) => reporter.send_message(text).await,
            AgentEvent::Exited(status) => {
                print_status!("An idle agent of '{}' exited ({status})", self.server.name);
                if self.agent.take().is_some_and(|agent| agent.has_background_work()) {
                    reporter
                        .send_message(format!("The agent exited ({status}) before its background tasks ended."))
                        .await;
                }
            }
        }
    }
}
