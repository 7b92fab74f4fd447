//! The connection to an ACP agent, and the dispatch of the agent's messages.

use std::sync::Arc;

use agent_client_protocol::v1::schema::{CreateElicitationRequest, RequestPermissionRequest, SessionNotification};
use agent_client_protocol::v1::{ConnectionTo, Responder};
use agent_client_protocol::{
    Agent, Channel, Client, Error, TransportFrame, UntypedMessage, is_connection_terminated,
    is_incoming_transport_closed, on_receive_notification, on_receive_request,
};
use serde::Deserialize;
use serde_json::Value;
use sluice_types::json::replace_lone_surrogates;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::oneshot;

use super::state::SessionState;
use super::{elicitation, permission};
use crate::limits::MAX_AGENT_FRAME_BYTES;
use crate::lines::LineReader;
use crate::transcript::print_status;

/// Passes the connection to `sender`, and returns when the agent's stdout closes.
pub async fn serve_connection(
    state: Arc<SessionState>,
    sender: oneshot::Sender<ConnectionTo<Agent>>,
    stdin: ChildStdin,
    stdout: ChildStdout,
) {
    let (update_state, request_state) = (state.clone(), state.clone());
    let (library_channel, pipe_channel) = Channel::duplex();
    // The handlers take every message, because the library would otherwise keep unhandled ones for a later handler.
    let connection = Client
        .v1()
        .on_receive_notification(
            async move |message: UntypedMessage, _: ConnectionTo<Agent>| {
                if message.method() == "session/update"
                    && let Ok(notification) = SessionNotification::deserialize(message.params())
                {
                    update_state.handle_update(notification.update);
                }
                Ok(())
            },
            on_receive_notification!(),
        )
        .on_receive_request(
            async move |message: UntypedMessage, responder: Responder, _: ConnectionTo<Agent>| {
                // A handler blocks the dispatch of later messages.
                tokio::spawn(answer_request(request_state.clone(), message, responder));
                Ok(())
            },
            on_receive_request!(),
        )
        .connect_with(library_channel, async |connection: ConnectionTo<Agent>| {
            let _ = sender.send(connection.clone());
            connection.incoming_closed().await;
            Ok(())
        });
    tokio::select! {
        _ = connection => {}
        // The library may not have dispatched the last frames yet, so only it ends the connection.
        () = async { copy_frames(pipe_channel, stdin, stdout).await; std::future::pending().await } => {}
        () = state.report_unprompted_text() => {}
    }
}

/// Replaces the library's byte transport, which keeps 12 KB for each agent and accepts a line of any length.
async fn copy_frames(channel: Channel, mut stdin: ChildStdin, stdout: ChildStdout) {
    let (mut outgoing, incoming) = channel.into_parts();
    let write_frames = async move {
        while let Ok(frame) = outgoing.recv().await {
            let Ok(line) = frame.to_json() else { continue };
            // After a write error, the agent's exit closes its stdout.
            let _ = stdin.write_all((line + "\n").as_bytes()).await;
        }
    };
    let read_frames = async move {
        let mut lines = LineReader::new(stdout, MAX_AGENT_FRAME_BYTES);
        while let Some(line) = lines.read_line().await {
            match line.to_str() {
                Ok(line) => drop(incoming.unbounded_send(TransportFrame::parse_json(&replace_lone_surrogates(line)))),
                Err(error) => print_status!("Ignored an invalid line from the agent: {error}"),
            }
        }
    };
    tokio::join!(write_frames, read_frames);
}

async fn answer_request(state: Arc<SessionState>, message: UntypedMessage, responder: Responder) {
    let response = async {
        match message.method() {
            "session/request_permission" => {
                let request =
                    RequestPermissionRequest::deserialize(message.params()).map_err(|_| Error::invalid_params())?;
                Ok(permission::answer_permission_request(&state, request).await)
            }
            "elicitation/create" => {
                CreateElicitationRequest::deserialize(message.params()).map_err(|_| Error::invalid_params())?;
                Ok(elicitation::answer_form(&state.reporter, message.params()).await)
            }
            _ => Err::<Value, _>(Error::method_not_found()),
        }
    };
    let result = responder.cancellation().run_until_cancelled(response).await;
    let _ = responder.respond_with_result(result);
}

pub fn is_disconnection(error: &Error) -> bool {
    is_incoming_transport_closed(error) || is_connection_terminated(error)
}

/// An agent often has only `Internal error` in `message`, and the cause in `data`.
pub fn format_error(error: &Error) -> String {
    let data = error.data.as_ref().unwrap_or(&Value::Null);
    match [data, &data["details"], &data["message"]].into_iter().find_map(Value::as_str) {
        Some(cause) => format!("{}: {cause}", error.message),
        None => error.message.clone(),
    }
}
