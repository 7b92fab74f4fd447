//! Executes the chat commands of paired users, whether typed or sent by a button.

use std::sync::Arc;

use sluice_types::text::sanitize_line;

use crate::chat::access::rules::Access;
use crate::chat::inbound::command_list::{COMMANDS, ChatCommand, CommandInfo};
use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::model::button::{Button, ButtonAction, MAX_BUTTONS, make_session_buttons};
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::{Message, User};
use crate::chat::outbound::message::OutgoingMessage;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::prompts::response::make_store_error;
use crate::chat::relay::request_stop;
use crate::chat::turns::commands::DIRECT_CHAT_REQUIRED;
use crate::chat::turns::tracker::TURN_ALREADY_ENDED;
use crate::model::health::Health;
use crate::model::ids::ProcessId;
use crate::model::relay::RelaySource;
use crate::model::routing::{self, ChatBinding, RouteTarget, Session};
use crate::model::text::format_count;
use crate::model::time::Timestamp;
use crate::store::QueueStore;
use crate::store::audit::{AuditKind, AuditRecord};
use crate::store::grants::Grant;
use crate::store::session_commands::SessionCommand;

const NO_SESSIONS: &str = "No session is running.";

/// Who sent a command, and where.
pub struct Invocation<'a> {
    pub user: &'a User,
    pub is_approver: bool,
    /// Where the response goes.
    pub address: &'a ChatAddress,
    /// The chat whose binding applies.
    pub source_address: ChatAddress,
    pub scope: &'a ChatScope,
    pub target: &'a RouteTarget,
    pub at: Timestamp,
    pub dedup_key: Option<String>,
    /// The command as the audit log shows it.
    pub text: String,
}

impl<'a> Invocation<'a> {
    pub fn from_message(message: &'a Message, text: &str, target: &'a RouteTarget, access: &Access) -> Self {
        Self {
            user: &message.from,
            is_approver: access.may_approve(&message.from),
            address: &message.address,
            source_address: message.get_source_address(),
            scope: &message.scope,
            target,
            at: message.at,
            dedup_key: Some(message.key.clone()),
            text: text.into(),
        }
    }

    pub fn make_audit_record(&self, kind: AuditKind, action: &str) -> AuditRecord {
        let detail = format!("{} {action}", self.user.get_display_name());
        AuditRecord { kind, actor: self.user.id.clone(), chat: Some(self.source_address.to_string()), detail }
    }
}

pub enum CommandAction {
    Command(ChatCommand),
    SelectSession {
        session: Session,
        bind: bool,
    },
    StopTurn {
        session_id: ProcessId,
        turn_key: String,
    },
    /// Stops the running turn of another channel's conversation. `None` if it has no such turn.
    StopRelayedTurn(Option<Box<RelaySource>>),
}

pub struct CommandHandler {
    pub sender: Arc<MessageSender>,
    pub store: QueueStore,
    pub health: Health,
    pub command_prefix: char,
    /// A command can arrive from the history and as a live update at once.
    pub execution_lock: tokio::sync::Mutex<()>,
}

impl CommandHandler {
    /// Returns the response that was sent to the chat, if any. The deduplication key is stored last, so a command
    /// that a crash interrupted runs again when the platform redelivers it.
    pub async fn execute_once(
        &self,
        action: CommandAction,
        invocation: &Invocation<'_>,
    ) -> Result<Option<String>, AdapterError> {
        let (store, _guard) = (&self.store, self.execution_lock.lock().await);
        if let Some(key) = &invocation.dedup_key
            && store.received_messages().is_processed(key.clone()).await?
        {
            return Ok(Some("That is already done.".into()));
        }
        let audit_text = format!("sent {}", sanitize_line(&invocation.text, 200));
        store.audit().record(invocation.make_audit_record(AuditKind::Command, &audit_text)).await?;
        let response = match action {
            CommandAction::Command(command) => self.execute_command(command, invocation).await?,
            CommandAction::SelectSession { session, bind } => {
                Some((self.assign_chat(invocation, &session, bind).await?, Vec::new()))
            }
            CommandAction::StopTurn { session_id, turn_key } => {
                let command = SessionCommand { turn_key: Some(turn_key), ..make_session_command("stop", invocation) };
                store.session_commands().insert_command(session_id, command, invocation.dedup_key.clone()).await?;
                None
            }
            CommandAction::StopRelayedTurn(None) => Some((TURN_ALREADY_ENDED.into(), Vec::new())),
            CommandAction::StopRelayedTurn(Some(source)) => {
                let result = request_stop(&source, &invocation.user.id).await;
                result.inspect_err(|error| tracing::warn!("Failed to stop a relayed turn: {error:#}")).err().map(|_| {
                    ("The turn was not stopped, because its channel's store can't be written.".into(), Vec::new())
                })
            }
        };
        if let Some((text, buttons)) = &response {
            self.send_response(invocation, text, buttons.clone()).await?;
        }
        if let Some(key) = &invocation.dedup_key {
            store.inbound().insert_dedup_key(key.clone()).await?;
        }
        Ok(response.map(|(text, _)| text))
    }

