//! The training loop, which rank 0 runs: steps, validations, checkpoints, early stopping and the final adapter.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use vlft_models::Lora;
use vlft_ops::Stopped;
use vlft_weights::export::Lora as StoredLora;
use vlft_weights::files;

use super::profile::Profiler;
use super::worker::{StepResult, Worker};
use super::{Diverged, Outcome};
use crate::config::Select;
use crate::hardware::memory;
use crate::inputs::adapter;
use crate::inputs::metadata::AdapterMetadata;
use crate::report::progress::Progress;
use crate::report::serving::{Names, Route};
use crate::report::{self, RunReport, Status};
use crate::run::{
    self, Event, MERGED, Metrics, Output, RunCheckpoint, State, StepMetrics, Validation, adapter_files, drafts,
    predictions,
};
use crate::scoring::{Calibration, Scores};

pub(super) struct Leader {
    pub(super) worker: Worker,
    pub(super) state: State,
    pub(super) resumed: Option<RunCheckpoint>,
    pub(super) output: Output,
    pub(super) metadata: AdapterMetadata,
    pub(super) page: RunReport,
    pub(super) lora: Lora,
    pub(super) trainable_parameters: usize,
    pub(super) profiler: Option<Profiler>,
    /// False in a sweep, whose runs all start from the same model.
    pub(super) validates_start: bool,
    /// False in the middle of an update, and after a non-finite loss or gradient: that state is not worth a checkpoint.
    pub(super) can_save: bool,
}

impl Leader {
    pub(super) fn run(mut self) -> Result<Outcome> {
        let mut metrics = self.begin()?;
        let error = match self.train_to_end(&mut metrics).and_then(|()| self.worker.peak_memory()) {
            Ok(peaks) => return self.finish(&mut metrics, peaks),
            // A stop signal, or a failure such as a missing image, a GPU out of memory or a lost rank.
            Err(error) => error,
        };
        let was_asked_to_stop = error.is::<Stopped>() && !self.worker.runner.group.has_fault();
        let checkpoint = self.can_save.then(|| self.save_after_error(&metrics));
        self.page.update(&self.state.config, &metrics, Status::Stopped);
        match checkpoint {
            Some(checkpoint) if was_asked_to_stop => return Ok(Outcome::Stopped { checkpoint: checkpoint? }),
            Some(Ok(checkpoint)) => log::info!("saved {}; continue with --resume", checkpoint.display()),
            // A failure to save must not hide the error that ended the run.
            Some(Err(_)) => {
                log::info!("{}. Once the cause is fixed, continue with --resume", self.last_checkpoint_note())
            }
            None => {}
        }
        Err(error)
    }

    /// Makes the output folder that of this run at its first step, or at the step that it resumes from.
    fn begin(&mut self) -> Result<Metrics> {
        let saved_metrics = self.resumed.as_ref().map(RunCheckpoint::metrics).transpose()?.unwrap_or_default();
        match self.resumed {
            Some(_) => self.output.set_aside_after(self.state.step)?,
            None => self.output.clear()?,
        }
        self.output.clean_up()?;
        let mut metrics = Metrics::create(&self.output.folder, saved_metrics, self.state.compared_from)?;
        let is_over = self.state.step == self.worker.schedule.steps || self.should_stop_early(&metrics);
        if let Some(checkpoint) = self.resumed.as_ref().filter(|_| is_over) {
            log::info!("no step is left to take, so the run keeps the hyperparameters that it was trained with");
            self.state.config = self.state.config.with_hyperparameters_of(&checkpoint.state.config);
        }
        self.output.write_config(&self.state.config)?;
        if self.resumed.is_none() {
            let trainable_parameters = self.trainable_parameters;
            let parameters = self.worker.runner.model.schema().parameters() + trainable_parameters;
            metrics.log(Event::Start { parameters, trainable_parameters, device: self.worker.runner.engine.name() })?;
        }
        Ok(metrics)
    }

    fn train_to_end(&mut self, metrics: &mut Metrics) -> Result<()> {
        let first_step = self.state.step;
        let mut progress = Progress::new(first_step, self.worker.schedule.steps);
        loop {
            let done = self.state.step;
            self.page.update(&self.state.config, metrics, Status::Running);
            self.validate_if_due(metrics, &progress)?;
            if self.worker.schedule.saves_after(done) || self.worker.schedule.evaluates_after(done) {
                progress.suspend(|| self.prune_checkpoints(metrics))?;
                self.page.update(&self.state.config, metrics, Status::Running);
            }
            if done == self.worker.schedule.steps {
                return Ok(());
            }
            if self.should_stop_early(metrics) {
                progress.suspend(|| log::info!("stopping early, as the validation has not improved (train.patience)"));
                return Ok(());
            }
            if done == first_step {
                progress.suspend(|| self.output.set_adapter_aside())?;
            }
            self.step(metrics, &mut progress)?;
            if self.worker.schedule.saves_after(done + 1) {
                self.save(metrics)?;
            }
            if done + 1 == self.worker.schedule.gradient_check_step() {
                progress.suspend(|| self.warn_of_targets_without_gradient())?;
            }
        }
    }

