//! Runs one turn: starts or resumes the agent, passes it the prompt, and reports what it does.

use std::time::Duration;

use anyhow::Result;
use sluice_types::event::Event;
use sluice_types::extension::{EndReason, StartedResponse, TurnEvent};
use sluice_types::text::sanitize_line;
use tokio::time::{Instant, sleep_until, timeout};

use super::live_agent::LiveAgent;
use super::record::SessionRecord;
use super::report::TurnReporter;
use super::state::{Conversation, TurnInput, TurnStatus, Work, WorkKind};
use crate::agent::interface::{AgentEvent, Setting};
use crate::agent::prompt::{Prompt, load_images};
use crate::event::render_tag;
use crate::modes::is_selectable_mode;
use crate::redact::StreamRedactor;
use crate::transcript::{self, print_status};

/// An agent that has not ended its turn this long after `/stop` is terminated.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);
/// An ACP agent lists its commands some time after its session has opened.
const COMMAND_LIST_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_TITLE_CHARS: usize = 40;
const CONTINUE_PROMPT: &str = "Your last turn was interrupted. Check what it had already done, then finish it.";
/// These commands change an agent's permissions, extensions or login, or who has access to a channel, so a chat
/// cannot run them, with or without a `PLUGIN:` prefix.
const RESTRICTED_COMMANDS: &str = "access add-dir approvals auto-mode-setup clear config configure extensions \
    fewer-permission-prompts heapdump hooks login logout mcp permissions plugin plugins policies \
    sandbox settings update-config yolo";

#[derive(PartialEq, Eq)]
pub enum TurnOutcome {
    Ended,
    NotStarted,
    Shutdown,
}

/// Why a turn ends before the agent gets its prompt.
enum StartFailure {
    Error(anyhow::Error),
    Stopped,
    Shutdown,
}

impl Conversation {
    /// A server without the extension is told that no agent can start only if `is_first_attempt`.
    pub(super) async fn run_turn(&mut self, input: &TurnInput, is_first_attempt: bool) -> TurnOutcome {
        self.turn = Some(TurnStatus { start_time: Instant::now(), is_stop_requested: false });
        let event = if let TurnInput::Event(event) = input { Some(event) } else { None };
        let start_result = self.start_agent().await;
        let start_result = match start_result {
            Ok(()) => self.prepare_session(event).await.map_err(StartFailure::Error),
            failure => failure,
        };
        let reporter = self.create_reporter(event.and_then(|event| event.get("event_id")));
        let (mut reason, text) = match start_result {
            Err(StartFailure::Shutdown) => return TurnOutcome::Shutdown,
            Err(StartFailure::Error(error)) => {
                self.close_agent().await;
                (EndReason::NotStarted(format!("{error:#}")), String::new())
            }
            result => match (reporter.report_start().await, result) {
                (Err(error), _) => (EndReason::NotStarted(format!("{error:#}")), String::new()),
                (Ok(StartedResponse { is_discarded: true }), _) => {
                    self.turn = None;
                    print_status!("Skipped a message that '{}' has discarded", self.server.name);
                    self.release_session().await;
                    return TurnOutcome::Ended;
                }
                (Ok(_), Err(_)) => (EndReason::Cancelled, String::new()),
                (Ok(_), Ok(())) => self.run_prompt(input, &reporter).await,
            },
        };
        if let (EndReason::NotStarted(error), None) = (&reason, event) {
            reason = EndReason::Failed(error.clone());
        }
        let outcome = match reason {
            EndReason::Interrupted(_) if self.context.shutdown.is_cancelled() => TurnOutcome::Shutdown,
            EndReason::NotStarted(_) => TurnOutcome::NotStarted,
            _ => TurnOutcome::Ended,
        };
        let is_reported = match (&outcome, reporter.server.has_extension) {
            (TurnOutcome::Ended, _) | (TurnOutcome::Shutdown, true) => true,
            (TurnOutcome::NotStarted, true) => !reporter.server.client.is_closed(),
            (TurnOutcome::NotStarted, false) => is_first_attempt,
            (TurnOutcome::Shutdown, false) => false,
        };
        if is_reported {
            reporter.report_end(reason, text).await;
        }
        self.turn = None;
        self.release_session().await;
        outcome
    }

