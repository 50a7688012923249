//! Experts behind a sigmoid router, beside a shared expert that has no gate.

use anyhow::Result;
use vlft_ops::{Activation, Tape, Tensor, Var};
use vlft_weights::Role;

use super::config::DecoderConfig;
use crate::layers::{GatedMlp, Linear, Norm};
use crate::registry::{Destination, Scope, Slot};

pub(super) struct Experts {
    router: Slot<Tensor>,
    /// They shift the choice of experts, and not their weights.
    biases: Slot<Tensor>,
    top_k: usize,
    /// The sum of a token's routing weights.
    total_weight: f32,
    gate_up: Linear,
    down: Linear,
    activation: Activation,
    shared: GatedMlp,
}

impl Experts {
    pub(super) fn new(scope: &Scope, config: &DecoderConfig) -> Self {
        let own = &config.own;
        let [count, hidden, inner] = [own.n_routed_experts, config.common.hidden_size, own.moe_intermediate_size];
        let shared = GatedMlp::new(&scope.at("shared_experts"), hidden, own.n_shared_experts * inner, false);
        Self {
            router: scope.at("gate.weight").declare(&[count, hidden], Role::Plain, Destination::Vector),
            biases: scope.at("gate.e_score_correction_bias").declare(&[count], Role::Buffer, Destination::Vector),
            top_k: own.num_experts_per_tok,
            total_weight: own.routed_scaling_factor,
            gate_up: Linear::stack(&scope.at("experts.gate_up_proj"), count, hidden, 2 * inner),
            down: Linear::stack(&scope.at("experts.down_proj"), count, inner, hidden),
            activation: config.activation(),
            shared: shared.with_activation(config.activation()),
        }
    }

    /// `self(norm(x))`
    pub(super) fn forward(&self, tape: &Tape, x: &Var, norm: &Norm) -> Result<Var> {
        let (x, routing) =
            tape.route(x, norm.loaded(false)?, self.router.loaded()?, Some(self.biases.loaded()?), self.top_k)?;
        let routing = tape.scale_routing(routing, self.total_weight)?;
        let routed = tape.experts(&x, routing, [self.gate_up.loaded()?, self.down.loaded()?], self.activation)?;
        self.shared.forward(tape, x, Some(&routed))
    }
}
