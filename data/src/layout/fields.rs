//! An image and a column for each field. The answer is a JSON object of those columns, in their order.

use std::collections::HashSet;

use anyhow::{Context as _, Result, bail, ensure};

use super::answer;
use super::image_columns::number_of;
use super::piece::Piece;
use super::question::ask;
use super::question_answer::has_prefix_and_suffix;
use super::turns::{Context, Turns};
use crate::ReadOptions;
use crate::columns::{
    Columns, IMAGES, MESSAGES, QUESTIONS, SYSTEM, is_answer_column, is_image_column, is_one_of, is_question_column,
    is_same_name,
};
use crate::conversation::Role;
use crate::image::Source;
use crate::value::{Value, excerpt};

/// With one of these, the other columns are not what is to be read from the image.
const OF_OTHER_TASKS: &[&str] = &["chosen", "rejected", "annotations", "assistant"];
/// These are a question and its answer more often than two fields, so the config must say which.
const QUESTIONS_AND_ANSWERS: [[&str; 2]; 3] = [["problem", "solution"], ["input", "target"], ["input", "label"]];
/// Beside the image's column, one with such a word in its name says where the image came from.
const FILE_WORDS: [&str; 12] =
    ["file", "path", "pdf", "url", "link", "source", "original", "doc", "scan", "page", "image", "photo"];

fn holds_image(name: &str, value: &Value, options: &ReadOptions) -> bool {
    match &options.image_column {
        Some(named) => is_same_name(name, named),
        None => {
            is_one_of(name, IMAGES)
                || number_of(name).is_some_and(|_| value.is_blank())
                || value.holds(&Source::is_image)
        }
    }
}

/// pandas writes its index as a column without a name, and reads that back as "Unnamed: 0".
fn is_field(name: &str, value: &Value, options: &ReadOptions) -> bool {
    let is_unnamed = name.trim().is_empty() || name.starts_with("Unnamed: ") || name.starts_with("__index_level_");
    !is_unnamed && !holds_image(name, value, options) && !is_question_column(name, options) && !is_one_of(name, SYSTEM)
}

/// Unless `data.answer_column` lists the fields, the record must have an image, and no answer by name.
pub(super) fn fits(columns: &Columns, context: &Context) -> bool {
    let options = context.options;
    let has = |test: &dyn Fn(&str, &Value) -> bool| columns.unused.iter().any(|(name, value)| test(name, value));
    if options.names_answer() || has(&|name, _| is_answer_column(name, options)) {
        return !options.field_columns.is_empty();
    }
    let fields = Vec::from_iter(columns.unused.iter().filter(|(name, value)| is_field(name, value, options)));
    // Beside a question, or in JSON, one other key is more likely the answer under a name of its own.
    let has_question = has(&|name, _| is_question_column(name, options));
    let is_question_plain =
        options.prompt_column.is_some() || !has(&|name, _| is_one_of(name, QUESTIONS) && !is_same_name(name, "prompt"));
    let fewest = if context.is_sheet && !has_question { 1 } else { 2 };
    fields.len() >= fewest
        && is_question_plain
        && !fields.iter().any(|(_, value)| value.is_nested())
        && has(&|name, value| is_image_column(name, options) || holds_image(name, value, options))
        && !(columns.has_any(MESSAGES) || columns.has_any(OF_OTHER_TASKS) || has_prefix_and_suffix(columns, context))
}

pub(super) fn read(columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let options = turns.context.options;
    if !options.field_columns.is_empty() {
        let fields = take_named(columns, options)?;
        return push(fields, columns, turns);
    }
    refuse_ambiguous(columns, options)?;
    // A column like `file_name` is the image if no other is, even where its cell is empty or has no extension.
    let has_image = columns.unused.iter().any(|(name, value)| holds_image(name, value, options));
    let is_taken = |(name, value): &mut (String, Value)| {
        is_field(name, value, options) && (has_image || !is_image_column(name, options))
    };
    let fields = Vec::from_iter(columns.unused.extract_if(.., is_taken));
    turns.has_inferred_fields = true;
    match &fields[..] {
        // A lone column of JSON objects is the answer, and not a field of it.
        [(name, cell)] if matches!(cell.nested_json(), Some(Value::Object(_))) => {
            name_image_column(columns, options)?;
            ask(columns, turns, QUESTIONS)?;
            turns.push_answer(cell, name)
        }
        _ => push(fields, columns, turns),
    }
}

