//! A mixture of gated experts, whose router is frozen but passes gradients back to its input.

use anyhow::{Result, ensure};
use serde::Deserialize;
use vlft_ops::{self as ops, Activation, Tape, Tensor, Var};
use vlft_weights::Role;

use super::{FeedForward, GatedMlp, Linear, Norm};
use crate::config::{checked_size, ensure_sizes};
use crate::registry::{Destination, Scope, Slot};

#[derive(Deserialize)]
pub(crate) struct ExpertsConfig {
    num_experts: Option<usize>,
    /// transformers' own name for `num_experts`.
    num_local_experts: Option<usize>,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
}

pub(crate) struct Experts {
    router: Slot<Tensor>,
    gate_up: Linear,
    down: Linear,
    top_k: usize,
    /// An expert that every token visits, and the projection to the logit of its sigmoid gate.
    shared: Option<(GatedMlp, Linear)>,
}

impl Experts {
    pub(crate) fn new(scope: &Scope, hidden_size: usize, config: &ExpertsConfig) -> Result<Self> {
        ensure_sizes!(config, num_experts_per_tok, moe_intermediate_size);
        let count = config.num_experts.or(config.num_local_experts).unwrap_or(0);
        let intermediate_size = config.moe_intermediate_size;
        ensure!(count >= config.num_experts_per_tok, "num_experts must be at least num_experts_per_tok");
        checked_size("num_experts", count)?;
        Ok(Self {
            router: scope.at("gate.weight").declare(&[count, hidden_size], Role::Plain, Destination::Vector),
            gate_up: Linear::stack(&scope.at("experts.gate_up_proj"), count, hidden_size, 2 * intermediate_size),
            down: Linear::stack(&scope.at("experts.down_proj"), count, intermediate_size, hidden_size),
            top_k: config.num_experts_per_tok,
            shared: None,
        })
    }

    pub(crate) fn with_shared_expert(self, scope: &Scope, hidden_size: usize, intermediate_size: usize) -> Self {
        let expert = GatedMlp::new(&scope.at("shared_expert"), hidden_size, intermediate_size, false);
        Self { shared: Some((expert, Linear::router(&scope.at("shared_expert_gate"), hidden_size))), ..self }
    }
}

impl FeedForward for Experts {
    fn add_to(&self, tape: &Tape, x: &Var, norm: &Norm) -> Result<Var> {
        // The shared expert's gate multiplies in `f32`.
        let norm = norm.loaded(self.shared.is_some())?;
        let (normalized, routing) = tape.route(x, norm, self.router.loaded()?, None, self.top_k)?;
        let down = ops::Linear { residual: Some(x), ..self.down.loaded()? };
        let routed = tape.experts(&normalized, routing, [self.gate_up.loaded()?, down], Activation::Silu)?;
        let Some((expert, logit)) = &self.shared else { return Ok(routed) };
        let weights = tape.activate(&logit.forward(tape, &normalized)?, Activation::Sigmoid)?;
        expert.weighted(tape, &normalized, weights, Some(&routed))
    }
}
