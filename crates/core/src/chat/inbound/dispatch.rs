//! Authorizes each update and turns it into an event, a command, a response to a prompt or a logged rejection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use crate::channel::sink::EventSink;
use crate::chat::access::authorize::AuthorizedChat;
use crate::chat::access::rules::Access;
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::Adapter;
use crate::chat::content::format::{EventExtra, ThreadRoot, build_command_event, build_event, compute_fingerprint};
use crate::chat::http::clock::PlatformClock;
use crate::chat::http::retry::retry_idempotent;
use crate::chat::inbound::bot_loop::BotLoopGuard;
use crate::chat::inbound::clicks::ClickHandler;
use crate::chat::inbound::command_list::{ChatCommand, ParsedText, parse_command};
use crate::chat::inbound::commands::{CommandAction, CommandHandler, Invocation};
use crate::chat::inbound::pairing::PairingCodeIssuer;
use crate::chat::inbound::revisions::{LIVE_COPY_WINDOW, format_recovered_reaction_key};
use crate::chat::inbound::routing::RouteResolver;
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::{ButtonClick, Message, MessageKind, Quote, Update, User};
use crate::chat::model::profile::BotIdentity;
use crate::chat::notifications::access_changes::AccessMonitor;
use crate::chat::outbound::message::OutgoingMessage;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::prompts::response::{ResponseHandler, make_store_error};
use crate::chat::prompts::verdicts::{PendingVerdict, VerdictHandler, VerdictMatch};
use crate::chat::relay::RelayServer;
use crate::event::inbound::{Cursor, InboundEvent};
use crate::model::origin::{RejectedEvent, RejectionCode, RejectionReason};
use crate::model::routing::RouteTarget;
use crate::model::time::Timestamp;
use crate::state::StateDir;
use crate::state::access_file::wait_for_save;
use crate::store::QueueStore;

/// The stored clock offset is updated when it differs from the current one by more than this.
const MAX_CLOCK_DRIFT_MILLIS: u64 = 5_000;
/// The acknowledgement of a mention waits for its thread's first message.
const THREAD_ROOT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct UpdateDispatcher {
    pub adapter: Arc<dyn Adapter>,
    pub access: Arc<AccessSource>,
    pub monitor: Arc<AccessMonitor>,
    pub sender: Arc<MessageSender>,
    pub responses: Arc<ResponseHandler>,
    pub relay: Arc<RelayServer>,
    pub pairing: Arc<PairingCodeIssuer>,
    pub verdicts: VerdictHandler,
    pub routes: RouteResolver,
    pub commands: CommandHandler,
    pub bot_loop_guard: BotLoopGuard,
    pub state: StateDir,
    pub store: QueueStore,
    pub clock: PlatformClock,
    /// An older message expires instead of being delivered.
    pub max_age: Duration,
}

/// The dispatcher's state for one connection to the platform.
pub struct Connection {
    pub bot: BotIdentity,
    pub has_received_updates: AtomicBool,
    sink: EventSink,
    stored_clock_offset: AtomicI64,
}

impl Connection {
    pub fn new(bot: BotIdentity, sink: EventSink) -> Self {
        Self { bot, sink, has_received_updates: false.into(), stored_clock_offset: i64::MIN.into() }
    }
}

/// The content of the next commit.
struct Batch<'a> {
    sink: &'a EventSink,
    events: Vec<InboundEvent>,
    rejections: Vec<RejectedEvent>,
    /// The unpaired senders who get a pairing code after the commit.
    pairing_requests: Vec<(User, AuthorizedChat)>,
}

