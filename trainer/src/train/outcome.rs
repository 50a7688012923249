//! How a run ended.

use std::fmt;
use std::path::PathBuf;

use crate::run::Validation;
use crate::run::score::percent;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    #[non_exhaustive]
    Finished {
        adapter: PathBuf,
        /// The step that the adapter is from.
        step: usize,
        validations: Vec<Validation>,
        report: PathBuf,
        /// The commands that serve the adapter with vLLM.
        serving: String,
    },
    #[non_exhaustive]
    Stopped { checkpoint: PathBuf },
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stopped { checkpoint } => {
                write!(out, "stopped; saved {}; continue with --resume", checkpoint.display())
            }
            Self::Finished { adapter, step, validations, report, serving } => {
                let at = |step: usize| validations.iter().find(|validation| validation.step == step);
                if let Some((before, after)) = at(0).zip(at(*step)) {
                    writeln!(out, "validation loss: {:.4} before, {:.4} after", before.loss, after.loss)?;
                    if let Some((before, after)) = before.scores.as_ref().zip(after.scores.as_ref()) {
                        let (name, last) = after.headline();
                        writeln!(out, "{name}: {} before, {} after", percent(before.headline().1), percent(last))?;
                        if let Some((first, last)) = before.field_precision.zip(after.field_precision) {
                            writeln!(out, "field precision: {} before, {} after", percent(first), percent(last))?;
                        }
                    }
                }
                write!(out, "report: {}\nadapter: {}\n{}", report.display(), adapter.display(), serving.trim_end())
            }
        }
    }
}
