//! The `access` command, run from the terminal or as a slash command.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use indexmap::IndexSet;
use sluice_types::text::sanitize_line;

use crate::chat::access::audit::record_access_changes;
use crate::chat::access::listing::AccessListing;
use crate::chat::access::pairing::queue_pairing_confirmation;
use crate::chat::access::rules::{Access, Id, Policy, Setting, compile_pattern, format_enum, parse_enum};
use crate::chat::model::profile::Profile;
use crate::model::time::Timestamp;
use crate::state::access_file::JsonFile;
use crate::state::{StateDir, expand_home};
use crate::store::Store;

#[derive(clap::Subcommand)]
pub enum AccessCommand {
    /// Show the senders, rooms and settings (the default)
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    Change(Change),
}

#[derive(clap::Subcommand)]
pub enum Change {
    /// Allow the sender who received this pairing code
    Pair { code: String },
    /// Discard a pairing code
    Deny { code: String },
    /// Allow a sender by ID
    Allow { id: String },
    /// Remove a sender from every list, and withhold their queued messages
    Remove { id: String },
    /// Set how unpaired senders are handled
    Policy {
        #[arg(ignore_case = true)]
        policy: Policy,
    },
    /// Enable or disable a room
    #[command(subcommand)]
    Group(RoomChange),
    /// Change a setting. An empty VALUE restores its default
    Set {
        #[arg(ignore_case = true)]
        key: Setting,
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
}

#[derive(clap::Subcommand)]
pub enum RoomChange {
    /// Enable a room, for the paired senders or for those listed
    Add {
        #[arg(allow_negative_numbers = true)]
        id: String,
        /// Accept every message, not only those that mention the bot
        #[arg(long)]
        no_mention: bool,
        /// The senders to allow in this room, instead of the paired senders
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        allow: Vec<String>,
    },
    /// Disable a room
    #[command(alias = "remove")]
    Rm {
        #[arg(allow_negative_numbers = true)]
        id: String,
    },
}

/// Returns the command's output.
pub async fn run_access_command(command: Option<AccessCommand>, state: &StateDir, profile: &Profile) -> Result<String> {
    let json = match command {
        Some(AccessCommand::Change(change)) => return change_access(change, state, profile).await,
        Some(AccessCommand::List { json }) => json,
        None => false,
    };
    let access = JsonFile::<Access>::new(state).read()?;
    // The rules are listed even if the store is unreadable.
    let recent_names = match Store::open_existing(state).await {
        Ok(Some(store)) => store.sender_names().list_names().await.unwrap_or_default(),
        _ => HashMap::new(),
    };
    let listing = AccessListing { access: &access, profile, recent_names };
    Ok(if json { format!("{:#}", listing.to_json()) } else { listing.format_text() })
}

/// Applies `change` and logs it. An unusable store does not prevent the change, which may be a revocation: the next
/// receiver logs it instead.
pub async fn change_access(change: Change, state: &StateDir, profile: &Profile) -> Result<String> {
    let store = Store::open_or_create(state).await;
    let record_changes = async || record_access_changes(store.as_ref().map_err(Clone::clone)?, state).await;
    let _ = record_changes().await;
    let mut output = edit_access(state, profile, |editor| editor.apply_change(change))?;
    if let Err(error) = record_changes().await {
        output += &format!("\nThe change is not in the log yet: {error}");
    }
    Ok(output)
}

/// Adds the sender `id` to the allowlist. `name` is shown beside the ID.
pub fn allow_sender(state: &StateDir, profile: &Profile, id: &str, name: Option<&str>) -> Result<()> {
    edit_access(state, profile, |mut editor| {
        let id = editor.parse_id(id)?;
        editor.allow_sender(id, name.map(|name| sanitize_line(name, 40)));
        Ok(())
    })
}

/// Reads the allowlist from `access.json`, whatever the policy is.
pub fn list_paired_senders(state: &StateDir) -> Result<Vec<String>> {
    Ok(JsonFile::<Access>::new(state).read()?.allow_from.into_iter().map(|id| id.0).collect())
}

fn edit_access<T>(state: &StateDir, profile: &Profile, edit: impl FnOnce(Editor<'_>) -> Result<T>) -> Result<T> {
    JsonFile::<Access>::new(state).edit(|access| edit(Editor { access, state, profile, now: Timestamp::now() }))
}

struct Editor<'a> {
    access: &'a mut Access,
    state: &'a StateDir,
    profile: &'a Profile,
    now: Timestamp,
}

impl Editor<'_> {
    fn apply_change(mut self, change: Change) -> Result<String> {
        Ok(match change {
            Change::Pair { code } => {
                let pending = self.access.take_code(&code, self.now)?;
                queue_pairing_confirmation(self.state, &pending.sender_id)?;
                let sender = pending.format_sender();
                self.allow_sender(pending.sender_id, pending.name);
                format!(
                    "Paired {sender}. When all senders are paired, run `access policy allowlist` to stop sending codes."
                )
            }
            Change::Deny { code } => {
                let pending = self.access.take_code(&code, Timestamp(i64::MIN))?;
                format!("Denied {}.", pending.format_sender())
            }
            Change::Allow { id } => {
                let id = self.parse_id(&id)?;
                let pending = self.access.pending.values().find(|pending| pending.sender_id == id);
                self.allow_sender(id.clone(), pending.and_then(|pending| pending.name.clone()));
                format!("Allowed {}.", id.0)
            }
            Change::Remove { id } => self.remove_sender(id.trim())?,
            Change::Policy { policy } => {
                self.access.dm_policy = policy;
                format!("Policy: {}.", format_enum(&policy))
            }
            Change::Group(RoomChange::Add { id, no_mention, allow }) => {
                let (id, allow) = (self.parse_id(&id)?, self.parse_ids(allow)?);
                allow.iter().chain([&id]).for_each(|id| self.record_admission(id));
                let room = self.access.groups.entry(id.clone()).or_default();
                (room.require_mention, room.allow_from) = (Some(!no_mention), allow);
                let listing =
                    AccessListing { access: self.access, profile: self.profile, recent_names: HashMap::new() };
                format!("Enabled room {}.", listing.format_room(&id, &self.access.groups[&id]))
            }
            Change::Group(RoomChange::Rm { id }) => {
                let id = self
                    .access
                    .find_room(id.trim())
                    .with_context(|| format!("room {id:?} is not enabled"))?
                    .0
                    .to_owned();
                self.access.groups.shift_remove(&*id);
                self.access.admitted_at.shift_remove(&*id);
                format!("Disabled room {id}.")
            }
            Change::Set { key, value } => {
                let value = Some(value.trim()).filter(|value| !value.is_empty());
                self.update_setting(key, value).with_context(|| format!("failed to set {}", format_enum(&key)))?;
                format!(
                    "{} is {}.",
                    format_enum(&key),
                    value.map_or("reset to its default".into(), |value| sanitize_line(value, 200))
                )
            }
        })
    }

