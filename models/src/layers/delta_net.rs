//! Gated DeltaNet: linear attention, whose memory of a sequence is a matrix for each head.

use anyhow::{Result, ensure};
use serde::Deserialize;
use vlft_ops::{Activation, DeltaHeads, DeltaNet, DeltaStates, DeltaWeights, Tape, Tensor, Var};
use vlft_weights::Role;

use super::{Capacity, LayerCache, Linear, Mixer, Norm, Sequences};
use crate::Selection;
use crate::config::ensure_sizes;
use crate::footprint::Footprint;
use crate::registry::{Destination, Scope, Slot};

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
        Ok(DeltaHeads { key_heads, value_heads, key_dim, value_dim, taps: self.linear_conv_kernel_dim })
    }
}

pub(crate) struct GatedDeltaNet {
    heads: DeltaHeads,
    /// To the queries, keys and values; to the steps; and to the strengths.
    inputs: [Linear; 3],
    filters: Slot<Tensor>,
    log_rates: Slot<Tensor>,
    step_biases: Slot<Tensor>,
    /// For each head of the result, which is then gated.
    norm: Norm,
    gate: Linear,
    output: Linear,
}

impl GatedDeltaNet {
    pub(crate) fn new(scope: &Scope, width: usize, heads: DeltaHeads, eps: f32) -> Self {
        let qkv = Linear::new(&scope.at("in_proj_qkv"), width, heads.channels(), false);
        let [a, b] = ["in_proj_a", "in_proj_b"].map(|name| Linear::exact(&scope.at(name), width, heads.value_heads));
        let filters = [heads.channels(), 1, heads.taps];
        Self {
            heads,
            inputs: [qkv, a, b],
            filters: scope.at("conv1d.weight").declare(&filters, Role::Plain, Destination::Vector),
            log_rates: scope.at("A_log").vector(heads.value_heads),
            step_biases: scope.at("dt_bias").vector(heads.value_heads),
            norm: Norm::rms(&scope.at("norm"), heads.value_dim, eps),
            gate: Linear::new(&scope.at("in_proj_z"), width, heads.outputs(), false),
            output: Linear::new(&scope.at("out_proj"), heads.outputs(), width, false),
        }
    }

    fn weights(&self) -> Result<DeltaWeights> {
        let [filters, log_rates, step_biases] = [&self.filters, &self.log_rates, &self.step_biases].map(Slot::loaded);
        Ok(DeltaWeights { filters: filters?.clone(), log_rates: log_rates?.clone(), step_biases: step_biases?.clone() })
    }
}

impl Mixer for GatedDeltaNet {
    fn forward(
        &self,
        tape: &Tape,
        x: &Var,
        residual: &Var,
        sequences: &Sequences,
        layer_cache: Option<LayerCache>,
    ) -> Result<Var> {
        let carried = layer_cache.map(|LayerCache { placement, kept }| {
            let states =
                kept.get_or_create(|| DeltaStates::new(tape.engine(), placement.capacity.sequences, self.heads))?;
            placement.reused_slots.iter().try_for_each(|&slot| states.clear(tape.engine(), slot))?;
            anyhow::Ok((states, &placement.sequences))
        });
        let problem =
            DeltaNet { heads: self.heads, lengths: sequences.segments.iter().map(|segment| segment.keys).collect() };
        let [qkv, steps, strengths] = self.inputs.each_ref().map(|linear| linear.forward(tape, x));
        let mixed = tape.delta_net([qkv?, steps?, strengths?], self.weights()?, problem, carried.transpose()?)?;
        let mixed = self.norm.forward(tape, &sequences.wanted(tape, &mixed)?)?;
        let gated = tape.glu(Activation::Silu, self.gate.forward(tape, &sequences.wanted(tape, x)?)?, mixed)?;
        self.output.add_to(tape, &gated, Some(residual))
    }

    fn wants_exact_input(&self) -> bool {
        true
    }

    fn cache_values(&self, capacity: Capacity) -> usize {
        capacity.sequences * self.heads.carried().iter().sum::<usize>()
    }

    /// The op keeps its inputs, the norm keeps the op's result, and the gate both its factors.
    fn footprint(&self, selection: &Selection) -> Footprint {
        let [qkv, steps, strengths] = &self.inputs;
        let heads = self.heads;
        let adapters =
            Linear::kept(&[qkv, steps, strengths, &self.gate], selection) + Linear::kept(&[&self.output], selection);
        Footprint {
            kept: adapters + heads.channels() + 2 * heads.value_heads + 3 * heads.outputs(),
            passing: heads.channels() + heads.outputs(),
        }
    }
}
