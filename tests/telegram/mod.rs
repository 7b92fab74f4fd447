//! Telegram-specific tests. Shared behavior is tested in `chat`.

mod doctor;
mod parts;
mod polling;
mod samples;
mod sending;
mod updates;

use serde_json::{Value, json};
use sluice_fakes::Platform;
use sluice_fakes::telegram::Telegram;

use crate::chat::OWNER;

type Bot = crate::chat::Bot<Telegram>;

impl Bot {
    /// Sends a message with `fields` in the owner's direct chat.
    fn send_fields(&self, fields: Value) {
        self.send_fields_in(&Telegram::get_direct_chat_id(OWNER), fields);
    }

    fn send_fields_in(&self, chat: &str, fields: Value) {
        let mut message = self.fake.make_base_message(OWNER, chat);
        message.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.fake.push_update(json!({ "message": message }));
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
}