impl Batch<'_> {
    fn reject_message(&mut self, message: &Message, reason: impl Into<RejectionReason>) {
        self.rejections.push(message.from.to_rejection(&message.scope, reason));
    }

    fn reject_unauthorized(&mut self, message: &Message, reason: RejectionReason, access: &Access) {
        if message.scope.room().is_some() {
            return self.reject_message(message, reason);
        }
        // Any number of users can open a direct chat, so such a message causes no commit of its own.
        self.sink.record_rejection(message.from.to_rejection(&message.scope, reason));
        if message.kind == MessageKind::New
            && let Some(chat) = access.authorize_pairing(&message.from, &message.address, &message.scope)
            && access.should_send_code(&message.from.id, Timestamp::now())
        {
            self.pairing_requests.push((message.from.clone(), chat));
        }
    }

    async fn commit(&mut self, cursors: Vec<Cursor>) -> Result<(), AdapterError> {
        if !(self.events.is_empty() && self.rejections.is_empty() && cursors.is_empty()) {
            self.sink.submit(std::mem::take(&mut self.events), std::mem::take(&mut self.rejections), cursors).await?;
        }
        Ok(())
    }
}

impl UpdateDispatcher {
    /// Commits `cursors` with the last of `updates`. Returns a response for each button click.
    pub async fn dispatch_updates(
        &self,
        connection: &Connection,
        updates: Vec<Update>,
        cursors: Vec<Cursor>,
    ) -> Result<Vec<String>, AdapterError> {
        let Connection { bot, sink, has_received_updates, stored_clock_offset } = connection;
        let clock_offset = self.clock.offset_millis();
        if stored_clock_offset.load(Ordering::Relaxed).abs_diff(clock_offset) > MAX_CLOCK_DRIFT_MILLIS {
            self.store.queue().set_clock_skew(clock_offset).await?;
            stored_clock_offset.store(clock_offset, Ordering::Relaxed);
        }
        wait_for_save(&self.state).await;
        // Must precede any update that rewrites `access.json`, whose modification time dates manual additions.
        self.monitor.refresh_snapshot().await?;
        let mut batch = Batch { sink, events: Vec::new(), rejections: Vec::new(), pairing_requests: Vec::new() };
        let (has_updates, mut click_responses) = (!updates.is_empty(), Vec::new());
        for update in updates {
            match update {
                Update::Message(message) => self.dispatch_message(*message, bot, &mut batch).await?,
                Update::Ignored(rejection) => batch.rejections.push(rejection),
                Update::ButtonClick(click) => {
                    batch.commit(Vec::new()).await?;
                    let outcome = self.handle_click(&click).await?;
                    click_responses.push(outcome.unwrap_or_else(|reason| {
                        sink.record_rejection(click.from.to_rejection(&click.scope, reason));
                        "You are not allowed to use this button.".into()
                    }));
                }
                Update::ChatMigrated { from, to } => self.access.migrate_room(&self.store, from, to).await?,
            }
        }
        batch.commit(cursors).await?;
        batch.pairing_requests.into_iter().for_each(|(user, chat)| self.pairing.request_code(user, chat));
        has_received_updates.fetch_or(has_updates, Ordering::Relaxed);
        Ok(click_responses)
    }

    async fn handle_click(&self, click: &ButtonClick) -> Result<Result<String, RejectionReason>, AdapterError> {
        let (Self { commands, responses, verdicts, relay, store, clock, .. }, access) =
            (self, self.access.get_rules()?);
        ClickHandler { commands, responses, verdicts, relay, store, clock, access: &access, click }.handle_click().await
    }

