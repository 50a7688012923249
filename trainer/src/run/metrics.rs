//! metrics.jsonl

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
    /// All lines so far. A checkpoint keeps them, so a resumed run has each step once.
    history: String,
    events: Vec<Event>,
    compared_from: usize,
}

impl Metrics {
    pub(super) fn create(output: &Path, history: String, compared_from: usize) -> Result<Self> {
        let path = output.join(METRICS);
        files::write(&path, history.as_bytes())?;
        let file =
            File::options().append(true).open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let events = history.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { path, file, tensorboard: TensorBoard::create(output, &events)?, history, events, compared_from })
    }

    /// The event counts, and goes into the next checkpoint, even if it cannot be written.
    pub(crate) fn log(&mut self, event: Event) -> Result<()> {
        let line = serde_json::to_string(&event)? + "\n";
        self.history.push_str(&line);
        let written = self.file.write_all(line.as_bytes());
        let written = written.with_context(|| format!("cannot write {}", self.path.display()));
        let written = written.and_then(|()| self.tensorboard.log(&event));
        self.events.push(event);
        written
    }

    pub(crate) fn history(&self) -> &str {
        &self.history
    }

    pub(crate) fn events(&self) -> &[Event] {
        &self.events
    }

    /// Those on the present held-out examples.
    pub(crate) fn validations(&self) -> impl Iterator<Item = &Validation> {
        self.events.iter().filter_map(|event| match event {
            Event::Eval(validation) if validation.step >= self.compared_from => Some(validation),
            _ => None,
        })
    }

    pub(crate) fn has_validated(&self, step: usize) -> bool {
        self.events.iter().rev().any(|event| matches!(event, Event::Eval(validation) if validation.step == step))
    }
}
