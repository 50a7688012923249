//! The one way from a config to a loaded model: [`Runtime::open`], [`Runtime::plan`] and [`Runtime::load`].

mod folder_config;
mod inference;
mod model_cache;
mod runner;
mod totals;

use std::sync::Arc;

use anyhow::Result;
use vlft_data::Processor;
use vlft_models::{MetaModel, Selection};
use vlft_ops::Engine;
use vlft_weights::Checkpoint;

use crate::config::{ModelSettings, Precision, Settings};
use crate::distributed::{Launch, PipelineComm, ProcessGroup};
use crate::hardware::device;
use crate::hardware::memory::MemoryBudget;
use crate::hardware::monitor::MemoryMonitor;
use crate::inputs::base::Base;
use crate::inputs::data::Data;
use crate::inputs::features::{FeatureCache, Features, Folder};
use crate::plan::{Machine, Plan, Planner, Task};
pub(crate) use inference::{Inference, Loaded};
pub(crate) use model_cache::ModelCache;
pub(crate) use runner::{Runner, Step};
pub(crate) use totals::Totals;

/// A device, and a model whose weights have not been read yet.
pub(crate) struct Runtime {
    group: ProcessGroup,
    memory: MemoryBudget,
    model_cache: ModelCache,
    pub(crate) engine: Engine,
    pub(crate) base: Base,
}

impl Runtime {
    /// `saved` is the precision of a resumed run, and otherwise "auto".
    pub(crate) fn open(group: &ProcessGroup, settings: &ModelSettings, saved: Precision) -> Result<Self> {
        Self::open_with(ModelCache::default(), group, settings, saved)
    }

    /// [`Runtime::open`] with what earlier runs have left in `model_cache`.
    pub(crate) fn open_with(
        model_cache: ModelCache,
        group: &ProcessGroup,
        settings: &ModelSettings,
        saved: Precision,
    ) -> Result<Self> {
        let (mut engine, memory) = model_cache.device(|| {
            let engine = device::open(settings.device, Launch::detect().local_rank)?.with_stop_flag(group.stop_flag());
            MemoryBudget::of(&engine).map(|memory| (engine, memory))
        })?;
        // Only a CPU keeps the saved precision. On a GPU, an f32 that a CPU chose would leave the tensor cores unused.
        if let Some(dtype) = settings.dtype.dtype().or(saved.dtype().filter(|_| !memory.has_gpu())) {
            engine = engine.with_dtype(dtype);
        }
        Ok(Self { group: group.clone(), memory, model_cache, engine, base: Base::open(settings)? })
    }

    /// A cache that takes `memory_bytes`, and then the `disk`. `fingerprint` is the model's.
    pub(crate) fn feature_cache(&self, fingerprint: &str, memory_bytes: usize, disk: Folder) -> Result<FeatureCache> {
        // All that features depend on, apart from the image. The model's fingerprint covers its image processor.
        let context = (fingerprint, self.engine.dtype(), self.engine.name(), env!("CARGO_PKG_VERSION"));
        let shape = self.base.model.feature_shape();
        FeatureCache::new(&format!("{context:?}"), shape, memory_bytes, disk, self.group.ranks())
    }

    /// Every rank must call this, as the ranks exchange their memory limits.
    pub(crate) fn planner<'a>(&'a self, settings: &'a Settings, task: &'a Task) -> Result<Planner<'a>> {
        let machines =
            self.model_cache.machines(|| Machine::of_group(&self.group, self.memory, &self.engine.name(), settings))?;
        Planner::new(&self.base, settings, task, machines, self.engine.dtype())
    }

    /// Fails unless the task fits in memory. It may lower the image size of `data` to make it fit.
    pub(crate) fn plan(&self, settings: &Settings, task: &Task, data: &mut Data) -> Result<Plan> {
        let plan = self.planner(settings, task)?.fit(data)?;
        plan.ensure_fits(settings)?;
        data.warn_of_image_size();
        data.warn_of_boxes()?;
        Ok(plan)
    }

    /// Reads this rank's share of the weights.
    pub(crate) fn load(
        self,
        plan: &Plan,
        checkpoint: &Checkpoint,
        processor: Processor,
        cache: Option<FeatureCache>,
    ) -> Result<Runner> {
        let Self { group, memory, model_cache, engine, base } = self;
        let rank_plan = &plan.ranks[group.rank()];
        // GPU pages cannot be swapped out, so loading could freeze a machine whose memory has filled since the plan.
        let _monitor = memory.has_gpu().then(|| MemoryMonitor::start(&engine, group.stop_flag())).transpose()?;
        let load = || base.model.load(&rank_plan.stage, checkpoint, plan.placement, &engine);
        model_cache.load(&base, plan.placement, &engine, load)?;
        let processor = Arc::new(processor);
        let is_pipeline = plan.ranks[0].dims.pp_size > 1;
        Ok(Runner {
            pipeline: PipelineComm::new(group.clone(), engine.clone(), rank_plan.dims),
            engine,
            meta_model: is_pipeline.then(|| MetaModel::new(&base.model, &Selection::default(), 0.0)).transpose()?,
            model: base.model,
            group,
            execution: plan.execution,
            ranks: plan.ranks.clone(),
            features: Features::new(processor.clone(), cache),
            processor,
        })
    }
}
