//! Messages and their files. Every query is restricted to one chat, so a browser reads only its own.

use anyhow::Result;
use rusqlite::types::Type;
use rusqlite::{OptionalExtension, Params, Row, Transaction, params};
use serde::de::DeserializeOwned;
use serde_json::Value;
use sluice_core::chat::ChatAddress;
use sluice_core::model::time::Timestamp;
use sluice_types::text::sanitize_line;

use crate::database::connection::Database;
use crate::model::{Conversation, File, StoredMessage, StoredQuote, flatten_text};

const PAGE_SIZE: u32 = 50;
const MAX_EXCERPT_LENGTH: usize = 120;
const NEXT_REVISION: &str = "(SELECT coalesce(max(revision), 0) + 1 FROM messages WHERE chat = ?1)";

pub struct NewMessage {
    pub address: ChatAddress,
    pub is_inbound: bool,
    pub dedup_key: String,
    pub at: Timestamp,
    pub text: Value,
    pub buttons: Value,
    pub files: Vec<File>,
    /// Ignored unless the chat has this message.
    pub reply_to: Option<i64>,
}

pub enum MessageChange {
    Content { text: Value, buttons: Value },
    Reaction(String),
    IsWorking(bool),
}

/// What the page needs before it subscribes to changes after `revision`.
pub struct ChatOverview {
    pub revision: i64,
    pub conversations: Vec<Conversation>,
    pub open_prompts: Vec<StoredMessage>,
}

impl Database {
    /// Returns the stored message, which is the earlier one if `dedup_key` is known.
    pub async fn insert_message(&self, message: NewMessage) -> Result<StoredMessage> {
        let NewMessage { address, is_inbound, dedup_key, at, text, buttons, files, reply_to } = message;
        let (chat, conversation) = (address.chat, address.thread.unwrap_or_default());
        self.write(move |transaction| {
            let quoted = select_messages(transaction, "id = ?", (&chat, reply_to))?.pop();
            let (quoted_id, quoted_text) = quoted
                .map(|quoted| (quoted.id, make_excerpt(&quoted.text, quoted.files.first().map(|file| &*file.name))))
                .unzip();
            let insert = format!(
                "INSERT OR IGNORE INTO messages
                     (chat, revision, conversation, is_inbound, dedup_key, at, text, buttons, quoted_id, quoted_text)
                 VALUES (?1, {NEXT_REVISION}, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)"
            );
            let (text_json, buttons) = (text.to_string(), buttons.to_string());
            let row = (&chat, &conversation, is_inbound, &dedup_key, at.0, text_json, buttons, quoted_id, quoted_text);
            if transaction.execute(&insert, row)? > 0 {
                let message_id = transaction.last_insert_rowid();
                for file in &files {
                    transaction.execute(
                        "INSERT INTO files (message_id, name, image_type, content) VALUES (?, ?, ?, ?)",
                        params![message_id, file.name, file.detect_image_type(), &*file.content],
                    )?;
                }
            }
            if !conversation.is_empty() {
                let row = (&chat, &conversation, make_excerpt(&text, files.first().map(|file| &*file.name)));
                transaction.execute("INSERT OR IGNORE INTO conversations VALUES (?, ?, ?)", row)?;
            }
            let parameters = params![chat, is_inbound, dedup_key];
            let mut stored = select_messages(transaction, "is_inbound = ? AND dedup_key = ?", parameters)?;
            stored.pop().ok_or(rusqlite::Error::QueryReturnedNoRows)
        })
        .await
    }

    /// Returns whether the chat has a message with this ID. Only outbound messages can get new content.
    pub async fn update_message(&self, chat: String, id: String, change: MessageChange) -> Result<bool> {
        self.write(move |transaction| {
            let update = |assignments: &str, condition: &str| {
                format!("UPDATE messages SET revision = {NEXT_REVISION}, {assignments} WHERE chat = ?1 AND id = ?2 {condition}")
            };
            let row_count = match change {
                MessageChange::Content { text, buttons } => transaction.execute(
                    &update("text = ?3, buttons = ?4", "AND NOT is_inbound"),
                    params![chat, id, text.to_string(), buttons.to_string()],
                ),
                MessageChange::Reaction(emoji) => transaction.execute(&update("reaction = ?3", ""), (chat, id, emoji)),
                MessageChange::IsWorking(value) => transaction.execute(&update("is_working = ?3", ""), (chat, id, value)),
            };
            Ok(row_count? > 0)
        })
        .await
    }

