//! `POST /hook/NAME`: verifies, translates and stores a delivery, and responds within one second.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use sluice_core::model::origin::{Origin, RejectedEvent, RejectionCode, RejectionReason};
use sluice_core::model::time::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::bearer;
use super::connections::Connection;
use super::state::AppState;
use crate::auth::credentials::Credential;
use crate::auth::senders::Sender;
use crate::auth::verify::PresentedCredential;
use crate::body::{BufferedBody, ContentEncoding, MemoryPermit, SMALL_BODY_BYTES, run_by_size};
use crate::rejection::{Rejection, close_connection, make_json_response};
use crate::scheme::Scheme;
use crate::translate::{Delivery, TranslateOutcome, Translation};

/// Measured from the end of the body. Sentry's timeout is one second, including network latency.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(800);

pub async fn handle_request(State(app): State<Arc<AppState>>, Path(name): Path<String>, request: Request) -> Response {
    let (name, credential) = match app.load_senders().await.map(|senders| senders.find_named_sender(&name)) {
        Ok(Some(named_sender)) => named_sender,
        Ok(None) => {
            let reason = RejectionReason::new(RejectionCode::UnknownPath, "no sender has this path");
            let rejection = Rejection::unauthorized(reason).with_detail("`sluice-webhook access` lists the senders");
            return app.reject_request(None, rejection);
        }
        Err(rejection) => return app.reject_request(None, rejection),
    };
    let sender_path = Some(format!("/hook/{name}"));
    if credential.scheme == Scheme::Bearer {
        return match app.authenticate_request(request.headers()).await {
            Ok(sender) if sender.name() == name => bearer::handle_authenticated_request(&app, &sender, request).await,
            Ok(_) => app.reject_request(sender_path, Rejection::invalid_credential("invalid token for this sender")),
            Err(rejection) => app.reject_request(sender_path, rejection),
        };
    }
    match verify_request(&app, &name, credential, request).await {
        Ok((delivery, permit, deadline)) => store_with_deadline(app, delivery, permit, deadline).await,
        Err(rejection) => app.reject_request(sender_path, rejection),
    }
}

async fn verify_request(
    app: &AppState,
    name: &str,
    credential: Arc<Credential>,
    request: Request,
) -> Result<(Delivery, MemoryPermit, Instant), Rejection> {
    let (head, body) = request.into_parts();
    let now = Timestamp::now();
    let presented = PresentedCredential::from_headers(&credential, &head.headers, now)?;
    let encoding = ContentEncoding::from_headers(&head.headers)?;
    let has_token = matches!(presented, PresentedCredential::ValidToken);
    let limiter = if has_token { &app.authenticated_memory } else { &app.unverified_memory };
    let BufferedBody { bytes, permit } = limiter.try_read_body(body).await?;
    let deadline = Instant::now() + RESPONSE_TIMEOUT;
    let expected = credential.clone();
    let mut verified =
        app.body_processor.process_body(bytes, move |bytes| presented.verify_body(&expected, bytes, now)).await?;
    let body = BufferedBody { bytes: std::mem::take(&mut verified.body), permit };
    let BufferedBody { bytes, permit } = app.body_processor.decode_body(body, encoding).await?;
    verified.body = bytes;
    let sender = Sender::from_verified_body(name, &credential, &verified);
    Ok((Delivery { sender, credential, head, verified }, permit, deadline))
}

/// Storing continues after `deadline`, since GitHub never retries. Another provider's retry is then a duplicate.
async fn store_with_deadline(
    app: Arc<AppState>,
    delivery: Delivery,
    memory_permit: MemoryPermit,
    deadline: Instant,
) -> Response {
    let origin = delivery.sender.origin();
    let _pin = delivery.head.extensions.get().map(Connection::pin);
    let Ok(delivery_permit) = app.delivery_permits.clone().try_acquire_owned() else {
        return app.log_rejection(origin, Rejection::unavailable("too many concurrent deliveries")).into_response();
    };
    let task = tokio::spawn(async move {
        let _permits = (delivery_permit, memory_permit);
        let result = store_delivery(&app, &origin, delivery).await;
        result.unwrap_or_else(|rejection| app.log_rejection(origin, rejection).into_response())
    });
    match timeout_at(deadline, task).await {
        Ok(Ok(response)) => response,
        Ok(Err(_)) => close_connection(Rejection::shutting_down()),
        Err(_) => Rejection::unavailable("the event is not stored yet").into_response(),
    }
}

async fn store_delivery(app: &Arc<AppState>, origin: &Origin, delivery: Delivery) -> Result<Response, Rejection> {
    app.authorize_sender(&delivery.sender).await?;
    let (sender, scheme) = (delivery.sender.clone(), delivery.credential.scheme);
    let Translation { outcome, is_slash_command } = {
        let length = delivery.verified.body.len();
        let _permit = app.translation_permits.acquire_many(if length > SMALL_BODY_BYTES { 4 } else { 1 }).await;
        let parsed = run_by_size(length, || delivery.parse_body()).await?;
        let (run, app) = (app.translator.resolve_run(&parsed).await, app.clone());
        run_by_size(length, move || app.translator.translate_delivery(parsed, run)).await?
    };
    let (response, notice) = match outcome {
        TranslateOutcome::Challenge(challenge) => {
            return Ok(make_json_response(json!({ "challenge": challenge }).to_string()));
        }
        TranslateOutcome::Event(event) => (app.submit_event(&sender, *event).await?, "Forwarded to the session."),
        TranslateOutcome::Filtered { reason, user } => {
            let response = make_json_response(json!({ "ok": true, "filtered": reason.message }).to_string());
            app.sink.record_rejection(RejectedEvent { origin: origin.clone(), name: user, reason });
            (response, "Not forwarded. The app's administrator can see the reason.")
        }
    };
    Ok(match scheme {
        _ if is_slash_command => {
            make_json_response(json!({ "response_type": "ephemeral", "text": notice }).to_string())
        }
        // Slack would post a response body in the channel, or interpret it as a modal's response action.
        Scheme::Slack => StatusCode::OK.into_response(),
        _ => response,
    })
}
