//! Per-layer inputs: each token has a short vector for each block, which gates one more residual branch there.
//!
//! The vectors are `(sqrt(width) · row + norm(projection(x) / sqrt(hidden_size))) / sqrt(2)`, where `row` is from a
//! second embedding table, and `x` is the first block's input.

use std::collections::BTreeMap;
use std::f32::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use vlft_ops::{Activation, Tape, Var};

use super::config::DecoderConfig;
use crate::config::ensure_sizes;
use crate::layers::{Block, Context, Embedding, HiddenStates, Linear, Norm};
use crate::registry::Scope;

/// The hidden state with the table's rows: [tokens, layers * width].
const ROWS: &str = "per_layer_rows";

fn input_name(layer: usize) -> String {
    format!("per_layer_input.{layer}")
}

fn take(extra: &mut BTreeMap<String, Vec<Var>>, name: &str) -> Result<Var> {
    extra.remove(name).and_then(|mut one| one.pop()).with_context(|| format!("no {name}"))
}

/// The table, which may be half of the model. It stays in its file.
pub(super) struct PerLayerEmbedding {
    table: Embedding,
    scale: f32,
    /// The token whose row image tokens take.
    padding: u32,
}

impl PerLayerEmbedding {
    pub(super) fn new(scope: &Scope, DecoderConfig { common, own, .. }: &DecoderConfig) -> Result<Self> {
        ensure_sizes!(own, hidden_size_per_layer_input, vocab_size_per_layer_input);
        let rows = own.vocab_size_per_layer_input;
        ensure!(rows >= common.vocab_size, "vocab_size_per_layer_input must be at least vocab_size");
        let width = own.hidden_size_per_layer_input;
        let table = Embedding::new(&scope.at("embed_tokens_per_layer"), rows, common.num_hidden_layers * width);
        Ok(Self { table, scale: (width as f32).sqrt(), padding: own.pad_token_id })
    }

    /// Adds the tokens' rows to the hidden states.
    pub(super) fn look_up(&self, tape: &Tape, ids: &[Option<u32>], states: &mut HiddenStates) -> Result<()> {
        let term = |row: usize| [(ids[row].unwrap_or(self.padding) as usize, self.scale)];
        states.extra.insert(ROWS.into(), vec![self.table.weighted_rows(tape.engine(), ids.len(), term)?]);
        self.table.release();
        Ok(())
    }
}

/// The first block, before which all blocks' inputs are computed.
pub(super) struct FirstBlock {
    projection: Linear,
    norm: Norm,
    width: usize,
    block: Arc<dyn Block>,
}

impl FirstBlock {
    /// `scope` is the decoder's.
    pub(super) fn new(scope: &Scope, DecoderConfig { common, own, .. }: &DecoderConfig, block: Arc<dyn Block>) -> Self {
        let width = own.hidden_size_per_layer_input;
        let outputs = common.num_hidden_layers * width;
        // Dividing a norm's input by sqrt(n) is the same as multiplying its epsilon by n.
        let eps = common.rms_norm_eps * common.hidden_size as f32;
        Self {
            projection: Linear::unquantized(&scope.at("per_layer_model_projection"), common.hidden_size, outputs),
            norm: Norm::rms(&scope.at("per_layer_projection_norm"), width, eps),
            width,
            block,
        }
    }
}

impl Block for FirstBlock {
    fn forward(&self, context: &Context, mut states: HiddenStates) -> Result<HiddenStates> {
        let tape = context.tape;
        let projected = self.projection.forward(tape, &states.x)?;
        let inputs = self.norm.add_to(tape, &take(&mut states.extra, ROWS)?, projected, FRAC_1_SQRT_2)?;
        let by_layer = tape.split_into(&inputs, self.width, inputs.width() / self.width)?;
        drop(inputs);
        states.extra.extend((0..).map(input_name).zip(by_layer.into_iter().map(|input| vec![input])));
        self.block.forward(context, states)
    }
}

pub(super) struct PerLayerGate {
    input: String,
    gate: Linear,
    projection: Linear,
    norm: Norm,
    activation: Activation,
}

impl PerLayerGate {
    /// `scope` is the block's.
    pub(super) fn new(scope: &Scope, config: &DecoderConfig, layer: usize) -> Self {
        let hidden = config.common.hidden_size;
        let width = config.own.hidden_size_per_layer_input;
        Self {
            input: input_name(layer),
            gate: Linear::unquantized(&scope.at("per_layer_input_gate"), hidden, width),
            projection: Linear::unquantized(&scope.at("per_layer_projection"), width, hidden),
            norm: Norm::rms(&scope.at("post_per_layer_input_norm"), hidden, config.common.rms_norm_eps),
            activation: config.activation,
        }
    }

    /// `scale · (x + norm(projection(activation(gate(x)) ∘ input)))`
    pub(super) fn add_to(
        &self,
        Context { tape, sequences, .. }: &Context,
        x: &Var,
        extra: &mut BTreeMap<String, Vec<Var>>,
        scale: f32,
    ) -> Result<Var> {
        let input = sequences.output_rows(tape, &take(extra, &self.input)?)?;
        let gated = tape.glu(self.activation, self.gate.forward(tape, x)?, input)?;
        self.norm.add_to(tape, x, self.projection.forward(tape, &gated)?, scale)
    }
}
