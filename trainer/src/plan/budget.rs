//! A finished memory plan: its choices, each rank's allocations, and the advice for a run that does not fit.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vlft_models::{CacheCost, Capacity, Placement, Stage};
use vlft_weights::{Quantization, human_bytes};

use crate::config::{Quantize, Settings, When};
use crate::distributed::ParallelDims;

/// How a step is carried out. It changes the result only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Execution {
    /// Sequences are packed up to this many tokens. A longer one goes alone.
    pub(crate) batch_tokens: usize,
    /// Gradient checkpointing applies to this many of each rank's layers, counted from its first.
    pub(crate) recomputed_layers: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) placement: Placement,
    pub(crate) execution: Execution,
    pub(crate) ranks: Vec<RankPlan>,
    pub(super) has_experts: bool,
    /// It is for any question within `data.max_length`.
    pub(super) is_open_ended: bool,
}

/// One rank's share of the model, and its memory in bytes.
#[derive(Clone, Debug)]
pub(crate) struct RankPlan {
    pub(crate) dims: ParallelDims,
    pub(crate) stage: Stage,
    /// The name and size of everything but the feature cache.
    pub(super) allocations: Vec<(String, usize)>,
    /// The part that no setting can reduce: the program, and the weights in NF4.
    pub(super) fixed_bytes: usize,
    /// The streamed experts that the host holds beside the layer that runs.
    pub(super) read_ahead_bytes: usize,
    /// For cached vision features, which are always in the host's memory.
    pub(crate) cache_bytes: usize,
    pub(crate) kv_cache_cost: CacheCost,
    /// For the KV caches and recurrent states of generation.
    pub(crate) generation_bytes: usize,
    /// The largest that fits in those bytes, for questions that are not known in advance.
    pub(crate) kv_cache: Capacity,
    pub(super) limit: usize,
    /// Present beside a discrete GPU. `allocations` and `limit` are then the GPU's, and this is the host's.
    pub(super) host: Option<HostBudget>,
}

/// In bytes, without the feature cache.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostBudget {
    pub(super) peak: usize,
    pub(super) limit: usize,
}

impl RankPlan {
    /// Generation needs the cache for `one` answer, and can use that for a whole `batch`. It takes the activations'
    /// memory that is `idle` between steps, which does not raise the peak. Without any, it takes half of what is free.
    pub(super) fn add_generation(&mut self, one: Capacity, batch: Capacity, idle: usize) {
        let cost = self.kv_cache_cost;
        let bytes = |capacity| cost.bytes(capacity);
        let free = if idle > 0 { 0 } else { self.limit.saturating_sub(self.peak()) / 2 };
        self.generation_bytes = (idle + free).min(bytes(batch)).max(bytes(one));
        let with = |sequences: usize| Capacity {
            tokens: (batch.tokens / batch.sequences * sequences).max(one.tokens),
            sequences,
        };
        let mut candidates = (one.sequences + 1..=batch.sequences).rev().map(with);
        self.kv_cache = candidates.find(|&capacity| bytes(capacity) <= self.generation_bytes).unwrap_or(one);
        self.allocations.push(("generation".into(), self.generation_bytes.saturating_sub(idle)));
    }

    /// The name and size of each part of the peak.
    pub(crate) fn breakdown(&self) -> Vec<(String, usize)> {
        let cache = self.host.is_none().then(|| ("vision feature cache".into(), self.cache_bytes));
        self.allocations.iter().cloned().chain(cache).filter(|&(_, bytes)| bytes > 0).collect()
    }

    pub(crate) fn peak(&self) -> usize {
        self.breakdown().iter().map(|(_, bytes)| bytes).sum()
    }

    /// The bytes above the limit: negative if there is memory to spare.
    pub(super) fn excess(&self) -> i128 {
        let on_host = self.host.filter(|host| host.peak > host.limit).map(|host| (host.peak - host.limit) as i128);
        on_host.unwrap_or(self.peak() as i128 - self.limit as i128)
    }

    /// The host's unplanned bytes. The rank must fit.
    pub(super) fn spare_on_host(&self) -> usize {
        self.host.map_or_else(|| self.limit - self.peak(), |host| host.limit - host.peak)
    }

    /// The rank's share of the model, in words.
    pub(crate) fn describe_stage(&self) -> String {
        let Stage { has_tower, layers, has_head } = &self.stage;
        let layers = match layers.len() {
            _ if self.dims.pp_size == 1 => return "the whole model".into(),
            0 => "no layer".into(),
            1 => format!("layer {}", layers.start),
            _ => format!("layers {} to {}", layers.start, layers.end - 1),
        };
        let tower = has_tower.then_some("vision tower");
        let head = has_head.then_some("output head");
        Vec::from_iter([tower, Some(&layers), head].into_iter().flatten()).join(", ")
    }
}

impl Plan {
    /// The number and plan of the rank with the least memory to spare.
    fn fullest_rank(&self) -> (usize, &RankPlan) {
        self.ranks.iter().enumerate().max_by_key(|(_, rank)| rank.excess()).expect("there is always a rank")
    }

    pub(super) fn excess(&self) -> i128 {
        self.fullest_rank().1.excess()
    }

    pub(crate) fn fits(&self) -> bool {
        self.excess() <= 0
    }

