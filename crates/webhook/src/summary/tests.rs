//! Property tests of every provider's summary, for arbitrary payload structures.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;

const SCHEMES: [Scheme; 9] = [
    Scheme::Gitea,
    Scheme::Github,
    Scheme::Gitlab,
    Scheme::Alertmanager,
    Scheme::Grafana,
    Scheme::Sentry,
    Scheme::Pagerduty,
    Scheme::Slack,
    Scheme::Standard,
];
const KINDS: &str = "workflow_run workflow_job check_run check_suite status deployment_status issues pull_request \
    issue_comment pull_request_review pull_request_review_thread push create release repository_dispatch ping \
    pipeline build deployment merge_request note issue error event_alert metric_alert comment \
    wiki message incident.triggered";
const OBJECT_KEYS: &str = "workflow_run workflow_job check_run check_suite issue pull_request comment review thread comments \
    head repo user author commits head_commit steps changes object_attributes merge_request builds last_commit alerts \
    labels annotations data event messages incident exception values stacktrace frames tags files attachments \
    run job forkee repository parent sender";
const TEXT_KEYS: &str = "title body name message description note ref head_branch display_title path source_branch url \
    html_url text summary a_new_field";
const SCALAR_KEYS: &str =
    "object_kind type action status conclusion id number sha head_sha startsAt user_id truncatedAlerts";
const UNTRUSTED_TEXT: &str = "untrusted author's text";

fn select_word(words: &'static str) -> impl Strategy<Value = String> {
    select(words.split(' ').collect::<Vec<_>>()).prop_map(String::from)
}

fn arbitrary_tree(key: BoxedStrategy<String>, leaf: BoxedStrategy<Value>) -> impl Strategy<Value = Value> {
    let object = move |inner| prop::collection::vec((key.clone(), inner), 0..8).prop_map(Value::from_iter);
    let inner = object.clone();
    let part = leaf.prop_recursive(
        4,
        64,
        6,
        move |part| prop_oneof![3 => inner(part.clone()), 1 => prop::collection::vec(part, 0..3).prop_map(Value::from)],
    );
    object(part.boxed())
}

/// Returns the summary and the content of the payload file.
fn summarize_body(scheme: Scheme, kind: &str, authors: &Authors, body: &Value) -> Option<(Summary, String)> {
    let mut payload = Payload::parse(scheme, body.to_string().as_bytes()).unwrap();
    let context = DeliveryContext { scheme, kind: Some(kind), authors, run: None };
    let SummaryOutcome::Event(summary) = summarize(&context, &mut payload) else { return None };
    let mut file = Vec::new();
    payload.write_to(&mut file).unwrap();
    Some((*summary, String::from_utf8(file).unwrap()))
}

proptest! {
    #![proptest_config(crate::proptest_config::make_seeded_config())]

    #[test]
    fn summary_is_bounded_for_missing_null_and_mistyped_fields(
        mut body in arbitrary_tree(
            prop_oneof![select_word(OBJECT_KEYS), select_word(TEXT_KEYS), select_word(SCALAR_KEYS)].boxed(),
            prop_oneof![
                Just(Value::Null),
                any::<bool>().prop_map(Value::from),
                select(vec![json!(0), json!(-1), json!(u64::MAX), json!(0.5), json!(""), json!("é🙂\n".repeat(900))]),
                select_word(KINDS).prop_map(Value::from),
            ].boxed(),
        ),
        kind in select_word(KINDS),
    ) {
        (body["object_kind"], body["user_id"]) = (json!(kind), json!("U1"));
        let authors = "U1,OWNER,COLLABORATOR".parse().unwrap();
        for scheme in SCHEMES {
            let Some((summary, _)) = summarize_body(scheme, &kind, &authors, &body) else {
                prop_assert_eq!(scheme, Scheme::Slack);
                continue;
            };
            prop_assert!((1..=sluice_core::event::truncate::MAX_CONTENT).contains(&summary.render_content().len()));
            prop_assert!(summary.attributes.iter().all(|(_, value)| value.len() <= MAX_VALUE));
        }
    }

    #[test]
    fn unlisted_author_text_is_redacted_from_event_and_file(
        mut body in arbitrary_tree(prop_oneof![3 => select_word(OBJECT_KEYS), 2 => select_word(TEXT_KEYS)].boxed(), Just(json!(UNTRUSTED_TEXT)).boxed()),
        kind in select_word(KINDS),
    ) {
        // Only parts with an author of their own: the rest of a payload is the repository's.
        let authored = "workflow_run workflow_job check_run check_suite issue pull_request comment review thread changes \
            object_attributes merge_request data job";
        body.as_object_mut().unwrap().retain(|key, _| authored.split(' ').any(|part| part == key));
        for part in body.as_object_mut().unwrap().values_mut().filter_map(Value::as_object_mut) {
            part.remove("labels");
        }
        body["object_kind"] = json!("note");
        for scheme in [Scheme::Github, Scheme::Gitlab, Scheme::Gitea] {
            let (summary, file) = summarize_body(scheme, &kind, &Authors::default_for(scheme), &body).unwrap();
            let all = format!("{} {:?} {:?} {file}", summary.render_content(), summary.attributes, summary.thread);
            prop_assert!(!all.contains(UNTRUSTED_TEXT), "{}", all);
        }
    }
}
