//! Parquet, a few rows at a time.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use chrono::NaiveDate;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, TimestampType};
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::data_file::{DataFile, Record, Records, stream};
use crate::columns::{is_answer_column, is_messages_column};
use crate::conversation::is_list_of_messages;
use crate::limits::{MIB, NESTING, RECORD_BYTES, RECORD_VALUES};
use crate::value::{Value, excerpt};
use crate::{ReadOptions, isolation, panics};

/// The rows that are decoded at a time. The default, 1,024, would hold that many embedded images in memory.
const ROWS_AHEAD: usize = 8;
/// The levels that Parquet puts between a list and its items.
const LIST_LEVELS: [&str; 3] = ["list", "element", "item"];
const NANOS_PER_SECOND: i128 = 1_000_000_000;
const NANOS_PER_DAY: i128 = 86_400 * NANOS_PER_SECOND;

/// A column's type, where the file's schema or metadata says more than the values do.
enum ColumnType {
    /// `datasets` stores values whose type varies, such as a message's content, as JSON text.
    Json,
    /// A `ClassLabel`'s names.
    Labels(Vec<Value>),
    Timestamp(TimestampType),
    Time(TimeUnit),
}

/// Keyed by the column's path, as [`joined`] builds it.
type ColumnTypes = HashMap<String, ColumnType>;

/// `path` and `format` are those of the file that the user named, of which `file` may be a conversion.
pub(super) fn open(file: File, path: &Path, format: &'static str, options: &ReadOptions) -> Result<DataFile> {
    check_sizes(&file)?;
    let own_path = path.to_owned();
    let options = options.clone();
    Ok(DataFile::new(path, format, move || read(&file, own_path.clone(), options.clone())))
}

fn reader(file: &File) -> Result<SerializedFileReader<File>> {
    let file = file.try_clone()?;
    panics::catch(|| Ok(SerializedFileReader::new(file)?))
        .context("this Parquet file is cut short or damaged; copy or write it again")
}

/// Decodes all rows in a child process, and checks their sizes. A damaged row is left for [`read`] to report.
fn check_sizes(file: &File) -> Result<()> {
    let remedy = "write the file again with smaller rows and row groups, and keep large images in files";
    isolation::run(file.metadata()?.len() as usize, remedy, |_| {
        let mut rows = reader(file)?.into_iter().with_batch_size(ROWS_AHEAD);
        let rows = std::iter::from_fn(|| panics::catch(|| Ok(rows.next().transpose()?)).ok()?);
        for (row, number) in rows.zip(1..) {
            let mut size = RowSize::default();
            size.add(&Field::Group(row));
            let RowSize { values, bytes } = size;
            ensure!(
                values <= RECORD_VALUES,
                "row {number} has more than the limit of {RECORD_VALUES} values; {remedy}"
            );
            ensure!(bytes <= RECORD_BYTES, "row {number} is over the limit of {} MiB; {remedy}", RECORD_BYTES / MIB);
        }
        Ok(())
    })
}

#[derive(Default)]
struct RowSize {
    values: usize,
    bytes: usize,
}

impl RowSize {
    fn add(&mut self, field: &Field) {
        self.values += 1;
        match field {
            Field::Str(text) => self.bytes += text.len(),
            Field::Bytes(bytes) => self.bytes += bytes.len(),
            Field::Group(row) => row.get_column_iter().for_each(|(_, field)| self.add(field)),
            Field::ListInternal(list) => list.elements().iter().for_each(|item| self.add(item)),
            Field::MapInternal(map) => map.entries().iter().flat_map(|(k, v)| [k, v]).for_each(|field| self.add(field)),
            _ => {}
        }
    }
}

fn column_types(metadata: &FileMetaData) -> Result<ColumnTypes> {
    let mut types = ColumnTypes::new();
    for column in metadata.schema_descr().columns() {
        let path = column.path().parts();
        ensure!(path.len() <= NESTING, "a column is nested deeper than the limit of {NESTING} levels; flatten it");
        let column_type = match column.logical_type_ref() {
            _ if column.converted_type() == ConvertedType::JSON => ColumnType::Json,
            Some(LogicalType::Timestamp(timestamp)) => ColumnType::Timestamp(timestamp.clone()),
            Some(LogicalType::Time(time)) => ColumnType::Time(time.unit),
            _ => continue,
        };
        types.insert(path.iter().fold(String::new(), |path, name| joined(&path, name)), column_type);
    }
    let notes = metadata.key_value_metadata().into_iter().flatten().filter(|note| note.key == "huggingface");
    for json in notes.filter_map(|note| note.value.as_deref()) {
        let note = Value::parse(json).context("its \"huggingface\" metadata cannot be read; write the file again")?;
        find_labels(note.get("info").get("features"), "", &mut types);
    }
    Ok(types)
}

