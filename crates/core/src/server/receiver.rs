//! The receiver: the one process of a queue that receives from the platform. It also detects sessions that exit.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;

use crate::channel::context::Context;
use crate::channel::sink::EventSink;
use crate::channel::{ChannelRuntime, ReceiveError};
use crate::model::health::HealthComponent;
use crate::server::host_turns::end_orphaned_turns;
use crate::state::lock::{self, LockWaiter};
use crate::sys::backoff::Backoff;

/// Waits for the receiver lock, then receives until the future is dropped.
pub(super) async fn run_receiver(
    runtime: &Arc<dyn ChannelRuntime>,
    context: &Context,
    lock_waiter: &LockWaiter,
    file_changes: watch::Receiver<()>,
) -> Infallible {
    let mut backoff = Backoff::for_local_errors();
    context.health.clear(HealthComponent::Receiving);
    context.health.clear(HealthComponent::Platform);
    let _receiver_lock = loop {
        let acquire_lock = async {
            let lock = lock_waiter.acquire_receiver_lock(&context.state, context.store.queue_id()).await?;
            context.store.queue().register_receiver().await?;
            anyhow::Ok(lock)
        };
        match acquire_lock.await.map_err(|error| error.context("failed to become the receiver")) {
            Ok(lock) => break lock,
            Err(error) => context.health.report(HealthComponent::Receiving, error),
        }
        backoff.sleep().await;
    };
    let sink_runtime = runtime.clone();
    let (sink, commit_events) = EventSink::new(context.clone(), Arc::new(move || sink_runtime.get_authorizer()));
    let prune_history = async {
        let _ = context.store.history().prune(context.limits).await;
        std::future::pending().await
    };
    let coalescing = context.store.coalescing();
    tokio::select! {
        biased;
        never = receive_with_retry(&**runtime, context, sink, file_changes) => never,
        never = commit_events => never,
        never = monitor_sessions(context, lock_waiter) => never,
        never = end_orphaned_turns(&**runtime, &context.store) => never,
        never = coalescing.release_held_events() => never,
        never = runtime.run_receiver_tasks() => never,
        never = prune_history => never,
    }
}

async fn receive_with_retry(
    runtime: &dyn ChannelRuntime,
    context: &Context,
    sink: EventSink,
    mut file_changes: watch::Receiver<()>,
) -> Infallible {
    loop {
        file_changes.mark_unchanged();
        // Without access rules, messages from authorized senders would be acknowledged and then rejected.
        let retry_delay = if runtime.get_authorizer().is_ok() {
            let ReceiveError { error, retry_delay } = runtime.receive(sink.clone()).await;
            context.health.report(HealthComponent::Receiving, error);
            let _ = context.store.processes().set_receiving(None, None).await;
            retry_delay
        } else {
            None
        };
        match retry_delay {
            Some(delay) => tokio::time::sleep(delay).await,
            None => drop(file_changes.changed().await),
        }
    }
}

/// Waits on the liveness lock of every other session, and reroutes the events of a session that exits.
async fn monitor_sessions(context: &Context, lock_waiter: &LockWaiter) -> Infallible {
    let mut changes = context.store.subscribe_to_changes();
    let mut monitored_ids = HashSet::from([context.process]);
    let mut exits = FuturesUnordered::new();
    let mut backoff = Backoff::for_local_errors();
    loop {
        let Ok(sessions) = context.store.queue().list_sessions().await else {
            backoff.sleep().await;
            continue;
        };
        for id in sessions.into_iter().map(|session| session.id).filter(|&id| monitored_ids.insert(id)) {
            exits.push(async move {
                lock_waiter.wait_for_exit(&context.state, id).await;
                id
            });
        }
        tokio::select! {
            () = changes.changed() => {}
            Some(id) = exits.next() => {
                monitored_ids.remove(&id);
                if context.store.processes().remove_dead().await.is_err() || lock::is_process_alive(&context.state, id) {
                    backoff.sleep().await;
                }
            }
        }
    }
}
