//! Adds an adapter to a checkpoint, shard by shard, in memory that does not grow with either.

mod base;
mod companions;
mod inference;
mod placement;
mod plan;
mod rewrite;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde::Serialize;

use crate::adapter::stored::Lora;
use crate::files::MODEL_CONFIG;
use crate::tensors::{SafetensorsFile, TensorWriter};
use crate::{Catalog, Quantization, Staging, byte_progress};
use base::Base;
pub use inference::{ImageSize, InferenceFiles};
use placement::Changes;
pub use plan::MergeFormat;
use plan::{Job, OutputFormat, Plan};
use rewrite::{Rewriter, Tally};

/// An unchanged tensor is copied in pieces of this size, so that it is never resident whole.
const COPY_BYTES: usize = 1 << 25;
/// The allocator keeps what each thread has freed, so without a limit memory would grow with the number of cores.
const MAX_THREADS: usize = 8;

pub struct Merge<'a> {
    /// Must have no fatal fault.
    pub model: &'a Catalog,
    pub adapter: &'a Lora,
    pub out: &'a Path,
    /// By default the base's format if vlft can write that, and else bf16.
    pub format: Option<MergeFormat>,
    /// What the base is rounded to before the update is added.
    pub rounding: Quantization,
    pub inference: &'a InferenceFiles,
    /// Setting this flag makes the merge fail soon.
    pub stop: &'a AtomicBool,
}

#[derive(Debug, Serialize)]
pub struct Merged {
    pub bytes: u64,
    pub adapted_weights: usize,
    /// The formats that the adapted weights were written in.
    pub formats: BTreeSet<String>,
    /// Whether the update was added to the weights rounded to NF4.
    pub on_nf4: bool,
    /// The share of the update `d` in the change `c` that rounding leaves: `c·d / d·d`. None if the update is zero.
    pub survived: Option<f64>,
    /// The rounding error in the adapted weights, relative to the update: `|c - d| / |d|`.
    pub noise: Option<f64>,
}

impl Merge<'_> {
    pub fn run(&self) -> Result<Merged> {
        let threads = rayon::current_num_threads().min(MAX_THREADS);
        rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| self.write())
    }

    fn write(&self) -> Result<Merged> {
        let mut base = Base::new(self.model)?;
        let folder = &self.model.folder;
        let through_nf4 = self.rounding == Quantization::Nf4;
        let mut changes = match_adapter(self.adapter, &base, folder)?;
        let format = OutputFormat::choose(&base, &changes, self.format, through_nf4)?;
        if format.is_new_format() {
            base.stack_experts().with_context(|| folder.display().to_string())?;
            changes = match_adapter(self.adapter, &base, folder)?;
        }
        let plan = Plan::new(&base, changes, format, through_nf4);

        let staging = Staging::create(self.out)?;
        staging.ensure_room(plan.bytes())?;
        let not_copied = companions::copy(folder, &plan, &staging)?;
        self.inference.write(&staging)?;
        let bar = byte_progress("merging", plan.bytes());
        let mut tally = Tally::default();
        for jobs in plan.jobs.chunk_by(|a, b| a.weight.shard == b.weight.shard) {
            tally = tally + self.write_shard(jobs, &staging, &bar)?;
        }
        companions::write_index(folder, &plan, &staging)?;
        companions::write_config(folder, &plan, self.inference, &staging)?;
        staging.publish(MODEL_CONFIG)?;
        if !not_copied.is_empty() {
            log::info!("not copied from the model's folder: {}", not_copied.join(", "));
        }

        let adapted = plan.jobs.iter().filter(|job| !job.changes.patches.is_empty());
        let share = |sum: f64| (tally.update > 0.0).then(|| sum / tally.update);
        Ok(Merged {
            adapted_weights: adapted.clone().count(),
            formats: adapted.filter_map(|job| Some(job.rewrite.as_ref()?.encoding.name())).collect(),
            bytes: plan.bytes(),
            survived: share(tally.kept),
            noise: share(tally.error).map(f64::sqrt),
            on_nf4: through_nf4,
        })
    }

    fn write_shard(&self, jobs: &[Job], staging: &Staging, bar: &ProgressBar) -> Result<Tally> {
        let shard = &*jobs[0].weight.shard;
        // Loaders read the header's `format`: older mlx-vlm transposes the convolutions unless it says "mlx".
        let mut metadata = SafetensorsFile::open(&self.model.folder.join(shard))?.metadata;
        metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
        let writer =
            TensorWriter::create(&staging.path(shard), jobs.iter().flat_map(Job::tensors).collect(), &metadata)?;
        let advance = |bytes: usize| {
            bar.inc(bytes as u64);
            ensure!(!self.stop.load(Ordering::Relaxed), "the merge was stopped, and has left nothing behind");
            Ok(())
        };
        for tensor in jobs.iter().filter(|job| job.rewrite.is_none()).flat_map(|job| &job.weight.tensors) {
            for start in (0..tensor.size()).step_by(COPY_BYTES) {
                let part = start..tensor.size().min(start + COPY_BYTES);
                tensor.bytes.populate(part.clone());
                writer.write(&tensor.name, start, &tensor.bytes[part.clone()])?;
                tensor.bytes.release(part.clone());
                advance(part.len())?;
            }
        }
        let mut rewriter = Rewriter::new(self.adapter);
        let mut sum = Tally::default();
        for batch in rewrite::batches(jobs) {
            let tally = rewriter.write(&batch, &writer)?;
            sum = sum + tally;
            advance(tally.bytes)?;
        }
        writer.finish().map(|()| sum)
    }
}

/// Fails unless each of the adapter's keys has a weight of its shape in the model. It reads only headers.
pub fn check_fit(adapter: &Lora, model: &Catalog) -> Result<()> {
    match_adapter(adapter, &Base::new(model)?, &model.folder).map(drop)
}

fn match_adapter(adapter: &Lora, base: &Base, model: &Path) -> Result<Vec<Changes>> {
    let path = adapter.path().display();
    placement::place(adapter, base).with_context(|| format!("{path} does not fit {}", model.display()))
}
