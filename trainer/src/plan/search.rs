//! Finds the fastest way to run a step that fits in memory: the size of a micro-batch, and the layers to recompute.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::{BatchStats, Execution, Plan};

/// What the speed of a pass depends on.
pub(super) struct Hardware {
    pub(super) is_gpu: bool,
    pub(super) is_moe: bool,
    pub(super) streams_experts: bool,
    pub(super) pp_size: usize,
}

pub(super) struct Search {
    /// Token limits of a micro-batch, largest first.
    batch_sizes: Vec<usize>,
    /// A batch below this size loses more speed than recomputing does.
    efficient_tokens: usize,
    recomputed_layers: RangeInclusive<usize>,
}

impl Search {
    pub(super) fn new(
        stats: &BatchStats,
        hardware: Hardware,
        packing: bool,
        recomputed_layers: RangeInclusive<usize>,
    ) -> Self {
        let Hardware { is_gpu, is_moe, streams_experts, pp_size } = hardware;
        // Larger batches than these are no faster. Each expert takes only a few of a batch's tokens.
        let saturating_tokens = match (is_gpu, is_moe) {
            (false, false) => 512,
            (false, true) => 4096,
            (true, false) => 8192,
            (true, true) => usize::MAX,
        };
        // More micro-batches shrink a pipeline's bubble, but small ones cost a GPU more than a CPU.
        let micro_batches = if pp_size > 1 { pp_size * if is_gpu { 2 } else { 4 } } else { 1 };
        let longest = stats.longest_sequence();
        let largest =
            if packing { stats.largest_step().div_ceil(micro_batches).min(saturating_tokens).max(longest) } else { 0 };
        let halved = |&tokens: &usize| (tokens > longest).then(|| (tokens / 2).max(longest));
        // Each batch reads all experts again, from a GPU's memory or from the disk, which 3,000 tokens amortize.
        let efficient_tokens = if is_gpu && is_moe || streams_experts { largest.min(3000) } else { 0 };
        Self {
            batch_sizes: std::iter::successors(Some(largest), halved).collect(),
            efficient_tokens,
            recomputed_layers,
        }
    }

    /// The fastest plan that fits, or else the smallest.
    pub(super) fn run(&self, plan_for: impl Fn(Execution) -> Result<Plan>) -> Result<Plan> {
        let plan_for = |batch_tokens, recomputed_layers| plan_for(Execution { batch_tokens, recomputed_layers });
        let fastest = plan_for(self.batch_sizes[0], *self.recomputed_layers.start())?;
        if fastest.fits() {
            return Ok(fastest);
        }
        let smallest = plan_for(self.batch_sizes[self.batch_sizes.len() - 1], *self.recomputed_layers.end())?;
        if !smallest.fits() {
            return Ok(smallest);
        }
        let mut plans = Vec::new();
        for &batch_tokens in &self.batch_sizes {
            // Recomputing more layers never takes more memory, so bisection finds the fewest that fit.
            let (mut fewest, mut most) = self.recomputed_layers.clone().into_inner();
            while fewest < most {
                let middle = fewest.midpoint(most);
                if plan_for(batch_tokens, middle)?.fits() { most = middle } else { fewest = middle + 1 }
            }
            plans.push(plan_for(batch_tokens, fewest)?);
        }
        let slowness = |Plan { execution, .. }: &Plan| {
            (execution.batch_tokens < self.efficient_tokens, execution.recomputed_layers)
        };
        Ok(plans.into_iter().filter(Plan::fits).min_by_key(slowness).unwrap_or(smallest))
    }
}