    /// Writes the final adapter with its model card. `peaks` has each rank's peak memory.
    fn finish(&mut self, metrics: &mut Metrics, mut peaks: Vec<usize>) -> Result<Outcome> {
        let best = self.best_checkpoint(metrics)?;
        let config = &self.state.config;
        let step = best.as_ref().map_or(self.state.step, |best| best.state.step);
        let validations: Vec<_> = metrics.validations().cloned().collect();
        let is_scored = validations.iter().any(|validation| validation.step == step && validation.scores.is_some());
        let held_out = if is_scored { predictions::read_step(&config.train.output_dir, step) } else { Vec::new() };
        let confidence = self.metadata.calibration.insert(Calibration::fit(&held_out)).describe();
        let adapter = self.output.write_adapter(|folder| {
            let model = &self.worker.runner.model;
            let weights = best.map_or_else(|| self.lora.adapter(), |best| adapter::read(model, &best.folder))?;
            adapter_files::write(&weights, model, &config.model.id, &self.metadata, folder)?;
            let card = report::model_card(config, &self.metadata, folder, self.worker.train.len(), step, &validations)?;
            files::write(&folder.join(adapter_files::CARD), card.as_bytes())
        })?;
        self.output.remove_caches()?;
        if let Err(error) = drafts::write(&config.train.output_dir, &self.worker.train, &self.worker.runner.processor) {
            log::warn!("answers will take longer without drafts: {error:#}");
        }
        let names = Names { model: &config.model.id, adapter: &adapter, merged: &adapter.with_file_name(MERGED) };
        let serving = Route::new(&StoredLora::open(&adapter)?, names, None)?.to_string();
        // Writing the adapter may have raised rank 0's peak.
        peaks[0] = memory::peak(&self.worker.runner.engine)?;
        let peak_memory_bytes = peaks.iter().copied().max().unwrap_or(0);
        metrics.log(Event::End {
            adapter_step: Some(step),
            peak_memory_bytes,
            rank_peak_memory_bytes: (peaks.len() > 1).then_some(peaks),
        })?;
        self.page.update(config, metrics, Status::Finished(step));
        let seconds = metrics.step_seconds();
        Ok(Outcome::Finished { report: self.output.report(), adapter, step, seconds, validations, confidence, serving })
    }

    fn step(&mut self, metrics: &mut Metrics, progress: &mut Progress) -> Result<()> {
        self.profiler.iter().for_each(Profiler::start_step);
        let started = Instant::now();
        let done = self.state.step;
        let step = done + 1;
        let StepResult { mut totals, gradients, flops } = self.worker.forward_backward(done)?;

        self.can_save = false;
        let gradient_squares = self.worker.update(done, gradients)?;
        let parameter_squares = self.worker.optimizer.parameter_squares()?;
        // The only time that a step waits for a GPU.
        let squares = totals.read(&self.worker.runner.engine, [&gradient_squares, &parameter_squares])?;
        let [grad_norm, parameter_norm] = squares.map(f64::sqrt);
        let loss = totals.mean_loss();
        let rank = totals.diverged_rank_suffix();
        ensure!(loss.is_finite(), self.divergence(&format!("the loss of {} is {loss}{rank}", self.describe_step())));
        let symptom = || format!("the gradient norm of {} is {grad_norm}", self.describe_step());
        ensure!(grad_norm.is_finite(), self.divergence(&symptom()));
        ensure!(parameter_norm.is_finite(), self.divergence(&format!("step {step} overflowed the adapter's weights")));
        self.state.step = step;
        self.can_save = true;

        let seconds = started.elapsed().as_secs_f64();
        let measured = StepMetrics {
            step,
            loss,
            grad_norm,
            learning_rate: self.worker.schedule.learning_rate(done),
            tokens: totals.tokens,
            supervised_tokens: totals.supervised_tokens(),
            seconds,
            flops: (flops > 0).then_some(flops),
            example_losses: totals.example_losses(),
        };
        progress.step(&measured);
        metrics.log(Event::Step(measured))?;
        self.profiler.as_mut().map_or(Ok(()), |profiler| profiler.finish_step(step, seconds))
    }

    /// A checkpoint is saved before its step's validation, so a resumed run may have to validate first.
    fn validate_if_due(&mut self, metrics: &mut Metrics, progress: &Progress) -> Result<()> {
        let step = self.state.step;
        let is_due = !self.worker.validation.is_empty() && self.worker.schedule.evaluates_after(step);
        if !is_due || (step == 0 && !self.validates_start) || metrics.has_validated(step) {
            return Ok(());
        }
        let loss = self.worker.validation_loss(|share| progress.show_task("validating", share))?;
        self.can_save = loss.is_finite();
        ensure!(self.can_save, self.divergence(&format!("the validation loss at step {step} is {loss}")));
        let scores = self.worker.schedule.generates_after(step).then(|| self.score(progress)).transpose()?;
        let validation = Validation { step, loss, scores };
        progress.validated(&validation);
        metrics.log(Event::Eval(validation))?;

        let is_best =
            self.state.config.train.selection() != Select::Last && self.best_first(metrics).first() == Some(&step);
        if is_best || self.should_stop_early(metrics) {
            self.save(metrics)?;
        }
        Ok(())
    }

