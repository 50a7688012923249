//! A sweep's runs, best first, as JSON, as a table and as a page.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::FormattedDuration;
use serde::Serialize;
use serde_json::{Map, Value};

use super::trial::{Trial, as_text, describe};
use crate::config::as_toml;
use crate::report::shareable;
use crate::report::sweep::{SweepPage, SweepRow};
use crate::run::{self, Validation, predictions};
use crate::scoring::{Difference, Prediction, Scores, differences, percent, shared};
use crate::train::Diverged;

#[derive(Serialize)]
pub struct Ranking {
    /// By the main score, and then by the loss.
    runs: Vec<Ranked>,
    failed: Vec<Failed>,
    /// The number of combinations, with those that a stop has left.
    combinations: usize,
    /// The best run's, as TOML.
    config: Option<String>,
    report: PathBuf,
}

#[derive(Serialize)]
struct Ranked {
    values: Map<String, Value>,
    output_dir: PathBuf,
    /// The time in its steps.
    seconds: f64,
    loss: f64,
    #[serde(flatten)]
    scores: Option<Scores>,
    /// In the main score, from the best run to this one, on the same examples.
    against_best: Option<Difference>,
    #[serde(skip)]
    answers: Vec<Prediction>,
}

#[derive(Serialize)]
struct Failed {
    values: Map<String, Value>,
    error: String,
    has_diverged: bool,
}

impl Ranked {
    fn score(&self) -> f64 {
        self.scores.as_ref().map_or(0.0, |scores| scores.headline().1)
    }

    fn difference_from(&self, best: &Self) -> Option<Difference> {
        differences(&shared(&best.answers, &self.answers)).remove(&best.scores.as_ref()?.main_metric())
    }

    /// Under [`Ranking::score_columns`].
    fn score_cells(&self) -> Vec<String> {
        let time = FormattedDuration(Duration::from_secs_f64(self.seconds)).to_string();
        let difference = self.against_best.map_or(String::new(), |difference| {
            let [points, interval] = difference.in_points();
            format!("{points} ({interval}), {}", if difference.is_within_noise { "within noise" } else { "worse" })
        });
        let scores = self.scores.iter().flat_map(|scores| {
            let [count, interval] = scores.details(&scores.main_metric());
            [percent(self.score()), count, interval, difference.clone()]
        });
        scores.chain([format!("{:.4}", self.loss), time]).collect()
    }
}

impl Ranking {
    pub(super) fn new(report: PathBuf, combinations: usize) -> Self {
        Self { runs: Vec::new(), failed: Vec::new(), combinations, config: None, report }
    }

    /// `validation` is that of the run's adapter.
    pub(super) fn add(&mut self, trial: &Trial, Validation { step, loss, scores }: Validation, seconds: f64) {
        let output_dir = trial.folder().to_owned();
        let answers = if scores.is_some() { predictions::read_step(&output_dir, step) } else { Vec::new() };
        let run =
            Ranked { values: trial.values.clone(), output_dir, seconds, loss, scores, against_best: None, answers };
        let place = self.runs.partition_point(|other| (other.score(), -other.loss) >= (run.score(), -run.loss));
        self.runs.insert(place, run);
        let changed = if place == 0 { 1..self.runs.len() } else { place..place + 1 };
        for index in changed {
            self.runs[index].against_best = self.runs[index].difference_from(&self.runs[0]);
        }
        if place == 0 {
            self.config = Some(as_toml("The config of the sweep's best run.", &trial.keys));
        }
    }

    pub(super) fn add_failure(&mut self, trial: &Trial, error: &anyhow::Error) {
        let has_diverged = error.is::<Diverged>();
        self.failed.push(Failed { values: trial.values.clone(), error: format!("{error:#}"), has_diverged });
    }

    /// False after a stop.
    pub fn is_complete(&self) -> bool {
        self.runs.len() + self.failed.len() == self.combinations
    }

    /// Fails if a complete sweep has no best run, or lacks a result. That a run diverges is a result.
    pub fn ensure_success(&self) -> Result<()> {
        let failed = self.failed.iter().filter(|failed| !failed.has_diverged).count();
        ensure!(failed == 0, "runs that failed: {failed}; mend the causes above, and the same command adds them");
        ensure!(!self.runs.is_empty(), "every run has diverged; try a lower train.learning_rate");
        Ok(())
    }

    fn keys(&self) -> impl Iterator<Item = &str> {
        self.runs.iter().take(1).flat_map(|best| best.values.keys()).map(String::as_str)
    }

