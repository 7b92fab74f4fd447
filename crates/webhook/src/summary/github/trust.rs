//! Trust rules for each part of a GitHub payload.
//!
//! The rules depend on the payload's structure, since the event type header is not signed. `sender` only triggered the
//! event, so it gives no trust to a part that has its own author.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::authors::Authors;
use crate::payload::fields::Fields;
use crate::payload::redact::{ARRAY_ITEM, TrustRules, is_in_list};
use crate::summary::safe_names::is_safe_name;

/// Top-level keys that GitHub or the repository's administrators write.
const ADMIN_KEYS: &str = "action alert assignee enterprise installation label member milestone organization repository \
    repositories repositories_added repositories_removed requested_reviewer requested_team rule scope security_advisory sender team zen";
/// Top-level keys that only an account with push access can write.
const PUSH_ACCESS_KEYS: &str = "base_ref branch branches compare context description master_branch name \
    package pusher pusher_type ref ref_type registry_package release target_url";
/// Top-level keys that describe a CI run.
const CI_KEYS: &str =
    "check_run check_suite deployment deployment_status environment workflow workflow_job workflow_run";
/// The triggers of runs whose title only an account with push access can write.
pub const TRUSTED_TRIGGERS: [&str; 7] =
    ["push", "create", "release", "schedule", "workflow_dispatch", "repository_dispatch", "dynamic"];

/// Which texts of a workflow run are by listed authors. The store persists the field names.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RunTrust {
    /// The branch, the commit and the names in the workflow file.
    pub code: bool,
    /// The run name, into which a workflow can interpolate an issue or pull request title.
    pub name: bool,
}

pub struct Trust<'a> {
    payload: &'a Value,
    authors: &'a Authors,
    run: RunTrust,
}

impl<'a> Trust<'a> {
    pub fn new(payload: &'a Value, authors: &'a Authors, run: Option<RunTrust>) -> Self {
        let mut trust = Self { payload, authors, run: RunTrust { code: false, name: false } };
        trust.run = run.or_else(|| trust.evaluate_run()).unwrap_or_else(|| trust.infer_run());
        trust
    }

    /// Whether `account` is listed by name or ID, or as the repository's owner.
    pub fn is_listed(&self, account: &Value) -> bool {
        let login = account.text("login|username");
        let is_owner = login.is_some() && login == self.payload.text("repository.owner.login");
        login.is_some_and(|login| self.authors.has_name(&login))
            || account.id("id").is_some_and(|id| self.authors.has_id(id))
            || (is_owner && self.authors.has_role("OWNER"))
    }

    /// Whether `account`, which is known to have repository access, is trusted.
    pub fn is_trusted_collaborator(&self, account: &Value) -> bool {
        self.authors.has_role("COLLABORATOR") || self.is_listed(account)
    }

    fn is_this_repository(&self, repository: &Value) -> bool {
        let is_equal = |key| repository.has(key) && repository.at(key) == self.payload.at("repository").at(key);
        is_equal("id") && (is_equal("full_name") || !repository.has("full_name"))
    }

    /// `text` is an issue, pull request, discussion, comment or review.
    fn has_listed_author(&self, text: &Value) -> bool {
        text.text("author_association").is_some_and(|role| self.authors.has_role(&role))
            || self.is_listed(text.at("user"))
    }

    /// Returns the subject of the event. A comment takes precedence over its issue.
    fn find_subject(&self) -> &Value {
        let parts =
            ["comment", "review", "answer", "issue", "pull_request", "discussion"].map(|key| self.payload.at(key));
        parts.into_iter().find(|part| part.is_object()).unwrap_or(&Value::Null)
    }

    /// The editor of a text counts as one of its authors.
    fn is_trusted_text(&self, text: &Value) -> bool {
        let editor = self.payload.at("sender");
        let is_edited = self.payload.at("action") == "edited" && std::ptr::eq(text, self.find_subject());
        self.has_listed_author(text)
            && (!is_edited || editor.at("login") == text.at("user.login") || self.is_listed(editor))
    }

    /// Anyone may open a pull request from anyone's fork.
    fn is_trusted_branch(&self) -> bool {
        let pull = self.payload.at("pull_request");
        let owner = pull.at("head.repo.owner");
        let is_author_fork = owner.has("login") && owner.at("login") == pull.at("user.login");
        self.has_listed_author(pull)
            && (self.is_this_repository(pull.at("head.repo")) || is_author_fork || self.is_listed(owner))
    }

    /// A push may contain other authors' commits, and GitHub's merge message contains a fork's branch and title.
    fn is_trusted_commit(&self, commit: &Value) -> bool {
        let (author, pusher) = (commit.at("author"), self.payload.at("sender"));
        let is_by_pusher = author.has("username") && author.at("username") == pusher.at("login");
        ((is_by_pusher && self.is_trusted_collaborator(pusher)) || self.is_listed(author))
            && !self.is_fork_merge(commit.at("message"))
    }