    /// Saves the session for the next turn, or ends it if the conversation has no history.
    async fn release_session(&mut self) {
        if self.get_record_path().is_none() {
            self.close_agent().await;
        } else if let Err(error) = self.save_session_changes().await {
            print_status!("error: {error:#}");
        }
    }

    async fn start_agent(&mut self) -> Result<(), StartFailure> {
        if self.agent.is_some() {
            return Ok(());
        }
        let (context, record) = (self.context.clone(), self.get_record().await.map_err(StartFailure::Error)?);
        let start =
            LiveAgent::start(context.clone(), self.server.clone(), self.chat_id.clone(), self.get_chat_uuid(), record);
        let mut start = Box::pin(start);
        while !self.is_stop_requested() {
            tokio::select! {
                biased;
                () = context.shutdown.cancelled() => return Err(StartFailure::Shutdown),
                Some(work) = self.mailbox.recv() => self.handle_work_during_turn(*work).await,
                agent = &mut start => {
                    self.agent = Some(agent.map_err(StartFailure::Error)?);
                    return Ok(());
                }
            }
        }
        Err(StartFailure::Stopped)
    }

    /// Selects the mode and the model, and records the session before the agent can act in it.
    async fn prepare_session(&mut self, event: Option<&Event>) -> Result<()> {
        let mut record = self.get_record().await?;
        let Some(agent) = &mut self.agent else { return Ok(()) };
        let info = agent.get_info();
        let selected_mode =
            record.mode.as_ref().filter(|mode| is_selectable_mode(mode) && info.mode.values.contains(mode));
        let mode = selected_mode.or(self.context.initial_mode.as_ref());
        if let Some(mode) = mode.filter(|mode| info.mode.current.as_ref() != Some(mode)) {
            agent.apply_setting(Setting::Mode, mode).await?;
        }
        if let Some(model) = record.model.as_ref().filter(|_| agent.selected_model != record.model) {
            agent.apply_setting(Setting::Model, model).await?;
        }
        let Some(id) = info.session_id.filter(|id| record.session.as_ref().is_none_or(|session| session.id != *id))
        else {
            return Ok(());
        };
        let was_resume_expected = record.session.is_some();
        record.archive_session();
        let title = sanitize_line(event.map_or("", |event| event.content.trim()), MAX_TITLE_CHARS);
        record.session = Some(SessionRecord { id, project: record.project.clone(), title });
        self.set_record(record).await?;
        if was_resume_expected {
            let notice = "The agent could not resume this chat's session, so it has started a new one.";
            self.create_reporter(None).send_message(notice.into()).await;
        }
        Ok(())
    }

    /// Records what the agent changed during a turn, as when an approved plan ends the plan mode.
    async fn save_session_changes(&mut self) -> Result<()> {
        let Some(info) = self.agent.as_ref().map(LiveAgent::get_info) else { return Ok(()) };
        let mut record = self.get_record().await?;
        if info.mode.current.as_deref().is_some_and(is_selectable_mode) {
            record.mode = info.mode.current.filter(|mode| self.context.initial_mode.as_ref() != Some(mode));
        }
        if let (Some(session), Some(id)) = (&mut record.session, info.session_id) {
            session.id = id;
        }
        self.set_record(record).await
    }

    async fn run_prompt(&mut self, input: &TurnInput, reporter: &TurnReporter) -> (EndReason, String) {
        let Some(agent) = &mut self.agent else { return (EndReason::Cancelled, String::new()) };
        let prompt = match input {
            TurnInput::Event(event) => {
                let prompt = build_event_prompt(agent, event).await;
                transcript::print_text(&render_tag(event, &self.server.name, None));
                prompt
            }
            TurnInput::Compact(arguments) => match find_agent_command(agent, "compact").await {
                Some(name) => Prompt::from_command(&name, arguments),
                None => return (EndReason::Failed("this agent cannot compact a session".into()), String::new()),
            },
            TurnInput::Continue => Prompt::Text(CONTINUE_PROMPT.into()),
        };
        agent.session.control.send_prompt(prompt);
        match (self.follow_turn(reporter).await, input) {
            ((EndReason::Completed, text), TurnInput::Compact(_)) if text.trim().is_empty() => {
                (EndReason::Completed, "The session is compacted.".into())
            }
            (result, _) => result,
        }
    }

