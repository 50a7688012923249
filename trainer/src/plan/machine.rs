//! What the plan knows of the machine under a rank.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::distributed::{self, ProcessGroup};
use crate::hardware::memory::{self, MemoryBudget};
use crate::inputs::features::images_ahead;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub(super) memory: MemoryBudget,
    /// The most that the rank can take.
    pub(crate) limit: usize,
    /// The same of the host's memory, where `limit` is a GPU's own.
    pub(super) host_limit: Option<usize>,
    /// What it has taken so far.
    pub(super) resident: usize,
    pub(super) images_ahead: usize,
}

impl Machine {
    /// As it is now.
    fn here(memory: MemoryBudget, settings: &Settings) -> Self {
        let limit = memory.limit(settings.train.memory_limit.as_ref().map(|limit| limit.bytes));
        Self {
            memory,
            limit,
            host_limit: memory.host_limit(),
            resident: memory::resident(),
            images_ahead: images_ahead(),
        }
    }

    /// Every rank's. Those on one host have equal shares of its memory, and those on one `device` of that.
    pub(crate) fn of_group(
        group: &ProcessGroup,
        memory: MemoryBudget,
        device: &str,
        settings: &Settings,
    ) -> Result<Vec<Self>> {
        // Under Slurm each rank's own GPU is its first.
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let places = group.all_gather((distributed::host(), format!("{device} of {visible}")))?;
        let place = &places[group.rank()];
        let ranks_on_host = places.iter().filter(|other| other.0 == place.0).count();
        let ranks_on_gpu = places.iter().filter(|&other| other == place).count();
        group.all_gather(Self::here(memory.shared_by(ranks_on_host, ranks_on_gpu), settings))
    }
}
