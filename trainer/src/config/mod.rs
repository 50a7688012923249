//! A run's settings. docs/configuration.md describes each.

mod data;
mod generate;
mod keys;
mod load;
mod values;

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use data::DataSettings;
pub(crate) use generate::GenerateSettings;
pub(crate) use keys::{Kind, Scope};
pub(crate) use values::{ByteSize, Device, Parallel, Precision, Quantize, Schedule, Select, When};

/// A key, whether its value is valid, and the words that complete the error "KEY must be ...".
type Rule = (&'static str, bool, &'static str);
const COUNT: &str = "at least 1";
const FINITE: &str = "a finite number, 0 or more";
const SHARE: &str = "at least 0 and below 1";

/// What the user wrote: a config file with its `--set` overrides. It is validated on loading, and never changes.
#[derive(Clone, Debug)]
pub struct Config {
    settings: Settings,
    /// The keys that `--set` has given a value.
    command_line: BTreeSet<String>,
}

/// A value for every key. `resolve` fills in those that a [`Config`] leaves open.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub(crate) model: ModelSettings,
    pub(crate) data: DataSettings,
    pub(crate) lora: LoraSettings,
    pub(crate) train: TrainSettings,
    pub(crate) generate: GenerateSettings,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ModelSettings {
    pub(crate) id: String,
    pub(crate) revision: Option<String>,
    pub(crate) quantize: Quantize,
    pub(crate) dtype: Precision,
    pub(crate) device: Device,
}

/// A key that is not set comes from the adapter in `init_from`, if there is one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LoraSettings {
    pub(crate) rank: Option<usize>,
    pub(crate) alpha: Option<f64>,
    pub(crate) rslora: Option<bool>,
    pub(crate) dropout: f64,
    pub(crate) targets: Option<Vec<String>>,
    pub(crate) vision_targets: Option<Vec<String>>,
    pub(crate) init_from: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TrainSettings {
    pub(crate) output_dir: PathBuf,
    pub(crate) epochs: usize,
    pub(crate) max_steps: Option<usize>,
    pub(crate) batch_size: usize,
    pub(crate) gradient_accumulation: usize,
    pub(crate) learning_rate: f64,
    pub(crate) schedule: Schedule,
    pub(crate) warmup_steps: usize,
    pub(crate) weight_decay: f64,
    pub(crate) max_grad_norm: f64,
    pub(crate) seed: u64,
    pub(crate) memory_limit: Option<ByteSize>,
    pub(crate) parallel: Parallel,
    pub(crate) packing: bool,
    pub(crate) recompute: When,
    pub(crate) cache_features: bool,
    pub(crate) save_every: Option<usize>,
    pub(crate) eval_every: Option<usize>,
    pub(crate) keep_checkpoints: usize,
    pub(crate) generate: When,
    pub(crate) generate_examples: usize,
    pub(crate) select: Option<Select>,
    pub(crate) patience: Option<usize>,
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            output_dir: PathBuf::new(),
            epochs: 3,
            max_steps: None,
            batch_size: 1,
            gradient_accumulation: 4,
            learning_rate: 2e-4,
            schedule: Schedule::Cosine,
            warmup_steps: 0,
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            seed: 42,
            memory_limit: None,
            parallel: Parallel::Data,
            packing: true,
            recompute: When::Auto,
            cache_features: true,
            save_every: None,
            eval_every: None,
            keep_checkpoints: 5,
            generate: When::Auto,
            generate_examples: 32,
            select: None,
            patience: None,
        }
    }
}

impl TrainSettings {
    /// With early stopping the default is the lowest loss, since the last adapter is then not the best.
    pub(crate) fn selection(&self) -> Select {
        self.select.unwrap_or(if self.patience.is_some() { Select::Loss } else { Select::Last })
    }

    pub(crate) fn step_examples(&self) -> usize {
        self.batch_size.saturating_mul(self.gradient_accumulation)
    }
}

impl Config {
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn is_on_command_line(&self, key: &str) -> bool {
        self.command_line.contains(key)
    }
}

impl Settings {
    /// Every key as `section.key`, with its value: null where it is not set.
    pub(crate) fn flattened(&self) -> Vec<(String, serde_json::Value)> {
        let sections = serde_json::to_value(self).unwrap_or_default();
        let keys = sections.as_object().into_iter().flatten().flat_map(|(section, keys)| {
            keys.as_object().into_iter().flatten().map(move |(key, value)| (format!("{section}.{key}"), value.clone()))
        });
        keys.collect()
    }

    /// Every key with its value as a message shows it.
    pub(crate) fn as_text(&self) -> impl Iterator<Item = (String, String)> {
        let text = |value: serde_json::Value| if value.is_null() { "not set".into() } else { value.to_string() };
        self.flattened().into_iter().map(move |(key, value)| (key, text(value)))
    }

    fn first_broken_rule(&self) -> Option<Rule> {
        let Self { model, data, lora, train, generate } = self;
        let is_finite = |value: f64| (0.0..f64::INFINITY).contains(&value);
        let has_validation = data.validation.is_some() || data.validation_split > 0.0;
        let rules = [
            ("model.id", !model.id.is_empty(), "set, to a Hugging Face id or a folder"),
            ("lora.rank", lora.rank.is_none_or(|rank| (1..=4096).contains(&rank)), "from 1 to 4096"),
            ("lora.alpha", lora.alpha.is_none_or(|alpha| alpha > 0.0 && is_finite(alpha)), "a finite number above 0"),
            ("lora.dropout", (0.0..1.0).contains(&lora.dropout), SHARE),
            ("train.epochs", train.epochs > 0, COUNT),
            ("train.max_steps", train.max_steps != Some(0), COUNT),
            ("train.batch_size", train.batch_size > 0, COUNT),
            ("train.gradient_accumulation", train.gradient_accumulation > 0, COUNT),
            ("train.learning_rate", is_finite(train.learning_rate), FINITE),
            ("train.weight_decay", is_finite(train.weight_decay), FINITE),
            ("train.max_grad_norm", is_finite(train.max_grad_norm), "a finite number, or 0 for no clipping"),
            ("train.generate_examples", train.generate_examples > 0, COUNT),
            ("train.patience", train.patience != Some(0), COUNT),
            (
                "train.generate",
                train.generate != When::Never || train.select != Some(Select::Accuracy),
                "on, to select by accuracy",
            ),
            (
                "train.select",
                has_validation || train.select.is_none_or(|select| select == Select::Last),
                "\"last\" without validation data",
            ),
            ("train.patience", has_validation || train.patience.is_none(), "left out without validation data"),
        ];
        rules.into_iter().chain(data.rules()).chain(generate.rules()).find(|(_, is_valid, _)| !is_valid)
    }
}
