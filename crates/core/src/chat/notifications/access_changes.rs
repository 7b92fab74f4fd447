//! Detects access changes by comparing snapshots, which works however `access.json` was edited.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sluice_types::text::sanitize_line;

use crate::chat::access::rules::{Access, Id};
use crate::chat::access::source::AccessSource;
use crate::chat::http::clock::PlatformClock;
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::Message;
use crate::chat::outbound::message::{OutgoingMessage, Recipient};
use crate::chat::outbound::sender::MessageSender;
use crate::model::time::Timestamp;
use crate::store::QueueStore;

const SNAPSHOT_KEY: &str = "access_snapshot";
const MAX_LISTED_CHANGES: usize = 20;
/// Telegram truncates a message's time to the second.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AccessSnapshot {
    /// When each sender and room was allowed. By the local clock, because the platform's is unknown at the first start.
    #[serde(rename = "admitted")]
    admission_times: BTreeMap<String, Timestamp>,
    /// The time of the first start. No earlier history is read.
    backfill_start: Timestamp,
    /// The modification time of the `access.json` that this was computed from.
    file_modified: Timestamp,
    /// A sentence for each permission. Stored snapshots contain these sentences, so their wording must not change.
    #[serde(rename = "rights")]
    permissions: BTreeSet<String>,
    approvers: BTreeSet<String>,
    /// The changes to report to each previous approver. They are kept while that user is not authorized, because a
    /// sender could otherwise be added unnoticed during that time.
    #[serde(rename = "untold")]
    pending_notifications: BTreeMap<String, BTreeSet<String>>,
}

impl AccessSnapshot {
    /// Returns the earliest time, by the platform's clock, from which history is read for the sender or room `id`.
    pub fn get_backfill_start(&self, id: &str, clock: &PlatformClock) -> Option<Timestamp> {
        self.admission_times.get(id).map(|&time| clock.convert_local_time(time.max(self.backfill_start)))
    }

    /// Whether `message` was sent before its sender or its room was allowed.
    pub fn predates_admission(&self, message: &Message, access: &Access, clock: &PlatformClock) -> bool {
        let room_id = message.scope.room().and_then(|room_id| access.find_room(room_id)).map(|(id, _)| id);
        let times = room_id.into_iter().chain([&*message.from.id]).filter_map(|id| self.admission_times.get(id));
        // An admission time in the future comes from a wrong clock, and would reject every message.
        times
            .filter(|&&time| time <= Timestamp::now())
            .any(|&time| message.at.plus(TIMESTAMP_RESOLUTION) <= clock.convert_local_time(time))
    }

    /// `file_modified` is also the admission time of a new ID that has no `admittedAt` entry.
    fn new(previous: Option<&Self>, access: &Access, file_modified: Timestamp) -> Self {
        let list_room_senders =
            || access.groups.iter().flat_map(|(room_id, room)| room.allow_from.iter().map(move |id| (id, room_id)));
        let find_admission_time = |id: &Id| {
            // An earlier `admittedAt` is stale: it remained when the ID was removed by hand.
            let is_current = |time: &&Timestamp| previous.is_none_or(|previous| **time >= previous.file_modified);
            let recorded_time = access.admitted_at.get(id).filter(is_current);
            previous.and_then(|previous| previous.admission_times.get(&id.0)).max(recorded_time).copied()
        };
        let get_admission_time = |id: &Id| {
            // A migrated room keeps the admission time of its previous ID.
            let previous_id = access.groups.get(id).and_then(|room| room.moved_from.as_ref());
            find_admission_time(id).or_else(|| previous_id.and_then(find_admission_time)).unwrap_or(file_modified)
        };
        let ids = access.allow_from.iter().chain(access.groups.keys()).chain(list_room_senders().map(|(id, _)| id));
        let is_approver = |id: &&Id| access.approvers.as_ref().is_none_or(|approvers| approvers.contains(*id));
        let approvers: BTreeSet<String> = access.allow_from.iter().filter(is_approver).map(|id| id.0.clone()).collect();
        let permissions = (access.allow_from.iter().map(|id| format!("{} is paired", id.0)))
            .chain(approvers.iter().map(|id| format!("{id} may approve tool calls")))
            .chain(list_room_senders().map(|(id, room_id)| format!("{} may write in room {}", id.0, room_id.0)));
        let mut snapshot = Self {
            admission_times: ids.map(|id| (id.0.clone(), get_admission_time(id))).collect(),
            backfill_start: previous.map_or_else(Timestamp::now, |previous| previous.backfill_start),
            file_modified,
            permissions: permissions.collect(),
            approvers,
            pending_notifications: BTreeMap::new(),
        };
        snapshot.pending_notifications =
            previous.map(|previous| previous.collect_notifications(&snapshot)).unwrap_or_default();
        snapshot
    }

