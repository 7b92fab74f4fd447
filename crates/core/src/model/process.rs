//! A process's queue and its role in that queue.

use std::fmt;

use serde::Serialize;
use strum::{EnumString, IntoStaticStr};

/// The queue that a process joins in its state directory.
pub struct QueueConfig {
    /// Processes with the same queue name share its events and elect one receiver.
    pub queue: String,
    /// The settings that affect authorization and are not in the shared files. Must be equal within a queue.
    pub config_fingerprint: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    /// Delivers events to a host, and can become the receiver.
    Session,
    /// Can only become the receiver.
    Listener,
    /// Neither delivers nor receives.
    Standby,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The role reasons that code distinguishes. The variant names are stored in snake case, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RoleReasonCode {
    /// `SLUICE_CHANNEL` is set.
    EnvOverride,
    /// Another process of the queue has a different configuration fingerprint.
    ConfigConflict,
    InvalidSettings,
    /// Claude Code was launched with a channel flag, but would discard this channel's events.
    HostDiscardsEvents,
    Other,
}

/// Why a process has its role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoleReason {
    pub code: RoleReasonCode,
    /// Displayed by `status`.
    pub message: String,
}

impl RoleReason {
    pub fn new(code: RoleReasonCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn for_config_conflict() -> Self {
        Self::new(RoleReasonCode::ConfigConflict, "flags conflict with the receiver's")
    }
}

impl fmt::Display for RoleReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

/// Why a chat's events are queued although a host is running in their project.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WaitReason {
    SessionSuspended { name: String },
    HostDiscardsEvents { reason: String },
}

/// Complete sentences for the chat. They contain no paths.
impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SessionSuspended { name } => {
                write!(f, "The session {name} is suspended, as by Ctrl-Z. It gets your message when it is resumed.")
            }
            Self::HostDiscardsEvents { reason } => {
                write!(f, "Claude Code is running, but would discard your message: {reason}.")
            }
        }
    }
}
