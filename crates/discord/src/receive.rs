//! Submits gateway events to the sink, in order.
//!
//! Discord has no acknowledgements. Their equivalent is the sequence number from which a session resumes, so that
//! number is stored only after the commit. The next receiver resumes from it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serenity::model::prelude::{BotGateway, ChannelId, GuildId, MessageId, UserId};
use sluice_core::chat::http::retry_idempotent;
use sluice_core::chat::{AdapterError, ButtonClick, ChatAddress, ChatScope, Message, Update, UpdateSink};
use sluice_core::model::origin::RejectionReason;
use sluice_core::model::time::format_duration;
use tokio::sync::{Notify, mpsc};

use crate::api::{Api, Route};
use crate::application::Application;
use crate::commands::register_commands;
use crate::event::Event;
use crate::gateway::Connection;
use crate::interaction::PendingInteraction;
use crate::lookup_cache::{ChannelKind, LookupCache, is_thread};
use crate::model::{parse_id, to_timestamp};
use crate::session::{ReconnectState, Session, SessionParameters, can_identify, get_identify_delay};
use crate::translate::{mark_as_edit, translate_message, translate_reaction};

const SESSION_KEY: &str = "session";
/// While this many events wait for the store, the socket is not read.
const QUEUE_CAPACITY: usize = 1024;
const MAX_BATCH_SIZE: usize = 256;
const COMMAND_REJECTED_MESSAGE: &str = "You are not allowed to use this command here.";

pub struct Receiver<'a> {
    pub api: &'a Arc<Api>,
    pub lookups: &'a LookupCache,
    pub reconnect_state: &'a ReconnectState,
    pub sink: &'a dyn UpdateSink,
}