    /// The largest of any rank.
    pub(crate) fn peak(&self) -> usize {
        self.ranks.iter().map(RankPlan::peak).max().unwrap_or(0)
    }

    /// Fails unless the plan fits, and warns of a quantization that the user did not ask for.
    pub(crate) fn ensure_fits(&self, settings: &Settings) -> Result<()> {
        ensure!(self.fits(), "{}. The smallest plan:\n{}", self.verdict(settings), self.to_string().trim_end());
        if settings.model.quantize == Quantize::Auto && self.placement.quantization == Quantization::Nf4 {
            log::warn!("the weights do not fit in memory as they are stored, so the decoder's are rounded to NF4");
        }
        if settings.model.stream_experts == When::Auto && self.placement.streams_experts {
            let remedy =
                if self.ranks[0].dims.dp_size > 1 { "; train.parallel = \"pipeline\" may avoid that" } else { "" };
            log::info!("the experts do not fit in memory, so each pass reads them from the disk{remedy}");
        }
        Ok(())
    }

    pub(crate) fn describe_weights(&self) -> String {
        let format = if self.placement.quantization == Quantization::Nf4 { "in NF4" } else { "as stored" };
        format!("weights {format}{}", if self.placement.streams_experts { ", experts streamed" } else { "" })
    }

    /// Whether the run fits, and if not, what would help.
    pub(crate) fn verdict(&self, settings: &Settings) -> String {
        let (number, rank) = self.fullest_rank();
        let [peak, limit] = [rank.peak(), rank.limit].map(|bytes| human_bytes(bytes as u64));
        let is_limited = settings.train.memory_limit.as_ref().is_some_and(|limit| limit.bytes == rank.limit);
        let subject = if self.ranks.len() == 1 { "the run".into() } else { format!("rank {number}") };
        let bound = if is_limited { format!("train.memory_limit is {limit}") } else { format!("{limit} is free") };
        if self.fits() {
            return format!("it fits: {subject} needs {peak}, and {bound}");
        }
        if let Some(host) = rank.host.filter(|host| host.peak > host.limit) {
            let [needs, free] = [host.peak, host.limit].map(|bytes| human_bytes(bytes as u64));
            return format!(
                "{subject} needs {needs} of the host's memory, and {free} is free; free more, or use smaller images"
            );
        }
        let remedies = self.remedies(settings, is_limited).join("; ");
        format!("{subject} needs at least {peak}, and {bound}. To fit, do one or more of these: {remedies}")
    }

    fn remedies(&self, settings: &Settings, is_limited: bool) -> Vec<String> {
        let rank = self.fullest_rank().1;
        // If the weights alone exceed the limit, a smaller step does not help.
        let step_could_shrink = rank.fixed_bytes < rank.limit;
        let generates = rank.generation_bytes > 0 && settings.generate.max_new_tokens.is_some();
        // 16 MiB more, as the program's own size differs a little from start to start.
        let enough = (rank.peak().div_ceil(1 << 20) + 16).next_multiple_of(32);
        let more_memory = match is_limited {
            true => format!("raise train.memory_limit to \"{enough}MiB\" or more"),
            false => format!("free {} more", human_bytes(self.excess() as u64)),
        };
        let remedies = [
            (rank.dims.dp_size > 1, "set train.parallel = \"pipeline\""),
            (rank.dims.pp_size > 1, "add a machine"),
            (self.placement.quantization == Quantization::None, "set model.quantize = \"nf4\""),
            (self.has_experts && settings.model.stream_experts == When::Never, "set model.stream_experts = \"auto\""),
            (step_could_shrink && settings.train.recompute == When::Never, "set train.recompute = \"auto\""),
            (step_could_shrink && generates, "lower generate.max_new_tokens"),
            (
                step_could_shrink && rank.generation_bytes > 0 && settings.generate.view_count() > 1,
                "lower generate.views",
            ),
            (step_could_shrink, "use smaller images, shorter examples or a lower lora.rank"),
            (step_could_shrink && self.is_open_ended, "lower data.max_length"),
            (true, "use a smaller model"),
            (true, &more_memory),
        ];
        remedies.into_iter().filter(|(applies, _)| *applies).map(|(_, remedy)| remedy.into()).collect()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Execution { batch_tokens, recomputed_layers } = self.execution;
        let weights = self.describe_weights();
        let packing =
            if batch_tokens == 0 { "no packing".into() } else { format!("up to {batch_tokens} tokens a pass") };
        for (number, rank) in self.ranks.iter().enumerate() {
            if self.ranks.len() > 1 {
                writeln!(out, "rank {number}: {}", rank.describe_stage())?;
            }
            let on_host = rank.host.map(|host| ("and on the host".into(), host.peak + rank.cache_bytes));
            for (name, bytes) in rank.breakdown().into_iter().chain([("peak".into(), rank.peak())]).chain(on_host) {
                writeln!(out, "  {name:<24}{:>12}", human_bytes(bytes as u64))?;
            }
            let recomputed = recomputed_layers.min(rank.stage.layers.len());
            let layers = if recomputed == 1 { "layer" } else { "layers" };
            writeln!(out, "  with {weights}, {packing}, and {recomputed} {layers} recomputed")?;
        }
        Ok(())
    }
}
