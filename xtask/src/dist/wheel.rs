//! The Python wheel. maturin builds it from `pyproject.toml`, and derives its platform tag from the binaries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::verification::verify_binaries;
use crate::cargo::{self, Binaries, read_output};

const MATURIN_VERSION: &str = "1.17.3";
const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };

/// Installs maturin under `target_directory` unless it is there, and returns the executable's path.
pub fn install_maturin(target_directory: &Path) -> Result<PathBuf> {
    let directory = target_directory.join(format!("maturin-{MATURIN_VERSION}"));
    let executable = directory.join("bin").join(format!("maturin{}", std::env::consts::EXE_SUFFIX));
    if !executable.exists() {
        read_output(build_pip_command(&directory).arg(format!("maturin=={MATURIN_VERSION}")))
            .context("failed to install maturin, which needs Python 3 with pip")?;
    }
    Ok(executable)
}

/// Compiles the binaries with `profile`, creates the wheel in `output_directory`, and returns its path.
pub fn build_wheel(maturin: &Path, profile: &str, notices: &str, output_directory: &Path) -> Result<PathBuf> {
    let staging = tempfile::tempdir_in(output_directory)?;
    // `license-files` in pyproject.toml can match only files in the workspace.
    let notices_path = cargo::get_workspace_root().join("LICENSE-THIRD-PARTY");
    fs::write(&notices_path, notices)?;
    let result = read_output(
        cargo::build_workspace_command(maturin).args(["build", "--profile", profile, "--out"]).arg(staging.path()),
    );
    fs::remove_file(notices_path)?;
    result?;

    let wheel = fs::read_dir(staging.path())?.next().context("maturin created no wheel")??;
    let path = output_directory.join(wheel.file_name());
    fs::rename(wheel.path(), &path)?;
    Ok(path)
}

/// Installs `wheel` in `directory`, and returns its binaries. pip refuses a wheel whose tag excludes this platform.
pub fn install_wheel(wheel: &Path, directory: &Path) -> Result<Binaries> {
    read_output(build_pip_command(directory).arg("--no-index").arg(wheel))?;
    verify_binaries(&directory.join("bin"))
}

/// Returns a `pip install` command that puts executables in `directory/bin`.
fn build_pip_command(directory: &Path) -> Command {
    let mut command = Command::new(PYTHON);
    command.args(["-m", "pip", "install", "--disable-pip-version-check", "--only-binary", ":all:", "--upgrade"]);
    command.arg("--target").arg(directory);
    command
}
