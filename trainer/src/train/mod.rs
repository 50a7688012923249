//! The training run, from top to bottom.

mod outcome;
mod ranking;
mod setup;
mod validation;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Result, ensure};
use vlft_data::{Dataset, random};
use vlft_kernels::Cpu;
use vlft_models::Lora;
use vlft_ops::Stopped;
use vlft_weights::files;

use crate::optimizer::Optimizer;
use crate::output::{self, Event, Metrics, Output, Saved, State};
use crate::progress::Progress;
use crate::report::{self, Page, Status};
use crate::step::{Runner, Step};
use crate::timetable::Timetable;
use crate::watch::Watch;
use crate::{adapter, export, memory};
pub use outcome::Outcome;

/// What to do about a run that is already in the output folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Start {
    /// Fail if there is one.
    Fresh,
    /// Replace it.
    Overwrite,
    /// Go on from its newest checkpoint, or from the beginning if it has none.
    Resume,
    /// Go on from this checkpoint.
    ResumeFrom(PathBuf),
}

/// A run that has been checked and loaded. It has changed nothing in its output folder yet.
pub struct Trainer {
    state: State,
    resumed: Option<Saved>,
    output: Output,
    timetable: Timetable,
    train: Dataset,
    validation: Dataset,
    runner: Runner,
    packaging: vlft_weights::Packaging,
    page: Page,
    lora: Lora,
    optimizer: Optimizer,
    trainable_parameters: usize,
    stop: Arc<AtomicBool>,
    /// The adapter and the optimizer are those of a whole step, and have given no value that is not finite.
    is_sound: bool,
}