fn read(file: &File, path: PathBuf, options: ReadOptions) -> Result<Records> {
    let reader = reader(file)?;
    let types = column_types(reader.metadata().file_metadata())?;
    let mut columns = reader.metadata().file_metadata().schema().get_fields().iter().map(|column| column.name());
    // Without such a column, each plain one may be a field of the answer.
    let has_answer = columns.any(|name| is_answer_column(name, &options) || is_messages_column(name, &options));
    let mut rows = reader.into_iter().with_batch_size(ROWS_AHEAD);
    let mut number = 0;
    Ok(stream(move || {
        number += 1;
        let row = panics::catch(|| Ok(rows.next().transpose()?))
            .with_context(|| format!("cannot read row {number}; copy or write the file again"))?;
        let Some(row) = row else { return Ok(None) };
        let answers = row.get_column_iter().filter(|(column, field)| {
            is_answer_column(column, &options)
                || !(has_answer || matches!(field, Field::Group(_) | Field::ListInternal(_)))
        });
        let respelled = answers.filter(|(column, field)| may_be_respelled(field, &joined("", column), &types));
        let respelled = Vec::from_iter(respelled.map(|(column, _)| column.clone()));
        let value = value(&Field::Group(row), "", &types);
        if let Ok(record) = &value
            && let Some(column) = respelled.iter().find(|column| is_plain_answer(record.get(column)))
        {
            warn_of_respelling(&path, column, record.get(column));
        }
        Ok(Some(Record { place: format!(", row {number}"), value }))
    }))
}

fn nanos_per(unit: &TimeUnit) -> i128 {
    match unit {
        TimeUnit::MILLIS => 1_000_000,
        TimeUnit::MICROS => 1_000,
        TimeUnit::NANOS => 1,
    }
}

/// Collects the `ClassLabel`s and `Json`s in `datasets`' features.
/// A list is `[feature]` or `{"feature": …, "_type": …}`.
fn find_labels(feature: &Value, path: &str, types: &mut ColumnTypes) {
    match (feature, feature.get("_type").as_text(), feature.get("names")) {
        (_, Some("ClassLabel"), Value::List(names)) => _ = types.insert(path.into(), ColumnType::Labels(names.clone())),
        (_, Some("Json"), _) => _ = types.insert(path.into(), ColumnType::Json),
        (_, Some(_), _) => find_labels(feature.get("feature"), path, types),
        (Value::List(items), ..) => items.iter().for_each(|item| find_labels(item, path, types)),
        _ => feature.members().iter().for_each(|(name, member)| find_labels(member, &joined(path, name), types)),
    }
}

/// Whether a value may differ from what was written: Parquet adds other rows' keys as nulls, and keeps the spelling of
/// neither floats nor times.
fn may_be_respelled(field: &Field, path: &str, types: &ColumnTypes) -> bool {
    match field {
        Field::Group(row) => {
            row.get_column_iter().any(|(name, field)| may_be_respelled(field, &joined(path, name), types))
        }
        Field::ListInternal(list) => list.elements().iter().any(|item| may_be_respelled(item, path, types)),
        Field::MapInternal(map) => map.entries().iter().any(|(_, field)| may_be_respelled(field, path, types)),
        Field::Null | Field::Float(_) | Field::Double(_) | Field::Decimal(_) | Field::TimestampMillis(_) => true,
        _ => matches!(types.get(path), Some(ColumnType::Timestamp(_) | ColumnType::Time(_))),
    }
}

fn is_plain_answer(answer: &Value) -> bool {
    !answer.is_blank() && !is_list_of_messages(answer)
}

/// Warns only once, however many shards there are.
fn warn_of_respelling(file: &Path, column: &str, answer: &Value) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        log::warn!(
            "{}: {column:?} is not stored as text, so its answers may have gained null keys, or lost the spelling of \
             numbers and times, as in {}; if that matters, store them as strings",
            file.display(),
            excerpt(answer)
        );
    });
}

