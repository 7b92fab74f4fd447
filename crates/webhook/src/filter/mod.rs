//! Event filters, as in `--events workflow_run:failure,pull_request`.

mod vocabulary;

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sluice_core::model::origin::{RejectionCode, RejectionReason};

use self::vocabulary::Vocabulary;
use crate::scheme::Scheme;
use crate::summary::event_type::{EventType, parse_keyword};

const MAX_REASONS: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filter(Vec<Term>);

/// Keywords separated by `:`, all of which must match an event. A leading `-` excludes the event.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String")]
struct Term(String);

impl TryFrom<String> for Term {
    type Error = &'static str;

    fn try_from(term: String) -> Result<Self, Self::Error> {
        let term = Self(term.trim().to_ascii_lowercase());
        let is_valid =
            |keyword: &str| !keyword.is_empty() && !keyword.contains(|c: char| c == ',' || c.is_whitespace());
        if term.keywords().all(|keyword| keyword == "*" || (is_valid(keyword) && !keyword.contains('*'))) {
            Ok(term)
        } else {
            Err("expected events such as `push` or `workflow_run:failure`, or `default` or `all`")
        }
    }
}

impl Term {
    fn is_exclusion(&self) -> bool {
        self.0.starts_with('-')
    }

    fn keywords(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.trim_start_matches('-').split(':')
    }

    fn matches(&self, event_type: &EventType) -> bool {
        self.keywords().all(|keyword| match keyword {
            "all" | "*" => true,
            "default" => !event_type.is_noise,
            keyword => match keyword.split_once('=') {
                Some(field) => event_type.attributes().any(|attribute| attribute == field),
                None => event_type.matches_keyword(keyword),
            },
        })
    }

    /// A keyword of the form `FIELD=VALUE` may have any value, so that a filter can name what `vocabulary` lacks.
    fn find_error(&self, vocabulary: &Vocabulary) -> Option<String> {
        let mut field_names = self.keywords().filter_map(|keyword| Some(keyword.split_once('=')?.0));
        if let Some(name) = field_names.find(|name| !matches!(*name, "event" | "action" | "status" | "severity")) {
            return Some(format!("{name:?} is not a field. The fields are event, action, status and severity."));
        }
        let words =
            self.keywords().filter(|keyword| !keyword.contains('=') && !matches!(*keyword, "all" | "*" | "default"));
        if let Some(word) = words.clone().find(|word| parse_keyword(Some(word)).is_none()) {
            return Some(format!(
                "{word:?} is not a keyword: expected up to 64 letters, digits, `_`, `-`, `.` and `/`."
            ));
        }
        vocabulary.find_error(&words.flat_map(|word| word.split('.')).collect::<Vec<_>>())
    }
}

impl Filter {
    /// Returns an error message for the first term that can never match an event of `scheme`.
    pub fn find_invalid_term(&self, scheme: Scheme) -> Option<String> {
        self.0.iter().find_map(|term| {
            let error = term.find_error(Vocabulary::for_scheme(scheme))?;
            Some(format!(
                "the term {:?} can never match: {error} For a value that Sluice does not know, write FIELD=VALUE, as in severity=p1",
                term.0
            ))
        })
    }

    /// A filter that has only exclusions applies them to the default set.
    fn accepts(&self, event_type: &EventType) -> bool {
        let (exclusions, inclusions): (Vec<_>, Vec<_>) = self.0.iter().partition(|term| term.is_exclusion());
        let matches = |term: &&Term| term.matches(event_type);
        let is_included = if inclusions.is_empty() { !event_type.is_noise } else { inclusions.iter().any(matches) };
        is_included && !exclusions.iter().any(matches)
    }
}

impl FromStr for Filter {
    type Err = &'static str;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        list.trim_end_matches(',').split(',').map(|term| term.to_owned().try_into()).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|term| &*term.0).collect::<Vec<_>>().join(","))
    }
}

/// Applies filters. Each distinct reason uses a log row, so at most `MAX_REASONS` event types get their own.
#[derive(Default)]
pub struct FilterEvaluator {
    logged_labels: Mutex<HashSet<String>>,
}

impl FilterEvaluator {
    pub fn evaluate(&self, filter: Option<&Filter>, event_type: &EventType) -> Result<(), RejectionReason> {
        let cause = match filter {
            Some(filter) if !filter.accepts(event_type) => "does not match this sender's --events",
            None if event_type.is_noise => "is excluded by default; --events can include it",
            _ => return Ok(()),
        };
        let mut logged_labels = self.logged_labels.lock();
        let label = event_type.to_string();
        if logged_labels.len() < MAX_REASONS {
            logged_labels.insert(label.clone());
        }
        let label = logged_labels.get(&label).map_or("an event", String::as_str);
        Err(RejectionReason::new(RejectionCode::EventFiltered, format!("filtered: {label} {cause}")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn filter_accepts_events_that_match_any_term() {
        let event_types = [
            EventType::new(Some("workflow_run")).with_action(Some("completed")).with_status(Some("timed_out")),
            EventType::new(Some("workflow_run")).with_action(Some("requested")).with_noise(true),
            EventType::new(Some("incident.responder.added")),
            EventType::new(Some("pull_request_review")),
        ];
        for (list, expected) in [
            ("workflow_run:failure, pull_request", [true, false, false, false]),
            ("Workflow_Run", [true, true, false, false]),
            ("incident,requested", [false, true, true, false]),
            ("incident:added", [false, false, true, false]),
            ("workflow_run.requested,workflow_run.added", [false, true, false, false]),
            ("workflow_run.completed:failed", [true, false, false, false]),
            ("workflow_run.completed.failure,incident.added", [true, false, false, false]),
            ("completed.timed_out", [true, false, false, false]),
            ("status=timed_out,action=workflow_run", [true, false, false, false]),
            ("default", [true, false, true, true]),
            ("-incident", [true, false, false, true]),
            ("all,-timed_out", [false, true, true, true]),
        ] {
            let filter: Filter = list.parse().unwrap();
            assert_eq!(event_types.each_ref().map(|event_type| filter.accepts(event_type)), expected, "{list}");
        }
        for list in ["", "a,,b", "a:", "a b", "work*"] {
            assert!(list.parse::<Filter>().is_err(), "{list}");
        }
    }

    #[test]
    fn evaluator_bounds_distinct_reasons() {
        let evaluator = FilterEvaluator::default();
        let make_noise = |index| EventType::new(Some(format!("kind{index}"))).with_noise(true);
        let reason = |index| evaluator.evaluate(None, &make_noise(index)).unwrap_err().message;
        assert_eq!((0..1000).map(reason).collect::<HashSet<_>>().len(), MAX_REASONS + 1);
    }

    proptest! {
        #![proptest_config(crate::proptest_config::make_seeded_config())]

        #[test]
        fn term_that_matches_an_event_is_never_invalid(
            term in "(workflow_run|push|completed|fail(ure|ed)|error|all|status=failure|x)([:.](workflow_run|completed|failure|error|all|é|)){0,3}",
        ) {
            let event_type = EventType::new(Some("workflow_run")).with_action(Some("completed")).with_outcome(Some("failure"));
            let Ok(filter) = term.parse::<Filter>() else { return Ok(()) };
            let error = filter.find_invalid_term(Scheme::Gitea);
            prop_assert!(error.is_none() || !filter.accepts(&event_type), "{:?}", error);
        }
    }
}
