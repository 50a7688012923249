//! metrics.jsonl

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vlft_weights::files;

use super::METRICS;
use super::tensorboard::TensorBoard;
use crate::run::score::Scores;

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub(crate) enum Event {
    Start {
        parameters: usize,
        trainable_parameters: usize,
        device: String,
    },
    Step {
        step: usize,
        loss: f64,
        grad_norm: f64,
        learning_rate: f64,
        tokens: usize,
        supervised_tokens: usize,
        seconds: f64,
        /// Counted on a CPU only.
        #[serde(skip_serializing_if = "Option::is_none")]
        flops: Option<u64>,
    },
    Eval(Validation),
    End {
        /// The largest of any rank.
        peak_memory_bytes: usize,
        /// Each rank's, where there are several.
        #[serde(skip_serializing_if = "Option::is_none")]
        rank_peak_memory_bytes: Option<Vec<usize>>,
    },
}

/// A measurement on the held-out examples.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    /// 0 is before training.
    pub step: usize,
    pub loss: f64,
    /// Where answers were generated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scores: Option<Scores>,
}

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