    async fn dispatch_message(
        &self,
        mut message: Message,
        bot: &BotIdentity,
        batch: &mut Batch<'_>,
    ) -> Result<(), AdapterError> {
        if message.from.id == bot.id {
            return Ok(());
        }
        let access = self.access.get_rules()?;
        if let Err(reason) = access.authorize_user(&message.from, &message.scope) {
            batch.reject_unauthorized(&message, reason, &access);
            return Ok(());
        }
        if self.monitor.refresh_snapshot().await?.predates_admission(&message, &access, &self.clock) {
            batch.reject_message(&message, "the message was sent before its sender or room was allowed");
            return Ok(());
        }
        if message.kind != MessageKind::New {
            // The message that this one refers to may be in the batch.
            batch.commit(Vec::new()).await?;
        }
        let target = self.routes.resolve_route(&mut message, bot).await?;

        // Only new text that the sender wrote can be a command, a verdict or an answer.
        let is_own_text =
            message.kind == MessageKind::New && message.forwarded.is_none() && message.attachments.is_empty();
        let text = strip_mention(&message.text, &bot.handle);
        let (mut agent_command, mut open_request_id) = (None, None);
        if is_own_text && access.is_paired_human(&message.from) {
            match parse_command(text) {
                ParsedText::Command(command) => {
                    batch.commit(Vec::new()).await?;
                    let invocation = Invocation::from_message(&message, text, &target, &access);
                    let is_stop = matches!(&command, ChatCommand::Forward { name, .. } if name == "stop");
                    let action = if is_stop && let Some((origin, source)) = self.relay.find_source(&message).await? {
                        CommandAction::StopRelayedTurn(self.relay.has_running_turn(origin).then(|| source.into()))
                    } else {
                        CommandAction::Command(command)
                    };
                    return self.commands.execute_once(action, &invocation).await.map(drop);
                }
                ParsedText::AgentCommand(name) => agent_command = Some((name.to_owned(), text.to_owned())),
                ParsedText::Text => {}
            }
            match self.verdicts.match_typed_verdict(text, &message, &access).await? {
                VerdictMatch::Prompt(verdict) => {
                    if self.record_verdict(*verdict, &message, bot, batch).await? {
                        return Ok(());
                    }
                }
                VerdictMatch::Unaddressed(request_id) => open_request_id = Some(request_id),
                VerdictMatch::None => {}
            }
        }

        if access.requires_mention(&message.scope) && !self.is_addressed_to_bot(&message, &access, bot).await? {
            let reason = RejectionReason::new(RejectionCode::MentionRequired, "the room needs a mention of the bot");
            batch.reject_message(&message, reason);
        } else if is_own_text && self.try_answer_question(text, &message, &target, batch).await? {
            // The session receives the text as an answer, not as an event.
        } else if message.kind == MessageKind::Edit && self.is_unchanged(&message).await? {
            batch.reject_message(&message, "an edit that changed nothing");
        } else if message.kind == MessageKind::Reaction
            && self
                .store
                .received_messages()
                .is_recently_processed(format_recovered_reaction_key(&message), LIVE_COPY_WINDOW)
                .await?
        {
            batch.reject_message(&message, "a reaction that was already read from the history");
        } else if !self.bot_loop_guard.try_accept(&message) {
            batch.reject_message(&message, "bots have sent too many messages in a row here, which may be a loop");
        } else {
            if let Some(request_id) = open_request_id {
                self.send_verdict_hint(&message, &request_id).await?;
            }
            if !self.relay.forward_reply(&message).await? {
                batch.events.push(self.create_event(message, agent_command, target, &access, bot).await);
            }
        }
        Ok(())
    }

    /// `agent_command` holds the command's name, and the text without a leading mention.
    async fn create_event(
        &self,
        message: Message,
        agent_command: Option<(String, String)>,
        target: RouteTarget,
        access: &Access,
        bot: &BotIdentity,
    ) -> InboundEvent {
        let Some((name, text)) = agent_command else {
            let thread_root = self.fetch_thread_root(&message, access).await;
            return build_event(message, thread_root.as_ref(), target, access, bot, self.max_age);
        };
        build_command_event(message, &name, text, target, access, bot, self.max_age)
    }

    /// Returns the first message of the thread in which `message` mentions the bot, unless the event already has it.
    async fn fetch_thread_root(&self, message: &Message, access: &Access) -> Option<ThreadRoot> {
        let is_mention = message.mentions_bot || access.matches_mention(&message.text);
        if !(message.in_thread && is_mention && message.kind == MessageKind::New) {
            return None;
        }
        let chat = access.authorize_chat(message.address.clone(), message.scope.clone()).ok()?;
        let request = retry_idempotent(|| self.adapter.fetch_thread_root(&chat));
        let root = match tokio::time::timeout(THREAD_ROOT_TIMEOUT, request).await {
            Ok(Ok(root)) => root?,
            Ok(Err(error)) => return Some(Err(error.to_string())),
            Err(_) => return Some(Err("timed out".into())),
        };
        let quoted_id = message.quote.as_ref().and_then(|quote| quote.id.as_ref());
        (root.id != message.id && Some(&root.id) != quoted_id).then(|| {
            let label = if root.forwarded.is_some() { "[Forwarded; not the sender's own words:]\n" } else { "" };
            let text = format!("{label}{}", root.text);
            Ok(Quote { id: Some(root.id), author: Some(root.from), text, attachments: root.attachments })
        })
    }

