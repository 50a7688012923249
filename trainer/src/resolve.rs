//! From the user's [`Config`], which never changes, to the settings that a command runs with.
//!
//! A key takes its value from the first of these that has one:
//!
//! 1. the config;
//! 2. what an earlier run recorded: [`for_resume`], [`for_adapter`] and [`for_baseline`];
//! 3. what the hub, the device, the adapter's defaults and the memory plan chose: [`ResolvedConfig::new`].

use std::ops::Deref;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use vlft_data::{OwnImageSizes, Processor};
use vlft_ops::Dtype;
use vlft_weights::{AdapterSettings, Quantization};

use crate::config::{Config, DataSettings, LoraSettings, Quantize, SchemaSource, Settings, TrainSettings};
use crate::inputs::adapter;
use crate::inputs::metadata::AdapterMetadata;

/// The least default of `generate.max_new_tokens` where there is no expected answer to derive a limit from.
const OPEN_ENDED_TOKENS: usize = 1024;

/// A training run's final settings, which the loop reads and the report, the checkpoints and resolved-config.toml show.
///
/// `model.device` and `train.recompute` may still be "auto", so that the run can resume on another machine.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ResolvedConfig(Settings);

impl ResolvedConfig {
    pub(crate) fn new(
        mut settings: Settings,
        commit: Option<String>,
        dtype: Dtype,
        adapter: AdapterSettings,
        quantization: Quantization,
        processor: &Processor,
    ) -> Result<Self> {
        let Settings { model, data, lora, train, generate } = &mut settings;
        model.revision = commit;
        model.dtype = dtype.into();
        model.quantize = quantization.into();
        lora.rank = Some(adapter.rank);
        lora.alpha = Some(adapter.alpha);
        lora.rslora = Some(adapter.rslora);
        let image_size = |key| (processor.size_limit().key == key).then_some(processor.image_size);
        data.max_pixels = image_size("max_pixels");
        data.longest_edge = image_size("longest_edge");
        data.max_image_tokens = processor.image_budget.max_tokens;
        data.trim_margins = processor.trims_margins.then_some(true);
        generate.views = generate.views.filter(|&views| views > 1);
        // Absolute paths let resolved-config.toml run from any working directory.
        let validation = data.validation.iter_mut().flat_map(|files| files.all_mut());
        let schema = if let Some(SchemaSource::File(path)) = &mut generate.schema { Some(path) } else { None };
        let optional_paths = validation.chain(&mut data.image_root).chain(&mut lora.init_from).chain(schema);
        let optional_paths = optional_paths.chain(&mut train.feature_cache);
        for path in optional_paths.chain(data.train.all_mut()).chain([&mut train.output_dir]) {
            *path = std::path::absolute(&path)?;
        }
        Ok(Self(settings))
    }

    /// For a resume with no step left to take: the files must show the hyperparameters that the steps were taken with.
    pub(crate) fn with_hyperparameters_of(&self, earlier: &Self) -> Self {
        let Settings { lora, train, .. } = self.0.clone();
        let TrainSettings { learning_rate, schedule, warmup_steps, weight_decay, max_grad_norm, .. } = earlier.train;
        Self(Settings {
            lora: LoraSettings { dropout: earlier.lora.dropout, init_from: earlier.lora.init_from.clone(), ..lora },
            train: TrainSettings { learning_rate, schedule, warmup_steps, weight_decay, max_grad_norm, ..train },
            ..self.0.clone()
        })
    }
}

impl Deref for ResolvedConfig {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.0
    }
}

/// A resumed run keeps its quantization and image sizes, which depended on the free memory, and its model's commit.
/// `branch` is the `model.revision` that led to that commit.
pub(crate) fn for_resume(
    config: &Config,
    earlier: &ResolvedConfig,
    own_sizes: &OwnImageSizes,
    branch: Option<&str>,
) -> Result<Settings> {
    let Settings { model, data, .. } = &earlier.0;
    let sizes = DataSettings { recorded_image_sizes: Some(own_sizes.clone()), ..data.clone() };
    let mut settings = with_recorded(config, model.quantize, sizes);
    if let Some(commit) = model.revision.as_ref().filter(|_| model.id == settings.model.id) {
        settings.model.revision = pinned_revision(config, commit, branch)?;
    }
    Ok(settings)
}

/// Runs the base model with the settings of the adapter in `folder`, so that their results can be compared.
pub(crate) fn for_baseline(config: &Config, recorded: &AdapterMetadata, folder: &Path) -> Result<Settings> {
    let sizes = DataSettings {
        max_pixels: recorded.max_pixels,
        longest_edge: recorded.longest_edge,
        max_image_tokens: recorded.max_image_tokens,
        recorded_image_sizes: recorded.image_size().map(|_| recorded.own_image_sizes.clone()),
        ..DataSettings::default()
    };
    let mut settings = with_recorded(config, recorded.quantize, sizes);
    settings.data.prompt = settings.data.prompt.or(recorded.data_prompt.clone());
    settings.data.thinking = settings.data.thinking.or(recorded.thinking);
    let can_move = !recorded.has_coordinates;
    for key in
        ["data.trim_margins", "generate.views"].into_iter().filter(|key| !can_move && config.is_on_command_line(key))
    {
        log::warn!("{key} is off, as {} was trained on data that seems to have coordinates", folder.display());
    }
    settings.data.trim_margins =
        settings.data.trim_margins.or(recorded.trim_margins).filter(|&trims| trims && can_move);
    settings.generate.views = settings.generate.views.or(recorded.views).filter(|&views| views > 1 && can_move);
    let is_same_model = adapter::base_id(folder).as_ref() == Some(&settings.model.id);
    if let Some(commit) = recorded.revision.as_ref().filter(|_| is_same_model) {
        settings.model.revision = pinned_revision(config, commit, recorded.branch.as_deref())?;
    }
    Ok(settings)
}

