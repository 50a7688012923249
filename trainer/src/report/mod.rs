//! report.html: one page that needs nothing else, and holds no script.

mod card;
mod chart;
pub(crate) mod progress;
mod samples;
pub(crate) mod serving;
mod usage;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Value, context};
use vlft_data::Dataset;
use vlft_weights::{files, human_bytes};

use crate::config::Kind;
use crate::resolve::ResolvedConfig;
use crate::run::score::percent;
use crate::run::{Event, Metrics, Validation, predictions};
pub(crate) use card::model_card;
use chart::Chart;
use samples::Sample;

const SAMPLES: usize = 12;
const LEAST_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) enum Status {
    Running,
    Stopped,
    /// With the step that the adapter is from.
    Finished(usize),
}

pub(crate) struct Page {
    path: PathBuf,
    pub(crate) config: ResolvedConfig,
    steps: usize,
    /// The plan's bytes by purpose.
    memory: Vec<(String, usize)>,
    held_out: Dataset,
    /// By the example's place.
    thumbnails: HashMap<String, Option<String>>,
    written: Option<Instant>,
    has_failed: bool,
}

impl Page {
    pub(crate) fn new(
        path: PathBuf,
        config: &ResolvedConfig,
        steps: usize,
        memory: Vec<(String, usize)>,
        held_out: &Dataset,
    ) -> Self {
        let held_out = Dataset { examples: held_out.examples.iter().take(SAMPLES).cloned().collect() };
        let config = config.clone();
        let thumbnails = HashMap::new();
        Self { path, config, steps, memory, held_out, thumbnails, written: None, has_failed: false }
    }

    /// A page that cannot be written is no reason to end a run.
    pub(crate) fn update(&mut self, metrics: &Metrics, status: Status) {
        if matches!(status, Status::Running) && self.written.is_some_and(|then| then.elapsed() < LEAST_INTERVAL) {
            return;
        }
        let written = self.render(metrics, status).and_then(|page| files::write(&self.path, page.as_bytes()));
        if let Some(error) = written.as_ref().err().filter(|_| !self.has_failed) {
            log::warn!("the report is not current: {error:#}");
        }
        (self.written, self.has_failed) = (Some(Instant::now()), written.is_err());
    }

    fn render(&mut self, metrics: &Metrics, status: Status) -> Result<String> {
        let mut curves = [const { Vec::new() }; 3];
        let mut seconds_in_all = 0.0;
        let mut device = "";
        let mut peak = None;
        for event in metrics.events() {
            match event {
                &Event::Step { step, loss, learning_rate, tokens, seconds, .. } => {
                    let values = [loss, learning_rate, tokens as f64 / seconds];
                    curves.iter_mut().zip(values).for_each(|(curve, value)| curve.push([step as f64, value]));
                    seconds_in_all += seconds;
                }
                Event::Start { device: name, .. } => device = name,
                Event::End { peak_memory_bytes, .. } => peak = Some(human_bytes(*peak_memory_bytes as u64)),
                Event::Eval(_) => {}
            }
        }
        let held_out: Vec<_> =
            metrics.validations().map(|validation| [validation.step as f64, validation.loss]).collect();
        let charts = [
            Chart::new("Loss", self.steps, &curves[0], &held_out),
            Chart::new("Learning rate", self.steps, &curves[1], &[]),
            Chart::new("Tokens a second", self.steps, &curves[2], &[]),
        ];

        let (word, last) = match status {
            Status::Running => ("running", usize::MAX),
            Status::Stopped => ("stopped", usize::MAX),
            Status::Finished(step) => ("finished", step),
        };
        let shown: Vec<_> = metrics.validations().filter(|validation| validation.step <= last).collect();
        let scored = ends(&Vec::from_iter(shown.iter().copied().filter(|validation| validation.scores.is_some())));
        let headlines = scored.iter().flat_map(|validation| &validation.scores).map(|scores| scores.headline());
        let planned = self.memory.iter().map(|(_, bytes)| bytes).sum::<usize>();
        let memory = self.memory.iter().map(|(name, bytes)| (name, human_bytes(*bytes as u64), 100 * bytes / planned));
        let settings = self.config.flattened().into_iter().filter(|(_, value)| !value.is_null());
        let settings = settings.map(|(key, value)| match value.as_str().filter(|_| Kind::of(&key).is_path()) {
            Some(path) => (key, without_folders(path).into()),
            None => (key, value),
        });
        let variables = context! {
            name => self.config.train.output_dir.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            model => without_folders(&self.config.model.id).to_owned(),
            status => word,
            device => device.to_owned(),
            step => curves[0].len(),
            steps => self.steps,
            time => indicatif::FormattedDuration(Duration::from_secs_f64(seconds_in_all)).to_string(),
            losses => serde(ends(&shown).iter().map(|validation| format!("{:.3}", validation.loss))),
            headlines => serde(headlines.map(|(name, figure)| (name, percent(figure)))),
            scored => serde(&scored),
            scores => serde(score_rows(&scored)),
            charts => serde(charts),
            memory => serde(memory),
            planned => human_bytes(planned as u64),
            peak => Value::from(Serde(peak)),
            settings => serde(settings.map(|(key, value)| (key, value.to_string()))),
            samples => serde(self.samples(&scored)),
        };
        let mut environment = Environment::new();
        environment.set_auto_escape_callback(|_| AutoEscape::Html);
        Ok(environment.render_str(include_str!("report.html"), variables)?)
    }

