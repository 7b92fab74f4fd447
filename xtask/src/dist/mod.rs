//! The release assets: an archive and a Python wheel with the same binaries, and their checksums.

mod archive;
mod notices;
mod verification;
mod wheel;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use self::verification::{VERSION, format_checksum};
use crate::cargo::{self, read_output};

#[derive(clap::Args)]
pub struct Options {
    /// The Cargo profile to build with
    #[arg(long, default_value = "dist")]
    profile: String,
}

pub fn run(Options { profile }: &Options) -> Result<()> {
    let target_directory = cargo::get_target_directory()?;
    let maturin = wheel::install_maturin(&target_directory)?;
    let host_tuple = String::from_utf8(read_output(Command::new("rustc").args(["--print", "host-tuple"]))?)?;
    let notices = notices::collect_notices(host_tuple.trim())?;
    let archive_name = format!("sluice-{VERSION}-{}", host_tuple.trim());
    let output_directory = target_directory.join("archives");
    fs::create_dir_all(&output_directory)?;
    let wheel = wheel::build_wheel(&maturin, profile, &notices, &output_directory)?;
    // maturin runs `cargo rustc`, whose binaries `cargo build` would compile again. The archive takes the wheel's.
    let installation = tempfile::tempdir_in(&output_directory)?;
    let binaries = wheel::install_wheel(&wheel, installation.path())?;
    let archive = archive::build_archive(&binaries, &notices, &archive_name, &output_directory)?;
    for asset in [archive, wheel] {
        let file_name = asset.file_name().context("the asset's path has no file name")?;
        fs::write(asset.with_added_extension("sha256"), format_checksum(&output_directory, file_name.as_ref())?)?;
        println!("{}", asset.display());
    }
    Ok(())
}
