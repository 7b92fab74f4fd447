//! Discord-specific tests. Shared behavior is tested in `chat`.

mod backfill;
mod diagnostics;
mod events;
mod gateway;
mod samples;
mod sending;
mod threads;

use serde_json::{Value, json};
use sluice_fakes::Platform;
use sluice_fakes::discord::{Discord, ServerState};

use crate::chat::OWNER;
use crate::support::{Session, wait_until};

type Bot = crate::chat::Bot<Discord>;

impl Bot {
    /// Pairs the owner, and enables `rooms` with `requireMention` off.
    async fn with_open_rooms(rooms: &[&str]) -> Self {
        let groups: Value = rooms.iter().map(|&room| (room, json!({ "requireMention": false }))).collect();
        Self::with_access(json!({ "groups": groups })).await
    }

    /// Sends `text` as the owner, and returns the message ID.
    fn send_without_mention(&self, channel: &str, text: &str) -> String {
        self.fake.post_message(OWNER, channel, json!({ "content": text }))
    }

    async fn wait_for_server_state(&self, description: &str, predicate: impl Fn(&ServerState) -> bool) {
        wait_until(description, async || predicate(&self.fake.lock_server())).await;
    }

    /// Returns the bodies of the requests whose method and path start with `prefix`.
    fn list_requests(&self, prefix: &str) -> Vec<Value> {
        let requests = self.fake.lock_server().requests.clone();
        requests.into_iter().filter(|(request, _)| request.starts_with(prefix)).map(|(_, body)| body).collect()
    }
}

async fn receive_texts(session: &mut Session, count: usize) -> Vec<String> {
    session.receive_events(count).await.into_iter().map(|event| event.content).collect()
}

fn get_owner_chat_id() -> String {
    Discord::get_direct_chat_id(OWNER)
}
