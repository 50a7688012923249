//! Finds the checkpoint to go on from, and holds it against the run as it is configured now.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use vlft_data::Dataset;

use crate::config::Scope;
use crate::run::{self, RunCheckpoint, State};

/// The newest whole checkpoint in `output`, if it has any.
pub(crate) fn newest(output: &Path) -> Result<Option<RunCheckpoint>> {
    let checkpoints = run::checkpoints(output);
    for (_, folder) in &checkpoints {
        match RunCheckpoint::open(folder)? {
            Ok(saved) => return Ok(Some(saved)),
            Err(damage) => log::warn!("passing over {}, which is damaged: {damage:#}", folder.display()),
        }
    }
    ensure!(
        checkpoints.is_empty(),
        "every checkpoint in {} is damaged; use --overwrite to start again",
        output.display()
    );
    ensure!(
        !run::has_adapter(output),
        "{} has a finished adapter but no checkpoint to go on from; use --overwrite to replace it",
        output.display()
    );
    log::info!("{} has no checkpoint yet; starting from the beginning", output.display());
    Ok(None)
}

pub(crate) fn named(folder: &Path, output: &Path) -> Result<RunCheckpoint> {
    let saved = RunCheckpoint::open(folder)?.with_context(|| {
        format!("{} is not a whole checkpoint; name a folder such as OUTPUT/checkpoints/step-10", folder.display())
    })?;
    ensure!(
        run::is_part_of_run(folder, output) || !run::holds_a_run(output),
        "{} holds a run, and {} belongs to another; set a new train.output_dir",
        output.display(),
        folder.display()
    );
    Ok(saved)
}

/// Says what has changed, and fails if the run cannot go on with it.
pub(crate) fn compare(saved: &RunCheckpoint, now: &State) -> Result<()> {
    let then = &saved.state;
    let mut fatal = Vec::new();
    let mut harmless = Vec::new();
    let contents = [
        (then.identity.model != now.identity.model, "model.id: the model's weights or settings differ"),
        (then.identity.targets != now.identity.targets, "lora.targets, lora.vision_targets: other weights are adapted"),
        (then.identity.train != now.identity.train, "data.train: the training data differs in text, images or order"),
        (
            then.config.train.step_examples() != now.config.train.step_examples(),
            "train.batch_size, train.gradient_accumulation: a step has another number of examples",
        ),
    ];
    fatal.extend(contents.into_iter().filter(|(differs, _)| *differs).map(|(_, text)| text.to_owned()));
    for ((key, old), (_, new)) in then.config.flattened().into_iter().zip(now.config.flattened()) {
        let [old, new] = [old, new].map(|value| if value.is_null() { "not set".into() } else { value.to_string() });
        if old != new {
            let list = if Scope::of(&key) == Scope::Run { &mut fatal } else { &mut harmless };
            list.push(format!("{key} was {old} and is now {new}"));
        }
    }
    if then.identity.validation != now.identity.validation {
        harmless.push("the validation data differs, so its earlier losses do not compare".into());
    }
    if then.ranks != now.ranks {
        harmless.push(format!(
            "the number of ranks was {} and is now {}, which changes the rounding",
            then.ranks, now.ranks
        ));
    } else if then.execution != now.execution {
        harmless.push("packing or recomputation differs, which changes the rounding".into());
    }
    let folder = saved.folder.display();
    if !fatal.is_empty() {
        bail!(
            "cannot resume from {folder}, since the run has changed:{}\nUndo that; or start again with --overwrite; or \
             set a new train.output_dir, and lora.init_from to this checkpoint",
            Dataset::list(&[fatal, harmless].concat())
        );
    }
    if !harmless.is_empty() {
        log::warn!("resuming with changes since {folder}:{}", Dataset::list(&harmless));
    }
    Ok(())
}
