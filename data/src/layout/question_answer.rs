//! A column for the answer, and perhaps one for the question: vlft's image and text, TRL's prompt and completion,
//! Alpaca, and Roboflow's prefix and suffix.

use anyhow::{Context as _, Result, bail, ensure};

use super::answer::refuse_spreadsheet_error;
use super::question::{ask, messages_in_cell};
use super::turns::{Context, Turns};
use crate::columns::{ALTERNATIVES, ANSWERS, Columns, QUESTIONS, is_answer_column, is_one_of, is_question_column};
use crate::conversation::{Role, is_list_of_messages};
use crate::value::Value;

/// In a wider sheet, these two are more likely fields of a person's name.
pub(super) fn has_prefix_and_suffix(columns: &Columns, context: &Context) -> bool {
    ["prefix", "suffix"].iter().all(|name| columns.get(name).is_some())
        && (!context.is_sheet || columns.unused.len() <= 3)
}

pub(super) fn read(columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let options = turns.context.options;
    let has = |names: [&str; 2]| names.iter().all(|name| columns.get(name).is_some());
    // A well-known pair of columns decides the question and the answer, whatever other columns the record has.
    let is_native = has(["image_path", "text"]) && options.answer_column.is_none();
    let (questions, answers): (&[_], &[_]) = match () {
        () if is_native => (if options.prompt.is_some() { &[] } else { QUESTIONS }, &["text"]),
        () if has(["prompt", "completion"]) => (&["prompt"], &["completion"]),
        () if has(["instruction", "output"]) => (&["instruction"], &["output"]),
        () if !columns.has_any(ANSWERS) && has_prefix_and_suffix(columns, turns.context) => (&["prefix"], &["suffix"]),
        () if !columns.has_any(ANSWERS) && columns.has_any(&["assistant"]) => (&["user", "human"], &["assistant"]),
        () if !columns.has_any(ANSWERS) => (QUESTIONS, ALTERNATIVES),
        () => (QUESTIONS, ANSWERS),
    };
    let is_not_question = |name: &&str| Some(*name) != options.prompt_column.as_deref();
    let answers = Vec::from_iter(answers.iter().copied().filter(is_not_question));
    let is_turns = |name: &&str| columns.get(name).is_some_and(is_list_of_messages);
    if options.ignores_answers
        && !answers.iter().copied().chain(options.answer_column.as_deref()).any(|name| is_turns(&name))
    {
        columns.unused.retain(|(name, _)| !is_answer_column(name, options) || is_question_column(name, options));
        return ask(columns, turns, questions).map(drop);
    }
    let name = columns.choose("answer_column", options.answer_column.as_deref(), &answers)?.with_context(|| {
        format!(
            "a record needs \"messages\", or an answer such as \"text\", but this one has {}; set \
             data.answer_column, to a column or to a list of fields, or data.messages_column",
            columns.names()
        )
    })?;
    let mut answer = columns.take(name)?;
    if turns.context.is_sheet && !options.keeps_broken_json {
        refuse_spreadsheet_error(&answer, name)?;
    }
    if is_one_of(name, ALTERNATIVES) {
        answer = only_alternative(answer, name, options.answer_column.is_some())?;
    }
    let is_asked_in_messages = ask(columns, turns, questions)?;

    let is_answer = |message: &Value| Role::of(message).is_ok_and(|role| role == Role::Assistant);
    // After a plain question, a cell with a whole conversation stays text: it transcribes a conversation in the image.
    if let Some(messages) = messages_in_cell(&answer, name)?
        && (is_asked_in_messages || messages.items().iter().all(is_answer))
    {
        answer = messages;
    }
    turns.push_answer(&answer, name)
}

/// The one answer in a list of right ones: strings, or objects with an "answer" as in VQAv2. Another kind of value is
/// the answer as it stands only if the config `is_naming` its column.
fn only_alternative(list: Value, name: &str, is_naming: bool) -> Result<Value> {
    let parsed = list.nested_json();
    let items = parsed.as_ref().unwrap_or(&list);
    let answers = items.items().iter().map(|item| if item.is_nested() { item.get("answer") } else { item });
    let answers = Vec::from_iter(answers);
    let is_plain = matches!(items, Value::List(_))
        && answers.iter().all(|answer| matches!(answer, Value::Text(_) | Value::Literal(_)));
    if !is_plain {
        ensure!(
            is_naming || !items.is_nested(),
            "{name:?} is not a list of strings; to train on its JSON, name it in data.answer_column"
        );
        return Ok(list);
    }
    match &answers[..] {
        [] => Ok(Value::Null),
        [first, others @ ..] if others.iter().all(|other| other == first) => Ok((*first).clone()),
        _ if is_naming && parsed.is_some() => Ok(list),
        _ => bail!("{name:?} has answers that differ, which may be one answer or several; keep one, as a string"),
    }
}
