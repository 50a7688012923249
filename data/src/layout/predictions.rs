//! The rows that `vlft predict` writes, which are training data once a person has corrected them.
//!
//! A sheet's cell has no type that a spreadsheet is sure to keep. So where its fields are not plain text, a row has the
//! column [`FIELD_TYPES`], which says how to read each.

use anyhow::{Context as _, Result, bail, ensure};

use super::answer::refuse_spreadsheet_error;
use super::turns::Context;
use crate::ReadOptions;
use crate::columns::{ANSWERS, Columns, MESSAGES, is_answer_column, is_one_of, is_same_name};
use crate::value::{Value, excerpt};

pub(crate) const IMAGE_PATH: &str = "image_path";
/// An answer that has no fields.
pub(crate) const TEXT: &str = "text";
pub(crate) const CONFIDENCE: &str = "confidence";
pub(crate) const PROMPT: &str = "prompt";
pub(crate) const FIELD_TYPES: &str = "field_types";

/// How a cell is read. It is spelled `text` or `json`, perhaps followed by `or null` or `or absent`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CellType {
    pub(crate) is_json: bool,
    pub(crate) if_empty: Empty,
}

/// What an empty cell stands for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Empty {
    #[default]
    Text,
    Null,
    Absent,
}

impl CellType {
    pub(crate) fn spelling(self) -> String {
        let ending = match self.if_empty {
            Empty::Text => "",
            Empty::Null => " or null",
            Empty::Absent => " or absent",
        };
        format!("{}{ending}", if self.is_json { "json" } else { "text" })
    }

    fn parse(spelling: &Value) -> Result<Self> {
        let of_kind = |is_json| [Empty::Text, Empty::Null, Empty::Absent].map(|if_empty| Self { is_json, if_empty });
        let mut all = [false, true].into_iter().flat_map(of_kind);
        let found = all.find(|cell_type| spelling.as_text() == Some(&cell_type.spelling()));
        found.with_context(|| format!("{FIELD_TYPES:?} has the unknown type {}; undo that edit", excerpt(spelling)))
    }

    /// `None` for a field that the answer lacks.
    fn read(self, cell: &str) -> Result<Option<Value>> {
        Ok(match self.if_empty {
            Empty::Null if cell.is_empty() => Some(Value::Null),
            Empty::Absent if cell.is_empty() => None,
            _ if !self.is_json => Some(Value::Text(cell.to_owned())),
            // A spreadsheet writes TRUE.
            _ if matches!(cell, "TRUE" | "FALSE") => Some(Value::Literal(cell.to_lowercase())),
            _ => Some(Value::parse(cell).ok().with_context(|| {
                format!("{:?} is no number or JSON; write it like 12.50, or put text in double quotes", excerpt(cell))
            })?),
        })
    }
}

/// A number from 0 to 1, however a spreadsheet shows it, or an empty cell.
fn is_chance(cell: &Value) -> bool {
    match cell {
        Value::Text(text) | Value::Literal(text) if !cell.is_blank() => {
            let (digits, whole) = text.trim().strip_suffix('%').map_or((text.as_str(), 1.0), |digits| (digits, 100.0));
            digits.trim().replace(',', ".").parse().is_ok_and(|number: f64| (0.0..=whole).contains(&number))
        }
        _ => cell.is_blank(),
    }
}

/// Whether the record is a row whose other columns are all fields, whatever their names.
pub(crate) fn has_field_types(record: &Value) -> bool {
    [FIELD_TYPES, IMAGE_PATH].iter().all(|key| record.members().iter().any(|(name, _)| is_same_name(name, key)))
}

/// What [`unwrap`] has found.
#[derive(Default)]
pub(super) struct Unwrapped {
    /// Those to read the record with, if the config's names of columns are meant for other files.
    pub(super) options: Option<ReadOptions>,
    pub(super) is_cut_off: bool,
}

/// If the record is one of `vlft predict`, takes its confidences out.
pub(super) fn unwrap(columns: &mut Columns, context: &Context) -> Result<Unwrapped> {
    let options = context.options;
    let has = |key: &str| columns.get(key).is_some();
    let types = columns.unused.iter().rposition(|(name, _)| is_same_name(name, FIELD_TYPES));
    let is_cut_off = columns.get("cut_off") == Some(&Value::Literal("true".into()));
    if let Some(types) = types.filter(|_| context.is_sheet && has(IMAGE_PATH)) {
        columns.unused = typed_row(std::mem::take(&mut columns.unused), types, options)?;
    } else if [TEXT, CONFIDENCE, "field_confidence"].into_iter().all(has) && (has(IMAGE_PATH) || has("images")) {
        columns.unused.retain(|(name, _)| !is_one_of(name, &[CONFIDENCE, "field_confidence", "cut_off"]));
        let text = columns.take(TEXT)?;
        columns.unused.push(("completion".into(), text));
    } else if context.is_sheet && has(IMAGE_PATH) && has(CONFIDENCE) {
        return Ok(Unwrapped { options: plain_row(columns, options)?, is_cut_off: false });
    } else {
        return Ok(Unwrapped::default());
    }
    Ok(Unwrapped { options: Some(without_names(options)), is_cut_off })
}

