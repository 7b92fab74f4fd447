//! Detached tasks, such as sending a notice.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Semaphore;

const MAX_TASKS: usize = 4096;

/// Spawns a bounded number of tasks and logs their errors. Clones share the bound.
#[derive(Clone)]
pub struct BackgroundTasks(Arc<Semaphore>);

impl Default for BackgroundTasks {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_TASKS)))
    }
}

impl BackgroundTasks {
    pub fn spawn(&self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let Ok(permit) = self.0.clone().try_acquire_owned() else {
            return tracing::warn!("A notice was not sent: {MAX_TASKS} background tasks are already pending");
        };
        tokio::spawn(async move {
            if let Err(error) = task.await {
                tracing::warn!("A notice was not sent: {error:#}");
            }
            drop(permit);
        });
    }
}