    fn is_fork_merge(&self, message: &Value) -> bool {
        let merged =
            message.as_str().and_then(|message| message.strip_prefix("Merge pull request #")?.split_once(" from "));
        let owner = self.payload.text("repository.owner.login");
        merged.is_some_and(|(_, source)| source.split('/').next() != owner.as_deref())
    }

    /// `None` unless the payload names the repository that the run's code is from.
    pub fn evaluate_run(&self) -> Option<RunTrust> {
        let run = Some(self.payload.at("workflow_run")).filter(|run| run.has("head_repository"))?;
        let source = run.at("head_repository");
        let code = if self.is_this_repository(source) {
            self.is_trusted_collaborator(run.at("actor"))
        } else {
            self.is_listed(source.at("owner"))
        };
        let is_workflow_name = run.at("name") == self.payload.at("workflow.name");
        Some(RunTrust { code, name: code && (is_workflow_name || self.has_trusted_trigger()) })
    }

    fn has_trusted_trigger(&self) -> bool {
        self.payload.is_one_of("workflow_run.event", &TRUSTED_TRIGGERS)
    }

    /// For a payload with no stored run. A job is never trusted: neither its sender nor the repository's visibility
    /// shows whose code ran.
    fn infer_run(&self) -> RunTrust {
        let payload = self.payload;
        let suite = payload.get("check_suite").unwrap_or(payload.at("check_run.check_suite"));
        let is_own_branch = suite.items("pull_requests").iter().any(|pull| {
            self.is_this_repository(pull.at("head.repo")) && pull.at("head.ref") == suite.at("head_branch")
        });
        // Another app's check and a deployment made through the API belong to no workflow run.
        let is_external_check = suite.text("app.slug").is_some_and(|slug| slug != "github-actions");
        let is_api_deployment = payload.has("deployment") && !payload.has("workflow_run");
        let is_private = (is_external_check || is_api_deployment) && payload.is_set("repository.private");
        let code = ((is_own_branch || is_private) && self.authors.has_role("COLLABORATOR"))
            || (is_api_deployment && self.is_listed(payload.at("sender")));
        RunTrust { code, name: code }
    }
}

impl TrustRules for Trust<'_> {
    fn is_trusted(&self, path: &[&str], part: &Value, parent_trusted: bool) -> bool {
        let can_push = || self.is_trusted_collaborator(self.payload.at("sender"));
        match path {
            ["client_payload" | "inputs"] => can_push(),
            ["client_payload" | "inputs", ..] => parent_trusted,
            _ if part.has("author_association") => self.is_trusted_text(part),
            ["issue" | "pull_request" | "discussion" | "comment" | "review"] => self.is_trusted_text(part),
            ["changes"] => self.is_trusted_text(self.find_subject()),
            ["pull_request", "head"] | [.., "diff_hunk"] => self.is_trusted_branch(),
            ["comment", "path"] | ["thread", "comments", ARRAY_ITEM, "path"] if self.payload.has("pull_request") => {
                self.is_trusted_branch()
            }
            ["pull_request", "base"]
            | ["issue" | "pull_request" | "discussion", "labels" | "milestone" | "category"] => true,
            ["commits", ARRAY_ITEM] | ["head_commit"] => self.is_trusted_commit(part),
            // A status lists the branches that contain its commit; the list is empty for a fork's commit.
            ["commit"] => can_push() && !self.payload.items("branches").is_empty(),
            ["sender", "name" | "email"] => self.is_listed(self.payload.at("sender")),
            ["alert", "most_recent_instance"] | ["alert", "instances", ARRAY_ITEM] => {
                part.text("ref").is_some_and(|name| name.starts_with("refs/heads/"))
            }
            // `workflow_dispatch` names its workflow by a path.
            ["workflow"] if part.is_string() => can_push(),
            ["workflow_run", "name"] | ["workflow_job", "workflow_name"] => self.run.name || is_safe_name(part),
            ["workflow" | "workflow_job" | "check_run", "name"] | ["workflow_job", "steps", ARRAY_ITEM, "name"] => {
                parent_trusted || is_safe_name(part)
            }
            ["workflow_run", "display_title"] => {
                parent_trusted && self.has_trusted_trigger() && !self.is_fork_merge(part)
            }
            [.., "head_commit" | "commit", "message"] => parent_trusted && !self.is_fork_merge(part),
            ["workflow_run", "repository"] => true,
            // These include pull requests that unlisted authors open from this repository into their forks.
            [.., "pull_requests", ARRAY_ITEM] => parent_trusted && self.is_this_repository(part.at("base.repo")),
            [key] if is_in_list(key, CI_KEYS) => self.run.code,
            [key] => is_in_list(key, ADMIN_KEYS) || (is_in_list(key, PUSH_ACCESS_KEYS) && can_push()),
            _ => parent_trusted,
        }
    }
}
