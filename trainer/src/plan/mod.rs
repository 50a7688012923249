//! The memory plan: what each rank will hold, and the choices that make it fit.
//!
//! In order of what it gives up, the planner shrinks micro-batches, recomputes layers, rounds the weights to NF4,
//! streams the experts from the disk and shrinks the images of the longest examples.

mod activations;
mod batch_stats;
mod budget;
mod machine;
mod partition;
mod search;
mod task;

use std::collections::BTreeMap;

use anyhow::Result;
use vlft_models::{MetaModel, Placement, Stage};
use vlft_ops::Dtype;
use vlft_weights::{Layout, Quantization, Role, Storage};

use crate::config::{Settings, When};
use crate::distributed::ParallelDims;
use crate::hardware::memory::{self, MemoryBudget};
use crate::inputs::base::Base;
use crate::inputs::data::Data;
use activations::Activations;
pub(crate) use batch_stats::BatchStats;
use budget::HostBudget;
pub(crate) use budget::{Execution, Plan, RankPlan};
pub(crate) use machine::Machine;
use search::{Hardware, Search};
pub(crate) use task::Task;

/// The matmul's panels, the threads' stacks, and the allocator's free lists.
const SPARE_BYTES: usize = 32 << 20;

const READING: &str = "experts being read";

/// Every rank has the same inputs, and so makes the same plan.
pub(crate) struct Planner<'a> {
    base: &'a Base,
    settings: &'a Settings,
    task: &'a Task,
    /// By rank.
    pub(crate) machines: Vec<Machine>,
    activations: Activations,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(
        base: &'a Base,
        settings: &'a Settings,
        task: &'a Task,
        machines: Vec<Machine>,
        dtype: Dtype,
    ) -> Result<Self> {
        let activations = Activations::new(MetaModel::new(&base.model, &task.selection, settings.lora.dropout)?, dtype);
        Ok(Self { base, settings, task, machines, activations })
    }

    /// The first plan that fits, with smaller images if none does; or else the smallest plan.
    pub(crate) fn fit(&self, data: &mut Data) -> Result<Plan> {
        if self.task.is_open_ended {
            return self.plan(&BatchStats::of_any_questions(&data.processor, self.settings)?);
        }
        loop {
            let plan = self.plan_for(data)?;
            if plan.fits() || !data.shrink_images()? {
                return Ok(plan);
            }
        }
    }

    pub(crate) fn plan(&self, stats: &BatchStats) -> Result<Plan> {
        let mut plan = first_to_fit(self.placements().map(|placement| {
            // Stages with equal weights have about equal work. If those do not fit, each takes what it has room for.
            let even = self.plan_stages(stats, placement, &self.head_bytes(placement.quantization))?;
            if even.fits() || self.dims(0).pp_size == 1 {
                return Ok(even);
            }
            let by_free_memory = self.plan_stages(stats, placement, &self.excess_without_layers(&even));
            first_to_fit([Ok(even), by_free_memory].into_iter())
        }))?;
        if plan.fits() && self.task.caches_features {
            for (rank, machine) in plan.ranks.iter_mut().zip(&self.machines) {
                rank.cache_bytes = self.feature_cache_bytes(stats, machine.memory, rank.spare_on_host());
            }
        }
        Ok(plan)
    }

    /// With the images at their present sizes.
    pub(crate) fn plan_for(&self, data: &Data) -> Result<Plan> {
        self.plan(&BatchStats::of(data, self.settings, self.task.answers, self.dims(0))?)
    }

    /// The ways to hold the weights that the settings allow, in the order in which they are tried.
    fn placements(&self) -> impl Iterator<Item = Placement> {
        let streaming: &[bool] = match self.settings.model.stream_experts {
            _ if !self.base.model.is_moe() => &[false],
            When::Auto => &[false, true],
            When::Always => &[true],
            When::Never => &[false],
        };
        streaming.iter().flat_map(|&streams_experts| {
            let quantizations = self.settings.model.quantize.candidates().iter();
            quantizations.map(move |&quantization| Placement { quantization, streams_experts })
        })
    }

    fn dims(&self, rank: usize) -> ParallelDims {
        ParallelDims::new(self.settings.train.parallel, rank, self.machines.len(), self.task.selection.has_vision())
    }

    /// The bytes of a stage's weights, without the vision tower's.
    pub(crate) fn decoder_bytes(&self, stage: &Stage, quantization: Quantization) -> usize {
        let resident = Placement { quantization, streams_experts: false };
        total(&self.weights(&Stage { has_tower: false, ..stage.clone() }, resident))
    }

    /// For each stage, the bytes of the LM head if it holds that.
    fn head_bytes(&self, quantization: Quantization) -> Vec<i128> {
        let bare = |rank| Stage { has_tower: false, layers: 0..0, has_head: self.dims(rank).is_last() };
        (0..self.dims(0).pp_size).map(|rank| self.decoder_bytes(&bare(rank), quantization) as i128).collect()
    }

    /// For each rank, by how much it would exceed its limit without its layers' weights: negative if it has room.
    fn excess_without_layers(&self, plan: &Plan) -> Vec<i128> {
        let layers = |stage: &Stage| {
            total(&self.weights(&Stage { has_tower: false, has_head: false, ..stage.clone() }, plan.placement))
        };
        plan.ranks.iter().map(|rank| rank.excess() - layers(&rank.stage) as i128).collect()
    }

    /// Divides the layers among stages that each start with `other_bytes`, and finds how to run a step on them.
    fn plan_stages(&self, stats: &BatchStats, placement: Placement, other_bytes: &[i128]) -> Result<Plan> {
        let model = &self.base.model;
        let alone = |layer| Stage { has_tower: false, layers: layer..layer + 1, has_head: false };
        let layer_bytes = (0..model.layers()).map(|layer| self.decoder_bytes(&alone(layer), placement.quantization));
        let ranges = partition::divide(&Vec::from_iter(layer_bytes), other_bytes);
        let loaded = self.machines.iter().enumerate().map(|(rank, machine)| {
            let dims = self.dims(rank);
            let layers = ranges[dims.pp_rank].clone();
            self.with_weights(
                dims,
                Stage { has_tower: dims.has_tower(), layers, has_head: dims.is_last() },
                machine,
                placement,
            )
        });
        let loaded = loaded.collect::<Result<Vec<_>>>()?;
        let plan_for = |execution| {
            let ranks = loaded.iter().zip(&self.machines);
            let ranks = ranks.map(|(rank, machine)| self.with_activations(rank.clone(), machine, stats, execution));
            Ok(Plan {
                placement,
                execution,
                ranks: ranks.collect::<Result<_>>()?,
                has_experts: model.is_moe(),
                is_open_ended: self.task.is_open_ended,
            })
        };
        if let Some(earlier) = self.task.earlier.map(plan_for).transpose()?.filter(Plan::fits) {
            return Ok(earlier);
        }
        let recomputed_layers = match self.task.recompute {
            When::Auto => 0..=model.layers(),
            When::Always => model.layers()..=model.layers(),
            When::Never => 0..=0,
        };
        let is_gpu = self.machines[0].memory.has_gpu();
        let hardware = Hardware {
            is_gpu,
            is_moe: model.is_moe(),
            streams_experts: placement.streams_experts,
            pp_size: self.dims(0).pp_size,
        };
        Search::new(stats, hardware, self.settings.train.packing, recomputed_layers).run(plan_for)
    }

    /// A rank that has loaded its weights, and holds nothing else yet.
    fn with_weights(
        &self,
        dims: ParallelDims,
        stage: Stage,
        machine: &Machine,
        placement: Placement,
    ) -> Result<RankPlan> {
        let reading = |quantization| {
            if placement.streams_experts { self.reading_bytes(&stage, machine, quantization) } else { 0 }
        };
        let on_host = [("program", machine.resident + SPARE_BYTES), (READING, reading(Quantization::Nf4))];
        let program = machine.memory.overhead(&on_host, 0, 0);
        let in_nf4 = self.weights(&stage, Placement { quantization: Quantization::Nf4, ..placement });
        Ok(RankPlan {
            dims,
            allocations: self.weights(&stage, placement),
            fixed_bytes: total(&in_nf4) + total(&program),
            read_ahead_bytes: reading(placement.quantization),
            cache_bytes: 0,
            kv_cache_cost: self.activations.of_generation(machine, &stage)?,
            generation_bytes: 0,
            kv_cache: Default::default(),
            limit: machine.limit,
            host: None,
            stage,
        })
    }

    /// Adds all that a running rank holds beside its weights.
    fn with_activations(
        &self,
        mut rank: RankPlan,
        machine: &Machine,
        stats: &BatchStats,
        execution: Execution,
    ) -> Result<RankPlan> {
        let batches = stats.largest_batches(execution.batch_tokens);
        let validation = self.activations.of_pass(machine, &rank.stage, batches.validation, None)?;
        // In evaluation the training steps only set the packing, so that the losses are those that the run found.
        let step_batch = if self.task.trains() { batches.step } else { Default::default() };
        let step = self.activations.of_pass(machine, &rank.stage, step_batch, Some(execution.recomputed_layers))?;

        let adapter = self.task.adapter_parameters * size_of::<f32>();
        let trained = if self.task.trains() { adapter } else { 0 };
        let saving = memory::saving(trained);
        // A checkpoint is saved between steps, and so reuses the activations' memory.
        let activations = (step.peak + (rank.dims.in_flight() - 1) * step.saved).max(validation.peak).max(saving.1);
        let on_host = [
            ("images being prepared", if rank.stage.has_tower { self.image_bytes(stats, machine) } else { 0 }),
            ("messages between ranks", self.message_bytes(rank.dims, step.message.max(validation.message))),
            (READING, rank.read_ahead_bytes),
            ("program", machine.resident + SPARE_BYTES),
        ];
        let host_peak = on_host.iter().chain([&saving]).map(|(_, bytes)| bytes).sum();
        rank.host = machine.host_limit.map(|limit| HostBudget { peak: host_peak, limit });
        // Values, gradients and two moments. Every rank has them whole, so that rank 0 can always save alone.
        let adapter = if self.task.trains() { ("adapter and optimizer", 4 * adapter) } else { ("adapter", adapter) };
        let overhead = machine.memory.overhead(&on_host, activations, trained);
        let allocations = [adapter, ("activations", activations)].into_iter().chain(overhead);
        rank.allocations.extend(allocations.map(|(name, bytes)| (name.into(), bytes)));
        rank.add_generation(stats.longest_answer, stats.largest_answer_batch, activations - validation.peak);
        Ok(rank)
    }

    /// Evaluation keeps features only between a batch's loss and its answers, and never on the disk.
    fn feature_cache_bytes(&self, stats: &BatchStats, memory: MemoryBudget, spare: usize) -> usize {
        let feature_bytes = self.base.model.feature_bytes();
        if self.task.trains() {
            let versions = 1 + self.settings.data.augment as usize;
            return memory.cache_bytes(spare).min(versions * stats.image_tokens * feature_bytes);
        }
        let batch_tokens = stats.largest_image_tokens.saturating_mul(self.settings.generate.batch_size);
        (spare / 2).min(stats.image_tokens.min(batch_tokens) * feature_bytes)
    }

    /// A stage's weights in bytes, by part of the model and format.
    fn weights(&self, stage: &Stage, Placement { quantization, streams_experts }: Placement) -> Vec<(String, usize)> {
        let mut parts = BTreeMap::new();
        for (part, spec) in
            self.base.model.parts(stage).filter(|(_, spec)| !(streams_experts && spec.role == Role::Experts))
        {
            if let Some(storage) = self.base.storage(spec, quantization) {
                *parts.entry((part, storage.format)).or_default() += storage.bytes;
            }
        }
        let streamed =
            streams_experts.then(|| ("experts of one layer".into(), self.layer_expert_bytes(stage, quantization)));
        parts.into_iter().map(|((part, format), bytes)| (format!("{part}, {format}"), bytes)).chain(streamed).collect()
    }

    /// The most that the experts of one of the stage's layers take.
    fn layer_expert_bytes(&self, stage: &Stage, quantization: Quantization) -> usize {
        let of_layer = |layer: usize| {
            let alone = Stage { has_tower: false, layers: layer..layer + 1, has_head: false };
            self.expert_stacks(&alone, quantization).iter().map(|storage| storage.bytes).sum()
        };
        stage.layers.clone().map(of_layer).max().unwrap_or(0)
    }

    /// What the host holds of streamed experts beside the layer that runs: the next layer, and the source of the stack
    /// that is being brought into NF4. Beside a GPU, it also keeps the running layer.
    fn reading_bytes(&self, stage: &Stage, machine: &Machine, quantization: Quantization) -> usize {
        let [stored, used] = [Quantization::None, quantization].map(|rounding| self.expert_stacks(stage, rounding));
        let nf4 = Layout::Nf4.storage([0; 3]).format;
        let sources = stored.iter().zip(used).filter(|(_, used)| used.format == nf4).map(|(stored, _)| stored.bytes);
        let layers = usize::from(stage.layers.len() > 1) + usize::from(machine.memory.has_gpu());
        layers * self.layer_expert_bytes(stage, quantization) + sources.max().unwrap_or(0)
    }

    fn expert_stacks(&self, stage: &Stage, quantization: Quantization) -> Vec<Storage> {
        let experts = self.base.model.parts(stage).filter(|(_, spec)| spec.role == Role::Experts);
        experts.filter_map(|(_, spec)| self.base.storage(spec, quantization)).collect()
    }

    /// The tiles of the current image and of the prefetched ones; and for each of those, the decoded and resized image.
    fn image_bytes(&self, stats: &BatchStats, &Machine { images_ahead, .. }: &Machine) -> usize {
        let tiles = stats.largest_image_tokens * self.base.model.pixel_bytes();
        (images_ahead + 1) * tiles + images_ahead * stats.largest_image_pixels * 4
    }

    /// Every rank's gradients; and in a pipeline, the hidden states that are queued to and from a stage.
    fn message_bytes(&self, dims: ParallelDims, hidden_states: usize) -> usize {
        let ranks = self.machines.len();
        let gradients = if ranks > 1 { ranks * self.task.adapter_parameters * size_of::<f32>() } else { 0 };
        gradients + if dims.pp_size > 1 { 2 * (dims.lookahead() + 1) * hidden_states } else { 0 }
    }
}

fn total<Name>(allocations: &[(Name, usize)]) -> usize {
    allocations.iter().map(|(_, bytes)| bytes).sum()
}

/// The first plan that fits, or else the one that comes nearest.
fn first_to_fit(plans: impl Iterator<Item = Result<Plan>>) -> Result<Plan> {
    let mut too_large = Vec::new();
    for plan in plans {
        let plan = plan?;
        if plan.fits() {
            return Ok(plan);
        }
        too_large.push(plan);
    }
    Ok(too_large.into_iter().min_by_key(Plan::excess).expect("there is always a candidate"))
}
