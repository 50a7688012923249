//! Checks that compare a data set's answers with each other: for broken JSON, rare keys and contradictions.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::Result;
use serde_json::Value;

use crate::answer::{are_equal, compare_fields, split_reasoning, unfenced};
use crate::value::excerpt;
use crate::{Dataset, Example, Faults};

/// Once this share of the answers is JSON, every answer to a question that has a JSON answer must be JSON too.
const NEARLY_ALL: f64 = 0.8;
/// A key is rare if only one answer has it, or at most one in this many.
const RARE_ONE_IN: usize = 10;
/// Among fewer answers no key is rare.
const FEWEST_ANSWERS: usize = 5;
const LISTED: usize = 10;
/// Where the keys come from the documents, there is no end to them.
const MOST_FIELDS: usize = 100;

/// An example's last answer.
struct Answer {
    text: String,
    json: serde_json::Result<Value>,
}

impl Answer {
    fn of(example: &Example) -> Result<Self> {
        let (_, whole) = example.texts.read()?;
        let (_, text) = split_reasoning(&whole);
        Ok(Self { json: serde_json::from_str(unfenced(text).unwrap_or(text)), text: text.to_owned() })
    }

    /// The answer's JSON, if it is an object or a list.
    fn fields(&self) -> Option<&Value> {
        self.json.as_ref().ok().filter(|json| json.is_object() || json.is_array())
    }

    fn equals(&self, other: &Self) -> bool {
        self.fields().zip(other.fields()).map_or(self.text == other.text, |(ours, theirs)| are_equal(ours, theirs))
    }
}

impl Dataset {
    /// Moves to `faults` the examples whose answer should be JSON, and is not.
    pub(crate) fn remove_broken_json(&mut self, faults: &mut Faults) -> Result<()> {
        let mut json_answers = 0;
        let mut json_questions = HashSet::new();
        for example in &self.examples {
            if Answer::of(example)?.fields().is_some() {
                json_answers += 1;
                json_questions.insert(example.texts.question);
            }
        }
        let share = f64::from(json_answers) / self.len() as f64;
        for example in std::mem::take(&mut self.examples) {
            let Answer { text, json } = Answer::of(&example)?;
            let must_be_json = (share > 0.5 && text.starts_with(['{', '[', '`']))
                || (share >= NEARLY_ALL && json_questions.contains(&example.texts.question));
            match json.err().filter(|_| must_be_json) {
                None => self.examples.push(example),
                Some(error) => faults.add(
                    example.place.clone(),
                    format!("most answers are JSON, and {:?} is not ({error}); correct it", excerpt(text)),
                ),
            }
        }
        Ok(())
    }

    /// Warns of rare keys, and returns the first top-level ones.
    pub(crate) fn survey_keys(&self) -> Result<Vec<String>> {
        let mut answers = 0;
        let mut fields = Vec::<String>::new();
        // For each key, how many answers have it, and the places of the first few.
        let mut places = BTreeMap::<String, (usize, Vec<&str>)>::new();
        for example in &self.examples {
            let answer = Answer::of(example)?;
            let mut names = BTreeSet::new();
            let Some(json) = answer.fields() else { continue };
            answers += 1;
            for key in json.as_object().into_iter().flat_map(serde_json::Map::keys) {
                if fields.len() < MOST_FIELDS && !fields.contains(key) {
                    fields.push(key.clone());
                }
            }
            compare_fields(json, None, &mut |name, _| _ = names.insert(name.to_owned()));
            for name in names {
                let (count, first) = places.entry(name).or_default();
                *count += 1;
                first.extend((*count <= LISTED).then_some(example.place.as_str()));
            }
        }
        // An empty or null `items` is a leaf, but is no rare key if other answers have `items[].price`.
        let has_children = |name: &str| {
            let has = |part: String| places.range(part.clone()..).next().is_some_and(|(key, _)| key.starts_with(&part));
            name.is_empty() || has(format!("{name}.")) || has(format!("{name}["))
        };
        let rare =
            places.iter().filter(|(name, (count, _))| *count <= (answers / RARE_ONE_IN).max(1) && !has_children(name));
        let rare =
            rare.map(|(name, (count, first))| format!("{:?}: {}", excerpt(name), first_few(first, *count, ", ")));
        // If no key is in most answers, the keys come from the documents, and rare ones are expected.
        if answers >= FEWEST_ANSWERS && places.values().any(|(count, _)| 2 * count > answers) {
            let rare = Vec::from_iter(rare);
            warn(&format!("these keys are in few of the {answers} answers; check their spelling"), &rare, rare.len());
        }
        Ok(fields)
    }

    pub(crate) fn warn_of_contradictions(&self) -> Result<()> {
        let mut firsts = HashMap::new();
        let mut pairs = Vec::new();
        let mut count = 0;
        for example in &self.examples {
            match firsts.entry(example.question_digest()) {
                Entry::Vacant(entry) => _ = entry.insert(example),
                Entry::Occupied(first) if Answer::of(first.get())?.equals(&Answer::of(example)?) => {}
                Entry::Occupied(first) => {
                    count += 1;
                    pairs.extend((count <= LISTED).then(|| format!("{} and {}", first.get().place, example.place)));
                }
            }
        }
        warn(
            "these records give different answers to the same question on the same images; keep the right one",
            &pairs,
            count,
        );
        Ok(())
    }
}

fn warn(heading: &str, lines: &[String], count: usize) {
    if !lines.is_empty() {
        log::warn!("{heading}:\n  {}", first_few(lines, count, "\n  "));
    }
}

/// `items` are the first of `count`.
fn first_few(items: &[impl AsRef<str>], count: usize, separator: &str) -> String {
    let more = (count > LISTED).then(|| format!("and {} more", count - LISTED));
    Vec::from_iter(items.iter().take(LISTED).map(AsRef::as_ref).chain(more.as_deref())).join(separator)
}
