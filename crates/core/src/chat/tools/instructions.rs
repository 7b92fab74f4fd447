//! The default chat: the direct chat of the only paired user.

use crate::chat::access::rules::Access;
use crate::chat::model::profile::Profile;
use crate::state::StateDir;
use crate::state::access_file::JsonFile;

pub fn find_default_recipient(access: &Access) -> Option<&str> {
    access.allow_from.first().filter(|_| access.allow_from.len() == 1).map(|id| &*id.0)
}

/// Returns the line of the model's instructions that names the default chat, or an empty string.
pub fn format_default_chat(state: &StateDir, profile: &Profile) -> String {
    let Ok(access) = JsonFile::<Access>::new(state).read() else { return String::new() };
    let Some(user_id) = find_default_recipient(&access).filter(|id| (profile.is_id)(id)) else { return String::new() };
    format!("\nIf the user asks at the terminal to be told something on {}, reply to chat_id {user_id}.", profile.title)
}
