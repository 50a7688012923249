//! A run's output folder: where its parts lie, and which of them exist.

pub(crate) mod adapter_files;
mod checkpoint;
pub(crate) mod drafts;
mod folders;
mod format;
mod metrics;
mod output;
pub(crate) mod predictions;
pub(crate) mod resume;
mod tensorboard;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::inputs::features::FeatureCache;
pub(crate) use checkpoint::RunCheckpoint;
use folders::remove_files;
pub(crate) use folders::{replace_file, write_atomically};
pub use format::Validation;
pub(crate) use format::{Event, Identity, State, StepMetrics};
pub(crate) use metrics::Metrics;
pub(crate) use output::Output;

const ADAPTER: &str = "adapter";
const CACHE: &str = "feature-cache";
const CHECKPOINTS: &str = "checkpoints";
/// Where the `vlft merge` command that a finished run prints puts the merged model.
pub(crate) const MERGED: &str = "merged";
pub(crate) const METRICS: &str = "metrics.jsonl";
/// Tells a report from a user's own page.
pub(crate) const REPORT_MARK: &str = r#"<meta name="generator" content="vlft">"#;
/// A marker file that exists while `--overwrite` deletes a run, so that the remains after a kill are not resumed.
const CLEARING: &str = ".vlft-clearing";

pub(crate) fn adapter_folder(output: &Path) -> PathBuf {
    output.join(ADAPTER)
}

/// Each rank has a separate feature cache, as ranks may share the output folder.
pub(crate) fn cache_folder(output: &Path, rank: usize) -> PathBuf {
    output.join(if rank == 0 { CACHE.into() } else { format!("{CACHE}-{rank}") })
}

pub(crate) fn remove_cache(output: &Path, rank: usize) -> Result<()> {
    remove_files(&cache_folder(output, rank), FeatureCache::owns)
}

/// The folder that a sweep's runs lie in, beside the config's own run.
pub(crate) fn sweep_folder(output: &Path) -> PathBuf {
    output.join("sweep")
}

pub(crate) fn remove_shared_cache(folder: &Path) -> Result<()> {
    remove_files(folder, FeatureCache::owns_shared)
}

fn is_being_cleared(output: &Path) -> bool {
    output.join(CLEARING).exists()
}

pub(crate) fn has_adapter(output: &Path) -> bool {
    !is_being_cleared(output) && adapter_files::FILES.iter().any(|name| adapter_folder(output).join(name).exists())
}

pub(crate) fn holds_a_run(output: &Path) -> bool {
    has_adapter(output)
        || (output.join(METRICS).exists() && !is_being_cleared(output))
        || !checkpoints(output).is_empty()
}

/// Whether `path` is the run's adapter or one of its checkpoints.
pub(crate) fn is_part_of_run(path: &Path, output: &Path) -> bool {
    let mut parts = [ADAPTER, CHECKPOINTS].into_iter().flat_map(|name| output.join(name).canonicalize());
    path.canonicalize().is_ok_and(|path| parts.any(|part| path.starts_with(part)))
}

/// Whether `path` is the run's [`MERGED`] folder.
pub(crate) fn is_merge_of_run(path: &Path, output: &Path) -> bool {
    path.canonicalize().is_ok_and(|path| output.join(MERGED).canonicalize().is_ok_and(|merged| merged == path))
}

fn step_of(name: &str) -> Option<usize> {
    name.strip_prefix("step-")?.parse().ok()
}

/// Each checkpoint's step and folder, newest first.
pub(crate) fn checkpoints(output: &Path) -> Vec<(usize, PathBuf)> {
    if is_being_cleared(output) { Vec::new() } else { checkpoint_folders(output) }
}

fn checkpoint_folders(output: &Path) -> Vec<(usize, PathBuf)> {
    let entries = fs::read_dir(output.join(CHECKPOINTS)).into_iter().flatten().flatten();
    let numbered = |entry: fs::DirEntry| Some((step_of(entry.file_name().to_str()?)?, entry.path()));
    let mut found: Vec<_> = entries.filter_map(numbered).collect();
    found.sort_by(|a, b| b.cmp(a));
    found
}