    async fn send_response(
        &self,
        invocation: &Invocation<'_>,
        text: &str,
        buttons: Vec<Button>,
    ) -> Result<(), AdapterError> {
        let mut message = OutgoingMessage::from_receiver(text).with_buttons(buttons);
        if let Some(key) = &invocation.dedup_key {
            message = message.with_dedup_key(format!("command/{key}"));
        }
        self.sender.enqueue_message(invocation.address.clone(), message).await.map(drop).map_err(make_store_error)
    }

    /// Returns the response and its buttons, or `None` if it is sent elsewhere.
    async fn execute_command(
        &self,
        command: ChatCommand,
        invocation: &Invocation<'_>,
    ) -> Result<Option<(String, Vec<Button>)>, AdapterError> {
        let (store, prefix, is_room) = (&self.store, self.command_prefix, invocation.scope.room().is_some());
        if let Some(refusal) = find_refusal(&command, invocation) {
            return Ok(Some((refusal.into(), Vec::new())));
        }
        let (sessions, binding) = (store.queue().list_sessions().await?, self.get_binding(invocation).await?);
        let selected_session = routing::select_session(invocation.target, &binding, &sessions);
        let forward = |session: &Session, command| {
            store.session_commands().insert_command(session.id, command, invocation.dedup_key.clone())
        };
        let text = match command {
            ChatCommand::Help => {
                let format_line =
                    |command: &CommandInfo| format!("\n{prefix}{}: {}", command.name, command.description);
                let lines: String = COMMANDS.iter().map(format_line).collect();
                format!("What you write here goes to an agent's session, and its answers come back.\n{lines}")
            }
            ChatCommand::Status if is_room && selected_session.is_none() => DIRECT_CHAT_REQUIRED.into(),
            ChatCommand::Status => {
                // A room gets only the host's description of its own conversation, which has no path.
                if !is_room {
                    let status = self.format_status(&invocation.source_address, &binding, &sessions).await?;
                    self.send_response(invocation, &status, Vec::new()).await?;
                }
                if let Some(session) = selected_session {
                    forward(session, make_session_command("status", invocation)).await?;
                }
                return Ok(None);
            }
            ChatCommand::Sessions if sessions.is_empty() => NO_SESSIONS.into(),
            ChatCommand::Sessions => {
                let hint = format!("Choose one to bind this chat to, or send {prefix}use NAME.");
                let text = format!("{}\n\n{hint}", format_sessions(&sessions));
                return Ok(Some((text, make_session_buttons(&sessions, true))));
            }
            ChatCommand::Use(name) => match routing::find_session_by_name(&name, &sessions) {
                Some(session) => self.assign_chat(invocation, session, true).await?,
                None => format!("No session has that name. {prefix}sessions lists them, in a direct chat."),
            },
            ChatCommand::Unbind => {
                store.chats().unbind_chat(invocation.source_address.to_string()).await?;
                store.audit().record(invocation.make_audit_record(AuditKind::Binding, "unbound the chat")).await?;
                match self.get_binding(invocation).await?.is_bound {
                    true => format!("This thread still follows the binding of its chat. Send {prefix}unbind there."),
                    false => "This chat is no longer bound to a project.".into(),
                }
            }
            ChatCommand::ListGrants => return list_grants(store, prefix).await.map(Some),
            ChatCommand::RevokeGrants(id) => revoke_grants(store, id, invocation).await?,
            ChatCommand::Forward { name, arguments } => {
                let is_unambiguous =
                    sessions.len() < 2 || binding.project.is_some() || *invocation.target != RouteTarget::Chat;
                match selected_session {
                    Some(session) if is_unambiguous => {
                        forward(session, SessionCommand { arguments, ..make_session_command(&name, invocation) })
                            .await?;
                        return Ok(None);
                    }
                    Some(_) => format!(
                        "Several sessions are open. Send {prefix}{name} where you talk to the one that you mean."
                    ),
                    None => "Nothing is running: this chat has no session.".into(),
                }
            }
        };
        Ok(Some((text, Vec::new())))
    }

    async fn get_binding(&self, invocation: &Invocation<'_>) -> Result<ChatBinding, AdapterError> {
        let parent = ChatAddress::new(invocation.scope.room().unwrap_or(&invocation.address.chat));
        Ok(self.store.chats().get_binding(invocation.source_address.to_string(), parent.to_string()).await?)
    }

