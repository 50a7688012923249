//! Parquet, a few rows at a time.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::{Record, Records};
use crate::foreign;
use crate::limits::NESTING;
use crate::value::Value;

/// The reader's default of 1,024 would hold as many images.
const ROWS_AHEAD: usize = 8;
/// The levels that Parquet puts between a list and its items.
const LIST_LEVELS: [&str; 3] = ["list", "element", "item"];

pub(super) fn read(file: File) -> Result<Records<'static>> {
    let reader = foreign::decoding(|| Ok(SerializedFileReader::new(file)?))
        .context("this Parquet file is cut short or damaged; copy or write it again")?;
    let mut json_columns = Vec::new();
    for column in reader.metadata().file_metadata().schema_descr().columns() {
        let path = column.path().parts();
        ensure!(path.len() <= NESTING, "a column is nested deeper than the limit of {NESTING} levels; flatten it");
        // `datasets` stores values whose type varies, such as a message's content, as JSON text.
        if column.converted_type() == ConvertedType::JSON {
            json_columns.push(path.iter().fold(String::new(), |path, name| joined(&path, name)));
        }
    }
    let (mut rows, mut number) = (reader.into_iter().with_batch_size(ROWS_AHEAD), 0);
    Ok(super::stream(move || {
        number += 1;
        let row = foreign::decoding(|| Ok(rows.next().transpose()?)).with_context(|| {
            format!(
                "cannot read row {number}; write the file again, with Snappy, gzip, LZ4, Zstandard or no compression"
            )
        })?;
        Ok(row.map(|row| Record {
            place: format!(", row {number}"),
            value: value(&Field::Group(row), "", &json_columns),
        }))
    }))
}

fn joined(path: &str, name: &str) -> String {
    if LIST_LEVELS.contains(&name) && !path.is_empty() { path.to_owned() } else { format!("{path}/{name}") }
}

fn value(field: &Field, path: &str, json_columns: &[String]) -> Result<Value> {
    let member = |name: &str, field| Ok((name.to_owned(), value(field, &joined(path, name), json_columns)?));
    Ok(match field {
        Field::Str(json) if json_columns.iter().any(|column| column == path) => {
            Value::parse(json).with_context(|| format!("{path} is not the JSON that its type promises"))?
        }
        Field::Str(text) => Value::Text(text.clone()),
        Field::Bytes(bytes) => Value::Bytes(bytes.data().to_vec()),
        Field::Group(row) => {
            Value::Object(row.get_column_iter().map(|(name, field)| member(name, field)).collect::<Result<_>>()?)
        }
        Field::ListInternal(list) => {
            Value::List(list.elements().iter().map(|item| value(item, path, json_columns)).collect::<Result<_>>()?)
        }
        Field::MapInternal(map) => {
            let name = |key: &Field| if let Field::Str(name) = key { name.clone() } else { key.to_string() };
            Value::Object(map.entries().iter().map(|(key, field)| member(&name(key), field)).collect::<Result<_>>()?)
        }
        Field::Float(number) if number.is_finite() => Value::Literal(format!("{number:?}")),
        Field::Double(number) if number.is_finite() => Value::Literal(format!("{number:?}")),
        // pandas writes a missing number as NaN.
        Field::Null | Field::Float(_) | Field::Double(_) => Value::Null,
        other => {
            let text = foreign::decoding(|| Ok(other.to_string())).with_context(|| path.to_owned())?;
            let is_literal = matches!(other, Field::Bool(_)) || text.parse::<f64>().is_ok();
            if is_literal { Value::Literal(text) } else { Value::Text(text) }
        }
    })
}
