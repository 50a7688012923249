//! The memory plan: what each rank will hold, and the choices that make it fit.

mod batch_stats;
mod budget;
mod machine;
mod partition;
mod task;

use std::collections::BTreeMap;

use anyhow::Result;
use vlft_models::{Selection, Stage, Workload};
use vlft_weights::Quantization;

use crate::config::{Settings, When};
use crate::distributed::ParallelDims;
use crate::hardware::memory::{self, MemoryBudget};
use crate::inputs::base::Base;
use crate::inputs::data::Data;
pub(crate) use batch_stats::BatchStats;
use budget::HostBudget;
pub(crate) use budget::{Execution, Plan, RankPlan};
pub(crate) use machine::Machine;
pub(crate) use task::Task;

/// On a CPU, matmuls gain nothing from more rows than this: of a dense model, and of experts that each take a few.
const CPU_BATCH_TOKENS: [usize; 2] = [512, 4096];
/// A GPU reads a dense model's bf16 weights in the time of about 500 rows' products, and experts' in far more.
const GPU_BATCH_TOKENS: [usize; 2] = [8192, usize::MAX];
/// Below this, reading the experts again for each batch costs a GPU more than recomputing does.
const FEWEST_GPU_EXPERT_TOKENS: usize = 3000;
/// A pipeline's stages stand idle while it fills and drains, so a step is cut into this many batches for each: on a
/// CPU, and on a GPU, which loses more by small ones.
const MICRO_BATCHES_PER_STAGE: [usize; 2] = [4, 2];
/// The matmul's panels, the threads' stacks, and what the allocator holds back.
const SPARE_BYTES: usize = 32 << 20;

/// What a plan is made for. Every rank has the same, and so makes the same plan.
pub(crate) struct Planner<'a> {
    pub(crate) base: &'a Base,
    pub(crate) settings: &'a Settings,
    pub(crate) task: &'a Task,
    /// By rank.
    pub(crate) machines: Vec<Machine>,
}

/// An execution, with its largest batches in training and in validation.
type Candidate = (Execution, [Workload; 2]);

