//! The HTTP server of the receiving process.

mod activity;
pub mod app;
mod assets;
mod changes;
mod error;
mod guard;
mod messages;
mod session;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use sluice_core::chat::UpdateSink;
use sluice_core::store::Store;
use tokio::net::TcpListener;

use crate::database::connection::Database;
use crate::http::app::{App, Settings, connect_sink};
use crate::model::MAX_FILE_BYTES;

/// The files of a message, and its text.
const MAX_MESSAGE_BODY_BYTES: usize = MAX_FILE_BYTES as usize + (2 << 20);

pub async fn serve(settings: Settings, database: Database, sink: &dyn UpdateSink) -> Result<Infallible> {
    let address = settings.address;
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("failed to listen on {address} (--listen-port chooses another port)"))?;
    let (changes, _watcher) = database.watch_changes()?;
    database.set_listen_address(listener.local_addr()?).await?;
    let (sink_handle, forward_requests) = connect_sink(sink);
    let store = Store::open_or_create(&settings.state).await?;
    let app = Arc::new(App { settings, database, store, changes, sink: sink_handle });
    let router = Router::new()
        .route("/api/session", post(session::open_session))
        .route(
            "/api/messages",
            get(messages::list_messages)
                .post(messages::submit_message)
                .layer(DefaultBodyLimit::max(MAX_MESSAGE_BODY_BYTES)),
        )
        .route("/api/clicks", post(messages::submit_click))
        .route("/api/files/{id}", get(messages::get_file))
        .route("/api/changes", get(changes::stream_changes))
        .route("/api/states", get(activity::list_states))
        .route("/api/activity", get(activity::get_activity))
        .route("/api/activity/replay", post(activity::replay_event))
        .route("/api/activity/discard", post(activity::discard_event))
        .fallback(get(assets::get_asset))
        .layer(middleware::from_fn_with_state(app.clone(), guard::guard_request))
        .with_state(app);
    sink.mark_connected().await;
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::select! {
        _ = axum::serve(listener, router).into_future() => {}
        () = forward_requests => {}
    }
    bail!("the server on {address} stopped")
}
