//! One generated answer against the expected one: always as text, and field by field where that is JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vlft_data::answer::{are_equal, compare_fields, split_reasoning, unfenced};

use super::intervals::Tally;
use super::likelihood::Likelihood;

/// An example's expected and generated answers, without their stop tokens. This is a line of a predictions file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Prediction {
    pub(crate) place: String,
    pub(crate) images: Vec<String>,
    /// A digest of the images. Empty in a file of format version 1.
    #[serde(default)]
    pub(crate) document: String,
    pub(crate) expected: String,
    pub(crate) generated: String,
    pub(crate) tokens: Vec<u32>,
    pub(crate) cut_off: bool,
    /// It is not in the file, as its last bits depend on the batch.
    #[serde(skip)]
    pub(crate) likelihood: Likelihood,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Metric {
    ValidJson,
    FieldAccuracy,
    FieldPrecision,
    ExactMatch,
    CharacterErrorRate,
    /// The accuracy of the values with one name.
    Field(String),
}

impl Metric {
    /// Its key in JSON, and its name in text.
    pub(crate) fn names(&self) -> (&str, &str) {
        match self {
            Self::ValidJson => ("valid_json", "valid JSON"),
            Self::FieldAccuracy => ("field_accuracy", "fields right"),
            Self::FieldPrecision => ("field_precision", "field precision"),
            Self::ExactMatch => ("exact_match", "exact answers"),
            Self::CharacterErrorRate => ("character_error_rate", "character error rate"),
            Self::Field(name) => (name, name),
        }
    }

    pub(crate) fn is_field(&self) -> bool {
        matches!(self, Self::Field(_))
    }

    /// How a line of printed scores ends.
    pub(crate) fn label(&self) -> String {
        if self.is_field() { format!("of {:?}", self.names().1) } else { self.names().1.to_owned() }
    }
}

impl Prediction {
    /// The expected and the generated answer, without a Thinking model's reasoning.
    pub(crate) fn texts(&self) -> [&str; 2] {
        [&self.expected, &self.generated].map(|text| split_reasoning(text).1)
    }

    /// The expected answer, if it is a JSON object or list, and the generated answer, if it parses. A Markdown code
    /// fence is stripped only if the expected answer has one.
    pub(super) fn json(&self) -> Option<(Value, Option<Value>)> {
        let mut texts = self.texts();
        if unfenced(texts[0]).is_some() {
            texts = texts.map(|text| unfenced(text).unwrap_or(text));
        }
        let [expected, generated] = texts.map(|text| serde_json::from_str::<Value>(text).ok());
        Some((expected.filter(|value| value.is_object() || value.is_array())?, generated))
    }

    pub(super) fn is_exact(&self) -> bool {
        match self.json() {
            Some((expected, generated)) => generated.is_some_and(|generated| are_equal(&expected, &generated)),
            None => self.texts()[0] == self.texts()[1],
        }
    }

    pub(crate) fn tallies(&self) -> BTreeMap<Metric, Tally> {
        let [expected, generated] = self.texts();
        let edits = Tally { part: strsim::levenshtein(expected, generated), whole: expected.chars().count() };
        let mut tallies = BTreeMap::from([(Metric::CharacterErrorRate, edits)]);
        let mut count =
            |metric, is_hit| *tallies.entry(metric).or_default() += Tally { part: usize::from(is_hit), whole: 1 };
        count(Metric::ExactMatch, self.is_exact());
        if let Some((expected, generated)) = self.json() {
            count(Metric::ValidJson, generated.is_some());
            if let Some(generated) = &generated {
                compare_fields(generated, Some(&expected), &mut |_, is_right| count(Metric::FieldPrecision, is_right));
            }
            compare_fields(&expected, generated.as_ref(), &mut |name, is_right| {
                count(Metric::FieldAccuracy, is_right);
                count(Metric::Field(name.to_owned()), is_right);
            });
        }
        tallies
    }

    /// Answers with the same key are resampled together, as they are about the same images.
    pub(crate) fn document_key(&self) -> &str {
        // In format version 1 an embedded image has a name without an extension, which all share.
        let file = self.images.first().filter(|name| name.contains('.'));
        if self.document.is_empty() { file.unwrap_or(&self.place) } else { &self.document }
    }
}
