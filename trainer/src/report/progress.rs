//! Progress: a bar on a terminal, and otherwise log lines.

use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::run::{StepMetrics, Validation};
use crate::scoring::{Scores, percent};

/// The newest step's weight in the moving average of step times. The feature cache makes later epochs faster.
const SMOOTHING: f64 = 0.2;
const LINE_INTERVAL: Duration = Duration::from_secs(10);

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

    pub(crate) fn step(&mut self, metrics: &StepMetrics) {
        let StepMetrics { step, loss, seconds, .. } = *metrics;
        let average = self.step_seconds.map_or(seconds, |average| average + SMOOTHING * (seconds - average));
        self.step_seconds = Some(average);
        let left = Duration::try_from_secs_f64(average * (self.steps - step) as f64).unwrap_or(Duration::MAX);
        let status =
            format!("loss {loss:.4}  {:.0} tokens/s  {} left", metrics.tokens_per_second(), FormattedDuration(left));
        if self.bar.is_hidden() {
            log::info!("step {step}/{}  {status}", self.steps);
        }
        self.bar.set_position(step as u64);
        self.bar.set_message(status);
    }

    pub(crate) fn show_task(&self, task: &str, share: f64) {
        self.bar.set_message(format!("{task}: {:.0}%", 100.0 * share));
    }

    pub(crate) fn validated(&self, Validation { step, loss, scores }: &Validation) {
        let score = scores.as_ref().map(Scores::headline).map(|(name, figure)| format!(", {} {name}", percent(figure)));
        self.bar.set_message("");
        self.suspend(|| log::info!("step {step}: validation loss {loss:.4}{}", score.unwrap_or_default()));
    }

    /// Hides the bar while `work` runs, so that its log lines do not mix with it.
    pub(crate) fn suspend<R>(&self, work: impl FnOnce() -> R) -> R {
        self.bar.suspend(work)
    }
}

/// A bar on a terminal, and otherwise a log line now and then.
pub(crate) struct Counter {
    bar: ProgressBar,
    unit: &'static str,
    last_line: Instant,
}

impl Counter {
    pub(crate) fn new(unit: &'static str, count: usize) -> Self {
        let bar = bar("{pos}/{len} {msg} {wide_bar} {eta} left", count).with_message(unit);
        bar.tick();
        Self { bar, unit, last_line: Instant::now() }
    }

    pub(crate) fn advance(&mut self) {
        self.bar.inc(1);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            log::info!("{}/{} {}", self.bar.position(), self.bar.length().unwrap_or(0), self.unit);
            self.last_line = Instant::now();
        }
    }

    pub(crate) fn suspend(&self, work: impl FnOnce()) {
        self.bar.suspend(work);
    }
}
