//! Gated DeltaNet: linear attention, with a recurrent state matrix for each head in place of a KV cache.

use anyhow::{Result, ensure};
use serde::Deserialize;
use vlft_ops::{Activation, Decay, DeltaHeads, Var};

use super::{Context, DeltaRule, Linear, Mixer, Norm};
use crate::config::ensure_sizes;
use crate::registry::Scope;

#[derive(Deserialize)]
pub(crate) struct DeltaNetConfig {
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
}

impl DeltaNetConfig {
    pub(crate) fn heads(&self) -> Result<DeltaHeads> {
        ensure_sizes!(self, linear_num_key_heads, linear_num_value_heads, linear_conv_kernel_dim);
        ensure_sizes!(self, linear_key_head_dim, linear_value_head_dim);
        let key_heads = self.linear_num_key_heads;
        let value_heads = self.linear_num_value_heads;
        ensure!(value_heads.is_multiple_of(key_heads), "linear_num_key_heads must divide linear_num_value_heads");
        let key_dim = self.linear_key_head_dim;
        let value_dim = self.linear_value_head_dim;
        Ok(DeltaHeads {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            taps: self.linear_conv_kernel_dim,
            decay: Decay::ByHead,
        })
    }
}

pub(crate) struct GatedDeltaNet {
    /// The projections to the queries, keys and values; to the decay α; and to the write strength β.
    inputs: [Linear; 3],
    rule: DeltaRule,
    /// Normalizes each head's output, before the gate.
    norm: Norm,
    gate: Linear,
    output: Linear,
}

impl GatedDeltaNet {
    pub(crate) fn new(scope: &Scope, hidden_size: usize, heads: DeltaHeads, eps: f32) -> Self {
        let qkv = Linear::new(&scope.at("in_proj_qkv"), hidden_size, heads.channels(), false);
        let [a, b] =
            ["in_proj_a", "in_proj_b"].map(|name| Linear::in_f32(&scope.at(name), hidden_size, heads.value_heads));
        Self {
            inputs: [qkv, a, b],
            rule: DeltaRule::new(scope, scope, heads),
            norm: Norm::rms(&scope.at("norm"), heads.value_dim, eps),
            gate: Linear::new(&scope.at("in_proj_z"), hidden_size, heads.outputs(), false),
            output: Linear::new(&scope.at("out_proj"), heads.outputs(), hidden_size, false),
        }
    }
}

impl Mixer for GatedDeltaNet {
    fn forward(&self, context: &Context, x: &Var, residual: &Var) -> Result<Var> {
        let Context { tape, sequences, .. } = context;
        let [qkv, a, b] = &self.inputs;
        let qkv = qkv.forward(tape, x)?;
        let [a, b] = Linear::together(tape, x, [a, b])?;
        let mixed = self.norm.forward(tape, &self.rule.mix(context, [qkv, a, b])?)?;
        let gated = tape.glu(Activation::Silu, self.gate.forward(tape, &sequences.output_rows(tape, x)?)?, mixed)?;
        self.output.add_to(tape, &gated, Some(residual))
    }

    fn needs_f32_input(&self) -> bool {
        true
    }
}
