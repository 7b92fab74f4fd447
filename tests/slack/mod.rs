//! Slack-specific tests. Shared behavior is tested in `chat`.

mod backfill;
mod content;
mod events;
mod files;
mod samples;
mod sending;
mod setup;
mod socket;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use sluice_fakes::Platform;
use sluice_fakes::slack::Slack;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::chat::OWNER;
use crate::support::wait_until;

type Bot = crate::chat::Bot<Slack>;

impl Bot {
    /// Sends a message with `fields` in the owner's direct chat.
    fn send_fields(&self, fields: Value) -> String {
        self.fake.post_message(&Slack::get_direct_chat_id(OWNER), fields)
    }

    fn list_requests(&self, method: &str) -> Vec<Value> {
        self.fake
            .lock_server()
            .requests
            .iter()
            .filter(|(name, _)| name == method)
            .map(|(_, params)| params.clone())
            .collect()
    }

    async fn wait_until_acknowledged(&self) {
        wait_until("every envelope to be acknowledged", async || self.fake.lock_server().unacknowledged.is_empty())
            .await;
    }
}

/// Forwards connections to a fake, and records the bytes that clients send.
struct RecordingProxy {
    address: SocketAddr,
    recorded: Arc<Mutex<String>>,
}

impl RecordingProxy {
    async fn start(fake: &Slack) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), fake.address);
        let proxy = Self { address: listener.local_addr().unwrap(), recorded: Arc::default() };
        let recorded = proxy.recorded.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (mut from_client, mut to_client) = client.into_split();
                let (mut from_fake, mut to_fake) = TcpStream::connect(target).await.unwrap().into_split();
                tokio::spawn(async move { tokio::io::copy(&mut from_fake, &mut to_client).await });
                let (recorded, mut buffer) = (recorded.clone(), [0; 4096]);
                tokio::spawn(async move {
                    while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
                        recorded.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..length]));
                        let _ = to_fake.write_all(&buffer[..length]).await;
                    }
                });
            }
        });
        proxy
    }

    fn read_recorded(&self) -> String {
        self.recorded.lock().unwrap().clone()
    }
}
