//! The one way from a config to a loaded model: [`Runtime::open`], [`Runtime::plan`] and [`Runtime::load`].

mod folder_config;
mod inference;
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
use crate::inputs::features::{FeatureCache, Features};
use crate::plan::{Machine, Plan, Planner, Task};
pub(crate) use inference::{Inference, Loaded};
pub(crate) use runner::{Runner, Step};
pub(crate) use totals::Totals;

/// A device, and a model whose weights have not been read yet.
pub(crate) struct Runtime {
    group: ProcessGroup,
    memory: MemoryBudget,
    pub(crate) engine: Engine,
    pub(crate) base: Base,
}

impl Runtime {
    /// `saved` is the precision of a resumed run, and otherwise "auto".
    pub(crate) fn open(group: &ProcessGroup, settings: &ModelSettings, saved: Precision) -> Result<Self> {
        let mut engine = device::open(settings, Launch::detect().local_rank)?.with_stop_flag(group.stop_flag());
        let memory = MemoryBudget::of(&engine)?;
        // Only a CPU keeps the saved precision. On a GPU, an f32 that a CPU chose would leave the tensor cores unused.
        if let Some(dtype) = saved.dtype().filter(|_| settings.dtype == Precision::Auto && !memory.has_gpu()) {
            engine = engine.with_dtype(dtype);
        }
        Ok(Self { group: group.clone(), memory, engine, base: Base::open(settings)? })
    }

    /// Every rank must call this, as the ranks exchange their memory limits.
    pub(crate) fn planner<'a>(&'a self, settings: &'a Settings, task: &'a Task) -> Result<Planner<'a>> {
        let machines = Machine::of_group(&self.group, self.memory, &self.engine.name(), settings)?;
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
        let Self { group, memory, engine, base } = self;
        let rank_plan = &plan.ranks[group.rank()];
        // GPU pages cannot be swapped out, so loading could freeze a machine whose memory has filled since the plan.
        let _monitor = memory.has_gpu().then(|| MemoryMonitor::start(&engine, group.stop_flag())).transpose()?;
        base.model.load(&rank_plan.stage, checkpoint, plan.placement, &engine)?;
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