/// Formats as Python does. Midnight without a time zone is the date alone: pyarrow and pandas store dates that way.
fn timestamp(nanos: i128, is_utc: bool) -> Result<String> {
    let days = nanos.div_euclid(NANOS_PER_DAY).try_into().ok();
    let time = nanos.rem_euclid(NANOS_PER_DAY);
    let date = days.and_then(NaiveDate::from_epoch_days).context("the date is out of range")?;
    Ok(match (time, is_utc) {
        (0, false) => date.to_string(),
        (_, false) => format!("{date} {}", time_of_day(time)),
        (_, true) => format!("{date} {}+00:00", time_of_day(time)),
    })
}

/// chrono's `NaiveTime` has no 24:00:00, which databases write, and prints milliseconds with three digits, not six.
fn time_of_day(nanos: i128) -> String {
    let seconds = nanos / NANOS_PER_SECOND;
    let fraction = nanos % NANOS_PER_SECOND;
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    match fraction {
        0 => clock,
        _ if fraction % 1000 == 0 => format!("{clock}.{:06}", fraction / 1000),
        _ => format!("{clock}.{fraction:09}"),
    }
}

/// Converts an integer that stands for a time or a class label. Returns `None` for any other field.
fn time_or_label(field: &Field, column_type: Option<&ColumnType>) -> Result<Option<Value>> {
    let count = match *field {
        Field::Int(count) | Field::TimeMillis(count) => i128::from(count),
        Field::Long(count)
        | Field::TimeMicros(count)
        | Field::TimestampMillis(count)
        | Field::TimestampMicros(count) => i128::from(count),
        _ => return Ok(None),
    };
    Ok(Some(match (column_type, field) {
        // -1 is a missing label.
        (Some(ColumnType::Labels(names)), _) => {
            usize::try_from(count).ok().and_then(|index| names.get(index)).cloned().unwrap_or_default()
        }
        (Some(ColumnType::Timestamp(TimestampType { unit, is_adjusted_to_u_t_c })), _) => {
            Value::Text(timestamp(count * nanos_per(unit), *is_adjusted_to_u_t_c)?)
        }
        (Some(ColumnType::Time(unit)), _) => Value::Text(time_of_day(count * nanos_per(unit))),
        // Spark's INT96, and older writers, have no logical type.
        (_, Field::TimestampMillis(_)) => Value::Text(timestamp(count * nanos_per(&TimeUnit::MILLIS), false)?),
        (_, Field::TimestampMicros(_)) => Value::Text(timestamp(count * nanos_per(&TimeUnit::MICROS), false)?),
        _ => return Ok(None),
    }))
}

/// Appends `name` to a column's path. The levels of a list are left out, so that its items have the list's path.
fn joined(path: &str, name: &str) -> String {
    if LIST_LEVELS.contains(&name) && !path.is_empty() { path.to_owned() } else { format!("{path}/{name}") }
}

fn value(field: &Field, path: &str, types: &ColumnTypes) -> Result<Value> {
    if let Some(value) = time_or_label(field, types.get(path)).with_context(|| path.to_owned())? {
        return Ok(value);
    }
    let member = |name: &str, field| Ok((name.to_owned(), value(field, &joined(path, name), types)?));
    Ok(match field {
        Field::Str(json) if matches!(types.get(path), Some(ColumnType::Json)) => {
            Value::parse(json).with_context(|| format!("{path} is not the JSON that its type promises"))?
        }
        Field::Str(text) => Value::Text(text.clone()),
        Field::Bytes(bytes) => Value::Bytes(bytes.data().to_vec()),
        Field::Group(row) => {
            Value::Object(row.get_column_iter().map(|(name, field)| member(name, field)).collect::<Result<_>>()?)
        }
        Field::ListInternal(list) => {
            Value::List(list.elements().iter().map(|item| value(item, path, types)).collect::<Result<_>>()?)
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
            let text = panics::catch(|| Ok(other.to_string())).with_context(|| path.to_owned())?;
            // A whole decimal is printed with a point at its end.
            let text = text.trim_end_matches('.').to_owned();
            let is_literal = matches!(other, Field::Bool(_)) || text.parse::<f64>().is_ok();
            if is_literal { Value::Literal(text) } else { Value::Text(text) }
        }
    })
}
