//! Divides an answer's log-probability among its fields.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use vlft_data::answer::{split_reasoning, unfenced};

/// The model's own log-probabilities, before any calibration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Likelihood {
    /// In the order of the answer. Plain text has none.
    pub(crate) fields: Vec<FieldLikelihood>,
    /// Of the answer's other tokens, such as keys, with the stop token and without the reasoning.
    pub(super) rest: f32,
    /// The answer cannot be right: it is cut off, or is broken JSON.
    pub(crate) has_failed: bool,
    /// The question is not that of the training, so no calibration holds for it.
    pub(super) is_of_other_question: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FieldLikelihood {
    pub(super) path: Vec<Step>,
    pub(super) logprob: f32,
}

/// From a JSON value to one inside it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Step {
    Index(usize),
    Key(String),
}

impl FieldLikelihood {
    /// Such as `items[0].price`.
    pub(crate) fn name(&self) -> String {
        self.spelled(|index| format!("[{index}]"))
    }

    /// Such as `items[].price`, as in the scores.
    pub(super) fn shared_name(&self) -> String {
        self.spelled(|_| "[]".into())
    }

    fn spelled(&self, index: impl Fn(usize) -> String) -> String {
        self.path.iter().fold(String::new(), |name, step| match step {
            Step::Index(at) => name + &index(*at),
            Step::Key(key) if name.is_empty() => key.clone(),
            Step::Key(key) => format!("{name}.{key}"),
        })
    }

    /// Whether the value is, or lies inside, the answer's member `key`.
    pub(crate) fn is_under(&self, key: &str) -> bool {
        matches!(self.path.first(), Some(Step::Key(first)) if first == key)
    }

    pub(crate) fn value_in<'a>(&self, answer: &'a Value) -> Option<&'a Value> {
        self.path.iter().try_fold(answer, |value, step| match step {
            Step::Index(at) => value.get(at),
            Step::Key(key) => value.get(key),
        })
    }
}

impl Likelihood {
    pub(crate) fn failed() -> Self {
        Self { has_failed: true, ..Self::default() }
    }

    /// `tokens` has each token's bytes and log-probability. The stop token has no bytes.
    pub(crate) fn new(tokens: &[(&[u8], f32)], is_cut_off: bool, expects_json: bool) -> Self {
        let bytes = Vec::from_iter(tokens.iter().flat_map(|(bytes, _)| bytes.iter().copied()));
        // A stray byte becomes one of text, so that no position moves.
        let text = String::from_iter(
            bytes.utf8_chunks().map(|chunk| chunk.valid().to_owned() + &"?".repeat(chunk.invalid().len())),
        );
        let span_of = |part: &str| {
            let start = part.as_ptr() as usize - text.as_ptr() as usize;
            start..start + part.len()
        };
        let answer = split_reasoning(&text).1;
        let json = unfenced(answer).unwrap_or(answer).trim();
        let mut leaves = Vec::new();
        // Parsing it whole first limits the depth.
        let is_json = json.starts_with(['{', '[']) && serde_json::from_str::<Value>(json).is_ok();
        if is_json {
            find_leaves(json, &mut Vec::new(), &mut leaves);
        }
        leaves.sort_by_key(|(_, leaf)| span_of(leaf).start);

        // The token after a number decides that it ends there, as a closing quote does for a string.
        let ends_itself = |leaf: &str| !leaf.ends_with(|last: char| last.is_ascii_digit());
        let spans =
            leaves.iter().map(|(_, leaf)| span_of(leaf).start..span_of(leaf).end + usize::from(!ends_itself(leaf)));
        let spans: Vec<Range<usize>> = spans.collect();
        let mut fields = Vec::from_iter(leaves.into_iter().map(|(path, _)| FieldLikelihood { path, logprob: 0.0 }));
        let mut rest = 0.0;
        let mut start = 0;
        for &(bytes, logprob) in tokens {
            let end = start + bytes.len();
            let next = spans.partition_point(|span| span.end <= start);
            match spans.get(next).filter(|span| span.start < end) {
                Some(_) => fields[next].logprob += logprob,
                None if end > span_of(answer).start || bytes.is_empty() => rest += logprob,
                None => {}
            }
            start = end;
        }
        let has_failed = is_cut_off || (!is_json && (expects_json || json.starts_with("{\"")));
        Self { fields, rest, has_failed, is_of_other_question: false }
    }

    pub(crate) fn for_other_question(self, is_of_other_question: bool) -> Self {
        Self { is_of_other_question, ..self }
    }
}

/// Adds the path and the text of each value that has none inside it.
fn find_leaves<'a>(json: &'a str, path: &mut Vec<Step>, leaves: &mut Vec<(Vec<Step>, &'a str)>) {
    let members = serde_json::from_str::<BTreeMap<String, &RawValue>>(json).into_iter().flatten();
    let items = serde_json::from_str::<Vec<&RawValue>>(json).into_iter().flatten().enumerate();
    let children = members.map(|(key, raw)| (Step::Key(key), raw)).chain(items.map(|(at, raw)| (Step::Index(at), raw)));
    let children = Vec::from_iter(children);
    if children.is_empty() && !path.is_empty() {
        leaves.push((path.clone(), json));
    }
    for (step, raw) in children {
        path.push(step);
        find_leaves(raw.get(), path, leaves);
        path.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tokens are between bars, and the n-th has the log-probability -2ⁿ.
    fn of(text: &str, expects_json: bool) -> (Vec<(String, u32)>, u32, bool) {
        let tokens = Vec::from_iter(text.split('|').zip(0..).map(|(token, n)| (token.as_bytes(), -2f32.powi(n))));
        let Likelihood { fields, rest, has_failed, .. } = Likelihood::new(&tokens, false, expects_json);
        (fields.iter().map(|field| (field.name(), -field.logprob as u32)).collect(), -rest as u32, has_failed)
    }

    #[test]
    fn a_field_has_the_tokens_that_spell_and_end_it() {
        let (fields, rest, has_failed) = of(r#"So.|</think>| {"|z|":| "|é|",| "|a|": [{"n":| 1|2|}]|}|"#, true);
        assert_eq!(fields, [("z".into(), 0b1110_0000), ("a[0].n".into(), 0b11_1000_0000_0000)]);
        assert_eq!((rest, has_failed), (0b1100_0111_0001_1100, false));
    }

    #[test]
    fn text_is_one_whole_and_broken_json_has_failed() {
        assert_eq!(of("Al|der|", false), (Vec::new(), 7, false));
        assert!(of("Al|der|", true).2 && of(r#"{"a":| 1|"#, false).2);
    }
}
