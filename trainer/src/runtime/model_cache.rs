//! What runs that follow each other in one process share: the device and the loaded weights.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use vlft_models::{LoadedWeights, Placement};
use vlft_ops::{Dtype, Engine};

use crate::hardware::memory::MemoryBudget;
use crate::inputs::base::Base;
use crate::plan::Machine;

/// Clones share their contents. All runs must have the same `model.device` and `train.memory_limit`.
#[derive(Clone, Default)]
pub(crate) struct ModelCache(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    device: Option<(Engine, MemoryBudget)>,
    machines: Option<Vec<Machine>>,
    /// With the model's folder, and how its weights are held.
    weights: Option<((PathBuf, Placement, Dtype), LoadedWeights)>,
}

impl ModelCache {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn device(
        &self,
        open: impl FnOnce() -> Result<(Engine, MemoryBudget)>,
    ) -> Result<(Engine, MemoryBudget)> {
        get_or_make(&mut self.lock().device, open)
    }

    /// As they were before the first load. Measured after it, the weights would count twice in a plan.
    pub(super) fn machines(&self, measure: impl FnOnce() -> Result<Vec<Machine>>) -> Result<Vec<Machine>> {
        get_or_make(&mut self.lock().machines, measure)
    }

    /// Gives the model the last run's weights if they are the same. Otherwise frees those, and calls `load`.
    pub(super) fn load(
        &self,
        base: &Base,
        placement: Placement,
        engine: &Engine,
        load: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let key = (base.folder().to_owned(), placement, engine.dtype());
        let weights = &mut self.lock().weights;
        if weights.take_if(|(loaded, _)| *loaded != key).is_some() {
            engine.trim()?;
        }
        if let Some((_, loaded)) = weights {
            log::info!("the model's weights are still loaded");
            return base.model.share_weights(loaded);
        }
        load()?;
        *weights = Some((key, base.model.loaded_weights()));
        Ok(())
    }
}

fn get_or_make<T: Clone>(slot: &mut Option<T>, make: impl FnOnce() -> Result<T>) -> Result<T> {
    let value = slot.take().map_or_else(make, Ok)?;
    Ok(slot.insert(value).clone())
}
