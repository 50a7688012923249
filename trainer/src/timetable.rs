//! Which examples, and which learning rate, each step has. Both follow from the step's number alone.

use std::cell::RefCell;
use std::f64::consts::PI;

use vlft_data::random;

use crate::config::{Schedule, Select, Settings, TrainSettings, When};

pub(crate) struct Timetable {
    train: TrainSettings,
    examples: usize,
    shuffle: bool,
    epoch_steps: usize,
    pub(crate) steps: usize,
    /// The epoch that was last asked for, and its order.
    order: RefCell<(Option<usize>, Vec<usize>)>,
}

impl Timetable {
    pub(crate) fn new(settings: &Settings, examples: usize) -> Self {
        let train = settings.train.clone();
        let epoch_steps = examples.div_ceil(train.step_examples());
        let steps = train.max_steps.unwrap_or(epoch_steps.saturating_mul(train.epochs));
        Self { train, examples, shuffle: settings.data.shuffle, epoch_steps, steps, order: RefCell::default() }
    }

    pub(crate) fn warn_of_long_warmup(&self) {
        let (warmup, steps) = (self.train.warmup_steps, self.steps);
        if warmup >= steps {
            log::warn!(
                "train.warmup_steps = {warmup}, but the run has {steps} steps, so the warm-up outlasts it and the \
                 learning rate is never reached; try {}",
                steps / 10
            );
        }
    }

    /// The examples of the step that follows `done` steps: none, after the last.
    pub(crate) fn examples(&self, done: usize) -> Vec<usize> {
        let (epoch, size) = (done / self.epoch_steps, self.train.step_examples());
        let mut order = self.order.borrow_mut();
        if order.0 != Some(epoch) {
            let key = random::hash(&[random::key(self.train.seed, "shuffle"), epoch as u64]);
            let indices =
                if self.shuffle { random::permutation(self.examples, key) } else { (0..self.examples).collect() };
            *order = (Some(epoch), indices);
        }
        let rest = &order.1[done % self.epoch_steps * size..];
        rest.iter().copied().take(if done < self.steps { size } else { 0 }).collect()
    }

    /// Whether another epoch follows that of the step after `done` steps.
    pub(crate) fn has_later_epoch(&self, done: usize) -> bool {
        (done + 1).next_multiple_of(self.epoch_steps) < self.steps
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_has_every_example_once_in_an_order_of_its_own() {
        let timetable = Timetable::new(&Settings::default(), 94);
        assert_eq!((timetable.steps, timetable.examples(23).len()), (72, 2));
        let mut epochs =
            [0..24, 24..48].map(|steps| steps.flat_map(|done| timetable.examples(done)).collect::<Vec<_>>());
        assert_ne!(epochs[0], epochs[1]);
        for epoch in &mut epochs {
            epoch.sort_unstable();
            assert_eq!(*epoch, Vec::from_iter(0..94));
        }
    }
}
