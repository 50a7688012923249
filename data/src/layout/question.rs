//! What comes before the answer in a record without messages: its system message, history and question.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use regex::Regex;

use super::markers::split_prompt;
use super::piece::Piece;
use super::turn_pairs::push_pairs;
use super::turns::{Turns, items};
use crate::columns::{Columns, is_same_name};
use crate::conversation::{Role, is_list_of_messages};
use crate::value::Value;

pub(super) const HISTORY: [&str; 3] = ["history", "chat_history", "conversation_history"];

/// Matches text that is a list of messages, in JSON's double quotes or in Python's single ones.
static PRINTED_MESSAGES: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?s)^\s*\[\s*\{.*["'](?:role|from)["']\s*:\s*["'](?i:system|user|human|assistant|gpt|model)["']"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// Parses a table's cell, if its text is a list of messages.
pub(super) fn messages_in_cell(cell: &Value, name: &str) -> Result<Option<Value>> {
    if !cell.as_text().is_some_and(|text| text.trim_start().starts_with('[') && PRINTED_MESSAGES.is_match(text)) {
        return Ok(None);
    }
    Ok(Some(Value::List(items(cell, name)?.into_owned())).filter(is_list_of_messages))
}

/// Adds the turns before the answer. The question is in `data.prompt_column`, or in the one of the `usual` columns that
/// the record has, or else is `data.prompt`. Returns whether it was a list of messages.
pub(super) fn ask(columns: &mut Columns, turns: &mut Turns, usual: &[&str]) -> Result<bool> {
    let options = turns.context.options;
    let name = columns.choose("prompt_column", options.prompt_column.as_deref(), usual)?;
    let question = name.map(|name| columns.take(name)).transpose()?.unwrap_or_default();
    let name = name.unwrap_or_default();
    let question = messages_in_cell(&question, name)?.unwrap_or(question);

    // A "history" of prose, such as a patient's, is no list of turns.
    let opens_turns = |rest: &str| rest.trim_start().starts_with(['[', '{', '(', ']']);
    let is_list = |list: &Value| {
        list.is_nested() || list.as_text().and_then(|text| text.strip_prefix('[')).is_some_and(opens_turns)
    };
    if let Some(history) = HISTORY.into_iter().find(|history| columns.get(history).is_some_and(is_list)) {
        push_pairs(&columns.take(history)?, history, turns)?;
    }
    let is_messages = is_list_of_messages(&question);
    if question.is_blank() {
        let prompt = options.prompt.as_ref().or(options.recorded.prompt.as_ref());
        let prompt =
            prompt.context("the record has only an answer; set data.prompt to the question, or data.prompt_column")?;
        turns.needs_image = true;
        turns.push_pieces(Role::User, split_prompt(prompt))?;
    } else if is_messages {
        turns.is_context = true;
        turns.push_list(&question, name)?;
        turns.is_context = false;
    } else if is_same_name(name, "instruction") {
        turns.push(Role::User, &with_input(question, columns)?).context("the question")?;
    } else {
        turns.push(Role::User, &question).context("the question")?;
    }
    turns.open_with_system(columns)?;
    if let Some(text) = options.recorded.system.as_ref().filter(|_| !turns.has_system()) {
        turns.push_pieces(Role::System, vec![Piece::Text(text.clone())])?;
        turns.turns.rotate_right(1);
    }
    Ok(is_messages)
}

/// As in LLaMA-Factory's Alpaca layout, "input" follows the instruction.
fn with_input(mut instruction: Value, columns: &mut Columns) -> Result<Value> {
    match (&mut instruction, columns.take("input")?) {
        (_, input) if input.is_blank() => {}
        (Value::Text(text), Value::Text(input) | Value::Literal(input)) => *text += &format!("\n{input}"),
        _ => bail!("\"instruction\" and \"input\" must be strings"),
    }
    Ok(instruction)
}
