//! What the memory is planned for: training, evaluation or generation.

use std::path::PathBuf;

use vlft_models::Selection;

use super::Execution;
use crate::config::{TrainSettings, When};

pub(crate) struct Task {
    /// The weights that are trained. It is empty in evaluation and generation.
    pub(super) selection: Selection,
    pub(super) adapter_parameters: usize,
    pub(super) recompute: When,
    /// How many of the held-out examples get a generated answer.
    pub(super) answers: usize,
    /// The questions are not known in advance.
    pub(super) is_open_ended: bool,
    pub(crate) caches_features: bool,
    /// `train.feature_cache`, where it applies.
    pub(crate) shared_features: Option<PathBuf>,
    /// A resumed run's saved execution. It is tried first, so that the resume is exact.
    pub(super) earlier: Option<Execution>,
}

impl Task {
    pub(crate) fn train(train: &TrainSettings, selection: &Selection, earlier: Option<Execution>) -> Self {
        Self {
            selection: selection.clone(),
            adapter_parameters: selection.parameters(),
            recompute: train.recompute,
            answers: if train.generate == When::Never { 0 } else { train.generate_examples },
            is_open_ended: false,
            caches_features: train.cache_features && !selection.has_vision(),
            shared_features: shared_features(train),
            earlier,
        }
    }

    /// Caching features helps only with generation, when each image is used for both the loss and an answer.
    pub(crate) fn evaluate(train: &TrainSettings, adapter_parameters: usize, generates: bool) -> Self {
        let answers = if generates { usize::MAX } else { 0 };
        Self {
            answers,
            caches_features: train.cache_features && generates,
            shared_features: shared_features(train),
            ..Self::generate(adapter_parameters)
        }
    }

    pub(crate) fn generate(adapter_parameters: usize) -> Self {
        Self {
            selection: Selection::default(),
            adapter_parameters,
            recompute: When::Never,
            answers: usize::MAX,
            is_open_ended: false,
            caches_features: false,
            shared_features: None,
            earlier: None,
        }
    }

    pub(crate) fn open_ended(adapter_parameters: usize) -> Self {
        Self { is_open_ended: true, ..Self::generate(adapter_parameters) }
    }

    pub(super) fn trains(&self) -> bool {
        !self.selection.is_empty()
    }
}

fn shared_features(train: &TrainSettings) -> Option<PathBuf> {
    train.feature_cache.clone().filter(|_| train.cache_features)
}
