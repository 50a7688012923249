//! Writes a config as TOML.

use std::path::Path;

use anyhow::{Context, Result};
use toml::{Table, Value};
use vlft_weights::Source;

use super::keys::is_keyword;
use super::{Config, Kind};

const SECTIONS: [&str; 5] = ["model", "data", "lora", "train", "generate"];

impl Config {
    /// The values that the user gave, by `section.key`, for a file in `folder`, or else in any folder.
    pub(crate) fn given_keys(&self, folder: Option<&Path>) -> Result<Table> {
        let given =
            self.settings().flattened().into_iter().filter(|(key, value)| self.is_given(key) && !value.is_null());
        given.map(|(key, value)| Ok((key.clone(), in_file(&key, Value::try_from(value)?, folder)?))).collect()
    }
}

/// An input's path starts at the working directory on the command line, but at `folder` in its config.
fn in_file(key: &str, value: Value, folder: Option<&Path>) -> Result<Value> {
    match value {
        _ if Kind::of(key) != Kind::InputPath => Ok(value),
        Value::Array(paths) => {
            paths.into_iter().map(|path| in_file(key, path, folder)).collect::<Result<Vec<_>>>().map(Value::from)
        }
        Value::String(path) if !((key == "model.id" && Source::is_hub_id(&path)) || is_keyword(key, &path)) => {
            let path = std::path::absolute(path)?;
            let folder = folder.map(std::path::absolute).transpose()?;
            let path = folder.and_then(|folder| path.strip_prefix(folder).ok()).unwrap_or(&path);
            Ok(if path.as_os_str().is_empty() { "." } else { path.to_str().context("the path is not UTF-8")? }.into())
        }
        other => Ok(other),
    }
}

/// `keys` are by `section.key`.
pub(crate) fn as_toml(comment: &str, keys: &Table) -> String {
    let mut text = format!("# {comment}\n");
    for section in SECTIONS {
        let own = keys.iter().filter_map(|(key, value)| Some((key.strip_prefix(section)?.strip_prefix('.')?, value)));
        let lines = String::from_iter(own.map(|(key, value)| format!("{key} = {value}\n")));
        if !lines.is_empty() {
            text += &format!("\n[{section}]\n{lines}");
        }
    }
    text
}
