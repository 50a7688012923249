//! A run's report.html.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{Value, context};
use vlft_data::{Dataset, Example};
use vlft_weights::human_bytes;

use super::acceptance::Acceptance;
use super::chart::Chart;
use super::examples::Card;
use super::page::{self, list, shareable, without_folders};
use super::pictures::Pictures;
use super::score_table::score_rows;
use crate::inputs::sampler::Sampler;
use crate::resolve::ResolvedConfig;
use crate::run::{Event, Metrics, StepMetrics, Validation, predictions};
use crate::scoring::{Calibration, percent};

/// How many of the training examples the page shows.
const HIGHEST_LOSSES: usize = 10;
/// While a run goes on, the page is not rewritten more often than this.
const MIN_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) enum Status {
    Running,
    Stopped,
    /// With the step that the adapter is from.
    Finished(usize),
}

pub(crate) struct RunReport {
    path: PathBuf,
    sampler: Sampler,
    /// The name and bytes of each part of the memory plan.
    memory: Vec<(String, usize)>,
    train: Vec<Arc<Example>>,
    held_out: Vec<Arc<Example>>,
    pictures: Pictures,
    last_update: Option<Instant>,
    has_failed: bool,
}

impl RunReport {
    pub(crate) fn new(
        path: PathBuf,
        config: &ResolvedConfig,
        memory: Vec<(String, usize)>,
        train: &Dataset,
        held_out: &Dataset,
    ) -> Self {
        Self {
            path,
            sampler: Sampler::new(config, train.len()),
            memory,
            train: train.examples.clone(),
            held_out: held_out.examples.clone(),
            pictures: Pictures::default(),
            last_update: None,
            has_failed: false,
        }
    }

    /// A failure to write the page is only a warning, as it is no reason to end a run.
    pub(crate) fn update(&mut self, config: &ResolvedConfig, metrics: &Metrics, status: Status) {
        if matches!(status, Status::Running) && self.last_update.is_some_and(|then| then.elapsed() < MIN_INTERVAL) {
            return;
        }
        let written = self.write(config, metrics, status);
        if let Some(error) = written.as_ref().err().filter(|_| !self.has_failed) {
            log::warn!("cannot update the report: {error:#}");
        }
        self.last_update = Some(Instant::now());
        self.has_failed = written.is_err();
    }

    fn write(&mut self, config: &ResolvedConfig, metrics: &Metrics, status: Status) -> Result<()> {
        let mut steps = Vec::new();
        let mut device = "";
        let mut peak = None;
        for event in metrics.events() {
            match event {
                Event::Start { device: name, .. } => device = name,
                Event::Step(step) => steps.push(step),
                Event::Eval(_) => {}
                Event::End { peak_memory_bytes, .. } => peak = Some(human_bytes(*peak_memory_bytes as u64)),
            }
        }
        let chart = |title, value: fn(&StepMetrics) -> f64, dots| {
            Chart::new(
                title,
                self.sampler.steps,
                &Vec::from_iter(steps.iter().map(|step| [step.step as f64, value(step)])),
                dots,
            )
        };
        let held_out =
            Vec::from_iter(metrics.validations().map(|validation| [validation.step as f64, validation.loss]));
        let charts = [
            chart("Loss", |step| step.loss, &held_out[..]),
            chart("Learning rate", |step| step.learning_rate, &[]),
            chart("Tokens a second", StepMetrics::tokens_per_second, &[]),
        ];

        let suspects = if let Status::Finished(_) = status { self.highest_losses(&steps) } else { Vec::new() };
        let (status, last_step) = match status {
            Status::Running => ("running", usize::MAX),
            Status::Stopped => ("stopped", usize::MAX),
            Status::Finished(step) => ("finished", step),
        };
        let validations = || metrics.validations().filter(|validation| validation.step <= last_step);
        let scored = first_and_last(validations().filter(|validation| validation.scores.is_some()));
        let headlines = scored.iter().flat_map(|validation| &validation.scores).map(|scores| scores.headline());
        let planned = self.memory.iter().map(|(_, bytes)| bytes).sum::<usize>();
        let memory = self.memory.iter().map(|(name, bytes)| (name, human_bytes(*bytes as u64), 100 * bytes / planned));
        let settings = config.flattened().into_iter().filter(|(_, value)| !value.is_null());
        let settings = settings.map(|(key, value)| (key.clone(), shareable(&key, value)));
        let mut answers =
            scored.iter().rev().map(|scored| predictions::read_step(&config.train.output_dir, scored.step));
        let [last, first] = [(); 2].map(|()| answers.next().unwrap_or_default());
        let calibration = Calibration::fit(&last);
        let column =
            |scored: &&Validation| if scored.step == 0 { "before".into() } else { format!("step {}", scored.step) };
        let columns = Vec::from_iter(scored.iter().map(column));
        let variables = context! {
            name => config.train.output_dir.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            subtitle => format!("{} on {device}", without_folders(&config.model.id)),
            status,
            step => steps.len(),
            steps => self.sampler.steps,
            time => indicatif::FormattedDuration(Duration::from_secs_f64(metrics.step_seconds())).to_string(),
            losses => list(first_and_last(validations()).iter().map(|validation| format!("{:.3}", validation.loss))),
            headlines => list(headlines.map(|(name, score)| (name, percent(score)))),
            columns => list(&columns),
            answers => scored.last().and_then(|scored| scored.scores.as_ref()).map_or(0, |scores| scores.answers),
            scores => list(score_rows(&Vec::from_iter(scored.iter().flat_map(|scored| &scored.scores)))),
            acceptance => Value::from(Serde(Acceptance::new("% right", calibration.judge(&last), &calibration))),
            charts => list(charts),
            memory => list(memory),
            planned => human_bytes(planned as u64),
            peak => Value::from(Serde(peak)),
            settings => list(settings.map(|(key, value)| (key, value.to_string()))),
        };
        let cards = Card::worst_first(&self.held_out, &last, &first);
        let when = scored
            .last()
            .filter(|scored| scored.step > 0)
            .map_or("before training".into(), |scored| format!("at step {}", scored.step));
        page::write(&self.path, &mut self.pictures, |page| {
            page.add("run.html", variables)?;
            page.add_list(
                "Held-out examples",
                &format!("The answers {when}, the worst first."),
                cards.into_iter().map(Ok),
            )?;
            let suspects = suspects.iter().map(|&(index, loss)| Card::of_loss(&self.train[index], loss));
            let note = "By the loss when each was last trained on. Check these for wrong labels.";
            page.add_list("Training examples with the highest loss", note, suspects)
        })
    }

    /// The examples' indices, with their losses.
    fn highest_losses(&self, steps: &[&StepMetrics]) -> Vec<(usize, f32)> {
        let mut by_example = BTreeMap::new();
        for StepMetrics { step, example_losses, .. } in steps {
            by_example.extend(self.sampler.examples(step - 1).into_iter().zip(example_losses.iter().copied()));
        }
        let mut latest = Vec::from_iter(by_example);
        latest.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        latest.truncate(HIGHEST_LOSSES);
        latest
    }
}

/// A single item is returned once.
fn first_and_last<T>(mut items: impl Iterator<Item = T>) -> Vec<T> {
    items.next().into_iter().chain(items.last()).collect()
}
