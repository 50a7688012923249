//! Trains every combination of some keys' values in one process, and ranks the runs.

mod grid;
mod ranking;
mod trial;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use vlft_ops::Stopped;

use crate::config::{Config, When};
use crate::distributed::ProcessGroup;
use crate::run::resume::Start;
use crate::run::{self, Output};
use crate::runtime::ModelCache;
use crate::train::{Diverged, Outcome, Trainer};
use grid::Grid;
pub use ranking::Ranking;
use trial::{Trial, describe};

/// A sweep whose configs have all been checked.
pub struct Sweep {
    trials: Vec<Trial>,
    output: Output,
    /// The shared features' folder, unless the user has named one. It is deleted at the end.
    own_cache: Option<PathBuf>,
    overwrites: bool,
    group: ProcessGroup,
    is_between_runs: Arc<AtomicBool>,
}

impl Sweep {
    /// `overrides` are as for [`Config::load`], and each of `tries` is `section.key=[A,B,...]`. Runs that an earlier
    /// sweep has begun or finished are taken up, unless it `overwrites` them.
    pub fn new(path: &Path, overrides: &[String], tries: &[String], overwrites: bool) -> Result<Self> {
        let grid = Grid::parse(tries)?;
        let but_seed = grid.combinations[0].iter().filter(|text| !text.starts_with("train.seed=")).cloned();
        let first = Config::load_trying(path, overrides, &Vec::from_iter(but_seed))?;
        let settings = first.settings();
        let is_split = settings.data.validation.is_none();
        ensure!(
            !is_split || settings.data.validation_split > 0.0,
            "a sweep ranks its runs on held-out examples; set data.validation, or data.validation_split above 0"
        );
        ensure!(
            !(is_split && grid.has("data.train")),
            "each data.train would hold out other examples; name those to rank the runs on in data.validation"
        );
        ensure!(
            !(grid.has("train.epochs") && settings.train.max_steps.is_some()),
            "train.max_steps overrides train.epochs, so trying that changes nothing; add --set train.max_steps="
        );
        ensure!(
            settings.train.generate != When::Never || !grid.keys.iter().any(|key| key.starts_with("generate.")),
            "with train.generate = false, trying a key of [generate] changes nothing; add --set train.generate=auto"
        );
        let folder = run::sweep_folder(&settings.train.output_dir);
        let own_cache = settings.train.feature_cache.is_none().then(|| run::cache_folder(&folder, 0));
        // Every seed is scored on the examples that the config's own holds out.
        let split_seed =
            (is_split && grid.has("train.seed")).then(|| format!("data.split_seed={}", settings.split_seed()));
        let overrides = Vec::from_iter(overrides.iter().cloned().chain(split_seed));

        let mut trials = Vec::<Trial>::new();
        for tried in &grid.combinations {
            let config = Config::load_trying(path, &overrides, tried)?;
            let trial = Trial::new(config, &grid.keys, &folder, own_cache.as_deref())?;
            if trials.iter().all(|earlier| earlier.folder() != trial.folder()) {
                trials.push(trial);
            }
        }
        let output = Output::lock(&folder)?;
        trials.iter().filter(|trial| !overwrites && trial.is_begun()).try_for_each(Trial::ensure_unchanged)?;
        let is_between_runs = Arc::new(AtomicBool::new(true));
        Ok(Self { trials, output, own_cache, overwrites, group: ProcessGroup::alone(), is_between_runs })
    }

    /// Setting this flag makes the current run save a checkpoint, and [`Sweep::run`] return.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.group.stop_flag()
    }

    /// This flag is set while there is nothing to save.
    pub fn is_between_runs(&self) -> Arc<AtomicBool> {
        self.is_between_runs.clone()
    }

    /// A run that fails is listed, and the others go on. Only the first ends the sweep: its fault is likely that of all.
    pub fn run(self) -> Result<Ranking> {
        let cache = ModelCache::default();
        let mut ranking = Ranking::new(self.output.report(), self.trials.len());
        let mut held_out = None;
        for (trial, number) in self.trials.iter().zip(1..) {
            let name = format!("run {number} of {} ({})", self.trials.len(), describe(&trial.values));
            log::info!("{name}");
            match self.train(trial, &cache, &mut held_out) {
                Ok(Outcome::Finished { step, seconds, validations, .. }) => {
                    let validation = validations.into_iter().find(|validation| validation.step == step);
                    ranking.add(trial, validation.with_context(|| format!("{name} has no held-out example"))?, seconds);
                }
                Ok(Outcome::Stopped { .. }) => break,
                Err(error) if error.is::<Stopped>() => break,
                Err(error) if number == 1 && !error.is::<Diverged>() => return Err(error.context(name)),
                Err(error) => {
                    log::warn!("{name}: {error:#}");
                    ranking.add_failure(trial, &error);
                }
            }
            ranking.write_page(false);
        }
        if ranking.is_complete() {
            self.own_cache.iter().try_for_each(|folder| run::remove_shared_cache(folder))?;
        } else {
            ranking.write_page(true);
        }
        Ok(ranking)
    }

    /// `held_out` is the digest of the first run's held-out examples, once that has been set up.
    fn train(&self, trial: &Trial, cache: &ModelCache, held_out: &mut Option<blake3::Hash>) -> Result<Outcome> {
        ensure!(!self.stop_flag().load(Ordering::SeqCst), Stopped);
        let start = if trial.is_begun() && !self.overwrites { Start::Resume } else { Start::Overwrite };
        let trainer = Trainer::in_sweep(&self.group, &trial.config, start, cache)?;
        if self.overwrites && held_out.is_none() {
            // Not before the first run has loaded, and not later, so that a stopped sweep leaves no old run to resume.
            self.trials[1..].iter().filter(|other| other.is_begun()).try_for_each(Trial::clear)?;
        }
        let digest = trainer.held_out_digest()?;
        ensure!(
            *held_out.get_or_insert(digest) == digest,
            "it holds out other images or answers than the first run, so it cannot be ranked with that; name \
             examples in data.validation that every run can use, and that none is trained on"
        );
        trial.record_keys()?;
        self.is_between_runs.store(false, Ordering::SeqCst);
        let outcome = trainer.run();
        self.is_between_runs.store(true, Ordering::SeqCst);
        outcome
    }
}
