//! Several sets of scores side by side.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::scoring::{Scores, percent};

#[derive(Serialize)]
pub(super) struct ScoreRow {
    name: String,
    /// It is the accuracy of a single JSON field.
    is_field: bool,
    /// One for each set.
    values: Vec<String>,
    /// The count and the interval of the last set that has the score.
    details: [String; 2],
}

pub(super) fn score_rows(sets: &[&Scores]) -> Vec<ScoreRow> {
    let mut rows = BTreeMap::new();
    for (column, scores) in sets.iter().enumerate() {
        for (metric, score) in scores.all() {
            let row = rows.entry(metric.clone()).or_insert_with(|| ScoreRow {
                name: metric.names().1.to_owned(),
                is_field: metric.is_field(),
                values: vec![String::new(); sets.len()],
                details: Default::default(),
            });
            row.values[column] = percent(score);
            row.details = scores.details(&metric);
        }
    }
    rows.into_values().collect()
}
