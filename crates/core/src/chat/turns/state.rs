//! The state machine of an interactive session's turns. No I/O.
//!
//! Claude Code passes the running turn's ID to every hook. A prompt that is submitted with that same ID is queued. It
//! joins the running turn after the next batch of tool calls. If the turn ends first, the prompt starts a turn with a
//! new ID, without another notification.

use std::time::Duration;

use crate::chat::http::clock::CLOCK_TOLERANCE;
use crate::chat::model::address::ChatAddress;
use crate::chat::turns::trigger::{TriggerEvent, TurnTrigger};
use crate::model::ids::EventId;
use crate::model::time::Timestamp;
use crate::store::session_commands::TakenCommand;

/// After this time, the turn of an earlier event is that of a replay.
const EARLY_STOP_TTL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct TurnState {
    running: Option<Turn>,
    queued: Vec<TurnTrigger>,
    early_stop: Option<EarlyStop>,
}

/// A stop that found no turn. It applies to the next turn, if an earlier event of its chat starts that in time.
struct EarlyStop {
    address: ChatAddress,
    first_later_id: EventId,
    expires_at: Timestamp,
}

#[derive(Default)]
pub struct Turn {
    /// `None` if queued prompts are presumed to have started the turn, until a hook confirms it.
    id: Option<String>,
    started_at: Timestamp,
    /// The prompt that started the turn, followed by those that joined it.
    triggers: Vec<TurnTrigger>,
    pub unanswered_chats: Vec<ChatAddress>,
    was_reminded: bool,
    /// The chats that requested a stop and have not been notified of the result.
    pub stop_requesters: Vec<ChatAddress>,
    is_stopped: bool,
}

#[derive(Default)]
pub struct Transition {
    /// A turn whose end was not reported.
    pub ended_turn: Option<Turn>,
    pub has_started_turn: bool,
    pub seen_events: Vec<TriggerEvent>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum StopOutcome {
    Scheduled,
    NoRunningTurn,
    PredatesTurn,
}

impl Turn {
    fn new(triggers: Vec<TurnTrigger>, started_at: Timestamp) -> Self {
        let mut turn = Self { started_at, ..Self::default() };
        triggers.into_iter().for_each(|trigger| turn.add_trigger(trigger));
        turn
    }

    fn add_trigger(&mut self, trigger: TurnTrigger) {
        for event in trigger.list_origin_events().iter().filter(|event| event.expects_reply) {
            push_distinct(&mut self.unanswered_chats, &event.address);
            self.was_reminded = false;
        }
        self.triggers.push(trigger);
    }

    /// Returns the event that started the turn. `None` if the terminal or another channel did.
    pub fn get_origin_event(&self) -> Option<&TriggerEvent> {
        self.triggers.first()?.list_origin_events().first()
    }

    /// Returns the chats that started or joined the turn.
    pub fn list_origin_chats(&self) -> Vec<ChatAddress> {
        let mut addresses = Vec::new();
        let events = self.triggers.iter().flat_map(TurnTrigger::list_origin_events);
        events.for_each(|event| push_distinct(&mut addresses, &event.address));
        addresses
    }

    pub fn list_events(&self) -> Vec<TriggerEvent> {
        list_events(&self.triggers)
    }

    pub fn must_stop(&self) -> bool {
        self.is_stopped || !self.stop_requesters.is_empty()
    }
}

fn list_events(triggers: &[TurnTrigger]) -> Vec<TriggerEvent> {
    triggers.iter().flat_map(|trigger| trigger.events.clone()).collect()
}

fn push_distinct(addresses: &mut Vec<ChatAddress>, address: &ChatAddress) {
    if !addresses.contains(address) {
        addresses.push(address.clone());
    }
}

impl TurnState {
    pub fn running_turn(&self) -> Option<&Turn> {
        self.running.as_ref()
    }

    pub fn submit_prompt(&mut self, turn_id: &str, trigger: TurnTrigger, now: Timestamp) -> Transition {
        let is_busy = |turn: &Turn| !turn_id.is_empty() && turn.id.as_deref() == Some(turn_id) && !turn.is_stopped;
        if self.running.as_ref().is_some_and(is_busy) {
            self.queued.push(trigger);
            return Transition::default();
        }
        self.queued = vec![trigger];
        self.start_queued_turn(turn_id, now)
    }

    /// Records that the main agent is in the turn `turn_id`.
    pub fn enter_turn(&mut self, turn_id: &str, now: Timestamp) -> Transition {
        match &mut self.running {
            Some(turn) if turn.id.as_deref() == Some(turn_id) => Transition::default(),
            Some(turn) if turn.id.is_none() => {
                turn.id = Some(turn_id.to_owned());
                Transition { ended_turn: None, has_started_turn: true, seen_events: turn.list_events() }
            }
            _ => self.start_queued_turn(turn_id, now),
        }
    }

    fn start_queued_turn(&mut self, turn_id: &str, now: Timestamp) -> Transition {
        let mut turn = Turn { id: Some(turn_id.to_owned()), ..Turn::new(std::mem::take(&mut self.queued), now) };
        if let Some(EarlyStop { address, first_later_id, expires_at }) = self.early_stop.take()
            && now <= expires_at
            && let Some(event) = turn.get_origin_event()
            && event.address == address
            && event.event_id.is_some_and(|id| id < first_later_id)
        {
            turn.stop_requesters.push(address);
        }
        Transition { seen_events: turn.list_events(), has_started_turn: true, ended_turn: self.running.replace(turn) }
    }

