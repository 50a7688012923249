//! A bar on a terminal, and a line for each step anywhere else.

use std::time::Duration;

use indicatif::{FormattedDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::run::Validation;
use crate::run::score::{Scores, percent};

/// How much of the estimated step time each new step replaces. The cache makes later epochs faster than the first.
const SMOOTHING: f64 = 0.2;

pub(crate) struct Progress {
    bar: ProgressBar,
    steps: usize,
    step_seconds: Option<f64>,
}

pub(crate) fn bar(template: &str, length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(length as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

impl Progress {
    pub(crate) fn new(done: usize, steps: usize) -> Self {
        let bar = bar("step {pos}/{len} {wide_bar} {msg}", steps).with_position(done as u64);
        bar.tick();
        Self { bar, steps, step_seconds: None }
    }

    pub(crate) fn step(&mut self, step: usize, loss: f64, tokens: usize, seconds: f64) {
        let typical = self.step_seconds.map_or(seconds, |typical| typical + SMOOTHING * (seconds - typical));
        self.step_seconds = Some(typical);
        let left = Duration::try_from_secs_f64(typical * (self.steps - step) as f64).unwrap_or(Duration::MAX);
        let status =
            format!("loss {loss:.4}  {:.0} tokens/s  {} left", tokens as f64 / seconds, FormattedDuration(left));
        if self.bar.is_hidden() {
            log::info!("step {step}/{}  {status}", self.steps);
        }
        self.bar.set_position(step as u64);
        self.bar.set_message(status);
    }

    pub(crate) fn working(&self, task: &str, share: f64) {
        self.bar.set_message(format!("{task}: {:.0}%", 100.0 * share));
    }

    pub(crate) fn validated(&self, Validation { step, loss, scores }: &Validation) {
        let score = scores.as_ref().map(Scores::headline).map(|(name, figure)| format!(", {} {name}", percent(figure)));
        self.bar.set_message("");
        self.aside(|| log::info!("step {step}: validation loss {loss:.4}{}", score.unwrap_or_default()));
    }

    /// Runs what may write to the log, without the bar in its way.
    pub(crate) fn aside<R>(&self, work: impl FnOnce() -> R) -> R {
        self.bar.suspend(work)
    }
}