/// Refuses columns that could be fields, or else part of the question or of its images.
fn refuse_ambiguous(columns: &Columns, options: &ReadOptions) -> Result<()> {
    for [question, answer] in QUESTIONS_AND_ANSWERS {
        ensure!(
            columns.get(question).is_none() || columns.get(answer).is_none() || is_question_column(question, options),
            "{question:?} and {answer:?} may be a question and its answer; set data.prompt_column and \
             data.answer_column to them, or list the fields in data.answer_column"
        );
    }
    let names_image =
        |(name, value): &(String, Value)| is_image_column(name, options) && value.holds(&Source::is_image);
    if options.image_column.is_none() && columns.unused.iter().any(names_image) {
        for (name, value) in columns.unused.iter().filter(|(name, _)| !is_image_column(name, options)) {
            let is_about_files = FILE_WORDS.iter().any(|word| name.to_lowercase().contains(word));
            ensure!(
                is_about_files || number_of(name).is_some() || !value.holds(&Source::is_image),
                "{:?} may be a field or another image; list the fields in data.answer_column, or call it image_2",
                excerpt(name)
            );
        }
    }
    let system = columns.get("system").and_then(Value::as_text).unwrap_or_default();
    let is_sentence = system.split_whitespace().count() > 3 || system.trim_end().ends_with(['.', '!', '。']);
    ensure!(
        system.trim().is_empty() || is_sentence,
        "\"system\" may be a field or the system message; list the fields in data.answer_column, or call it system_prompt"
    );
    Ok(())
}

/// Takes the columns that `data.answer_column` lists. The fields have the config's spelling.
fn take_named(columns: &mut Columns, options: &ReadOptions) -> Result<Vec<(String, Value)>> {
    let fields = options.field_columns.iter().map(|name| {
        ensure!(
            columns.get(name).is_some() || options.ignores_answers,
            "data.answer_column lists {name:?}, but the record has {}",
            columns.names()
        );
        Ok((name.clone(), columns.take(name)?))
    });
    fields.collect()
}

/// Adds the question, and the `fields` as its answer.
pub(super) fn push(mut fields: Vec<(String, Value)>, columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let options = turns.context.options;
    if options.ignores_answers {
        name_image_column(columns, options)?;
        return ask(columns, turns, QUESTIONS).map(drop);
    }
    let mut names = HashSet::new();
    for (name, value) in &mut fields {
        ensure!(names.insert(name.clone()), "{:?} stands twice in the record; keep one", excerpt(name));
        answer::refuse_python(value.as_text().unwrap_or_default(), options)
            .with_context(|| format!("{:?}", excerpt(&name)))?;
        if turns.context.is_sheet {
            answer::refuse_spreadsheet_error(value, name)?;
            // A sheet has no other way to hold a list, such as an invoice's lines.
            *value = value.nested_json().unwrap_or(std::mem::take(value));
        }
    }
    ensure!(
        fields.iter().any(|(_, value)| !value.is_blank()),
        "every field is empty; fill them in, or remove the record"
    );
    name_image_column(columns, options)?;
    ask(columns, turns, QUESTIONS)?;
    turns.push_pieces(Role::Assistant, vec![Piece::Text(answer::text(&Value::Object(fields), options)?)])
}

/// Calls the image's column `image`, where only its values show what it is.
pub(super) fn name_image_column(columns: &mut Columns, options: &ReadOptions) -> Result<()> {
    let is_known = |(name, value): &(String, Value)| {
        (is_image_column(name, options) && !value.is_blank()) || number_of(name).is_some()
    };
    if options.image_column.is_some() || columns.unused.iter().any(is_known) {
        return Ok(());
    }
    let mut found = columns.unused.iter_mut().filter(|(_, value)| value.holds(&Source::is_image));
    let Some((first, _)) = found.next() else { return Ok(()) };
    if let Some((second, _)) = found.next() {
        let [first, second] = [first, second].map(excerpt);
        bail!("{first:?} and {second:?} both name images; call them image_1 and image_2, or set data.image_column");
    }
    *first = "image".into();
    Ok(())
}
