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
    /// The versions of each image: itself, and its augmented copies.
    versions: u64,
    copy_key: u64,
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
            versions: u64::from(settings.data.augment) + 1,
            copy_key: random::key(train.seed, "augment"),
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

    /// Which copy of its images an example has in the step that follows `done` steps: 0 is the images themselves. It
    /// takes the next in each epoch, from a start of its own, so that every epoch mixes them.
    pub(crate) fn copy(&self, example: usize, done: usize) -> u32 {
        let start = random::hash(&[self.copy_key, example as u64]) % self.versions;
        ((start + (done / self.epoch_steps) as u64) % self.versions) as u32
    }

    /// Whether the images of the step that follows `done` steps can come again, as the same copies, in a later epoch.
    pub(crate) fn recurs(&self, done: usize) -> bool {
        (done / self.epoch_steps + self.versions as usize) * self.epoch_steps < self.steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_example_takes_every_copy_before_it_repeats_one() {
        let mut settings = Settings::default();
        (settings.data.augment, settings.train.epochs) = (2, 4);
        let sampler = Sampler::new(&settings, 40);
        for example in 0..40 {
            let mut copies = [0, 10, 20].map(|done| sampler.copy(example, done));
            assert_eq!(sampler.copy(example, 30), copies[0]);
            copies.sort_unstable();
            assert_eq!(copies, [0, 1, 2]);
        }
        assert!((0..3).all(|copy| (0..40).any(|example| sampler.copy(example, 0) == copy)));
        assert!(sampler.recurs(9) && !sampler.recurs(10));
    }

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
