//! The experts that run beside a block's dense MLP, from the same residual stream.

use anyhow::Result;
use vlft_ops::{Activation, Tape, Tensor, Var};
use vlft_weights::Role;

use super::config::{DecoderConfig, ExpertsConfig};
use crate::layers::{Linear, Norm};
use crate::registry::{Destination, Scope, Slot};

pub(super) struct Experts {
    router_norm: Norm,
    router: Slot<Tensor>,
    expert_scales: Slot<Tensor>,
    top_k: usize,
    gate_up: Linear,
    down: Linear,
    activation: Activation,
    /// Before and after the experts.
    norms: [Norm; 2],
    /// After the dense MLP.
    dense_norm: Norm,
}

impl Experts {
    /// `scope` is the block's.
    pub(super) fn new(scope: &Scope, config: &DecoderConfig, experts: &ExpertsConfig) -> Self {
        let &ExpertsConfig { num_experts: count, top_k_experts: top_k, moe_intermediate_size: inner } = experts;
        let hidden = config.common.hidden_size;
        let eps = config.common.rms_norm_eps;
        let norm = |name| Norm::rms(&scope.at(name), hidden, eps);
        let over_root = |slot| Destination::ScaledVector(slot, (hidden as f32).sqrt().recip());
        Self {
            router_norm: Norm::with_gain(scope.at("router.scale").declare(&[hidden], Role::Plain, over_root), eps),
            router: scope.at("router.proj.weight").declare(&[count, hidden], Role::Plain, Destination::Vector),
            expert_scales: scope.at("router.per_expert_scale").vector(count),
            top_k,
            gate_up: Linear::stack(&scope.at("experts.gate_up_proj"), count, hidden, 2 * inner),
            down: Linear::stack(&scope.at("experts.down_proj"), count, inner, hidden),
            activation: config.activation,
            norms: ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"].map(norm),
            dense_norm: norm("post_feedforward_layernorm_1"),
        }
    }

    /// `norm(dense) + norm(experts(norm(x)))`
    pub(super) fn add_to(&self, tape: &Tape, x: &Var, dense: &Var) -> Result<Var> {
        let routing = tape.route(x, self.router_norm.loaded(false)?, self.router.loaded()?, None, self.top_k)?.1;
        let routing = tape.scale_by_expert(routing, self.expert_scales.loaded()?)?;
        let matrices = [self.gate_up.loaded()?, self.down.loaded()?];
        let routed = tape.experts(&self.norms[0].forward(tape, x)?, routing, matrices, self.activation)?;
        self.norms[1].add_to(tape, &self.dense_norm.forward(tape, dense)?, routed, 1.0)
    }
}
