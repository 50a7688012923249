//! Label Studio's exports: JSON, with each task's `data` and `annotations`, and the flat JSON-MIN, CSV and TSV.
//! Each text, choice, number or date that was entered is a field.

use std::collections::HashMap;

use anyhow::{Context as _, Result, bail, ensure};

use super::turns::{Context, Turns};
use super::{fields, question_answer};
use crate::columns::{Columns, MESSAGES, SYSTEM, is_answer_column, is_one_of, is_question_column, is_task};
use crate::image::Source;
use crate::value::{Value, excerpt};

/// What a flat export adds to each task.
const BOOKKEEPING: [&str; 7] =
    ["id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"];
/// The keys of a result's `value` that hold what was entered.
const ENTRIES: [&str; 5] = ["text", "choices", "number", "datetime", "rating"];

pub(super) fn fits(columns: &Columns, context: &Context) -> bool {
    let has = |key: &str| columns.unused.iter().any(|(name, _)| name == key);
    let has_messages = context.options.messages_column.is_some() || columns.has_any(MESSAGES);
    is_task(&columns.unused) || (has("annotation_id") && has("annotator") && !has_messages)
}

pub(super) fn read(columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let options = turns.context.options;
    let is_flat = !is_task(&columns.unused);
    let mut entered = if !is_flat {
        let task = Value::Object(std::mem::take(&mut columns.unused));
        columns.unused = task.get("data").members().to_vec();
        if options.ignores_answers { Vec::new() } else { fields_of_task(&task)? }
    } else {
        columns.unused.retain(|(name, _)| !BOOKKEEPING.contains(&name.as_str()));
        let is_entered = |(name, value): &mut (String, Value)| {
            !(value.holds(&Source::is_image) || is_question_column(name, options) || is_one_of(name, SYSTEM))
        };
        columns.unused.extract_if(.., is_entered).map(flat_field).collect::<Result<_>>()?
    };
    // As in any other table, a usual name marks the answer, if it stands alone or beside a question.
    let has_answer = is_flat
        && entered.iter().any(|(name, _)| is_answer_column(name, options))
        && (entered.len() == 1 || columns.unused.iter().any(|(name, _)| is_question_column(name, options)));
    if !options.names_answer() && !has_answer {
        return fields::push(entered, columns, turns);
    }
    // What was entered replaces what the task was imported with. A control that was left empty has no result.
    columns.unused.retain(|(name, _)| !entered.iter().any(|(field, _)| field == name));
    columns.unused.append(&mut entered);
    if options.field_columns.is_empty() {
        fields::name_image_column(columns, options)?;
        return question_answer::read(columns, turns);
    }
    let named = options.field_columns.iter().map(|name| {
        let value = columns.take(name)?;
        Ok((name.clone(), if value == Value::Null { Value::Text(String::new()) } else { value }))
    });
    fields::push(named.collect::<Result<_>>()?, columns, turns)
}

/// The fields of the annotation that is marked as ground truth, or else those on which all annotations agree.
fn fields_of_task(task: &Value) -> Result<Vec<(String, Value)>> {
    let is_set = |annotation: &Value, key| *annotation.get(key) == Value::Literal("true".into());
    let all = task.first_of(&["annotations", "completions"]).items().iter();
    let mut kept = Vec::from_iter(all.filter(|annotation| !is_set(annotation, "was_cancelled")));
    if kept.iter().any(|annotation| is_set(annotation, "ground_truth")) {
        kept.retain(|annotation| is_set(annotation, "ground_truth"));
    }
    let mut annotations = kept.into_iter().map(|annotation| fields_of_results(annotation.get("result").items()));
    let first = annotations.next().context("the task has no annotation; label it, or remove it")??;
    for other in annotations {
        let other = other?;
        let agrees = other.len() == first.len() && other.iter().all(|field| first.contains(field));
        ensure!(agrees, "the task's annotations differ; delete all but one, or mark one as ground truth");
    }
    Ok(first)
}

/// A field has its control's name. Text that transcribes a labelled region, as in the OCR template, has that label.
fn fields_of_results(results: &[Value]) -> Result<Vec<(String, Value)>> {
    let mut regions = HashMap::<&str, Region>::new();
    for result in results {
        let Some(id) = result.get("id").as_text() else { continue };
        let region = regions.entry(id).or_default();
        let label = result.get("value").first_of(&["labels", "rectanglelabels", "polygonlabels"]).items().first();
        region.label = region.label.or(label.and_then(Value::as_text));
        region.has_entry |= *result.get("value").first_of(&ENTRIES) != Value::Null;
    }
    let mut indices = HashMap::new();
    let mut fields = Vec::<(String, Vec<Value>)>::new();
    for result in results {
        let region = result.get("id").as_text().and_then(|id| regions.get(id));
        let entry = result.get("value").first_of(&ENTRIES);
        if *entry == Value::Null {
            ensure!(region.is_some_and(|region| region.has_entry), not_text(result.get("type")));
            continue;
        }
        let name = region.and_then(|region| region.label).or(result.get("from_name").as_text());
        let name = name.context("a result has no \"from_name\"")?;
        let index = *indices.entry(name).or_insert(fields.len());
        if index == fields.len() {
            fields.push((name.to_owned(), Vec::new()));
        }
        fields[index].1.extend_from_slice(if entry.is_nested() { entry.items() } else { std::slice::from_ref(entry) });
    }
    Ok(fields.into_iter().map(|(name, entries)| (name, one_or_list(entries))).collect())
}

/// The results that share an id.
#[derive(Default)]
struct Region<'a> {
    label: Option<&'a str>,
    has_entry: bool,
}

/// A flat export has a single text or choice as it is, and wraps anything else as a result's `value` does.
fn flat_field((name, cell): (String, Value)) -> Result<(String, Value)> {
    let value = cell.nested_json().unwrap_or(cell);
    if value.holds(&|region| *region.get("original_width") != Value::Null) {
        bail!("{:?} has regions, which a flat export parts from their text; export the tasks as JSON", excerpt(name));
    }
    let entry = match value.items() {
        [only] => only.first_of(&ENTRIES),
        _ => value.first_of(&ENTRIES),
    };
    Ok((name, if *entry == Value::Null { value } else { entry.clone() }))
}

fn one_or_list(mut entries: Vec<Value>) -> Value {
    if entries.len() == 1 { entries.remove(0) } else { Value::List(entries) }
}

fn not_text(kind: &Value) -> String {
    format!("a result of the type {} has no text; write what the model is to answer in a TextArea", excerpt(kind))
}
