//! Authorizes and executes button clicks.

use std::sync::Arc;

use sluice_types::text::sanitize_line;

use crate::chat::access::rules::Access;
use crate::chat::http::clock::PlatformClock;
use crate::chat::inbound::command_list::{ParsedText, parse_command};
use crate::chat::inbound::commands::{CommandAction, CommandHandler, Invocation};
use crate::chat::model::address::ChatAddress;
use crate::chat::model::button::{ButtonAction, ClickOutcome, UNKNOWN_BUTTON};
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::ButtonClick;
use crate::chat::prompts::response::ResponseHandler;
use crate::chat::prompts::verdicts::{Decision, VerdictHandler};
use crate::chat::relay::RelayServer;
use crate::model::ids::{EventId, ProcessId};
use crate::model::origin::RejectionReason;
use crate::model::routing::RouteTarget;
use crate::model::text::format_count;
use crate::store::QueueStore;

const SESSION_ENDED: &str = "That session has ended.";

pub struct ClickHandler<'a> {
    pub commands: &'a CommandHandler,
    pub responses: &'a Arc<ResponseHandler>,
    pub verdicts: &'a VerdictHandler,
    pub relay: &'a RelayServer,
    pub store: &'a QueueStore,
    pub clock: &'a PlatformClock,
    pub access: &'a Access,
    pub click: &'a ButtonClick,
}

impl ClickHandler<'_> {
    /// Returns the response to show to the user, or the reason for rejecting the click.
    pub async fn handle_click(&self) -> Result<Result<String, RejectionReason>, AdapterError> {
        let Self { click, access, verdicts, .. } = self;
        if let Err(reason) = access.authorize_user(&click.from, &click.scope) {
            return Ok(Err(reason));
        }
        let outcome = match ButtonAction::parse(&click.data) {
            None => Err(UNKNOWN_BUTTON),
            Some(ButtonAction::SelectSession { session_id, bind }) => self.select_session(session_id, bind).await?,
            Some(ButtonAction::Resend { first, last }) => Ok(self.resend_events(first, last).await?),
            Some(ButtonAction::Answer { prompt_id, input }) => {
                self.responses.handle_answer_click(click, access, prompt_id, input).await?
            }
            Some(ButtonAction::Verdict { behavior, request_id, prompt_id }) => {
                verdicts.handle_click(&click.from, access, (prompt_id, request_id), behavior.into()).await?
            }
            Some(ButtonAction::Grant { request_id, prompt_id }) => {
                verdicts.handle_click(&click.from, access, (prompt_id, request_id), Decision::AllowForSession).await?
            }
            Some(ButtonAction::Stop { session_id, turn_key }) => self.stop_turn(session_id, turn_key).await?,
            Some(ButtonAction::Command { name, arguments }) => {
                let text = format!("/{name} {arguments}");
                match parse_command(&text) {
                    ParsedText::Command(command) => {
                        self.run_command(CommandAction::Command(command), text.trim_end()).await?
                    }
                    ParsedText::AgentCommand(_) | ParsedText::Text => Err(UNKNOWN_BUTTON),
                }
            }
        };
        Ok(outcome.map_err(RejectionReason::from))
    }

    async fn stop_turn(&self, session_id: ProcessId, turn_key: String) -> Result<ClickOutcome, AdapterError> {
        let action = if let Some(source) = self.relay.find_turn_source(&turn_key).await? {
            CommandAction::StopRelayedTurn(Some(source.into()))
        } else if self.store.queue().list_sessions().await?.iter().any(|session| session.id == session_id) {
            CommandAction::StopTurn { session_id, turn_key }
        } else {
            return Ok(Ok(SESSION_ENDED.into()));
        };
        self.run_command(action, "/stop").await
    }

    async fn resend_events(&self, first: EventId, last: EventId) -> Result<String, AdapterError> {
        let (chat, sender_id) = (self.click.address.chat.clone(), self.click.from.id.clone());
        let is_in_chat = move |chat_id: &str| ChatAddress::parse(chat_id).chat == chat;
        Ok(match self.store.activity().resend_unconfirmed(sender_id, first..=last, is_in_chat).await? {
            0 => "No message of yours here is still unconfirmed.".into(),
            count => format!("{} queued again.", format_count(count, "message")),
        })
    }

    async fn select_session(&self, session_id: ProcessId, bind: bool) -> Result<ClickOutcome, AdapterError> {
        if !self.access.is_paired_human(&self.click.from) || self.click.scope.room().is_some() {
            return Ok(Err("only a paired user in a direct chat may select a session"));
        }
        let sessions = self.store.queue().list_sessions().await?;
        let Some(session) = sessions.into_iter().find(|session| session.id == session_id) else {
            return Ok(Ok(SESSION_ENDED.into()));
        };
        let text = format!("/use {}", session.name);
        self.run_command(CommandAction::SelectSession { session, bind }, &text).await
    }

    async fn run_command(&self, action: CommandAction, text: &str) -> Result<ClickOutcome, AdapterError> {
        let ButtonClick { id, from, address, scope, .. } = self.click;
        if !self.access.is_paired_human(from) {
            return Ok(Err("a command from a sender who is not paired"));
        }
        let invocation = Invocation {
            user: from,
            is_approver: self.access.may_approve(from),
            address,
            source_address: address.clone(),
            scope,
            target: &RouteTarget::Chat,
            at: self.clock.now(),
            // A redelivered click would undo a later command.
            dedup_key: id.as_ref().map(|id| format!("press/{id}")),
            text: text.into(),
        };
        let response = self.commands.execute_once(action, &invocation).await?;
        Ok(Ok(response.map_or_else(|| "That was sent to the session.".into(), |text| sanitize_line(&text, 150))))
    }
}
