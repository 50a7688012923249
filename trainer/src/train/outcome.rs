//! How a run ended.

use std::fmt;
use std::path::PathBuf;

use crate::run::Validation;
use crate::scoring::percent;
use crate::shell;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    #[non_exhaustive]
    Finished {
        adapter: PathBuf,
        /// The step that the adapter is from.
        step: usize,
        /// The time in all steps.
        seconds: f64,
        validations: Vec<Validation>,
        report: PathBuf,
        /// What the adapter's confidences are calibrated on.
        confidence: String,
        /// The commands that serve the adapter with vLLM.
        serving: String,
    },
    #[non_exhaustive]
    Stopped { checkpoint: PathBuf },
}

/// The error of a run that has met a non-finite value.
#[derive(Debug)]
pub(crate) struct Diverged(pub(super) String);

impl fmt::Display for Diverged {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Diverged {}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stopped { checkpoint } => {
                write!(out, "stopped; saved {}; continue with --resume", checkpoint.display())
            }
            Self::Finished { adapter, step, validations, report, confidence, serving, .. } => {
                let at = |step: usize| validations.iter().find(|validation| validation.step == step);
                if let Some((before, after)) = at(0).zip(at(*step)) {
                    writeln!(out, "validation loss: {:.4} before, {:.4} after", before.loss, after.loss)?;
                    if let Some((before, after)) = before.scores.as_ref().zip(after.scores.as_ref()) {
                        let (name, last) = after.headline();
                        write!(out, "{name}: {} before, {} after", percent(before.headline().1), percent(last))?;
                        match after.details(&after.main_metric()) {
                            [count, _] if count.is_empty() => writeln!(out)?,
                            [count, interval] => writeln!(out, " ({count}; 95% interval {interval})")?,
                        }
                        if let Some((first, last)) = before.field_precision.zip(after.field_precision) {
                            writeln!(out, "field precision: {} before, {} after", percent(first), percent(last))?;
                        }
                    }
                }
                writeln!(
                    out,
                    "confidence: {confidence}\nreport: {}\nadapter: {}",
                    report.display(),
                    adapter.display()
                )?;
                let predict =
                    shell::command(["vlft", "predict", &shell::argument(adapter), "SCANS", "--out", "answers.xlsx"]);
                write!(out, "Answer new documents: {predict}\n{}", serving.trim_end())
            }
        }
    }
}
