//! Describes an adapter, and whether it fits a model and vLLM.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::HumanCount;
use serde::Serialize;
use serde_json::Value;
use vlft_weights::export::{AdapterLayout, Lora, Update, VllmFit, check_fit, vllm_fit};
use vlft_weights::{Adapter, Catalog, Fault, Source, files};

use super::model::Survey;
use super::{field, names};
use crate::inputs::metadata::AdapterMetadata;
use crate::report::serving::{Names, Route};
use crate::run::MERGED;

#[derive(Serialize)]
pub(super) struct AdapterSummary {
    layout: AdapterLayout,
    /// The largest rank of any module.
    rank: usize,
    alpha: Option<f64>,
    base_model: Option<String>,
    modules: usize,
    parameters: usize,
    targets: BTreeSet<String>,
    vision_targets: BTreeSet<String>,
    /// The model that the adapter was checked against.
    model: Option<PathBuf>,
    /// None if no model was named, or if `why_not_checked` is set.
    fits_model: Option<bool>,
    why_not_checked: Option<String>,
    fits_vllm: bool,
    vllm: VllmFit,
    /// The commands that serve the adapter, in order.
    commands: Vec<String>,
    #[serde(skip)]
    route: Route,
}

/// An adapter that vLLM cannot serve has no fault for that: other tools can serve it, and it can be merged.
pub(super) fn describe(path: &Path, model: Option<&Survey>) -> (Option<AdapterSummary>, Vec<Fault>) {
    let adapter = match Lora::open(path) {
        Ok(adapter) => adapter,
        Err(error) => return (None, vec![Fault::fatal("broken adapter", error)]),
    };
    let config: Value = files::read_json(&adapter.path().with_file_name(Adapter::CONFIG)).unwrap_or_default();
    let checked = model.map(|model| fit(&adapter, model));
    let base_model = config["base_model_name_or_path"].as_str();
    let folder = adapter.folder();
    let id = model.map(|model| model.id.as_str()).or(base_model).unwrap_or("MODEL");
    let names = Names { model: id, adapter: folder, merged: &folder.with_file_name(MERGED) };
    // Before format version 2, vlft.json lacks some of what the commands depend on, so the base model is opened.
    let is_complete = AdapterMetadata::read(folder)
        .is_ok_and(|recorded| recorded.is_some_and(|recorded| recorded.format_version > 1));
    let source = base_model.filter(|_| model.is_none() && !is_complete).and_then(|id| Source::open(id, None).ok());
    let model_folder = model.map(|model| &model.source).or(source.as_ref()).map(Source::folder);
    let mut route = match Route::new(&adapter, names, model_folder) {
        Ok(route) => route,
        Err(error) => return (None, vec![Fault::fatal("broken adapter", error)]),
    };
    if model.is_some_and(Survey::is_for_mlx) {
        let remedy = "serve it with mlx-vlm, after `vlft merge` or `vlft convert --to mlx`";
        route.obstacles = vec![format!("vLLM does not load MLX's weights; {remedy}")];
        route.serve = None;
    }
    let vllm = VllmFit { obstacles: route.obstacles.clone(), ..vllm_fit(&adapter, &Value::Null) };
    let modules = Vec::from_iter(adapter.updates().iter().map(|update| update.target.name.clone()));
    let size = |Update { target, rank, .. }: &Update| target.matrices() * rank * (target.inputs() + target.outputs);
    let summary = AdapterSummary {
        layout: adapter.layout,
        rank: adapter.largest_rank(),
        alpha: config["lora_alpha"].as_f64(),
        base_model: base_model.map(str::to_owned),
        modules: modules.len(),
        parameters: adapter.updates().iter().map(size).sum(),
        targets: names::targets(&modules, false),
        vision_targets: names::targets(&modules, true),
        model: model.map(|model| model.source.folder().to_owned()),
        fits_model: checked.as_ref().and_then(|checked| Some(checked.as_ref().ok()?.is_ok())),
        why_not_checked: checked.as_ref().and_then(|checked| checked.as_ref().err().cloned()),
        fits_vllm: vllm.obstacles.is_empty(),
        vllm,
        commands: route.commands().cloned().collect(),
        route,
    };
    let misfit = checked.and_then(|checked| Some(Fault::fatal("misfit", checked.ok()?.err()?)));
    (Some(summary), model.iter().flat_map(|model| model.faults.clone()).chain(misfit).collect())
}

/// The inner result says whether the adapter fits, and the outer error why that cannot be checked. Without weights on
/// the disk, the shapes come from config.json if vlft trains the family.
fn fit(adapter: &Lora, survey: &Survey) -> Result<Result<()>, String> {
    match (&survey.catalog, &survey.model) {
        (Some(_), _) if !survey.has_usable_weights => Err("its weights have a fault".into()),
        (Some(catalog), _) if survey.source.has_weights().unwrap_or(false) => Ok(check_fit(adapter, catalog)),
        (_, Ok(model)) => Ok(check_fit(adapter, &Catalog::outline(survey.source.folder(), model.schema()))),
        (_, Err(_)) => Err("its weights are not here, and vlft cannot tell their shapes from its config".into()),
    }
}

impl fmt::Display for AdapterSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let layout = match self.layout {
            AdapterLayout::Peft => "PEFT's layout",
            AdapterLayout::Mlx => "MLX's layout",
            _ => "a single file",
        };
        let parameters = HumanCount(self.parameters as u64);
        field(f, "adapter", format_args!("LoRA in {layout}: {} modules, {parameters} parameters", self.modules))?;
        let alpha = self.alpha.map_or(String::new(), |alpha| format!(", alpha {alpha}"));
        field(f, "rank", format_args!("{}{alpha}", self.rank))?;
        super::list(f, "targets", &self.targets)?;
        super::list(f, "vision targets", &self.vision_targets)?;
        self.base_model.iter().try_for_each(|name| field(f, "trained on", name))?;
        let verdict = match &self.why_not_checked {
            Some(reason) => format!("unknown, as {reason}"),
            None => if self.fits_model == Some(true) { "yes" } else { "no" }.to_owned(),
        };
        match &self.model {
            Some(model) => field(f, "fits the model", format_args!("{verdict} ({})", model.display()))?,
            None => field(f, "fits the model", "not checked; name one with --model")?,
        }
        field(f, "fits vLLM", if self.fits_vllm { "yes" } else { "no" })?;
        writeln!(f, "{}", self.route)
    }
}
