//! One combination of a sweep, and its run's folder.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};
use toml::Table;
use vlft_data::Dataset;
use vlft_weights::files;

use super::grid;
use crate::config::{Config, Scope, in_message};
use crate::run::resume::{self, Start};
use crate::run::{self, Output};

/// Has [`Trial::keys`]. A checkpoint's settings are resolved, and so do not show that a key has been removed.
const KEYS_FILE: &str = "sweep-keys.json";
/// Paths whose contents a resume does not compare.
const COMPARED_PATHS: [&str; 2] = ["lora.init_from", "generate.schema"];

pub(super) struct Trial {
    /// The tried ones, by key.
    pub(super) values: Map<String, Value>,
    /// All that the user gave, with those values.
    pub(super) keys: Table,
    /// What the run is trained with.
    pub(super) config: Config,
}

impl Trial {
    /// The run lies in the sweep's `folder`. `cache` is for its features, if the config names no folder for them.
    pub(super) fn new(given: Config, tried_keys: &[String], folder: &Path, cache: Option<&Path>) -> Result<Self> {
        let all = Map::from_iter(given.settings().flattened());
        let values = Map::from_iter(tried_keys.iter().map(|key| (key.clone(), all[key].clone())));
        let name = grid::folder_name(values.iter().map(|(key, value)| (key, as_text(value))));
        let keys = given.given_keys(None)?;
        Ok(Self { values, keys, config: given.with_folders(folder.join(name), cache.map(Path::to_owned)) })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.config.settings().train.output_dir
    }

    pub(super) fn is_begun(&self) -> bool {
        run::holds_a_run(self.folder())
    }

    pub(super) fn record_keys(&self) -> Result<()> {
        files::write_json(&self.folder().join(KEYS_FILE), &self.keys)
    }

    /// Fails if the run began with other settings, since it would be ranked under today's.
    pub(super) fn ensure_unchanged(&self) -> Result<()> {
        let earlier: Value = files::read_json(&self.folder().join(KEYS_FILE)).unwrap_or_default();
        let now = serde_json::to_value(&self.keys)?;
        let keys = BTreeSet::from_iter([&earlier, &now].into_iter().flat_map(Value::as_object).flat_map(Map::keys));
        let matters = |key: &&String| Scope::of(key) != Scope::Machine || COMPARED_PATHS.contains(&key.as_str());
        let changed = keys.into_iter().filter(matters).filter(|&key| earlier[key] != now[key]);
        let changes = Vec::from_iter(
            changed.map(|key| format!("{key} was {} and is now {}", in_message(&earlier[key]), in_message(&now[key]))),
        );
        ensure!(
            changes.is_empty(),
            "{} was trained with other settings:{}\nUndo that; or delete that folder; or start all again with \
             --overwrite; or set a new train.output_dir",
            self.folder().display(),
            Dataset::list(&changes)
        );
        Ok(())
    }

    /// Deletes an earlier run, unless that is one of this one's inputs.
    pub(super) fn clear(&self) -> Result<()> {
        resume::find_checkpoint(self.config.settings(), Start::Overwrite)?;
        Output::lock(self.folder())?.clear()
    }
}

pub(super) fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub(super) fn describe(values: &Map<String, Value>) -> String {
    Vec::from_iter(values.iter().map(|(key, value)| format!("{key} = {value}"))).join(", ")
}
