//! Starts the progress display of each turn, and returns the handle that updates it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::chat::model::address::ChatAddress;
use crate::chat::turns::progress::display::ProgressDisplay;
use crate::chat::turns::progress::state::{Outcome, Progress, PromptKind};
use crate::sys::random;

pub struct ProgressReporter {
    pub display: ProgressDisplay,
    /// The chat of each running turn, by the key in the turn's Stop button.
    pub chats_by_turn_key: Mutex<HashMap<String, ChatAddress>>,
}

impl ProgressReporter {
    pub fn start_turn(self: &Arc<Self>, address: ChatAddress) -> ProgressHandle {
        let (turn_key, (progress, updates)) = (random::generate_hex::<4>(), watch::channel(Progress::default()));
        self.chats_by_turn_key.lock().insert(turn_key.clone(), address.clone());
        let handle = ProgressHandle { reporter: self.clone(), turn_key: turn_key.clone(), progress };
        let reporter = self.clone();
        tokio::spawn(async move { reporter.display.show_turn(address, turn_key, updates).await });
        handle
    }

    /// Returns `None` if the turn has ended.
    pub fn find_chat(&self, turn_key: &str) -> Option<ChatAddress> {
        self.chats_by_turn_key.lock().get(turn_key).cloned()
    }
}

/// Its methods only change memory, so they never delay a hook. Dropping it closes the status message.
pub struct ProgressHandle {
    reporter: Arc<ProgressReporter>,
    turn_key: String,
    progress: watch::Sender<Progress>,
}

impl ProgressHandle {
    pub fn update_progress(&self, update: impl FnOnce(&mut Progress)) {
        self.progress.send_modify(update);
    }

    pub fn show_pending_prompt(&self, kind: PromptKind) -> PendingPrompt {
        self.update_progress(|progress| progress.pending_prompts.push(kind));
        PendingPrompt { kind, progress: self.progress.clone() }
    }

    /// Only the first call has an effect.
    pub fn end_turn(&self, outcome: Outcome) {
        self.update_progress(|progress| progress.outcome = progress.outcome.or(Some(outcome)));
    }
}

impl Drop for ProgressHandle {
    fn drop(&mut self) {
        self.end_turn(Outcome::Untracked);
        self.reporter.chats_by_turn_key.lock().remove(&self.turn_key);
    }
}

/// The turn is shown as waiting until this is dropped.
pub struct PendingPrompt {
    kind: PromptKind,
    progress: watch::Sender<Progress>,
}

impl Drop for PendingPrompt {
    fn drop(&mut self) {
        self.progress.send_modify(|Progress { pending_prompts, .. }| {
            if let Some(index) = pending_prompts.iter().position(|&kind| kind == self.kind) {
                pending_prompts.remove(index);
            }
        });
    }
}
