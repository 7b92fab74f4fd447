//! Keeps a stopped process from blocking the others.
//!
//! A stopped server can hold the receiver lock, the port and the database's write lock, so its peers resume it. A
//! stopped host is the user's decision: routing skips its session until it runs again. No notification exists for
//! either change, so both use a timer, which runs only while there are peers or while the host is stopped.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::channel::context::Context;
use crate::model::process::Role;
use crate::server::runtime_state::RuntimeState;
use crate::state::{StateDir, lock};
use crate::store::processes::ProcessEntry;
use crate::sys::backoff::Backoff;
use crate::sys::os;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn monitor_suspensions(context: &Context) -> Infallible {
    let entries = watch::Sender::new(Vec::new());
    tokio::select! {
        never = track_processes(context, &entries) => never,
        never = resume_stopped_peers(context, entries.subscribe()) => never,
        never = resume_own_session(context, entries.subscribe()) => never,
    }
}

/// The list is cached, because the store does not respond while a stopped process holds its write lock.
async fn track_processes(context: &Context, entries: &watch::Sender<Vec<ProcessEntry>>) -> Infallible {
    let (mut changes, mut backoff) = (context.store.subscribe_to_changes(), Backoff::for_local_errors());
    loop {
        match context.store.processes().list_entries().await {
            Ok(current) => {
                if *entries.borrow() != current {
                    entries.send_replace(current);
                }
                changes.changed().await;
            }
            Err(_) => backoff.sleep().await,
        }
    }
}

async fn resume_stopped_peers(context: &Context, mut entries: watch::Receiver<Vec<ProcessEntry>>) -> Infallible {
    loop {
        let mut peers = entries.borrow_and_update().clone();
        peers.retain(|peer| peer.id != context.process && lock::is_process_alive(&context.state, peer.id));
        peers.iter().for_each(|peer| lock::resume_if_stopped(&context.state, peer.id));
        if peers.iter().any(|peer| peer.role != Role::Standby) {
            sleep(POLL_INTERVAL).await;
        } else {
            let _ = entries.changed().await;
        }
    }
}

/// Until this process has joined its queue, it cannot list its peers, and any of them may block the store.
pub(super) async fn resume_peers_while_starting(
    state: &StateDir,
    mut runtime: watch::Receiver<RuntimeState>,
) -> Infallible {
    loop {
        let _ = runtime.wait_for(|runtime| matches!(runtime, RuntimeState::Starting)).await;
        lock::resume_stopped_processes(state);
        sleep(POLL_INTERVAL).await;
    }
}

async fn resume_own_session(context: &Context, mut entries: watch::Receiver<Vec<ProcessEntry>>) -> Infallible {
    loop {
        let own_entry = entries.borrow_and_update().iter().find(|entry| entry.id == context.process).cloned();
        match own_entry.filter(|entry| entry.is_suspended) {
            Some(entry) => {
                if !entry.host_pid.is_some_and(os::is_process_suspended) {
                    let _ = context.store.queue().resume_session().await;
                }
                sleep(POLL_INTERVAL).await;
            }
            None => _ = entries.changed().await,
        }
    }
}
