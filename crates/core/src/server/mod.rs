//! The server process: startup, the handshake and shutdown.
//!
//! Only the host or a signal ends the process. Every other failure is reported and retried.

mod host_turns;
mod lifecycle;
pub mod options;
mod receiver;
mod registration;
mod requests;
mod runtime_state;
mod suspension;
mod verdicts;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures_util::future::LocalBoxFuture;
use tokio::time::{sleep, timeout};

use crate::channel::Channel;
use crate::mcp::Host;
use crate::server::host_turns::HostRequestDispatcher;
use crate::server::lifecycle::Server;
use crate::server::options::ServeOptions;
use crate::server::runtime_state::{RuntimeState, run_background_tasks};
use crate::server::suspension::resume_peers_while_starting;
use crate::state::StateDir;
use crate::state::env::Env;
use crate::sys::os;

/// After this time without a handshake, the process acts as a listener until the handshake completes.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(500);
/// Claude Code sends SIGKILL 500 ms after SIGINT.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(400);

/// Runs `serve`, or `listen` if `with_host` is false. The future is boxed so that it is compiled only in this crate.
pub(crate) fn run_server(
    channel: Arc<dyn Channel>,
    options: ServeOptions,
    state: StateDir,
    with_host: bool,
) -> LocalBoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let stop_signal = os::listen_for_stop_signal().context("failed to listen for signals")?;
        // An invalid setting is reported when the settings are loaded again, after the handshake.
        let defaults = Env::load(&state).and_then(|env| ServeOptions::from_settings(&env, channel.get_platform_name()));
        let server = Server::new(channel, options.with_defaults(defaults.unwrap_or_default()), state);
        let serve = async {
            if with_host {
                return serve_host(&server, stop_signal).await;
            }
            let mut listener = pin!(server.run_with_reopen(None));
            tokio::select! {
                never = &mut listener => match never {},
                () = stop_signal => shut_down(&server).await,
            }
            Ok(())
        };
        tokio::select! {
            result = serve => result,
            never = resume_peers_while_starting(&server.registrar.state, server.runtime.subscribe()) => match never {},
            never = run_background_tasks(server.runtime.subscribe()) => match never {},
        }
    })
}

async fn serve_host(server: &Server, stop_signal: impl Future<Output = ()>) -> Result<()> {
    let (registrar, options) = (&server.registrar, &server.registrar.options);
    let mut server_info = registrar.channel.get_server_info(&registrar.state);
    if let Some(instructions) = &options.instructions {
        server_info.instructions.clone_from(instructions);
    }
    let (host, requests, connection) = Host::attach(registrar.get_channel_name(), server_info, options.debug_protocol)
        .context("failed to serve on stdio")?;
    let session = async {
        let client = tokio::select! {
            client = host.wait_for_client_info() => client,
            never = async { sleep(HANDSHAKE_TIMEOUT).await; server.run_with_reopen(None).await } => match never {},
        };
        // A signal to the host's group no longer reaches this process, which exits when stdin closes.
        os::leave_process_group();
        server.run_with_reopen(Some((&host, &client))).await
    };
    let host_requests =
        HostRequestDispatcher::new(server.runtime.subscribe(), server.turn_slots.clone(), registrar.health.clone());
    let dispatch_requests =
        requests::dispatch_requests(requests, server.runtime.subscribe(), host_requests, &server.tool_call_count);
    // During shutdown, `session` is suspended but not dropped: it sends nothing, and its events are not rerouted.
    let mut session = pin!(session);
    tokio::select! {
        never = &mut session => match never {},
        never = dispatch_requests => match never {},
        () = connection => {}
        () = stop_signal => {}
    }
    shut_down(server).await;
    Ok(())
}

async fn shut_down(server: &Server) {
    let state = server.runtime.borrow().clone();
    let shut_down_runtime = async {
        if let RuntimeState::Ready(runtime, _) = state {
            runtime.shut_down().await;
        }
    };
    let _ = timeout(SHUTDOWN_TIMEOUT, async { tokio::join!(server.flush_receipts(), shut_down_runtime) }).await;
}
