//! Finishes what an exited session left open in its chats: status messages, streams and commands. Runs in the receiver.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;

use crate::chat::model::address::ChatAddress;
use crate::chat::outbound::message::OutgoingMessage;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::turns::progress::reporter::ProgressReporter;
use crate::store::QueueStore;
use crate::store::session_commands::TakenCommand;
use crate::sys::backoff::Backoff;

pub struct OrphanCollector {
    pub reporter: Arc<ProgressReporter>,
    pub sender: Arc<MessageSender>,
    pub store: QueueStore,
    pub command_prefix: char,
}

impl OrphanCollector {
    pub async fn process_orphans(&self) -> Infallible {
        let (mut changes, mut backoff) = (self.store.subscribe_to_changes(), Backoff::for_local_errors());
        loop {
            match self.close_orphans().await {
                Ok(()) => changes.changed().await,
                Err(_) => backoff.sleep().await,
            }
        }
    }

    async fn close_orphans(&self) -> Result<()> {
        for message in self.store.progress_messages().list_orphaned_messages().await? {
            if message.is_stream {
                // This process takes the stream over, because closing it can outlast the next query.
                self.store.progress_messages().insert_message(message.clone()).await?;
                let reporter = self.reporter.clone();
                self.sender.tasks().spawn(async move { reporter.display.close_stream(message).await });
            } else {
                self.reporter.display.close_status(message, "The session ended during this turn.".into()).await?;
            }
        }
        for TakenCommand { command, .. } in self.store.session_commands().take_orphaned_commands().await? {
            let notice = format!("The session ended before it received {}{}.", self.command_prefix, command.name);
            self.sender.send_notice(ChatAddress::parse(&command.chat_address), OutgoingMessage::from_receiver(notice));
        }
        Ok(())
    }
}
