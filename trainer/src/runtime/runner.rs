//! Runs a rank's share of some examples through its share of the model: with gradients for a step, or without for an
//! evaluation. For a single process both shares are the whole.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use vlft_data::{Example, MicroBatch, Processor, Variant, random};
use vlft_models::{MetaModel, Model, Pass, Stage};
use vlft_ops::{Engine, Tape, Var};

use super::totals::Totals;
use crate::distributed::{ParallelDims, PipelineComm, ProcessGroup};
use crate::inputs::features::Features;
use crate::inputs::sampler::EVALUATION_CHUNK;
use crate::plan::{Execution, RankPlan};

pub(crate) struct Runner {
    pub(crate) engine: Engine,
    pub(crate) model: Model,
    /// In a pipeline, it gives the cost of each stage's work.
    pub(crate) meta_model: Option<MetaModel>,
    pub(crate) group: ProcessGroup,
    pub(crate) pipeline: PipelineComm,
    pub(crate) execution: Execution,
    /// The plan of every rank.
    pub(crate) ranks: Vec<RankPlan>,
    pub(crate) processor: Arc<Processor>,
    pub(crate) features: Features,
}

/// An optimizer step's work, for all ranks.
pub(crate) struct Step<'a> {
    /// Each with the copy of its images that is shown.
    pub(crate) examples: Vec<(&'a Example, u32)>,
    /// The next step's examples, whose images are prefetched.
    pub(crate) upcoming: Vec<(&'a Example, u32)>,
    /// Whether a later epoch will see the same images again.
    pub(crate) recurs: bool,
    /// Dropout is on if there is a key for it.
    pub(crate) dropout_key: Option<u64>,
}

/// A replica's share of some examples.
struct Share {
    batches: Vec<MicroBatch>,
    /// For each supervised token of those, the number of its example.
    owners: Vec<usize>,
    /// In all replicas.
    supervised_tokens: usize,
}

/// How some micro-batches are run.
#[derive(Clone, Copy)]
struct PassOptions {
    /// The factor on the loss in the backward pass. Absent where no gradients are wanted.
    scale: Option<f32>,
    /// Whether their images will be needed again.
    recurs: bool,
}

/// A micro-batch that has had its forward pass on this stage, and waits for its backward pass.
struct InFlightMicroBatch {
    tape: Tape,
    /// The matrices that were received from the previous stage, and those sent to the next.
    inputs: Vec<Var>,
    outputs: Vec<Var>,
}

impl Runner {
    pub(crate) fn dims(&self) -> ParallelDims {
        self.ranks[self.group.rank()].dims
    }

    pub(crate) fn stage(&self) -> &Stage {
        &self.ranks[self.group.rank()].stage
    }

    /// Adds this rank's share of the gradient of the step's mean loss to the adapter's.
    pub(crate) fn accumulate(&mut self, step: &Step) -> Result<Totals> {
        let Share { batches, owners, supervised_tokens } =
            self.share(step.examples.iter().copied(), step.dropout_key)?;
        let upcoming = self.share(step.upcoming.iter().copied(), None)?.batches;
        self.features.expect(self.to_encode(&batches)?.into_iter().chain(self.to_encode(&upcoming)?));
        let options = PassOptions { scale: Some((supervised_tokens as f32).recip()), recurs: step.recurs };
        let mut totals = Totals::default();
        totals.owners = owners;
        self.run_1f1b(&batches, options, &mut totals, |_| ())?;
        Ok(totals)
    }

    /// Adds this rank's share of the examples' loss to `totals`. `progress` gets the fraction that is done.
    pub(crate) fn measure(&mut self, all: &[Arc<Example>], totals: &mut Totals, progress: impl Fn(f64)) -> Result<()> {
        for (examples, done) in all.chunks(EVALUATION_CHUNK).zip((0..).step_by(EVALUATION_CHUNK)) {
            let Share { batches, owners, .. } = self.share(examples.iter().map(|example| (&**example, 0)), None)?;
            totals.owners = owners.iter().map(|example| done + example).collect();
            self.features.expect(self.to_encode(&batches)?.into_iter());
            let progress = |share: f64| progress((done as f64 + share * examples.len() as f64) / all.len() as f64);
            self.run_1f1b(&batches, PassOptions { scale: None, recurs: true }, totals, progress)?;
            totals.read(&self.engine, [])?;
        }
        Ok(())
    }

    fn share<'a>(&self, examples: impl Iterator<Item = (&'a Example, u32)>, dropout_key: Option<u64>) -> Result<Share> {
        let mut sequences = Vec::new();
        for (number, (example, copy)) in examples.enumerate() {
            let variant = if copy == 0 { Variant::Original } else { Variant::Copy(copy) };
            sequences
                .extend(self.processor.sequences(example)?.into_iter().map(|own| (number, own.with_variant(variant))));
        }
        // Keys are given before the sequences are divided, so that the masks are the same on any number of ranks.
        for ((_, sequence), number) in sequences.iter_mut().zip(0..) {
            sequence.dropout_key = dropout_key.map(|key| random::hash(&[key, number]));
        }
        let supervised_tokens = sequences.iter().map(|(_, sequence)| sequence.supervised.len()).sum();
        let own = self.dims().balance(sequences, |(_, sequence)| sequence.ids.len()).swap_remove(self.dims().dp_rank);
        let owners = own.iter().flat_map(|(example, sequence)| vec![*example; sequence.supervised.len()]).collect();
        let batches = MicroBatch::pack(own.into_iter().map(|(_, sequence)| sequence), self.execution.batch_tokens);
        Ok(Share { batches, owners, supervised_tokens })
    }

    /// The batches whose images this stage encodes.
    fn to_encode<'a>(&self, batches: &'a [MicroBatch]) -> Result<Vec<&'a MicroBatch>> {
        let assigned = batches.iter().zip(self.encoders(batches)?);
        Ok(assigned.filter(|&(_, encoder)| encoder == self.dims().pp_rank).map(|(batch, _)| batch).collect())
    }

    /// For each batch, the stage that encodes its images. See [`ParallelDims::encoders`].
    fn encoders(&self, batches: &[MicroBatch]) -> Result<Vec<usize>> {
        let Some(meta_model) = &self.meta_model else { return Ok(vec![0; batches.len()]) };
        let costs = batches.iter().map(|batch| meta_model.multiply_adds(batch)).collect::<Result<Vec<_>>>()?;
        let stages = self.ranks.iter().filter(|rank| rank.dims.dp_rank == self.dims().dp_rank);
        // Frozen weights need no gradient, so the backward pass costs as much as the forward pass.
        let loads = stages.map(|rank| 2 * costs.iter().map(|cost| cost.of_stage(&rank.stage)).sum::<usize>());
        Ok(self.dims().encoders(loads.collect(), costs.iter().map(|cost| cost.tower)))
    }

    /// 1F1B schedule: warm up with forward passes, then alternate one forward and one backward.
    /// Evaluation keeps that schedule, so that no stage's queue grows.
    fn run_1f1b(
        &mut self,
        batches: &[MicroBatch],
        options: PassOptions,
        totals: &mut Totals,
        progress: impl Fn(f64),
    ) -> Result<()> {
        let dims = self.dims();
        let encoders = self.encoders(batches)?;
        let mut in_flight_batches = VecDeque::new();
        // The batches whose images this stage encodes for the first stage, a few batches ahead of their use.
        let mut for_first = (0..batches.len()).filter(|&n| !dims.is_first() && encoders[n] == dims.pp_rank).peekable();
        for (number, batch) in batches.iter().enumerate() {
            progress(number as f64 / batches.len() as f64);
            while let Some(ahead) = for_first.next_if(|&ahead| ahead <= number + dims.lookahead()) {
                let pass = Pass { tape: &Tape::inference(&self.engine), recomputed_layers: 0 };
                self.pipeline.send_features(self.features.of(
                    &batches[ahead],
                    &self.model,
                    &pass,
                    options.recurs,
                )?)?;
            }
            in_flight_batches.push_back(self.forward(encoders[number], batch, options, totals)?);
            if in_flight_batches.len() == dims.in_flight() {
                in_flight_batches.drain(..1).try_for_each(|in_flight| self.backward(in_flight))?;
            }
        }
        in_flight_batches.into_iter().try_for_each(|in_flight| self.backward(in_flight))
    }

    fn forward(
        &mut self,
        encoder: usize,
        batch: &MicroBatch,
        options: PassOptions,
        totals: &mut Totals,
    ) -> Result<InFlightMicroBatch> {
        let tape = if options.scale.is_some() { Tape::training(&self.engine) } else { Tape::inference(&self.engine) };
        let pass = Pass { tape: &tape, recomputed_layers: self.execution.recomputed_layers };
        let (states, inputs) = self.pipeline.enter(|| {
            let features = match encoder {
                0 => self.features.of(batch, &self.model, &pass, options.recurs)?,
                other => self.pipeline.receive_features(other, self.model.feature_shape()[0])?,
            };
            self.model.embed(&tape, batch, features)
        })?;
        let states = self.model.forward_layers(&pass, self.stage().layers.clone(), batch, states)?;
        let outputs = self.pipeline.leave(states, |states| {
            totals.unread.push(self.model.loss(&tape, batch, states, options.scale.unwrap_or(1.0))?);
            totals.tokens += batch.tokens();
            Ok(())
        })?;
        Ok(InFlightMicroBatch { tape, inputs, outputs })
    }

    fn backward(&self, InFlightMicroBatch { tape, inputs, outputs }: InFlightMicroBatch) -> Result<()> {
        self.pipeline.receive_gradients(outputs)?;
        tape.backward()?;
        self.pipeline.send_gradients(inputs)
    }
}
