//! An adapter, and whether it fits a model and vLLM.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use indicatif::HumanCount;
use serde::Serialize;
use serde_json::Value;
use vlft_weights::export::{Layout, Lora, Update, VllmFit, check_fit, vllm_fit};
use vlft_weights::{Adapter, Fault, files};

use super::model::Survey;
use super::{field, names};

#[derive(Serialize)]
pub(super) struct AdapterSummary {
    layout: Layout,
    /// The largest, where modules have their own.
    rank: usize,
    alpha: Option<f64>,
    base_model: Option<String>,
    modules: usize,
    parameters: usize,
    targets: BTreeSet<String>,
    vision_targets: BTreeSet<String>,
    /// The one that it was held against.
    model: Option<PathBuf>,
    fits_model: Option<bool>,
    fits_vllm: bool,
    vllm: VllmFit,
}

/// What vLLM cannot serve is no fault: other tools can, and it can be merged.
pub(super) fn describe(path: &Path, model: Option<&Survey>) -> (Option<AdapterSummary>, Vec<Fault>) {
    let adapter = match Lora::open(path) {
        Ok(adapter) => adapter,
        Err(error) => return (None, vec![Fault::fatal("broken adapter", error)]),
    };
    let config: Value = files::read_json(&adapter.path().with_file_name(Adapter::CONFIG)).unwrap_or_default();
    let misfit = model.map(|model| fit(&adapter, model).err().map(|error| Fault::fatal("misfit", error)));
    let vllm = vllm_fit(&adapter, model.and_then(|model| model.config["model_type"].as_str()));
    let modules = adapter.updates().iter().map(|update| update.target.name.as_str());
    let [targets, vision_targets] = names::targets(modules);
    let size = |Update { target, rank, .. }: &Update| target.matrices() * rank * (target.inputs() + target.outputs);
    let summary = AdapterSummary {
        layout: adapter.layout(),
        rank: adapter.largest_rank(),
        alpha: config["lora_alpha"].as_f64(),
        base_model: config["base_model_name_or_path"].as_str().map(str::to_owned),
        modules: adapter.updates().len(),
        parameters: adapter.updates().iter().map(size).sum(),
        targets,
        vision_targets,
        model: model.map(|model| model.folder.clone()),
        fits_model: misfit.as_ref().map(Option::is_none),
        fits_vllm: vllm.obstacles.is_empty(),
        vllm,
    };
    (Some(summary), misfit.flatten().into_iter().collect())
}

/// Without weights on the disk, a family that vlft trains still has its shapes from config.json.
fn fit(adapter: &Lora, Survey { source, folder, model, .. }: &Survey) -> Result<()> {
    match model {
        _ if source.has_weights()? => check_fit(adapter, folder),
        Ok(model) => {
            Adapter::read(adapter.path().parent().unwrap_or(folder), &model.targets(), model.schema()).map(drop)
        }
        Err(reason) => Err(anyhow!("{reason:#}; download its weights to hold an adapter against them")),
    }
}

impl fmt::Display for AdapterSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let layout = match self.layout {
            Layout::Peft => "PEFT's layout",
            Layout::Mlx => "MLX's layout",
            Layout::SingleFile => "a single file",
        };
        let parameters = HumanCount(self.parameters as u64);
        field(f, "adapter", format_args!("LoRA in {layout}: {} modules, {parameters} parameters", self.modules))?;
        field(
            f,
            "rank",
            format_args!("{}{}", self.rank, self.alpha.map_or(String::new(), |own| format!(", alpha {own}"))),
        )?;
        super::list(f, "targets", &self.targets)?;
        super::list(f, "vision targets", &self.vision_targets)?;
        self.base_model.iter().try_for_each(|name| field(f, "trained on", name))?;
        match self.model.as_ref().zip(self.fits_model) {
            Some((model, fits)) => {
                field(f, "fits the model", format_args!("{} ({})", if fits { "yes" } else { "no" }, model.display()))?
            }
            None => field(f, "fits the model", "not checked; name one with --model")?,
        }
        if self.fits_vllm {
            return field(
                f,
                "fits vLLM",
                format_args!("yes, with {}", [&["--enable-lora".to_owned()], &self.vllm.flags[..]].concat().join(" ")),
            );
        }
        self.vllm.obstacles.iter().try_for_each(|obstacle| field(f, "fits vLLM", format_args!("no: {obstacle}")))
    }
}
