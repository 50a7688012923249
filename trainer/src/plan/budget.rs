//! A plan as it was made: its choices, and what each rank will hold.

use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use vlft_models::Stage;
use vlft_weights::{Quantization, human_bytes};

use super::Seat;
use crate::config::{Quantize, Settings, When};
use crate::data::Data;

/// How a step is carried out. It changes the result only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Execution {
    /// Sequences are packed up to this many tokens. A longer one goes alone.
    pub(crate) batch_tokens: usize,
    /// The first so many of each rank's.
    pub(crate) recomputed_layers: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) quantization: Quantization,
    pub(crate) execution: Execution,
    /// By rank.
    pub(crate) budgets: Vec<Budget>,
}

/// One rank's part.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    pub(crate) seat: Seat,
    pub(crate) stage: Stage,
    /// Bytes by purpose, without the cache.
    pub(super) needs: Vec<(String, usize)>,
    pub(crate) cache_bytes: usize,
    /// What generation may keep in this stage.
    pub(crate) generation_bytes: usize,
    pub(super) limit: usize,
}

impl Budget {
    /// Generation needs room for one answer. For more, it takes the memory that lies `idle` between steps, which leaves
    /// the peak as it is; where there is none, up to half of what is free.
    pub(super) fn add_generation(&mut self, [one, batch]: [usize; 2], idle: usize) {
        let free = if idle > 0 { 0 } else { self.limit.saturating_sub(self.peak()) / 2 };
        self.generation_bytes = (idle + free).min(batch).max(one);
        self.needs.push(("generation".into(), self.generation_bytes.saturating_sub(idle)));
    }

    /// Bytes by purpose.
    pub(crate) fn purposes(&self) -> Vec<(String, usize)> {
        let all = self.needs.iter().cloned().chain([("vision feature cache".into(), self.cache_bytes)]);
        all.filter(|&(_, bytes)| bytes > 0).collect()
    }

    pub(crate) fn peak(&self) -> usize {
        self.needs.iter().map(|(_, bytes)| bytes).sum::<usize>() + self.cache_bytes
    }

    /// Negative where there is room to spare.
    pub(super) fn excess(&self) -> i128 {
        self.peak() as i128 - self.limit as i128
    }

    /// What it holds of the model.
    pub(crate) fn holdings(&self) -> String {
        let Stage { has_tower, layers, has_head } = &self.stage;
        let layers = match layers.len() {
            _ if self.seat.stages == 1 => return "the whole model".into(),
            0 => "no layer".into(),
            1 => format!("layer {}", layers.start),
            _ => format!("layers {} to {}", layers.start, layers.end - 1),
        };
        let (tower, head) = (has_tower.then_some("vision tower"), has_head.then_some("output head"));
        Vec::from_iter([tower, Some(&layers), head].into_iter().flatten()).join(", ")
    }
}

impl Plan {
    /// The rank with the least room to spare.
    fn tightest(&self) -> (usize, &Budget) {
        self.budgets.iter().enumerate().max_by_key(|(_, budget)| budget.excess()).expect("there is always a rank")
    }

    pub(super) fn excess(&self) -> i128 {
        self.tightest().1.excess()
    }

    pub(crate) fn fits(&self) -> bool {
        self.excess() <= 0
    }

    /// The largest of any rank.
    pub(crate) fn peak(&self) -> usize {
        self.budgets.iter().map(Budget::peak).max().unwrap_or(0)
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
        let (rank, budget) = self.tightest();
        let [peak, limit] = [budget.peak(), budget.limit].map(|bytes| human_bytes(bytes as u64));
        let is_limited = settings.train.memory_limit.as_ref().is_some_and(|own| own.bytes == budget.limit);
        let generates = budget.generation_bytes > 0;
        let remedies = [
            (budget.seat.lanes > 1, "set train.parallel = \"pipeline\""),
            (budget.seat.stages > 1, "add a machine"),
            (self.quantization == Quantization::None, "set model.quantize = \"nf4\""),
            (settings.train.recompute == When::Never, "set train.recompute = \"auto\""),
            (generates && settings.generate.max_new_tokens.is_some(), "lower generate.max_new_tokens"),
            (true, "use smaller images, a lower lora.rank or a smaller model"),
            (true, if is_limited { "or raise train.memory_limit" } else { "or free some memory" }),
        ];
        let remedies: Vec<_> = remedies.iter().filter(|(applies, _)| *applies).map(|(_, remedy)| *remedy).collect();
        let (subject, free) = match self.budgets.len() {
            1 => ("the run".into(), "this machine has free"),
            _ => (format!("rank {rank}"), "its machine has free for it"),
        };
        let (bound, remedies) = (if is_limited { "train.memory_limit is" } else { free }, remedies.join("; "));
        let text = format!("{subject} needs at least {peak}, and {bound} {limit}:\n{self}To fit, {remedies}");
        (!self.fits()).then_some(text)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Execution { batch_tokens, recomputed_layers } = self.execution;
        let weights = if self.quantization == Quantization::Nf4 { "in NF4" } else { "as stored" };
        let packing =
            if batch_tokens == 0 { "no packing".into() } else { format!("up to {batch_tokens} tokens a pass") };
        for (rank, budget) in self.budgets.iter().enumerate() {
            if self.budgets.len() > 1 {
                writeln!(out, "rank {rank}: {}", budget.holdings())?;
            }
            for (purpose, bytes) in budget.purposes().into_iter().chain([("peak".into(), budget.peak())]) {
                writeln!(out, "  {purpose:<24}{:>12}", human_bytes(bytes as u64))?;
            }
            let recomputed = recomputed_layers.min(budget.stage.layers.len());
            writeln!(out, "  with weights {weights}, {packing}, and {recomputed} layers recomputed")?;
        }
        Ok(())
    }
}
