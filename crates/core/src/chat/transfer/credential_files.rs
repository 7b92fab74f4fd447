//! Recognizes files that hold credentials, which are never uploaded from any directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Sequences of path components, in lower case. One matches a file, or a directory with everything under it.
const CREDENTIAL_PATHS: &[&str] = &[
    ".aws",
    ".azure",
    ".bash_history",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude/settings.local.json",
    ".codex/auth.json",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/glab-cli",
    ".config/rclone",
    ".credentials.json",
    ".dev.vars",
    ".docker/config.json",
    ".gem/credentials",
    ".git",
    ".git-credentials",
    ".gnupg",
    ".gradle/gradle.properties",
    ".hg",
    ".htpasswd",
    ".kube",
    ".local/share/keyrings",
    ".m2/settings.xml",
    ".mcp.json",
    ".my.cnf",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".ssh",
    ".svn",
    ".terraform.d",
    ".terraformrc",
    ".vault-token",
    ".yarnrc.yml",
    ".zsh_history",
    "_netrc",
    "credentials.json",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
    "kubeconfig",
    "library/keychains",
    "master.key",
];
const FILE_NAME_PREFIXES: &[&str] = &[".env", ".claude.json"];
const FILE_NAME_SUFFIXES: &[&str] =
    &[".env", ".jks", ".kdbx", ".keystore", ".p12", ".pfx", ".ppk", ".tfstate", ".tfstate.backup"];
/// How much of a file is searched for a private key, which may follow a certificate chain.
const SCAN_BYTES: u64 = 64 << 10;

pub(super) fn is_credential_path(path: &Path) -> bool {
    let components: Vec<_> = path.iter().map(|component| component.to_string_lossy().to_lowercase()).collect();
    let delimited = format!("/{}/", components.join("/"));
    let file_name = components.last().map_or("", String::as_str);
    CREDENTIAL_PATHS.iter().any(|pattern| delimited.contains(&format!("/{pattern}/")))
        || FILE_NAME_PREFIXES.iter().any(|prefix| file_name.starts_with(prefix))
        || FILE_NAME_SUFFIXES.iter().any(|suffix| file_name.ends_with(suffix))
}

/// Whether `file` has a PEM or OpenPGP private key header that ends in a line break, literal or escaped as in JSON.
pub(super) fn contains_private_key(file: &File) -> io::Result<bool> {
    let mut bytes = Vec::new();
    file.take(SCAN_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).split("-----BEGIN ").skip(1).any(|block| {
        block.split_once("-----").is_some_and(|(label, body)| {
            label.contains("PRIVATE KEY") && (body.starts_with(['\r', '\n']) || body.starts_with("\\n"))
        })
    }))
}
