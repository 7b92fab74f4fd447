//! A channel runtime's access to the host's side of the `sluice/host` extension.

use std::time::Duration;

use anyhow::{Context as _, Result};
use sluice_types::extension::{CAPABILITY, CommandRequest, CommandResponse};

use crate::mcp::Host;

/// Long enough for the host to start an agent.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// The default value is for a process whose host, if any, did not negotiate the extension.
#[derive(Clone, Default)]
pub struct HostHandle(Option<Host>);

impl HostHandle {
    /// `host` must have negotiated the extension.
    pub(crate) fn new(host: Host) -> Self {
        Self(Some(host))
    }

    pub fn supports_extension(&self) -> bool {
        self.0.is_some()
    }

    pub async fn send_command(&self, request: CommandRequest) -> Result<CommandResponse> {
        let host = self.0.as_ref().with_context(|| format!("the host does not support {CAPABILITY}"))?;
        tokio::time::timeout(COMMAND_TIMEOUT, host.send_command(&request))
            .await
            .with_context(|| format!("the host did not respond within {} seconds", COMMAND_TIMEOUT.as_secs()))?
    }
}
