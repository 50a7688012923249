//! What a run shows its user. This file writes report.html, a self-contained page without scripts.

mod card;
mod chart;
pub(crate) mod progress;
mod samples;
pub(crate) mod serving;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Value, context};
use serde::Serialize;
use vlft_data::{Dataset, Example};
use vlft_weights::{files, human_bytes};

use crate::config::Kind;
use crate::resolve::ResolvedConfig;
use crate::run::score::percent;
use crate::run::{Event, Metrics, StepMetrics, Validation, predictions};
pub(crate) use card::model_card;
use chart::Chart;
use samples::Sample;

/// How many held-out examples the page shows.
const SAMPLES: usize = 12;
/// While a run goes on, the page is not rewritten more often than this.
const MIN_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) enum Status {
    Running,
    Stopped,
    /// With the step that the adapter is from.
    Finished(usize),
}

pub(crate) struct Page {
    path: PathBuf,
    steps: usize,
    /// The name and bytes of each part of the memory plan.
    memory: Vec<(String, usize)>,
    /// The held-out examples that are shown.
    examples: Vec<Arc<Example>>,
    /// By the example's place in the data file.
    thumbnails: HashMap<String, Option<String>>,
    last_update: Option<Instant>,
    has_failed: bool,
}

/// A line of the table of scores, with a value for each validation.
#[derive(Serialize)]
struct ScoreRow {
    name: String,
    /// It is the accuracy of a single JSON field.
    is_field: bool,
    values: Vec<String>,
}

impl Page {
    pub(crate) fn new(path: PathBuf, steps: usize, memory: Vec<(String, usize)>, held_out: &Dataset) -> Self {
        let examples = held_out.examples.iter().take(SAMPLES).cloned().collect();
        Self { path, steps, memory, examples, thumbnails: HashMap::new(), last_update: None, has_failed: false }
    }

    /// A failure to write the page is only a warning, as it is no reason to end a run.
    pub(crate) fn update(&mut self, config: &ResolvedConfig, metrics: &Metrics, status: Status) {
        if matches!(status, Status::Running) && self.last_update.is_some_and(|then| then.elapsed() < MIN_INTERVAL) {
            return;
        }
        let written = self.render(config, metrics, status).and_then(|page| files::write(&self.path, page.as_bytes()));
        if let Some(error) = written.as_ref().err().filter(|_| !self.has_failed) {
            log::warn!("cannot update the report: {error:#}");
        }
        self.last_update = Some(Instant::now());
        self.has_failed = written.is_err();
    }

    fn render(&mut self, config: &ResolvedConfig, metrics: &Metrics, status: Status) -> Result<String> {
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
                self.steps,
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

        let (status, last_step) = match status {
            Status::Running => ("running", usize::MAX),
            Status::Stopped => ("stopped", usize::MAX),
            Status::Finished(step) => ("finished", step),
        };
        let validations = || metrics.validations().filter(|validation| validation.step <= last_step);
        let scored = first_and_last(validations().filter(|validation| validation.scores.is_some()));
        let headlines = scored.iter().flat_map(|validation| &validation.scores).map(|scores| scores.headline());
        let seconds = steps.iter().fold(0.0, |sum, step| sum + step.seconds);
        let planned = self.memory.iter().map(|(_, bytes)| bytes).sum::<usize>();
        let memory = self.memory.iter().map(|(name, bytes)| (name, human_bytes(*bytes as u64), 100 * bytes / planned));
        let settings = config.flattened().into_iter().filter(|(_, value)| !value.is_null());
        let settings = settings.map(|(key, value)| match value.as_str().filter(|_| Kind::of(&key).is_path()) {
            Some(path) => (key, without_folders(path).into()),
            None => (key, value),
        });
        let variables = context! {
            name => config.train.output_dir.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            model => without_folders(&config.model.id).to_owned(),
            status,
            device => device.to_owned(),
            step => steps.len(),
            steps => self.steps,
            time => indicatif::FormattedDuration(Duration::from_secs_f64(seconds)).to_string(),
            losses => list(first_and_last(validations()).iter().map(|validation| format!("{:.3}", validation.loss))),
            headlines => list(headlines.map(|(name, score)| (name, percent(score)))),
            scored => list(&scored),
            scores => list(score_rows(&scored)),
            charts => list(charts),
            memory => list(memory),
            planned => human_bytes(planned as u64),
            peak => Value::from(Serde(peak)),
            settings => list(settings.map(|(key, value)| (key, value.to_string()))),
            samples => list(self.samples(&config.train.output_dir, &scored)),
        };
        let mut environment = Environment::new();
        environment.set_auto_escape_callback(|_| AutoEscape::Html);
        Ok(environment.render_str(include_str!("report.html"), variables)?)
    }

    /// The answers of the last of `validations`, each with the answer of the validation before it.
    fn samples(&mut self, output: &Path, validations: &[&Validation]) -> Vec<Sample> {
        let files = validations.iter().rev().map(|validation| predictions::of_step(output, validation.step));
        let mut answers = files.map(|path| predictions::read(&path).unwrap_or_default());
        let last = answers.next().unwrap_or_default();
        let first = answers.next().unwrap_or_default();
        let samples = self.examples.iter().filter_map(|example| {
            let answer = last.iter().find(|answer| answer.place == example.place)?;
            let before = first.iter().find(|answer| answer.place == example.place);
            let thumbnail = || samples::thumbnail(example.images.first()?).ok();
            let image = self.thumbnails.entry(example.place.clone()).or_insert_with(thumbnail);
            Some(Sample::new(answer, before, image.clone()))
        });
        samples.collect()
    }
}

/// The report is meant to be shared, so it shows only the last part of an absolute path. A hub id stays whole.
fn without_folders(path: &str) -> &str {
    if Path::new(path).is_absolute() { file_name(path) } else { path }
}

fn file_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

fn list(items: impl IntoIterator<Item = impl Serialize>) -> Value {
    Value::from(Serde(Vec::from_iter(items)))
}

/// A single item is returned once.
fn first_and_last<T>(mut items: impl Iterator<Item = T>) -> Vec<T> {
    items.next().into_iter().chain(items.last()).collect()
}

fn score_rows(validations: &[&Validation]) -> Vec<ScoreRow> {
    let mut rows: Vec<ScoreRow> = Vec::new();
    for (column, scores) in validations.iter().flat_map(|validation| &validation.scores).enumerate() {
        let totals = scores.totals().into_iter().map(|(name, score)| (name, false, score));
        let fields = scores.fields.iter().map(|(name, &score)| (name.as_str(), true, score));
        for (name, is_field, score) in totals.chain(fields) {
            let row = rows.iter().position(|row| row.name == name && row.is_field == is_field).unwrap_or_else(|| {
                rows.push(ScoreRow { name: name.to_owned(), is_field, values: vec![String::new(); validations.len()] });
                rows.len() - 1
            });
            rows[row].values[column] = percent(score);
        }
    }
    rows
}
