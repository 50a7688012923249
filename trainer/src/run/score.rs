//! How right generated answers are: field by field where JSON is expected, and as text everywhere.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vlft_data::answer::{are_equal, compare_fields, split_reasoning, unfenced};

/// An example's answer, as it should be and as the model gave it. Neither has its stop token.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Prediction {
    pub(crate) place: String,
    pub(crate) images: Vec<String>,
    pub(crate) expected: String,
    pub(crate) generated: String,
    pub(crate) tokens: Vec<u32>,
    /// Of each of the tokens. They stay in this process: their last bits depend on the batch.
    #[serde(skip)]
    pub(crate) logprobs: Vec<f32>,
    pub(crate) cut_off: bool,
}

/// Fractions, but for the counts. Those about JSON are absent where no expected answer is JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    pub answers: usize,
    /// Of the answers that should be JSON.
    pub valid_json: Option<f64>,
    /// Of all the values in the expected answers.
    pub field_accuracy: Option<f64>,
    /// Of all the values in the generated ones, so that an invented field counts as wrong.
    pub field_precision: Option<f64>,
    /// By name, such as `vendor.name` or, for all of a list's items, `items[].price`.
    pub fields: BTreeMap<String, f64>,
    pub exact_match: f64,
    /// Edits, for each expected character.
    pub character_error_rate: f64,
    /// The answers that reached their limit of tokens.
    pub cut_off: usize,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    part: usize,
    whole: usize,
}

impl Tally {
    fn count(&mut self, holds: bool) {
        self.part += usize::from(holds);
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

    /// The expected object or list, if it is one, and the generated JSON. A code fence counts only if it is expected.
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
        let [mut valid, mut all_fields, mut given, mut exact, mut characters] = [Tally::default(); 5];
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
            generated
                .iter()
                .for_each(|answer| compare_fields(answer, Some(&expected), &mut |_, is_right| given.count(is_right)));
            compare_fields(&expected, generated.as_ref(), &mut |name, is_right| {
                all_fields.count(is_right);
                fields.entry(name.to_owned()).or_default().count(is_right);
            });
        }
        Self {
            answers: predictions.len(),
            valid_json: valid.fraction(),
            field_accuracy: all_fields.fraction(),
            field_precision: given.fraction().or(all_fields.fraction()),
            fields: fields.into_iter().filter_map(|(name, tally)| Some((name, tally.fraction()?))).collect(),
            exact_match: exact.fraction().unwrap_or(0.0),
            character_error_rate: characters.fraction().unwrap_or(0.0),
            cut_off: predictions.iter().filter(|prediction| prediction.cut_off).count(),
        }
    }

    /// The one figure to go by, and its name.
    pub(crate) fn headline(&self) -> (&'static str, f64) {
        self.field_accuracy.map_or(("exact answers", self.exact_match), |accuracy| ("fields right", accuracy))
    }

    /// Each figure about whole answers, by name.
    pub(crate) fn totals(&self) -> Vec<(&'static str, f64)> {
        let all = [
            ("valid JSON", self.valid_json),
            ("fields right", self.field_accuracy),
            ("field precision", self.field_precision),
            ("exact answers", Some(self.exact_match)),
            ("character error rate", Some(self.character_error_rate)),
        ];
        all.into_iter().filter_map(|(name, figure)| Some((name, figure?))).collect()
    }
}

pub(crate) fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

impl fmt::Display for Scores {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, figure) in self.totals() {
            writeln!(out, "{:>7}  {name}", percent(figure))?;
        }
        for (name, &figure) in &self.fields {
            writeln!(out, "{:>7}  of {name:?}", percent(figure))?;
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
        assert_eq!(scores.fields, fields.map(|(name, figure)| (name.to_owned(), figure)).into());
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
