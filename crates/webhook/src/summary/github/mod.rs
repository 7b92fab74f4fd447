//! Selects the summarizer for a GitHub event, and summarizes repository events.

pub mod ci;
mod conversation;
pub mod runs;
pub mod trust;

use serde_json::Value;
use sluice_core::model::text::format_count;

use self::trust::Trust;
use super::event_type::EventType;
use super::{DeliveryContext, Summary, format_ref, generic, is_zero_sha, prepend};
use crate::payload::Payload;
use crate::payload::fields::Fields;
use crate::payload::redact::{is_in_list, redact};

/// Keys that every event has, which are therefore not its subject.
const CONTEXT_KEYS: &str = "changes enterprise installation organization repository sender";

/// Forgejo's run events have the repository inside the run.
pub const REPOSITORY_PATHS: &str = "repository.full_name|run.repository.full_name";

/// A redacted payload and its type.
pub struct Event<'a> {
    /// The name of the service, for the headline.
    pub platform: &'static str,
    pub event_type: EventType,
    pub body: &'a Value,
}

impl Event<'_> {
    /// Starts a summary whose headline is the platform, the repository and `description`.
    pub fn start_summary(&self, event_type: EventType, description: String) -> Summary {
        let location = self.body.text(REPOSITORY_PATHS).or_else(|| self.body.text("organization.login"));
        Summary::new(
            event_type,
            join_words![self.platform, location.map(|location| format!("{location}:")), description],
        )
    }

    fn format_actor(&self) -> Option<String> {
        prepend("by ", self.body.text("sender.login"))
    }

    /// Starts a summary whose description is `subject`, the action and the actor.
    pub fn summarize_action(&self, subject: String) -> Summary {
        self.start_summary(self.event_type.clone(), join_words![subject, self.body.text("action"), self.format_actor()])
    }
}

pub fn summarize(context: &DeliveryContext, payload: &mut Payload) -> Summary {
    payload.replace_value(redact(&payload.value, &Trust::new(&payload.value, context.authors, context.run)));
    let body = &payload.value;
    let event_type = EventType::new(context.kind).with_action(body.text("action"));
    summarize_event(&Event { platform: "GitHub", event_type, body }).scope_to_repository(body.text(REPOSITORY_PATHS))
}

pub fn summarize_event(event: &Event) -> Summary {
    let body = event.body;
    match &*event.event_type.kind {
        "workflow_run" => ci::summarize_run(event),
        "workflow_job" => ci::summarize_job(event),
        "check_run" => ci::summarize_check_run(event),
        "check_suite" => ci::summarize_check_suite(event),
        "status" => ci::summarize_status(event),
        "deployment" | "deployment_status" => ci::summarize_deployment(event),
        "issues" | "pull_request" | "discussion" => conversation::summarize_thread(event),
        "issue_comment" | "commit_comment" | "discussion_comment" | "pull_request_review_comment" => {
            conversation::summarize_comment(event, "comment", body.at("comment"))
        }
        "pull_request_review" => conversation::summarize_comment(event, "review", body.at("review")),
        "pull_request_review_thread" => {
            conversation::summarize_comment(event, "review thread", &body.at("thread.comments")[0])
        }
        "push" => summarize_push(event),
        "create" | "delete" => summarize_ref_change(event),
        "release" => summarize_release(event),
        "repository_dispatch" | "workflow_dispatch" => summarize_dispatch(event),
        _ if body.at("alert").is_object() => summarize_alert(event),
        _ => summarize_other_event(event),
    }
}

