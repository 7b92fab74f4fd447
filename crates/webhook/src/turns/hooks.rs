//! Follows a Claude Code session through the plugin's hooks, so that a turn's progress and permission prompts go to the
//! chat of the event that started it.

use std::convert::Infallible;
use std::path::PathBuf;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::json;
use sluice_core::claude_code::hooks::{HookDecision, HookInput, parse_channel_tags};
use sluice_core::claude_code::session_file::SessionFile;
use sluice_core::relay::ChatRelay;
use sluice_core::state::get_project_dir;
use sluice_core::sys::random;
use sluice_types::escape::escape_attribute;
use sluice_types::extension::{EndReason, HostRequest, RequestBody, TurnEvent};
use tokio::sync::{Notify, mpsc};

use super::destination::{Destination, DestinationResolver};
use crate::flags::PLATFORM_NAME;

type Report = (Destination, HostRequest);

pub struct HookHandler {
    destinations: DestinationResolver,
    project_directory: PathBuf,
    state: Mutex<SessionState>,
    session_file: SessionFile,
    /// A hook blocks its session, so its report is sent in the background.
    reports: mpsc::UnboundedSender<Report>,
    report_receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<Report>>,
    turn_ended: Notify,
}

#[derive(Default)]
struct SessionState {
    /// The ID of the latest turn. `None` until a hook has run.
    prompt_id: Option<String>,
    /// The running turn, if it has an event of a sender with `--reply-to`.
    turn: Option<Turn>,
    /// The events of prompts that were submitted during the running turn.
    queued: Vec<Destination>,
    /// Claude Code's session ID, which `/clear` changes. Empty until a hook has passed it.
    agent_session: String,
    /// Whether a chat has stopped the latest turn. Each further tool call of that turn is denied.
    is_stopped: bool,
}

struct Turn {
    id: String,
    agent_session: String,
    /// That of the turn's first event.
    destination: Destination,
    unanswered_chat_ids: Vec<String>,
}

impl HookHandler {
    pub fn new(destinations: DestinationResolver) -> Self {
        let (reports, report_receiver) = mpsc::unbounded_channel();
        Self {
            session_file: SessionFile::new(&destinations.context.state),
            destinations,
            project_directory: get_project_dir(),
            state: Mutex::default(),
            reports,
            report_receiver: report_receiver.into(),
            turn_ended: Notify::new(),
        }
    }

    /// Returns the hook's output. An empty output has no effect.
    pub async fn handle_hook(&self, hook: HookInput) -> String {
        if !hook.is_from_main_agent() {
            return if hook.hook_event_name == "PreToolUse" && self.state.lock().is_stopped {
                format_stop_decision()
            } else {
                String::new()
            };
        }
        let submitted = self.resolve_prompt(&hook.prompt).await.unwrap_or_else(|error| {
            tracing::warn!("Failed to find the chat of a turn: {error:#}");
            Vec::new()
        });
        let state = &mut *self.state.lock();
        if let Some(session_id) = hook.get_session_id() {
            state.agent_session = session_id.into();
        }
        // A prompt after a stopped turn can still have that turn's ID.
        let follows_stop = state.is_stopped && state.turn.is_none() && hook.hook_event_name == "UserPromptSubmit";
        if follows_stop {
            state.queued.clear();
        }
        state.queued.extend(submitted);
        if follows_stop || state.prompt_id.as_ref() != Some(&hook.prompt_id) {
            self.end_turn(state, EndReason::Cancelled);
            (state.prompt_id, state.is_stopped) = (Some(hook.prompt_id.clone()), false);
            self.start_queued_events(state);
        }
        match &*hook.hook_event_name {
            "PreToolUse" if state.is_stopped => {
                self.end_turn(state, EndReason::Cancelled);
                return format_stop_decision();
            }
            "PostToolBatch" if state.is_stopped && state.turn.is_none() => {}
            "Stop" if state.is_stopped => self.end_turn(state, EndReason::Cancelled),
            "PreToolUse" => {
                let event = hook.to_tool_event(PLATFORM_NAME, &self.project_directory);
                state.turn.iter().zip(event).for_each(|(turn, event)| self.report_event(turn, event));
            }
            // Claude Code adds the queued prompts to the running turn here.
            "PostToolBatch" => self.start_queued_events(state),
            "Stop" => match state.turn.as_mut().map(|turn| std::mem::take(&mut turn.unanswered_chat_ids)) {
                Some(chat_ids) if !chat_ids.is_empty() => return format_reply_reminder(&chat_ids),
                _ => self.end_turn(state, EndReason::Completed),
            },
            "StopFailure" => self.end_turn(state, EndReason::Failed(hook.format_failure())),
            "Interrupt" => self.end_turn(state, EndReason::Cancelled),
            _ => {}
        }
        String::new()
    }