    /// The last of `validations`' answers, and the first's beside them.
    fn samples(&mut self, validations: &[&Validation]) -> Vec<Sample> {
        let read = |validation: &&Validation| {
            predictions::read(&predictions::of_step(&self.config.train.output_dir, validation.step))
        };
        let mut answers: Vec<_> = validations.iter().map(|validation| read(validation).unwrap_or_default()).collect();
        let now = answers.pop().unwrap_or_default();
        let before = answers.pop().unwrap_or_default();
        let samples = self.held_out.examples.iter().filter_map(|example| {
            let [now, before] =
                [&now, &before].map(|all| all.iter().find(|prediction| prediction.place == example.place));
            let now = now?;
            let thumbnail = || samples::thumbnail(example.images.first()?).ok();
            let image = self.thumbnails.entry(example.place.clone()).or_insert_with(thumbnail);
            Some(Sample::new(now, before, image.clone()))
        });
        samples.collect()
    }
}

/// The page is made to be passed on, and so says nothing of this machine's folders. A hub id stays whole.
fn without_folders(path: &str) -> &str {
    if Path::new(path).is_absolute() { last_part(path) } else { path }
}

fn last_part(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

fn serde(items: impl IntoIterator<Item = impl serde::Serialize>) -> Value {
    Value::from(Serde(Vec::from_iter(items)))
}

/// The first and the last, or the only one.
fn ends<T: Copy>(all: &[T]) -> Vec<T> {
    all.first().into_iter().chain(all.iter().skip(1).next_back()).copied().collect()
}

/// Each figure's name, whether it is one field's, and its value in each validation.
fn score_rows(validations: &[&Validation]) -> Vec<(String, bool, Vec<String>)> {
    let mut rows: Vec<(String, bool, Vec<String>)> = Vec::new();
    for (column, scores) in validations.iter().flat_map(|validation| &validation.scores).enumerate() {
        let totals = scores.totals().into_iter().map(|(name, figure)| (name, false, figure));
        for (name, is_field, figure) in
            totals.chain(scores.fields.iter().map(|(name, &figure)| (&name[..], true, figure)))
        {
            let row = rows.iter().position(|row| row.0 == name && row.1 == is_field).unwrap_or_else(|| {
                rows.push((name.to_owned(), is_field, vec![String::new(); validations.len()]));
                rows.len() - 1
            });
            rows[row].2[column] = percent(figure);
        }
    }
    rows
}
