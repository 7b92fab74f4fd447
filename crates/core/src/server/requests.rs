//! Dispatches the host's requests to the channel runtime.

use std::convert::Infallible;

use anyhow::anyhow;
use tokio::sync::{mpsc, watch};

use crate::mcp::message::Request;
use crate::server::host_turns::HostRequestDispatcher;
use crate::server::runtime_state::RuntimeState;

/// Starts a task for each request in arrival order, so that no request blocks another.
pub(super) async fn dispatch_requests(
    mut requests: mpsc::UnboundedReceiver<Request>,
    mut runtime_state: watch::Receiver<RuntimeState>,
    mut host_requests: HostRequestDispatcher,
    tool_call_count: &watch::Sender<usize>,
) -> Infallible {
    while let Some(request) = requests.recv().await {
        // A hook blocks its session, so it does not wait for startup.
        let is_hook = matches!(&request, Request::CallTool(call, _) if call.is_from_hook());
        let started = runtime_state.wait_for(|state| is_hook || !matches!(state, RuntimeState::Starting));
        let Ok(state) = started.await.map(|state| state.clone()) else { break };
        match (request, state) {
            (Request::CallTool(call, mut responder), RuntimeState::Ready(runtime, _)) => {
                if !is_hook {
                    tool_call_count.send_modify(|count| *count += 1);
                }
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        result = runtime.call_tool(call) => drop(responder.send(result)),
                        () = responder.closed() => {}
                    }
                });
            }
            (Request::Permission(request), RuntimeState::Ready(runtime, store)) => {
                tokio::spawn(async move {
                    let relay = async {
                        let prompt_id = store.prompts().open_permission(request.request_id.clone()).await?;
                        runtime.request_permission(prompt_id, request).await
                    };
                    if let Err(error) = relay.await {
                        tracing::warn!("A permission prompt is only in the terminal: {error:#}");
                    }
                });
            }
            (Request::CallTool(_, responder), RuntimeState::Failed(message)) if !is_hook => {
                drop(responder.send(Err(anyhow!(message))));
            }
            // The host would display a hook's error on every tool call.
            (Request::CallTool(_, responder), _) => drop(responder.send(Ok(String::new()))),
            (Request::Permission(_), _) => {}
            (Request::Host(request, responder), _) => host_requests.dispatch_request(*request, responder),
        }
    }
    std::future::pending().await
}
