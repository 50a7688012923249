//! What accepting only the most confident values buys: their accuracy, against their share.

use serde::Serialize;

use super::chart::Chart;
use crate::scoring::{Calibration, Judged, percent};

const THRESHOLDS: [f64; 4] = [0.95, 0.9, 0.5, 0.0];

#[derive(Serialize)]
pub(super) struct Acceptance {
    chart: Chart,
    /// Each has a threshold, the share of the values that reach it, and their accuracy.
    thresholds: Vec<[String; 3]>,
    calibration: String,
}

impl Acceptance {
    /// `None` without values.
    pub(super) fn new(title: &'static str, mut values: Vec<Judged>, calibration: &Calibration) -> Option<Self> {
        values.sort_by(|a, b| b[0].total_cmp(&a[0]));
        let count = Some(values.len() as f64).filter(|&count| count > 0.0)?;
        let mut right = 0.0;
        let line = Vec::from_iter(values.iter().zip(1..).map(|([_, is_right], accepted)| {
            right += is_right;
            [100.0 * f64::from(accepted) / count, 100.0 * right / f64::from(accepted)]
        }));
        let row = |threshold: f64| {
            let last = line[..values.partition_point(|[confidence, _]| *confidence >= threshold)].last();
            let [share, accuracy] =
                last.map_or(["0.0%".into(), String::new()], |at| at.map(|figure| percent(figure / 100.0)));
            [if threshold > 0.0 { format!("{threshold} or more") } else { "any".into() }, share, accuracy]
        };
        let thresholds = THRESHOLDS.map(row).into();
        Some(Self { chart: Chart::new(title, 100, &line, &[]), thresholds, calibration: calibration.describe() })
    }
}