    /// Reports the agent's events until its turn ends.
    async fn follow_turn(&mut self, reporter: &TurnReporter) -> (EndReason, String) {
        let (context, mut last_activity, mut cancel_deadline) = (self.context.clone(), Instant::now(), None);
        let mut redactor = StreamRedactor::from_environment();
        let reason = loop {
            let is_stop_requested = self.is_stop_requested();
            let Some(agent) = &mut self.agent else { break EndReason::Cancelled };
            if is_stop_requested && cancel_deadline.is_none() {
                agent.cancel_turn();
                cancel_deadline = Some(Instant::now() + CANCEL_TIMEOUT);
            }
            let can_hang = context.agent.has_history() && !agent.is_awaiting_decision();
            let deadline = cancel_deadline.or(last_activity.checked_add(context.silence_timeout).filter(|_| can_hang));
            let activity = tokio::select! {
                biased;
                Some(work) = self.mailbox.recv() => {
                    self.handle_work_during_turn(*work).await;
                    continue;
                }
                () = sleep_until(deadline.unwrap_or(last_activity)), if deadline.is_some() => {
                    let duration = humantime::format_duration(context.silence_timeout);
                    break EndReason::Interrupted(format!("the agent was silent for {duration}"));
                }
                activity = agent.wait_for_activity() => activity,
                () = context.shutdown.cancelled() => break EndReason::Interrupted("the host was stopped".into()),
            };
            last_activity = Instant::now();
            match activity {
                Some(AgentEvent::Turn(TurnEvent::Ended { reason, text })) => {
                    // A cancellation does not end a command that the agent has moved to the background.
                    if is_stop_requested && agent.get_info().has_background_tasks {
                        self.close_agent().await;
                    }
                    let is_cancelled = is_stop_requested && matches!(reason, EndReason::Failed(_));
                    return (if is_cancelled { EndReason::Cancelled } else { reason }, text);
                }
                Some(AgentEvent::Turn(TurnEvent::TextDelta { text })) => {
                    reporter.report_text(redactor.push_chunk(&text))
                }
                Some(AgentEvent::Turn(event)) => {
                    if matches!(event, TurnEvent::ToolStarted { .. }) {
                        reporter.report_text(redactor.flush_text());
                    }
                    reporter.report_progress(event);
                }
                Some(AgentEvent::Request(..)) if is_stop_requested => {}
                Some(AgentEvent::Request(body, responder)) => agent.start_request(reporter.clone(), body, responder),
                Some(AgentEvent::Message(text)) => reporter.send_message(text).await,
                Some(AgentEvent::Exited(status)) => {
                    break EndReason::Interrupted(format!("the agent exited ({status})"));
                }
                None => {}
            }
        };
        self.close_agent().await;
        (if self.is_stop_requested() { EndReason::Cancelled } else { reason }, String::new())
    }

    async fn handle_work_during_turn(&mut self, work: Work) {
        match work.kind {
            WorkKind::Command(request, id) => self.handle_command(work.server, request, id).await,
            WorkKind::Event(..) => self.deferred_work.push_back(work),
        }
    }

    fn is_stop_requested(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.is_stop_requested)
    }
}

/// A server with the extension sets `command` only if a paired person typed that command.
async fn build_event_prompt(agent: &mut LiveAgent, event: &Event) -> Prompt {
    agent.channel.add_event_files(event);
    let is_allowed = |name: &&str| {
        let base_name = name.rsplit(':').next().unwrap_or(name);
        !RESTRICTED_COMMANDS.split_whitespace().any(|it| it.eq_ignore_ascii_case(base_name))
    };
    let has_commands = agent.channel.server.has_extension && agent.get_info().session_id.is_some();
    if let Some(name) = event.get("command").filter(|_| has_commands).filter(is_allowed)
        && let Some(name) = find_agent_command(agent, name).await
    {
        let (_, arguments) = event.content.trim_start().split_once(char::is_whitespace).unwrap_or_default();
        return Prompt::from_command(&name, arguments);
    }
    Prompt::Event { event: event.clone(), images: load_images(event, &agent.channel).await }
}

/// Returns the agent's spelling of the command `name`. Codex lists each skill with the prefix `$`.
async fn find_agent_command(agent: &mut LiveAgent, name: &str) -> Option<String> {
    let _ = timeout(COMMAND_LIST_TIMEOUT, async {
        drop(agent.session.info.wait_for(|info| info.commands.is_some()).await)
    })
    .await;
    agent.get_info().commands?.into_iter().find(|listed| listed.trim_start_matches('$').eq_ignore_ascii_case(name))
}
