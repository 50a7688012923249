//! Logs a run's events to metrics.jsonl and TensorBoard, and keeps them for the report and the checkpoints.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vlft_weights::files;

use super::tensorboard::TensorBoard;
use super::{Event, METRICS, Validation};

pub(crate) struct Metrics {
    path: PathBuf,
    file: File,
    tensorboard: TensorBoard,
    /// All lines so far. A checkpoint stores them and a resume starts from those, so that no step is logged twice.
    text: String,
    events: Vec<Event>,
    compared_from: usize,
}

impl Metrics {
    /// Replaces the files with `text`, the lines of a checkpoint. See `State::compared_from`.
    pub(crate) fn create(output: &Path, text: String, compared_from: usize) -> Result<Self> {
        let path = output.join(METRICS);
        files::write(&path, text.as_bytes())?;
        let file =
            File::options().append(true).open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let events = text.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { path, file, tensorboard: TensorBoard::create(output, &events)?, text, events, compared_from })
    }

    /// Even if the files cannot be written, the event is kept for the next checkpoint.
    pub(crate) fn log(&mut self, event: Event) -> Result<()> {
        let line = serde_json::to_string(&event)? + "\n";
        self.text.push_str(&line);
        let written = self.file.write_all(line.as_bytes());
        let written = written.with_context(|| format!("cannot write {}", self.path.display()));
        let written = written.and_then(|()| self.tensorboard.log(&event));
        self.events.push(event);
        written
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn events(&self) -> &[Event] {
        &self.events
    }

    /// The validations that used the current held-out examples.
    pub(crate) fn validations(&self) -> impl Iterator<Item = &Validation> {
        self.events.iter().filter_map(|event| match event {
            Event::Eval(validation) if validation.step >= self.compared_from => Some(validation),
            _ => None,
        })
    }

    /// The time in all steps so far.
    pub(crate) fn step_seconds(&self) -> f64 {
        self.events.iter().fold(0.0, |sum, event| if let Event::Step(step) = event { sum + step.seconds } else { sum })
    }

    pub(crate) fn has_validated(&self, step: usize) -> bool {
        self.events.iter().rev().any(|event| matches!(event, Event::Eval(validation) if validation.step == step))
    }
}
