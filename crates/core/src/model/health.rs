//! The current problems of a process, and the diagnostics of `doctor`.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// The stable code of a problem. A process has at most one problem for each component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HealthComponent {
    /// `.env` and the credentials.
    Settings,
    /// Flags and optional variables.
    Options,
    /// `access.json`.
    Access,
    Store,
    /// Storing inbound events.
    Intake,
    Delivery,
    /// The connection to the platform, or the listening socket.
    Receiving,
    /// A condition on the platform that loses messages while the receiver keeps running.
    Platform,
    Backfill,
    /// Sending stored messages.
    Outbox,
    /// The host would discard events.
    Host,
    /// The host does not confirm that it has read events.
    Receipts,
    /// The host cannot start an agent.
    Agent,
    /// Recording the start or the end of a turn.
    Turns,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub code: HealthComponent,
    pub message: String,
}

impl Problem {
    /// Includes the causes of an `anyhow::Error`.
    pub fn new(code: HealthComponent, error: impl Display) -> Self {
        Self { code, message: format!("{error:#}") }
    }
}

/// Each problem is logged once, and `status` shows it until it is cleared.
#[derive(Clone, Default)]
pub struct Health(watch::Sender<BTreeMap<HealthComponent, String>>);

impl Health {
    /// Replaces the previous problem of `component`.
    pub fn report(&self, component: HealthComponent, error: impl Display) {
        let message = format!("{error:#}");
        if self.0.send_if_modified(|problems| problems.insert(component, message.clone()).as_ref() != Some(&message)) {
            tracing::warn!("{message}");
        }
    }

    pub fn clear(&self, component: HealthComponent) {
        if self.0.borrow().contains_key(&component) {
            self.0.send_if_modified(|problems| {
                problems.remove(&component).inspect(|message| tracing::info!("Resolved: {message}")).is_some()
            });
        }
    }

    /// Reports the error of `result`, or clears `component` if it is `Ok`.
    pub fn track<T, E: Display>(&self, component: HealthComponent, result: &Result<T, E>) {
        match result {
            Ok(_) => self.clear(component),
            Err(error) => self.report(component, error),
        }
    }

    pub fn list_problems(&self) -> Vec<Problem> {
        self.0.borrow().iter().map(|(&code, message)| Problem::new(code, message)).collect()
    }

    /// Notifies the subscribers again, because registering a process resets its stored problems.
    pub(crate) fn republish_problems(&self) {
        self.0.send_if_modified(|problems| !problems.is_empty());
    }

    pub(crate) fn subscribe_to_changes(&self) -> watch::Receiver<BTreeMap<HealthComponent, String>> {
        self.0.subscribe()
    }
}

/// The result of a failed check. `message` and `suggestion` must not contain a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    /// An error prevents the channel from working. A warning does not.
    pub is_error: bool,
    pub code: Option<HealthComponent>,
    pub message: String,
    pub suggestion: String,
}

impl Diagnostic {
    pub fn error(message: impl Into<String>, suggestion: impl Into<String>) -> Self {
        Self { is_error: true, code: None, message: message.into(), suggestion: suggestion.into() }
    }

    pub fn warning(message: impl Into<String>, suggestion: impl Into<String>) -> Self {
        Self { is_error: false, ..Self::error(message, suggestion) }
    }

    /// Marks an error that `status` also reports as a [`Problem`] with `code`, so that `doctor` prints it only once.
    pub fn with_code(self, code: HealthComponent) -> Self {
        Self { code: Some(code), ..self }
    }
}
