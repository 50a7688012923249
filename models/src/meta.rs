//! Runs a model on meta tensors, which have shapes and no values, to find what a real pass would take.
//!
//! The memory plan comes from here, so a family describes its memory by nothing but its forward code.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use vlft_data::{MicroBatch, Sequence, Tile};
use vlft_ops::{Dtype, Engine, Tape, Var};
use vlft_weights::{Adapter, AdapterSettings, Factors};

use crate::{Capacity, Continuation, HiddenStates, KeyedTile, Model, Pass, Selection, Stage, Workload};

/// The longest draft that a decode step checks. A GPU mostly waits for the weights, so more rows cost it little.
const DRAFT_TOKENS_ON_CPU: usize = 16;
const DRAFT_TOKENS_ON_GPU: usize = 64;

/// A model and its adapter, without their values.
pub struct MetaModel(Model);

/// The device whose allocations are imitated.
#[derive(Clone, Copy)]
pub struct MetaDevice {
    pub is_gpu: bool,
    pub dtype: Dtype,
}

/// The activations of one micro-batch on one stage, in bytes.
#[derive(Clone, Copy, Default)]
pub struct PassMemory {
    pub peak: usize,
    /// What is held between the forward and the backward pass.
    pub saved: usize,
    /// The hidden states that the stage receives or sends, in `f32`: the larger of the two.
    pub message: usize,
}

/// The size of a stage's cache in generation, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheCost {
    per_token: usize,
    /// With the activations of a sequence's longest draft.
    per_sequence: usize,
    pub draft_tokens: usize,
}

/// The arithmetic of one forward pass.
pub struct MultiplyAdds {
    pub tower: usize,
    layers: Vec<usize>,
    head: usize,
}

impl CacheCost {
    pub fn bytes(self, capacity: Capacity) -> usize {
        capacity.tokens * self.per_token + capacity.sequences * self.per_sequence
    }
}

impl MultiplyAdds {
    /// Without the tower's.
    pub fn of_stage(&self, stage: &Stage) -> usize {
        self.layers[stage.layers.clone()].iter().sum::<usize>() + if stage.has_head { self.head } else { 0 }
    }
}

impl MetaModel {
    /// A copy of `model` that has an adapter on the `trained` weights, with this `dropout`.
    pub fn new(model: &Model, trained: &Selection, dropout: f64) -> Result<Self> {
        let model = Model::describe(&model.folder)?;
        let (engine, _) = Engine::meta(false, Dtype::F32);
        model.registry.tensors.iter().try_for_each(|declared| declared.load_meta(&engine))?;
        model.registry.load_constants(&engine)?;
        let settings = AdapterSettings { rank: trained.rank, alpha: 1.0, dropout, rslora: false };
        let factors = trained.names().map(|name| (name.to_owned(), Factors { a: Vec::new(), b: Vec::new() }));
        // The adapter's gradients are allocated here, so that no pass counts them among its activations.
        for (_, parameter) in
            model.attach(&engine, Adapter { settings, factors: BTreeMap::from_iter(factors) })?.parameters()
        {
            parameter.add_gradient(&engine, parameter.value())?;
        }
        Ok(Self(model))
    }

    /// A training pass if `recomputed_layers` is given, and else a pass without gradients.
    pub fn pass_memory(
        &self,
        device: MetaDevice,
        stage: &Stage,
        work: Workload,
        recomputed_layers: Option<usize>,
    ) -> Result<PassMemory> {
        if work.tokens == 0 {
            return Ok(PassMemory::default());
        }
        let batch = work.placeholder_batch();
        let (engine, usage) = Engine::meta(device.is_gpu, device.dtype);
        let new_tape = if recomputed_layers.is_some() { Tape::training } else { Tape::inference };
        let recomputed_layers = recomputed_layers.unwrap_or(0);
        let tape = new_tape(&engine);
        let pass = Pass { tape: &tape, recomputed_layers };

        // The earlier stages run on a tape that is then dropped. Their output is this stage's input.
        let earlier_tape = new_tape(&engine);
        let earlier_pass = Pass { tape: &earlier_tape, recomputed_layers };
        let is_first = stage.has_tower && stage.layers.start == 0;
        let embedded = self.embed(if is_first { &pass } else { &earlier_pass }, &batch)?;
        let tower_peak = if stage.has_tower { usage.take_peak_bytes() } else { 0 };
        let input = self.0.forward_layers(&earlier_pass, 0..stage.layers.start, &batch, embedded)?;
        drop(earlier_tape);
        usage.take_peak_bytes();

        let input_bytes = message_bytes(&input);
        let _received = (!is_first).then(|| input.clone());
        let output = self.0.forward_layers(&pass, stage.layers.clone(), &batch, input)?;
        let message = input_bytes.max(message_bytes(&output));
        if stage.has_head {
            self.0.loss(&tape, &batch, output, 1.0)?;
        } else {
            output.vars().try_for_each(|sent| sent.add_gradient(&engine, sent.value()))?;
        }
        let saved = usage.live_bytes();
        tape.backward()?;
        Ok(PassMemory { peak: usage.take_peak_bytes().max(tower_peak), saved, message })
    }

