//! Scores generated answers: always as text, and field by field where the expected answer is JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vlft_data::answer::{are_equal, compare_fields, split_reasoning, unfenced};

/// An example's expected and generated answers, without their stop tokens. This is a line of a predictions file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Prediction {
    pub(crate) place: String,
    pub(crate) images: Vec<String>,
    pub(crate) expected: String,
    pub(crate) generated: String,
    pub(crate) tokens: Vec<u32>,
    /// One for each token. They are neither saved nor sent to other ranks, as their last bits depend on the batch.
    #[serde(skip)]
    pub(crate) logprobs: Vec<f32>,
    pub(crate) cut_off: bool,
    /// The forward passes that the answer took.
    #[serde(skip)]
    pub(crate) passes: usize,
}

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
}

#[derive(Clone, Copy, Default)]
struct Tally {
    part: usize,
    whole: usize,
}

impl Tally {
    fn count(&mut self, is_hit: bool) {
        self.part += usize::from(is_hit);
        self.whole += 1;
    }

    fn fraction(self) -> Option<f64> {
        (self.whole > 0).then(|| self.part as f64 / self.whole as f64)
    }
}

impl Prediction {
    /// The expected and the generated answer, without a Thinking model's reasoning.
    pub(crate) fn texts(&self) -> [&str; 2] {
        [&self.expected, &self.generated].map(|text| split_reasoning(text).1)
    }

    /// The expected answer, if it is a JSON object or list, and the generated answer, if it parses. A Markdown code
    /// fence is stripped only if the expected answer has one.
    fn json(&self) -> Option<(Value, Option<Value>)> {
        let mut texts = self.texts();
        if unfenced(texts[0]).is_some() {
            texts = texts.map(|text| unfenced(text).unwrap_or(text));
        }
        let [expected, generated] = texts.map(|text| serde_json::from_str::<Value>(text).ok());
        Some((expected.filter(|value| value.is_object() || value.is_array())?, generated))
    }
}

impl Scores {
    pub(crate) fn of(predictions: &[Prediction]) -> Self {
        let [mut valid, mut expected_fields, mut generated_fields, mut exact, mut characters] = [Tally::default(); 5];
        let mut fields = BTreeMap::<String, Tally>::new();
        for prediction in predictions {
            let [expected, generated] = prediction.texts();
            characters.part += strsim::levenshtein(expected, generated);
            characters.whole += expected.chars().count();
            let Some((expected, generated)) = prediction.json() else {
                exact.count(expected == generated);
                continue;
            };
            valid.count(generated.is_some());
            exact.count(generated.as_ref().is_some_and(|generated| are_equal(&expected, generated)));
            if let Some(generated) = &generated {
                compare_fields(generated, Some(&expected), &mut |_, is_right| generated_fields.count(is_right));
            }
            compare_fields(&expected, generated.as_ref(), &mut |name, is_right| {
                expected_fields.count(is_right);
                fields.entry(name.to_owned()).or_default().count(is_right);
            });
        }
        Self {
            answers: predictions.len(),
            valid_json: valid.fraction(),
            field_accuracy: expected_fields.fraction(),
            field_precision: generated_fields.fraction().or(expected_fields.fraction()),
            fields: fields.into_iter().filter_map(|(name, tally)| Some((name, tally.fraction()?))).collect(),
            exact_match: exact.fraction().unwrap_or(0.0),
            character_error_rate: characters.fraction().unwrap_or(0.0),
            cut_off: predictions.iter().filter(|prediction| prediction.cut_off).count(),
        }
    }

    /// The name and value of the main score, which `train.select = "accuracy"` uses.
    pub(crate) fn headline(&self) -> (&'static str, f64) {
        self.field_accuracy.map_or(("exact answers", self.exact_match), |accuracy| ("fields right", accuracy))
    }

    /// The name and value of every score but those of single fields.
    pub(crate) fn totals(&self) -> Vec<(&'static str, f64)> {
        let all = [
            ("valid JSON", self.valid_json),
            ("fields right", self.field_accuracy),
            ("field precision", self.field_precision),
            ("exact answers", Some(self.exact_match)),
            ("character error rate", Some(self.character_error_rate)),
        ];
        all.into_iter().filter_map(|(name, score)| Some((name, score?))).collect()
    }
}

pub(crate) fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

impl fmt::Display for Scores {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, score) in self.totals() {
            writeln!(out, "{:>7}  {name}", percent(score))?;
        }
        for (name, &score) in &self.fields {
            writeln!(out, "{:>7}  of {name:?}", percent(score))?;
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
