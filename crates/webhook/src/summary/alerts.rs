//! Summarizes an alert group from Alertmanager, or from Grafana, whose format is a superset.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use serde_json::Value;
use sluice_core::event::truncate::MAX_VALUE;
use sluice_core::model::text::format_count;
use sluice_types::text::sanitize_line;

use super::event_type::EventType;
use super::{Summary, format_list, generic, hash_to_hex, prepend};
use crate::payload::fields::Fields;

/// In descending order of severity.
const SEVERITIES: [&str; 12] =
    ["emergency", "fatal", "critical", "page", "high", "error", "major", "warning", "medium", "minor", "low", "info"];
/// The annotations that describe the problem, which are listed first.
const PRIORITY_KEYS: [&str; 3] = ["summary", "description", "message"];

pub fn summarize(platform: &str, payload: &Value) -> Summary {
    if payload.at("alerts").is_array() {
        summarize_group(platform, payload)
    } else if payload.has("ruleName") || payload.has("state") {
        summarize_legacy_rule(platform, payload)
    } else {
        generic::summarize(platform, payload)
    }
}

fn summarize_group(platform: &str, group: &Value) -> Summary {
    let is_resolved =
        |alert: &Value| alert.text("status").or_else(|| group.text("status")).as_deref() == Some("resolved");
    let mut alerts: Vec<_> = group.items("alerts").iter().collect();
    alerts.sort_by_cached_key(|alert| (is_resolved(alert), get_severity_rank(alert)));
    let resolved_count = alerts.iter().filter(|alert| is_resolved(alert)).count();
    let is_mixed = (1..alerts.len()).contains(&resolved_count);

    let severity = alerts.first().and_then(|alert| alert.text("labels.severity"));
    let event_type = EventType::new(Some("alert"))
        .with_status(group.text("status"))
        .with_severity(severity.or_else(|| group.text("commonLabels.severity")));
    let mut seen = HashSet::new();
    let names =
        alerts.iter().filter_map(|alert| alert.text("labels.alertname")).filter(|name| seen.insert(name.clone()));
    let names = format_list(names).or_else(|| group.text("commonLabels.alertname").map(Into::into));
    let total = format_count((alerts.len() as u64).saturating_add(group.id("truncatedAlerts").unwrap_or(0)), "alert");
    let total = if is_mixed { format!("({total}, {resolved_count} resolved):") } else { format!("({total}):") };
    let mut summary = Summary::new(event_type, join_words![platform, group.text("status"), total, names.as_ref()]);
    summary.add_attribute("alert", group.text("commonLabels.alertname"));

    summary.add_detail("Labels", format_labels(group, "commonLabels", &Value::Null));
    for (key, text) in list_annotations(group, "commonAnnotations", &Value::Null).into_iter().take(6) {
        summary.add_detail(&sanitize_line(key, 40), Some(text));
    }
    summary.add_bullets(alerts.iter().map(|alert| {
        let annotations = list_annotations(alert, "annotations", group.at("commonAnnotations"));
        let values = alert.scalars("values").map(|(key, value)| format!("{key}={value}"));
        join_words![
            (is_mixed && is_resolved(alert)).then_some("[resolved]"),
            alert.text("labels.alertname"),
            format_labels(alert, "labels", group.at("commonLabels")).map(|labels| format!("({labels})")),
            prepend("since ", alert.text("startsAt").as_deref().map(truncate_to_seconds)),
            prepend("| ", format_list(annotations.iter().take(3).map(|(key, text)| format!("{key}: {text}")))),
            prepend("| ", format_list(values)),
        ]
    }));
    let source = alerts.iter().find_map(|alert| alert.text("panelURL|generatorURL"));
    summary.add_link(source.filter(|url| url.len() <= MAX_VALUE).or_else(|| group.text("externalURL")));

    // Before version 4, `groupKey` is a number, and often 0.
    let labels: BTreeMap<_, _> = group.scalars("groupLabels").collect();
    let key = group.at("groupKey").as_str().map_or_else(|| format!("{labels:?}"), str::to_owned);
    summary.thread = Some(format!("group-{}", hash_to_hex(join_words![group.text("receiver")] + &key)));
    // Without a key or labels, unrelated alerts share the thread.
    if group.at("groupKey").is_string() || !labels.is_empty() {
        summary.coalesce_alert_states();
    }
    summary
}

/// `high` is PagerDuty's urgency for an incident that pages a responder.
pub fn is_critical_severity(severity: &str) -> bool {
    matches!(severity, "emergency" | "fatal" | "critical" | "page" | "high")
}

fn get_severity_rank(alert: &Value) -> usize {
    let severity = alert.text("labels.severity").unwrap_or_default();
    SEVERITIES.iter().position(|known| known.eq_ignore_ascii_case(&severity)).unwrap_or(SEVERITIES.len())
}

/// Returns the members of `part[path]` that differ from `common`, except Grafana's internal `__` keys.
fn iter_distinct<'a>(
    part: &'a Value,
    path: &'a str,
    common: &'a Value,
) -> impl Iterator<Item = (&'a str, Cow<'a, str>)> {
    part.scalars(path).filter(move |(key, _)| !key.starts_with("__") && common[key] != part[path][key])
}

fn format_labels(part: &Value, path: &str, common: &Value) -> Option<String> {
    let labels = iter_distinct(part, path, common).filter(|(key, _)| *key != "alertname");
    format_list(labels.map(|(key, value)| format!("{key}={value}")))
}

fn list_annotations<'a>(part: &'a Value, path: &'a str, common: &'a Value) -> Vec<(&'a str, Cow<'a, str>)> {
    let mut entries: Vec<_> = iter_distinct(part, path, common).collect();
    entries.sort_by_key(|(key, _)| PRIORITY_KEYS.iter().position(|known| known == key).unwrap_or(PRIORITY_KEYS.len()));
    entries
}

fn truncate_to_seconds(time: &str) -> String {
    let Some((seconds, fraction)) = time.split_once('.') else { return time.to_owned() };
    format!("{seconds}{}", fraction.trim_start_matches(|c: char| c.is_ascii_digit()))
}

/// Grafana before version 8 sends a single rule, with different state names.
fn summarize_legacy_rule(platform: &str, rule: &Value) -> Summary {
    let state = rule.text("state");
    let status = match state.as_deref() {
        Some("alerting") => Some("firing"),
        Some("ok") => Some("resolved"),
        other => other,
    };
    let event_type = EventType::new(Some("alert")).with_status(status).with_severity(rule.text("tags.severity"));
    let headline = join_words![platform, status.map(|status| format!("{status}:")), rule.text("ruleName|title")];
    let mut summary = Summary::new(event_type.with_noise(status == Some("pending")), headline);
    summary.add_attribute("alert", rule.text("ruleName"));
    summary.add_detail("Labels", format_labels(rule, "tags", &Value::Null));
    summary.add_detail("Message", rule.text("message"));
    let format_match = |entry: &Value| join_words![entry.text("metric"), prepend("= ", entry.text("value"))];
    summary.add_bullets(rule.items("evalMatches").iter().map(format_match));
    summary.add_link(rule.text("ruleUrl"));
    summary.thread = prepend("rule-", rule.text("ruleId"));
    summary.coalesce_alert_states();
    summary
}
