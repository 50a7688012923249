//! The files of generated answers, with a line of JSON for each.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use vlft_weights::files;

use crate::config::Settings;
use crate::inputs::adapter::{self, AdapterSource};
use crate::run::score::Prediction;

const FOLDER: &str = "predictions";
const WITH_ADAPTER: &str = "eval.jsonl";
const WITH_BASE: &str = "base.jsonl";

/// Where `vlft eval` writes. For an adapter or model other than the run's, the name includes its name and a digest of
/// its path, so that the run's answers are not overwritten.
pub(crate) fn of_evaluation(settings: &Settings, source: &AdapterSource) -> PathBuf {
    let output = &settings.train.output_dir;
    let run_adapter = super::adapter_folder(output);
    let other = match source {
        AdapterSource::Adapter(folder) => {
            folder.canonicalize().ok().filter(|other| Some(other) != run_adapter.canonicalize().ok().as_ref())
        }
        AdapterSource::Base | AdapterSource::Run => {
            let id = &settings.model.id;
            adapter::base_id(&run_adapter).filter(|trained| trained != id).map(|_| id.into())
        }
    };
    let name = if matches!(source, AdapterSource::Base) { WITH_BASE } else { WITH_ADAPTER };
    let Some(other) = other.filter(|_| super::holds_a_run(output)) else { return output.join(FOLDER).join(name) };
    let digest = blake3::hash(other.as_os_str().as_encoded_bytes()).to_hex();
    let other_name = other.file_name().unwrap_or_default().to_string_lossy();
    output.join(FOLDER).join(name.replace('.', &format!("-{other_name}-{}.", &digest[..8])))
}

pub(crate) fn of_step(output: &Path, step: usize) -> PathBuf {
    output.join(FOLDER).join(format!("step-{step}.jsonl"))
}

pub(super) fn remove(output: &Path) -> Result<()> {
    let is_of_step = |name: &str| name.strip_suffix(".jsonl").and_then(super::step_of).is_some();
    super::remove_files(&output.join(FOLDER), |name| name == WITH_ADAPTER || name == WITH_BASE || is_of_step(name))
}

/// Creates the parent folder. Fails if `path` is an existing file of another kind, such as the training data.
pub(crate) fn prepare(path: &Path) -> Result<()> {
    let is_free = !path.exists() || read(path).is_some();
    ensure!(is_free, "{} exists and holds no predictions; name another file with --predictions", path.display());
    path.parent().map_or(Ok(()), files::create_folder)
}

pub(crate) fn write(path: &Path, predictions: &[Prediction]) -> Result<()> {
    path.parent().map_or(Ok(()), files::create_folder)?;
    let lines = predictions.iter().map(|prediction| Ok(serde_json::to_string(prediction)? + "\n"));
    files::write(path, lines.collect::<Result<String>>()?.as_bytes())
}

pub(crate) fn read(path: &Path) -> Option<Vec<Prediction>> {
    fs::read_to_string(path).ok()?.lines().map(|line| serde_json::from_str(line).ok()).collect()
}
