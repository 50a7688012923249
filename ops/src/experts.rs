//! The ops of a mixture of experts that are not matmuls.
//!
//! The matmuls read and write tokens' rows through a [`Grouping`], so no sorted copy of the hidden state exists.
//! The routing weight multiplies the experts' activation, which is narrower than their output and gives the same sum.

use std::sync::Arc;

use anyhow::Result;

use crate::backend::Accumulator;
use crate::var::Gradient;
use crate::{Grouping, Tape, Var};

impl Tape {
    /// Sends each token to the experts of its `top_k` largest logits.
    ///
    /// Returns the groupings into and out of the experts, and each sorted row's softmax weight, [tokens * top_k, 1].
    pub fn route(&self, logits: &Var, top_k: usize) -> Result<([Grouping; 2], Var)> {
        let (routes, sorted) = self.backend().route(&logits.value, top_k)?;
        let routes = Arc::new(routes);
        let into = Grouping { routes: Some(routes.clone()), gather: true, scatter: false };
        let weights = self.record_unary(Accumulator::onto(sorted), logits, move |backend, d_sorted, d_logits| {
            backend.route_backward(&routes, d_sorted, d_logits)
        });
        Ok(([into.clone(), into.reversed()], Var { row_keys: None, ..weights }))
    }

    /// `weight · silu(gate) ∘ up`, where each row of `gate_up` is the gate followed by `up`.
    pub fn weighted_swiglu(&self, gate_up: Var, weights: Var) -> Result<Var> {
        let y = self.engine().output_as(&gate_up.value, (gate_up.rows(), gate_up.width() / 2))?;
        self.backend().weighted_swiglu(&gate_up.value, &weights.value, &y)?;
        let needed = gate_up.gradient.is_some() || weights.gradient.is_some();
        Ok(self.record(y.into_tensor(), &gate_up.clone(), needed, move |engine, dy| {
            let [d_gate_up, d_weights] = [&gate_up, &weights].map(|input| Gradient::sum_or_scratch(input, engine));
            engine.backend.weighted_swiglu_backward([&gate_up.value, &weights.value, &dy], &d_gate_up?, &d_weights?)
        }))
    }
}
