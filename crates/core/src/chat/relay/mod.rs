//! The chat side of the relay (see [`crate::relay`]): processes the requests of other channels in the receiver, and
//! passes the users' stop requests and `replies` to them.

mod replies;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures_util::{FutureExt, StreamExt};
use sluice_types::extension::{CommandRequest, EndReason, HostRequest, RequestBody, TurnEvent};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::channel::{ChannelRuntime, Context};
use crate::chat::content::attachments::AttachmentFetcher;
use crate::chat::model::address::ChatAddress;
use crate::chat::outbound::origin::{make_virtual_address, split_origin};
use crate::chat::outbound::sender::MessageSender;
use crate::chat::turns::progress::reporter::ProgressReporter;
use crate::model::ids::{ProcessId, RelayOriginId};
use crate::model::relay::{RelayRequest, RelayResponse, RelaySource};
use crate::state::{StateDir, lock};
use crate::store::error::StoreError;
use crate::store::relay::{RelayMessage, RelayTopic};
use crate::store::{QueueStore, Store};
use crate::sys::backoff::Backoff;
use crate::sys::random;

/// How often the source of a running turn or an open prompt is checked for having exited or cancelled it.
const SOURCE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct RelayServer {
    channel_name: String,
    store: QueueStore,
    sender: Arc<MessageSender>,
    reporter: Arc<ProgressReporter>,
    attachments: Arc<AttachmentFetcher>,
}

/// A request that needs a response, and the key of its row.
type OpenRequest = (String, RelayRequest);

impl RelayServer {
    pub fn new(
        context: &Context,
        sender: Arc<MessageSender>,
        reporter: Arc<ProgressReporter>,
        attachments: Arc<AttachmentFetcher>,
    ) -> Self {
        Self { channel_name: context.name.clone(), store: context.store.clone(), sender, reporter, attachments }
    }

    /// Passes each request to `runtime`: turn events in order, and prompts concurrently. A request is deleted only after
    /// it is processed, so the next receiver repeats it after a crash.
    pub async fn serve_requests(&self, runtime: &dyn ChannelRuntime) -> Infallible {
        let (prompt_sender, mut prompts) = mpsc::unbounded_channel();
        let serve_prompts = futures_util::stream::poll_fn(|context| prompts.poll_recv(context))
            .for_each_concurrent(None, |request| self.serve_prompt(runtime, request))
            .boxed();
        tokio::join!(self.read_requests(runtime, prompt_sender), serve_prompts).0
    }

    async fn read_requests(
        &self,
        runtime: &dyn ChannelRuntime,
        prompts: mpsc::UnboundedSender<OpenRequest>,
    ) -> Infallible {
        let (mut changes, mut backoff) = (self.store.subscribe_to_changes(), Backoff::for_local_errors());
        let (mut last_id, mut running_turns) = (0, HashMap::<String, RelayRequest>::new());
        loop {
            // Checked before the read, so that the last requests of an exited source are processed first.
            let orphaned_turn = running_turns.values().find(|turn| !is_source_alive(&turn.source)).cloned();
            let result =
                match (self.store.relay_messages().find_next(RelayTopic::Request, last_id).await, orphaned_turn) {
                    (Ok(Some(message)), _) => self
                        .process_message(runtime, &message, &prompts, &mut running_turns)
                        .await
                        .map(|()| last_id = message.id),
                    (Ok(None), Some(mut turn)) => {
                        let reason = EndReason::Interrupted("its session ended".into());
                        turn.request.body = RequestBody::Event(TurnEvent::Ended { reason, text: String::new() });
                        self.process_event(runtime, turn, &mut running_turns).await
                    }
                    (Ok(None), None) => {
                        tokio::select! {
                            () = changes.changed() => {}
                            () = sleep(SOURCE_CHECK_INTERVAL), if !running_turns.is_empty() => {}
                        }
                        Ok(())
                    }
                    (Err(error), _) => Err(error),
                };
            if result.is_ok() { backoff.reset() } else { backoff.sleep().await }
        }
    }

    async fn process_message(
        &self,
        runtime: &dyn ChannelRuntime,
        message: &RelayMessage,
        prompts: &mpsc::UnboundedSender<OpenRequest>,
        running_turns: &mut HashMap<String, RelayRequest>,
    ) -> Result<(), StoreError> {
        match serde_json::from_str::<RelayRequest>(&message.body) {
            Ok(relayed) if matches!(relayed.request.body, RequestBody::Event(_)) => {
                self.process_event(runtime, relayed, running_turns).await?;
                return self.store.relay_messages().delete_message(message.key.clone()).await;
            }
            Ok(relayed) => drop(prompts.send((message.key.clone(), relayed))),
            // The row remains for a receiver that can parse it.
            Err(error) => tracing::warn!("Failed to parse a relayed request; upgrade all Sluice binaries: {error}"),
        }
        Ok(())
    }

