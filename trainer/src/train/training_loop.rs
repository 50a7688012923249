//! The run as rank 0 leads it, from top to bottom: steps, validations, checkpoints and the adapter.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use vlft_models::Lora;
use vlft_ops::Stopped;
use vlft_weights::export::Lora as StoredLora;
use vlft_weights::files;

use super::profile::Profiler;
use super::worker::{Passes, Worker};
use super::{Outcome, ranking};
use crate::config::Select;
use crate::hardware::memory;
use crate::inputs::adapter;
use crate::inputs::metadata::AdapterMetadata;
use crate::report::progress::Progress;
use crate::report::serving::{Names, Route};
use crate::report::{self, Page, Status};
use crate::run::score::Scores;
use crate::run::{self, Event, MERGED, Metrics, Output, RunCheckpoint, State, Validation, adapter_files, predictions};

pub(super) struct Leader {
    pub(super) worker: Worker,
    pub(super) state: State,
    pub(super) resumed: Option<RunCheckpoint>,
    pub(super) output: Output,
    pub(super) metadata: AdapterMetadata,
    pub(super) page: Page,
    pub(super) lora: Lora,
    pub(super) trainable_parameters: usize,
    pub(super) profiler: Option<Profiler>,
    /// The adapter and the optimizer are those of a whole step, and have given no value that is not finite.
    pub(super) is_sound: bool,
}

impl Leader {
    pub(super) fn run(mut self) -> Result<Outcome> {
        let mut metrics = self.begin()?;
        let error = match self.train_to_end(&mut metrics).and_then(|()| self.worker.peaks()) {
            Ok(peaks) => return self.finish(&mut metrics, peaks),
            // Such as a vanished image, a GPU that has run out of memory, or a rank that has gone.
            Err(error) => error,
        };
        let was_asked_to_stop = error.is::<Stopped>() && !self.worker.runner.group.has_fault();
        let checkpoint = self.is_sound.then(|| self.rescue(&metrics));
        self.page.update(&metrics, Status::Stopped);
        match checkpoint {
            Some(checkpoint) if was_asked_to_stop => return Ok(Outcome::Stopped { checkpoint: checkpoint? }),
            Some(Ok(checkpoint)) => log::info!("saved {}; go on with --resume", checkpoint.display()),
            // The first error is the one to report.
            Some(Err(_)) => log::info!("{}. Once the cause is fixed, go on with --resume", self.what_is_kept()),
            None => {}
        }
        Err(error)
    }

    fn begin(&mut self) -> Result<Metrics> {
        if let Some(saved) = &self.resumed {
            let history = saved.metrics()?;
            self.output.set_aside_after(self.state.step)?;
            let metrics = self.output.begin(&self.state, history)?;
            if self.state.step == self.worker.schedule.steps || ranking::has_stalled(&metrics, &self.state.config.train)
            {
                log::info!("no step is left to take, so the run's settings for its steps stand");
                self.state.config = self.state.config.with_hyperparameters_of(&saved.state.config);
                self.page.config = self.state.config.clone();
            }
            self.output.write_config(&self.state.config)?;
            return Ok(metrics);
        }
        self.output.clear()?;
        let mut metrics = self.output.begin(&self.state, String::new())?;
        self.output.write_config(&self.state.config)?;
        let trainable_parameters = self.trainable_parameters;
        let parameters = self.worker.runner.model.schema().parameters() + trainable_parameters;
        metrics.log(Event::Start { parameters, trainable_parameters, device: self.worker.runner.engine.name() })?;
        Ok(metrics)
    }

