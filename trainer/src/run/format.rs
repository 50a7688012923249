//! The stored formats of a run: a checkpoint's state.json, and the lines of metrics.jsonl.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::score::Scores;
use crate::inputs::data::History;
use crate::plan::Execution;
use crate::resolve::ResolvedConfig;

/// The data position and every random draw follow from `step` and the seed in `config`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct State {
    /// Steps done.
    pub(crate) step: usize,
    pub(crate) config: ResolvedConfig,
    pub(crate) execution: Execution,
    /// How many ranks the execution was planned for.
    #[serde(default = "one")]
    pub(crate) ranks: usize,
    pub(crate) identity: Identity,
    #[serde(default)]
    pub(crate) history: History,
    /// Validations before this step were on other examples.
    pub(crate) compared_from: usize,
}

/// Digests of what the config only names, so that files may move but not change.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) model: String,
    pub(crate) targets: String,
    pub(crate) train: String,
    pub(crate) validation: String,
}

fn one() -> usize {
    1
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) format_version: u64,
    /// Each other file's digest.
    pub(super) blake3: BTreeMap<String, String>,
    #[serde(flatten)]
    pub(super) state: State,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub(crate) enum Event {
    Start {
        parameters: usize,
        trainable_parameters: usize,
        device: String,
    },
    Step {
        step: usize,
        loss: f64,
        grad_norm: f64,
        learning_rate: f64,
        tokens: usize,
        supervised_tokens: usize,
        seconds: f64,
        /// Counted on a CPU only.
        #[serde(skip_serializing_if = "Option::is_none")]
        flops: Option<u64>,
    },
    Eval(Validation),
    End {
        /// The largest of any rank.
        peak_memory_bytes: usize,
        /// Each rank's, where there are several.
        #[serde(skip_serializing_if = "Option::is_none")]
        rank_peak_memory_bytes: Option<Vec<usize>>,
    },
}

/// A measurement on the held-out examples.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    /// 0 is before training.
    pub step: usize,
    pub loss: f64,
    /// Where answers were generated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scores: Option<Scores>,
}
