//! The server's resources that a channel runtime uses.

use tokio::sync::watch;

use crate::channel::host::HostHandle;
use crate::model::health::Health;
use crate::model::ids::{ProcessId, SequenceNumber};
use crate::model::process::Role;
use crate::state::StateDir;
use crate::state::env::Env;
use crate::state::limits::Limits;
use crate::store::QueueStore;

#[derive(Clone)]
pub struct Context {
    /// `--channel-name`, or the platform name.
    pub name: String,
    pub state: StateDir,
    pub env: Env,
    pub limits: Limits,
    pub health: Health,
    pub store: QueueStore,
    pub process: ProcessId,
    pub role: Role,
    pub host: HostHandle,
    /// The highest sequence number of the events that were written to the host.
    pub last_sent_sequence: watch::Sender<SequenceNumber>,
    /// Signals that the session has processed every event that was sent to it.
    pub session_idle: watch::Sender<()>,
}