    async fn resolve_prompt(&self, prompt: &str) -> Result<Vec<Destination>> {
        let (names, mut destinations) = ([&*self.destinations.context.name, PLATFORM_NAME], Vec::new());
        let mut tags: Vec<_> = parse_channel_tags(prompt).collect();
        tags.retain(|tag| names.iter().any(|name| tag.is_from_channel(name)));
        for tag in tags {
            destinations.extend(match tag.get_attribute("chat_id") {
                Some(chat_id) => self.destinations.resolve_chat(chat_id, tag.get_attribute("event_id")).await?,
                None if tag.get_attribute("digest").is_some() => self.destinations.resolve_last_event().await?,
                None => None,
            });
        }
        Ok(destinations)
    }

    fn start_queued_events(&self, state: &mut SessionState) {
        for destination in std::mem::take(&mut state.queued) {
            let chat_id = destination.origin.chat_id.clone();
            let turn = state.turn.get_or_insert_with(|| {
                let (id, agent_session) = (random::generate_hex::<16>(), state.agent_session.clone());
                let turn = Turn { id, agent_session, destination, unanswered_chat_ids: Vec::new() };
                self.report_event(&turn, TurnEvent::Started);
                turn
            });
            if !turn.unanswered_chat_ids.contains(&chat_id) {
                turn.unanswered_chat_ids.push(chat_id);
            }
        }
    }

    fn end_turn(&self, state: &mut SessionState, reason: EndReason) {
        if let Some(turn) = state.turn.take() {
            self.report_event(&turn, TurnEvent::Ended { reason, text: String::new() });
            self.turn_ended.notify_waiters();
        }
    }

    fn report_event(&self, turn: &Turn, event: TurnEvent) {
        let (turn_id, session_id) = (turn.id.clone(), turn.agent_session.clone());
        let request =
            HostRequest { turn_id, session_id, chat_id: None, event_id: None, body: RequestBody::Event(event) };
        let _ = self.reports.send((turn.destination.clone(), request));
    }

    pub async fn forward_reports(&self, relay: &ChatRelay) -> Infallible {
        let mut receiver = self.report_receiver.lock().await;
        while let Some((Destination { target, origin }, request)) = receiver.recv().await {
            if let Err(error) = relay.forward_request(&target, &origin, request).await {
                tracing::warn!("Failed to send a turn's progress to {target}: {error:#}");
            }
        }
        std::future::pending().await
    }

    /// Stops the running turn at its next tool call, if it is that of `chat_id`.
    pub fn request_stop(&self, chat_id: &str) {
        let state = &mut *self.state.lock();
        state.is_stopped |= state.turn.as_ref().is_some_and(|turn| turn.destination.origin.chat_id == chat_id);
    }

    /// Returns an empty string if no hook has reported the session.
    pub fn get_agent_session(&self) -> String {
        self.session_file.read_session_id().unwrap_or_else(|| self.state.lock().agent_session.clone())
    }

    pub fn record_reply(&self, chat_id: &str) {
        if let Some(turn) = &mut self.state.lock().turn {
            turn.unanswered_chat_ids.retain(|unanswered| *unanswered != escape_attribute(chat_id));
        }
    }

    /// Returns the chat that gets a permission prompt of the running turn.
    pub async fn find_turn_destination(&self) -> Result<Option<Destination>> {
        if self.state.lock().prompt_id.is_none() {
            return self.destinations.resolve_last_event().await;
        }
        Ok(self.state.lock().turn.as_ref().map(|turn| turn.destination.clone()))
    }

    pub async fn wait_for_turn_end(&self) {
        self.turn_ended.notified().await;
    }
}

fn format_stop_decision() -> String {
    HookDecision::Stop("The user stopped this turn from their chat.".into()).into_output().to_string()
}

fn format_reply_reminder(chat_ids: &[String]) -> String {
    let reason = format!(
        "The user follows this event in a chat, and can't see this terminal. Send your findings with the webhook's \
         `reply` tool, to chat_id \"{}\".",
        chat_ids.join("\" and \"")
    );
    json!({ "decision": "block", "reason": reason }).to_string()
}
