//! Forwards requests to a chat platform, and reads what it writes back.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sluice_types::extension::{
    ApprovalRequest, ApprovalResponse, CommandRequest, EndReason, HostRequest, RequestBody, TurnEvent,
};

use crate::channel::Context;
use crate::model::ids::ProcessId;
use crate::model::permission::{Behavior, PermissionRequest};
use crate::model::relay::{ChatReply, RelayOrigin, RelayRequest, RelayResponse, RelaySource};
use crate::model::routing::RouteTarget;
use crate::relay::target::ReplyTarget;
use crate::state::{StateDir, get_project_dir};
use crate::store::error::StoreError;
use crate::store::relay::RelayTopic;
use crate::store::{QueueStore, Store};
use crate::sys::backoff::Backoff;
use crate::sys::random;

/// How often a request that waits for a response checks that the platform has a receiver.
const RECEIVER_CHECK_INTERVAL: Duration = Duration::from_secs(15);

pub struct ChatRelay {
    state: StateDir,
    store: QueueStore,
    session_id: ProcessId,
    project: String,
}

/// Deletes a request from the platform's store when dropped, which closes its prompt.
struct CancellationGuard {
    target_store: Store,
    key: String,
}

impl Drop for CancellationGuard {
    fn drop(&mut self) {
        let (store, key) = (self.target_store.clone(), std::mem::take(&mut self.key));
        tokio::spawn(async move { store.relay_messages().delete_message(key).await });
    }
}

impl ChatRelay {
    pub fn new(context: &Context) -> Self {
        Self {
            state: context.state.clone(),
            store: context.store.clone(),
            session_id: context.process,
            project: get_project_dir().to_string_lossy().into_owned(),
        }
    }

    /// Returns once a turn event is stored, so events must be passed in order. Waits for the response to any other
    /// request, which dropping the future cancels.
    pub async fn forward_request(
        &self,
        target: &ReplyTarget,
        origin: &RelayOrigin,
        request: HostRequest,
    ) -> Result<Value> {
        let is_event = match request.body {
            // Streaming would cost a disk sync for each delta.
            RequestBody::Event(TurnEvent::TextDelta { .. }) => return Ok(json!({})),
            RequestBody::Event(_) => true,
            _ => false,
        };
        let source = RelaySource {
            origin: origin.clone(),
            state_directory: self.state.path().to_owned(),
            queue: self.store.queue_id(),
            session: self.session_id,
            project: self.project.clone(),
        };
        let body = serde_json::to_string(&RelayRequest { source, target_chat_id: target.chat_id.clone(), request })?;
        let target_store = Store::open_or_create(&StateDir::locate(&target.platform)?).await?;
        let key = random::generate_hex::<16>();
        let _guard = (!is_event).then(|| CancellationGuard { target_store: target_store.clone(), key: key.clone() });
        target_store.relay_messages().insert_message(RelayTopic::Request, key.clone(), body).await?;
        if is_event {
            return Ok(json!({}));
        }
        tokio::select! {
            response = self.wait_for_response(key) => response,
            result = monitor_receiver(&target_store, &target.platform) => result,
        }
    }

    /// Sends `markdown` as the answer of a turn that reported no events.
    pub async fn send_answer(&self, target: &ReplyTarget, origin: &RelayOrigin, markdown: String) -> Result<()> {
        let body = RequestBody::Event(TurnEvent::Ended { reason: EndReason::Completed, text: markdown });
        self.forward_request(target, origin, self.make_request(body)).await.map(drop)
    }

