//! The delta rule between its projections: the convolution, the decays, and the recurrent state in generation.

use std::cell::RefCell;

use anyhow::Result;
use vlft_ops::{DeltaCache, DeltaHeads, DeltaNet, DeltaStates, DeltaWeights, Tape, Tensor, Var};
use vlft_weights::Role;

use super::{Accepted, Cache, Context};
use crate::registry::{Destination, Scope, Slot};

pub(crate) struct DeltaRule {
    name: String,
    heads: DeltaHeads,
    filters: Slot<Tensor>,
    log_rates: Slot<Tensor>,
    step_biases: Slot<Tensor>,
}

/// The layer's entry in generation's cache.
struct Recurrence {
    states: DeltaStates,
    /// The inputs of the last pass, if that had drafts and so has not changed the states.
    drafted: RefCell<Option<[Var; 3]>>,
}

impl DeltaRule {
    /// `decays` is the module that has `A_log` and `dt_bias`.
    pub(crate) fn new(scope: &Scope, decays: &Scope, heads: DeltaHeads) -> Self {
        let filters = [heads.channels(), 1, heads.taps];
        Self {
            name: scope.name.clone(),
            heads,
            filters: scope.at("conv1d.weight").declare(&filters, Role::Plain, Destination::Vector),
            log_rates: decays.at("A_log").vector(heads.value_heads),
            step_biases: decays.at("dt_bias").vector(heads.value_heads * heads.decays()),
        }
    }

    /// `inputs`: the joined queries, keys and values; the decays' steps; and the strengths. Returns the output rows.
    pub(crate) fn mix(&self, Context { tape, sequences, cache }: &Context, inputs: [Var; 3]) -> Result<Var> {
        let problem =
            DeltaNet { heads: self.heads, lengths: sequences.segments.iter().map(|segment| segment.keys).collect() };
        let mixed = match cache {
            Some(cache) => self.mix_cached(tape, cache, inputs, problem)?,
            None => tape.delta_net(inputs, self.weights()?, problem, None)?,
        };
        sequences.output_rows(tape, &mixed)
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
