//! Maps paths, with or without a trailing slash, to handlers.

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};

use super::state::AppState;
use super::{bearer, event_stream, signed_delivery};
use crate::rejection::{Rejection, close_connection, make_json_response};

pub fn build_router(app: AppState) -> Router {
    let list_endpoints = |status| async move {
        let message = "the endpoints are POST /, POST /hook/NAME, GET /events and GET /healthz";
        close_connection(Rejection::new(status, message))
    };
    let routes = [
        ("/", post(bearer::handle_request)),
        ("/hook/{name}", post(signed_delivery::handle_request)),
        ("/events", get(event_stream::handle_request)),
        ("/healthz", get(async || close_connection(make_json_response(r#"{"ok":true}"#.into())))),
    ];
    routes
        .into_iter()
        .fold(Router::new(), |router, (path, handler)| {
            router.route(&format!("{path}/"), handler.clone()).route(path, handler)
        })
        .method_not_allowed_fallback(move || list_endpoints(StatusCode::METHOD_NOT_ALLOWED))
        .fallback(move || list_endpoints(StatusCode::NOT_FOUND))
        .with_state(Arc::new(app))
}