/// A row without types is read as any sheet's, but for its confidence.
fn plain_row(columns: &mut Columns, options: &ReadOptions) -> Result<Option<ReadOptions>> {
    if options.field_columns.iter().chain(&options.answer_column).any(|name| is_same_name(name, CONFIDENCE)) {
        return Ok(None);
    }
    let position = |key| columns.unused.iter().position(|(name, _)| is_same_name(name, key)).unwrap_or(0);
    let [image, confidence] = [IMAGE_PATH, CONFIDENCE].map(position);
    let cell = &columns.unused[confidence].1;
    let has_answer = columns.unused.iter().any(|(name, _)| is_answer_column(name, options) || is_one_of(name, ANSWERS));
    if !has_answer && !columns.has_any(MESSAGES) {
        ensure!(
            is_chance(cell) || options.ignores_answers,
            "{CONFIDENCE:?} is {}, so it may be a field or a note; clear the cell, or list the fields in data.answer_column",
            excerpt(cell)
        );
        refuse_strays(&columns.unused[..image], options)?;
        refuse_strays(&columns.unused[confidence.max(image) + 1..], options)?;
    }
    columns.unused.remove(confidence);
    let named = [&options.image_column, &options.prompt_column, &options.answer_column, &options.messages_column];
    if named.into_iter().flatten().chain(&options.field_columns).all(|name| columns.get(name).is_some()) {
        return Ok(None);
    }
    // The listed fields still apply, unless the row has the whole answer.
    let field_columns = if columns.get(TEXT).is_some() { Vec::new() } else { options.field_columns.clone() };
    Ok(Some(ReadOptions { field_columns, ..without_names(options) }))
}

fn without_names(options: &ReadOptions) -> ReadOptions {
    ReadOptions {
        image_column: None,
        prompt_column: None,
        answer_column: None,
        field_columns: Vec::new(),
        messages_column: None,
        ..options.clone()
    }
}

/// Refuses columns that a person has added outside the fields.
fn refuse_strays(strays: &[(String, Value)], options: &ReadOptions) -> Result<()> {
    let mut names = strays.iter().map(|(name, _)| name).filter(|name| !name.is_empty() && !is_same_name(name, PROMPT));
    match names.next().filter(|_| options.field_columns.is_empty() && !options.ignores_answers) {
        Some(name) => bail!(
            "{:?} may be a field or a note; move it between {IMAGE_PATH:?} and {CONFIDENCE:?}, delete it, or list the \
             fields in data.answer_column",
            excerpt(name)
        ),
        None => Ok(()),
    }
}

/// The row as a prompt-completion record. Its fields stand between the image and the confidence, and `types` is the
/// position of [`FIELD_TYPES`].
fn typed_row(mut row: Vec<(String, Value)>, types: usize, options: &ReadOptions) -> Result<Vec<(String, Value)>> {
    let image = row.iter().position(|(name, _)| is_same_name(name, IMAGE_PATH)).filter(|&at| at < types);
    let image = image.with_context(|| format!("{IMAGE_PATH:?} must stand before the fields; move it there"))?;
    let end =
        row[image..types].iter().rposition(|(name, _)| is_same_name(name, CONFIDENCE)).map_or(types, |at| image + at);
    let (_, types) = row.remove(types);
    let fields = Vec::from_iter(row.drain(image + 1..end));
    let mut record = vec![row.remove(image)];
    record.extend(row.extract_if(.., |(name, _)| is_same_name(name, PROMPT)));
    let mut confidence = row.extract_if(.., |(name, _)| is_same_name(name, CONFIDENCE));
    // The row of an answer that has failed is empty, and so is one of nulls.
    let has_failed = confidence.next().is_none_or(|(_, cell)| !cell.to_string().contains(|c| matches!(c, '1'..='9')));
    let is_empty = has_failed && fields.iter().all(|(_, cell)| cell.is_blank());
    drop(confidence);
    refuse_strays(&row, options)?;
    if !options.ignores_answers {
        ensure!(!is_empty, "every field is empty; fill them in, or remove the record");
        record.push(("completion".into(), Value::Text(answer(fields, &types, options)?)));
    }
    Ok(record)
}

fn answer(cells: Vec<(String, Value)>, types: &Value, options: &ReadOptions) -> Result<String> {
    let types = types.nested_json().filter(|types| matches!(types, Value::Object(_)));
    let types =
        types.with_context(|| format!("{FIELD_TYPES:?} is not filled in; copy that cell from a row like this"))?;
    let mut fields = Vec::<(String, Value)>::new();
    for (name, cell) in &cells {
        ensure!(
            fields.iter().all(|(other, _)| other != name),
            "{:?} stands twice in the record; keep one",
            excerpt(name)
        );
        let text = cell.as_text().unwrap_or_default();
        let value = match types.get(name) {
            Value::Null if name == TEXT && cells.len() == 1 => return Ok(text.to_owned()),
            Value::Null => refuse_spreadsheet_error(cell, name).map(|()| cell.nested_json().or(Some(cell.clone())))?,
            spelling => CellType::parse(spelling)?.read(text).with_context(|| format!("{:?}", excerpt(name)))?,
        };
        let is_listed = options.field_columns.is_empty() || options.field_columns.contains(name);
        fields.extend(value.filter(|_| is_listed && !name.is_empty()).map(|value| (name.clone(), value)));
    }
    Ok(Value::Object(fields).to_string())
}