    pub async fn find_message(&self, chat: String, id: i64) -> Result<Option<StoredMessage>> {
        self.read(move |transaction| Ok(select_messages(transaction, "id = ?", (chat, id))?.pop())).await
    }

    /// The newest page of a conversation before `before_id`, oldest first.
    pub async fn list_messages(
        &self,
        chat: String,
        conversation: String,
        before_id: i64,
    ) -> Result<Vec<StoredMessage>> {
        let condition = "conversation = ? AND id < ? ORDER BY id DESC LIMIT ?";
        let parameters = (chat, conversation, before_id, PAGE_SIZE);
        let mut page = self.read(move |transaction| select_messages(transaction, condition, parameters)).await?;
        page.reverse();
        Ok(page)
    }

    /// The next page of messages that were added or changed after `revision`, in that order.
    pub async fn list_changes(&self, chat: String, revision: i64) -> Result<Vec<StoredMessage>> {
        let condition = "revision > ? ORDER BY revision LIMIT ?";
        self.read(move |transaction| select_messages(transaction, condition, (chat, revision, PAGE_SIZE))).await
    }

    /// The cost does not depend on the number of messages.
    pub async fn get_overview(&self, chat: String) -> Result<ChatOverview> {
        self.read(move |transaction| {
            let revision = transaction.query_row(&format!("SELECT {NEXT_REVISION} - 1"), [&chat], |row| row.get(0))?;
            let conversations = transaction
                .prepare("SELECT id, title FROM conversations WHERE chat = ? ORDER BY rowid")?
                .query_map([&chat], |row| Ok(Conversation { id: row.get(0)?, title: row.get(1)? }))?
                .collect::<rusqlite::Result<_>>()?;
            let condition = "conversation = '' AND buttons != '[]' ORDER BY id";
            Ok(ChatOverview {
                revision,
                conversations,
                open_prompts: select_messages(transaction, condition, [&chat])?,
            })
        })
        .await
    }

    pub async fn get_file(&self, chat: String, id: String) -> Result<Option<File>> {
        let query =
            "SELECT name, content FROM files JOIN messages ON message_id = messages.id WHERE chat = ? AND files.id = ?";
        let read_file = |row: &Row| Ok(File { name: row.get(0)?, content: row.get::<_, Vec<u8>>(1)?.into() });
        self.read(move |transaction| transaction.query_row(query, (chat, id), read_file).optional()).await
    }
}

/// The start of `text` on one line, or `file_name` for a message without text.
fn make_excerpt(text: &Value, file_name: Option<&str>) -> String {
    let text = flatten_text(text);
    sanitize_line(file_name.filter(|_| text.trim().is_empty()).unwrap_or(text.trim()), MAX_EXCERPT_LENGTH)
}

/// The first of `parameters` is the chat.
fn select_messages(
    transaction: &Transaction,
    condition: &str,
    parameters: impl Params,
) -> rusqlite::Result<Vec<StoredMessage>> {
    let query = format!(
        "SELECT id, revision, conversation, iif(is_inbound, dedup_key, NULL), at, text, buttons, reaction, is_working,
                (SELECT json_group_array(json_object('id', CAST(files.id AS TEXT), 'name', name, 'size', length(content), 'image_type', image_type))
                 FROM files WHERE message_id = messages.id),
                quoted_id, quoted_text
         FROM messages WHERE chat = ? AND {condition}"
    );
    let mut statement = transaction.prepare_cached(&query)?;
    let messages = statement.query_map(parameters, |row| {
        Ok(StoredMessage {
            id: row.get(0)?,
            revision: row.get(1)?,
            conversation: row.get(2)?,
            client_key: row.get(3)?,
            at: row.get(4)?,
            text: read_json(row, 5)?,
            buttons: read_json(row, 6)?,
            reaction: row.get(7)?,
            is_working: row.get(8)?,
            files: read_json(row, 9)?,
            quote: Option::zip(row.get(10)?, row.get(11)?).map(|(id, excerpt)| StoredQuote { id, excerpt }),
        })
    })?;
    messages.collect()
}

fn read_json<T: DeserializeOwned>(row: &Row, index: usize) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(index)?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(index, Type::Text, error.into()))
}
