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
    /// The most bytes that the rank may use.
    pub(crate) limit: usize,
    /// The limit in the host's memory, if `limit` is that of a discrete GPU.
    pub(super) host_limit: Option<usize>,
    /// The process's resident bytes at the time of planning.
    pub(super) resident: usize,
    pub(super) images_ahead: usize,
}

impl Machine {
    /// Gathers every rank's machine. Ranks on one host share its memory equally, and so do ranks on one GPU.
    pub(crate) fn of_group(
        group: &ProcessGroup,
        memory: MemoryBudget,
        device: &str,
        settings: &Settings,
    ) -> Result<Vec<Self>> {
        // Under Slurm every rank's GPU is cuda:0, so only this variable tells the GPUs apart.
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let count_ranks_at = |place: String| {
            group.all_gather(place.clone()).map(|all| all.iter().filter(|&other| *other == place).count())
        };
        let host = distributed::host();
        let ranks_on_gpu = count_ranks_at(format!("{device} of {visible} on {host}"))?;
        let memory = memory.shared_by(count_ranks_at(host)?, ranks_on_gpu);
        let limit = memory.limit(settings.train.memory_limit.as_ref().map(|limit| limit.bytes));
        let resident = memory::resident();
        group.all_gather(Self {
            memory,
            limit,
            host_limit: memory.host_limit(),
            resident,
            images_ahead: images_ahead(),
        })
    }
}
