//! Passes queued messages and commands to their conversations.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use sluice_types::extension::CommandRequest;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::conversation::context::HostContext;
use crate::conversation::state::{Conversation, Work, WorkKind};
use crate::mcp::McpClient;
use crate::queue::{ConversationKey, EnqueueOutcome, Message, Queue};
use crate::servers::{Server, Servers};
use crate::transcript::print_status;

/// A ping request, with the connection on which it was received.
pub struct PendingPing {
    pub client: McpClient,
    pub id: Value,
}

impl PendingPing {
    pub fn send_response(self) {
        self.client.respond_to_ping(&self.id);
    }
}

pub struct Dispatcher {
    pub servers: Arc<Servers>,
    pub max_turns: usize,
    context: Arc<HostContext>,
    queue: Mutex<Queue<PendingPing>>,
    /// By name, the process that last sent a message.
    senders: Mutex<BTreeMap<String, Arc<Server>>>,
    mailboxes: Mutex<BTreeMap<ConversationKey, UnboundedSender<Box<Work>>>>,
    server_shutdown: CancellationToken,
}

impl Dispatcher {
    pub fn new(context: HostContext, max_turns: usize) -> Self {
        let (servers, context, queue) = (context.servers.clone(), Arc::new(context), Mutex::new(Queue::new(max_turns)));
        let (senders, mailboxes, server_shutdown) = Default::default();
        Self { servers, max_turns, context, queue, senders, mailboxes, server_shutdown }
    }

    /// Returns once every conversation has reported its interrupted turn and ended its agent.
    pub async fn stop_conversations(&self) {
        self.context.shutdown.cancel();
        let mailboxes: Vec<_> = self.mailboxes.lock().values().cloned().collect();
        for mailbox in mailboxes {
            mailbox.closed().await;
        }
    }

    pub fn stop_servers(&self) {
        self.server_shutdown.cancel();
    }

    /// Returns `None` if the servers must stop before `future` is polled to completion.
    pub async fn run_until_shutdown<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        self.server_shutdown.run_until_cancelled(future).await
    }

    pub fn update_queue<T>(&self, update: impl FnOnce(&mut Queue<PendingPing>) -> T) -> T {
        update(&mut self.queue.lock())
    }

    pub fn enqueue_message(self: &Arc<Self>, server: &Arc<Server>, message: Message) -> EnqueueOutcome {
        self.senders.lock().insert(server.name.clone(), server.clone());
        let outcome = self.update_queue(|queue| queue.enqueue_message(message));
        let started_count = self.start_turns();
        if outcome == EnqueueOutcome::Queued && started_count == 0 && self.queue.lock().count_waiting_messages() == 1 {
            print_status!("Queued a message from '{}' until the current turn ends", server.name);
        }
        outcome
    }

    pub fn dispatch_command(&self, server: Arc<Server>, id: Value, request: CommandRequest) {
        let key = ConversationKey { server: server.name.clone(), chat_id: Some(request.chat_id.clone()) };
        self.send_work(key, Work { server, kind: WorkKind::Command(request, id) });
    }

    /// Returns the number of turns that it started.
    fn start_turns(self: &Arc<Self>) -> usize {
        let mut started_count = 0;
        while let Some(Message { key, event, .. }) = self.update_queue(Queue::start_turn) {
            let (server, (sender, completion)) = (self.senders.lock()[&key.server].clone(), oneshot::channel());
            self.send_work(key.clone(), Work { server, kind: WorkKind::Event(event, sender) });
            let dispatcher = self.clone();
            tokio::spawn(async move {
                if completion.await.is_ok() {
                    dispatcher
                        .update_queue(|queue| queue.end_turn(&key))
                        .into_iter()
                        .for_each(PendingPing::send_response);
                    dispatcher.start_turns();
                }
            });
            started_count += 1;
        }
        started_count
    }

    fn send_work(&self, key: ConversationKey, work: Work) {
        let mut mailboxes = self.mailboxes.lock();
        mailboxes.retain(|_, mailbox| !mailbox.is_closed());
        let mailbox = mailboxes.entry(key).or_insert_with_key(|key| {
            let (sender, receiver) = mpsc::unbounded_channel();
            let conversation =
                Conversation::new(self.context.clone(), work.server.clone(), key.chat_id.clone(), receiver);
            tokio::spawn(conversation.serve_mailbox());
            sender
        });
        let _ = mailbox.send(Box::new(work));
    }
}