    /// Routes the chat to `session`, and returns the confirmation to show.
    async fn assign_chat(
        &self,
        invocation: &Invocation<'_>,
        session: &Session,
        bind: bool,
    ) -> Result<String, AdapterError> {
        self.store.chats().assign_chat(invocation.source_address.to_string(), session.clone(), bind).await?;
        let verb = if bind { "bound" } else { "routed" };
        let action = format!("{verb} the chat to {} in {}", session.name, session.project);
        self.store.audit().record(invocation.make_audit_record(AuditKind::Binding, &action)).await?;
        Ok(format!("This chat {} {}.", if bind { "is now bound to" } else { "now goes to" }, session.name))
    }

    async fn format_status(
        &self,
        address: &ChatAddress,
        binding: &ChatBinding,
        sessions: &[Session],
    ) -> Result<String, AdapterError> {
        let mut lines = vec![match sessions {
            [] => NO_SESSIONS.into(),
            _ => format!("Listening:\n{}", format_sessions(sessions)),
        }];
        lines.extend(match routing::select_session(&RouteTarget::Chat, binding, sessions) {
            Some(session) if binding.is_bound => Some(format!("This chat is bound to {}.", session.name)),
            Some(session) => Some(format!("This chat goes to {}.", session.name)),
            None => binding.project.as_ref().map(|project| format!("This chat waits for a session in {project}.")),
        });
        lines.extend(self.store.chats().find_wait_reason(address.to_string()).await?.map(|reason| reason.to_string()));
        let queues = self.store.processes().list_queues().await?;
        let queue = queues.iter().find(|queue| queue.id == self.store.queue_id());
        lines.push(format!("{} waiting.", format_count(queue.map_or(0, |queue| queue.pending_count), "message")));
        let last_status = self.store.received_messages().get_last_status(address.to_string()).await?;
        lines.extend(last_status.map(|status| format!("The last message here is {}.", status.as_str())));
        lines.extend(self.health.list_problems().into_iter().map(|problem| format!("Problem: {}", problem.message)));
        Ok(lines.join("\n\n"))
    }
}

async fn list_grants(store: &QueueStore, prefix: char) -> Result<(String, Vec<Button>), AdapterError> {
    let grants = store.grants().list_grants().await?;
    if grants.is_empty() {
        return Ok(("Nothing is allowed for a session.".into(), Vec::new()));
    }
    let (mut text, mut buttons) = (String::from("Allowed until the session ends:\n"), Vec::new());
    for Grant { id, session_name, description, approver_name, .. } in &grants {
        text += &format!("\n{id}. {} (in {session_name}, by {approver_name})", sanitize_line(description, 300));
        let action = ButtonAction::Command { name: "permissions".into(), arguments: format!("revoke {id}") };
        buttons.push(Button::new(format!("Revoke {id}"), &action));
    }
    buttons.truncate(MAX_BUTTONS);
    Ok((format!("{text}\n\nPress a button, or send {prefix}permissions revoke NUMBER, or revoke all."), buttons))
}

async fn revoke_grants(
    store: &QueueStore,
    id: Option<i64>,
    invocation: &Invocation<'_>,
) -> Result<String, AdapterError> {
    let record = invocation.make_audit_record(AuditKind::Command, "revoked");
    Ok(match store.grants().revoke_grants(id, record).await? {
        0 => "No such grant is active.".into(),
        count => format!("Revoked {}.", format_count(count as u64, "grant")),
    })
}

/// Returns why this user may not run `command` in this chat.
fn find_refusal(command: &ChatCommand, invocation: &Invocation<'_>) -> Option<&'static str> {
    let is_room = invocation.scope.room().is_some();
    let changes = |setting: &str| matches!(command, ChatCommand::Forward { name, arguments } if name == setting && !arguments.is_empty());
    // Resuming a session also selects its project.
    let changes_project = changes("project") || changes("resume");
    let is_rebinding = matches!(command, ChatCommand::Use(_) | ChatCommand::Unbind) || changes_project;
    let is_about_grants = matches!(command, ChatCommand::ListGrants | ChatCommand::RevokeGrants(_));
    if is_room && (is_about_grants || *command == ChatCommand::Sessions) {
        Some(DIRECT_CHAT_REQUIRED)
    } else if !invocation.is_approver && is_room && is_rebinding {
        Some("Only an approver can rebind a room.")
    } else if !invocation.is_approver && (is_about_grants || changes("mode")) {
        Some("Only an approver can manage permissions.")
    } else {
        None
    }
}

fn make_session_command(name: &str, invocation: &Invocation<'_>) -> SessionCommand {
    SessionCommand {
        name: name.into(),
        arguments: String::new(),
        chat_address: invocation.address.to_string(),
        sender_id: invocation.user.id.clone(),
        is_direct: invocation.scope.room().is_none(),
        at: invocation.at,
        turn_key: None,
    }
}

fn format_sessions(sessions: &[Session]) -> String {
    let format_line = |session: &Session| {
        let note = if session.is_suspended { " (suspended)" } else { "" };
        format!("• {} in {}{note}", session.name, sanitize_line(&session.project, 200))
    };
    sessions.iter().map(format_line).collect::<Vec<_>>().join("\n")
}
