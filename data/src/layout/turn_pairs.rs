//! A list in which each item is a question and its answer: The Cauldron's `{user, assistant}`, ms-swift's
//! `{human, assistant}`, XTuner's `{input, output}`, or a list of the two.

use anyhow::{Context as _, Result, bail};

use super::turns::{Context, Turns, items};
use crate::ReadOptions;
use crate::columns::{Columns, IMAGES, MESSAGES, SYSTEM, is_answer_column, is_messages_column, is_one_of};
use crate::conversation::Role;
use crate::value::Value;

const QUESTION_KEYS: &[&str] = &["user", "human", "question", "query", "prompt", "instruction", "input", "q"];
const ANSWER_KEYS: &[&str] = &["assistant", "gpt", "bot", "answer", "response", "completion", "output", "a"];

fn key_in<'a>(pair: &'a Value, names: &[&str]) -> Option<&'a str> {
    let filled = || pair.members().iter().filter(|(_, value)| *value != Value::Null).map(|(key, _)| key.as_str());
    names.iter().find_map(|name| filled().find(|key| is_one_of(key, &[name])))
}

/// The messages column if it holds pairs, or else, in a record with no other answer, any column that does.
fn column(columns: &Columns, options: &ReadOptions) -> Option<usize> {
    let has_answer = options.names_answer()
        || options.messages_column.is_some()
        || columns.first_filled(MESSAGES).is_some()
        || columns.unused.iter().any(|(name, _)| is_answer_column(name, options));
    columns.unused.iter().position(|(name, list)| {
        let is_messages = !options.names_answer() && is_messages_column(name, options);
        if has_answer && !is_messages {
            return false;
        }
        let is_pair = |item: &Value| match item {
            Value::List(two) => is_messages && two.len() == 2 && two.iter().all(|text| text.as_text().is_some()),
            _ => {
                Role::of(item).is_err() && key_in(item, QUESTION_KEYS).is_some() && key_in(item, ANSWER_KEYS).is_some()
            }
        };
        list.nested_json().as_ref().unwrap_or(list).items().first().is_some_and(is_pair)
    })
}

pub(super) fn fits(columns: &Columns, context: &Context) -> bool {
    column(columns, context.options).is_some()
}

pub(super) fn read(columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let index = column(columns, turns.context.options).context("the record has no pairs of turns")?;
    let (name, list) = columns.unused.remove(index);
    turns.is_conversation = true;
    push_pairs(&list, &name, turns)?;
    turns.open_with_system(columns)
}

/// The list may also have single messages, as a `history` can.
pub(super) fn push_pairs(list: &Value, name: &str, turns: &mut Turns) -> Result<()> {
    for (number, item) in (1..).zip(items(list, name)?.iter()) {
        push_pair(item, name, turns).with_context(|| format!("item {number} of {name:?}"))?;
    }
    Ok(())
}

fn push_pair(pair: &Value, name: &str, turns: &mut Turns) -> Result<()> {
    if let [question, answer] = pair.items() {
        turns.push(Role::User, question)?;
        return turns.push_answer(answer, name);
    }
    if Role::of(pair).is_ok() {
        return turns.push_message(pair, name);
    }
    let Some((question_key, answer_key)) = key_in(pair, QUESTION_KEYS).zip(key_in(pair, ANSWER_KEYS)) else {
        bail!("it must be [question, answer], or an object with \"user\" and \"assistant\"");
    };
    let system_key = key_in(pair, SYSTEM).filter(|key| turns.turns.is_empty() && !pair.get(key).is_blank());
    if let Some(key) = system_key {
        turns.push(Role::System, pair.get(key))?;
    }
    // The pair's images belong to its question, and keys such as "loss" to its answer.
    let others = pair
        .members()
        .iter()
        .filter(|(key, _)| ![Some(question_key), Some(answer_key), system_key].contains(&Some(key)));
    let (images, others): (Vec<_>, Vec<_>) = others.cloned().partition(|(key, _)| is_one_of(key, IMAGES));
    for (role, key, mut members) in [("user", question_key, images), ("assistant", answer_key, others)] {
        members.extend([("role".into(), Value::Text(role.into())), ("content".into(), pair.get(key).clone())]);
        turns.push_message(&Value::Object(members), name)?;
    }
    Ok(())
}
