//! The permission relay: a host's request, and the verdict that is returned to the requesting session.

use std::time::Duration;

pub use sluice_types::event::{Behavior, PermissionRequest, Verdict};

/// An unanswered prompt expires by age, because the host does not report an answer in the terminal.
pub const PROMPT_TTL: Duration = Duration::from_hours(1);
