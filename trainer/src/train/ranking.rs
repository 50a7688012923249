//! Which of a run's validations is the best, and whether it has stopped improving. Both follow from the metrics alone.

use crate::config::{Select, TrainSettings};
use crate::run::{Metrics, Validation};

/// The steps that were validated, best first; of equals, the earlier. What came before training does not take part.
pub(super) fn best_first(metrics: &Metrics, train: &TrainSettings) -> Vec<usize> {
    let accuracy = |validation: &Validation| match (train.selection(), &validation.scores) {
        (Select::Accuracy, Some(scores)) => scores.headline().1,
        _ => 0.0,
    };
    let mut ranked: Vec<_> = metrics.validations().filter(|validation| validation.step > 0).collect();
    ranked.sort_by(|a, b| accuracy(b).total_cmp(&accuracy(a)).then(a.loss.total_cmp(&b.loss)));
    ranked.into_iter().map(|validation| validation.step).collect()
}

/// Whether `train.patience` validations have followed the best one.
pub(super) fn has_stalled(metrics: &Metrics, train: &TrainSettings) -> bool {
    train.patience.is_some_and(|patience| {
        let since = |&best: &usize| metrics.validations().filter(|validation| validation.step > best).count();
        best_first(metrics, train).first().map_or(0, since) >= patience
    })
}
