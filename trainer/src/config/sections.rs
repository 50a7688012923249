//! The config's keys, with their types and defaults. docs/configuration.md describes each.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use vlft_data::{OwnImageSizes, ReadOptions};

use super::values::{ByteSize, Device, OneOrMany, Parallel, Precision, Quantize, Schedule, SchemaSource, Select, When};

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

impl Settings {
    /// Every key as `section.key`, with its value: null where it is not set.
    pub(crate) fn flattened(&self) -> Vec<(String, serde_json::Value)> {
        let sections = serde_json::to_value(self).unwrap_or_default();
        let keys = sections.as_object().into_iter().flatten().flat_map(|(section, keys)| {
            keys.as_object().into_iter().flatten().map(move |(key, value)| (format!("{section}.{key}"), value.clone()))
        });
        keys.collect()
    }

    pub(crate) fn split_seed(&self) -> u64 {
        self.data.split_seed.unwrap_or(self.train.seed)
    }

    /// Every key with its value as a message shows it.
    pub(crate) fn as_text(&self) -> impl Iterator<Item = (String, String)> {
        self.flattened().into_iter().map(|(key, value)| (key, in_message(&value)))
    }
}

/// A key's value as a message shows it.
pub(crate) fn in_message(value: &serde_json::Value) -> String {
    if value.is_null() { "not set".into() } else { value.to_string() }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ModelSettings {
    pub(crate) id: String,
    pub(crate) revision: Option<String>,
    pub(crate) quantize: Quantize,
    pub(crate) dtype: Precision,
    pub(crate) device: Device,
    pub(crate) stream_experts: When,
}

#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DataSettings {
    #[default(OneOrMany::One(PathBuf::new()))]
    pub(crate) train: OneOrMany<PathBuf>,
    pub(crate) validation: Option<OneOrMany<PathBuf>>,
    #[default(0.1)]
    pub(crate) validation_split: f64,
    pub(crate) split_seed: Option<u64>,
    pub(crate) prompt: Option<String>,
    pub(crate) thinking: Option<bool>,
    pub(crate) image_root: Option<PathBuf>,
    pub(crate) image_column: Option<String>,
    pub(crate) prompt_column: Option<String>,
    pub(crate) answer_column: Option<OneOrMany<String>>,
    pub(crate) messages_column: Option<String>,
    pub(crate) encoding: Option<String>,
    pub(crate) allow_remote_images: bool,
    pub(crate) skip_bad_records: bool,
    #[default(4096)]
    pub(crate) max_length: usize,
    pub(crate) max_pixels: Option<u32>,
    pub(crate) longest_edge: Option<u32>,
    pub(crate) max_image_tokens: Option<usize>,
    /// No key, but what an earlier run recorded. Where there is one, no image size is chosen anew.
    #[serde(skip)]
    pub(crate) recorded_image_sizes: Option<OwnImageSizes>,
    #[default(true)]
    pub(crate) shuffle: bool,
    pub(crate) augment: u32,
    /// If it is not set, the commands that answer follow the adapter.
    pub(crate) trim_margins: Option<bool>,
}

impl DataSettings {
    pub(crate) fn read_options(&self) -> ReadOptions {
        let Self { prompt, image_root, image_column, prompt_column, messages_column, encoding, .. } = self.clone();
        let (answer_column, field_columns) = match self.answer_column.clone() {
            Some(OneOrMany::One(column)) => (Some(column), Vec::new()),
            Some(OneOrMany::Many(columns)) => (None, columns),
            None => (None, Vec::new()),
        };
        ReadOptions {
            prompt,
            image_root,
            image_column,
            prompt_column,
            answer_column,
            field_columns,
            messages_column,
            encoding,
            allow_remote_images: self.allow_remote_images,
            ..ReadOptions::default()
        }
    }

    pub(crate) fn has_train(&self) -> bool {
        self.train.all().first().is_some_and(|path| !path.as_os_str().is_empty())
    }

    /// Empty if there are none.
    pub(crate) fn validation_files(&self) -> &[PathBuf] {
        self.validation.as_ref().map_or(&[], OneOrMany::all)
    }

    /// The keys for the image size. Each model family uses one of them.
    pub(crate) fn image_sizes(&self) -> [(&'static str, Option<u32>); 2] {
        [("max_pixels", self.max_pixels), ("longest_edge", self.longest_edge)]
    }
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

#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TrainSettings {
    pub(crate) output_dir: PathBuf,
    #[default(3)]
    pub(crate) epochs: usize,
    pub(crate) max_steps: Option<usize>,
    #[default(1)]
    pub(crate) batch_size: usize,
    #[default(4)]
    pub(crate) gradient_accumulation: usize,
    #[default(2e-4)]
    pub(crate) learning_rate: f64,
    pub(crate) schedule: Schedule,
    pub(crate) warmup_steps: usize,
    pub(crate) weight_decay: f64,
    #[default(1.0)]
    pub(crate) max_grad_norm: f64,
    #[default(42)]
    pub(crate) seed: u64,
    pub(crate) memory_limit: Option<ByteSize>,
    pub(crate) parallel: Parallel,
    #[default(true)]
    pub(crate) packing: bool,
    pub(crate) recompute: When,
    #[default(true)]
    pub(crate) cache_features: bool,
    pub(crate) feature_cache: Option<PathBuf>,
    pub(crate) save_every: Option<usize>,
    pub(crate) eval_every: Option<usize>,
    #[default(5)]
    pub(crate) keep_checkpoints: usize,
    pub(crate) generate: When,
    #[default(32)]
    pub(crate) generate_examples: usize,
    pub(crate) select: Option<Select>,
    pub(crate) patience: Option<usize>,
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

#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GenerateSettings {
    pub(crate) max_new_tokens: Option<usize>,
    #[default(16)]
    pub(crate) batch_size: usize,
    pub(crate) temperature: f64,
    pub(crate) top_k: usize,
    #[default(1.0)]
    pub(crate) top_p: f64,
    pub(crate) seed: u64,
    /// If this or the next is not set, that which the adapter has recorded applies.
    pub(crate) schema: Option<SchemaSource>,
    pub(crate) views: Option<u32>,
}

impl GenerateSettings {
    pub(crate) fn view_count(&self) -> usize {
        self.views.unwrap_or(1) as usize
    }

    /// Each view takes a place in the batch.
    pub(crate) fn batch_answers(&self) -> usize {
        (self.batch_size / self.view_count()).max(1)
    }

    /// The token limit for an answer that should have `expected` tokens. One that is twice as long is wrong anyway.
    pub(crate) fn new_tokens(&self, expected: usize) -> usize {
        self.max_new_tokens.unwrap_or(2 * expected + 32)
    }
}
