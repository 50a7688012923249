//! Each step's learning rate, and after which steps a run saves and validates.

use std::f64::consts::PI;

use crate::config::{Schedule, Select, TrainSettings, When};
use crate::inputs::sampler::Sampler;

pub(crate) struct TrainSchedule {
    train: TrainSettings,
    epoch_steps: usize,
    pub(crate) steps: usize,
}

impl TrainSchedule {
    pub(crate) fn new(train: &TrainSettings, sampler: &Sampler) -> Self {
        Self { train: train.clone(), epoch_steps: sampler.epoch_steps, steps: sampler.steps }
    }

    pub(crate) fn warn_of_long_warmup(&self) {
        let warmup = self.train.warmup_steps;
        let steps = self.steps;
        if warmup >= steps {
            log::warn!(
                "train.warmup_steps = {warmup}, but the run has {steps} steps, so the warm-up outlasts it and the \
                 learning rate is never reached; try {}",
                steps / 10
            );
        }
    }

    /// transformers' curves: the step that follows `done` steps of warm-up has `done / warmup_steps` of the rate.
    pub(crate) fn learning_rate(&self, done: usize) -> f64 {
        let warmup = self.train.warmup_steps;
        let progress = || (done - warmup) as f64 / (self.steps - warmup) as f64;
        self.train.learning_rate
            * match self.train.schedule {
                _ if done < warmup => done as f64 / warmup as f64,
                Schedule::Cosine => 0.5 * (1.0 + (PI * progress()).cos()),
                Schedule::Linear => 1.0 - progress(),
                Schedule::Constant => 1.0,
            }
    }

    pub(crate) fn saves_after(&self, step: usize) -> bool {
        self.is_due(step, self.train.save_every)
    }

    pub(crate) fn evaluates_after(&self, step: usize) -> bool {
        step == 0 || self.is_due(step, self.train.eval_every)
    }

    /// Whether a validation also scores answers. Unasked, only those before training and of any adapter that the run
    /// might end with do.
    pub(crate) fn generates_after(&self, step: usize) -> bool {
        let may_end_anywhere = self.train.selection() != Select::Last || self.train.patience.is_some();
        match self.train.generate {
            When::Auto => step == 0 || step == self.steps || may_end_anywhere,
            when => when == When::Always,
        }
    }

    /// The step by which every adapter that can learn has most likely had a gradient.
    pub(crate) fn trial_steps(&self) -> usize {
        self.steps.min(self.epoch_steps).min(20)
    }

    fn is_due(&self, step: usize, every: Option<usize>) -> bool {
        step == self.steps || step.is_multiple_of(every.unwrap_or(self.epoch_steps))
    }
}
