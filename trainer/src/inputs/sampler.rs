//! Which examples each step has. They follow from the step's number alone, so a checkpoint needs no data position.

use std::cell::RefCell;

use vlft_data::random;

use crate::config::Settings;

/// An evaluation tokenizes and packs this many examples at a time.
pub(crate) const EVALUATION_CHUNK: usize = 64;

pub(crate) struct Sampler {
    examples: usize,
    step_examples: usize,
    /// The random key of the shuffle. None if `data.shuffle` is off.
    shuffle_key: Option<u64>,
    pub(crate) epoch_steps: usize,
    pub(crate) steps: usize,
    /// Caches the latest epoch's permutation, so that it is not computed for each step.
    order: RefCell<Option<EpochOrder>>,
}

struct EpochOrder {
    epoch: usize,
    indices: Vec<usize>,
}

impl Sampler {
    pub(crate) fn new(settings: &Settings, examples: usize) -> Self {
        let train = &settings.train;
        let epoch_steps = examples.div_ceil(train.step_examples());
        Self {
            examples,
            step_examples: train.step_examples(),
            shuffle_key: settings.data.shuffle.then(|| random::key(train.seed, "shuffle")),
            epoch_steps,
            steps: train.max_steps.unwrap_or(epoch_steps.saturating_mul(train.epochs)),
            order: RefCell::default(),
        }
    }

    /// The examples of the step that follows `done` steps. There are none after the last step.
    pub(crate) fn examples(&self, done: usize) -> Vec<usize> {
        let epoch = done / self.epoch_steps;
        let mut order = self.order.borrow_mut();
        order.take_if(|order| order.epoch != epoch);
        let order = order.get_or_insert_with(|| {
            let shuffled = |key| random::permutation(self.examples, random::hash(&[key, epoch as u64]));
            EpochOrder { epoch, indices: self.shuffle_key.map_or_else(|| (0..self.examples).collect(), shuffled) }
        });
        let rest = &order.indices[done % self.epoch_steps * self.step_examples..];
        rest.iter().copied().take(if done < self.steps { self.step_examples } else { 0 }).collect()
    }

    /// Whether the examples of the step that follows `done` steps can come again in a later epoch.
    pub(crate) fn has_later_epoch(&self, done: usize) -> bool {
        (done + 1).next_multiple_of(self.epoch_steps) < self.steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_has_every_example_once_in_an_order_of_its_own() {
        let sampler = Sampler::new(&Settings::default(), 94);
        assert_eq!((sampler.steps, sampler.examples(23).len()), (72, 2));
        let mut epochs = [0..24, 24..48].map(|steps| steps.flat_map(|done| sampler.examples(done)).collect::<Vec<_>>());
        assert_ne!(epochs[0], epochs[1]);
        for epoch in &mut epochs {
            epoch.sort_unstable();
            assert_eq!(*epoch, Vec::from_iter(0..94));
        }
    }
}
