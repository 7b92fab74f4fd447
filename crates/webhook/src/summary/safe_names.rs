//! An allowlist of common workflow, job and step names.
//!
//! A job's payload often doesn't identify whose code it ran. A short name that consists only of these words is still
//! delivered: it identifies what failed, and can hardly carry an instruction to the model.

use serde_json::Value;

use crate::payload::redact::is_in_list;

const MAX_WORDS: usize = 8;
/// None of these words denotes an address, a secret or a lasting action, as `deploy`, `merge` or `delete` would.
const SAFE_WORDS: &str = "actions analysis analyze and android arm artifact artifacts audit bazel bench benchmark benchmarks \
    beta black build builds bun bundle cache cargo check checkout checks ci clang clippy cmake code codeql compile \
    complete coverage debug deno dependencies deps doc docker docs documentation dotnet e end eslint flake fmt format \
    formatting gcc github go golangci gradle image install integration ios java jdk jest job jobs js latest lint linter \
    linters linting linux macos make matrix maven msrv mvn mypy nightly node npm php playwright pnpm post prettier py \
    pytest python quality rspec rubocop ruby ruff run rust rustfmt scan set setup smoke stable static style suite test \
    testing tests toolchain tox ts tsc type typecheck types typescript ubuntu unit up v validate verify vet vitest wasm \
    windows x yarn";

pub fn is_safe_name(name: &Value) -> bool {
    let Some(name) = name.as_str().filter(|name| name.len() <= 80) else { return false };
    let words = name.split(|c: char| c.is_ascii_digit() || " -_/@(),.:".contains(c)).filter(|word| !word.is_empty());
    words.clone().count() <= MAX_WORDS
        && words.into_iter().all(|word| is_in_list(&word.to_ascii_lowercase(), SAFE_WORDS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_with_unlisted_word_is_not_safe() {
        for name in ["CI", "test (ubuntu-22.04, py311)", "Run actions/checkout@v4", "e2e", "Run cargo fmt --check"] {
            assert!(is_safe_name(&name.into()), "{name}");
        }
        for name in ["Run make deploy", "test; test", "test\ntest", "tést", "run run run run run run run run run"] {
            assert!(!is_safe_name(&name.into()), "{name}");
        }
    }
}
