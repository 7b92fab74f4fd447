//! Tracks an interactive session's turns and applies their effects: progress, notices, typing indicators and prompt
//! expiry.

use std::sync::Arc;

use parking_lot::Mutex;
use sluice_types::extension::TurnEvent;
use sluice_types::text::sanitize_line;
use tokio::sync::watch;

use crate::chat::http::clock::PlatformClock;
use crate::chat::model::address::ChatAddress;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::outbound::typing::TypingIndicators;
use crate::chat::prompts::context::PromptContext;
use crate::chat::turns::activity::ActivityRecorder;
use crate::chat::turns::progress::reporter::{PendingPrompt, ProgressHandle, ProgressReporter};
use crate::chat::turns::progress::state::{Outcome, Progress, PromptKind};
use crate::chat::turns::state::{StopOutcome, Transition, Turn, TurnState};
use crate::chat::turns::trigger::{TriggerEvent, TurnTrigger};
use crate::claude_code::session_file::SessionFile;
use crate::model::ids::PromptId;
use crate::store::QueueStore;
use crate::store::session_commands::TakenCommand;

pub const TURN_ALREADY_ENDED: &str = "That turn had already ended.";

pub struct TurnTracker {
    pub sender: Arc<MessageSender>,
    pub typing: Arc<TypingIndicators>,
    pub activity: Arc<ActivityRecorder>,
    pub reporter: Arc<ProgressReporter>,
    pub store: QueueStore,
    pub clock: PlatformClock,
    pub session_idle: watch::Sender<()>,
    pub state: watch::Sender<TurnState>,
    /// Set while a turn that a chat started is running.
    pub progress: Mutex<Option<ProgressHandle>>,
    pub tool_batch_finished: watch::Sender<()>,
    /// Claude Code's session ID, which `/clear` changes. It outlives a reload of the settings.
    pub agent_session: Arc<Mutex<String>>,
    pub session_file: SessionFile,
}

pub enum TurnEnd {
    Completed,
    /// Holds the notice for the turn's chats.
    Failed(String),
    /// The user pressed Esc or denied a tool call in the terminal.
    Interrupted,
}

impl TurnTracker {
    pub fn set_agent_session(&self, session_id: &str) {
        if std::mem::replace(&mut *self.agent_session.lock(), session_id.to_owned()) != session_id {
            let (store, session_id) = (self.store.clone(), session_id.to_owned());
            let end_grants = async move { Ok(store.grants().end_other_sessions(String::new(), session_id).await?) };
            self.sender.tasks().spawn(end_grants);
        }
    }

    /// For a host whose hooks cannot call this server.
    pub fn load_agent_session(&self) {
        if let Some(session_id) = self.session_file.read_session_id() {
            self.set_agent_session(&session_id);
        }
    }

    pub fn submit_prompt(&self, turn_id: &str, trigger: TurnTrigger) {
        self.apply_transition(self.update_state(|state| state.submit_prompt(turn_id, trigger, self.clock.now())));
    }

    pub fn enter_turn(&self, turn_id: &str) {
        self.apply_transition(self.update_state(|state| state.enter_turn(turn_id, self.clock.now())));
    }

    pub fn report_event(&self, event: TurnEvent) {
        self.update_progress(|progress| progress.apply_event(event));
    }

    pub fn finish_tool_batch(&self) {
        self.update_progress(Progress::finish_running_steps);
        self.tool_batch_finished.send_replace(());
        self.apply_transition(self.update_state(TurnState::join_queued_prompts));
    }

    pub fn end_turn(&self, end: TurnEnd, has_background_tasks: bool) {
        let Some(turn) = self.update_state(|state| state.end_turn(self.clock.now())) else { return };
        let unanswered_chats = if turn.must_stop() { Vec::new() } else { turn.unanswered_chats.clone() };
        let (outcome, addresses, notice) = match &end {
            TurnEnd::Completed => (
                Outcome::Completed,
                unanswered_chats,
                "The turn ended with no reply. Whatever the session wrote is in its terminal.",
            ),
            TurnEnd::Failed(notice) => (Outcome::Failed, turn.list_origin_chats(), &**notice),
            TurnEnd::Interrupted => {
                (Outcome::Interrupted, unanswered_chats, "The turn was interrupted in the terminal, with no reply.")
            }
        };
        // A background task may still be waiting for an approval.
        self.finish_turn(&turn.list_events(), outcome, !has_background_tasks);
        self.sender.send_session_notice(addresses, notice);
        let stop_result = match end {
            TurnEnd::Interrupted => "The turn was interrupted in the terminal.",
            _ => "The turn has ended by itself, with no further tool call.",
        };
        self.sender.send_session_notice(turn.stop_requesters, stop_result);
    }

