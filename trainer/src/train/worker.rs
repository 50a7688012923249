//! The work that all ranks do together. Rank 0 decides what comes next, and the others follow its instructions.

use std::convert::Infallible;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vlft_data::{Dataset, random};
use vlft_kernels::Cpu;
use vlft_ops::{Scalar, Tensor};

use super::TrainSchedule;
use super::optimizer::Optimizer;
use crate::distributed::{Arrays, Tag};
use crate::generate::{self, Answerer};
use crate::hardware::memory;
use crate::inputs::sampler::Sampler;
use crate::resolve::ResolvedConfig;
use crate::runtime::{Runner, Step, Totals};
use crate::scoring::Prediction;

pub(super) struct Worker {
    pub(super) config: ResolvedConfig,
    pub(super) sampler: Sampler,
    pub(super) schedule: TrainSchedule,
    pub(super) train: Dataset,
    pub(super) validation: Dataset,
    pub(super) runner: Runner,
    pub(super) answerer: Answerer,
    /// Every rank has the state of the whole adapter, and applies the same update.
    pub(super) optimizer: Optimizer,
}

#[derive(Serialize, Deserialize)]
enum Instruction {
    Step { done: usize },
    ValidationLoss,
    GenerateAnswers,
    PeakMemory,
}

/// The results of a step's forward and backward passes, summed over the ranks.
pub(super) struct StepResult {
    pub(super) totals: Totals,
    pub(super) gradients: Vec<Option<Tensor>>,
    pub(super) flops: u64,
}

impl Worker {
    /// Follows rank 0's instructions. It always ends in an error: `Stopped`, once rank 0 has shut down.
    pub(super) fn follow(&mut self) -> Result<Infallible> {
        loop {
            match self.runner.group.receive(0, Tag::Common)? {
                Instruction::Step { done } => {
                    let StepResult { gradients, .. } = self.forward_backward(done)?;
                    self.update(done, gradients)?;
                }
                Instruction::ValidationLoss => _ = self.validation_loss(|_| ())?,
                Instruction::GenerateAnswers => _ = self.generate_answers(|_| ())?,
                Instruction::PeakMemory => _ = self.peak_memory()?,
            }
        }
    }

    /// On rank 0, tells the other ranks to make the same call. On those, does nothing.
    fn instruct(&self, instruction: Instruction) -> Result<()> {
        if self.runner.group.is_leader() { self.runner.group.send_to_all(&instruction) } else { Ok(()) }
    }

    /// Computes the gradients of the step that follows `done` steps.
    pub(super) fn forward_backward(&mut self, done: usize) -> Result<StepResult> {
        self.instruct(Instruction::Step { done })?;
        let flops_before = Cpu::flops_done();
        let examples = |done| {
            let shown = |index: usize| (&*self.train.examples[index], self.sampler.copy(index, done));
            self.sampler.examples(done).into_iter().map(shown).collect()
        };
        let dropout_key = random::hash(&[random::key(self.config.train.seed, "dropout"), done as u64]);
        let totals = self.runner.accumulate(&Step {
            examples: examples(done),
            upcoming: examples(done + 1),
            recurs: self.sampler.recurs(done),
            dropout_key: (self.config.lora.dropout > 0.0).then_some(dropout_key),
        })?;
        let group = &self.runner.group;
        let mut gradients = self.optimizer.take_gradients()?;
        if group.ranks() > 1 {
            gradients = group.all_reduce(Arrays::of(gradients)?)?.into_tensors(&self.runner.engine)?;
        }
        let flops = group.all_gather(Cpu::flops_done() - flops_before)?.into_iter().sum();
        Ok(StepResult { totals: totals.of_group(group, &self.runner.engine)?, gradients, flops })
    }

    /// Returns the sum of the gradients' squares.
    pub(super) fn update(&mut self, done: usize, gradients: Vec<Option<Tensor>>) -> Result<Scalar> {
        self.optimizer.update(&gradients, self.schedule.learning_rate(done))
    }

    pub(super) fn validation_loss(&mut self, progress: impl Fn(f64)) -> Result<f64> {
        self.instruct(Instruction::ValidationLoss)?;
        let mut totals = Totals::default();
        self.runner.measure(&self.validation.examples, &mut totals, progress)?;
        Ok(totals.of_group(&self.runner.group, &self.runner.engine)?.mean_loss())
    }

    /// Answers the first `train.generate_examples` held-out examples.
    pub(super) fn generate_answers(&mut self, progress: impl Fn(f64)) -> Result<Vec<Prediction>> {
        self.instruct(Instruction::GenerateAnswers)?;
        let count = self.validation.len().min(self.config.train.generate_examples);
        generate::answer(&mut self.runner, &self.answerer, &self.validation.examples[..count], progress)
    }

    /// In bytes, by rank.
    pub(super) fn peak_memory(&self) -> Result<Vec<usize>> {
        self.instruct(Instruction::PeakMemory)?;
        self.runner.group.all_gather(memory::peak(&self.runner.engine)?)
    }
}
