//! Applies the requests from a `--reply-to` chat to stop a turn.

use std::convert::Infallible;

use sluice_core::Context;
use sluice_core::relay::ChatRelay;
use sluice_core::sys::backoff::Backoff;

use super::hooks::HookHandler;

/// The end of the turn tells the chat the result.
pub async fn apply_stop_requests(context: &Context, relay: &ChatRelay, hooks: &HookHandler) -> Infallible {
    let mut backoff = Backoff::for_local_errors();
    loop {
        match relay.take_stop_request().await {
            Ok(request) if context.host.supports_extension() => {
                if let Err(error) = context.host.send_command(request).await {
                    tracing::warn!("Failed to stop a turn: {error:#}");
                }
            }
            Ok(request) => hooks.request_stop(&request.chat_id),
            Err(_) => backoff.sleep().await,
        }
    }
}
