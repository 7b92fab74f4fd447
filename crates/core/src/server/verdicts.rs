//! Forwards verdicts from the store to the host.

use std::convert::Infallible;

use crate::mcp::Host;
use crate::store::Store;
use crate::sys::backoff::Backoff;

/// Sends `host` the verdicts for this session's prompts, regardless of which process received them.
pub(super) async fn forward_verdicts(store: &Store, host: &Host) -> Infallible {
    let mut changes = store.subscribe_to_changes();
    let mut backoff = Backoff::for_local_errors();
    loop {
        match store.verdicts().take_pending().await {
            Ok(verdicts) => {
                for verdict in verdicts {
                    host.send_verdict(&verdict).await;
                }
                changes.changed().await;
            }
            Err(_) => backoff.sleep().await,
        }
    }
}