    /// Returns the chat that started the running turn.
    pub fn get_origin_chat(&self) -> Option<ChatAddress> {
        self.get_origin_event().map(|event| event.address)
    }

    pub fn get_prompt_context(&self) -> PromptContext {
        let event = self.get_origin_event();
        PromptContext {
            event_id: event.as_ref().and_then(|event| event.event_id),
            chat: event.map(|event| event.address),
            conversation: String::new(),
            agent_session: self.agent_session.lock().clone(),
        }
    }

    pub fn show_pending_prompt(&self, kind: PromptKind) -> Option<PendingPrompt> {
        self.progress.lock().as_ref().map(|handle| handle.show_pending_prompt(kind))
    }

    /// Shows the turn as waiting until `prompt_id` closes. Claude Code does not report a verdict from the terminal, so
    /// the end of the tool batch also ends the wait.
    pub fn show_pending_approval(&self, prompt_id: PromptId) {
        let Some(pending) = self.show_pending_prompt(PromptKind::Approval) else { return };
        let (store, mut tool_batch_finished) = (self.store.clone(), self.tool_batch_finished.subscribe());
        self.sender.tasks().spawn(async move {
            let (_pending, mut changes) = (pending, store.subscribe_to_changes());
            while store.prompts().is_open(prompt_id).await? {
                tokio::select! {
                    () = changes.changed() => {}
                    _ = tool_batch_finished.changed() => break,
                }
            }
            Ok(())
        });
    }

    pub fn record_reply(&self, address: &ChatAddress) {
        self.update_state(|state| state.record_reply(address));
        if self.get_origin_chat().as_ref() == Some(address) {
            self.update_progress(|progress| progress.is_answered = true);
        }
    }

    pub fn take_reminders(&self) -> Vec<ChatAddress> {
        self.update_state(TurnState::take_reminders)
    }

    /// Returns the response for the chat.
    pub fn request_stop(&self, command: &TakenCommand) -> &'static str {
        match self.update_state(|state| state.request_stop(command)) {
            StopOutcome::Scheduled => "Stopping the turn at its next tool call. A call that is running goes on.",
            StopOutcome::PredatesTurn => {
                "That was written before the running turn began. Send it again to stop this one."
            }
            StopOutcome::NoRunningTurn => {
                "Nothing is running, as far as the session's hooks show. Where hooks are off, only Esc in the terminal \
                 stops a turn."
            }
        }
    }

    pub async fn wait_for_stop_request(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.running_turn().is_some_and(Turn::must_stop)).await;
    }

    /// Records that the turn was stopped before its call to `tool_name`, and notifies the requesters.
    pub fn confirm_stop(&self, tool_name: &str) {
        if let Some((requesters, events)) = self.update_state(TurnState::stop_turn) {
            self.finish_turn(&events, Outcome::Stopped, true);
            let notice = format!("Stopped. Its next call, to {}, was not run.", sanitize_line(tool_name, 80));
            self.sender.send_session_notice(requesters, &notice);
        }
    }

    /// Prevents a stop from applying to the turn of a later message, even if no hook reports that turn.
    pub fn discard_stopped_turn(&self) {
        self.update_state(TurnState::discard_stopped_turn);
    }

    fn get_origin_event(&self) -> Option<TriggerEvent> {
        self.state.borrow().running_turn()?.get_origin_event().cloned()
    }

    fn update_state<T>(&self, update: impl FnOnce(&mut TurnState) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| result = Some(update(state)));
        result.expect("send_modify always calls its closure")
    }

    fn update_progress(&self, update: impl FnOnce(&mut Progress)) {
        if let Some(handle) = &*self.progress.lock() {
            handle.update_progress(update);
        }
    }

    fn apply_transition(&self, Transition { ended_turn, has_started_turn, seen_events }: Transition) {
        if let Some(turn) = ended_turn {
            self.finish_turn(&turn.list_events(), Outcome::Interrupted, true);
            self.sender.send_session_notice(turn.stop_requesters, TURN_ALREADY_ENDED);
        }
        if has_started_turn {
            *self.progress.lock() = self.get_origin_chat().map(|address| self.reporter.start_turn(address));
        }
        for event in seen_events {
            self.activity.mark_seen(event.address.to_string(), event.event_id);
        }
    }

    fn finish_turn(&self, events: &[TriggerEvent], outcome: Outcome, expire_prompts: bool) {
        if let Some(handle) = self.progress.lock().take() {
            handle.end_turn(outcome);
        }
        for event in events.iter().filter(|event| !self.state.borrow().has_work_for(&event.address)) {
            self.typing.stop_indicator(&event.address);
        }
        self.session_idle.send_replace(());
        if expire_prompts {
            let store = self.store.clone();
            self.sender.tasks().spawn(async move { Ok(store.prompts().expire_prompts(None).await?) });
        }
    }
}
