//! Reads credentials from request headers.

use std::borrow::Cow;

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::rejection::Rejection;

/// Returns the trimmed value of the header `name`, unless it is blank or not UTF-8.
pub fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(str::from_utf8(headers.get(name)?.as_bytes()).ok()?.trim()).filter(|value| !value.is_empty())
}

/// Returns the bearer token, or the Basic password for any user name.
pub fn parse_authorization_token(headers: &HeaderMap) -> Result<Option<Cow<'_, [u8]>>, Rejection> {
    let value = get_header(headers, header::AUTHORIZATION.as_str());
    let Some((scheme, value)) = value.and_then(|value| value.split_once(' ')) else { return Ok(None) };
    if !scheme.eq_ignore_ascii_case("basic") {
        return Ok(scheme.eq_ignore_ascii_case("bearer").then(|| value.trim().as_bytes().into()));
    }
    // CSRF protection: a browser attaches a cached Basic password to a form that any site submits.
    if headers.contains_key(header::ORIGIN) {
        return Err(Rejection::forbidden("a request with an Origin header needs a Bearer token, not a password"));
    }
    let pair = BASE64_STANDARD.decode(value.trim()).unwrap_or_default();
    Ok(pair.splitn(2, |&byte| byte == b':').nth(1).map(|password| password.to_vec().into()))
}
