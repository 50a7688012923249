//! Gated DeltaNet over packed sequences, from its convolution to its output. See [`DeltaNet`].

use anyhow::Result;
use vlft_kernels::{Carried, DeltaHeads, DeltaInputs, DeltaNet};

use crate::var::Gradient;
use crate::{Engine, RowIndex, Tape, Tensor, Var};

/// The frozen part of [`DeltaInputs`].
pub struct DeltaWeights {
    pub filters: Tensor,
    pub log_rates: Tensor,
    pub step_biases: Tensor,
}

/// One layer's cache in generation: the convolution's last inputs and the recurrent state, in a slot for each sequence.
pub struct DeltaStates([Tensor; 2]);

/// The states that a pass's sequences continue from.
#[derive(Clone, Copy)]
pub struct DeltaCache<'a> {
    pub states: &'a DeltaStates,
    /// Each sequence's slot.
    pub slots: &'a RowIndex,
    /// Whether the pass stores the states at its end.
    pub advances: bool,
}

impl DeltaStates {
    pub fn new(engine: &Engine, slots: usize, heads: DeltaHeads) -> Result<Self> {
        let [recent, states] = heads.carried().map(|width| engine.zeros((slots, width)));
        Ok(Self([recent?, states?]))
    }

    /// Zeroes a `slot`, for another sequence.
    pub fn clear(&self, engine: &Engine, slot: usize) -> Result<()> {
        self.0.iter().try_for_each(|all| engine.backend.clear(&all.rows(slot, 1)?))
    }
}

impl DeltaWeights {
    fn with<'a>(&'a self, inputs: &'a [Var; 3]) -> DeltaInputs<&'a Tensor> {
        let [qkv, steps, strengths] = inputs.each_ref().map(Var::value);
        let Self { filters, log_rates, step_biases } = self;
        DeltaInputs { qkv, steps, strengths, filters, log_rates, step_biases }
    }
}

impl Tape {
    /// `inputs`: those of [`DeltaInputs`] that vary by token. Only they are saved for backward.
    ///
    /// In generation, the sequences continue from the `carried` states, without a gradient.
    pub fn delta_net(
        &self,
        inputs: [Var; 3],
        weights: DeltaWeights,
        problem: DeltaNet,
        carried: Option<DeltaCache>,
    ) -> Result<Var> {
        let y = self.engine().output_as(&inputs[0].value, (problem.rows(), problem.heads.outputs()))?;
        let needed = carried.is_none() && inputs.iter().any(|input| input.gradient.is_some());
        let carried = carried.map(|DeltaCache { states: DeltaStates([recent, states]), slots, advances }| Carried {
            slots: &slots.device,
            recent,
            states,
            advances,
        });
        self.backend().delta_net(&problem, weights.with(&inputs), carried, &y)?;
        Ok(self.record(y.into_tensor(), &inputs[0].clone(), needed, move |engine, dy| {
            let [d_qkv, d_steps, d_strengths] = inputs.each_ref().map(|input| Gradient::sum_or_scratch(input, engine));
            engine.backend.delta_net_backward(&problem, weights.with(&inputs), &dy, [&d_qkv?, &d_steps?, &d_strengths?])
        }))
    }
}