    fn score(&mut self, progress: &Progress) -> Result<Scores> {
        let answers = self.worker.generate_answers(|share| progress.show_task("answering", share))?;
        predictions::write_step(&self.state.config.train.output_dir, self.state.step, &answers)?;
        Ok(Scores::of(&answers))
    }

    /// The validated steps after step 0, best first by `train.select`. Of equals, the earlier step comes first.
    fn best_first(&self, metrics: &Metrics) -> Vec<usize> {
        let accuracy = |validation: &Validation| match (self.state.config.train.selection(), &validation.scores) {
            (Select::Accuracy, Some(scores)) => scores.headline().1,
            _ => 0.0,
        };
        let mut ranked: Vec<_> = metrics.validations().filter(|validation| validation.step > 0).collect();
        ranked.sort_by(|a, b| accuracy(b).total_cmp(&accuracy(a)).then(a.loss.total_cmp(&b.loss)));
        ranked.into_iter().map(|validation| validation.step).collect()
    }

    /// Whether `train.patience` validations have followed the best one.
    fn should_stop_early(&self, metrics: &Metrics) -> bool {
        self.state.config.train.patience.is_some_and(|patience| {
            let since = |&best: &usize| metrics.validations().filter(|validation| validation.step > best).count();
            self.best_first(metrics).first().map_or(0, since) >= patience
        })
    }

    /// Keeps the newest checkpoints, and the best.
    fn prune_checkpoints(&self, metrics: &Metrics) -> Result<()> {
        let best = self.best_first(metrics).into_iter().find(|&step| self.output.checkpoint_folder(step).exists());
        self.output.prune(self.state.config.train.keep_checkpoints, best)
    }

    /// The checkpoint that `train.select` chooses as the result. None if it chooses the current adapter.
    fn best_checkpoint(&self, metrics: &Metrics) -> Result<Option<RunCheckpoint>> {
        let selects_last = self.state.config.train.selection() == Select::Last;
        for step in self.best_first(metrics).into_iter().take_while(|&step| !selects_last && step != self.state.step) {
            match RunCheckpoint::open(&self.output.checkpoint_folder(step))? {
                Ok(checkpoint) => {
                    log::info!("the adapter is that of step {step}, whose validation was the best");
                    return Ok(Some(checkpoint));
                }
                Err(damage) => log::warn!("step {step} validated better, but its checkpoint is unusable: {damage:#}"),
            }
        }
        Ok(None)
    }

    /// The current step, with the file and line of each of its examples.
    fn describe_step(&self) -> String {
        let examples = self.worker.sampler.examples(self.state.step).into_iter();
        let places = Vec::from_iter(examples.map(|index| self.worker.train.examples[index].place.as_str()));
        format!("step {} ({})", self.state.step + 1, places.join(", "))
    }

    fn warn_of_targets_without_gradient(&self) -> Result<()> {
        for (group, parameters) in self.worker.runner.model.parameter_groups(&self.lora) {
            if !self.worker.optimizer.has_had_gradient(&parameters)? {
                log::warn!(
                    "{group} has had no gradient in {} steps, and so learns nothing; remove it, or check with \
                     `vlft check --show 1` that the examples have its input, such as images",
                    self.state.step
                );
            }
        }
        Ok(())
    }

    fn last_checkpoint_note(&self) -> String {
        match run::checkpoints(&self.state.config.train.output_dir).first() {
            Some((_, folder)) => format!("The last checkpoint is {}", folder.display()),
            None => "No checkpoint had been saved".to_owned(),
        }
    }

    fn divergence(&self, symptom: &str) -> Diverged {
        let remedy = if self.state.step == 0 {
            "the model's weights may be damaged, or train.learning_rate far too high"
        } else {
            "lower train.learning_rate"
        };
        Diverged(format!("stopped at a non-finite value: {symptom}; {remedy}. {}", self.last_checkpoint_note()))
    }

    /// Releases the abandoned step's GPU memory first: with unified memory, saving might otherwise run out.
    fn save_after_error(&self, metrics: &Metrics) -> Result<PathBuf> {
        if self.worker.runner.group.ranks() > 1 {
            // The launcher may kill this rank before it can say more.
            log::info!("{}. Saving step {}", self.last_checkpoint_note(), self.state.step);
        }
        self.worker.runner.engine.trim()?;
        self.save(metrics)
    }

    fn save(&self, metrics: &Metrics) -> Result<PathBuf> {
        let checkpoint = self.output.checkpoint_folder(self.state.step);
        // An existing folder holds this very step: `begin` set later checkpoints aside, and deleted an earlier run's.
        if !checkpoint.exists() {
            run::write_atomically(&checkpoint, |folder| {
                let model = &self.worker.runner.model;
                adapter_files::write(
                    &self.lora.adapter()?,
                    model,
                    &self.state.config.model.id,
                    &self.metadata,
                    folder,
                )?;
                self.state.clone().write(folder, &self.worker.optimizer.state()?, metrics.text())
            })?;
        }
        Ok(checkpoint)
    }
}
