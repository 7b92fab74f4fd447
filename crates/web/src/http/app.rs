//! The state that request handlers share, and their access to core.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use sluice_core::chat::{AdapterError, SenderRole, Update, UpdateSink};
use sluice_core::state::StateDir;
use sluice_core::state::access_file::wait_for_save;
use sluice_core::store::Store;
use tokio::sync::{mpsc, oneshot, watch};

use crate::database::connection::Database;

#[derive(Clone)]
pub struct Settings {
    pub state: StateDir,
    pub address: SocketAddr,
    pub allowed_hosts: Vec<String>,
    pub banner: Option<String>,
}

pub struct App {
    pub settings: Settings,
    pub database: Database,
    pub store: Store,
    pub changes: watch::Receiver<()>,
    pub sink: SinkHandle,
}

impl App {
    /// During a save, and shortly after a deletion, core still has the previous `access.json`, so this waits first.
    pub async fn get_role(&self, sender_id: &str) -> Result<Option<SenderRole>> {
        wait_for_save(&self.settings.state).await;
        self.sink.send_request(|response| SinkRequest::GetRole(sender_id.to_owned(), response)).await
    }
}

enum SinkRequest {
    GetRole(String, oneshot::Sender<Result<Option<SenderRole>, AdapterError>>),
    Submit(Update, oneshot::Sender<Result<Vec<String>, AdapterError>>),
    SetWarning(Option<String>),
}

/// Handlers run in their own tasks, so they cannot borrow the connection's [`UpdateSink`].
pub struct SinkHandle(mpsc::UnboundedSender<SinkRequest>);

/// Returns a handle, and the future that executes its requests.
pub fn connect_sink(sink: &dyn UpdateSink) -> (SinkHandle, impl Future<Output = ()>) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let requests = stream::poll_fn(move |context| receiver.poll_recv(context));
    let forward_requests = requests.for_each_concurrent(None, move |request| async move {
        match request {
            SinkRequest::GetRole(sender_id, response) => drop(response.send(sink.get_role(&sender_id))),
            SinkRequest::Submit(update, response) => drop(response.send(sink.submit(vec![update]).await)),
            SinkRequest::SetWarning(problem) => sink.set_warning(problem.as_deref()),
        }
    });
    (SinkHandle(sender), forward_requests)
}

impl SinkHandle {
    /// Returns once `update` is stored, with core's response if it is a button click.
    pub async fn submit(&self, update: Update) -> Result<Option<String>> {
        Ok(self.send_request(|response| SinkRequest::Submit(update, response)).await?.pop())
    }

    /// Shows `problem` in `status` and on standard error. `None` clears it.
    pub fn set_warning(&self, problem: Option<String>) {
        let _ = self.0.send(SinkRequest::SetWarning(problem));
    }

    async fn send_request<T>(
        &self,
        make_request: impl FnOnce(oneshot::Sender<Result<T, AdapterError>>) -> SinkRequest,
    ) -> Result<T> {
        let (sender, response) = oneshot::channel();
        let _ = self.0.send(make_request(sender));
        Ok(response.await.context("the server is restarting")??)
    }
}