/// Runs the adapter or the merged model in `folder` as it was trained. Only `--set` may contradict its record.
pub(crate) fn for_adapter(config: &Config, recorded: &AdapterMetadata, folder: &Path) -> Result<Settings> {
    let Settings { model, data, .. } = config.settings();
    // The config's `model.quantize` was for training. A merged model's weights have been through that rounding.
    let ignores_quantize = !recorded.merged_adapters.is_empty() && !config.is_on_command_line("model.quantize");
    let quantize = if ignores_quantize { recorded.quantize } else { model.quantize.or(recorded.quantize) };
    let shared_prompt = &recorded.request.prompt;
    let prompt = recorded.data_prompt.as_ref().or(shared_prompt.as_ref()).filter(|_| data.prompt != *shared_prompt);
    let trims = data.trim_margins.filter(|_| !recorded.has_coordinates);
    let given_and_trained = [
        ("model.quantize", json!(quantize), json!(recorded.quantize.or(quantize))),
        ("data.max_pixels", json!(data.max_pixels), json!(recorded.max_pixels.or(data.max_pixels))),
        ("data.longest_edge", json!(data.longest_edge), json!(recorded.longest_edge.or(data.longest_edge))),
        ("data.max_image_tokens", json!(data.max_image_tokens), json!(recorded.max_image_tokens)),
        ("data.trim_margins", json!(trims), json!(recorded.trim_margins == Some(true))),
        ("data.prompt", json!(data.prompt), json!(prompt.or(data.prompt.as_ref()))),
        ("data.thinking", json!(data.thinking), json!(recorded.thinking)),
    ];
    for (key, given, trained) in given_and_trained {
        ensure!(
            given.is_null() || given == trained || config.is_on_command_line(key),
            "the config has {key} = {given}, but {} was trained {}; remove the key, or give it with --set to use it \
             anyway",
            folder.display(),
            if trained.is_null() { "without it".into() } else { format!("with {trained}") }
        );
    }
    let mut settings = for_baseline(config, recorded, folder)?;
    settings.model.quantize = quantize;
    Ok(settings)
}

/// For questions that have no expected answer. `longest_answer` is that of the training, in tokens.
pub(crate) fn for_questions(mut settings: Settings, longest_answer: usize) -> Settings {
    let as_in_scoring = settings.generate.new_tokens(longest_answer);
    settings.generate.max_new_tokens.get_or_insert(as_in_scoring.max(OPEN_ENDED_TOKENS));
    settings
}

/// The config's settings, with a recorded quantization and image sizes where the config has none.
fn with_recorded(config: &Config, quantize: Quantize, sizes: DataSettings) -> Settings {
    let mut settings = config.settings().clone();
    settings.model.quantize = settings.model.quantize.or(quantize);
    if settings.data.max_pixels.or(settings.data.longest_edge).is_none() {
        settings.data.max_pixels = sizes.max_pixels;
        settings.data.longest_edge = sizes.longest_edge;
    }
    settings.data.max_image_tokens = settings.data.max_image_tokens.or(sizes.max_image_tokens);
    settings.data.recorded_image_sizes = sizes.recorded_image_sizes;
    settings
}

/// The `commit` that an adapter was trained on, even if its `branch` has moved since. Only `--set` can name another.
fn pinned_revision(config: &Config, commit: &str, branch: Option<&str>) -> Result<Option<String>> {
    match &config.settings().model.revision {
        given if config.is_on_command_line("model.revision") => Ok(given.clone()),
        Some(given) if given != commit && given != branch.unwrap_or("main") => bail!(
            "the config has model.revision = {given:?}, but the adapter was trained on {commit}; remove the key, or \
             give it with --set to use it anyway"
        ),
        _ => Ok(Some(commit.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_stays_on_its_commit_and_refuses_another_branch() {
        let stays = |given: Option<&str>, branch| {
            let file = tempfile::NamedTempFile::new().unwrap();
            let revision = given.map_or(String::new(), |given| format!("model.revision = '{given}'"));
            std::fs::write(&file, format!("model.id = 'a/b'\ndata.train = 'c'\n{revision}")).unwrap();
            let config = Config::load(file.path(), &[]).unwrap();
            pinned_revision(&config, "c0ffee", branch).is_ok_and(|revision| revision.as_deref() == Some("c0ffee"))
        };
        assert!(stays(None, Some("v1")) && stays(Some("v1"), Some("v1")) && stays(Some("main"), None));
        assert!(stays(Some("c0ffee"), Some("v1")) && !stays(Some("v2"), Some("v1")) && !stays(Some("v2"), None));
    }
}