impl Receiver<'_> {
    pub async fn run(&self) -> Result<Infallible, AdapterError> {
        let application = Application::fetch(self.api).await?;
        let connection = self.open_connection(&application).await?;
        self.lookups.clear_thread_listings();
        let (backfill, connected) = (self.sink.backfill_history(), Notify::new());
        let run_backfill = async {
            // The gateway is guaranteed to deliver the messages that the history lacks only once it has a session.
            connected.notified().await;
            backfill.await?;
            self.sink.mark_connected().await;
            std::future::pending().await
        };
        let (event_sender, event_receiver) = mpsc::channel(QUEUE_CAPACITY);
        let receive_events = async {
            // Events that were received are submitted even after the connection has ended.
            let run_connection = async { Ok(connection.run(event_sender).await) };
            let ((error, session), ()) =
                tokio::try_join!(run_connection, self.submit_events(event_receiver, &connected))?;
            self.save_session(session.as_ref()).await?;
            Err(error)
        };
        tokio::select! {
            result = receive_events => result,
            result = run_backfill => result,
            never = register_commands(self.api, application.id) => match never {},
        }
    }

    async fn open_connection(&self, application: &Application) -> Result<Connection<'_>, AdapterError> {
        let parameters = SessionParameters {
            api_origin: self.api.base_url.origin().ascii_serialization(),
            intents: self.reconnect_state.select_intents(application.has_content_intent()),
        };
        let session =
            self.sink.load_state(SESSION_KEY).await?.and_then(|json| serde_json::from_str::<Session>(&json).ok());
        let session = session.filter(|session| session.parameters == parameters && self.reconnect_state.try_resume());
        let url = match &session {
            Some(session) => session.resume_url.clone(),
            None => self.wait_for_session_start().await?,
        };
        let diagnostic = application.check_interactions_endpoint();
        self.sink.set_warning(diagnostic.map(|error| format!("{}. {}", error.message, error.suggestion)).as_deref());
        Connection::open(self.api, self.reconnect_state, &url, parameters, session).await
    }

    /// Returns the gateway URL once the session start limit allows a new session.
    async fn wait_for_session_start(&self) -> Result<String, AdapterError> {
        let BotGateway { url, session_start_limit: limit, .. } = self.api.get(Route::get("gateway/bot")).await?;
        let describe_delay = |delay| {
            format!(
                "the bot has only {} of its {} daily sessions left, and using the last would reset its token, so the \
                 next session begins in {}. Look for a program that reconnects repeatedly with this token",
                limit.remaining,
                limit.total,
                format_duration(delay)
            )
        };
        if !can_identify(&limit) {
            return Err(AdapterError::Rejected(describe_delay(Duration::from_millis(limit.reset_after))));
        }
        if let Some(delay) = get_identify_delay(&limit) {
            self.sink.set_warning(Some(&format!("Throttling reconnects: {}", describe_delay(delay))));
            tokio::time::sleep(delay).await;
        }
        Ok(url)
    }

    async fn submit_events(
        &self,
        mut events: mpsc::Receiver<(Event, Session)>,
        connected: &Notify,
    ) -> Result<(), AdapterError> {
        let mut batch = Vec::new();
        while events.recv_many(&mut batch, MAX_BATCH_SIZE).await > 0 {
            let (mut updates, mut clicks, mut last_session) = (Vec::new(), Vec::new(), None);
            let mut commands = Vec::new();
            for (event, session) in batch.drain(..) {
                match retry_idempotent(|| self.translate_event(&event, &session)).await {
                    Ok(Some(update)) => {
                        match event {
                            Event::ButtonClick(click) => clicks.push(click),
                            Event::Command(command, text) if self.sink.is_authorized(&update) => {
                                commands.push((command, format!("Received {text}")))
                            }
                            Event::Command(command, _) => commands.push((command, COMMAND_REJECTED_MESSAGE.to_owned())),
                            _ => {}
                        }
                        updates.push(update);
                    }
                    Ok(None) => connected.notify_one(),
                    Err(AdapterError::Rejected(cause)) => {
                        updates.push(ignore_event(&event, None, format!("channel lookup failed: {cause}")))
                    }
                    Err(error) => return Err(error),
                }
                last_session = Some(session);
            }
            for (interaction, result) in clicks.into_iter().zip(self.sink.submit(updates).await?).chain(commands) {
                interaction.send_result(result);
            }
            self.save_session(last_session.as_ref()).await?;
        }
        Ok(())
    }

    /// Returns `None` for [`Event::Connected`].
    async fn translate_event(&self, event: &Event, session: &Session) -> Result<Option<Update>, AdapterError> {
        Ok(Some(match event {
            Event::Connected => return Ok(None),
            Event::Ignored(_, reason) => ignore_event(event, None, *reason),
            Event::Message(message) | Event::Edit(message, _) => {
                let kind = match (message.guild_id, message.channel_type) {
                    (Some(guild_id), Some(channel_type)) if !is_thread(channel_type) => {
                        ChannelKind::Room { guild_id, room_id: message.channel_id }
                    }
                    (guild_id, _) => self.get_channel_kind(message.channel_id, guild_id, message.author.id).await?,
                };
                if message.is_system_message() {
                    let reason = "a system message, such as the notice of a pin or a new member";
                    return Ok(Some(ignore_event(event, kind.to_scope().room(), reason)));
                }
                let message = translate_message(message, kind, self.lookups).await?;
                if let Event::Edit(_, edited_at) = event { mark_as_edit(message, *edited_at) } else { message }.into()
            }
            Event::Reaction(reaction) => {
                let kind = self.get_channel_kind(reaction.channel_id, reaction.guild_id, reaction.user_id).await?;
                let event_key = format!("{}/{}", session.id, session.sequence);
                translate_reaction(reaction, kind, self.api.bot_id, &event_key, self.api.http.clock().now()).into()
            }
            Event::ButtonClick(click) => {
                let (address, scope) = self.resolve_interaction_chat(click).await?;
                let data = click.interaction.data["custom_id"].as_str().unwrap_or_default().to_owned();
                Update::ButtonClick(ButtonClick {
                    id: Some(click.interaction.id.clone()),
                    from: click.user.clone(),
                    address,
                    scope,
                    data,
                })
            }
            Event::Command(command, text) => {
                let ((address, scope), id) = (self.resolve_interaction_chat(command).await?, &command.interaction.id);
                let sent_at = to_timestamp(parse_id::<MessageId>(id, "interaction")?.created_at());
                let message = Message::new(id.clone(), address, scope, command.user.clone(), sent_at, text.clone());
                Message { mentions_bot: true, is_ephemeral: true, ..message }.into()
            }
        }))
    }

    async fn resolve_interaction_chat(
        &self,
        pending: &PendingInteraction,
    ) -> Result<(ChatAddress, ChatScope), AdapterError> {
        let channel = pending.interaction.channel_id.as_deref().unwrap_or_default();
        if pending.interaction.guild_id.is_none() {
            return Ok((ChatAddress::new(channel), ChatScope::Direct(pending.user.id.clone())));
        }
        let channel_id = parse_id(channel, "channel")?;
        let kind = self.lookups.get_channel_kind(channel_id).await?;
        Ok((kind.to_address(channel_id), kind.to_scope()))
    }

    /// Outside a guild, an event can only come from the other user of a direct chat.
    async fn get_channel_kind(
        &self,
        channel_id: ChannelId,
        guild_id: Option<GuildId>,
        author_id: UserId,
    ) -> Result<ChannelKind, AdapterError> {
        if guild_id.is_some() {
            self.lookups.get_channel_kind(channel_id).await
        } else {
            Ok(ChannelKind::Direct(author_id))
        }
    }

    async fn save_session(&self, session: Option<&Session>) -> Result<(), AdapterError> {
        self.sink.save_state(SESSION_KEY, serde_json::to_string(&session).unwrap_or_default()).await
    }
}

fn ignore_event(event: &Event, room_id: Option<&str>, reason: impl Into<RejectionReason>) -> Update {
    Update::ignored(event.author_id().map(|id| id.to_string()).as_deref(), room_id, reason)
}
