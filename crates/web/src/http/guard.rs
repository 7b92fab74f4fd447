//! Rejects requests from other sites, and adds the security headers to every response.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::http::app::App;
use crate::http::error::{HttpError, HttpResult};
use crate::settings::ALLOWED_HOSTS_VARIABLE;

const SECURITY_HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub async fn guard_request(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let mut response = match validate_source(request.method(), request.headers(), &app.settings.allowed_hosts) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn validate_source(method: &Method, headers: &HeaderMap, allowed_hosts: &[String]) -> HttpResult<()> {
    let get_header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_tunnel =
        |authority: &Authority| allowed_hosts.iter().any(|host| authority.host().eq_ignore_ascii_case(host));
    // DNS rebinding needs a name that another site controls, so IP addresses are safe.
    let is_local = |authority: &Authority| {
        authority.host().eq_ignore_ascii_case("localhost")
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let host = get_header(header::HOST).and_then(|host| host.parse::<Authority>().ok());
    let Some(host) = host.filter(|host| is_local(host) || is_tunnel(host)) else {
        let message =
            format!("The Host header is not allowed. For a tunnel, add its host name to {ALLOWED_HOSTS_VARIABLE}");
        return Err(HttpError::new(StatusCode::FORBIDDEN, message));
    };
    // SameSite cookies do not separate ports, so the origin's must match. A tunnel may rewrite the Host header.
    let is_allowed = match get_header(header::ORIGIN) {
        None => method.is_safe(),
        Some(origin) => {
            let authority = origin.split_once("://").and_then(|(_, authority)| authority.parse::<Authority>().ok());
            let is_tunnel_origin = |authority: &Authority| {
                origin.starts_with("https://") && authority.port().is_none() && is_tunnel(authority)
            };
            authority.is_some_and(|origin| origin == host || (is_local(&host) && is_tunnel_origin(&origin)))
        }
    };
    is_allowed
        .then_some(())
        .ok_or_else(|| HttpError::new(StatusCode::FORBIDDEN, "The Origin header does not match this page"))
}