    fn parse_id(&self, text: &str) -> Result<Id> {
        let Profile { title, name, is_id, .. } = self.profile;
        ensure!(
            is_id(text.trim()),
            "{text:?} is not a valid {title} ID. Names are not accepted because they can change; `sluice-{name} log` shows the IDs of recent senders"
        );
        Ok(Id(text.trim().into()))
    }

    fn parse_ids(&self, texts: Vec<String>) -> Result<IndexSet<Id>> {
        texts.iter().map(|text| self.parse_id(text)).collect()
    }

    fn record_admission(&mut self, id: &Id) {
        self.access.admitted_at.entry(id.clone()).or_insert(self.now);
    }

    fn allow_sender(&mut self, id: Id, name: Option<String>) {
        self.access.sender_names.extend(name.map(|name| (id.clone(), name)));
        self.access.pending.retain(|_, pending| pending.sender_id != id);
        self.record_admission(&id);
        self.access.allow_from.insert(id);
    }

    fn remove_sender(&mut self, id: &str) -> Result<String> {
        let mut found = self.access.allow_from.shift_remove(id);
        let mut report = format!("Removed {}.", sanitize_line(id, 64));
        // An emptied list would open its room to every paired sender.
        self.access.groups.retain(|room_id, room| {
            let listed = room.allow_from.shift_remove(id);
            found |= listed;
            let emptied = listed && room.allow_from.is_empty();
            report.extend(emptied.then(|| {
                format!(" Room {} has no other allowed sender, so it is disabled.", sanitize_line(&room_id.0, 64))
            }));
            !emptied
        });
        ensure!(found, "sender {id:?} not found. Run `access` to list the allowed senders");
        if let Some(approvers) = &mut self.access.approvers {
            approvers.shift_remove(id);
        }
        self.access.admitted_at.shift_remove(id);
        self.access.sender_names.shift_remove(id);
        Ok(report)
    }

    fn update_setting(&mut self, key: Setting, value: Option<&str>) -> Result<()> {
        let parse_array = |value: &str| {
            serde_json::from_str::<Vec<Id>>(value).map(|items| items.into_iter().map(|item| item.0).collect::<Vec<_>>())
        };
        let parse_string_or_array =
            |value: &str| serde_json::from_str(value).unwrap_or_else(|_| vec![value.to_owned()]);
        match key {
            Setting::Approvers => {
                let ids = value
                    .map(|value| {
                        self.parse_ids(
                            parse_array(value).unwrap_or_else(|_| value.split(',').map(str::to_owned).collect()),
                        )
                    })
                    .transpose()?;
                if let Some(unpaired) = ids.iter().flatten().find(|id| !self.access.allow_from.contains(*id)) {
                    return Err(anyhow!("{} is not paired", unpaired.0));
                }
                self.access.approvers = ids;
            }
            Setting::MentionPatterns => {
                let patterns = value.map(parse_string_or_array);
                patterns.iter().flatten().try_for_each(|source| compile_pattern(source).map(drop))?;
                self.access.mention_patterns = patterns;
            }
            Setting::FileRoots => {
                let resolve = |root: String| {
                    let path = expand_home(root.clone().into())
                        .canonicalize()
                        .with_context(|| format!("directory {root} not found"))?;
                    anyhow::Ok(path.to_string_lossy().into_owned())
                };
                self.access.file_roots =
                    value.map(|value| parse_string_or_array(value).into_iter().map(resolve).collect()).transpose()?;
            }
            Setting::AckReaction => self.access.ack_reaction = value.map(str::to_owned),
            Setting::ReplyToMode => {
                self.access.reply_to_mode = value.map(parse_enum).transpose().map_err(anyhow::Error::msg)?
            }
            Setting::Progress => {
                self.access.progress = value.map(parse_enum).transpose().map_err(anyhow::Error::msg)?
            }
            Setting::ChunkMode => {
                self.access.chunk_mode = value.map(parse_enum).transpose().map_err(anyhow::Error::msg)?
            }
            Setting::TextChunkLimit => {
                let max_length = self.profile.max_text_length;
                let parse_limit = |value: &str| {
                    value
                        .parse()
                        .ok()
                        .filter(|limit| (1..=max_length).contains(limit))
                        .with_context(|| format!("expected 1 to {max_length}"))
                };
                self.access.text_chunk_limit = value.map(parse_limit).transpose()?;
            }
        }
        Ok(())
    }
}
