//! 95% intervals by the percentile bootstrap. Whole documents are resampled, since their fields fail together.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use vlft_data::random;

const RESAMPLES: usize = 2000;
/// The 97.5th percentile of the standard normal distribution.
const Z: f64 = 1.96;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) part: usize,
    pub(crate) whole: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Estimate {
    #[serde(flatten)]
    pub(crate) tally: Tally,
    pub(crate) interval: [f64; 2],
}

/// Between two sets of answers to the same documents.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Difference {
    pub(crate) a: f64,
    pub(crate) b: f64,
    /// `b - a`
    pub(crate) difference: f64,
    pub(crate) interval: [f64; 2],
    pub(crate) is_within_noise: bool,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.part += other.part;
        self.whole += other.whole;
    }
}

impl Tally {
    pub(crate) fn fraction(self) -> f64 {
        self.part as f64 / self.whole.max(1) as f64
    }
}

fn totals<const N: usize>(documents: impl Iterator<Item = [Tally; N]>) -> [Tally; N] {
    documents.fold([Tally::default(); N], |mut sums, tallies| {
        sums.iter_mut().zip(tallies).for_each(|(sum, tally)| *sum += tally);
        sums
    })
}

/// `documents` must be sorted, so that the interval does not depend on the order of a file.
fn bootstrap<const N: usize>(documents: &[[Tally; N]], statistic: impl Fn([Tally; N]) -> f64) -> [f64; 2] {
    let count = documents.len() as u64;
    let resample = |round| (0..count).map(move |draw| documents[(random::hash(&[round, draw]) % count) as usize]);
    let mut values = Vec::from_iter((0..RESAMPLES as u64).map(|round| statistic(totals(resample(round)))));
    values.sort_by(f64::total_cmp);
    [values[RESAMPLES / 40], values[RESAMPLES - 1 - RESAMPLES / 40]]
}

/// Wilson's score interval for a share of `count` trials.
fn wilson(share: f64, count: f64) -> [f64; 2] {
    let centre = share + Z * Z / (2.0 * count);
    let radius = Z * (share * (1.0 - share) / count + Z * Z / (4.0 * count * count)).sqrt();
    let [low, high] = [centre - radius, centre + radius].map(|end| end / (1.0 + Z * Z / count));
    [low.clamp(0.0, share), high.clamp(share, 1.0)]
}

impl Estimate {
    /// There must be a document.
    pub(super) fn of(documents: impl Iterator<Item = Tally>) -> Self {
        let mut documents = Vec::from_iter(documents.map(|tally| [tally]));
        documents.sort();
        let [tally] = totals(documents.iter().copied());
        let [low, high] = bootstrap(&documents, |[tally]| tally.fraction());
        // Eleven perfect documents resample to 100% every time, but do not show that the model is perfect.
        let is_degenerate = low == high && tally.part <= tally.whole;
        Self {
            tally,
            interval: if is_degenerate { wilson(tally.fraction(), documents.len() as f64) } else { [low, high] },
        }
    }
}

impl Difference {
    /// The difference and its interval as text, in percentage points.
    pub(crate) fn in_points(self) -> [String; 2] {
        let [low, high] = self.interval.map(|share| 100.0 * share);
        [format!("{:+.1}", 100.0 * self.difference), format!("{low:+.1} to {high:+.1}")]
    }

    /// There must be a document.
    pub(crate) fn of(mut documents: Vec<[Tally; 2]>) -> Self {
        documents.sort();
        let gain = |[a, b]: [Tally; 2]| b.fraction() - a.fraction();
        let [a, b] = totals(documents.iter().copied());
        let difference = gain([a, b]);
        let [low, high] = bootstrap(&documents, gain);
        // Where all documents differ alike, as large a share of others may not as Wilson's interval leaves open.
        let unseen = if low == high { wilson(0.0, documents.len() as f64)[1] } else { 0.0 };
        let interval = [(low - unseen).max(low.min(-1.0)), (high + unseen).min(high.max(1.0))];
        // The bootstrap is too sure where few documents differ. So the difference must also pass a permutation test,
        // in which each document's two answers are swapped at random.
        let swapped = |round| {
            let swaps = move |number| random::hash(&[round, number, 1]) & 1 == 1;
            documents.iter().zip(0..).map(move |(&[a, b], number)| if swaps(number) { [b, a] } else { [a, b] })
        };
        let as_large =
            (0..RESAMPLES as u64).filter(|&round| gain(totals(swapped(round))).abs() >= difference.abs() - 1e-12);
        let is_within_noise = as_large.count() >= RESAMPLES / 20 || (interval[0] <= 0.0 && 0.0 <= interval[1]);
        Self { a: a.fraction(), b: b.fraction(), difference, interval, is_within_noise }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_four(part: usize) -> Tally {
        Tally { part, whole: 4 }
    }

    /// `scipy.stats.binom.ppf([0.025, 0.975], 40, 0.5) / 40` is 0.35 and 0.65. By field it would be 0.425 and 0.575.
    #[test]
    fn a_document_s_fields_are_resampled_together() {
        let Estimate { tally, interval: [low, high] } = Estimate::of((0..40).map(|number| of_four(number % 2 * 4)));
        assert_eq!((tally.part, tally.whole), (80, 160));
        assert!((low - 0.35).abs() < 0.026 && (high - 0.65).abs() < 0.026, "{low} to {high}");
    }

    /// `scipy.stats.binomtest(11, 11).proportion_ci(method="wilson")` starts at 0.7412.
    #[test]
    fn a_few_perfect_documents_leave_doubt() {
        let [low, high] = Estimate::of((0..11).map(|_| of_four(4))).interval;
        assert!((low - 0.7412).abs() < 1e-4 && high == 1.0, "{low} to {high}");
    }

    /// By the sign test, four gains and no loss have p = 0.125, and eight have p = 0.008.
    #[test]
    fn a_difference_in_few_documents_is_noise() {
        let with_gains = |gains| {
            let document = |number: usize| [of_four(number % 4), of_four(number % 4 + usize::from(number < gains))];
            Difference::of((0..30).map(document).collect())
        };
        assert!(with_gains(0).is_within_noise && with_gains(4).is_within_noise && !with_gains(8).is_within_noise);
        assert!(with_gains(0).interval[0] < -0.1 && with_gains(0).interval[1] > 0.1);
        assert!((with_gains(8).difference - 8.0 / 120.0).abs() < 1e-12 && with_gains(8).interval[0] > 0.0);
    }
}
