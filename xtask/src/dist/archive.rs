//! The release archive: binaries, plugins, completions, manual pages, docs and checksums.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap_complete::{Generator, Shell};

use super::verification::{format_checksum, verify_binaries};
use crate::cargo::{self, Binaries, FEATURES, read_output};

const INCLUDED_PATHS: [&str; 9] = [
    ".claude-plugin",
    "plugins",
    "contrib",
    "docs",
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE-APACHE",
    "LICENSE-MIT",
];
const SHELLS: [Shell; 4] = [Shell::Bash, Shell::Zsh, Shell::Fish, Shell::PowerShell];

/// Creates `NAME.tar.gz` in `output_directory`, and returns its path.
pub fn build_archive(binaries: &Binaries, notices: &str, name: &str, output_directory: &Path) -> Result<PathBuf> {
    let (staging, extraction) = (tempfile::tempdir_in(output_directory)?, tempfile::tempdir_in(output_directory)?);
    stage_files(binaries, notices, &staging.path().join(name))?;

    // Paths are relative because GNU tar parses a drive letter as a host name. COPYFILE_DISABLE omits macOS metadata files.
    let archive = format!("{name}.tar.gz");
    let run_tar = |mode: &str, working_directory: &Path| {
        read_output(
            Command::new("tar")
                .args([mode, &format!("../{archive}"), name])
                .env("COPYFILE_DISABLE", "1")
                .current_dir(working_directory),
        )
    };
    run_tar("-czf", staging.path())?;
    run_tar("-xzf", extraction.path())?;
    verify_binaries(&extraction.path().join(name).join("bin"))?;
    Ok(output_directory.join(archive))
}

fn stage_files(binaries: &Binaries, notices: &str, root: &Path) -> Result<()> {
    let [bin, completions, manual] = ["bin", "completions", "man"].map(|name| root.join(name));
    [&bin, &completions, &manual].into_iter().try_for_each(fs::create_dir_all)?;
    for feature in FEATURES {
        let (program, name) = (binaries.get_path(feature)?, format!("sluice-{feature}"));
        fs::copy(program, bin.join(cargo::format_binary_name(feature)))?;
        if feature == "host" {
            clap_mangen::generate_to(sluice_host::build_cli(), &manual)?;
            for shell in SHELLS {
                clap_complete::generate_to(shell, &mut sluice_host::build_cli(), &name, &completions)?;
            }
        } else {
            read_output(Command::new(program).arg("manual").arg(&manual))?;
            for shell in SHELLS {
                let script = read_output(Command::new(program).args(["completions", &shell.to_string()]))?;
                fs::write(completions.join(shell.file_name(&name)), script)?;
            }
        }
    }
    for entry in INCLUDED_PATHS {
        for file in list_files(&cargo::get_workspace_root(), entry.into())? {
            fs::create_dir_all(root.join(&file).parent().unwrap_or(root))?;
            fs::copy(cargo::get_workspace_root().join(&file), root.join(&file))
                .with_context(|| format!("failed to copy {}", file.display()))?;
        }
    }
    fs::write(root.join("THIRD-PARTY.txt"), notices)?;
    let checksums =
        list_files(root, PathBuf::new())?.iter().map(|file| format_checksum(root, file)).collect::<Result<String>>()?;
    Ok(fs::write(root.join("SHA256SUMS"), checksums)?)
}

/// Returns `path` if it is a file, or else the files under it, sorted and relative to `root`.
fn list_files(root: &Path, path: PathBuf) -> Result<Vec<PathBuf>> {
    if !root.join(&path).is_dir() {
        return Ok(vec![path]);
    }
    let mut paths = Vec::new();
    for entry in fs::read_dir(root.join(&path))? {
        paths.extend(list_files(root, path.join(entry?.file_name()))?);
    }
    paths.sort();
    Ok(paths)
}
