//! Trust rules for each part of a GitLab payload. `user` only triggered the event; `author_id` is a text's author.

use serde_json::Value;

use crate::authors::Authors;
use crate::payload::fields::Fields;
use crate::payload::redact::{ARRAY_ITEM, TrustRules, is_in_list};
use crate::summary::safe_names::is_safe_name;

/// Top-level keys that GitLab or the project's maintainers write.
const ADMIN_KEYS: &str = "group_name group_path labels path_with_namespace project project_name repository";
/// Events that only a member of the project can cause, and whose text is the project's own.
const MEMBER_EVENTS: [&str; 7] =
    ["push", "tag_push", "release", "wiki_page", "feature_flag", "milestone", "vulnerability"];

pub struct Trust<'a> {
    pub payload: &'a Value,
    pub authors: &'a Authors,
}

impl Trust<'_> {
    fn is_listed(&self, account: &Value) -> bool {
        account.id("id").is_some_and(|id| self.authors.has_id(id))
            || account.text("username").is_some_and(|name| self.authors.has_name(&name))
    }

    /// A text has only its author's ID. A listed name matches if the payload maps that ID to the name.
    fn has_listed_author(&self, text: &Value) -> bool {
        let Some(author) = text.id("author_id") else { return false };
        let others = self.payload.items("assignees").iter().chain(self.payload.items("reviewers"));
        let mut accounts = std::iter::once(self.payload.at("user")).chain(others.take(100));
        self.authors.has_id(author)
            || accounts.any(|account| account.id("id") == Some(author) && self.is_listed(account))
    }

    /// A push may contain other authors' commits.
    fn is_trusted_commit(&self, commit: &Value) -> bool {
        let matches_pusher = |author_path, pusher_path| {
            commit.has(author_path) && commit.at(author_path) == self.payload.at(pusher_path)
        };
        matches_pusher("author.email", "user_email")
            || matches_pusher("author.name", "user_name")
            || commit.text("author.email").is_some_and(|email| email.contains('@') && self.authors.has_name(&email))
    }

    /// Whether a pipeline, job or deployment runs on one of the project's own branches. Only a pipeline's payload
    /// identifies the source project of a merge request.
    fn is_own_code(&self) -> bool {
        let (payload, request) = (self.payload, self.payload.at("merge_request"));
        if request.is_object() {
            return request.has("source_project_id")
                && request.at("source_project_id") == request.at("target_project_id");
        }
        !payload.is_one_of("object_attributes.source", &["merge_request_event", "external_pull_request_event"])
            && !payload.text("object_attributes.ref|ref").is_some_and(|name| name.starts_with("refs/merge-requests/"))
    }
}

impl TrustRules for Trust<'_> {
    fn is_trusted(&self, path: &[&str], part: &Value, parent_trusted: bool) -> bool {
        let is_ci = || self.payload.is_one_of("object_kind", &["pipeline", "build", "deployment"]);
        match path {
            // Their values are often credentials.
            [.., "variables"] => false,
            [.., "commit" | "last_commit", "message" | "title"]
            | ["commits", ARRAY_ITEM, "message" | "title"]
            | ["commit_title"]
                if is_merge_request_message(part) =>
            {
                false
            }
            [key] if is_in_list(key, ADMIN_KEYS) => true,
            ["user" | "assignee"] | ["assignees" | "reviewers", ARRAY_ITEM] => self.is_listed(part),
            ["object_attributes" | "merge_request" | "issue", "target" | "target_branch" | "labels"] => true,
            ["merge_request", "source_branch"] if is_ci() => self.is_own_code(),
            ["merge_request" | "issue" | "snippet" | "note" | "work_item"] => self.has_listed_author(part),
            // A comment on a diff includes the code that it refers to.
            ["object_attributes", "st_diff" | "position" | "original_position" | "change_position"] => {
                self.has_listed_author(self.payload.at("merge_request"))
            }
            // A pipeline's name can be made from its merge request's title.
            ["object_attributes", "name"] if self.payload.has("merge_request") => false,
            ["commits", ARRAY_ITEM] => self.is_trusted_commit(part),
            ["ref"] if part.as_str().is_some_and(is_merge_request_ref) => true,
            ["build_name" | "build_stage"] | ["builds", ARRAY_ITEM, "name" | "stage"] if is_safe_name(part) => true,
            [_] if is_ci() => self.is_own_code(),
            [_] if self.payload.is_one_of("object_kind|event_name", &MEMBER_EVENTS) => true,
            ["object_attributes" | "changes"] => self.has_listed_author(self.payload.at("object_attributes")),
            _ => parent_trusted,
        }
    }
}

fn is_merge_request_ref(name: &str) -> bool {
    let parts = name.strip_prefix("refs/merge-requests/").and_then(|rest| rest.split_once('/'));
    parts.is_some_and(|(number, suffix)| number.parse::<u64>().is_ok() && is_in_list(suffix, "head merge train"))
}

/// GitLab's merge message is attributed to the user who merged, but contains the merge request's branch and title
/// without their author. Git's own message has no quotes around the target.
fn is_merge_request_message(message: &Value) -> bool {
    message.as_str().is_some_and(|message| {
        (message.starts_with("Merge branch '") && message.contains("' into '"))
            || message.contains("\nSee merge request ")
    })
}
