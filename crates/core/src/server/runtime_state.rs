//! The current channel runtime, for the tasks that outlive a reload of the settings.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::channel::ChannelRuntime;
use crate::store::QueueStore;

/// How long a replaced runtime may take to finish its requests. It exceeds the timeout of one request.
const REPLACED_RUNTIME_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone, Default)]
pub(super) enum RuntimeState {
    #[default]
    Starting,
    Ready(Arc<dyn ChannelRuntime>, QueueStore),
    Failed(String),
}

/// Resolves when the store is open and the settings are valid.
pub(super) async fn wait_until_ready(
    runtime_state: &watch::Receiver<RuntimeState>,
) -> (Arc<dyn ChannelRuntime>, QueueStore) {
    let mut runtime_state = runtime_state.clone();
    let ready =
        runtime_state.wait_for(|state| matches!(state, RuntimeState::Ready(..))).await.map(|state| state.clone());
    match ready {
        Ok(RuntimeState::Ready(runtime, store)) => (runtime, store),
        _ => std::future::pending().await,
    }
}

/// Runs the background tasks of each runtime until it is replaced.
pub(super) async fn run_background_tasks(mut runtime_state: watch::Receiver<RuntimeState>) -> Infallible {
    loop {
        let state = runtime_state.borrow_and_update().clone();
        let run_tasks = async {
            match &state {
                RuntimeState::Ready(runtime, _) => runtime.run_background_tasks().await,
                RuntimeState::Starting | RuntimeState::Failed(_) => std::future::pending().await,
            }
        };
        let wait_until_replaced = async {
            if runtime_state.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
            // An aborted request would be sent again. The timeout applies if the store cannot record its result.
            if let RuntimeState::Ready(runtime, _) = &state {
                let _ = tokio::time::timeout(REPLACED_RUNTIME_TIMEOUT, runtime.shut_down()).await;
            }
        };
        tokio::select! {
            never = run_tasks => return never,
            () = wait_until_replaced => {}
        }
    }
}
