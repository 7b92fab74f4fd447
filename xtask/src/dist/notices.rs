//! Third-party license notices, which must be distributed with the binaries.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cargo;

const HEADER: &str = "Sluice is built and tested with the crates below. Each is followed by its license.
SQLite is in the public domain. Slack's emoji names are from emoji-datasource, copyright Cal Henderson, under the MIT license.
";

/// Returns each distinct license text once, after the list of crates that use it on `target_triple`.
pub fn collect_notices(target_triple: &str) -> Result<String> {
    let (metadata, mut crates_by_license) =
        (cargo::read_metadata(&format!("--filter-platform {target_triple}"))?, BTreeMap::<String, String>::new());
    for package in metadata["packages"].as_array().into_iter().flatten().filter(|package| !package["source"].is_null())
    {
        let get_field = |name: &str| package[name].as_str().unwrap_or_default();
        let crate_directory =
            Path::new(get_field("manifest_path")).parent().context("manifest_path has no parent directory")?;
        let mut files: Vec<_> = fs::read_dir(crate_directory)?.flatten().map(|entry| entry.path()).collect();
        files.retain(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
            file.is_file() && ["LICEN", "COPYING", "NOTICE"].iter().any(|prefix| name.starts_with(prefix))
        });
        let mut license_texts = files
            .iter()
            .map(|file| Ok(String::from_utf8_lossy(&fs::read(file)?).into()))
            .collect::<Result<Vec<String>>>()?;
        license_texts.extend(
            license_texts
                .is_empty()
                .then(|| "These crates do not include the text of their declared license.\n".into()),
        );
        for text in license_texts {
            *crates_by_license.entry(text).or_default() += &format!(
                "{} {} ({}) {}\n",
                get_field("name"),
                get_field("version"),
                get_field("license"),
                get_field("repository")
            );
        }
    }
    Ok(crates_by_license
        .iter()
        .fold(HEADER.into(), |notices, (text, crates)| notices + &format!("\n{:=<80}\n{crates}\n{text}", "")))
}
