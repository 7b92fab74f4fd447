//! Browser sessions, login codes, and the address for login links.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use rusqlite::{OptionalExtension, params};
use serde_json::Value;
use sha2::{Digest, Sha256};
use sluice_core::chat::list_paired_senders;
use sluice_core::model::time::Timestamp;
use sluice_core::sys::random;

use crate::database::connection::Database;

pub const LOGIN_CODE_TTL: Duration = Duration::from_mins(10);
/// The lifetime of a pairing code. The browser then gets a new sender ID, and with it a new code.
const UNPAIRED_TTL: Duration = Duration::from_hours(1);
const MAX_UNPAIRED_BROWSERS: u32 = 1_000;

pub struct Browser {
    pub sender_id: String,
    pub was_paired: bool,
    created_at: Timestamp,
}

impl Browser {
    pub fn is_expired(&self) -> bool {
        !self.was_paired && self.created_at.plus(UNPAIRED_TTL) < Timestamp::now()
    }
}

fn hash_secret(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

impl Database {
    /// Returns the new browser and its session token.
    pub async fn create_browser(&self) -> Result<(Browser, String)> {
        let (sender_id, token, now) = (random::generate_hex::<8>(), random::generate_hex::<32>(), Timestamp::now());
        let row = (sender_id.clone(), hash_secret(&token), now.0);
        self.write(move |transaction| {
            let excess =
                "SELECT sender_id FROM browsers WHERE NOT was_paired ORDER BY created_at DESC LIMIT -1 OFFSET ?";
            transaction.execute(&format!("DELETE FROM messages WHERE chat IN ({excess})"), [MAX_UNPAIRED_BROWSERS])?;
            transaction
                .execute(&format!("DELETE FROM browsers WHERE sender_id IN ({excess})"), [MAX_UNPAIRED_BROWSERS])?;
            transaction.execute("INSERT INTO browsers (sender_id, token_digest, created_at) VALUES (?, ?, ?)", row)
        })
        .await?;
        Ok((Browser { sender_id, was_paired: false, created_at: now }, token))
    }

    pub async fn find_browser(&self, token: &str) -> Result<Option<Browser>> {
        let digest = hash_secret(token);
        self.read(move |transaction| {
            let query = "SELECT sender_id, was_paired, created_at FROM browsers WHERE token_digest = ?";
            let browser = transaction.query_row(query, [digest], |row| {
                Ok(Browser { sender_id: row.get(0)?, was_paired: row.get(1)?, created_at: Timestamp(row.get(2)?) })
            });
            browser.optional()
        })
        .await
    }

    pub async fn has_paired_browser(&self) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT 1 FROM browsers WHERE was_paired)";
        self.read(|transaction| transaction.query_row(query, [], |row| row.get(0))).await
    }

    pub async fn has_browser(&self, sender_id: String) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT 1 FROM browsers WHERE sender_id = ?)";
        self.read(|transaction| transaction.query_row(query, [sender_id], |row| row.get(0))).await
    }

    /// Records which browsers `access.json` lists, and deletes the sessions of those that it no longer lists. They end
    /// permanently, even if their sender IDs are allowed again. The history stays.
    pub async fn sync_browsers(&self) -> Result<()> {
        let state = self.state.clone();
        self.write(move |transaction| {
            // Read under the write lock, so that an outdated list cannot end a session that was paired since.
            let sender_ids = match list_paired_senders(&state) {
                Ok(sender_ids) => Value::from(sender_ids).to_string(),
                Err(error) => return Ok(Err(error)),
            };
            let is_listed = "sender_id IN (SELECT value FROM json_each(?))";
            for statement in [
                format!("DELETE FROM browsers WHERE was_paired AND NOT {is_listed}"),
                format!("UPDATE browsers SET was_paired = 1 WHERE NOT was_paired AND {is_listed}"),
            ] {
                transaction.execute(&statement, [&sender_ids])?;
            }
            Ok(Ok(()))
        })
        .await?
    }

    pub async fn delete_browser(&self, sender_id: String) -> Result<()> {
        self.write(move |transaction| transaction.execute("DELETE FROM browsers WHERE sender_id = ?", [sender_id]))
            .await
            .map(drop)
    }

    pub async fn create_login_code(&self) -> Result<String> {
        let (code, now) = (random::generate_hex::<24>(), Timestamp::now());
        let digest = hash_secret(&code);
        self.write(move |transaction| {
            transaction.execute("DELETE FROM login_codes WHERE expires_at < ?", [now.0])?;
            transaction.execute("INSERT INTO login_codes VALUES (?, ?)", params![digest, now.plus(LOGIN_CODE_TTL).0])
        })
        .await?;
        Ok(code)
    }

    /// Returns whether `code` was valid. It is not afterwards.
    pub async fn redeem_login_code(&self, code: &str) -> Result<bool> {
        let parameters = (hash_secret(code), Timestamp::now().0);
        let delete = "DELETE FROM login_codes WHERE code_digest = ? AND expires_at >= ?";
        Ok(self.write(move |transaction| transaction.execute(delete, parameters)).await? > 0)
    }

    pub async fn set_listen_address(&self, address: SocketAddr) -> Result<()> {
        self.write(move |transaction| transaction.execute("REPLACE INTO listener VALUES (1, ?)", [address.to_string()]))
            .await
            .map(drop)
    }

    pub async fn get_listen_address(&self) -> Result<Option<SocketAddr>> {
        let query = "SELECT address FROM listener";
        let address = self.read(|transaction| transaction.query_row(query, [], |row| row.get(0)).optional()).await?;
        Ok(address.map(|address: String| address.parse()).transpose()?)
    }
}
