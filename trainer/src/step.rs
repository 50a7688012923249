//! Runs examples through a loaded model: with gradients for a step, or without for an evaluation.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{Batch, Example, Processor, random};
use vlft_models::{Model, Pass};
use vlft_ops::{Engine, Tape};

use crate::features::{Cache, Features};
use crate::plan::{Execution, Plan};

/// Examples that are expanded to sequences at a time in an evaluation.
pub(crate) const EVALUATION_CHUNK: usize = 64;

pub(crate) struct Runner {
    pub(crate) engine: Engine,
    pub(crate) model: Model,
    pub(crate) execution: Execution,
    /// The most tokens that generation keeps at a time.
    pub(crate) generation_tokens: usize,
    pub(crate) processor: Arc<Processor>,
    pub(crate) features: Features,
}

/// An optimizer step's share of the work.
pub(crate) struct Step<'a> {
    pub(crate) examples: Vec<&'a Example>,
    /// The next step's, whose images are prepared meanwhile.
    pub(crate) upcoming: Vec<&'a Example>,
    /// Whether a later epoch will see the examples again.
    pub(crate) recurs: bool,
    /// Dropout is on if there is a key for it.
    pub(crate) dropout_key: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    loss: f64,
    pub(crate) tokens: usize,
    pub(crate) supervised_tokens: usize,
}

impl Totals {
    pub(crate) fn mean_loss(&self) -> f64 {
        self.loss / self.supervised_tokens as f64
    }

    fn add(&mut self, batch: &Batch, loss: f64) {
        self.loss += loss;
        self.tokens += batch.tokens();
        self.supervised_tokens += batch.supervised_tokens();
    }
}

impl Runner {
    pub(crate) fn new(engine: Engine, model: Model, processor: Processor, plan: &Plan, cache: Option<Cache>) -> Self {
        let processor = Arc::new(processor);
        let Plan { execution, generation_tokens, .. } = *plan;
        Self {
            engine,
            model,
            execution,
            generation_tokens,
            features: Features::new(processor.clone(), cache),
            processor,
        }
    }

    /// Adds the gradient of the step's mean loss to the adapter's.
    pub(crate) fn accumulate(&mut self, step: &Step) -> Result<Totals> {
        self.features.expect(step.examples.iter().chain(&step.upcoming).copied());
        let (batches, mut totals) = (self.batches(step.examples.iter().copied(), step.dropout_key)?, Totals::default());
        let scale = (batches.iter().map(Batch::supervised_tokens).sum::<usize>() as f32).recip();
        for batch in &batches {
            let tape = Tape::training(&self.engine);
            totals.add(batch, self.forward(&tape, batch, scale, step.recurs)?);
            tape.backward()?;
        }
        Ok(totals)
    }

    /// Adds the examples' loss to `totals`. `progress` is told the share that is done.
    pub(crate) fn measure(&mut self, all: &[Arc<Example>], totals: &mut Totals, progress: impl Fn(f64)) -> Result<()> {
        let (tape, mut done) = (Tape::inference(&self.engine), 0.0);
        for examples in all.chunks(EVALUATION_CHUNK) {
            self.features.expect(examples.iter().map(Arc::as_ref));
            let batches = self.batches(examples.iter().map(Arc::as_ref), None)?;
            for batch in &batches {
                progress(done / all.len() as f64);
                totals.add(batch, self.forward(&tape, batch, 1.0, true)?);
                done += examples.len() as f64 / batches.len() as f64;
            }
        }
        Ok(())
    }

    fn batches<'a>(&self, examples: impl Iterator<Item = &'a Example>, dropout_key: Option<u64>) -> Result<Vec<Batch>> {
        let mut sequences = Vec::new();
        for example in examples {
            sequences.extend(self.processor.sequences(example)?);
        }
        for (sequence, number) in sequences.iter_mut().zip(0..) {
            sequence.dropout_key = dropout_key.map(|key| random::hash(&[key, number]));
        }
        Ok(Batch::pack(sequences, self.execution.batch_tokens))
    }

    fn forward(&mut self, tape: &Tape, batch: &Batch, scale: f32, recurs: bool) -> Result<f64> {
        let pass = Pass { tape, recomputed_layers: self.execution.recomputed_layers };
        let features = self.features.of(batch, &self.model, &pass, recurs)?;
        self.model.loss(&pass, batch, features, scale)
    }
}
