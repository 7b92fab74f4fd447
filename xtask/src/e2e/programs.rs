//! The third-party programs, and their installation without root privileges or install scripts.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::process::Command;

const MIN_NODE_VERSION: u32 = 26;

pub struct Program {
    name: &'static str,
    source: Source,
    /// Relative to the installation directory. Each is added to the sandbox's `PATH` under its file name.
    executables: &'static [&'static str],
}

enum Source {
    Npm {
        package: &'static str,
        version: &'static str,
    },
    /// From conda-forge, without its dependencies.
    Conda {
        package: &'static str,
        version: &'static str,
    },
    /// The system's distribution determines the version. The package is extracted without its dependencies.
    Debian {
        package: &'static str,
    },
}

pub const CLAUDE_CODE: Program = Program {
    name: "claude-code",
    source: Source::Npm { package: "@anthropic-ai/claude-code", version: "2.1.361" },
    // Without its install script, the main package contains only a placeholder for the native executable.
    executables: if cfg!(target_arch = "aarch64") {
        &["node_modules/@anthropic-ai/claude-code-linux-arm64/claude"]
    } else {
        &["node_modules/@anthropic-ai/claude-code-linux-x64/claude"]
    },
};
pub const CODEBUDDY_CODE: Program = Program {
    name: "codebuddy-code",
    source: Source::Npm { package: "@tencent-ai/codebuddy-code", version: "2.193.0" },
    executables: &["node_modules/.bin/codebuddy"],
};
/// It drives the system's `chromium`.
pub const PLAYWRIGHT: Program = Program {
    name: "playwright",
    source: Source::Npm { package: "playwright-core", version: "1.66.1" },
    executables: &["node_modules/.bin/playwright-core"],
};
pub const CODEX_ACP: Program = Program {
    name: "codex-acp",
    source: Source::Npm { package: "@agentclientprotocol/codex-acp", version: "2.18.0" },
    executables: &["node_modules/.bin/codex-acp"],
};
pub const GEMINI_CLI: Program = Program {
    name: "gemini-cli",
    source: Source::Npm { package: "@google/gemini-cli", version: "0.74.1" },
    executables: &["node_modules/.bin/gemini"],
};
pub const OPENCODE: Program = Program {
    name: "opencode",
    source: Source::Npm {
        package: if cfg!(target_arch = "aarch64") { "opencode-linux-arm64" } else { "opencode-linux-x64" },
        version: "1.19.6",
    },
    executables: if cfg!(target_arch = "aarch64") {
        &["node_modules/opencode-linux-arm64/bin/opencode"]
    } else {
        &["node_modules/opencode-linux-x64/bin/opencode"]
    },
};
pub const ALERTMANAGER: Program = Program {
    name: "alertmanager",
    source: Source::Debian { package: "prometheus-alertmanager" },
    executables: &["usr/bin/prometheus-alertmanager", "usr/bin/amtool"],
};
/// It runs the system's `git`.
pub const GITEA: Program = Program {
    name: "gitea",
    source: Source::Conda { package: "gitea", version: "1.25.5" },
    executables: &["prefix/bin/gitea"],
};
pub const NGINX: Program =
    Program { name: "nginx", source: Source::Debian { package: "nginx" }, executables: &["usr/sbin/nginx"] };
pub const TINYPROXY: Program = Program {
    name: "tinyproxy",
    source: Source::Debian { package: "tinyproxy-bin" },
    executables: &["usr/bin/tinyproxy"],
};

/// Parses `PROGRAM=VERSION`. A tag such as `latest` is rejected, because an installed version is never updated.
pub fn parse_version_override(text: &str) -> Result<(String, String), &'static str> {
    let is_exact = |version: &str| version.split('.').map(|part| part.parse::<u32>().is_ok()).eq([true; 3]);
    let (name, version) = text
        .split_once('=')
        .filter(|(_, version)| is_exact(version))
        .ok_or("expected PROGRAM=VERSION with an exact version, as in claude-code=2.1.358")?;
    Ok((name.into(), version.into()))
}

pub struct Installer {
    directory: PathBuf,
    version_overrides: BTreeMap<String, String>,
}

