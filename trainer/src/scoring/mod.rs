//! How right answers are, and how likely they are to be right where nothing is known of them.

mod calibration;
mod intervals;
mod likelihood;
mod pairs;
mod prediction;
mod scores;

pub(crate) use calibration::{Calibration, Confidence, Doubt, Judged};
pub(crate) use intervals::{Difference, Tally};
pub(crate) use likelihood::Likelihood;
pub(crate) use pairs::{differences, shared};
pub(crate) use prediction::{Metric, Prediction};
pub use scores::Scores;

pub(crate) fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}
