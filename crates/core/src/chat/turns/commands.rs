//! Runs the chat commands that the receiver, which may be another process, has stored for this session.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sluice_types::extension::{CommandChoice, CommandRequest, CommandResponse};
use sluice_types::text::sanitize_line;
use tokio::sync::Mutex;

use crate::channel::host::HostHandle;
use crate::chat::markdown::RichText;
use crate::chat::model::address::ChatAddress;
use crate::chat::model::button::{Button, ButtonAction, MAX_BUTTONS};
use crate::chat::outbound::message::{MessageSource, OutgoingMessage};
use crate::chat::outbound::sender::MessageSender;
use crate::chat::turns::progress::reporter::ProgressReporter;
use crate::chat::turns::tracker::{TURN_ALREADY_ENDED, TurnTracker};
use crate::store::QueueStore;
use crate::store::error::StoreError;
use crate::store::session_commands::{SessionCommand, TakenCommand};
use crate::sys::backoff::Backoff;

/// The response in a room to a command whose result names projects or grants.
pub(crate) const DIRECT_CHAT_REQUIRED: &str = "Ask me that in a direct chat.";

/// How long later commands and events wait for the host's response to a command.
const ORDERING_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_BUTTON_DATA_BYTES: usize = 64;

pub struct CommandRunner {
    pub host: HostHandle,
    pub tracker: Arc<TurnTracker>,
    pub reporter: Arc<ProgressReporter>,
    pub sender: Arc<MessageSender>,
    pub store: QueueStore,
    pub command_prefix: char,
    /// Held from taking commands until the host has them.
    pub dispatch_lock: Mutex<()>,
}

impl CommandRunner {
    pub async fn process_commands(&self) -> Infallible {
        let (mut changes, mut backoff) = (self.store.subscribe_to_changes(), Backoff::for_local_errors());
        loop {
            match self.dispatch_commands().await {
                Ok(()) => changes.changed().await,
                Err(_) => backoff.sleep().await,
            }
        }
    }

    /// Call this before delivering events, so that a message that follows `/new` does not overtake it.
    pub async fn flush_to_host(&self) {
        if self.host.supports_extension() {
            // `process_commands` retries after an error.
            let _ = self.dispatch_commands().await;
        }
    }

    async fn dispatch_commands(&self) -> Result<(), StoreError> {
        let _guard = self.dispatch_lock.lock().await;
        for taken in self.store.session_commands().take_own_commands().await? {
            self.run_command(taken).await;
        }
        Ok(())
    }

    async fn run_command(&self, mut taken: TakenCommand) {
        let command = &mut taken.command;
        let mut address = ChatAddress::parse(&command.chat_address);
        if let Some(turn_key) = &command.turn_key {
            // A click may not name the thread, so the turn supplies the address.
            match self.reporter.find_chat(turn_key) {
                Some(turn_address) => address = turn_address,
                None => return self.sender.send_session_notice([address], TURN_ALREADY_ENDED),
            }
            command.chat_address = address.to_string();
        }
        if self.host.supports_extension() {
            if replaces_agent_session(&taken.command) {
                // The next turn would end these grants too, but `/permissions` must not list them until then.
                let (store, conversation) = (self.store.clone(), address.to_string());
                let end_grants =
                    async move { Ok(store.grants().end_other_sessions(conversation, String::new()).await?) };
                self.sender.tasks().spawn(end_grants);
            }
            let is_stopped = self.stop_unstarted_turn(&taken).await;
            if is_stopped {
                self.sender.send_session_notice([address], "Stopped. The agent did not get the message.");
            }
            // The host gets the command in either case, because it may be starting an agent for the message.
            let (host, sender, prefix) = (self.host.clone(), self.sender.clone(), self.command_prefix);
            let task = async move {
                let address = ChatAddress::parse(&taken.command.chat_address);
                if let Some(response) = forward_command(host, taken.command, prefix).await.filter(|_| !is_stopped) {
                    sender.send_notice(address, response);
                }
            };
            let _ = tokio::time::timeout(ORDERING_TIMEOUT, tokio::spawn(task)).await;
            return;
        }
        let response = match &*taken.command.name {
            // The receiver has sent all that is known about an interactive session.
            "status" if taken.command.is_direct => return,
            "status" => DIRECT_CHAT_REQUIRED.into(),
            "stop" => self.tracker.request_stop(&taken).to_owned(),
            name => format!(
                "{}{name} needs sluice-host with an agent. This session takes such commands only in its terminal.",
                self.command_prefix
            ),
        };
        self.sender.send_session_notice([address], &response);
    }

    /// A `/stop` can reach the host before the message that it follows. Returns whether that message was discarded.
    async fn stop_unstarted_turn(&self, TakenCommand { command, later_events }: &TakenCommand) -> bool {
        if command.name != "stop" || command.turn_key.is_some() {
            return false;
        }
        let result =
            self.store.host_turns().discard_unstarted_event(command.chat_address.clone(), *later_events.start()).await;
        result.inspect_err(|error| tracing::warn!("Failed to stop a queued message: {error}")).unwrap_or(false)
    }
}

fn replaces_agent_session(SessionCommand { name, arguments, .. }: &SessionCommand) -> bool {
    name == "new" || (matches!(&**name, "resume" | "project") && !arguments.is_empty())
}

/// Sends `command` to the host, and returns the response for the chat, if there is one.
async fn forward_command(host: HostHandle, command: SessionCommand, prefix: char) -> Option<OutgoingMessage> {
    let SessionCommand { name, arguments, chat_address, sender_id, is_direct, .. } = command;
    let request = CommandRequest { chat_id: chat_address, sender_id, is_direct, name: name.clone(), arguments };
    let (text, choices) = match host.send_command(request).await {
        Ok(CommandResponse::Handled { text, .. }) if text.is_empty() => return None,
        Ok(CommandResponse::Handled { text, choices }) => (text, choices),
        Ok(CommandResponse::Unknown) => (format!("This session's agent does not support {prefix}{name}."), Vec::new()),
        Err(error) => (format!("{prefix}{name} failed: {error:#}"), Vec::new()),
    };
    Some(format_response(text, choices, &name, prefix))
}

/// A choice that does not fit on a button is listed as a command to type.
fn format_response(mut text: String, choices: Vec<CommandChoice>, name: &str, prefix: char) -> OutgoingMessage {
    let mut buttons = Vec::new();
    for CommandChoice { label, arguments } in choices {
        let label = sanitize_line(&label, 59);
        let button = Button::new(&*label, &ButtonAction::Command { name: name.into(), arguments: arguments.clone() });
        if buttons.len() < MAX_BUTTONS && button.data.len() <= MAX_BUTTON_DATA_BYTES {
            buttons.push(button);
        } else {
            text.push_str(&format!("\n{label}: {prefix}{name} {arguments}"));
        }
    }
    OutgoingMessage::new(MessageSource::Session, RichText::literal(text)).with_buttons(buttons)
}
