//! An operation for the worker thread, and the channel for its result.

use tokio::sync::oneshot;

use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    Read,
    Write,
    /// A write that is not latency-sensitive. It is delayed briefly, to share the commit of another write.
    DeferredWrite,
}

pub struct Job {
    pub kind: JobKind,
    operation: Box<dyn Operation>,
}

impl Job {
    pub fn new<T: Send + 'static>(
        kind: JobKind,
        function: impl FnOnce(&mut Tx) -> SqlResult<T> + Send + 'static,
        result_sender: oneshot::Sender<Result<T>>,
    ) -> Self {
        Self { kind, operation: Box::new(TypedOperation { function: Some(function), value: None, result_sender }) }
    }

    pub fn run(&mut self, tx: &mut Tx) -> SqlResult<()> {
        self.operation.run(tx)
    }

    /// Sends the operation's value to the caller, or the error of its transaction.
    pub fn complete(self, result: Result<()>) {
        self.operation.complete(result);
    }
}

/// Erases the types of a [`TypedOperation`].
trait Operation: Send {
    fn run(&mut self, tx: &mut Tx) -> SqlResult<()>;
    fn complete(self: Box<Self>, result: Result<()>);
}

struct TypedOperation<F, T> {
    function: Option<F>,
    value: Option<T>,
    result_sender: oneshot::Sender<Result<T>>,
}

impl<F: FnOnce(&mut Tx) -> SqlResult<T> + Send, T: Send> Operation for TypedOperation<F, T> {
    fn run(&mut self, tx: &mut Tx) -> SqlResult<()> {
        self.value = self.function.take().map(|function| function(tx)).transpose()?;
        Ok(())
    }

    fn complete(self: Box<Self>, result: Result<()>) {
        if let Some(result) = result.and(Ok(self.value)).transpose() {
            let _ = self.result_sender.send(result);
        }
    }
}
