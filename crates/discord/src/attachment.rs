//! Attachment downloads. An attachment URL is signed and expires; fetching its message again yields a new one.

use reqwest::{Response, StatusCode, Url, header};
use sluice_core::chat::{AdapterError, AuthorizedAttachment, http};
use sluice_core::model::time::Timestamp;

use crate::api::{Api, USER_AGENT};
use crate::lookup_cache::LookupCache;
use crate::{threads, translate};

pub async fn request_attachment(
    api: &Api,
    lookups: &LookupCache,
    file: &AuthorizedAttachment,
) -> Result<Response, AdapterError> {
    if let Some(url) = file.attachment().source.as_deref().filter(|url| !has_expired(url, api.http.clock().now())) {
        let response = request_url(api, url).await?;
        if response.status() != StatusCode::NOT_FOUND {
            return http::check_success_status(response);
        }
    }
    http::check_success_status(request_url(api, &refresh_url(api, lookups, file).await?).await?)
}

/// The signature in `url` authorizes the request, so the bot token is not sent.
async fn request_url(api: &Api, url: &str) -> Result<Response, AdapterError> {
    let request = api.http.get_client().await?.get(url).header(header::USER_AGENT, USER_AGENT);
    api.http.send(request.timeout(http::TRANSFER_TIMEOUT)).await
}

async fn refresh_url(api: &Api, lookups: &LookupCache, file: &AuthorizedAttachment) -> Result<String, AdapterError> {
    let channel_id = threads::resolve_message_channel(lookups, file.address(), file.message_id()).await?;
    let attachments = translate::list_attachments(&api.fetch_message(channel_id, file.message_id()).await?);
    let url = attachments
        .into_iter()
        .find(|attachment| attachment.id == file.attachment().id)
        .and_then(|attachment| attachment.source);
    url.ok_or_else(|| AdapterError::Rejected("the attachment was removed from its message".into()))
}

/// The query parameter `ex` is the expiry time in hexadecimal Unix seconds.
fn has_expired(url: &str, now: Timestamp) -> bool {
    let expiry = Url::parse(url).ok().and_then(|url| {
        url.query_pairs().find(|(key, _)| key == "ex").and_then(|(_, hex)| i64::from_str_radix(&hex, 16).ok())
    });
    expiry.is_some_and(|expiry| Timestamp::from_seconds(expiry) <= now)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn has_expired_compares_expiry_parameter(expiry in 0..100i64, seconds in 0..100i64) {
            let now = Timestamp::from_seconds(seconds);
            prop_assert_eq!(has_expired(&format!("https://a.example/ex=0?is=0&ex={expiry:x}&"), now), expiry <= seconds);
            prop_assert!(!has_expired("https://a.example/a.png?ex=soon", now));
        }
    }
}