impl Trainer {
    /// Setting this flag makes [`Trainer::run`] abandon the step in hand, save a checkpoint and return.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    pub fn run(mut self) -> Result<Outcome> {
        let _watch = Watch::start(&self.runner.engine, self.stop_flag())?;
        let mut metrics = self.begin()?;
        let Err(error) = self.train_to_end(&mut metrics) else { return self.finish(&mut metrics) };
        // Such as a vanished image, or a GPU that has run out of memory.
        let checkpoint = self.is_sound.then(|| self.rescue(&metrics));
        self.page.update(&metrics, Status::Stopped);
        match checkpoint {
            Some(checkpoint) if error.is::<Stopped>() => return Ok(Outcome::Stopped { checkpoint: checkpoint? }),
            Some(Ok(checkpoint)) => log::info!("saved {}; go on with --resume", checkpoint.display()),
            // The first error is the one to report.
            Some(Err(_)) => log::info!("{}. Once the cause is mended, go on with --resume", self.what_is_kept()),
            None => {}
        }
        Err(error)
    }

    fn begin(&self) -> Result<Metrics> {
        if let Some(saved) = &self.resumed {
            let history = saved.metrics()?;
            self.output.set_aside_after(self.state.step)?;
            return self.output.begin(&self.state, history);
        }
        self.output.clear()?;
        let mut metrics = self.output.begin(&self.state, String::new())?;
        let trainable_parameters = self.trainable_parameters;
        let parameters = self.runner.model.schema().parameters() + trainable_parameters;
        metrics.log(Event::Start { parameters, trainable_parameters, device: self.runner.engine.name() })?;
        Ok(metrics)
    }

    fn train_to_end(&mut self, metrics: &mut Metrics) -> Result<()> {
        let (first, mut progress) = (self.state.step, Progress::new(self.state.step, self.timetable.steps));
        loop {
            self.page.update(metrics, Status::Running);
            self.validate_if_due(metrics, &progress)?;
            if self.timetable.saves_after(self.state.step) || self.timetable.evaluates_after(self.state.step) {
                progress.aside(|| self.prune_checkpoints(metrics))?;
                self.page.update(metrics, Status::Running);
            }
            if self.state.step == self.timetable.steps {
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
            if self.timetable.saves_after(self.state.step) {
                self.save(metrics)?;
            }
            if self.state.step == self.timetable.trial_steps() {
                progress.aside(|| self.warn_of_idle_targets())?;
            }
        }
    }

    fn finish(&mut self, metrics: &mut Metrics) -> Result<Outcome> {
        let (selected, config) = (self.selected_checkpoint(metrics)?, &self.state.config);
        let step = selected.as_ref().map_or(self.state.step, |&(step, _)| step);
        let validations: Vec<_> = metrics.validations().cloned().collect();
        let card = report::model_card(config, self.train.len(), step, &validations)?;
        let adapter = self.output.write_adapter(|folder| {
            files::write(&folder.join(adapter::CARD), card.as_bytes())?;
            selected.map_or_else(|| self.write_adapter(folder), |(_, checkpoint)| adapter::copy(&checkpoint, folder))
        })?;
        self.output.remove_cache()?;
        let serving = export::serving_advice(&config.model.id, &adapter)?;
        metrics.log(Event::End { peak_memory_bytes: memory::peak(&self.runner.engine)? })?;
        self.page.update(metrics, Status::Finished(step));
        Ok(Outcome::Finished { report: self.output.report(), adapter, step, validations, serving })
    }

    fn step(&mut self, metrics: &mut Metrics, progress: &mut Progress) -> Result<()> {
        let (started, done, config) = (Instant::now(), self.state.step, &self.state.config);
        let flops_before = Cpu::flops_done();
        let examples = |done| self.timetable.examples(done).iter().map(|&index| &*self.train.examples[index]).collect();
        let dropout_key = random::hash(&[random::key(config.train.seed, "dropout"), done as u64]);
        let work = Step {
            examples: examples(done),
            upcoming: examples(done + 1),
            recurs: self.timetable.has_later_epoch(done),
            dropout_key: (config.lora.dropout > 0.0).then_some(dropout_key),
        };
        let totals = self.runner.accumulate(&work)?;
        self.is_sound = false;

        let (step, loss, learning_rate) = (done + 1, totals.mean_loss(), self.timetable.learning_rate(done));
        let places = || Vec::from_iter(work.examples.iter().map(|example| example.place.as_str())).join(", ");
        ensure!(loss.is_finite(), self.diverged(&format!("the loss of step {step} ({}) is {loss}", places())));
        let grad_norm = self.optimizer.update(&self.optimizer.take_gradients()?, learning_rate)?;
        ensure!(grad_norm.is_finite(), self.diverged(&format!("step {step}'s ({}) gradient is {grad_norm}", places())));
        ensure!(self.optimizer.parameters_are_finite()?, self.diverged(&format!("step {step} overflowed the adapter")));

        (self.state.step, self.is_sound) = (step, true);
        let (tokens, supervised_tokens, seconds) =
            (totals.tokens, totals.supervised_tokens, started.elapsed().as_secs_f64());
        progress.step(step, loss, tokens, seconds);
        let flops = Some(Cpu::flops_done() - flops_before).filter(|&flops| flops > 0);
        metrics.log(Event::Step { step, loss, grad_norm, learning_rate, tokens, supervised_tokens, seconds, flops })
    }

    /// Names the groups of targets that nothing in the data has reached.
    fn warn_of_idle_targets(&self) -> Result<()> {
        for (group, parameters) in self.runner.model.parameter_groups(&self.lora) {
            if !self.optimizer.has_had_gradient(&parameters)? {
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
        match output::checkpoints(&self.state.config.train.output_dir).first() {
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
        self.runner.engine.trim()?;
        self.save(metrics)
    }

    fn save(&self, metrics: &Metrics) -> Result<PathBuf> {
        let checkpoint = self.output.checkpoint_folder(self.state.step);
        // One that is there holds this very step: later ones were set aside, and an earlier run's deleted.
        if !checkpoint.exists() {
            output::write_whole(&checkpoint, |folder| {
                self.write_adapter(folder)?;
                self.state.clone().write(folder, &self.optimizer.state()?, metrics.history())
            })?;
        }
        Ok(checkpoint)
    }

    fn write_adapter(&self, folder: &Path) -> Result<()> {
        adapter::write(&self.lora.adapter()?, &self.runner.model, &self.packaging, &self.state, folder)
    }
}