    fn train_to_end(&mut self, metrics: &mut Metrics) -> Result<()> {
        let first = self.state.step;
        let mut progress = Progress::new(self.state.step, self.worker.schedule.steps);
        loop {
            self.page.update(metrics, Status::Running);
            self.validate_if_due(metrics, &progress)?;
            if self.worker.schedule.saves_after(self.state.step)
                || self.worker.schedule.evaluates_after(self.state.step)
            {
                progress.aside(|| self.prune_checkpoints(metrics))?;
                self.page.update(metrics, Status::Running);
            }
            if self.state.step == self.worker.schedule.steps {
                return Ok(());
            }
            if ranking::has_stalled(metrics, &self.state.config.train) {
                progress.aside(|| log::info!("stopping early, as the validation has not improved (train.patience)"));
                return Ok(());
            }
            if self.state.step == first {
                progress.aside(|| self.output.set_adapter_aside())?;
            }
            self.step(metrics, &mut progress)?;
            if self.worker.schedule.saves_after(self.state.step) {
                self.save(metrics)?;
            }
            if self.state.step == self.worker.schedule.trial_steps() {
                progress.aside(|| self.warn_of_idle_targets())?;
            }
        }
    }

    fn finish(&mut self, metrics: &mut Metrics, mut peaks: Vec<usize>) -> Result<Outcome> {
        let selected = self.selected_checkpoint(metrics)?;
        let config = &self.state.config;
        let step = selected.as_ref().map_or(self.state.step, |&(step, _)| step);
        let validations: Vec<_> = metrics.validations().cloned().collect();
        let adapter = self.output.write_adapter(|folder| {
            let model = &self.worker.runner.model;
            let weights =
                selected.map_or_else(|| self.lora.adapter(), |(_, checkpoint)| adapter::read(model, &checkpoint))?;
            adapter_files::write(&weights, model, &config.model.id, &self.metadata, folder)?;
            let card = report::model_card(config, folder, self.worker.train.len(), step, &validations)?;
            files::write(&folder.join(adapter_files::CARD), card.as_bytes())
        })?;
        self.output.remove_cache()?;
        let names = Names { model: &config.model.id, adapter: &adapter, merged: &adapter.with_file_name(MERGED) };
        let serving = Route::new(&StoredLora::open(&adapter)?, names, None)?.to_string();
        peaks[0] = memory::peak(&self.worker.runner.engine)?;
        let peak_memory_bytes = peaks.iter().copied().max().unwrap_or(0);
        metrics
            .log(Event::End { peak_memory_bytes, rank_peak_memory_bytes: Some(peaks).filter(|all| all.len() > 1) })?;
        self.page.update(metrics, Status::Finished(step));
        Ok(Outcome::Finished { report: self.output.report(), adapter, step, validations, serving })
    }

    fn step(&mut self, metrics: &mut Metrics, progress: &mut Progress) -> Result<()> {
        self.profiler.iter().for_each(Profiler::start_step);
        let started = Instant::now();
        let done = self.state.step;
        let Passes { totals, gradients, flops } = self.worker.passes(done)?;
        self.is_sound = false;

        let step = done + 1;
        let loss = totals.mean_loss();
        let learning_rate = self.worker.schedule.learning_rate(done);
        ensure!(
            loss.is_finite(),
            self.diverged(&format!(
                "the loss of step {step} ({}) is {loss}{}",
                self.places(),
                totals.diverged_rank_suffix()
            ))
        );
        let grad_norm = self.worker.update(done, gradients)?;
        let gradient_is = || format!("step {step}'s ({}) gradient is {grad_norm}", self.places());
        ensure!(grad_norm.is_finite(), self.diverged(&gradient_is()));
        ensure!(
            self.worker.optimizer.parameters_are_finite()?,
            self.diverged(&format!("step {step} overflowed the adapter"))
        );

        (self.state.step, self.is_sound) = (step, true);
        let tokens = totals.tokens;
        let supervised_tokens = totals.supervised_tokens;
        let seconds = started.elapsed().as_secs_f64();
        progress.step(step, loss, tokens, seconds);
        let flops = Some(flops).filter(|&flops| flops > 0);
        metrics.log(Event::Step { step, loss, grad_norm, learning_rate, tokens, supervised_tokens, seconds, flops })?;
        self.profiler.as_mut().map_or(Ok(()), |profiler| profiler.finish_step(step, seconds))
    }

