//! The output of `access list`, as text and as JSON.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};
use sluice_types::text::sanitize_line;

use crate::chat::access::rules::{Access, Id, PendingPairing, Room, format_enum};
use crate::chat::model::profile::Profile;
use crate::model::time::{Timestamp, format_duration};

pub struct AccessListing<'a> {
    pub access: &'a Access,
    pub profile: &'a Profile,
    /// The display names in the senders' latest messages, by sender ID.
    pub recent_names: HashMap<String, String>,
}

impl AccessListing<'_> {
    fn find_name(&self, id: &str) -> Option<&str> {
        self.recent_names.get(id).map(String::as_str).or_else(|| self.access.get_name(id)).filter(|name| *name != id)
    }

    fn format_senders<'a>(&self, ids: impl IntoIterator<Item = &'a str>, placeholder: &str) -> String {
        let format_sender = |id: &str| match self.find_name(id) {
            Some(name) => format!("{} ({})", sanitize_line(id, usize::MAX), sanitize_line(name, 40)),
            None => sanitize_line(id, usize::MAX),
        };
        let senders: Vec<_> = ids.into_iter().map(format_sender).collect();
        if senders.is_empty() { placeholder.into() } else { senders.join(", ") }
    }

    pub fn format_room(&self, id: &Id, room: &Room) -> String {
        let senders = self.format_senders(room.allow_from.iter().map(|id| &*id.0), "the paired senders");
        let mention = if room.require_mention == Some(false) { "with no mention needed" } else { "on a mention" };
        format!("{}: {senders}, {mention}", sanitize_line(&id.0, 64))
    }

    fn list_pending(&self) -> impl Iterator<Item = (&String, &PendingPairing)> {
        self.access.pending.iter().filter(|(_, pending)| pending.expires_at > Timestamp::now())
    }

    pub fn format_text(&self) -> String {
        let Self { access, profile, .. } = self;
        let mut text = format!("Policy: {}", format_enum(&access.dm_policy));
        let _ = write!(text, "\nPaired: {}", self.format_senders(access.allow_from.iter().map(|id| &*id.0), "nobody"));
        let _ = write!(text, "\nApprovers: {}", self.format_senders(access.list_approvers(), "nobody"));
        for (id, room) in &access.groups {
            let _ = write!(text, "\nRoom {}", self.format_room(id, room));
        }
        for (code, pending) in self.list_pending() {
            let age = format_duration(Timestamp::now().duration_since(pending.created_at));
            let _ = write!(text, "\nPending: {} for {}, {age} ago", sanitize_line(code, 16), pending.format_sender());
        }
        for (key, value) in access.list_settings() {
            let _ = write!(text, "\n{key}: {}", sanitize_line(&value.to_string(), 500));
        }
        text.extend(access.list_validation_errors(profile.is_id).iter().map(|error| format!("\nProblem: {error}")));
        text
    }

    pub fn to_json(&self) -> Value {
        let Self { access, profile, .. } = self;
        let describe_sender =
            |Id(id): &Id| json!({ "id": id, "name": self.find_name(id), "is_approver": access.is_approver(id) });
        let describe_room = |(id, room): (&Id, &Room)| {
            let senders = Value::from_iter(room.allow_from.iter().map(describe_sender));
            json!({ "id": id, "requires_mention": room.require_mention != Some(false), "senders": senders })
        };
        let describe_pending = |(code, pending): (&String, &PendingPairing)| json!({ "code": code, "id": pending.sender_id, "name": pending.name, "expires_at": pending.expires_at.to_string() });
        json!({
            "policy": access.dm_policy,
            "senders": Value::from_iter(access.allow_from.iter().map(describe_sender)),
            "rooms": Value::from_iter(access.groups.iter().map(describe_room)),
            "pending": Value::from_iter(self.list_pending().map(describe_pending)),
            "settings": access.list_settings(),
            "problems": access.list_validation_errors(profile.is_id),
        })
    }
}
