//! The progress of one turn, and its text. No I/O.

use std::collections::VecDeque;
use std::time::Duration;

use sluice_types::extension::TurnEvent;
use sluice_types::text::sanitize_line;

use crate::chat::markdown::{RichText, Style};
use crate::model::text::format_count;
use crate::model::time::format_duration;

const MAX_STEPS: usize = 5;
const MAX_TOOL_NAME_LENGTH: usize = 40;
const MAX_SUMMARY_LENGTH: usize = 80;
/// Later text is not streamed. The answer itself has no such limit.
const MAX_TEXT_BYTES: usize = 100_000;

#[derive(Default)]
pub struct Progress {
    /// The last `MAX_STEPS` tool calls.
    steps: VecDeque<Step>,
    step_count: u64,
    /// The Markdown that the agent has written in this turn. It is only appended to.
    pub text: String,
    pub pending_prompts: Vec<PromptKind>,
    /// Whether the model has replied to the chat since its last tool call.
    pub is_answered: bool,
    pub outcome: Option<Outcome>,
}

struct Step {
    call_id: String,
    tool_name: String,
    summary: String,
    status: StepStatus,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StepStatus {
    Running,
    Finished,
    Failed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PromptKind {
    Approval,
    Question,
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Completed,
    Stopped,
    Failed,
    Interrupted,
    /// The turn is no longer tracked, as after a reload of the settings.
    Untracked,
}

impl Progress {
    pub fn apply_event(&mut self, event: TurnEvent) {
        match event {
            TurnEvent::ToolStarted { call_id, tool_name, summary } => {
                if self.steps.len() == MAX_STEPS {
                    // A running step is kept in preference to a finished one.
                    let index = self.steps.iter().position(|step| step.status != StepStatus::Running);
                    self.steps.remove(index.unwrap_or(0));
                }
                self.steps.push_back(Step {
                    call_id,
                    tool_name: sanitize_line(&tool_name, MAX_TOOL_NAME_LENGTH),
                    summary: sanitize_line(summary.unwrap_or_default().trim(), MAX_SUMMARY_LENGTH),
                    status: StepStatus::Running,
                });
                self.step_count += 1;
                self.is_answered = false;
                if !self.text.is_empty() && !self.text.ends_with("\n\n") {
                    self.text.push_str("\n\n");
                }
            }
            TurnEvent::ToolFinished { call_id, is_error } => {
                if let Some(step) = self.steps.iter_mut().rfind(|step| step.call_id == call_id) {
                    step.status = if is_error { StepStatus::Failed } else { StepStatus::Finished };
                }
            }
            TurnEvent::TextDelta { text } if self.text.len() < MAX_TEXT_BYTES => self.text.push_str(&text),
            TurnEvent::TextDelta { .. } | TurnEvent::Started | TurnEvent::Ended { .. } => {}
        }
    }

    pub fn finish_running_steps(&mut self) {
        for step in self.steps.iter_mut().filter(|step| step.status == StepStatus::Running) {
            step.status = StepStatus::Finished;
        }
    }

    /// In a room, a step shows only the name of its tool.
    pub fn format_status(&self, elapsed: Duration, is_room: bool) -> RichText {
        let mut status = RichText::styled(format!("Working for {}", format_duration(elapsed)), Style::Bold);
        for Step { tool_name, summary, status: step_status, .. } in &self.steps {
            let marker = match step_status {
                StepStatus::Running => '▸',
                StepStatus::Finished => '✓',
                StepStatus::Failed => '✗',
            };
            let detail = if is_room || summary.is_empty() { String::new() } else { format!(": {summary}") };
            status = status.join("\n", RichText::literal(format!("{marker} {tool_name}{detail}")));
        }
        match self.pending_prompts.last() {
            Some(PromptKind::Approval) => status.join("\n", RichText::styled("Waiting for approval", Style::Italic)),
            Some(PromptKind::Question) => status.join("\n", RichText::styled("Waiting for an answer", Style::Italic)),
            None => status,
        }
    }

    /// Returns the line that replaces the status when the turn has ended.
    pub fn format_summary(&self, elapsed: Duration) -> String {
        let prefix = match self.outcome.unwrap_or(Outcome::Untracked) {
            Outcome::Completed => "Finished in",
            Outcome::Stopped => "Stopped after",
            Outcome::Failed => "Failed after",
            Outcome::Interrupted => "Interrupted after",
            Outcome::Untracked => "Progress is not shown after",
        };
        let steps =
            if self.step_count == 0 { String::new() } else { format!(", {}", format_count(self.step_count, "step")) };
        format!("{prefix} {}{steps}", format_duration(elapsed))
    }
}

/// Returns `markdown` as styled text, shortened to about its last `max_bytes`.
pub fn format_tail(markdown: &str, max_bytes: usize) -> RichText {
    let text = RichText::from_markdown(markdown);
    match text.text.ceil_char_boundary(text.text.len().saturating_sub(max_bytes)) {
        0 => text,
        start => RichText::literal("…").join("", text.slice(start..text.text.len())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn start_step(progress: &mut Progress, index: usize, summary: &str) {
        let (call_id, tool_name) = (index.to_string(), format!("Tool{index}"));
        progress.apply_event(TurnEvent::ToolStarted { call_id, tool_name, summary: Some(summary.into()) });
    }

    #[test]
    fn status_keeps_running_step_and_last_finished_steps() {
        let mut progress = Progress::default();
        start_step(&mut progress, 0, "build");
        for index in 1..=6 {
            start_step(&mut progress, index, "");
            progress.apply_event(TurnEvent::ToolFinished { call_id: index.to_string(), is_error: index == 5 });
        }
        assert_eq!(
            progress.format_status(Duration::from_secs(65), false).text,
            "Working for 1m 5s\n▸ Tool0: build\n✓ Tool3\n✓ Tool4\n✗ Tool5\n✓ Tool6"
        );
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn summary_cannot_add_a_line_and_is_hidden_in_rooms(summary in "(\n|\r|\u{2028}|✓|x){0,200}") {
            let mut progress = Progress::default();
            start_step(&mut progress, 0, &summary);
            let direct_text = progress.format_status(Duration::ZERO, false).text;
            prop_assert_eq!(direct_text.split(['\n', '\r', '\u{2028}']).count(), 2);
            prop_assert_eq!(progress.format_status(Duration::ZERO, true).text, "Working for 0s\n▸ Tool0");
        }

        #[test]
        fn tail_is_a_bounded_suffix_of_the_text(markdown in "(é|😀|\\*\\*|`|\n| |x){0,60}", max_bytes in 0..40_usize) {
            let tail = format_tail(&markdown, max_bytes).text;
            let suffix = tail.trim_start_matches('…');
            prop_assert!(suffix.len() <= max_bytes && RichText::from_markdown(&markdown).text.ends_with(suffix));
        }
    }
}
