//! Opens the store and the channel runtime, and restarts their tasks when the database or the settings change.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use tokio::sync::watch;

use crate::channel::Channel;
use crate::delivery::Delivery;
use crate::delivery::receipts::Receipts;
use crate::delivery::turn_slots::TurnSlots;
use crate::mcp::Host;
use crate::mcp::message::ClientInfo;
use crate::model::health::{Health, HealthComponent};
use crate::model::ids::ProcessId;
use crate::model::process::Role;
use crate::server::options::ServeOptions;
use crate::server::receiver::run_receiver;
use crate::server::registration::Registrar;
use crate::server::runtime_state::RuntimeState;
use crate::server::suspension::monitor_suspensions;
use crate::server::verdicts::forward_verdicts;
use crate::state::StateDir;
use crate::state::access_file::wait_for_save;
use crate::state::env::Env;
use crate::state::lock::{self, LivenessLock, LockWaiter};
use crate::state::watcher::{ChangeSignals, watch_state_directory};
use crate::store::Store;
use crate::store::error::StoreError;
use crate::sys::backoff::Backoff;

/// An editor's save leaves the file empty or missing for a short time, so a change must last this long.
const SETTINGS_DEBOUNCE: Duration = Duration::from_millis(50);
/// After `run/` is deleted, the other processes get this long to lock their files again before they count as exited.
const RELOCK_GRACE_PERIOD: Duration = Duration::from_millis(250);

pub(super) struct Server {
    pub registrar: Registrar,
    pub runtime: watch::Sender<RuntimeState>,
    /// The number of the model's tool calls.
    pub tool_call_count: watch::Sender<usize>,
    /// Outlives the session's tasks, so that shutdown can record the last receipts.
    receipts: watch::Sender<Option<Arc<Receipts>>>,
    pub turn_slots: TurnSlots,
}

/// The resources that this process has open in the state directory.
struct StateHandles {
    process_id: ProcessId,
    store: Store,
    lock_waiter: LockWaiter,
    file_changes: watch::Receiver<()>,
    _watcher: Box<dyn notify::Watcher + Send>,
}

impl StateHandles {
    async fn open(state: &StateDir, process_id: ProcessId) -> Result<Self> {
        let (signals, (file_sender, file_changes)) = (ChangeSignals::default(), watch::channel(()));
        let store = Store::open(state, process_id, signals.clone()).await?;
        let _watcher = watch_state_directory(state, file_sender, signals)?;
        Ok(Self { process_id, store, lock_waiter: LockWaiter::default(), file_changes, _watcher })
    }
}

/// Creates the state directory and locks this process's file in it. The process keeps the ID of its `previous` lock, and
/// with that its name, chats and turns.
async fn acquire_liveness_lock(state: &StateDir, previous: Option<LivenessLock>) -> Result<LivenessLock> {
    let format_error = || format!("failed to write to {}", state.path().display());
    state.create()?;
    let Some(mut lock) = previous else { return LivenessLock::acquire(state).with_context(format_error) };
    if lock.is_lost() {
        let _previous_file = lock.reacquire().with_context(format_error)?;
        tokio::time::sleep(RELOCK_GRACE_PERIOD).await;
    }
    Ok(lock)
}

async fn wait_until_lock_lost(lock: &LivenessLock, store: &Store) {
    // The watcher signals a change of the store for every file in `run/`.
    let mut changes = store.subscribe_to_changes();
    while !lock.is_lost() {
        changes.changed().await;
    }
}

impl Server {
    pub fn new(channel: Arc<dyn Channel>, options: ServeOptions, state: StateDir) -> Self {
        let (runtime, tool_call_count, receipts, turn_slots) = Default::default();
        Self { registrar: Registrar::new(channel, options, state), runtime, tool_call_count, receipts, turn_slots }
    }

    /// Opens the state directory and the database. Reopens both when the database is deleted, replaced or corrupt, or
    /// when the lock files are deleted.
    pub async fn run_with_reopen(&self, host: Option<(&Host, &ClientInfo)>) -> Infallible {
        let (Registrar { health, state, .. }, mut backoff) = (&self.registrar, Backoff::for_local_errors());
        let mut previous_lock = None;
        loop {
            self.runtime.send_replace(RuntimeState::Starting);
            let open = async {
                let lock = acquire_liveness_lock(state, previous_lock.take()).await?;
                let handles = StateHandles::open(state, lock.id).await;
                anyhow::Ok((handles.inspect_err(|_| lock::remove_lock_file(state, lock.id))?, lock))
            };
            match open.await {
                Ok((handles, lock)) => {
                    health.clear(HealthComponent::Store);
                    tokio::select! {
                        never = self.run_session(&handles, host) => match never {},
                        never = publish_problems(health, &handles.store) => match never {},
                        () = handles.store.wait_until_invalidated() => {}
                        () = wait_until_lock_lost(&lock, &handles.store) => {
                            self.flush_receipts().await;
                            // `rm -r` fails if a file is created while it runs.
                            tokio::time::sleep(SETTINGS_DEBOUNCE).await;
                            backoff.reset();
                        }
                    }
                    previous_lock = Some(lock);
                }
                Err(error) => self.report_failure(HealthComponent::Store, &error),
            }
            backoff.sleep().await;
        }
    }

