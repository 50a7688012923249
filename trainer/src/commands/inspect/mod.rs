//! Describes a checkpoint or an adapter, and its faults, from headers alone.

mod adapter;
mod model;
mod names;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
pub use vlft_weights::Fault;

use adapter::AdapterSummary;
use model::{ModelSummary, Survey};

/// What `vlft inspect` prints.
#[derive(Serialize)]
#[non_exhaustive]
pub struct Inspection {
    pub path: PathBuf,
    #[serde(flatten)]
    summary: Summary,
    pub faults: Vec<Fault>,
    /// Set by [`repair`].
    #[serde(skip_serializing_if = "Option::is_none")]
    repaired: Option<Repaired>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Summary {
    Model(ModelSummary),
    Adapter(AdapterSummary),
    /// An adapter whose files cannot be understood.
    Unreadable,
}

#[derive(Serialize)]
struct Repaired {
    path: PathBuf,
    rewritten_shards: Vec<String>,
}

/// `path` is a model's folder or hub id, or an adapter's folder or file. An adapter is checked against `model`.
pub fn inspect(path: &Path, model: Option<&str>) -> Result<Inspection> {
    let (summary, faults) = match model_id(path)? {
        Some(id) => {
            ensure!(model.is_none(), "{} is a model; --model names the one that an adapter must fit", path.display());
            let survey = Survey::of(id)?;
            (Summary::Model(survey.summary()?), survey.faults)
        }
        None => {
            let (summary, faults) = adapter::describe(path, model.map(Survey::of).transpose()?.as_ref());
            (summary.map_or(Summary::Unreadable, Summary::Adapter), faults)
        }
    };
    Ok(Inspection { path: path.to_owned(), summary, faults, repaired: None })
}

/// Writes a corrected copy of the model at `path` to `out`, or fails and writes nothing. Describes the original.
pub fn repair(path: &Path, out: &Path) -> Result<Inspection> {
    let id =
        model_id(path)?.with_context(|| format!("{} is an adapter; `vlft convert` rewrites those", path.display()))?;
    let survey = Survey::of(id)?;
    let catalog = survey.catalog.as_ref().filter(|_| Path::new(id).is_dir());
    let catalog =
        catalog.with_context(|| format!("{id} is not a folder with weights in it; download the model first"))?;
    let summary = Summary::Model(survey.summary()?);
    let repaired = Repaired { path: out.to_owned(), rewritten_shards: catalog.repair(&survey.faults, out)? };
    Ok(Inspection { path: path.to_owned(), summary, faults: survey.faults, repaired: Some(repaired) })
}

/// The model that `path` names, or None if it names an adapter. A model's config or shard stands for its folder.
fn model_id(path: &Path) -> Result<Option<&str>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut folder = path;
    if path.is_file() {
        folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if !(name == "config.json" || name.starts_with("model") && folder.join("config.json").exists()) {
            return Ok(None);
        }
    }
    let id = folder.to_str().with_context(|| format!("{} is not valid Unicode; rename it", path.display()))?;
    if !folder.is_dir() {
        ensure!(vlft_weights::Source::is_hub_id(id), "there is nothing at {id}; name a model's or an adapter's folder");
        return Ok(Some(id));
    }
    let has = |name: &str| folder.join(name).exists();
    let is_adapter = has("adapter_config.json") || has("adapter_model.safetensors") || has("adapters.safetensors");
    ensure!(
        is_adapter || has("config.json"),
        "{id} has neither a config.json nor an adapter_config.json; name a model's or an adapter's folder"
    );
    let is_model = has("config.json") && (has("model.safetensors") || has("model.safetensors.index.json"));
    Ok((is_model || !is_adapter).then_some(id))
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.path.display())?;
        match &self.summary {
            Summary::Model(model) => write!(f, "{model}")?,
            Summary::Adapter(adapter) => write!(f, "{adapter}")?,
            Summary::Unreadable => {}
        }
        if self.faults.is_empty() {
            write!(f, "\nno faults")?;
        }
        for Fault { kind, message, is_fatal, .. } in &self.faults {
            write!(f, "\n{} ({kind}): {message}", if *is_fatal { "error" } else { "warning" })?;
        }
        let Some(Repaired { path, rewritten_shards }) = &self.repaired else { return Ok(()) };
        let count = rewritten_shards.len();
        write!(f, "\n\nwrote {}, with {count} shards written anew and the others linked", path.display())
    }
}

/// A line of a summary.
fn field(f: &mut fmt::Formatter, label: &str, value: impl fmt::Display) -> fmt::Result {
    writeln!(f, "  {label:<16}{value}")
}

fn list(f: &mut fmt::Formatter, label: &str, names: &BTreeSet<String>) -> fmt::Result {
    if names.is_empty() { Ok(()) } else { field(f, label, Vec::from_iter(names.iter().map(String::as_str)).join(", ")) }
}
