//! The memory that passes take, from runs on meta tensors. Each run is made once.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use vlft_models::{CacheCost, MetaDevice, MetaModel, PassMemory, Stage, Workload};
use vlft_ops::Dtype;

use super::Machine;

pub(super) struct Activations {
    model: MetaModel,
    /// All ranks compute in the same type.
    dtype: Dtype,
    known: RefCell<HashMap<Run, PassMemory>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Run {
    is_gpu: bool,
    stage: Stage,
    batch: Workload,
    recomputed_layers: Option<usize>,
}

impl Activations {
    pub(super) fn new(model: MetaModel, dtype: Dtype) -> Self {
        Self { model, dtype, known: RefCell::default() }
    }

    /// See [`MetaModel::pass_memory`].
    pub(super) fn of_pass(
        &self,
        machine: &Machine,
        stage: &Stage,
        batch: Workload,
        recomputed_layers: Option<usize>,
    ) -> Result<PassMemory> {
        let device = self.device(machine);
        let run = Run { is_gpu: device.is_gpu, stage: stage.clone(), batch, recomputed_layers };
        if let Some(&memory) = self.known.borrow().get(&run) {
            return Ok(memory);
        }
        let memory = self.model.pass_memory(device, stage, batch, recomputed_layers)?;
        self.known.borrow_mut().insert(run, memory);
        Ok(memory)
    }

    pub(super) fn of_generation(&self, machine: &Machine, stage: &Stage) -> Result<CacheCost> {
        self.model.cache_cost(self.device(machine), stage)
    }

    fn device(&self, machine: &Machine) -> MetaDevice {
        MetaDevice { is_gpu: machine.memory.has_gpu(), dtype: self.dtype }
    }
}
