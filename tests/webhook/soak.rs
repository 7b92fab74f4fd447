//! The fault injection soak test for the webhook.

use super::WebhookFixture;
use crate::soak::{SoakConfig, SoakTarget, run_soak};
use crate::support::{TestEnv, wait_until};

impl SoakTarget for WebhookFixture {
    fn test_env(&self) -> &TestEnv {
        self
    }

    /// Retries until the response is 200, and sometimes sends a duplicate.
    async fn send_authorized(&self, chat: u32, text: &str) {
        let post = || {
            self.post()
                .header("Idempotency-Key", text)
                .json(&serde_json::json!({ "text": text, "chat_id": chat }))
                .send()
        };
        for _ in 0..if text.ends_with('7') { 2 } else { 1 } {
            wait_until("a post to be accepted", async || post().await.is_ok_and(|response| response.status() == 200))
                .await;
        }
    }

    async fn send_unauthorized(&self, text: &str) {
        let _ = self.post_unauthenticated("/").bearer_auth("wrong").body(text.to_owned()).send().await;
    }

    fn set_fault_injection(&self, _: bool) {}
}

#[tokio::test]
async fn soak_loses_no_message_under_kills_and_faults() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.install_transaction_blocker();
    run_soak(&webhook, &SoakConfig::from_env()).await;
}
