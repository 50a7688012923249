//! The scores of a set of answers, with their counts and intervals.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::intervals::{Estimate, Tally};
use super::percent;
use super::prediction::{Metric, Prediction};

/// All floats are fractions. The optional ones are absent if no expected answer is JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    pub answers: usize,
    /// The share of the answers that parse, among those that should be JSON.
    pub valid_json: Option<f64>,
    /// The share of the expected values that were generated correctly.
    pub field_accuracy: Option<f64>,
    /// The share of the generated values that are correct, so an invented field lowers it.
    pub field_precision: Option<f64>,
    /// The accuracy by field name, such as `vendor.name` or, for all of a list's items, `items[].price`.
    pub fields: BTreeMap<String, f64>,
    pub exact_match: f64,
    /// The Levenshtein distance over the number of expected characters.
    pub character_error_rate: f64,
    /// The number of answers that reached the token limit.
    pub cut_off: usize,
    /// The 95% interval of `field_accuracy`.
    #[serde(default)]
    pub field_accuracy_interval: Option<[f64; 2]>,
    /// The count and the 95% interval of each score above, by its key. Format version 1 has none.
    #[serde(default)]
    pub(crate) estimates: BTreeMap<String, Estimate>,
    /// The same for each of `fields`.
    #[serde(default)]
    pub(crate) field_estimates: BTreeMap<String, Estimate>,
}

impl Scores {
    pub(crate) fn of(predictions: &[Prediction]) -> Self {
        let mut by_document = BTreeMap::<Metric, BTreeMap<&str, Tally>>::new();
        for prediction in predictions {
            for (metric, tally) in prediction.tallies() {
                *by_document.entry(metric).or_default().entry(prediction.document_key()).or_default() += tally;
            }
        }
        let mut estimates = BTreeMap::new();
        let mut field_estimates = BTreeMap::new();
        for (metric, documents) in by_document {
            let map = if metric.is_field() { &mut field_estimates } else { &mut estimates };
            map.insert(metric.names().0.to_owned(), Estimate::of(documents.into_values()));
        }
        let estimate = |metric: Metric| estimates.get(metric.names().0).copied();
        let fraction = |metric| estimate(metric).map(|estimate| estimate.tally.fraction());
        Self {
            answers: predictions.len(),
            valid_json: fraction(Metric::ValidJson),
            field_accuracy: fraction(Metric::FieldAccuracy),
            field_precision: fraction(Metric::FieldPrecision).or(fraction(Metric::FieldAccuracy)),
            fields: field_estimates.iter().map(|(name, field)| (name.clone(), field.tally.fraction())).collect(),
            exact_match: fraction(Metric::ExactMatch).unwrap_or(0.0),
            character_error_rate: fraction(Metric::CharacterErrorRate).unwrap_or(0.0),
            cut_off: predictions.iter().filter(|prediction| prediction.cut_off).count(),
            field_accuracy_interval: estimate(Metric::FieldAccuracy).map(|estimate| estimate.interval),
            estimates,
            field_estimates,
        }
    }

    /// The name and value of the main score, which `train.select = "accuracy"` uses.
    pub(crate) fn headline(&self) -> (&'static str, f64) {
        self.field_accuracy.map_or(("exact answers", self.exact_match), |accuracy| ("fields right", accuracy))
    }

    pub(crate) fn main_metric(&self) -> Metric {
        if self.field_accuracy.is_some() { Metric::FieldAccuracy } else { Metric::ExactMatch }
    }

    /// Every score: first the totals, and then the single fields.
    pub(crate) fn all(&self) -> Vec<(Metric, f64)> {
        let totals = [
            (Metric::ValidJson, self.valid_json),
            (Metric::FieldAccuracy, self.field_accuracy),
            (Metric::FieldPrecision, self.field_precision),
            (Metric::ExactMatch, Some(self.exact_match)),
            (Metric::CharacterErrorRate, Some(self.character_error_rate)),
        ];
        let fields = self.fields.iter().map(|(name, &score)| (Metric::Field(name.clone()), score));
        totals.into_iter().filter_map(|(metric, score)| Some((metric, score?))).chain(fields).collect()
    }