    /// Adds the queued prompts to the running turn, unless it was stopped.
    pub fn join_queued_prompts(&mut self) -> Transition {
        let Some(turn) = self.running.as_mut().filter(|turn| !turn.is_stopped) else { return Transition::default() };
        let seen_events = list_events(&self.queued);
        if turn.triggers.is_empty() {
            // No hook reported the first prompt, so a later one must not become the turn's origin.
            turn.add_trigger(TurnTrigger::default());
        }
        self.queued.drain(..).for_each(|trigger| turn.add_trigger(trigger));
        Transition { seen_events, ..Transition::default() }
    }

    pub fn end_turn(&mut self, now: Timestamp) -> Option<Turn> {
        let next_turn = (!self.queued.is_empty()).then(|| Turn::new(std::mem::take(&mut self.queued), now));
        std::mem::replace(&mut self.running, next_turn)
    }

    /// Returns the unanswered chats to remind the model of, at most once for each prompt.
    pub fn take_reminders(&mut self) -> Vec<ChatAddress> {
        let turn = self.running.as_mut().filter(|turn| !turn.must_stop() && !turn.was_reminded);
        let Some(turn) = turn else { return Vec::new() };
        turn.was_reminded = true;
        turn.unanswered_chats.clone()
    }

    pub fn request_stop(&mut self, TakenCommand { command, later_events }: &TakenCommand) -> StopOutcome {
        // A message that immediately follows the command can start its turn before the command is read.
        let is_later = |turn: &Turn| {
            let first_event_id = turn.triggers.first().and_then(|trigger| trigger.events.first()?.event_id);
            command.at.plus(CLOCK_TOLERANCE) < turn.started_at
                || first_event_id.is_some_and(|id| later_events.contains(&id))
        };
        match self.running.as_mut().filter(|turn| !turn.is_stopped) {
            None => {
                self.early_stop = Some(EarlyStop {
                    address: ChatAddress::parse(&command.chat_address),
                    first_later_id: *later_events.start(),
                    expires_at: command.at.plus(EARLY_STOP_TTL),
                });
                StopOutcome::NoRunningTurn
            }
            Some(turn) if is_later(turn) => StopOutcome::PredatesTurn,
            Some(turn) => {
                push_distinct(&mut turn.stop_requesters, &ChatAddress::parse(&command.chat_address));
                StopOutcome::Scheduled
            }
        }
    }

    /// Applies a requested stop, and returns the requesters and the turn's events. The turn is kept, so that the
    /// model's parallel tool calls are denied too.
    pub fn stop_turn(&mut self) -> Option<(Vec<ChatAddress>, Vec<TriggerEvent>)> {
        let turn = self.running.as_mut().filter(|turn| !turn.stop_requesters.is_empty())?;
        turn.is_stopped = true;
        Some((std::mem::take(&mut turn.stop_requesters), turn.list_events()))
    }

    pub fn discard_stopped_turn(&mut self) {
        self.running.take_if(|turn| turn.is_stopped);
    }

    pub fn record_reply(&mut self, address: &ChatAddress) {
        if let Some(turn) = &mut self.running {
            turn.unanswered_chats.retain(|unanswered| unanswered != address);
        }
    }

    /// Whether the running turn or a queued prompt has an event from `address`.
    pub fn has_work_for(&self, address: &ChatAddress) -> bool {
        let running = self.running.iter().filter(|turn| !turn.is_stopped).flat_map(|turn| &turn.triggers);
        running.chain(&self.queued).flat_map(|trigger| &trigger.events).any(|event| event.address == *address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::session_commands::SessionCommand;

    fn make_trigger(event_id: i64) -> TurnTrigger {
        TurnTrigger::parse(&format!(r#"<channel source="t" chat_id="1" event_id="{event_id}">go</channel>"#), "t")
    }

    #[test]
    fn stop_command_does_not_apply_to_turn_of_later_message() {
        let stop = TakenCommand { command: SessionCommand::default(), later_events: EventId(8)..=EventId(8) };
        for (event_id, expected) in [(7, StopOutcome::Scheduled), (8, StopOutcome::PredatesTurn)] {
            let mut state = TurnState::default();
            state.submit_prompt("1", make_trigger(event_id), Timestamp(0));
            assert_eq!(state.request_stop(&stop), expected);
        }
    }

    #[test]
    fn stop_command_without_running_turn_applies_only_to_earlier_message_of_its_chat() {
        for (chat_id, event_id, delay_millis, expected) in
            [("1", 7, 0, true), ("1", 8, 0, false), ("2", 7, 0, false), ("1", 7, 60_000, false)]
        {
            let command = SessionCommand { chat_address: chat_id.into(), ..SessionCommand::default() };
            let mut state = TurnState::default();
            state.request_stop(&TakenCommand { command, later_events: EventId(8)..=EventId(8) });
            state.submit_prompt("1", make_trigger(event_id), Timestamp(delay_millis));
            assert_eq!(state.running_turn().unwrap().must_stop(), expected);
        }
    }

    #[test]
    fn message_that_joins_terminal_turn_expects_reply_but_is_not_its_origin() {
        let mut state = TurnState::default();
        state.enter_turn("1", Timestamp(0));
        state.submit_prompt("1", make_trigger(7), Timestamp(0));
        assert_eq!(state.join_queued_prompts().seen_events, make_trigger(7).events);
        assert_eq!(state.running_turn().and_then(Turn::get_origin_event), None);
        assert_eq!(state.take_reminders(), [ChatAddress::new("1")]);
        state.end_turn(Timestamp(0));
        assert!(state.running_turn().is_none());
    }
}
