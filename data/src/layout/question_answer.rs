//! Layouts with a question column and an answer column: vlft's image and text, TRL's prompt and completion, and Alpaca.

use anyhow::{Context, Result, bail};

use super::messages::{Turns, items, messages_in_cell, split_at_markers};
use crate::ReadOptions;
use crate::columns::{ANSWERS, Columns, QUESTIONS};
use crate::conversation::{Message, Role, is_list_of_messages};
use crate::value::Value;

/// Adds the record's turns. Returns whether the question came from `data.prompt`, which needs an image to ask about.
pub(super) fn read(columns: &mut Columns, turns: &mut Turns, options: &ReadOptions) -> Result<bool> {
    let has = |names: [&str; 2]| names.iter().all(|name| columns.get(name).is_some());
    // A well-known pair of columns decides the question and the answer, whatever other columns the record has.
    let is_native = has(["image_path", "text"]) && options.answer_column.is_none();
    let (questions, answers): (&[_], &[_]) = match () {
        () if is_native => (if options.prompt.is_some() { &[] } else { QUESTIONS }, &["text"]),
        () if has(["prompt", "completion"]) => (&["prompt"], &["completion"]),
        () if has(["instruction", "output"]) => (&["instruction"], &["output"]),
        () => (QUESTIONS, ANSWERS),
    };
    let is_not_question = |name: &&str| Some(*name) != options.prompt_column.as_deref();
    let answers = Vec::from_iter(answers.iter().copied().filter(is_not_question));
    let answer_name =
        columns.choose("answer_column", options.answer_column.as_deref(), &answers)?.with_context(|| {
            format!(
                "a record needs \"messages\", or an answer such as \"text\", but this one has {}; set \
                 data.answer_column or data.messages_column",
                columns.names()
            )
        })?;
    let mut answer = columns.take(answer_name)?;
    let question_name = columns.choose("prompt_column", options.prompt_column.as_deref(), questions)?;
    let question = question_name.map(|name| columns.take(name)).transpose()?.unwrap_or_default();

    let question = messages_in_cell(&question, question_name.unwrap_or_default())?.unwrap_or(question);
    let is_answer = |message: &Value| Role::of(message).is_ok_and(|role| role == Role::Assistant);
    // After a plain question, a cell with a whole conversation stays text: it transcribes a conversation in the image.
    if let Some(messages) = messages_in_cell(&answer, answer_name)?
        && (is_list_of_messages(&question) || messages.items().iter().all(is_answer))
    {
        answer = messages;
    }

    let uses_prompt = question.is_blank();
    if uses_prompt {
        let prompt = options.prompt.as_ref().or(options.recorded.prompt.as_ref());
        let prompt =
            prompt.context("the record has only an answer; set data.prompt to the question, or data.prompt_column")?;
        turns.messages.push(Message::new(Role::User, split_at_markers(prompt)));
    } else if is_list_of_messages(&question) {
        turns.is_context = true;
        turns.push_list(&question, question_name.unwrap_or_default())?;
        turns.is_context = false;
    } else if question_name == Some("instruction") {
        alpaca_question(question, columns, turns)?;
    } else {
        turns.push(Role::User, &question).context("the question")?;
    }
    turns.push_answer(&answer, answer_name)?;
    if !questions.is_empty() {
        turns.open_with_system(columns)?;
    }
    if let Some(text) = options.recorded.system.as_ref().filter(|_| turns.messages[0].role != Role::System) {
        turns.messages.insert(0, Message::of_text(Role::System, text));
    }
    Ok(uses_prompt)
}

/// As in LLaMA-Factory: earlier pairs of turns are under "history", and "input" follows the instruction.
fn alpaca_question(mut instruction: Value, columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let history = columns.take("history")?;
    if !history.is_blank() {
        for pair in items(&history, "history")?.iter() {
            let [question, answer] = pair.items() else { bail!("\"history\" must be a list of [question, answer]") };
            turns.push(Role::User, question).context("\"history\"")?;
            turns.push_answer(answer, "history")?;
        }
    }
    match (&mut instruction, columns.take("input")?) {
        (_, input) if input.is_blank() => {}
        (Value::Text(text), Value::Text(input) | Value::Literal(input)) => *text += &format!("\n{input}"),
        _ => bail!("\"instruction\" and \"input\" must be strings"),
    }
    turns.push(Role::User, &instruction).context("the question")
}
