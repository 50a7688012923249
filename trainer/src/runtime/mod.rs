//! The one way from a config to a loaded model: [`Runtime::open`], [`Runtime::plan`] and [`Runtime::load`].

mod inference;
mod runner;

use std::sync::Arc;

use anyhow::Result;
use vlft_data::Processor;
use vlft_ops::Engine;
use vlft_weights::Checkpoint;

use crate::config::{ModelSettings, Precision, Settings};
use crate::distributed::{Launch, Relay, Team};
use crate::hardware::device;
use crate::hardware::memory::Room;
use crate::hardware::monitor::Watch;
use crate::inputs::base::Base;
use crate::inputs::data::Data;
use crate::inputs::features::{Cache, Features};
use crate::plan::{Machine, Plan, Planner, Task};
pub(crate) use inference::Inference;
pub(crate) use runner::{Runner, Step, Totals};

/// A device, and a model whose weights have not been read yet.
pub(crate) struct Runtime {
    team: Team,
    room: Room,
    pub(crate) engine: Engine,
    pub(crate) base: Base,
}

impl Runtime {
    /// `earlier` is the precision that a resumed run began in, and otherwise "auto".
    pub(crate) fn open(team: &Team, settings: &ModelSettings, earlier: Precision) -> Result<Self> {
        let mut engine = device::open(settings, Launch::detect().local_rank)?.with_stop_flag(team.stop_flag());
        let room = Room::of(&engine)?;
        // A CPU goes on in that precision. A GPU does not, as it would lose its tensor cores to another CPU's f32.
        if let Some(dtype) = earlier.dtype().filter(|_| settings.dtype == Precision::Auto && !room.has_gpu()) {
            engine = engine.with_dtype(dtype);
        }
        Ok(Self { team: team.clone(), room, engine, base: Base::open(settings)? })
    }

    /// Every rank must call this, as they exchange what their machines have.
    pub(crate) fn planner<'a>(&'a self, settings: &'a Settings, task: &'a Task) -> Result<Planner<'a>> {
        let machines = Machine::of_team(&self.team, self.room, &self.engine.name(), settings)?;
        Ok(Planner { base: &self.base, settings, task, machines })
    }

    /// Fails unless the task fits in memory. Writes the plan's choices into the settings.
    pub(crate) fn plan(&self, settings: &mut Settings, task: &Task, data: &mut Data) -> Result<Plan> {
        let plan = self.planner(settings, task)?.fit(data)?;
        plan.settle(data, settings)?;
        Ok(plan)
    }

    /// Reads this rank's share of the weights.
    pub(crate) fn load(
        self,
        plan: &Plan,
        checkpoint: &Checkpoint,
        processor: Processor,
        cache: Option<Cache>,
    ) -> Result<Runner> {
        let Self { team, room, engine, base } = self;
        let budget = &plan.budgets[team.rank()];
        // A GPU's memory cannot be reclaimed, so loading alone could freeze a machine that has since filled up.
        let _monitor = room.has_gpu().then(|| Watch::start(&engine, team.stop_flag())).transpose()?;
        base.model.load(&budget.stage, checkpoint, plan.quantization, &engine)?;
        let processor = Arc::new(processor);
        Ok(Runner {
            relay: Relay::new(team.clone(), engine.clone(), budget.seat),
            engine,
            model: base.model,
            team,
            execution: plan.execution,
            budgets: plan.budgets.clone(),
            features: Features::new(processor.clone(), cache),
            processor,
        })
    }
}