    fn estimate(&self, metric: &Metric) -> Option<&Estimate> {
        if metric.is_field() { &self.field_estimates } else { &self.estimates }.get(metric.names().0)
    }

    pub(crate) fn interval(&self, metric: &Metric) -> Option<[f64; 2]> {
        self.estimate(metric).map(|estimate| estimate.interval)
    }

    /// A score's count and its interval, in words. Both are empty if it has none.
    pub(crate) fn details(&self, metric: &Metric) -> [String; 2] {
        self.estimate(metric).map_or_else(Default::default, |&Estimate { tally, interval: [low, high] }| {
            [format!("{} of {}", tally.part, tally.whole), format!("{} to {}", percent(low), percent(high))]
        })
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{:>7}  {:>16}  {:>16}", "score", "count", "95% interval")?;
        for (metric, score) in self.all() {
            let [count, interval] = self.details(&metric);
            writeln!(out, "{:>7}  {count:>16}  {interval:>16}  {}", percent(score), metric.label())?;
        }
        if self.cut_off > 0 {
            writeln!(out, "{} answers did not end, and were cut off (generate.max_new_tokens)", self.cut_off)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scores(pairs: &[[&str; 2]]) -> Scores {
        let prediction = |[expected, generated]: [&str; 2]| Prediction {
            expected: expected.into(),
            generated: generated.into(),
            ..Default::default()
        };
        Scores::of(&pairs.iter().copied().map(prediction).collect::<Vec<_>>())
    }

    #[test]
    fn nested_fields_and_line_items_count_one_by_one() {
        let expected = r#"{"to": {"name": "A"}, "items": [{"n": 1.50}, {"n": 2}], "note": null}"#;
        let scores = scores(&[
            [expected, r#" {"note": null, "items": [{"n": 1.5}, {"n": 2.0}], "to": {"name": "A"}}"#],
            [expected, r#"{"to": {"name": "a"}, "items": [{"n": 1.5}, {"n": "2"}]}"#],
            [expected, r#"{"to": {"name": "A"}, "items": [{"n": 1.5}, {"n": 2}, {"n": 3}], "note": null}"#],
            [expected, r#"{"to": {"name": "A"}"#],
        ]);
        assert_eq!(
            (scores.valid_json, scores.field_accuracy, scores.exact_match),
            (Some(0.75), Some(9.0 / 16.0), 0.25)
        );
        let fields = [("items[].n", 5.0 / 8.0), ("note", 0.5), ("to.name", 0.5)];
        assert_eq!(scores.fields, fields.map(|(name, score)| (name.to_owned(), score)).into());
    }

    #[test]
    fn an_invented_field_lowers_the_precision() {
        let scores = scores(&[[r#"{"a": 1, "b": [2]}"#, r#"{"a": 1, "b": [2, 3], "c": 4}"#]]);
        assert_eq!((scores.field_accuracy, scores.field_precision), (Some(1.0), Some(0.5)));
    }

    #[test]
    fn plain_text_has_no_fields() {
        let scores = scores(&[["kitten", "sitting"], ["\n</think>\n\n12€", "So.</think> 12€"]]);
        assert_eq!((scores.valid_json, scores.exact_match, scores.character_error_rate), (None, 0.5, 3.0 / 9.0));
    }

    #[test]
    fn a_fence_is_valid_only_where_one_is_expected() {
        let bare = r#"{"id": 9007199254740993}"#;
        let fenced = "```json\n{\"id\": 9007199254740993}\n```";
        assert_eq!(scores(&[[bare, fenced]]).valid_json, Some(0.0));
        assert_eq!(scores(&[[fenced, fenced], [fenced, bare]]).field_accuracy, Some(1.0));
        assert_eq!(scores(&[[bare, r#"{"id": 9007199254740992}"#]]).field_accuracy, Some(0.0));
    }
}
