//! The files of generated answers, with a line of JSON for each.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vlft_data::text;
use vlft_weights::files;

use super::{Event, METRICS};
use crate::config::Settings;
use crate::inputs::adapter;
use crate::scoring::{Likelihood, Prediction};

const FOLDER: &str = "predictions";
const WITH_ADAPTER: &str = "eval.jsonl";
const WITH_BASE: &str = "base.jsonl";
const LIKELIHOODS: &str = ".likelihoods.json";

/// Where `vlft eval` writes. For an adapter or model other than the run's, the name includes its name and a digest of
/// its path, so that the run's answers are not overwritten.
pub(crate) fn of_evaluation(settings: &Settings, adapter: Option<&Path>) -> PathBuf {
    let output = &settings.train.output_dir;
    let run_adapter = super::adapter_folder(output);
    let other_adapter = adapter.and_then(|folder| folder.canonicalize().ok());
    let other_adapter = other_adapter.filter(|other| Some(other) != run_adapter.canonicalize().ok().as_ref());
    let id = &settings.model.id;
    let other =
        other_adapter.or_else(|| adapter::base_id(&run_adapter).filter(|trained| trained != id).map(|_| id.into()));
    let name = if adapter.is_some() { WITH_ADAPTER } else { WITH_BASE };
    let Some(other) = other.filter(|_| super::holds_a_run(output)) else { return output.join(FOLDER).join(name) };
    let digest = blake3::hash(other.as_os_str().as_encoded_bytes()).to_hex();
    let other_name = other.file_name().unwrap_or_default().to_string_lossy();
    output.join(FOLDER).join(name.replace('.', &format!("-{other_name}-{}.", &digest[..8])))
}

pub(crate) fn of_step(output: &Path, step: usize) -> PathBuf {
    output.join(FOLDER).join(format!("step-{step}.jsonl"))
}

/// The files that may have the answers of the run's adapter: of its step's validation, and of `vlft eval`.
pub(crate) fn of_adapter(output: &Path) -> Vec<PathBuf> {
    let metrics = fs::read_to_string(output.join(METRICS)).unwrap_or_default();
    let step = metrics.lines().rev().find_map(|line| match serde_json::from_str(line).ok()? {
        Event::End { adapter_step, .. } => adapter_step,
        Event::Eval(validation) => Some(validation.step),
        _ => None,
    });
    let of_step = step.map(|step| of_step(output, step));
    of_step.into_iter().chain([of_eval(output)]).filter(|path| path.exists()).collect()
}

/// Where `vlft eval` has the answers of the run's adapter.
pub(super) fn of_eval(output: &Path) -> PathBuf {
    output.join(FOLDER).join(WITH_ADAPTER)
}

pub(super) fn remove(output: &Path) -> Result<()> {
    super::remove_files(&output.join(FOLDER), |name| {
        let is_of_step = |ending| name.strip_suffix(ending).and_then(super::step_of).is_some();
        [WITH_ADAPTER, WITH_BASE, "eval.html", "base.html"].contains(&name)
            || [".jsonl", LIKELIHOODS].into_iter().any(is_of_step)
    })
}

/// Creates the parent folder. Fails if `path` is an existing file of another kind, such as the training data.
pub(crate) fn prepare(path: &Path) -> Result<()> {
    let is_free = !path.exists() || read(path).is_ok();
    ensure!(is_free, "{} exists and holds no predictions; name another file with --predictions", path.display());
    path.parent().map_or(Ok(()), files::create_folder)
}

pub(crate) fn write(path: &Path, predictions: &[Prediction]) -> Result<()> {
    path.parent().map_or(Ok(()), files::create_folder)?;
    let lines = predictions.iter().map(|prediction| Ok(serde_json::to_string(prediction)? + "\n"));
    files::write(path, lines.collect::<Result<String>>()?.as_bytes())
}

pub(crate) fn read(path: &Path) -> Result<Vec<Prediction>> {
    let text = text::decode(&files::read(path)?).with_context(|| path.display().to_string())?;
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    lines
        .map(|(line, number)| serde_json::from_str(line).with_context(|| format!("{}:{number}", path.display())))
        .collect()
}

/// A validation's answers, with their likelihoods in a second file, from which a resumed run too can calibrate.
pub(crate) fn write_step(output: &Path, step: usize, predictions: &[Prediction]) -> Result<()> {
    write(&of_step(output, step), predictions)?;
    let likelihoods = Vec::from_iter(predictions.iter().map(|prediction| &prediction.likelihood));
    files::write(&likelihoods_of_step(output, step), &serde_json::to_vec(&likelihoods)?)
}

/// Empty if the files are gone. Where only the likelihoods are, each answer counts as one that has failed.
pub(crate) fn read_step(output: &Path, step: usize) -> Vec<Prediction> {
    let mut predictions = read(&of_step(output, step)).unwrap_or_default();
    let likelihoods: Vec<Likelihood> = files::read_json(&likelihoods_of_step(output, step)).unwrap_or_default();
    let mut likelihoods = likelihoods.into_iter();
    for prediction in &mut predictions {
        prediction.likelihood = likelihoods.next().unwrap_or(Likelihood::failed());
    }
    predictions
}

fn likelihoods_of_step(output: &Path, step: usize) -> PathBuf {
    output.join(FOLDER).join(format!("step-{step}{LIKELIHOODS}"))
}
