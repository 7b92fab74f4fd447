//! Obtains a bot's credentials from the user. They are saved only after the platform has accepted them.

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use sluice_types::text::sanitize_line;

use crate::chat::channel::ChatChannel;
use crate::chat::model::profile::{Credential, Profile};
use crate::chat::setup::diagnostics::{is_rejection, query_platform};
use crate::print_line;
use crate::state::StateDir;
use crate::state::env::Env;
use crate::terminal::prompt::Prompter;
use crate::terminal::report::DiagnosticReport;

const MAX_INPUT_BYTES: u64 = 16 << 10;

pub async fn obtain_credentials(
    channel: &ChatChannel,
    from_stdin: bool,
    state: &StateDir,
    prompter: &Prompter,
) -> Result<()> {
    let (&Profile { title, credentials, .. }, saved_env) = (channel.profile, Env::load(state)?);
    // The environment overrides `.env`, so an exported credential cannot be replaced here.
    let (exported, replaceable): (Vec<_>, Vec<_>) =
        credentials.iter().partition(|credential| Env::get_exported(credential.variable).is_some());
    for Credential { variable, .. } in exported {
        ensure!(!from_stdin, "{variable} is set in the environment, which would override --token-stdin. Unset it");
        print_line!("Using {variable} from the environment.");
    }
    let can_prompt = prompter.is_interactive() && !replaceable.is_empty();
    let mut env = if from_stdin { read_from_stdin(saved_env.clone(), credentials)? } else { saved_env.clone() };
    let mut requested = replaceable.clone();
    requested.retain(|credential| can_prompt && env.get(credential.variable).is_none());
    let diagnostics = loop {
        for Credential { variable, source } in &requested {
            print_line!("\n{source}");
            let input = prompter.read_secret(&format!("Paste {variable} (it stays hidden):"))?;
            let value = parse_value(&input, variable).context("no token was given, and nothing was saved")?;
            env = env.with_value(variable, &value);
        }
        // The error is an `AdapterError` if a request was sent.
        let verification = async { anyhow::Ok(query_platform(&*channel.create_adapter(state, &env)?, title).await?) };
        match verification.await {
            Ok((bot, diagnostics)) => {
                let (handle, link) = (sanitize_line(&bot.handle, 100), sanitize_line(&bot.link, 500));
                print_line!("Authenticated as @{handle}: {link}");
                if !can_prompt || !requested.is_empty() || prompter.confirm("Keep this bot?", true).await? {
                    break diagnostics;
                }
            }
            Err(error) if can_prompt && error.downcast_ref().is_none_or(is_rejection) => print_line!("{error:#}"),
            Err(error) => bail!("{error:#}. Nothing was saved"),
        }
        requested.clone_from(&replaceable);
    };
    for Credential { variable, .. } in credentials {
        if let Some(value) = env.get(variable).filter(|value| saved_env.get_saved(variable).as_ref() != Some(value)) {
            Env::save(state, variable, &value)?;
            print_line!("Saved {variable} in {}, readable only by you.", state.env_file().display());
        }
    }
    state.create()?;
    let mut report = DiagnosticReport::without_passes();
    diagnostics.into_iter().for_each(|diagnostic| report.add_diagnostic(diagnostic));
    Ok(())
}

/// A line that names its variable may be at any position. Other lines are assigned to `credentials` in order.
fn read_from_stdin(mut env: Env, credentials: &[Credential]) -> Result<Env> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut bytes).context("failed to read standard input")?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#')).collect();
    for (index, Credential { variable, .. }) in credentials.iter().enumerate() {
        let line = lines.iter().find(|line| line.contains(variable)).or(lines.get(index));
        let value = line.and_then(|line| parse_value(line, variable));
        env = env.with_value(variable, &value.with_context(|| format!("standard input has no {variable}"))?);
    }
    Ok(env)
}

/// `input` is a bare value, a quoted value or a line of a `.env` file.
fn parse_value(input: &str, variable: &str) -> Option<String> {
    let parse_line = |line: &str| Env::parse(line).ok()?.get_saved(variable);
    parse_line(input).or_else(|| parse_line(&format!("{variable}={input}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn parse_value_accepts_bare_quoted_and_exported_tokens(token in "[A-Za-z0-9:._-]{1,60}={0,2}") {
            for input in [format!(" {token}\r"), format!("'{token}'"), format!("export BOT_TOKEN=\"{token}\"")] {
                prop_assert_eq!(parse_value(&input, "BOT_TOKEN"), Some(token.clone()));
            }
        }
    }
}
