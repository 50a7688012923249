//! A mixture of gated experts, with a frozen router that passes gradients on.

use anyhow::{Result, ensure};
use serde::Deserialize;
use vlft_ops::{self as ops, Activation, Tape, Var, Weight};
use vlft_weights::Role;

use super::{FeedForward, GatedMlp, Linear};
use crate::Selection;
use crate::config::{checked_size, ensure_sizes};
use crate::footprint::Footprint;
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
    router: Slot<Weight>,
    gate_up: Linear,
    down: Linear,
    top_k: usize,
    /// An expert that every token visits, and the logit of its weight.
    shared: Option<(GatedMlp, Linear)>,
}

impl Experts {
    pub(crate) fn new(scope: &Scope, width: usize, config: &ExpertsConfig) -> Result<Self> {
        ensure_sizes!(config, num_experts_per_tok, moe_intermediate_size);
        let count = config.num_experts.or(config.num_local_experts).unwrap_or(0);
        let inner = config.moe_intermediate_size;
        ensure!(count >= config.num_experts_per_tok, "num_experts must be at least num_experts_per_tok");
        checked_size("num_experts", count)?;
        scope.routes_to(config.num_experts_per_tok);
        Ok(Self {
            router: scope.at("gate.weight").declare(&[count, width], Role::Plain, Destination::Matrix),
            gate_up: Linear::stack(&scope.at("experts.gate_up_proj"), count, width, 2 * inner),
            down: Linear::stack(&scope.at("experts.down_proj"), count, inner, width),
            top_k: config.num_experts_per_tok,
            shared: None,
        })
    }

    pub(crate) fn with_shared_expert(self, scope: &Scope, inner: usize) -> Self {
        let width = self.gate_up.inputs();
        let expert = GatedMlp::new(&scope.at("shared_expert"), width, inner, false);
        Self { shared: Some((expert, Linear::exact(&scope.at("shared_expert_gate"), width, 1))), ..self }
    }
}

impl FeedForward for Experts {
    fn forward(&self, tape: &Tape, x: &Var, residual: Option<&Var>) -> Result<Var> {
        let logits = tape.linear(x, ops::Linear { exact: true, ..ops::Linear::new(self.router.loaded()?) })?;
        let ([into, out_of], weights) = tape.route(&logits, self.top_k)?;
        let hidden = tape.weighted_swiglu(self.gate_up.grouped(tape, x, None, into)?, weights)?;
        let routed = self.down.grouped(tape, &hidden, residual, out_of)?;
        let Some((expert, logit)) = &self.shared else { return Ok(routed) };
        expert.weighted(tape, x, tape.activate(&logit.forward(tape, x)?, Activation::Sigmoid)?, Some(&routed))
    }

    fn wants_exact_input(&self) -> bool {
        true
    }

    fn footprint(&self, selection: &Selection) -> Footprint {
        let rank = self.gate_up.rank(selection);
        let for_choice = self.gate_up.outputs() + rank + Linear::kept(&[&self.down], selection);
        let kept = if rank > 0 { self.gate_up.inputs() } else { 0 } + self.top_k * for_choice;
        let routed = Footprint { kept, passing: self.top_k * (3 * self.down.inputs() + 2 * rank) };
        self.shared.iter().fold(routed, |routed, (expert, _)| routed.then(expert.footprint(selection)))
    }
}