impl Installer {
    pub fn new<'a>(
        directory: &Path,
        version_overrides: Vec<(String, String)>,
        programs: impl Iterator<Item = &'a Program> + Clone,
    ) -> Result<Self> {
        for (name, _) in &version_overrides {
            let is_known = programs.clone().any(|it| it.name == name && matches!(it.source, Source::Npm { .. }));
            ensure!(is_known, "--program-version: no selected scenario uses an npm program named {name:?}");
        }
        fs::create_dir_all(directory).with_context(|| format!("failed to create {}", directory.display()))?;
        Ok(Self { directory: directory.canonicalize()?, version_overrides: version_overrides.into_iter().collect() })
    }

    /// Installs the `programs` that are missing. Returns their executables, and `node` if one is an npm package.
    pub async fn install_all(&self, programs: &[Program]) -> Result<Vec<PathBuf>> {
        let mut executables = Vec::new();
        if programs.iter().any(|program| matches!(program.source, Source::Npm { .. })) {
            executables.push(find_node().await?);
        }
        for program in programs {
            let directory =
                self.install(program).await.with_context(|| format!("failed to install {}", program.name))?;
            for executable in program.executables.iter().map(|path| directory.join(path)) {
                ensure!(executable.is_file(), "{} is missing; delete {}", executable.display(), directory.display());
                executables.push(executable);
            }
        }
        Ok(executables)
    }

    /// Returns the installation directory. It appears by an atomic rename, so concurrent runs can share it.
    async fn install(&self, program: &Program) -> Result<PathBuf> {
        let version = match program.source {
            Source::Npm { version, .. } => self.version_overrides.get(program.name).map_or(version, String::as_str),
            Source::Conda { version, .. } => version,
            Source::Debian { .. } => "debian",
        };
        let directory = self.directory.join(format!("{}-{version}", program.name));
        if directory.exists() {
            return Ok(directory);
        }
        println!("Installing {}", directory.display());
        let staging = TempDir::with_prefix_in(".staging-", &self.directory)?;
        match program.source {
            Source::Npm { package, .. } => install_npm_package(&format!("{package}@{version}"), staging.path()).await?,
            Source::Conda { package, .. } => {
                install_conda_package(&format!("{package}=={version}"), staging.path()).await?
            }
            Source::Debian { package } => extract_debian_package(package, staging.path()).await?,
        }
        match fs::rename(staging.path(), &directory) {
            Err(error) if !directory.exists() => Err(error.into()),
            _ => Ok(directory),
        }
    }
}

async fn install_npm_package(specifier: &str, directory: &Path) -> Result<()> {
    let mut npm = Command::new("npm");
    npm.args(["install", "--ignore-scripts", "--no-audit", "--no-fund", "--save-exact", specifier, "--prefix"]);
    read_output(npm.arg(directory)).await.map(drop)
}

async fn install_conda_package(specifier: &str, directory: &Path) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--no-deps", "--override-channels", "--channel", "conda-forge", specifier]);
    read_output(micromamba.arg("--prefix").arg(directory.join("prefix"))).await.map(drop)
}

async fn extract_debian_package(package: &str, directory: &Path) -> Result<()> {
    read_output(Command::new("apt-get").args(["download", package]).current_dir(directory)).await?;
    let archive = fs::read_dir(directory)?.next().context("apt-get downloaded no file")??.path();
    read_output(Command::new("dpkg-deb").arg("--extract").arg(archive).arg(directory)).await.map(drop)
}

async fn find_node() -> Result<PathBuf> {
    let script = "process.versions.node.split('.')[0] + ' ' + process.execPath";
    let output = read_output(Command::new("node").args(["--print", script])).await?;
    let (major_version, path) = output.trim_end().split_once(' ').context("unexpected output from node")?;
    ensure!(
        major_version.parse::<u32>()? >= MIN_NODE_VERSION,
        "Node.js {MIN_NODE_VERSION} is required, but {path} is version {major_version}"
    );
    Ok(path.into())
}

/// Returns the standard output of `command`, or an error with both output streams if it fails.
pub async fn read_output(command: &mut Command) -> Result<String> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let output = command.output().await.with_context(|| format!("failed to run {program}"))?;
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{program} failed ({}):\n{stdout}{stderr}", output.status);
    Ok(stdout.into_owned())
}
