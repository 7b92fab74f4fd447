//! A multiple-choice question, and the interpretation of clicks and text as its answer. No I/O.

use serde::{Deserialize, Serialize};
use sluice_types::text::sanitize_line;

use crate::chat::model::address::ChatAddress;
use crate::chat::model::button::{Button, ButtonAction, QuestionInput};
use crate::model::ids::PromptId;
use crate::model::time::Timestamp;

/// Stored, because any process may receive the answer.
#[derive(Default, Serialize, Deserialize)]
pub struct Question {
    pub labels: Vec<String>,
    pub is_multi_select: bool,
    pub selected_indexes: Vec<usize>,
    pub for_approvers: bool,
    /// The chat whose turn asked the question.
    pub turn_chat: Option<ChatAddress>,
    /// Whether the session also serves other conversations, whose messages must not be taken as the answer.
    pub is_session_shared: bool,
    /// By the platform's clock. An earlier message is not an answer.
    pub asked_at: Timestamp,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Selection(Vec<String>),
    FreeText(String),
}

impl Answer {
    pub fn to_text(&self) -> String {
        match self {
            Self::Selection(labels) => labels.join(", "),
            Self::FreeText(text) => text.clone(),
        }
    }
}

pub enum InputOutcome {
    Answered(Answer),
    SelectionChanged,
    EmptySelection,
}

impl Question {
    /// Option numbers would be ambiguous next to a numeric label, and below a plan with numbered steps.
    pub fn is_numbered(&self) -> bool {
        !self.for_approvers && self.labels.iter().all(|label| label.trim().parse::<f64>().is_err())
    }

    pub fn make_buttons(&self, prompt_id: PromptId) -> Vec<Button> {
        let make_button =
            |label: &str, input| Button::new(sanitize_line(label, 57), &ButtonAction::Answer { prompt_id, input });
        let options =
            self.labels.iter().enumerate().map(|(index, label)| match self.selected_indexes.contains(&index) {
                true => make_button(&format!("✓ {label}"), QuestionInput::Deselect(index)),
                false => make_button(label, QuestionInput::Select(index)),
            });
        options.chain(self.is_multi_select.then(|| make_button("Done", QuestionInput::Submit))).collect()
    }

    /// Returns `None` if the index in `input` is out of range.
    pub fn apply_input(&mut self, input: QuestionInput) -> Option<InputOutcome> {
        let index = match input {
            QuestionInput::Submit if self.selected_indexes.is_empty() => return Some(InputOutcome::EmptySelection),
            QuestionInput::Submit => return Some(InputOutcome::Answered(self.make_answer(&self.selected_indexes))),
            QuestionInput::Select(index) | QuestionInput::Deselect(index) => {
                (index < self.labels.len()).then_some(index)?
            }
        };
        if !self.is_multi_select {
            return Some(InputOutcome::Answered(self.make_answer(&[index])));
        }
        self.selected_indexes.retain(|&selected| selected != index);
        self.selected_indexes.extend((input == QuestionInput::Select(index)).then_some(index));
        Some(InputOutcome::SelectionChanged)
    }

    /// Accepts an option's label or number, or several numbers if `is_multi_select`. Anything else is free text.
    pub fn parse_answer(&self, text: &str) -> Answer {
        let normalize = |text: &str| text.trim().trim_end_matches(['.', '!']).to_lowercase();
        let normalized = normalize(text);
        let by_label = self.labels.iter().position(|label| normalize(label) == normalized).map(|index| vec![index]);
        let parse_numbers = || {
            let parse_index =
                |token: &str| token.parse::<usize>().ok()?.checked_sub(1).filter(|&index| index < self.labels.len());
            let indexes: Vec<_> = normalized
                .split([',', ' '])
                .filter(|token| !token.is_empty())
                .map(parse_index)
                .collect::<Option<_>>()?;
            (self.is_numbered() && (indexes.len() == 1 || (indexes.len() > 1 && self.is_multi_select)))
                .then_some(indexes)
        };
        by_label
            .or_else(parse_numbers)
            .map_or_else(|| Answer::FreeText(text.to_owned()), |indexes| self.make_answer(&indexes))
    }

    pub fn make_answer(&self, indexes: &[usize]) -> Answer {
        let labels = self.labels.iter().enumerate().filter(|(index, _)| indexes.contains(index));
        Answer::Selection(labels.map(|(_, label)| label.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_answer_selects_options_only_if_unambiguous() {
        let (colours, sizes) = (["Red", "Green", "Blue"], ["2", "4", "8"]);
        for (labels, is_multi_select, text, expected) in [
            (colours, false, "green.", "Green"),
            (colours, false, "2", "Green"),
            (colours, false, "4", "4"),
            (colours, false, "1, 3", "1, 3"),
            (colours, true, "3,1 1", "Red, Blue"),
            (colours, true, "1 or 3", "1 or 3"),
            (sizes, false, "2", "2"),
            (sizes, false, "1", "1"),
        ] {
            let question = Question { labels: labels.map(Into::into).into(), is_multi_select, ..Question::default() };
            assert_eq!(question.parse_answer(text).to_text(), expected, "{text}");
        }
    }
}