    /// The cache grows linearly with its capacity, so two runs give its size for any capacity.
    pub fn cache_cost(&self, device: MetaDevice, stage: &Stage) -> Result<CacheCost> {
        let draft_tokens = if device.is_gpu { DRAFT_TOKENS_ON_GPU } else { DRAFT_TOKENS_ON_CPU };
        let prompt = Sequence { ids: vec![0], supervised: vec![1], ..Sequence::default() };
        let (engine, usage) = Engine::meta(device.is_gpu, device.dtype);
        let bytes_for = |tokens| {
            let capacity = Capacity { tokens, sequences: 1 };
            let mut earlier =
                self.0.generation(&engine, &Stage { layers: 0..stage.layers.start, ..stage.clone() }, capacity);
            let mut generation = self.0.generation(&engine, stage, capacity);
            let slot = earlier.reserve(&prompt, 1 + draft_tokens).and(generation.reserve(&prompt, 1 + draft_tokens));
            let inputs = [Continuation {
                slot: slot.context("an empty cache has no free slot")?,
                ids: vec![0; 1 + draft_tokens],
            }];
            let states = earlier.decode(&inputs, earlier.embed(&inputs)?)?;
            drop(earlier);
            usage.take_peak_bytes();
            let states = generation.decode(&inputs, states)?;
            let cache_bytes = usage.live_bytes();
            stage.has_head.then(|| generation.logits(&generation.final_norm(states)?)).transpose()?;
            anyhow::Ok([cache_bytes, usage.take_peak_bytes()])
        };
        let tokens = 2 + draft_tokens;
        let [cache_bytes, peak] = bytes_for(tokens)?;
        let per_token = bytes_for(tokens + 1)?[0] - cache_bytes;
        Ok(CacheCost { per_token, per_sequence: peak - tokens * per_token, draft_tokens })
    }

    pub fn multiply_adds(&self, batch: &MicroBatch) -> Result<MultiplyAdds> {
        let (engine, usage) = Engine::meta(false, Dtype::F32);
        let pass = Pass { tape: &Tape::inference(&engine), recomputed_layers: 0 };
        let mut states = self.embed(&pass, batch)?;
        let tower = usage.take_multiply_adds();
        let mut layers = Vec::new();
        for layer in 0..self.0.layers() {
            states = self.0.forward_layers(&pass, layer..layer + 1, batch, states)?;
            layers.push(usage.take_multiply_adds());
        }
        self.0.loss(pass.tape, batch, states, 1.0)?;
        Ok(MultiplyAdds { tower, layers, head: usage.take_multiply_adds() })
    }

    fn embed(&self, pass: &Pass, batch: &MicroBatch) -> Result<HiddenStates> {
        let tiles = batch.sequences.iter().flat_map(|sequence| {
            let blank =
                |grid| KeyedTile { tile: Tile { grid, patches: Vec::new() }, dropout_key: sequence.dropout_key };
            sequence.tiles.iter().map(move |tile| blank(tile.grid))
        });
        self.0.embed(pass.tape, batch, self.0.encode(pass, tiles.collect())?)
    }
}

fn message_bytes(states: &HiddenStates) -> usize {
    states.vars().map(|var: &Var| var.value().elem_count() * size_of::<f32>()).sum()
}
