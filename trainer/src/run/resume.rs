//! Finds the checkpoint to resume from, and checks that the run has not changed since it was saved.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use vlft_data::Dataset;

use crate::config::{Scope, Settings};
use crate::plan::Execution;
use crate::run::{self, RunCheckpoint, State};

/// What to do about a run that is already in the output folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Start {
    /// Fail if there is one.
    Fresh,
    /// Replace it.
    Overwrite,
    /// Continue from its newest checkpoint, or from the beginning if it has none.
    Resume,
    /// Continue from this checkpoint.
    ResumeFrom(PathBuf),
}

/// The checkpoint to resume from, if any. Fails if starting the run would destroy another run, or one of its inputs.
pub(crate) fn find_checkpoint(settings: &Settings, start: Start) -> Result<Option<RunCheckpoint>> {
    let output = &settings.train.output_dir;
    let checkpoint = match start {
        Start::Fresh if run::holds_a_run(output) => {
            bail!("{} already holds a run; continue it with --resume, or replace it with --overwrite", output.display())
        }
        Start::Fresh | Start::Overwrite => None,
        Start::Resume => newest(output)?,
        Start::ResumeFrom(folder) => Some(named(&folder, output)?),
    };
    let id = &settings.model.id;
    ensure!(
        !run::is_merge_of_run(id.as_ref(), output),
        "this run would move {id}, which model.id names; set a new train.output_dir"
    );
    if let Some(adapter) = settings.lora.init_from.as_ref().filter(|_| checkpoint.is_none()) {
        ensure!(
            !run::is_part_of_run(adapter, output),
            "starting this run would delete {}, which lora.init_from names; set a new train.output_dir",
            adapter.display()
        );
    }
    Ok(checkpoint)
}

/// The newest undamaged checkpoint in `output`, if it has any.
fn newest(output: &Path) -> Result<Option<RunCheckpoint>> {
    let checkpoints = run::checkpoints(output);
    for (_, folder) in &checkpoints {
        match RunCheckpoint::open(folder)? {
            Ok(checkpoint) => return Ok(Some(checkpoint)),
            Err(damage) => log::warn!("skipping {}, which is damaged: {damage:#}", folder.display()),
        }
    }
    let place = output.display();
    ensure!(checkpoints.is_empty(), "every checkpoint in {place} is damaged; use --overwrite to start again");
    ensure!(
        !run::has_adapter(output),
        "{place} has a finished adapter but no checkpoint to resume from; use --overwrite to replace it"
    );
    log::info!("{place} has no checkpoint yet; starting from the beginning");
    Ok(None)
}

fn named(folder: &Path, output: &Path) -> Result<RunCheckpoint> {
    let place = folder.display();
    let checkpoint = RunCheckpoint::open(folder)?.with_context(|| {
        format!("{place} is not a complete checkpoint; name a folder such as OUTPUT/checkpoints/step-10")
    })?;
    ensure!(
        run::is_part_of_run(folder, output) || !run::holds_a_run(output),
        "{} holds a run, and {place} belongs to another; set a new train.output_dir",
        output.display()
    );
    Ok(checkpoint)
}

/// The checkpoint's packing and recomputation, unless the settings or ranks that they were planned for have changed.
pub(crate) fn saved_execution(saved: &State, settings: &Settings, ranks: usize) -> Option<Execution> {
    let inputs = |Settings { train, .. }: &Settings| (train.packing, train.recompute, train.parallel);
    (inputs(&saved.config) == inputs(settings) && saved.ranks == ranks).then_some(saved.execution)
}

/// Lists what has changed since the checkpoint: as an error if the run cannot continue, and otherwise as a warning.
/// A sweep's run is ranked by its validations, so there the held-out examples must not change either.
pub(crate) fn check_changes(checkpoint: &RunCheckpoint, new: &State, steps: usize, is_in_sweep: bool) -> Result<()> {
    let old = &checkpoint.state;
    let contents = [
        (old.identity.model != new.identity.model, "model.id: the model's weights or settings differ"),
        (old.identity.targets != new.identity.targets, "lora.targets, lora.vision_targets: other weights are adapted"),
        (old.identity.train != new.identity.train, "data.train: the training data differs in text, images or order"),
        (
            old.config.train.step_examples() != new.config.train.step_examples(),
            "train.batch_size, train.gradient_accumulation: a step has another number of examples",
        ),
    ];
    let mut fatal =
        Vec::from_iter(contents.into_iter().filter(|&(differs, _)| differs).map(|(_, text)| text.to_owned()));
    let mut harmless = Vec::new();
    for ((key, before), (_, now)) in old.config.as_text().zip(new.config.as_text()).filter(|(old, new)| old != new) {
        let list = if Scope::of(&key) == Scope::Run { &mut fatal } else { &mut harmless };
        list.push(format!("{key} was {before} and is now {now}"));
    }
    if old.identity.validation != new.identity.validation {
        let list = if is_in_sweep { &mut fatal } else { &mut harmless };
        list.push("the validation data differs, so earlier validation losses are not comparable".into());
    }
    if old.ranks != new.ranks {
        let change = format!("the number of ranks was {} and is now {}", old.ranks, new.ranks);
        harmless.push(change + ", which changes the rounding");
    } else if old.execution != new.execution {
        harmless.push("packing or recomputation differs, which changes the rounding".into());
    }
    let folder = checkpoint.folder.display();
    let starting_point = if is_in_sweep { "" } else { ", and lora.init_from to this checkpoint" };
    ensure!(
        fatal.is_empty(),
        "cannot resume from {folder}, since the run has changed:{}\nUndo that; or start again with --overwrite; or set \
         a new train.output_dir{starting_point}",
        Dataset::list(&[fatal, harmless].concat())
    );
    if !harmless.is_empty() {
        log::warn!("resuming with changes since {folder}:{}", Dataset::list(&harmless));
    }
    ensure!(old.step <= steps, "{folder} is at step {}, but the run now has {steps}; raise train.max_steps", old.step);
    log::info!("resuming from {folder}");
    Ok(())
}
