//! The keywords that each scheme's events can have, so that a filter term that can never match is detected.

use sluice_core::state::keys::find_similar_key;

use crate::payload::redact::is_in_list;
use crate::scheme::Scheme;

/// Each list is separated by spaces.
pub struct Vocabulary {
    events: &'static str,
    actions: &'static str,
    statuses: &'static str,
    severities: &'static str,
    /// The events that have no action, status or severity.
    plain_events: &'static str,
    /// The events with a field whose values the user defines, such as a severity label. `*` means every event.
    custom_events: &'static str,
    /// Other names of events, which the service uses in its settings or payloads.
    aliases: &'static str,
}

const EMPTY: Vocabulary = Vocabulary {
    events: "",
    actions: "",
    statuses: "",
    severities: "",
    plain_events: "",
    custom_events: "",
    aliases: "",
};
const CI_STATUSES: &str = "action_required approved blocked cancelled changes_requested commented completed created \
    dismissed error failed failure in_progress inactive merged neutral pending queued requested requested_action \
    rerequested running skipped stale startup_failure success timed_out waiting warning";
const ALERT_SEVERITIES: &str = "critical emergency error fatal high info low major medium minor page warning";

const GITHUB: Vocabulary = Vocabulary {
    events: "branch_protection_configuration branch_protection_rule check_run check_suite code_scanning_alert \
        commit_comment create custom_property custom_property_values delete dependabot_alert deploy_key deployment \
        deployment_protection_rule deployment_review deployment_status discussion discussion_comment fork \
        github_app_authorization gollum installation installation_repositories installation_target issue_comment \
        issue_dependencies issue_relates_to issues label marketplace_purchase member membership merge_group meta \
        milestone org_block organization package page_build personal_access_token_request ping project project_card \
        project_column projects_v2 projects_v2_item projects_v2_status_update public pull_request pull_request_review \
        pull_request_review_comment pull_request_review_thread push registry_package release repository \
        repository_advisory repository_dispatch repository_import repository_ruleset repository_vulnerability_alert \
        secret_scanning_alert secret_scanning_alert_location secret_scanning_scan security_advisory \
        security_and_analysis sponsorship star status sub_issues team team_add watch workflow_dispatch workflow_job \
        workflow_run",
    actions: "added added_to_repository answered appeared_in_branch approved archived assigned assignees_changed \
        auto_dismissed auto_merge_disabled auto_merge_enabled auto_reopened blocked blocked_by_added \
        blocked_by_removed blocking_added blocking_removed cancelled category_changed changed checks_requested closed \
        closed_by_user completed converted converted_to_draft create created deleted demilestoned denied dequeued \
        destroyed disabled dismiss dismissed edited enabled enqueued field_added field_removed fixed in_progress \
        labeled locked member_added member_invited member_removed metadata_created metadata_removed milestoned moved \
        new_permissions_accepted opened parent_issue_added parent_issue_removed pending_cancellation pending_change \
        pending_change_cancelled pending_tier_change pinned prereleased privatized promote_to_enterprise publicized \
        publicly_leaked published purchased queued ready_for_review reintroduced rejected relates_to_added \
        relates_to_removed released removed removed_from_repository renamed reopen reopened reopened_by_user reordered \
        reported requested requested_action rerequested resolve resolved restored review_request_removed \
        review_requested revoked stacked started sub_issue_added sub_issue_removed submitted suspend synchronize \
        tier_changed transferred typed unanswered unarchived unassigned unblocked unlabeled unlocked unpinned \
        unpublished unresolved unsuspend untyped updated updated_assignment validated waiting withdrawn",
    statuses: CI_STATUSES,
    severities: "critical error high info low medium moderate none note warning",
    plain_events: "create delete fork gollum ping public push",
    custom_events: "repository_dispatch",
    ..EMPTY
};
const GITEA: Vocabulary = Vocabulary {
    events: "create delete fork issue_comment issues package pull_request pull_request_review push release repository \
        status wiki workflow_job workflow_run",
    actions: "assigned closed completed created deleted demilestoned edited failure in_progress job_completed \
        job_status_changed label_cleared label_updated milestoned new_job_attempt new_run_attempt opened published \
        queued recover renamed reopened requested review_request_removed review_requested reviewed run_completed \
        run_status_changed success synchronized unassigned updated waiting",
    statuses: CI_STATUSES,
    severities: "error info",
    plain_events: "create delete fork push",
    aliases: "action_run_failure action_run_recover action_run_success issue_assign issue_label issue_milestone \
        pull_request_approved pull_request_assign pull_request_comment pull_request_label pull_request_milestone \
        pull_request_rejected pull_request_review_approved pull_request_review_comment pull_request_review_rejected \
        pull_request_review_request pull_request_sync workflow_job_blocked workflow_job_cancelled workflow_job_failure \
        workflow_job_running workflow_job_skipped workflow_job_success workflow_job_waiting workflow_run_blocked \
        workflow_run_cancelled workflow_run_failure workflow_run_running workflow_run_skipped workflow_run_success \
        workflow_run_waiting",
    ..EMPTY
};
const GITLAB: Vocabulary = Vocabulary {
    events: "access_token deploy_token deployment emoji feature_flag gitlab_subscription_member_approval \
        gitlab_subscription_member_approvals group_create group_destroy group_rename issue job key_create key_destroy \
        merge_request milestone note pipeline project_create project_destroy project_rename project_transfer \
        project_update push release repository_update subgroup_create subgroup_destroy tag_push \
        user_access_request_revoked_for_group user_access_request_revoked_for_project user_access_request_to_group \
        user_access_request_to_project user_add_to_group user_add_to_team user_create user_destroy user_failed_login \
        user_remove_from_group user_remove_from_team user_rename user_update_for_group user_update_for_team \
        vulnerability wiki_page work_item",
    actions: "approval approve approved award close create delete deny enqueue merge open reopen revoke unapproval \
        unapproved update",
    statuses: "approved blocked canceled canceling created failed failure manual pending preparing rejected running \
        scheduled skipped success waiting_for_callback waiting_for_resource",
    severities: "error info",
    plain_events: "push tag_push",
    aliases: "build confidential_issue confidential_note expiring_access_token expiring_deploy_token",
    ..EMPTY
};
const ALERTS: Vocabulary = Vocabulary {
    events: "alert",
    statuses: "firing no_data paused pending resolved",
    severities: ALERT_SEVERITIES,
    custom_events: "*",
    ..EMPTY
};
const SENTRY: Vocabulary = Vocabulary {
    events: "activity_alert comment error event_alert installation issue metric_alert preprod_artifact seer",
    actions: "archived assigned build_distribution_completed coding_completed coding_started created critical deleted \
        ignored iteration_completed iteration_started open pr_created resolved root_cause_completed root_cause_started \
        size_analysis_completed solution_completed solution_started triggered unresolved updated warning",
    statuses: "firing ignored resolved unresolved",
    severities: "critical debug error fatal info warning",
    custom_events: "seer",
    ..EMPTY
};
/// PagerDuty's types are dotted, and each component is a keyword.
const PAGERDUTY: Vocabulary = Vocabulary {
    actions: "acknowledge acknowledged action_invocation added annotate annotated assign assigned changed completed \
        conference_bridge created custom_field_values delegate delegated deleted escalate escalated incident \
        incident_type pagey ping priority_updated reassigned reopened replied resolve resolved responder role service \
        service_updated started status_update_published task terminated trigger triggered unacknowledge unacknowledged \
        updated workflow",
    severities: "high low",
    ..EMPTY
};
const SLACK: Vocabulary = Vocabulary {
    events: "app_home_opened app_mention block_actions message message_action outgoing_webhook reaction_added \
        reaction_removed shortcut slash_command view_submission",
    custom_events: "* slash_command",
    ..EMPTY
};
const CUSTOM: Vocabulary = Vocabulary { custom_events: "*", ..EMPTY };

