//! The work that all ranks do together. Rank 0 decides what comes next, and the others follow its instructions.

use std::convert::Infallible;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vlft_data::{Dataset, random};
use vlft_kernels::Cpu;
use vlft_ops::Tensor;

use super::TrainSchedule;
use super::optimizer::Optimizer;
use crate::distributed::{Arrays, Tag};
use crate::generate;
use crate::hardware::memory;
use crate::inputs::sampler::Sampler;
use crate::resolve::ResolvedConfig;
use crate::run::score::Prediction;
use crate::runtime::{Runner, Step, Totals};

pub(super) struct Worker {
    pub(super) config: ResolvedConfig,
    pub(super) sampler: Sampler,
    pub(super) schedule: TrainSchedule,
    pub(super) train: Dataset,
    pub(super) validation: Dataset,
    pub(super) runner: Runner,
    /// Every rank's has the whole adapter, and makes the same update.
    pub(super) optimizer: Optimizer,
}

#[derive(Serialize, Deserialize)]
enum Instruction {
    Step { done: usize },
    Measure,
    Answer,
    Peaks,
}

/// A step's passes, summed over the ranks.
pub(super) struct Passes {
    pub(super) totals: Totals,
    pub(super) gradients: Vec<Option<Tensor>>,
    pub(super) flops: u64,
}

impl Worker {
    /// Until rank 0 leaves, which stops this one.
    pub(super) fn follow(&mut self) -> Result<Infallible> {
        loop {
            match self.runner.group.receive(0, Tag::Common)? {
                Instruction::Step { done } => {
                    let Passes { gradients, .. } = self.passes(done)?;
                    self.update(done, gradients)?;
                }
                Instruction::Measure => _ = self.measure(|_| ())?,
                Instruction::Answer => _ = self.answer(|_| ())?,
                Instruction::Peaks => _ = self.peaks()?,
            }
        }
    }

    /// Rank 0 has the others do what it is about to.
    fn call(&self, order: Instruction) -> Result<()> {
        if self.runner.group.is_leader() { self.runner.group.send_to_all(&order) } else { Ok(()) }
    }

    /// Of the step that follows `done` steps.
    pub(super) fn passes(&mut self, done: usize) -> Result<Passes> {
        self.call(Instruction::Step { done })?;
        let config = &self.config;
        let flops_before = Cpu::flops_done();
        let examples = |done| self.sampler.examples(done).iter().map(|&index| &*self.train.examples[index]).collect();
        let dropout_key = random::hash(&[random::key(config.train.seed, "dropout"), done as u64]);
        let totals = self.runner.accumulate(&Step {
            examples: examples(done),
            upcoming: examples(done + 1),
            recurs: self.sampler.has_later_epoch(done),
            dropout_key: (config.lora.dropout > 0.0).then_some(dropout_key),
        })?;
        let group = &self.runner.group;
        let mut gradients = self.optimizer.take_gradients()?;
        if group.ranks() > 1 {
            gradients = group.all_reduce(Arrays::of(gradients)?)?.into_tensors(&self.runner.engine)?;
        }
        let flops = group.all_gather(Cpu::flops_done() - flops_before)?.into_iter().sum();
        Ok(Passes { totals: totals.of_group(group)?, gradients, flops })
    }

    /// Returns the gradients' norm.
    pub(super) fn update(&mut self, done: usize, gradients: Vec<Option<Tensor>>) -> Result<f64> {
        self.optimizer.update(&gradients, self.schedule.learning_rate(done))
    }

    /// The loss on the held-out examples.
    pub(super) fn measure(&mut self, progress: impl Fn(f64)) -> Result<f64> {
        self.call(Instruction::Measure)?;
        let mut totals = Totals::default();
        self.runner.measure(&self.validation.examples, &mut totals, progress)?;
        Ok(totals.of_group(&self.runner.group)?.mean_loss())
    }

    /// The answers to those of them that are scored.
    pub(super) fn answer(&mut self, progress: impl Fn(f64)) -> Result<Vec<Prediction>> {
        self.call(Instruction::Answer)?;
        let asked = self.validation.len().min(self.config.train.generate_examples);
        generate::answer(&mut self.runner, &self.validation.examples[..asked], &self.config.generate, progress)
    }

    /// The most memory that each rank has held.
    pub(super) fn peaks(&self) -> Result<Vec<usize>> {
        self.call(Instruction::Peaks)?;
        self.runner.group.all_gather(memory::peak(&self.runner.engine)?)
    }
}
