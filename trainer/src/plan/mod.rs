//! The memory plan: what a run will hold, and the choices that make it fit.

mod traffic;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use vlft_models::{Selection, Workload};
use vlft_weights::{Quantization, human_bytes};

use crate::base::Base;
use crate::config::{Quantize, Settings, When};
use crate::data::Data;
use crate::features::images_ahead;
use crate::memory::{self, Room};
pub(crate) use traffic::Traffic;

/// On a CPU, matmuls gain nothing from more rows than this: of a dense model, and of experts that each take a few.
const CPU_BATCH_TOKENS: [usize; 2] = [512, 4096];
/// A GPU reads a dense model's bf16 weights in the time of about 500 rows' products, and experts' in far more.
const GPU_BATCH_TOKENS: [usize; 2] = [8192, usize::MAX];
/// Below this, reading the experts again for each batch costs a GPU more than recomputing does.
const FEWEST_GPU_EXPERT_TOKENS: usize = 3000;
/// The matmul's panels, the threads' stacks, and what the allocator holds back.
const SPARE_BYTES: usize = 32 << 20;

/// How a step is carried out. It changes the result only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Execution {
    /// Sequences are packed up to this many tokens. A longer one goes alone.
    pub(crate) batch_tokens: usize,
    pub(crate) recomputed_layers: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) quantization: Quantization,
    pub(crate) execution: Execution,
    /// Bytes by purpose, without the cache.
    needs: Vec<(String, usize)>,
    pub(crate) cache_bytes: usize,
    /// The most tokens whose keys and values generation keeps at a time.
    pub(crate) generation_tokens: usize,
    limit: usize,
}

/// What a plan is made for.
pub(crate) struct Planner<'a> {
    pub(crate) base: &'a Base,
    pub(crate) settings: &'a Settings,
    pub(crate) room: Room,
    /// Empty where nothing is trained.
    pub(crate) selection: &'a Selection,
    pub(crate) adapter_parameters: usize,
    /// A resumed run's earlier choice, which stands while it fits.
    pub(crate) earlier: Option<Execution>,
    /// `train.memory_limit` stands for the machine, even if this one has less.
    pub(crate) is_hypothetical: bool,
}

