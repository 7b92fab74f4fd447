//! Trust rules for the parts of a Gitea or Forgejo payload that differ from GitHub's.
//!
//! These payloads have no `author_association`. Their `repository.permissions` can't replace it, because it does not
//! say which user it describes.

use serde_json::Value;

use crate::authors::Authors;
use crate::payload::fields::Fields;
use crate::payload::redact::TrustRules;
use crate::summary::github::trust::{RunTrust, TRUSTED_TRIGGERS, Trust as GithubTrust};
use crate::summary::safe_names::is_safe_name;

pub struct Trust<'a> {
    payload: &'a Value,
    github: GithubTrust<'a>,
}

/// `None` unless `payload` describes a workflow run. A run doesn't name its source repository, so only its trigger
/// shows that the code is the repository's own.
pub fn evaluate_run(payload: &Value, authors: &Authors) -> Option<RunTrust> {
    let run = payload.get("workflow_run").or(payload.get("run"))?;
    let actor = run.get("actor").unwrap_or(run.at("trigger_user"));
    let is_trusted = run.is_one_of("trigger_event|event", &TRUSTED_TRIGGERS)
        && GithubTrust::new(payload, authors, None).is_trusted_collaborator(actor);
    Some(RunTrust { code: is_trusted, name: is_trusted })
}

impl<'a> Trust<'a> {
    pub fn new(payload: &'a Value, authors: &'a Authors, stored_run: Option<RunTrust>) -> Self {
        Self { payload, github: GithubTrust::new(payload, authors, evaluate_run(payload, authors).or(stored_run)) }
    }
}

impl TrustRules for Trust<'_> {
    fn is_trusted(&self, path: &[&str], part: &Value, parent_trusted: bool) -> bool {
        let sender = self.payload.at("sender");
        let can_push = || self.github.is_trusted_collaborator(sender);
        let text = part.as_str().unwrap_or_default();
        match path {
            // An account includes its user's profile: full name, description, location and website.
            _ if part.has("login") => self.github.is_listed(part),
            // The parent of a fork has another owner, and `event_payload` is another payload as one string.
            [.., "parent" | "event_payload"] | ["last_run"] => false,
            // A merge message is attributed to the user who merged, but contains the pull request's title and branch.
            [.., "message" | "display_title"] | ["run", "title"] if text.starts_with("Merge pull request '") => false,
            // A review has no `user`: its author is the sender. A wiki may be writable by every user.
            ["review" | "page" | "comment"] if path == ["review"] || part.is_string() => self.github.is_listed(sender),
            // Migrated text is attributed to the user who imported it.
            ["issue" | "comment"] if part.text("original_author").is_some() => false,
            // The server builds these links from the repository's URL and a number.
            ["issue" | "pull_request" | "comment", "html_url"] => {
                self.payload.text("repository.html_url").is_some_and(|url| text.starts_with(&*url))
            }
            ["run", "repository"] => true,
            ["compare_url"] => can_push(),
            // Actions has a negative user ID. Its context is `WORKFLOW / JOB (TRIGGER)`, also for a fork's workflow.
            ["context"] if sender.id("id").is_none() => {
                (text.ends_with(" (push)") && can_push()) || is_safe_name(&text.replace(" (pull_request)", "").into())
            }
            ["run"] => self.github.is_trusted(&["workflow_run"], part, parent_trusted),
            ["job"] => self.github.is_trusted(&["workflow_job"], part, parent_trusted),
            ["job", "name"] => parent_trusted || is_safe_name(part),
            _ => self.github.is_trusted(path, part, parent_trusted),
        }
    }
}
