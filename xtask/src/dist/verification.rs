//! Checksums, and the check of the binaries that a package installs.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::cargo::{Binaries, FEATURES, read_output};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Returns the binaries in `directory`. Fails unless each one runs and prints the workspace's version.
pub fn verify_binaries(directory: &Path) -> Result<Binaries> {
    let binaries = Binaries::from_directory(directory)?;
    for feature in FEATURES {
        let version = read_output(Command::new(binaries.get_path(feature)?).arg("--version").current_dir(directory))?;
        ensure!(
            version.trim_ascii() == format!("sluice-{feature} {VERSION}").as_bytes(),
            "sluice-{feature} --version did not print {VERSION}"
        );
    }
    Ok(binaries)
}

/// Returns a line for `sha256sum --check`.
pub fn format_checksum(root: &Path, file: &Path) -> Result<String> {
    let digest = hex::encode(Sha256::digest(fs::read(root.join(file))?));
    Ok(format!("{digest}  {}\n", file.to_string_lossy().replace('\\', "/")))
}
