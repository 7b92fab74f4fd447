//! Redacts untrusted text from a payload, before any other use of it.
//!
//! Text is untrusted unless the provider's `TrustRules` accept it. An untrusted part keeps only the values that the
//! platform generates: numbers, IDs, times, states, account names and links to numbered resources.

use serde_json::Value;

/// The placeholder for redacted text.
pub const REDACTED: &str = "[left out]";
/// The path segment of an array item.
pub const ARRAY_ITEM: &str = "*";

/// Space-separated keys whose values the platform generates.
const PLATFORM_KEYS: &str = "action author_association build_failure_reason build_status callback_id channel \
    channel_type conclusion detailed_merge_status event event_name event_type failure_reason id login merge_status \
    noteable_type object_kind severity side source state state_reason status subtype team timestamp ts type user \
    username user_username visibility";
const PLATFORM_KEY_SUFFIXES: [&str; 8] =
    ["_at", "_ts", "sha", "commit_id", "channel_id", "event_id", "team_id", "user_id"];
/// Path segments that may precede a link's number. No name that an untrusted author chose precedes them.
const NUMBERED_RESOURCES: &str = "issues pull discussions runs job jobs merge_requests pipelines work_items snippets";
/// Names so common that they carry no information, whoever chose them.
const COMMON_NAMES: [&str; 6] = ["", "main", "master", "production", "staging", "preview"];

pub trait TrustRules {
    /// Whether the text in `part`, at `path`, may be delivered.
    fn is_trusted(&self, path: &[&str], part: &Value, parent_trusted: bool) -> bool;
}

pub fn redact(payload: &Value, rules: &impl TrustRules) -> Value {
    copy_redacted(payload, rules, &mut Vec::new(), false)
}

fn copy_redacted<'a>(part: &'a Value, rules: &impl TrustRules, path: &mut Vec<&'a str>, is_trusted: bool) -> Value {
    let key = path.last().copied().unwrap_or_default();
    let mut copy_child = |segment: &'a str, part: &'a Value| {
        path.push(segment);
        let copied = copy_redacted(part, rules, path, rules.is_trusted(path, part, is_trusted));
        path.pop();
        copied
    };
    match part {
        Value::Array(items) => items.iter().map(|item| copy_child(ARRAY_ITEM, item)).collect(),
        Value::Object(members) => {
            let members = members.iter().filter(|(key, _)| is_trusted || is_token(key));
            members.map(|(key, member)| (key, copy_child(key, member))).collect()
        }
        Value::String(text) if !is_trusted && !is_platform_value(key, text) => REDACTED.into(),
        other => other.clone(),
    }
}

/// Whether any text in `part` was redacted.
pub fn has_redactions(part: &Value) -> bool {
    match part {
        Value::Array(items) => items.iter().any(has_redactions),
        Value::Object(members) => members.values().any(has_redactions),
        other => other == REDACTED,
    }
}

pub fn is_in_list(key: &str, keys: &str) -> bool {
    keys.split(' ').any(|known| known == key)
}

fn is_platform_value(key: &str, text: &str) -> bool {
    match key {
        _ if COMMON_NAMES.contains(&text) => true,
        "url" | "html_url" => is_numbered_link(text),
        "before" | "after" => is_number(text),
        // GitLab writes its times with spaces.
        _ if key.ends_with("_at") => text.len() <= 40 && text.bytes().all(|b| b"0123456789-+:. TZUC".contains(&b)),
        _ => {
            (is_in_list(key, PLATFORM_KEYS) || PLATFORM_KEY_SUFFIXES.iter().any(|suffix| key.ends_with(suffix)))
                && is_token(text)
        }
    }
}

fn is_token(text: &str) -> bool {
    text.len() <= 64 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-+.:[]".contains(&byte))
}

/// Decimal, or a commit's hexadecimal.
fn is_number(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A commit link may point into a fork and contain its name, unless it links to a comment in this repository.
fn is_numbered_link(link: &str) -> bool {
    let (page, anchor) = link.split_once('#').unwrap_or((link, ""));
    let mut segments = page.rsplit('/');
    let (number, resource) = (segments.next().unwrap_or_default(), segments.next().unwrap_or_default());
    is_number(number)
        && is_token(anchor)
        && (is_in_list(resource, NUMBERED_RESOURCES) || (resource == "commit" && !anchor.is_empty()))
}
