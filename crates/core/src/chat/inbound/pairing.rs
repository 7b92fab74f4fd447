//! Issues pairing codes in the background, so that unpaired senders delay no other message.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;

use crate::chat::access::authorize::AuthorizedChat;
use crate::chat::access::pairing::MAX_PENDING;
use crate::chat::access::source::AccessSource;
use crate::chat::markdown::{RichText, Style};
use crate::chat::model::message::User;
use crate::chat::outbound::sender::MessageSender;
use crate::model::time::Timestamp;

/// Every process reloads `access.json` after a write, so the requests within this interval share one.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);

pub struct PairingCodeIssuer {
    access: Arc<AccessSource>,
    sender: Arc<MessageSender>,
    platform_name: &'static str,
    requests: Mutex<Vec<(User, AuthorizedChat)>>,
    write_lock: tokio::sync::Mutex<()>,
}

impl PairingCodeIssuer {
    pub fn new(access: Arc<AccessSource>, sender: Arc<MessageSender>, platform_name: &'static str) -> Self {
        Self { access, sender, platform_name, requests: Mutex::default(), write_lock: Default::default() }
    }

    pub fn request_code(self: &Arc<Self>, user: User, chat: AuthorizedChat) {
        let mut requests = self.requests.lock();
        if requests.is_empty() {
            let issuer = self.clone();
            tokio::spawn(async move {
                let _guard = issuer.write_lock.lock().await;
                if let Err(error) = issuer.issue_codes().await {
                    tracing::warn!("{error:#}");
                }
                tokio::time::sleep(WRITE_INTERVAL).await;
            });
        } else if requests.len() == 2 * MAX_PENDING {
            // The later requests would evict these codes.
            requests.drain(..MAX_PENDING);
        }
        requests.push((user, chat));
    }

    async fn issue_codes(&self) -> anyhow::Result<()> {
        let (requests, now) = (std::mem::take(&mut *self.requests.lock()), Timestamp::now());
        let codes = self.access.edit_rules(move |access| {
            let issue = |(user, chat): (User, AuthorizedChat)| {
                // The rules may have changed since the request.
                let chat = access.authorize_pairing(&user, chat.address(), chat.scope())?;
                access.issue_code(&user, &chat.address().chat, now).map(|code| (chat, code))
            };
            requests.into_iter().filter_map(issue).collect::<Vec<_>>()
        });
        for (chat, code) in codes.await.context("failed to issue pairing codes")? {
            self.sender.send_pairing_code(chat, self.format_message(&code));
        }
        Ok(())
    }

    /// The receiver cannot know whether `setup` is waiting in another process, so the text covers both cases.
    fn format_message(&self, code: &str) -> RichText {
        RichText::literal("This bot talks only to paired people. Your pairing code is")
            .join(" ", RichText::styled(code, Style::Code))
            .join("\n\n", RichText::literal("If the bot is yours, type the code where setup asks for it."))
            .join(" ", RichText::literal("Without setup, run this in Claude Code:"))
            .join("\n\n", RichText::styled(format!("/{}:access pair {code}", self.platform_name), Style::Code))
    }
}
