//! Measures the adapter on the held-out examples as the run goes, and acts on the result.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::leader::Leader;
use super::ranking;
use crate::config::Select;
use crate::output::{Event, Metrics, Saved, Validation, predictions};
use crate::progress::Progress;
use crate::score::Scores;

impl Leader {
    /// A checkpoint is saved before its step's validation, so a resumed run may still owe one.
    pub(super) fn validate_if_due(&mut self, metrics: &mut Metrics, progress: &Progress) -> Result<()> {
        let step = self.state.step;
        let is_due = !self.worker.validation.is_empty() && self.worker.timetable.evaluates_after(step);
        if !is_due || metrics.has_validated(step) {
            return Ok(());
        }
        let loss = self.worker.measure(|share| progress.working("validating", share))?;
        self.is_sound = loss.is_finite();
        ensure!(self.is_sound, self.diverged(&format!("the validation loss at step {step} is {loss}")));
        let scores = self.worker.timetable.generates_after(step).then(|| self.score(progress)).transpose()?;
        let validation = Validation { step, loss, scores };
        progress.validated(&validation);
        metrics.log(Event::Eval(validation))?;

        let train = &self.state.config.train;
        let is_wanted = train.selection() != Select::Last && ranking::best_first(metrics, train).first() == Some(&step);
        if is_wanted || ranking::has_stalled(metrics, train) {
            self.save(metrics)?;
        }
        Ok(())
    }

    fn score(&mut self, progress: &Progress) -> Result<Scores> {
        let answers = self.worker.answer(|share| progress.working("answering", share))?;
        predictions::write(&predictions::of_step(&self.state.config.train.output_dir, self.state.step), &answers)?;
        Ok(Scores::of(&answers))
    }

    /// Keeps the newest checkpoints, and the best.
    pub(super) fn prune_checkpoints(&self, metrics: &Metrics) -> Result<()> {
        let train = &self.state.config.train;
        let mut ranked = ranking::best_first(metrics, train).into_iter();
        let best = ranked.find(|&step| self.output.checkpoint_folder(step).exists());
        self.output.prune(train.keep_checkpoints, best)
    }

    /// The checkpoint that the run should end with, unless that is the adapter as it stands.
    pub(super) fn selected_checkpoint(&self, metrics: &Metrics) -> Result<Option<(usize, PathBuf)>> {
        let train = &self.state.config.train;
        let ranked = if train.selection() == Select::Last { Vec::new() } else { ranking::best_first(metrics, train) };
        for step in ranked.into_iter().take_while(|&step| step != self.state.step) {
            match Saved::open(&self.output.checkpoint_folder(step))? {
                Ok(saved) => {
                    log::info!("the adapter is that of step {step}, whose validation was the best");
                    return Ok(Some((step, saved.folder)));
                }
                Err(damage) => log::warn!("passing over step {step}, which validated better: {damage:#}"),
            }
        }
        Ok(None)
    }
}