    pub async fn flush_receipts(&self) {
        let receipts = self.receipts.borrow().clone();
        if let Some(receipts) = receipts {
            receipts.flush_receipts().await;
        }
    }

    fn report_failure(&self, component: HealthComponent, error: &anyhow::Error) {
        self.registrar.health.report(component, error);
        self.runtime.send_replace(RuntimeState::Failed(format!("{error:#}")));
    }

    async fn run_session(&self, handles: &StateHandles, host: Option<(&Host, &ClientInfo)>) -> Infallible {
        let Some((host, client)) = host else { match self.run_with_reload(handles, None, None).await {} };
        let (store, tool_call_count) = (handles.store.clone(), self.tool_call_count.subscribe());
        let receipts =
            Arc::new(Receipts::new(host.clone(), store, tool_call_count.clone(), client.receipt_window.is_some()));
        self.receipts.send_replace(Some(receipts.clone()));
        let max_waiting = self.registrar.options.max_waiting.map(|limit| limit.get().into());
        let delivery = Delivery::new(host, &receipts, &self.turn_slots, client, max_waiting, tool_call_count);
        tokio::select! {
            never = self.run_with_reload(handles, Some((host, client)), Some(delivery)) => never,
            never = receipts.run_recorder(&self.registrar.health) => never,
            never = forward_verdicts(&handles.store, host) => never,
        }
    }

    /// Runs the channel runtime, and replaces it whenever the settings change.
    async fn run_with_reload(
        &self,
        handles: &StateHandles,
        host: Option<(&Host, &ClientInfo)>,
        mut delivery: Option<Delivery<'_>>,
    ) -> Infallible {
        let (registrar, store, mut backoff) = (&self.registrar, &handles.store, Backoff::for_local_errors());
        loop {
            let mut file_changes = handles.file_changes.clone();
            file_changes.mark_unchanged();
            let mut component = HealthComponent::Settings;
            let opened = async {
                let settings =
                    registrar.load_settings().inspect_err(|_| registrar.health.clear(HealthComponent::Options))?;
                registrar.health.clear(HealthComponent::Settings);
                component = HealthComponent::Options;
                let (context, backlog_end) = registrar.join_queue(settings, store, handles.process_id, host).await?;
                wait_for_save(&registrar.state).await;
                anyhow::Ok((registrar.channel.open(context.clone())?, context, backlog_end))
            }
            .await;
            match opened.inspect_err(|error| self.report_failure(component, error)) {
                Ok((runtime, context, backlog_end)) => {
                    let role = context.role;
                    self.runtime.send_replace(RuntimeState::Ready(runtime.clone(), context.store.clone()));
                    let deliver_events = async {
                        match delivery.as_mut().filter(|_| role == Role::Session) {
                            Some(delivery) => delivery.deliver_events(&*runtime, &context, backlog_end).await,
                            None => std::future::pending().await,
                        }
                    };
                    let receive = run_receiver(&runtime, &context, &handles.lock_waiter, file_changes.clone());
                    tokio::select! {
                        never = receive, if role != Role::Standby => match never {},
                        never = monitor_suspensions(&context), if role != Role::Standby => match never {},
                        never = deliver_events => match never {},
                        never = runtime.run_session_tasks(), if role == Role::Session => match never {},
                        () = self.wait_for_settings_change(&context.env, file_changes, store) => {}
                    }
                }
                Err(error) if error.is::<StoreError>() => backoff.sleep().await,
                Err(_) => {
                    registrar.register_standby(store).await;
                    let _ = file_changes.changed().await;
                }
            }
        }
    }

    async fn wait_for_settings_change(&self, current: &Env, mut file_changes: watch::Receiver<()>, store: &Store) {
        let has_changed = || Env::load(&self.registrar.state).map_or(true, |env| env != *current);
        while file_changes.changed().await.is_ok() {
            // Any read detects a deleted or replaced database.
            let _ = store.pending().get_last_sequence_number().await;
            if has_changed() {
                tokio::time::sleep(SETTINGS_DEBOUNCE).await;
                if has_changed() {
                    return;
                }
            }
        }
        std::future::pending().await
    }
}

async fn publish_problems(health: &Health, store: &Store) -> Infallible {
    let mut changes = health.subscribe_to_changes();
    let mut backoff = Backoff::for_local_errors();
    loop {
        match store.processes().set_problems(health.list_problems()).await {
            Ok(()) => drop(changes.changed().await),
            Err(_) => backoff.sleep().await,
        }
    }
}