    /// `agent_session` is empty if it is unknown. The chat then offers no grant.
    pub async fn request_permission(
        &self,
        agent_session: String,
        target: &ReplyTarget,
        origin: &RelayOrigin,
        PermissionRequest { tool_name, description, input_preview, .. }: PermissionRequest,
    ) -> Result<Behavior> {
        // A string marks the input as a preview, which the host may have truncated.
        let approval = ApprovalRequest { tool_name, description, input: input_preview.into(), offered_rule: None };
        let request = HostRequest { session_id: agent_session, ..self.make_request(RequestBody::Approval(approval)) };
        let response = self.forward_request(target, origin, request).await?;
        let ApprovalResponse { is_allowed, reason, .. } = serde_json::from_value(response)?;
        // A verdict has no field for the reason, so it reaches the session as a reply.
        if let Some(reason) = reason.filter(|_| !is_allowed) {
            let reply = ChatReply {
                key: random::generate_hex::<16>(),
                sender: origin.sender.clone(),
                chat_id: origin.chat_id.clone(),
                platform: target.platform.clone(),
                user: "approver".into(),
                user_id: String::new(),
                text: format!("The last permission request was denied: {reason}"),
                files: Vec::new(),
                target: RouteTarget::project(&self.project, Some(self.session_id)),
            };
            let (topic, body) = (RelayTopic::Reply(self.store.queue_id()), serde_json::to_string(&reply)?);
            self.store.relay_messages().insert_message(topic, reply.key, body).await?;
        }
        Ok(if is_allowed { Behavior::Allow } else { Behavior::Deny })
    }

    /// Returns the oldest reply from a chat, until [`Self::acknowledge_reply`] is called for it.
    pub async fn wait_for_reply(&self) -> ChatReply {
        self.wait_for_message(RelayTopic::Reply(self.store.queue_id())).await.1
    }

    /// Removes and returns the oldest request from a chat to stop a turn of this session.
    pub async fn take_stop_request(&self) -> Result<CommandRequest, StoreError> {
        let (key, request) = self.wait_for_message(RelayTopic::Stop(self.session_id)).await;
        self.store.relay_messages().delete_message(key).await.map(|()| request)
    }

    /// Returns the key and the body of the oldest message of `topic`.
    async fn wait_for_message<T: DeserializeOwned + Send>(&self, topic: RelayTopic) -> (String, T) {
        let (mut changes, mut backoff) = (self.store.subscribe_to_changes(), Backoff::for_local_errors());
        let mut last_invalid_id = 0;
        loop {
            match self.store.relay_messages().find_next(topic, last_invalid_id).await {
                Ok(Some(message)) => match serde_json::from_str(&message.body) {
                    Ok(body) => return (message.key, body),
                    Err(error) => {
                        tracing::warn!("Failed to parse a message from a chat; upgrade all Sluice binaries: {error}");
                        last_invalid_id = message.id;
                    }
                },
                Ok(None) => changes.changed().await,
                Err(_) => backoff.sleep().await,
            }
        }
    }

    /// Also deletes the reply's files.
    pub async fn acknowledge_reply(&self, reply: &ChatReply) -> Result<(), StoreError> {
        self.store.relay_messages().delete_message(reply.key.clone()).await?;
        reply.files.iter().for_each(|file| drop(std::fs::remove_file(self.state.inbox().join(&file.name))));
        Ok(())
    }

    fn make_request(&self, body: RequestBody) -> HostRequest {
        HostRequest {
            turn_id: random::generate_hex::<16>(),
            session_id: String::new(),
            chat_id: None,
            event_id: None,
            body,
        }
    }

    async fn wait_for_response(&self, key: String) -> Result<Value> {
        let (messages, mut changes) = (self.store.relay_messages(), self.store.subscribe_to_changes());
        loop {
            if let Some(body) = messages.find_body(key.clone()).await? {
                // After a failure, the row is pruned with the log.
                let _ = messages.delete_message(key).await;
                let response: RelayResponse = serde_json::from_str(&body).context("invalid response from the chat")?;
                return response.map_err(|message| anyhow!(message));
            }
            changes.changed().await;
        }
    }
}

/// Resolves only with an error, when no process of `platform` could show a prompt.
async fn monitor_receiver(target_store: &Store, platform: &str) -> Result<Value> {
    loop {
        tokio::time::sleep(RECEIVER_CHECK_INTERVAL).await;
        ensure!(
            target_store.processes().list_running().await?.iter().any(|process| process.is_receiver),
            "no sluice-{platform} process is running to show the prompt. Start one, such as `sluice-{platform} listen`"
        );
    }
}