impl Planner<'_> {
    /// The first plan that fits, with smaller images if none does; or else the smallest plan.
    pub(crate) fn fit(&self, data: &mut Data) -> Result<Plan> {
        loop {
            let plan = self.plan(&BatchStats::of(data, self.settings, self.task.answers, self.dims(0))?);
            if plan.fits() || !data.shrink_images("the run fits in memory".into()) {
                return Ok(plan);
            }
        }
    }

    pub(crate) fn plan(&self, stats: &BatchStats) -> Plan {
        let candidates = self.executions(stats);
        let mut plan = first_to_fit(self.settings.model.quantize.candidates().iter().map(|&quantization| {
            let with = |fixed_bytes| self.plan_stages(stats, &candidates, quantization, fixed_bytes);
            // Equal shares of the weights are near to equal shares of the work. Failing that, each takes what it can.
            let even = with(self.head_bytes(quantization));
            let by_free_memory = (self.dims(0).pp_size > 1).then(|| self.bytes_beside_layers(&even));
            first_to_fit([even].into_iter().chain(by_free_memory.into_iter().map(with)))
        }));
        if plan.fits() && self.task.caches_features {
            for (budget, machine) in plan.ranks.iter_mut().zip(&self.machines) {
                budget.cache_bytes = self.cache_bytes(stats, machine.memory, budget.spare_on_host());
            }
        }
        plan
    }

    fn dims(&self, rank: usize) -> ParallelDims {
        ParallelDims::new(self.settings.train.parallel, rank, self.machines.len(), self.task.selection.has_vision())
    }

    /// The bytes of a stage's weights, without the vision tower's.
    pub(crate) fn decoder_bytes(&self, stage: &Stage, quantization: Quantization) -> usize {
        self.weights(&Stage { has_tower: false, ..stage.clone() }, quantization).iter().map(|(_, bytes)| bytes).sum()
    }

    /// Only the output head counts beside the layers.
    fn head_bytes(&self, quantization: Quantization) -> Vec<i128> {
        let bare = |rank| Stage { has_tower: false, layers: 0..0, has_head: self.dims(rank).is_last() };
        (0..self.dims(0).pp_size).map(|rank| self.decoder_bytes(&bare(rank), quantization) as i128).collect()
    }

    /// All that a rank needs beside its layers counts, less what it has.
    fn bytes_beside_layers(&self, plan: &Plan) -> Vec<i128> {
        let layers = |stage: &Stage| self.decoder_bytes(&Stage { has_head: false, ..stage.clone() }, plan.quantization);
        plan.ranks.iter().map(|budget| budget.excess() - layers(&budget.stage) as i128).collect()
    }

    /// Divides the layers among stages that already hold `fixed_bytes`.
    fn plan_stages(
        &self,
        stats: &BatchStats,
        candidates: &[Candidate],
        quantization: Quantization,
        fixed_bytes: Vec<i128>,
    ) -> Plan {
        let alone = |layer| Stage { has_tower: false, layers: layer..layer + 1, has_head: false };
        let layers = (0..self.base.model.layers()).map(|layer| self.decoder_bytes(&alone(layer), quantization));
        let runs = partition::divide(&Vec::from_iter(layers), &fixed_bytes);
        let loaded = self.machines.iter().enumerate().map(|(rank, &Machine { limit, memory, resident, .. })| {
            let dims = self.dims(rank);
            let layers = runs[dims.pp_rank].clone();
            let stage = Stage { has_tower: dims.has_tower(), layers, has_head: dims.is_last() };
            let allocations = self.weights(&stage, quantization);
            let idle = memory.overhead(&[("program", resident + SPARE_BYTES)], 0, 0);
            let least = self.weights(&stage, Quantization::Nf4);
            let fixed_bytes = least.iter().map(|need| need.1).chain(idle.iter().map(|need| need.1)).sum();
            RankPlan { dims, stage, allocations, fixed_bytes, cache_bytes: 0, generation_bytes: 0, limit, host: None }
        });
        let loaded: Vec<_> = loaded.collect();
        first_to_fit(candidates.iter().map(|&candidate @ (execution, _)| {
            let budgets = loaded.iter().zip(&self.machines);
            let budgets = budgets.map(|(budget, machine)| self.at_work(budget.clone(), machine, stats, candidate));
            Plan { quantization, execution, ranks: budgets.collect() }
        }))
    }

    /// Adds all else to a budget that has only its weights.
    fn at_work(&self, mut budget: RankPlan, machine: &Machine, stats: &BatchStats, candidate: Candidate) -> RankPlan {
        let adapter = self.task.adapter_parameters * size_of::<f32>();
        let (activations, idle) = self.activations(&budget, candidate);
        let host = [
            ("images being prepared", if budget.stage.has_tower { self.images(stats, machine) } else { 0 }),
            ("messages between ranks", self.messages(budget.dims, candidate)),
            ("program", machine.resident + SPARE_BYTES),
        ];
        // Values, gradients and two moments. Every rank has them whole, so that rank 0 can always save alone.
        let held = if self.task.trains() { ("adapter and optimizer", 4 * adapter) } else { ("adapter", adapter) };
        let saved = if self.task.trains() { adapter } else { 0 };
        let needs = host.iter().chain([&memory::saving(saved)]).map(|(_, bytes)| bytes).sum();
        budget.host = machine.host_limit.map(|limit| HostBudget { peak: needs, limit });
        let others =
            [held, ("activations", activations)].into_iter().chain(machine.memory.overhead(&host, activations, saved));
        budget.allocations.extend(others.map(|(name, bytes)| (name.into(), bytes)));
        let generation = stats.generation.map(|size| self.base.model.generation_bytes(&budget.stage, size));
        budget.add_generation(generation, idle);
        budget
    }

    /// Where nothing is trained, features are kept only while a batch is measured and answered, and never on the disk.
    fn cache_bytes(&self, stats: &BatchStats, memory: MemoryBudget, spare: usize) -> usize {
        let of_batch = stats.largest_image[0].saturating_mul(self.settings.generate.batch_size);
        let (tokens, most_bytes) = match self.task.trains() {
            false => (stats.image_tokens.min(of_batch), spare / 2),
            true => (stats.image_tokens, memory.cache_bytes(spare)),
        };
        most_bytes.min(tokens * self.base.model.feature_bytes())
    }

    fn weights(&self, stage: &Stage, quantization: Quantization) -> Vec<(String, usize)> {
        let mut parts = BTreeMap::new();
        for (part, spec) in self.base.model.parts(stage) {
            if let Some(storage) = self.base.storage(spec, quantization) {
                *parts.entry((part, storage.format)).or_default() += storage.bytes;
            }
        }
        parts.into_iter().map(|((part, format), bytes)| (format!("{part}, {format}"), bytes)).collect()
    }

    /// The tiles of the images ahead and of the one in hand, and for each thread a decoded image and its resized copy.
    fn images(&self, stats: &BatchStats, &Machine { images_ahead, .. }: &Machine) -> usize {
        let [tokens, pixels] = stats.largest_image;
        (images_ahead + 1) * tokens * self.base.model.pixel_bytes() + images_ahead * pixels * 4
    }

    /// Every rank's gradients; and in a pipeline the batches that wait at a stage, coming and going.
    fn messages(&self, dims: ParallelDims, (_, [step, validation]): Candidate) -> usize {
        let model = &self.base.model;
        let ranks = self.machines.len();
        let work = step.or_larger(validation);
        let gradients = if ranks > 1 { ranks * self.task.adapter_parameters * size_of::<f32>() } else { 0 };
        let [_, width] = model.feature_shape();
        let states = work.tokens * width * size_of::<f32>() + work.image_tokens * model.feature_bytes();
        gradients + if dims.pp_size > 1 { 2 * (dims.lookahead() + 1) * states } else { 0 }
    }

    /// With the part of them that a validation leaves idle.
    fn activations(&self, budget: &RankPlan, (execution, [step, validation]): Candidate) -> (usize, usize) {
        let model = &self.base.model;
        let stage = &budget.stage;
        let adapter = self.task.selection.parameters() * size_of::<f32>();
        // Where nothing is trained, the steps only set the packing, so that the losses are those that a run found.
        let step = if adapter > 0 { step } else { Workload::default() };
        let [in_pass, waiting] = model.activation_bytes(stage, &self.task.selection, step, execution.recomputed_layers);
        let in_step = in_pass + (budget.dims.in_flight() - 1) * waiting;
        // A pass that keeps nothing needs no more than one that recomputes everything.
        let [in_validation, _] = model.activation_bytes(stage, &Selection::default(), validation, model.layers());
        // Saving copies both moments twice, when no activations are held.
        let activations = in_step.max(in_validation).max(3 * adapter);
        (activations, activations - in_validation)
    }

    /// Fastest first, each with its largest batches.
    fn executions(&self, stats: &BatchStats) -> Vec<Candidate> {
        let model = &self.base.model;
        let train = &self.settings.train;
        let (longest, step) = stats.longest_and_largest();
        let has_gpu = self.machines[0].memory.has_gpu();
        let pp_size = self.dims(0).pp_size;
        let enough = if has_gpu { GPU_BATCH_TOKENS } else { CPU_BATCH_TOKENS }[usize::from(model.is_sparse())];
        let batches = if pp_size > 1 { pp_size * MICRO_BATCHES_PER_STAGE[usize::from(has_gpu)] } else { 1 };
        let most = if train.packing { step.div_ceil(batches).min(enough).max(longest) } else { 0 };
        let layers = match self.task.recompute {
            When::Auto => 0..=model.layers(),
            When::Always => model.layers()..=model.layers(),
            When::Never => 0..=0,
        };
        let mut all = Vec::new();
        for batch_tokens in std::iter::successors(Some(most), |&last| (last > longest).then(|| (last / 2).max(longest)))
        {
            let batches = stats.largest_batches(batch_tokens);
            all.extend(
                layers.clone().map(|recomputed_layers| (Execution { batch_tokens, recomputed_layers }, batches)),
            );
        }
        let least = if model.is_sparse() && has_gpu { most.min(FEWEST_GPU_EXPERT_TOKENS) } else { 0 };
        all.sort_by_key(|(execution, _)| (execution.batch_tokens < least, execution.recomputed_layers));
        let earlier = self.task.earlier.map(|earlier| (earlier, stats.largest_batches(earlier.batch_tokens)));
        earlier.into_iter().chain(all).collect()
    }
}

/// Or else the one that comes nearest.
fn first_to_fit(plans: impl Iterator<Item = Plan>) -> Plan {
    let mut misfits = Vec::new();
    for plan in plans {
        if plan.fits() {
            return plan;
        }
        misfits.push(plan);
    }
    misfits.into_iter().min_by_key(Plan::excess).expect("there is always a candidate")
}