    /// Returns false if the prompt has closed. A reason that the verdict cannot carry is queued first, as an event.
    async fn record_verdict(
        &self,
        verdict: PendingVerdict,
        message: &Message,
        bot: &BotIdentity,
        batch: &mut Batch<'_>,
    ) -> Result<bool, AdapterError> {
        if self.store.received_messages().is_processed(message.key.clone()).await? {
            return Ok(true);
        }
        if let Some((session_id, text)) = verdict.format_reason_event()
            && let Some(session) =
                self.store.queue().list_sessions().await?.into_iter().find(|session| session.id == session_id)
        {
            let target =
                RouteTarget::Project { project: session.project, session: Some(session_id), keeps_binding: true };
            let reason = Message { key: format!("{}/reason", message.key), text, quote: None, ..message.clone() };
            batch.events.push(build_event(reason, None, target, &*self.access.get_rules()?, bot, self.max_age));
            batch.commit(Vec::new()).await?;
        }
        self.verdicts.record_verdict(verdict, &message.from, Some(message.key.clone())).await
    }

    async fn send_verdict_hint(&self, message: &Message, request_id: &str) -> Result<(), AdapterError> {
        if self.store.received_messages().is_processed(message.key.clone()).await? {
            return Ok(());
        }
        let hint = format!(
            "That was sent as an ordinary message. To answer the permission prompt, press its button, reply to it, or \
             send \"yes {request_id}\" or \"no {request_id}\"."
        );
        let notice = OutgoingMessage::from_receiver(hint).with_dedup_key(format!("hint/{}", message.key));
        self.sender.enqueue_message(message.address.clone(), notice).await.map(drop).map_err(make_store_error)
    }

    async fn try_answer_question(
        &self,
        text: &str,
        message: &Message,
        target: &RouteTarget,
        batch: &mut Batch<'_>,
    ) -> Result<bool, AdapterError> {
        let questions = self.responses.list_answerable_questions(message, target, &*self.access.get_rules()?).await?;
        if questions.is_empty() || text.is_empty() {
            return Ok(false);
        }
        // An earlier message in the batch may route the chat to another session.
        batch.commit(Vec::new()).await?;
        self.responses.handle_typed_answer(&questions, text, message, target).await
    }

    async fn is_addressed_to_bot(
        &self,
        message: &Message,
        access: &Access,
        bot: &BotIdentity,
    ) -> Result<bool, AdapterError> {
        if message.mentions_bot || (message.kind != MessageKind::Reaction && access.matches_mention(&message.text)) {
            return Ok(true);
        }
        if message.in_thread && message.mentions_others {
            return Ok(false);
        }
        let quoted_author = message.quote.as_ref().and_then(|quote| quote.author.as_ref());
        Ok(quoted_author.is_some_and(|author| author.id == bot.id)
            || (message.in_thread && self.store.sent_messages().has_sent_message(message.address.to_string()).await?))
    }

    /// Platforms also report an edit when only a link preview has changed.
    async fn is_unchanged(&self, edit: &Message) -> Result<bool, AdapterError> {
        let versions = self.store.received_messages().list_versions(edit.address.to_string(), edit.id.clone()).await?;
        Ok(versions.iter().find_map(|event| EventExtra::from_event(event).fingerprint)
            == Some(compute_fingerprint(edit)))
    }
}

/// Removes a leading `@handle` and surrounding whitespace.
fn strip_mention<'a>(text: &'a str, handle: &str) -> &'a str {
    (text.trim().strip_prefix('@'))
        .and_then(|text| text.split_at_checked(handle.len()))
        .filter(|(name, suffix)| name.eq_ignore_ascii_case(handle) && suffix.starts_with(char::is_whitespace))
        .map_or(text, |(_, suffix)| suffix)
        .trim()
}