    fn score_columns(&self) -> Vec<&'static str> {
        let scores = self.runs.first().and_then(|best| best.scores.as_ref());
        let of_scores =
            scores.into_iter().flat_map(|scores| [scores.headline().0, "count", "95% interval", "against the best"]);
        of_scores.chain(["loss", "time in steps"]).collect()
    }

    /// A failure to write the page is only a warning, as it is no reason to end a sweep.
    pub(super) fn write_page(&self, is_stopped: bool) {
        let shown = |values: &Map<String, Value>| {
            Map::from_iter(values.iter().map(|(key, value)| (key.clone(), shareable(key, value.clone()))))
        };
        let row = |run: &Ranked| SweepRow {
            folder: run.output_dir.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            values: shown(&run.values).values().map(as_text).collect(),
            figures: run.score_cells(),
            range: (run.scores.as_ref().and_then(|scores| scores.interval(&scores.main_metric())))
                .map(|[low, high]| [low, run.score(), high]),
        };
        let failure = |Failed { values, has_diverged, .. }: &Failed| {
            format!("{}: {}", describe(&shown(values)), if *has_diverged { "diverged" } else { "failed" })
        };
        let page = SweepPage {
            status: if self.is_complete() {
                "finished"
            } else if is_stopped {
                "stopped"
            } else {
                "running"
            },
            combinations: self.combinations,
            keys: self.keys().collect(),
            columns: self.score_columns(),
            rows: self.runs.iter().map(row).collect(),
            failures: self.failed.iter().map(failure).collect(),
        };
        if let Err(error) = page.write(&self.report) {
            log::warn!("cannot update the report: {error:#}");
        }
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let header = Vec::from_iter(self.keys().chain(self.score_columns()).map(str::to_owned));
        let cells = |run: &Ranked| Vec::from_iter(run.values.values().map(as_text).chain(run.score_cells()));
        let table = Vec::from_iter([header].into_iter().chain(self.runs.iter().map(cells)));
        let width = |column: usize| table.iter().flat_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
        let widths = Vec::from_iter((0..table.iter().map(Vec::len).max().unwrap_or(0)).flat_map(width));
        for row in table.iter().filter(|_| !self.runs.is_empty()) {
            let padded = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
            writeln!(out, "{}", Vec::from_iter(padded).join("  ").trim_end())?;
        }
        for Failed { values, error, .. } in &self.failed {
            writeln!(out, "{}: {error}", describe(values))?;
        }
        write!(out, "report: {}", self.report.display())?;
        if !self.is_complete() {
            let done = self.runs.len() + self.failed.len();
            return write!(
                out,
                "\nstopped after {done} of {} runs; the same command, without --overwrite, goes on",
                self.combinations
            );
        }
        let Some((best, config)) = self.runs.first().zip(self.config.as_ref()) else { return Ok(()) };
        write!(out, "\nbest adapter: {}\n\n{}", run::adapter_folder(&best.output_dir).display(), config.trim_end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    /// By the sign test, 1 loss in 40 documents is noise, and 20 are not.
    #[test]
    fn runs_rank_by_their_score_before_their_loss_and_are_held_against_the_best() {
        let folder = tempfile::tempdir().unwrap();
        let mut ranking = Ranking::new(folder.path().join("report.html"), 4);
        for (rank, right, loss) in [(1, 10, 0.1), (2, 30, 0.9), (3, 29, 0.5), (4, 30, 0.8)] {
            let keys = ["model.id=a/b".into(), "data.train=c".into(), format!("lora.rank={rank}")];
            let config = Config::of_overrides(&keys).unwrap();
            let trial = Trial::new(config, &["lora.rank".into()], folder.path(), None).unwrap();
            let answers = Vec::from_iter((0..40).map(|number| Prediction {
                document: format!("{number}"),
                expected: "yes".into(),
                generated: if number < right { "yes" } else { "no" }.into(),
                ..Default::default()
            }));
            predictions::write_step(trial.folder(), 1, &answers).unwrap();
            ranking.add(&trial, Validation { step: 1, loss, scores: Some(Scores::of(&answers)) }, 0.0);
        }
        assert_eq!(Vec::from_iter(ranking.runs.iter().map(|run| run.values["lora.rank"].clone())), [4, 2, 3, 1]);
        let against = |run: &Ranked| run.against_best.map(|to| ((40.0 * to.difference).round(), to.is_within_noise));
        let expected = [None, Some((0.0, true)), Some((-1.0, true)), Some((-20.0, false))];
        assert_eq!(Vec::from_iter(ranking.runs.iter().map(against)), expected);
        assert!(ranking.to_string().ends_with("[lora]\nrank = 4"));
    }
}
