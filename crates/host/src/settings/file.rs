//! Reads a JSON settings file in UTF-8 or UTF-16. Errors name the file, line and column.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::marker::PhantomData;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use sluice_types::json::format_redacted_error;

const MAX_FILE_BYTES: usize = 1 << 20;

/// Returns the default value if `path` does not exist.
pub fn read_json_if_present<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    match path.metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(T::default()),
        // A repository can contain a symlink to a device or a pipe, on which a read could block forever.
        Ok(metadata) if !metadata.is_file() => bail!("failed to read {}: not a regular file", path.display()),
        _ => read_json(path),
    }
}

pub fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("failed to read {}", path.display()))?;
    parse_json(&bytes).with_context(|| format!("failed to parse {}", path.display()))
}

fn parse_json<T: DeserializeOwned + Default>(bytes: &[u8]) -> Result<T> {
    ensure!(bytes.len() <= MAX_FILE_BYTES, "the file is larger than {} MB", MAX_FILE_BYTES >> 20);
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    if has_errors && let Some((valid_prefix, _)) = text.split_once(char::REPLACEMENT_CHARACTER) {
        let column = valid_prefix.bytes().rev().take_while(|&byte| byte != b'\n').count() + 1;
        bail!("invalid {} at line {} column {column}", encoding.name(), valid_prefix.split('\n').count());
    }
    if text.trim().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_str(&text).map(|Object(content)| content).map_err(|error| anyhow!(format_redacted_error(&error)))
}

/// A struct that must be written as an object. serde would also fill one from an array, by position.
#[derive(Default)]
pub struct Object<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ObjectVisitor<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for ObjectVisitor<T> {
            type Value = T;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(fields))
            }
        }
        deserializer.deserialize_map(ObjectVisitor(PhantomData)).map(Self)
    }
}
