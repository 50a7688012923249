//! An example's card in a report: its images beside its answers, with the differences or the doubts marked.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use similar::{Algorithm, DiffTag};
use vlft_data::Example;
use vlft_data::answer::{split_reasoning, unfenced};

use super::pictures::Images;
use crate::scoring::{Confidence, Doubt, Likelihood, Metric, Prediction, Tally, percent};

/// A text as spans, each with whether it differs from the other text.
type Marked = Vec<(String, bool)>;

#[derive(Default, Serialize)]
pub(crate) struct Card {
    name: String,
    link: Option<String>,
    facts: Vec<String>,
    #[serde(skip)]
    pub(super) images: Images,
    expected: Option<Marked>,
    generated: Option<Marked>,
    fields: Vec<Field>,
    /// The first scored answer, usually from before training.
    before: Option<String>,
}

#[derive(Serialize)]
struct Field {
    name: String,
    text: String,
    confidence: String,
    doubt: Option<Doubt>,
}

pub(super) fn file_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

impl Card {
    /// It is named after its image files, or else after its record.
    fn of(example: &Example) -> Self {
        let files = example.images.iter().filter(|image| image.is_file());
        let mut names = Vec::from_iter(files.map(|image| file_name(&image.path.to_string_lossy()).to_owned()));
        names.dedup();
        let place = file_name(&example.place).to_owned();
        let (name, facts) = if names.is_empty() { (place, Vec::new()) } else { (names.join(", "), vec![place]) };
        Self { name, facts, images: Images::Checked(example.images.clone()), ..Self::default() }
    }

    pub(super) fn of_loss(example: &Example, loss: f32) -> Result<Self> {
        let mut card = Self { expected: Some(vec![(example.answer()?, false)]), ..Self::of(example) };
        card.facts.push(format!("loss {loss:.3}"));
        Ok(card)
    }

    /// The cards of scored answers: first those with the largest share of wrong fields, and then of wrong letters.
    pub(super) fn worst_first(examples: &[Arc<Example>], answers: &[Prediction], before: &[Prediction]) -> Vec<Self> {
        let mut cards = Vec::new();
        for (number, (example, answer)) in examples.iter().zip(answers).enumerate() {
            let tallies = answer.tallies();
            let fields = tallies.get(&Metric::FieldAccuracy);
            let [exact, edits] =
                [Metric::ExactMatch, Metric::CharacterErrorRate].map(|metric| tallies[&metric].fraction());
            let [expected, generated] = marked(answer.texts()).map(Some);
            let before = before.get(number).map(|before| before.texts()[1].to_owned());
            let mut card = Self { expected, generated, before, ..Self::of(example) };
            card.facts.push(match fields {
                Some(Tally { part, whole }) => format!("{part} of {whole} fields right"),
                None => if exact == 1.0 { "right" } else { "wrong" }.into(),
            });
            card.facts.extend(answer.cut_off.then(|| "cut off".into()));
            cards.push(([fields.map_or(exact, |fields| fields.fraction()), exact, -edits], card));
        }
        cards.sort_by(|(a, _), (b, _)| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        cards.into_iter().map(|(_, card)| card).collect()
    }

    /// For an answer of which only the confidence is known.
    pub(crate) fn of_answer(
        name: &str,
        link: Option<String>,
        files: Vec<PathBuf>,
        text: &str,
        likelihood: &Likelihood,
        confidence: &Confidence,
    ) -> Self {
        let text = split_reasoning(text).1;
        let json: Value = serde_json::from_str(unfenced(text).unwrap_or(text)).unwrap_or_default();
        let fields = Vec::from_iter(likelihood.fields.iter().zip(&confidence.fields).map(|(field, &chance)| {
            let value = field.value_in(&json).unwrap_or(&Value::Null);
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            Field { name: field.name(), text, confidence: percent(chance), doubt: Doubt::of(chance) }
        }));
        let failure = likelihood.has_failed.then(|| "cut off, or not JSON".into());
        Self {
            name: if name.starts_with('/') { file_name(name) } else { name.trim_start_matches("../") }.to_owned(),
            link,
            facts: [format!("confidence {}", percent(confidence.answer))].into_iter().chain(failure).collect(),
            images: Images::Files(files),
            generated: fields.is_empty().then(|| vec![(text.to_owned(), false)]),
            fields,
            ..Self::default()
        }
    }
}

/// Compares word by word: matching single letters would scatter the marks.
fn marked(texts: [&str; 2]) -> [Marked; 2] {
    let words = texts.map(|text| {
        let characters: Vec<_> = text.chars().collect();
        let words = characters.chunk_by(|a, b| a.is_alphanumeric() && b.is_alphanumeric());
        words.map(String::from_iter).collect::<Vec<_>>()
    });
    let changes = similar::capture_diff_slices(Algorithm::Myers, &words[0], &words[1]);
    [0, 1].map(|side| {
        let spans = changes.iter().map(|change| {
            let (tag, old, new) = change.as_tag_tuple();
            (words[side][if side == 0 { old } else { new }].concat(), tag != DiffTag::Equal)
        });
        spans.filter(|(text, _)| !text.is_empty()).collect()
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_words_that_differ_are_marked() {
        let spelled = super::marked(["total: 12.40 €", "total: 12.46 € net"]).map(|spans| {
            String::from_iter(spans.into_iter().map(|(text, differs)| if differs { format!("[{text}]") } else { text }))
        });
        assert_eq!(spelled, ["total: 12.[40] €", "total: 12.[46] €[ net]"]);
    }
}
