//! The stored formats of a run: a checkpoint's state.json, and the lines of metrics.jsonl.
//!
//! Every field's name, here and in the types that these embed, is a key in users' files: tests/cli/stored.rs pins them.
//! A `serde(default)` gives the value for format version 1, which lacks that key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vlft_data::OwnImageSizes;

use crate::inputs::data::History;
use crate::plan::Execution;
use crate::resolve::ResolvedConfig;
use crate::scoring::Scores;

/// state.json, but for its `seal`.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) format_version: u64,
    /// The digest of each of the checkpoint's other files, by name.
    pub(super) blake3: BTreeMap<String, String>,
    #[serde(flatten)]
    pub(super) state: State,
}

/// There is no data position or generator state: both follow from `step` and the seed in `config`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct State {
    /// The number of finished optimizer steps.
    pub(crate) step: usize,
    pub(crate) config: ResolvedConfig,
    pub(crate) execution: Execution,
    /// The number of ranks that `execution` was planned for.
    #[serde(default = "one")]
    pub(crate) ranks: usize,
    pub(crate) identity: Identity,
    #[serde(default)]
    pub(crate) history: History,
    /// Validations before this step used other held-out examples, so they do not count in choosing the best.
    pub(crate) compared_from: usize,
    /// As in vlft.json.
    #[serde(default, skip_serializing_if = "OwnImageSizes::is_empty")]
    pub(crate) own_image_sizes: OwnImageSizes,
}

fn one() -> usize {
    1
}

/// Digests of the model, the adapted weights' names and the data. A resume compares these, so files may move.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) model: String,
    pub(crate) targets: String,
    pub(crate) train: String,
    pub(crate) validation: String,
}

/// A line of metrics.jsonl.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub(crate) enum Event {
    Start {
        parameters: usize,
        trainable_parameters: usize,
        device: String,
    },
    Step(StepMetrics),
    Eval(Validation),
    End {
        /// The step that the adapter is from.
        #[serde(default)]
        adapter_step: Option<usize>,
        /// The largest of any rank.
        peak_memory_bytes: usize,
        /// By rank. Absent for a single process.
        #[serde(skip_serializing_if = "Option::is_none")]
        rank_peak_memory_bytes: Option<Vec<usize>>,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StepMetrics {
    pub(crate) step: usize,
    pub(crate) loss: f64,
    pub(crate) grad_norm: f64,
    pub(crate) learning_rate: f64,
    pub(crate) tokens: usize,
    pub(crate) supervised_tokens: usize,
    pub(crate) seconds: f64,
    /// Counted on a CPU only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) flops: Option<u64>,
    /// The mean loss of each of the step's examples, before the update.
    #[serde(default)]
    pub(crate) example_losses: Vec<f32>,
}

impl StepMetrics {
    pub(crate) fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.seconds
    }
}

/// A measurement on the held-out examples.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    /// 0 is before training.
    pub step: usize,
    pub loss: f64,
    /// Present if answers were generated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scores: Option<Scores>,
}
