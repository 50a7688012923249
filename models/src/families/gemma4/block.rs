//! The block of the decoder and of the tower: `x += norm(attention(norm(x)))`, then `x += norm(mlp(norm(x)))`.

use anyhow::Result;
use vlft_ops::{Activation, Tape, Var};

use super::attention::{Attention, AttentionConfig};
use super::experts::Experts;
use super::per_layer::PerLayerGate;
use super::projection::{Projection, ProjectionKind};
use crate::layers::{Block, Context, HiddenStates, Norm};
use crate::registry::{Scope, Slot};

pub(super) struct BlockConfig {
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) eps: f32,
    pub(super) activation: Activation,
    pub(super) attention: AttentionConfig,
}

pub(super) struct SandwichBlock {
    /// Before and after each sublayer.
    attention_norms: [Norm; 2],
    mlp_norms: [Norm; 2],
    attention: Attention,
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
    activation: Activation,
    /// The tower's blocks have none of the rest.
    pub(super) experts: Option<Experts>,
    pub(super) per_layer_gate: Option<PerLayerGate>,
    /// The factor on the block's whole output.
    pub(super) scalar: Option<Slot<f32>>,
}

impl SandwichBlock {
    pub(super) fn new(scope: &Scope, config: BlockConfig) -> Self {
        let BlockConfig { hidden_size, intermediate_size, eps, activation, attention } = config;
        let kind = match attention.projections {
            ProjectionKind::Plain { .. } => ProjectionKind::Plain { has_bias: false },
            wrapped => wrapped,
        };
        let mlp = |name, inputs, outputs| Projection::new(&scope.at("mlp").at(name), inputs, outputs, kind);
        let norm = |name| Norm::rms(&scope.at(name), hidden_size, eps);
        Self {
            attention_norms: ["input_layernorm", "post_attention_layernorm"].map(norm),
            mlp_norms: ["pre_feedforward_layernorm", "post_feedforward_layernorm"].map(norm),
            attention: Attention::new(&scope.at("self_attn"), hidden_size, eps, attention),
            gate_proj: mlp("gate_proj", hidden_size, intermediate_size),
            up_proj: mlp("up_proj", hidden_size, intermediate_size),
            down_proj: mlp("down_proj", intermediate_size, hidden_size),
            activation,
            experts: None,
            per_layer_gate: None,
            scalar: None,
        }
    }

    fn feed_forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        let normalized = self.mlp_norms[0].forward(tape, x)?;
        let [gate, up] = Projection::together(tape, &normalized, [&self.gate_proj, &self.up_proj])?;
        drop(normalized);
        let dense = self.down_proj.forward(tape, &tape.glu(self.activation, gate, up)?)?;
        match &self.experts {
            Some(experts) => experts.add_to(tape, x, &dense),
            None => Ok(dense),
        }
    }
}

impl Block for SandwichBlock {
    fn forward(&self, context: &Context, HiddenStates { mut x, mut extra }: HiddenStates) -> Result<HiddenStates> {
        let tape = context.tape;
        let [before, after] = &self.attention_norms;
        let attended = self.attention.forward(context, &before.forward(tape, &x)?, &mut extra)?;
        x = after.add_to(tape, &context.sequences.output_rows(tape, &x)?, attended, 1.0)?;

        // The last sum takes the scalar.
        let scalar = self.scalar.as_ref().map_or(Ok(&1.0), Slot::loaded)?;
        let scale = if self.per_layer_gate.is_some() { 1.0 } else { *scalar };
        x = self.mlp_norms[1].add_to(tape, &x, self.feed_forward(tape, &x)?, scale)?;
        if let Some(gate) = &self.per_layer_gate {
            x = gate.add_to(context, &x, &mut extra, *scalar)?;
        }
        Ok(HiddenStates { x, extra })
    }
}
