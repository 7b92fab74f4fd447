//! Writes changes of the access rules to the audit log, whether a command or an editor made them.

use std::collections::BTreeSet;

use crate::chat::access::rules::{Access, format_enum};
use crate::state::StateDir;
use crate::state::access_file::JsonFile;
use crate::store::Store;
use crate::store::error::StoreError;

/// Logs the differences between `access.json` and its content at the previous call, in any process.
pub async fn record_access_changes(store: &Store, state: &StateDir) -> Result<(), StoreError> {
    let file = JsonFile::<Access>::new(state);
    store.access_log().record_changes(move || file.read().ok().map(|access| describe_rules(&access))).await
}

/// Returns a phrase for each rule. The phrases are stored, so a change of wording is logged as a change of rules.
fn describe_rules(access: &Access) -> BTreeSet<String> {
    let mut rules = BTreeSet::from([format!("policy {}", format_enum(&access.dm_policy))]);
    for id in &access.allow_from {
        rules.insert(format!("sender {}", id.0));
        if access.approvers.as_ref().is_none_or(|approvers| approvers.contains(id)) {
            rules.insert(format!("approver {}", id.0));
        }
    }
    for (room_id, room) in &access.groups {
        let mention = if room.require_mention == Some(false) { " with no mention needed" } else { "" };
        rules.insert(format!("room {}{mention}", room_id.0));
        rules.extend(room.allow_from.iter().map(|id| format!("sender {} in room {}", id.0, room_id.0)));
    }
    rules.extend(access.list_settings().into_iter().map(|(key, value)| format!("{key} {value}")));
    rules
}
