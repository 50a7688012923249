//! Linear attention by the delta rule, with a decay for each channel. Its decays and its output gate have a low rank.

use anyhow::Result;
use vlft_ops::{Activation, Var};

use super::config::DecoderConfig;
use crate::layers::{Context, DeltaRule, Linear, Norm};
use crate::registry::Scope;

pub(super) struct DeltaAttention {
    qkv: [Linear; 3],
    /// To a head's size, and from there to all channels.
    decays: [Linear; 2],
    gate: [Linear; 2],
    strengths: Linear,
    rule: DeltaRule,
    /// Normalizes each head's output, before the gate.
    norm: Norm,
    output: Linear,
}

impl DeltaAttention {
    pub(super) fn new(scope: &Scope, config: &DecoderConfig) -> Result<Self> {
        let heads = config.delta_heads()?;
        let [hidden, size, width] = [config.common.hidden_size, heads.value_dim, heads.outputs()];
        let linear = |scope: Scope, inputs, outputs| Linear::new(&scope, inputs, outputs, false);
        let forget_gate = scope.at("forget_gate");
        Ok(Self {
            qkv: ["q_proj", "k_proj", "v_proj"].map(|name| linear(scope.at(name), hidden, width)),
            decays: [linear(forget_gate.at("f_a_proj"), hidden, size), linear(forget_gate.at("f_b_proj"), size, width)],
            gate: [linear(scope.at("g_a_proj"), hidden, size), linear(scope.at("g_b_proj"), size, width)],
            strengths: linear(scope.at("b_proj"), hidden, heads.value_heads),
            rule: DeltaRule::new(scope, &forget_gate, heads),
            norm: Norm::rms(&scope.at("o_norm"), size, config.common.rms_norm_eps),
            output: linear(scope.at("o_proj"), width, hidden),
        })
    }

    /// The result has only the output rows.
    pub(super) fn forward(&self, context: &Context, x: &Var) -> Result<Var> {
        let Context { tape, sequences, .. } = context;
        let qkv = tape.concat_columns(Linear::together(tape, x, self.qkv.each_ref())?.each_ref())?;
        let [decays, gate, strengths] = Linear::together(tape, x, [&self.decays[0], &self.gate[0], &self.strengths])?;
        let mixed = self.rule.mix(context, [qkv, self.decays[1].forward(tape, &decays)?, strengths])?;
        let gate = self.gate[1].forward(tape, &sequences.output_rows(tape, &gate)?)?;
        self.output.forward(tape, &tape.glu(Activation::Sigmoid, gate, self.norm.forward(tape, &mixed)?)?)
    }
}
