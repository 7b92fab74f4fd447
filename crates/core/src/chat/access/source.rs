//! Provides the current access rules to a server process.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use crate::channel::Context;
use crate::chat::access::rules::{Access, Policy};
use crate::chat::model::address::ChatAddress;
use crate::chat::model::error::AdapterError;
use crate::model::health::Health;
use crate::state::access_file::JsonFile;
use crate::state::env::Env;
use crate::store::QueueStore;

/// The rules that `ACCESS_MODE=static` loaded at startup. They outlive a reload of the other settings.
pub type PinnedRules = Arc<Mutex<Option<Arc<Access>>>>;

/// The rules are the current content of `access.json`, unless they are pinned.
pub struct AccessSource {
    file: Arc<JsonFile<Access>>,
    pinned: PinnedRules,
    health: Health,
    is_static: bool,
}

pub fn is_static_mode(platform: &str, env: &Env) -> Result<bool> {
    let parse = |mode: &str| mode.eq_ignore_ascii_case("static").then_some(()).ok_or("expected static, or nothing");
    Ok(env.get_parsed(&format!("{}_ACCESS_MODE", platform.to_ascii_uppercase()), parse)?.is_some())
}

impl AccessSource {
    pub fn new(platform: &str, context: &Context, pinned: PinnedRules) -> Result<Self> {
        let is_static = is_static_mode(platform, &context.env)?;
        let source =
            Self { file: Arc::new(JsonFile::new(&context.state)), pinned, health: context.health.clone(), is_static };
        // Pins the rules now. An error is reported to `health`, and the next call reads the file again.
        let _ = source.get_rules();
        Ok(source)
    }

    pub fn get_rules(&self) -> Result<Arc<Access>, AdapterError> {
        let mut pinned = self.pinned.lock();
        if let Some(access) = &*pinned {
            return Ok(access.clone());
        }
        let result = self.file.load_cached().into_last_valid(&self.health);
        let mut access = result.map_err(|error| AdapterError::Fatal(format!("{error:#}")))?;
        if self.is_static {
            if access.dm_policy == Policy::Pairing {
                Arc::make_mut(&mut access).dm_policy = Policy::Allowlist;
            }
            *pinned = Some(access.clone());
        }
        Ok(access)
    }

    pub async fn edit_rules<R: Send + 'static>(
        &self,
        edit: impl FnOnce(&mut Access) -> R + Send + 'static,
    ) -> Result<R> {
        if let Some(access) = &mut *self.pinned.lock() {
            return Ok(edit(Arc::make_mut(access)));
        }
        let file = self.file.clone();
        tokio::task::spawn_blocking(move || file.edit(|access| Ok(edit(access)))).await?
    }

    /// Moves a room's rules, and its binding in `store`, to its new ID.
    pub async fn migrate_room(&self, store: &QueueStore, old_id: String, new_id: String) -> Result<(), AdapterError> {
        let [old_chat_id, new_chat_id] = [&old_id, &new_id].map(|id| ChatAddress::new(id).to_string());
        if self.get_rules()?.groups.contains_key(&*old_id) {
            let result = self.edit_rules(move |access| access.migrate_room(&old_id, &new_id)).await;
            result.map_err(|error| AdapterError::Transient(format!("{error:#}")))?;
        }
        Ok(store.chats().migrate_chat(old_chat_id, new_chat_id).await?)
    }
}