    /// Fails only if repeating the call may help.
    async fn process_event(
        &self,
        runtime: &dyn ChannelRuntime,
        relayed: RelayRequest,
        running_turns: &mut HashMap<String, RelayRequest>,
    ) -> Result<(), StoreError> {
        if let Err(error) = runtime.handle_host_request(self.localize_request(&relayed).await?).await {
            if let Some(error) = error.chain().find_map(|cause| cause.downcast_ref::<StoreError>()) {
                return Err(error.clone());
            }
            tracing::warn!("Failed to show a relayed turn: {error:#}");
        }
        let turn_id = relayed.request.turn_id.clone();
        match relayed.request.body {
            RequestBody::Event(TurnEvent::Started) => drop(running_turns.insert(turn_id, relayed)),
            RequestBody::Event(TurnEvent::Ended { .. }) => drop(running_turns.remove(&turn_id)),
            _ => {}
        }
        Ok(())
    }

    /// Replaces the request's IDs, which refer to the source's store, with the virtual address of its conversation.
    async fn localize_request(&self, relayed: &RelayRequest) -> Result<HostRequest, StoreError> {
        let target = ChatAddress::parse(&relayed.target_chat_id);
        let origin = self.store.relay_origins().save_origin(target.to_string(), relayed.source.clone()).await?;
        let chat_id = make_virtual_address(&target, origin, relayed.source.session).to_string();
        Ok(HostRequest { chat_id: Some(chat_id), event_id: None, ..relayed.request.clone() })
    }

    async fn serve_prompt(&self, runtime: &dyn ChannelRuntime, (key, relayed): OpenRequest) {
        let (source, messages) = (&relayed.source, self.store.relay_messages());
        let respond = async {
            let result = async { runtime.handle_host_request(self.localize_request(&relayed).await?).await }.await;
            let response: RelayResponse = result.map_err(|error| format!("{error:#}"));
            let (topic, body) = (RelayTopic::Response(source.session), serde_json::json!(response).to_string());
            let mut backoff = Backoff::for_local_errors();
            while write_to_source(source, topic, key.clone(), body.clone()).await.is_err() {
                backoff.sleep().await;
            }
        };
        let is_cancelled =
            async || !is_source_alive(source) || matches!(messages.find_body(key.clone()).await, Ok(None));
        let mut respond = std::pin::pin!(respond);
        while !is_cancelled().await && timeout(SOURCE_CHECK_INTERVAL, &mut respond).await.is_err() {}
        // After a failure, the source deletes the row.
        let _ = messages.delete_message(key.clone()).await;
    }

    /// Returns the source of the running turn whose Stop button has `turn_key`, if that turn is relayed.
    pub(crate) async fn find_turn_source(&self, turn_key: &str) -> Result<Option<RelaySource>, StoreError> {
        match self.reporter.find_chat(turn_key).and_then(|address| split_origin(&address).1) {
            Some(origin) => self.load_source(origin).await,
            None => Ok(None),
        }
    }

    pub(crate) fn has_running_turn(&self, origin: RelayOriginId) -> bool {
        self.reporter.chats_by_turn_key.lock().values().any(|address| split_origin(address).1 == Some(origin))
    }

    async fn load_source(&self, origin: RelayOriginId) -> Result<Option<RelaySource>, StoreError> {
        Ok(self.store.relay_origins().find_origin(origin).await?.map(|origin| origin.source))
    }
}

/// Asks the session of `source` to stop the running turn of its conversation.
pub(crate) async fn request_stop(source: &RelaySource, sender_id: &str) -> Result<()> {
    let request = CommandRequest {
        chat_id: source.origin.chat_id.clone(),
        sender_id: sender_id.into(),
        is_direct: false,
        name: "stop".into(),
        arguments: String::new(),
    };
    let (topic, body) = (RelayTopic::Stop(source.session), serde_json::to_string(&request)?);
    write_to_source(source, topic, random::generate_hex::<16>(), body).await.map(drop)
}

fn is_source_alive(source: &RelaySource) -> bool {
    is_process_alive(source, source.session)
}

fn is_process_alive(source: &RelaySource, id: ProcessId) -> bool {
    lock::is_process_alive(&StateDir::from_path(&source.state_directory), id)
}

/// Returns the source's store.
async fn write_to_source(source: &RelaySource, topic: RelayTopic, key: String, body: String) -> Result<Store> {
    let store = Store::open_existing(&StateDir::from_path(&source.state_directory)).await?;
    let store = store.context("the store does not exist")?;
    store.relay_messages().insert_message(topic, key, body).await?;
    Ok(store)
}