fn summarize_push(event: &Event) -> Summary {
    let (body, commits) = (event.body, event.body.items("commits"));
    // Gitea lists only the newest commits, and has no `created` or `deleted`.
    let commit_count = format_count(body.id("total_commits").unwrap_or(0).max(commits.len() as u64), "commit");
    let verb = match () {
        () if body.is_set("deleted") || is_zero_sha(body, "after") => "deleted".into(),
        () if body.is_set("forced") => format!("force-pushed {commit_count} to"),
        () => format!("pushed {commit_count} to"),
    };
    let name = body.text("ref");
    let new = (body.is_set("created") || is_zero_sha(body, "before")).then_some("new");
    let description = join_words![body.text("sender.login|pusher.name"), verb, new, name.as_deref().map(format_ref)];
    let mut summary = event.start_summary(event.event_type.clone(), description);
    summary.add_pushed_commits(name, commits);
    summary.add_attribute("commit", body.text("head_commit.id"));
    summary.add_link(body.text("compare|compare_url"));
    summary
}

fn summarize_ref_change(event: &Event) -> Summary {
    let verb = if event.event_type.kind == "create" { "created" } else { "deleted" };
    let description = join_words![event.body.text("ref_type"), event.body.text("ref"), verb, event.format_actor()];
    let mut summary = event.start_summary(event.event_type.clone(), description);
    summary.add_link(event.body.text("repository.html_url"));
    summary
}

fn summarize_release(event: &Event) -> Summary {
    let release = event.body.at("release");
    let noun = if release.is_set("prerelease") { "pre-release" } else { "release" };
    let mut summary = event.summarize_action(join_words![noun, release.text("tag_name")]);
    summary.add_detail("Name", release.text("name"));
    summary.add_link(release.text("html_url"));
    summary.add_quote(release.text("body"));
    summary.thread = prepend("/releases/", release.text("id"));
    summary
}

fn summarize_dispatch(event: &Event) -> Summary {
    let mut summary = event.summarize_action(join_words![&*event.event_type.kind, event.body.text("workflow")]);
    summary.add_branch(event.body.text("branch|ref"));
    generic::add_subject_details(&mut summary, event.body.get("client_payload").unwrap_or(event.body.at("inputs")));
    summary
}

/// From Dependabot, code scanning or secret scanning.
fn summarize_alert(event: &Event) -> Summary {
    let alert = event.body.at("alert");
    let severity = alert.text("security_advisory.severity|rule.security_severity_level|rule.severity|severity");
    let mut summary = event
        .summarize_action(join_words![event.event_type.kind.replace('_', " "), prepend("#", alert.text("number"))]);
    summary.event_type = summary.event_type.with_severity(severity.as_ref());
    let problem = alert.text("security_advisory.summary|rule.description|secret_type_display_name|secret_type");
    summary.add_detail("Problem", problem);
    summary.add_detail("Severity", severity);
    let package = join_words![
        alert.text("dependency.package.name|affected_package_name"),
        alert.text("security_vulnerability.vulnerable_version_range|affected_range"),
        prepend("in ", alert.text("dependency.manifest_path")),
    ];
    summary.add_detail("Package", Some(package));
    summary.add_detail("Fixed in", alert.text("security_vulnerability.first_patched_version.identifier|fixed_in"));
    let ids = ["security_advisory.cve_id", "security_advisory.ghsa_id", "rule.id"].map(|path| alert.text(path));
    summary.add_list("Known as", ids.into_iter().flatten());
    let location = alert.at("most_recent_instance.location");
    summary.add_source_location(location.text("path"), location.text("start_line"));
    summary.add_link(alert.text("html_url"));
    summary.thread = prepend(&format!("/{}/", event.event_type.kind), alert.text("number"));
    summary
}

fn summarize_other_event(event: &Event) -> Summary {
    let mut summary = event.summarize_action(event.event_type.kind.clone());
    summary.event_type.is_noise = event.event_type.kind == "ping";
    let mut parts = event.body.as_object().into_iter().flatten();
    let subject = parts.find(|(key, part)| (part.is_object() || part.is_array()) && !is_in_list(key, CONTEXT_KEYS));
    let non_object_body = Some(event.body).filter(|body| !body.is_object());
    if let Some(subject) = subject.map(|(_, part)| part).or(non_object_body) {
        generic::add_subject_details(&mut summary, subject);
    }
    summary.add_link(event.body.text("repository.html_url"));
    summary
}
