//! Caches the trust in each workflow run. Only the run's payload identifies its source repository; a job's doesn't.

use serde_json::Value;
use sluice_core::store::{Store, error};

use super::trust::RunTrust;
use crate::authors::Authors;
use crate::payload::fields::Fields;
use crate::summary::hash_to_hex;

/// Returns the trust in the run that `payload` belongs to: stored if the payload itself shows it as `trust`,
/// and loaded otherwise. `None` if the run is unknown.
pub async fn resolve_run_trust(
    store: &Store,
    sender_name: &str,
    authors: &Authors,
    payload: &Value,
    trust: Option<RunTrust>,
) -> error::Result<Option<RunTrust>> {
    let keys = build_cache_keys(authors, payload);
    if !keys.is_empty() {
        let Some(trust) = trust else {
            let json = store.senders().get_cached_value(sender_name, keys).await?;
            return Ok(json.and_then(|json| serde_json::from_str(&json).ok()));
        };
        store.senders().set_cached_value(sender_name, keys, serde_json::json!(trust).to_string()).await?;
    }
    Ok(trust)
}

/// IDs are unique only on one GitHub server, so a key includes the repository ID. It includes a hash of `authors`,
/// because a result is valid only for the list that it was computed from.
fn build_cache_keys(authors: &Authors, payload: &Value) -> Vec<String> {
    let (authors_hash, repository) =
        (hash_to_hex(authors.to_string()), payload.id("repository.id").unwrap_or_default());
    let id_paths = [
        ("run", "workflow_run.id|workflow_job.run_id"),
        ("suite", "workflow_run.check_suite_id|check_suite.id|check_run.check_suite.id"),
    ];
    let build_key = |(kind, path)| Some(format!("{authors_hash}/{repository}/{kind}/{}", payload.id(path)?));
    id_paths.into_iter().filter_map(build_key).collect()
}
