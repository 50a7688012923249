//! Gated DeltaNet: linear attention, with a recurrent state matrix for each head in place of a KV cache.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use serde::Deserialize;
use vlft_ops::{Activation, DeltaCache, DeltaHeads, DeltaNet, DeltaStates, DeltaWeights, Tape, Tensor, Var};
use vlft_weights::Role;

use super::{Accepted, Cache, Context, Linear, Mixer, Norm};
use crate::config::ensure_sizes;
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
    name: String,
    heads: DeltaHeads,
    /// The projections to the queries, keys and values; to the decay α; and to the write strength β.
    inputs: [Linear; 3],
    filters: Slot<Tensor>,
    log_rates: Slot<Tensor>,
    step_biases: Slot<Tensor>,
    /// Normalizes each head's output, before the gate.
    norm: Norm,
    gate: Linear,
    output: Linear,
}

/// The layer's entry in generation's cache.
struct Recurrence {
    states: DeltaStates,
    /// The inputs of the last pass, if that had drafts and so has not changed the states.
    drafted: RefCell<Option<[Var; 3]>>,
}

impl GatedDeltaNet {
    pub(crate) fn new(scope: &Scope, hidden_size: usize, heads: DeltaHeads, eps: f32) -> Self {
        let qkv = Linear::new(&scope.at("in_proj_qkv"), hidden_size, heads.channels(), false);
        let [a, b] =
            ["in_proj_a", "in_proj_b"].map(|name| Linear::in_f32(&scope.at(name), hidden_size, heads.value_heads));
        let filters = [heads.channels(), 1, heads.taps];
        Self {
            name: scope.name.clone(),
            heads,
            inputs: [qkv, a, b],
            filters: scope.at("conv1d.weight").declare(&filters, Role::Plain, Destination::Vector),
            log_rates: scope.at("A_log").vector(heads.value_heads),
            step_biases: scope.at("dt_bias").vector(heads.value_heads),
            norm: Norm::rms(&scope.at("norm"), heads.value_dim, eps),
            gate: Linear::new(&scope.at("in_proj_z"), hidden_size, heads.outputs(), false),
            output: Linear::new(&scope.at("out_proj"), heads.outputs(), hidden_size, false),
        }
    }

    fn weights(&self) -> Result<DeltaWeights> {
        let [filters, log_rates, step_biases] = [&self.filters, &self.log_rates, &self.step_biases].map(Slot::loaded);
        Ok(DeltaWeights { filters: filters?.clone(), log_rates: log_rates?.clone(), step_biases: step_biases?.clone() })
    }

    /// The delta rule, continued from the cache.
    fn mix_cached(&self, tape: &Tape, cache: &Cache, inputs: [Var; 3], problem: DeltaNet) -> Result<Var> {
        let entry = cache.entry(&self.name, |capacity| {
            let states = DeltaStates::new(tape.engine(), capacity.sequences, self.heads)?;
            Ok(Recurrence { states, drafted: RefCell::default() })
        })?;
        let states = &entry.states;
        let drafted = entry.drafted.replace(cache.has_drafts.then(|| inputs.clone()));
        if let Some((drafted, Accepted { rows, lengths, slots })) = drafted.zip(cache.accepted.as_ref()) {
            let [qkv, a, b] = drafted.map(|input| tape.select_rows(&input, rows));
            let problem = DeltaNet { heads: self.heads, lengths: lengths.clone() };
            tape.delta_net(
                [qkv?, a?, b?],
                self.weights()?,
                problem,
                Some(DeltaCache { states, slots, advances: true }),
            )?;
        }
        cache.reused_slots.iter().try_for_each(|&slot| states.clear(tape.engine(), slot))?;
        let carried = DeltaCache { states, slots: &cache.slots, advances: !cache.has_drafts };
        tape.delta_net(inputs, self.weights()?, problem, Some(carried))
    }
}

impl Mixer for GatedDeltaNet {
    fn forward(&self, context: &Context, x: &Var, residual: &Var) -> Result<Var> {
        let Context { tape, sequences, cache } = context;
        let problem =
            DeltaNet { heads: self.heads, lengths: sequences.segments.iter().map(|segment| segment.keys).collect() };
        let [qkv, a, b] = &self.inputs;
        let qkv = qkv.forward(tape, x)?;
        let [a, b] = Linear::together(tape, x, [a, b])?;
        let mixed = match cache {
            Some(cache) => self.mix_cached(tape, cache, [qkv, a, b], problem)?,
            None => tape.delta_net([qkv, a, b], self.weights()?, problem, None)?,
        };
        let mixed = self.norm.forward(tape, &sequences.output_rows(tape, &mixed)?)?;
        let gated = tape.glu(Activation::Silu, self.gate.forward(tape, &sequences.output_rows(tape, x)?)?, mixed)?;
        self.output.add_to(tape, &gated, Some(residual))
    }

    fn needs_f32_input(&self) -> bool {
        true
    }
}
