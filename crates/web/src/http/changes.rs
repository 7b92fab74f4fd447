//! A server-sent stream of a chat's new and changed messages.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::response::sse::{Event, Sse};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::http::app::App;
use crate::http::session::PairedBrowser;

/// Tunnels close connections that are idle for a minute.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
pub struct ChangesQuery {
    after: i64,
}

struct Subscription {
    app: Arc<App>,
    chat: String,
    revision: i64,
    changes: watch::Receiver<()>,
}

/// Each event's data is a list of messages, and its ID is the revision to resume from.
pub async fn stream_changes(
    State(app): State<Arc<App>>,
    browser: PairedBrowser,
    Query(query): Query<ChangesQuery>,
) -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
    let subscription = Subscription { changes: app.changes.clone(), app, chat: browser.user.id, revision: query.after };
    let events = stream::unfold(subscription, |mut subscription| async {
        Some((subscription.wait_for_event().await?, subscription))
    });
    // Some tunnels forward the response headers only with the first bytes of the body.
    Sse::new(stream::iter([Event::default().comment("connected")]).chain(events).map(Ok))
}

impl Subscription {
    /// Returns `None` if the browser is no longer paired, or after an error. The page then reconnects.
    async fn wait_for_event(&mut self) -> Option<Event> {
        loop {
            self.changes.mark_unchanged();
            let messages = self.app.database.list_changes(self.chat.clone(), self.revision).await.ok()?;
            self.app.get_role(&self.chat).await.ok()??;
            // The sender ID of a revoked session may have been allowed again.
            self.app.database.has_browser(self.chat.clone()).await.ok()?.then_some(())?;
            if let Some(last) = messages.last() {
                self.revision = last.revision;
                return Event::default().id(self.revision.to_string()).json_data(&messages).ok();
            }
            match timeout(KEEP_ALIVE_INTERVAL, self.changes.changed()).await {
                Ok(changed) => changed.ok()?,
                Err(_) => return Some(Event::default().comment("keep-alive")),
            }
        }
    }
}