impl Planner<'_> {
    /// The first plan that fits, with smaller images if none does; or else the smallest plan.
    pub(crate) fn fit(&self, data: &mut Data) -> Result<Plan> {
        loop {
            let plan = self.plan(&Traffic::of(data, self.settings)?);
            if plan.fits() || !data.shrink_images("the run fits in memory".into()) {
                return Ok(plan);
            }
        }
    }

    pub(crate) fn plan(&self, traffic: &Traffic) -> Plan {
        let limit = match &self.settings.train.memory_limit {
            Some(limit) if self.is_hypothetical => limit.bytes,
            limit => self.room.limit(limit.as_ref().map(|limit| limit.bytes)),
        };
        let host = [("images being prepared", self.images(traffic)), ("program", memory::resident() + SPARE_BYTES)];
        let (executions, mut plans) = (self.executions(traffic), Vec::new());
        for &quantization in self.settings.model.quantize.candidates() {
            let weights = self.weights(quantization);
            for &(execution, batches) in &executions {
                let (training @ [_, (_, activations)], idle) = self.training(batches, execution);
                let overhead = self.room.overhead(&host, activations, self.adapter_parameters * size_of::<f32>());
                let others = training.into_iter().chain(overhead);
                let needs = weights.iter().cloned().chain(others.map(|(name, bytes)| (name.into(), bytes))).collect();
                let mut plan = Plan { quantization, execution, needs, cache_bytes: 0, generation_tokens: 0, limit };
                plan.add_generation(traffic.generation_tokens, self.base.model.generation_bytes(), idle);
                if plan.fits() {
                    if self.caches_features() {
                        plan.cache_bytes = self.cache_bytes(traffic, limit - plan.peak());
                    }
                    return plan;
                }
                plans.push(plan);
            }
        }
        plans.into_iter().min_by_key(Plan::peak).expect("there is always a candidate")
    }

    pub(crate) fn caches_features(&self) -> bool {
        self.settings.train.cache_features && !self.selection.has_vision()
    }

    /// Where nothing is trained, features are kept only while a batch is measured and answered, and never on the disk.
    fn cache_bytes(&self, traffic: &Traffic, spare: usize) -> usize {
        let of_batch = traffic.largest_image[0].saturating_mul(self.settings.generate.batch_size);
        let (tokens, room) = match self.adapter_parameters {
            0 => (traffic.image_tokens.min(of_batch), spare / 2),
            _ => (traffic.image_tokens, self.room.cache_bytes(spare)),
        };
        room.min(tokens * self.base.model.feature_bytes())
    }

    fn weights(&self, quantization: Quantization) -> Vec<(String, usize)> {
        let mut parts = BTreeMap::new();
        for (part, spec) in self.base.model.parts() {
            if let Some(storage) = self.base.storage(spec, quantization) {
                *parts.entry((part, storage.format)).or_default() += storage.bytes;
            }
        }
        parts.into_iter().map(|((part, format), bytes)| (format!("{part}, {format}"), bytes)).collect()
    }

    /// The tiles of the images ahead and of the one in hand, and for each thread a decoded image and its resized copy.
    fn images(&self, traffic: &Traffic) -> usize {
        let [tokens, pixels] = traffic.largest_image;
        (images_ahead() + 1) * tokens * self.base.model.pixel_bytes() + images_ahead() * pixels * 4
    }

    /// With the part of the activations' memory that a validation leaves idle.
    fn training(&self, [step, validation]: [Workload; 2], execution: Execution) -> ([(&'static str, usize); 2], usize) {
        let (model, adapter) = (&self.base.model, self.adapter_parameters * size_of::<f32>());
        // Where nothing is trained, the steps only set the packing, so that the losses are those that a run found.
        let step = if adapter > 0 { step } else { Workload::default() };
        let in_step = model.activation_bytes(self.selection, step, execution.recomputed_layers);
        // A pass that keeps nothing needs no more than one that recomputes everything.
        let in_validation = model.activation_bytes(&Selection::default(), validation, model.layers());
        // Values, gradients and two moments. Saving copies both moments twice, when no activations are held.
        let activations = in_step.max(in_validation).max(3 * adapter);
        ([("adapter and optimizer", 4 * adapter), ("activations", activations)], activations - in_validation)
    }

    /// Fastest first, each with its largest batches.
    fn executions(&self, traffic: &Traffic) -> Vec<(Execution, [Workload; 2])> {
        let (model, train, (longest, step)) = (&self.base.model, &self.settings.train, traffic.longest_and_largest());
        let enough =
            if self.room.has_gpu() { GPU_BATCH_TOKENS } else { CPU_BATCH_TOKENS }[usize::from(model.is_sparse())];
        let most = if train.packing { step.min(enough).max(longest) } else { 0 };
        let layers = match train.recompute {
            When::Auto => 0..=model.layers(),
            When::Always => model.layers()..=model.layers(),
            When::Never => 0..=0,
        };
        let mut all = Vec::new();
        for batch_tokens in std::iter::successors(Some(most), |&last| (last > longest).then(|| (last / 2).max(longest)))
        {
            let batches = traffic.largest_batches(batch_tokens);
            all.extend(
                layers.clone().map(|recomputed_layers| (Execution { batch_tokens, recomputed_layers }, batches)),
            );
        }
        let least = if model.is_sparse() && self.room.has_gpu() { most.min(FEWEST_GPU_EXPERT_TOKENS) } else { 0 };
        all.sort_by_key(|(execution, _)| (execution.batch_tokens < least, execution.recomputed_layers));
        let earlier = self.earlier.map(|earlier| (earlier, traffic.largest_batches(earlier.batch_tokens)));
        earlier.into_iter().chain(all).collect()
    }
}

impl Plan {
    /// Generation needs room for one answer. For more, it takes the memory that lies `idle` between steps, which leaves
    /// the peak as it is; where there is none, up to half of what is free.
    fn add_generation(&mut self, [one, batch]: [usize; 2], token_bytes: usize, idle: usize) {
        let free = if idle > 0 { 0 } else { self.limit.saturating_sub(self.peak()) / 2 };
        self.generation_tokens = ((idle + free) / token_bytes.max(1)).min(batch).max(one);
        self.needs.push(("generation".into(), (self.generation_tokens * token_bytes).saturating_sub(idle)));
    }

    /// Bytes by purpose.
    pub(crate) fn purposes(&self) -> Vec<(String, usize)> {
        let all = self.needs.iter().cloned().chain([("vision feature cache".into(), self.cache_bytes)]);
        all.filter(|&(_, bytes)| bytes > 0).collect()
    }

    pub(crate) fn peak(&self) -> usize {
        self.needs.iter().map(|(_, bytes)| bytes).sum::<usize>() + self.cache_bytes
    }

    pub(crate) fn fits(&self) -> bool {
        self.peak() <= self.limit
    }

    /// Fails unless the plan fits. Writes its choices into the settings, with a notice of any not asked for.
    pub(crate) fn settle(&self, data: &Data, settings: &mut Settings) -> Result<()> {
        if let Some(shortfall) = self.shortfall(settings) {
            bail!(shortfall);
        }
        if settings.model.quantize == Quantize::Auto && self.quantization == Quantization::Nf4 {
            log::warn!("the weights do not fit in memory as they are stored, so the decoder's are rounded to NF4");
        }
        settings.model.quantize = self.quantization.into();
        data.record_image_size(&mut settings.data);
        Ok(())
    }

    /// Why the run does not fit, and what would help.
    pub(crate) fn shortfall(&self, settings: &Settings) -> Option<String> {
        let [peak, limit] = [self.peak(), self.limit].map(|bytes| human_bytes(bytes as u64));
        let is_limited = settings.train.memory_limit.as_ref().is_some_and(|own| own.bytes == self.limit);
        let remedies = [
            (self.quantization == Quantization::None, "set model.quantize = \"nf4\""),
            (settings.train.recompute == When::Never, "set train.recompute = \"auto\""),
            (self.generation_tokens > 0 && settings.generate.max_new_tokens.is_some(), "lower generate.max_new_tokens"),
            (true, "use smaller images, a lower lora.rank or a smaller model"),
            (true, if is_limited { "or raise train.memory_limit" } else { "or free some memory" }),
        ];
        let remedies: Vec<_> = remedies.iter().filter(|(applies, _)| *applies).map(|(_, remedy)| *remedy).collect();
        let bound = if is_limited { "train.memory_limit is" } else { "this machine has free" };
        let text =
            format!("the run needs at least {peak}, and {bound} {limit}:\n{self}To fit, {}", remedies.join("; "));
        (!self.fits()).then_some(text)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (purpose, bytes) in self.purposes().into_iter().chain([("peak".into(), self.peak())]) {
            writeln!(out, "  {purpose:<24}{:>12}", human_bytes(bytes as u64))?;
        }
        let Execution { batch_tokens, recomputed_layers } = self.execution;
        let weights = if self.quantization == Quantization::Nf4 { "in NF4" } else { "as stored" };
        let packing =
            if batch_tokens == 0 { "no packing".into() } else { format!("up to {batch_tokens} tokens a pass") };
        writeln!(out, "  with weights {weights}, {packing}, and {recomputed_layers} layers recomputed")
    }
}