    fn collect_notifications(&self, next: &Self) -> BTreeMap<String, BTreeSet<String>> {
        let mut notifications = self.pending_notifications.clone();
        for approver in &self.approvers {
            let demotion =
                (!next.approvers.contains(approver)).then(|| format!("{approver} may no longer approve tool calls"));
            notifications.entry(approver.clone()).or_default().extend(demotion);
        }
        for changes in notifications.values_mut() {
            changes.extend(next.permissions.difference(&self.permissions).cloned());
        }
        notifications
    }
}

/// Maintains the snapshot. Only the receiver uses it.
pub struct AccessMonitor {
    pub access: Arc<AccessSource>,
    pub sender: Arc<MessageSender>,
    pub store: QueueStore,
    pub access_file: PathBuf,
    pub platform_name: &'static str,
    /// The latest snapshot, and the rules that it was computed from.
    pub cache: tokio::sync::Mutex<Option<(Arc<Access>, Arc<AccessSnapshot>)>>,
}

impl AccessMonitor {
    /// Returns the snapshot of the current rules, and notifies the previous approvers of every new permission.
    pub async fn refresh_snapshot(&self) -> Result<Arc<AccessSnapshot>, AdapterError> {
        let mut cache = self.cache.lock().await;
        let access = self.access.get_rules()?;
        if let Some((_, snapshot)) = cache.as_ref().filter(|(rules, _)| Arc::ptr_eq(rules, &access)) {
            return Ok(snapshot.clone());
        }
        let values = self.store.values();
        let previous: Option<AccessSnapshot> =
            values.get_value(SNAPSHOT_KEY.into()).await?.and_then(|json| serde_json::from_str(&json).ok());
        let file_modified = self.access_file.metadata().and_then(|metadata| metadata.modified());
        let file_modified = file_modified.map_or_else(|_| Timestamp::now(), Timestamp::from).min(Timestamp::now());
        let mut snapshot = AccessSnapshot::new(previous.as_ref(), &access, file_modified);
        let due: Vec<_> =
            snapshot.pending_notifications.extract_if(.., |user_id, _| access.is_paired(user_id)).collect();
        // The notices are stored first, so that a crash in between repeats them instead of losing them.
        for (user_id, changes) in due.into_iter().filter(|(_, changes)| !changes.is_empty()) {
            let notice = OutgoingMessage::from_receiver(self.format_changes(&changes));
            let result = self.sender.enqueue_message(Recipient::User(user_id), notice).await;
            result.map_err(|error| AdapterError::Transient(format!("{error:#}")))?;
        }
        if previous.as_ref() != Some(&snapshot) {
            values.set_value(SNAPSHOT_KEY.into(), serde_json::to_string(&snapshot).unwrap_or_default()).await?;
        }
        Ok(cache.insert((access, Arc::new(snapshot))).1.clone())
    }

    fn format_changes(&self, changes: &BTreeSet<String>) -> String {
        let mut lines: String = changes
            .iter()
            .take(MAX_LISTED_CHANGES)
            .map(|change| format!("• {}\n", sanitize_line(change, 120)))
            .collect();
        if changes.len() > MAX_LISTED_CHANGES {
            lines += &format!("• and {} more\n", changes.len() - MAX_LISTED_CHANGES);
        }
        format!(
            "Access has changed:\n{lines}If that was not you, run `sluice-{} access` in a terminal.",
            self.platform_name
        )
    }
}