impl Vocabulary {
    pub fn for_scheme(scheme: Scheme) -> &'static Self {
        match scheme {
            Scheme::Github => &GITHUB,
            Scheme::Gitea => &GITEA,
            Scheme::Gitlab => &GITLAB,
            Scheme::Alertmanager | Scheme::Grafana => &ALERTS,
            Scheme::Sentry => &SENTRY,
            Scheme::Pagerduty => &PAGERDUTY,
            Scheme::Slack => &SLACK,
            Scheme::Standard | Scheme::Bearer => &CUSTOM,
        }
    }

    fn list_fields(&self) -> [&'static str; 4] {
        [self.events, self.actions, self.statuses, self.severities]
    }

    /// Returns why no event can match all of `keywords`, with a suggestion.
    pub fn find_error(&self, keywords: &[&str]) -> Option<String> {
        let is_custom_event = |keyword: &&str| is_in_list(keyword, self.custom_events);
        if keywords.iter().any(is_custom_event) {
            return None;
        }
        let unknown_error = keywords.iter().find_map(|keyword| self.describe_unknown_keyword(keyword));
        let mut pairs = keywords.iter().flat_map(|first| keywords.iter().map(move |second| (*first, *second)));
        unknown_error.or_else(|| pairs.find_map(|(first, second)| self.describe_conflict(first, second)))
    }

    fn describe_unknown_keyword(&self, keyword: &str) -> Option<String> {
        let mut known: Vec<_> =
            self.list_fields().into_iter().chain([self.aliases]).flat_map(str::split_whitespace).collect();
        known.extend(["all", "default"].into_iter().filter(|_| !self.list_fields().concat().is_empty()));
        if known.contains(&keyword) {
            return None;
        }
        let allows_custom_values = is_in_list("*", self.custom_events);
        let find_by_prefix =
            || known.iter().copied().find(|known| keyword.starts_with(known) || known.starts_with(keyword));
        let suggestion = match find_similar_key(keyword, &known) {
            Some(similar) => format!("Did you mean {similar:?}?"),
            None if allows_custom_values => return None,
            None => match find_by_prefix() {
                Some(similar) => format!("Did you mean {similar:?}?"),
                None if self.events.is_empty() => format!("The keywords are: {}.", self.actions),
                None => format!("The event types are: {}.", self.events),
            },
        };
        Some(format!("{keyword:?} is not a known event type, action, status or severity. {suggestion}"))
    }

    fn describe_conflict(&self, first: &str, second: &str) -> Option<String> {
        let get_fields = |keyword| self.list_fields().map(|field| is_in_list(keyword, field));
        let is_exclusive = |fields: [bool; 4]| fields.iter().filter(|&&is_member| is_member).count() == 1;
        // `failure` and `failed` match several statuses, and PagerDuty's keywords are components of one type.
        let is_combinable = |keyword| matches!(keyword, "failure" | "failed") || self.events.is_empty();
        if first == second {
            None
        } else if is_in_list(first, self.plain_events)
            && is_exclusive(get_fields(first))
            && !is_in_list(second, self.events)
        {
            Some(format!("a {first} event has no action, status or severity. Did you mean {first:?}?"))
        } else if get_fields(first) == get_fields(second)
            && is_exclusive(get_fields(first))
            && !is_combinable(first)
            && !is_combinable(second)
        {
            Some(format!("no event is both {first} and {second}. Did you mean \"{first},{second}\"?"))
        } else {
            None
        }
    }
}