    /// A checkpoint is saved before its step's validation, so a resumed run may still owe one.
    fn validate_if_due(&mut self, metrics: &mut Metrics, progress: &Progress) -> Result<()> {
        let step = self.state.step;
        let is_due = !self.worker.validation.is_empty() && self.worker.schedule.evaluates_after(step);
        if !is_due || metrics.has_validated(step) {
            return Ok(());
        }
        let loss = self.worker.measure(|share| progress.working("validating", share))?;
        self.is_sound = loss.is_finite();
        ensure!(self.is_sound, self.diverged(&format!("the validation loss at step {step} is {loss}")));
        let scores = self.worker.schedule.generates_after(step).then(|| self.score(progress)).transpose()?;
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
    fn prune_checkpoints(&self, metrics: &Metrics) -> Result<()> {
        let train = &self.state.config.train;
        let mut ranked = ranking::best_first(metrics, train).into_iter();
        let best = ranked.find(|&step| self.output.checkpoint_folder(step).exists());
        self.output.prune(train.keep_checkpoints, best)
    }

    /// The checkpoint that the run should end with, unless that is the adapter as it stands.
    fn selected_checkpoint(&self, metrics: &Metrics) -> Result<Option<(usize, PathBuf)>> {
        let train = &self.state.config.train;
        let ranked = if train.selection() == Select::Last { Vec::new() } else { ranking::best_first(metrics, train) };
        for step in ranked.into_iter().take_while(|&step| step != self.state.step) {
            match RunCheckpoint::open(&self.output.checkpoint_folder(step))? {
                Ok(saved) => {
                    log::info!("the adapter is that of step {step}, whose validation was the best");
                    return Ok(Some((step, saved.folder)));
                }
                Err(damage) => log::warn!("passing over step {step}, which validated better: {damage:#}"),
            }
        }
        Ok(None)
    }

    /// Where the examples of the step in hand are from.
    fn places(&self) -> String {
        let examples = self.worker.sampler.examples(self.state.step).into_iter();
        Vec::from_iter(examples.map(|index| self.worker.train.examples[index].place.as_str())).join(", ")
    }

    /// Names the groups of targets that nothing in the data has reached.
    fn warn_of_idle_targets(&self) -> Result<()> {
        for (group, parameters) in self.worker.runner.model.parameter_groups(&self.lora) {
            if !self.worker.optimizer.has_had_gradient(&parameters)? {
                log::warn!(
                    "{group} has had no gradient in {} steps, and so learns nothing; remove it, or see with \
                     `vlft check --show 1` that the examples have what it works on, such as images",
                    self.state.step
                );
            }
        }
        Ok(())
    }

    fn what_is_kept(&self) -> String {
        match run::checkpoints(&self.state.config.train.output_dir).first() {
            Some((_, folder)) => format!("The last checkpoint is {}", folder.display()),
            None => "No checkpoint had been saved".to_owned(),
        }
    }

    fn diverged(&self, symptom: &str) -> String {
        let remedy = if self.state.step == 0 {
            "the model's weights may be damaged, or train.learning_rate far too high"
        } else {
            "lower train.learning_rate"
        };
        format!("stopped at a non-finite value: {symptom}; {remedy}. {}", self.what_is_kept())
    }

    /// Saves when memory may be short: on a GPU that shares it, the abandoned step's would still be taken.
    fn rescue(&self, metrics: &Metrics) -> Result<PathBuf> {
        if self.worker.runner.group.ranks() > 1 {
            // The launcher may kill this rank before it can say more.
            log::info!("{}. Saving step {}", self.what_is_kept(), self.state.step);
        }
        self.worker.runner.engine.trim()?;
        self.save(metrics)
    }

    fn save(&self, metrics: &Metrics) -> Result<PathBuf> {
        let checkpoint = self.output.checkpoint_folder(self.state.step);
        // One that is there holds this very step: later ones were set aside, and an earlier run's deleted.
        if !checkpoint.exists() {
            run::write_whole(&checkpoint, |folder| {
                let model = &self.worker.runner.model;
                let id = &self.state.config.model.id;
                adapter_files::write(&self.lora.adapter()?, model, id, &self.metadata, folder)?;
                self.state.clone().write(folder, &self.worker.optimizer.state()?, metrics.history())
            })?;
        }
        Ok(checkpoint)
    }
}
