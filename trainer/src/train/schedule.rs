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
    /// Warns if the warm-up is as long as the run.
    pub(crate) fn new(train: &TrainSettings, &Sampler { epoch_steps, steps, .. }: &Sampler) -> Self {
        if train.warmup_steps >= steps {
            log::warn!(
                "train.warmup_steps = {}, but the run has {steps} steps, so the warm-up outlasts it and the learning \
                 rate is never reached; try {}",
                train.warmup_steps,
                steps / 10
            );
        }
        Self { train: train.clone(), epoch_steps, steps }
    }

    /// The rate of the step that follows `done` steps. As in transformers, a warm-up starts from a rate of 0.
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

    /// Whether the validation after `step` also generates and scores answers. With "auto" it does before training, and
    /// at every step whose adapter could be the run's result.
    pub(crate) fn generates_after(&self, step: usize) -> bool {
        let may_end_anywhere = self.train.selection() != Select::Last || self.train.patience.is_some();
        match self.train.generate {
            When::Auto => step == 0 || step == self.steps || may_end_anywhere,
            when => when == When::Always,
        }
    }

    /// The step after which a LoRA target that has had no gradient yet is reported.
    pub(crate) fn gradient_check_step(&self) -> usize {
        self.steps.min(self.epoch_steps).min(20)
    }

    fn is_due(&self, step: usize, every: Option<usize>) -> bool {
        step == self.steps || step.is_multiple_of(every.unwrap_or(self.epoch_steps))
    }
}
